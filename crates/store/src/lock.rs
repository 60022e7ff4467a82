//! Locks between processes. The kernel releases each when its holder dies.

use std::fs::TryLockError;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use fs_err::os::unix::fs::OpenOptionsExt;
use fs_err::{File, OpenOptions};

pub(crate) fn open_or_create(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// A file that nobody else holds.
pub(crate) struct Exclusive(pub File);

impl Exclusive {
    pub fn wait(path: &Path) -> io::Result<Exclusive> {
        let file = open_or_create(path)?;
        loop {
            match file.file().lock() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(|()| Exclusive(file)),
            }
        }
    }

    pub fn attempt(path: &Path) -> io::Result<Option<Exclusive>> {
        let file = open_or_create(path)?;
        match file.file().try_lock() {
            Ok(()) => Ok(Some(Exclusive(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        // Closing is not enough while a forked child has a copy of the descriptor.
        let _ = self.0.file().unlock();
    }
}

/// A shared lock on one byte of the lease file. The byte's offset is the epoch in which the lease began, and
/// the file's length is the current epoch.
pub(crate) struct Lease(File);

impl Lease {
    pub fn take(path: &Path) -> io::Result<Lease> {
        let file = open_or_create(path)?;
        range_lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, file.metadata()?.len(), 1)?;
        Ok(Lease(file))
    }

    /// Begins a new epoch, and says whether all older leases ended within `patience`. One caller at a time.
    pub fn outwait(path: &Path, patience: Duration) -> io::Result<bool> {
        let (file, start) = (open_or_create(path)?, Instant::now());
        let epoch = file.metadata()?.len() + 1;
        file.set_len(epoch)?;
        while range_lock(&file, libc::F_OFD_GETLK, libc::F_WRLCK, 0, epoch)? != libc::F_UNLCK {
            if start.elapsed() >= patience {
                return Ok(false);
            }
            std::thread::sleep(
                (start.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)),
            );
        }
        Ok(true)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = range_lock(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0);
    }
}

/// Returns the kind of lock that the call leaves in its argument.
fn range_lock(file: &File, command: i32, kind: i32, start: u64, length: u64) -> io::Result<i32> {
    // SAFETY: `flock` is made of integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind.try_into().map_err(io::Error::other)?;
    lock.l_start = start.try_into().map_err(io::Error::other)?;
    lock.l_len = length.try_into().map_err(io::Error::other)?;
    // SAFETY: the descriptor is open, and these commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}
