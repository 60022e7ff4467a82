//! A writable layer of bounded size: ext4 in a sparse file, on a loop device that goes with its mount.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use marcot_api::{Code, Error, Result};
use rustix::mount::{MountFlags, mount};

use super::ids::{Ids, program};
use super::{checked, patiently};

const LOOP_CONTROL: &str = "/dev/loop-control";
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LO_FLAGS_AUTOCLEAR: u32 = 4;

/// The kernel's `loop_config`, with the fields that stay zero run together.
#[repr(C, align(8))]
struct LoopConfig {
    fd: i32,
    before: [u32; 14],
    flags: u32,
    after: [u32; 60],
}

fn unenforceable(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Unsupported, format!("cannot enforce --disk on this host: {cause}"))
        .hint("it needs root, loop devices and e2fsprogs; or use --backend vm")
}

/// Refuses a host that cannot bound a layer.
pub fn require(ids: &Ids) -> Result<()> {
    if !ids.privileged {
        return Err(unenforceable("only root can mount a disk"));
    }
    program("mkfs.ext4").ok_or_else(|| unenforceable("mkfs.ext4 is not installed"))?;
    fs_err::File::open(LOOP_CONTROL).map(drop).map_err(unenforceable)
}

pub fn format(image: &Path, size: u64) -> Result<()> {
    fs_err::File::create(image)?.set_len(size)?;
    // A layer does not outlive a crash of the host, so a journal would buy nothing.
    let output = Command::new(program("mkfs.ext4").unwrap_or_default())
        .args([
            "-qF",
            "-m0",
            "-b4096",
            "-I256",
            "-O^has_journal,^resize_inode",
            "-Elazy_itable_init,nodiscard",
        ])
        .arg(image)
        .output()
        .map_err(unenforceable)?;
    if !output.status.success() {
        let words = String::from_utf8_lossy(&output.stderr);
        return Err(Error::new(Code::Io, format!("cannot format a disk of {size} bytes: {}", words.trim()))
            .hint("give a larger --disk, or free some space"));
    }
    Ok(())
}

/// Opens the image once no loop device has it. A device holds the lock of the file that it was given.
pub fn take(image: &Path) -> io::Result<File> {
    let file = File::from(fs_err::File::options().read(true).write(true).open(image)?);
    patiently(ErrorKind::ResourceBusy, || match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::new(ErrorKind::ResourceBusy, "the disk is still mounted"))
        }
        locked => Ok(locked?),
    })?;
    Ok(file)
}

/// A loop device that shows `file` until it is closed and unmounted.
pub fn device(file: &File) -> io::Result<fs_err::File> {
    let config =
        LoopConfig { fd: file.as_raw_fd(), before: [0; 14], flags: LO_FLAGS_AUTOCLEAR, after: [0; 60] };
    // Another process may take the free device first.
    patiently(ErrorKind::ResourceBusy, || {
        let control = fs_err::File::open(LOOP_CONTROL)?;
        // SAFETY: this request takes no argument.
        let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) };
        checked(number)?;
        let device = fs_err::File::options().read(true).write(true).open(format!("/dev/loop{number}"))?;
        // SAFETY: `config` has the layout that this request reads.
        checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &config) })?;
        Ok(device)
    })
}

pub fn attach(image: &Path, at: &Path) -> Result<()> {
    let device = device(&take(image)?).map_err(unenforceable)?;
    mount(device.path(), at, "ext4", MountFlags::NODEV, c"discard,noinit_itable,nobarrier")
        .map_err(unenforceable)
}
