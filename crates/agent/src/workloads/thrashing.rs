//! Ends a command that has used up the memory, which the kernel may take minutes to do.
//!
//! While any cached page can be dropped, the kernel drops it in place of killing. So a full guest goes on
//! reading its programs' code back in, a page at a time, and gets nowhere.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};

use crate::guest::{field, read_text, write_text};

/// The cache that workloads must leave room for: a share of their limit, up to this much.
const CACHE_SHARE: u64 = 16;
const MOST_CACHE: u64 = 32 << 20;
/// Reading a large file meets the limit all the time.
const REST: Duration = Duration::from_millis(100);

/// Watches the cgroup `all` for ever. It sleeps until the workloads meet their limit.
pub fn watch(all: &OwnedFd, limit: u64) -> io::Result<()> {
    let events = rustix::fs::openat(all, "memory.events", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let room = (limit / CACHE_SHARE).min(MOST_CACHE);
    loop {
        rustix::io::pread(&events, &mut [0; 256], 0)?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&events, PollFlags::PRI)], None))?;
        let stat = read_text(all, "memory.stat")?;
        let cached: u64 = ["active_file", "inactive_file"].iter().filter_map(|key| field(&stat, key)).sum();
        if cached < room {
            // The kernel meets a lower limit by dropping what it can, and kills only if that is not enough.
            let lowered = write_text(all, "memory.max", &(limit - room).to_string());
            write_text(all, "memory.max", &limit.to_string()).and(lowered)?;
        }
        std::thread::sleep(REST);
    }
}
