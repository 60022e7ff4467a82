//! The agent's program, in memory that no guest can write to.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Mutex;
use std::thread::JoinHandle;

use marcot_api::Result;
use rustix::fs::{MemfdFlags, SealFlags, memfd_create};
use rustix::io::Errno;

use super::userns::refused;
use crate::lock;

static AHEAD: Mutex<Option<JoinHandle<io::Result<File>>>> = Mutex::new(None);

/// Begins a copy for [`take`]. Its megabytes take as long as all else that a supervisor does before a launch.
pub fn copy_ahead() {
    *lock(&AHEAD) = std::thread::Builder::new().spawn(copy).ok();
}

/// A copy that no other guest has had.
pub fn take() -> Result<File> {
    let ahead = lock(&AHEAD).take().and_then(|thread| thread.join().ok());
    ahead.unwrap_or_else(copy).map_err(|error| refused("make a memfd for the agent", error))
}

fn copy() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut program = File::from(match memfd_create(c"marcot-agent", flags | MemfdFlags::EXEC) {
        // Before Linux 6.3 there is no such flag, and every memfd is executable.
        Err(Errno::INVAL) => memfd_create(c"marcot-agent", flags),
        made => made,
    }?);
    program.write_all(crate::agent::PROGRAM)?;
    // With no mapping yet, this seal is as strong as `WRITE`, which waits for every CPU to let go of the pages.
    let seals = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE;
    rustix::fs::fcntl_add_seals(&program, seals)?;
    Ok(program)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_copy_is_whole_and_cannot_be_changed() {
        copy_ahead();
        for program in [take().unwrap(), take().unwrap()] {
            let path = format!("/proc/self/fd/{}", program.as_raw_fd());
            assert!(std::fs::read(&path).unwrap() == crate::agent::PROGRAM);
            let mut again = File::options().read(true).write(true).open(&path).unwrap();
            assert!(again.write_all(b"x").is_err() && again.set_len(0).is_err());
            let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, again.as_raw_fd());
            // SAFETY: the kernel picks the address, and nothing uses it.
            let mapped = unsafe { libc::mmap(std::ptr::null_mut(), 1, access, libc::MAP_SHARED, fd, 0) };
            assert_eq!(mapped, libc::MAP_FAILED);
        }
    }
}
