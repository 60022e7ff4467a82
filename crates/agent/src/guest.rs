//! What every thread may know about the guest, opened before any workload could tamper with it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use marcot_protocol::Outcome;
use rustix::fs::{Mode, OFlags};
use rustix::thread::CapabilitySet;

use crate::failure::Context;

/// What root may do in a namespace: the same as in a Docker container.
pub const WORKLOAD_CAPABILITIES: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

pub struct Guest {
    /// The kernel is the host's, so root's powers are cut down.
    pub confined: bool,
    pub proc: OwnedFd,
    pub proc_device: u64,
    pub pts: OwnedFd,
    pub null: OwnedFd,
}

static GUEST: OnceLock<Guest> = OnceLock::new();

pub fn open(confined: bool) -> Outcome<()> {
    let proc = open_dir(rustix::fs::CWD, "/proc").context("/proc")?;
    let guest = Guest {
        confined,
        proc_device: rustix::fs::fstat(&proc).context("/proc")?.st_dev,
        proc,
        pts: open_dir(rustix::fs::CWD, "/dev/pts").context("/dev/pts")?,
        null: File::open("/dev/null").context("/dev/null")?.into(),
    };
    GUEST.get_or_init(|| guest);
    Ok(())
}

pub fn guest() -> &'static Guest {
    GUEST.get().expect("init opens the guest before it serves")
}

// These follow links freely, so they are only for paths that no workload can shape.

pub fn open_dir(dir: impl AsFd, path: &str) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(dir, path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn read_text(dir: impl AsFd, path: &str) -> io::Result<String> {
    let file = rustix::fs::openat(dir, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let mut text = Vec::with_capacity(8 << 10);
    // `take` spares the calls with which a `File` would ask for its size.
    File::from(file).take(u64::MAX).read_to_end(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

pub fn write_text(dir: impl AsFd, path: &str, text: &str) -> io::Result<()> {
    let file = rustix::fs::openat(dir, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}

/// The number after `key` in a text of `key number` lines.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}
