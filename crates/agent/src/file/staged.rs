//! A new file that gets its name only once it is complete.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pollster::block_on;
use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::rand::GetRandomFlags;

use crate::guest::guest;
use crate::paths;
use crate::workloads::thawed;

// How interim names start: of a file that is still being written, and of one that is to replace another.
const PARTIAL: &str = ".marcot-partial-";
pub const SUCCESSOR: &str = ".marcot-successor-";

/// Dropping it leaves nothing behind.
pub struct Staged<'a> {
    dir: &'a OwnedFd,
    file: File,
    /// Its name for the time being, where it cannot be without one.
    interim: Option<String>,
}

/// A name that nothing has.
pub fn interim_name(start: &str) -> io::Result<String> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, GetRandomFlags::INSECURE)?;
    Ok(format!("{start}{:016x}", u64::from_ne_bytes(random)))
}

pub fn is_interim(name: &[u8]) -> bool {
    [PARTIAL, SUCCESSOR].iter().any(|start| name.starts_with(start.as_bytes()))
}

impl<'a> Staged<'a> {
    pub fn new(dir: &'a OwnedFd, mode: u32) -> io::Result<Staged<'a>> {
        let (flags, mode) = (OFlags::WRONLY | OFlags::CLOEXEC, Mode::from_raw_mode(mode));
        let _thawed = block_on(thawed());
        let (file, interim) = match rustix::fs::openat(dir, c".", flags | OFlags::TMPFILE, mode) {
            // Overlayfs before Linux 6.10.
            Err(Errno::OPNOTSUPP) => {
                let name = interim_name(PARTIAL)?;
                (rustix::fs::openat(dir, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?, Some(name))
            }
            unnamed => (unnamed?, None),
        };
        Ok(Staged { dir, file: file.into(), interim })
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        let _thawed = self.interim.is_some().then(|| block_on(thawed()));
        self.file.write_all(data)
    }

    pub fn publish(mut self, name: &[u8], replace: bool) -> io::Result<()> {
        let _thawed = block_on(thawed());
        let interim = match self.interim.clone() {
            Some(interim) => interim,
            None => {
                let source = paths::in_proc(&self.file);
                let link = |name: &[u8]| {
                    rustix::fs::linkat(&guest().proc, &source, self.dir, name, AtFlags::SYMLINK_FOLLOW)
                };
                match link(name) {
                    Err(Errno::EXIST) if replace => {}
                    result => return Ok(result?),
                }
                let interim = interim_name(SUCCESSOR)?;
                link(interim.as_bytes())?;
                self.interim.insert(interim).clone()
            }
        };
        let flags = if replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        rustix::fs::renameat_with(self.dir, interim, self.dir, name, flags)?;
        self.interim = None;
        Ok(())
    }
}

impl AsFd for Staged<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Some(interim) = &self.interim {
            let _thawed = block_on(thawed());
            let _ = rustix::fs::unlinkat(self.dir, interim, AtFlags::empty());
        }
    }
}
