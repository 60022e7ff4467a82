//! Workloads in a namespace, where the agent has no cgroups and finds them through `/proc`.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use marcot_protocol::Usage;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::thread::UnshareFlags;

use super::kill;
use crate::guest::{field, guest, open_dir, read_text};

/// The numbered entries of a directory in `/proc`, read as they are needed, so that late ones are seen too.
fn numbered(dir: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = open_dir(&guest().proc, dir).ok().and_then(|dir| rustix::fs::Dir::new(dir).ok());
    entries
        .into_iter()
        .flatten()
        .map_while(Result::ok)
        .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
}

fn workloads() -> impl Iterator<Item = i32> {
    numbered(".").filter(|&pid| pid != 1)
}

/// Tells a job's descendants from other processes: a cgroup namespace, which they inherit and cannot leave.
pub struct Mark {
    inode: u64,
    /// Keeps the inode's number from being used again.
    _namespace: OwnedFd,
}

impl Mark {
    /// Puts a new mark on the calling thread, for the process that it starts next.
    pub fn apply() -> io::Result<Mark> {
        // SAFETY: this flag does not touch the table of descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let namespace = rustix::fs::openat(&guest().proc, c"thread-self/ns/cgroup", flags, Mode::empty())?;
        Ok(Mark { inode: rustix::fs::fstat(&namespace)?.st_ino, _namespace: namespace })
    }

    pub fn members(&self) -> impl Iterator<Item = i32> {
        workloads().filter(|&pid| mark_of(pid) == Some(self.inode))
    }

    pub fn is_among(&self, marks: &BTreeSet<u64>) -> bool {
        marks.contains(&self.inode)
    }
}

/// The marks that live processes bear.
pub fn marks() -> BTreeSet<u64> {
    workloads().filter_map(mark_of).collect()
}

fn mark_of(pid: i32) -> Option<u64> {
    let of =
        |task: i32| rustix::fs::statat(&guest().proc, format!("{task}/ns/cgroup"), AtFlags::empty()).ok();
    // A process whose first thread has ended shows its namespaces only in the others.
    of(pid).or_else(|| numbered(&format!("{pid}/task")).find_map(of)).map(|stat| stat.st_ino)
}

/// From `/proc/PID/stat`.
#[derive(Debug, PartialEq)]
struct Status {
    state: char,
    parent: i32,
    own_ticks: u64,
    reaped_ticks: u64,
    threads: u64,
    resident_pages: u64,
}

impl Status {
    fn read(dir: impl std::fmt::Display) -> Option<Status> {
        Status::parse(&read_text(&guest().proc, &format!("{dir}/stat")).ok()?)
    }

    fn parse(text: &str) -> Option<Status> {
        // The program's name, in parentheses, may hold anything.
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Status {
            state: fields.first()?.chars().next()?,
            parent: fields.get(1)?.parse().ok()?,
            own_ticks: number(11)? + number(12)?,
            reaped_ticks: number(13)? + number(14)?,
            threads: number(17)?,
            resident_pages: number(21)?,
        })
    }
}

pub fn oom_kills() -> u64 {
    read_text(&guest().proc, "vmstat").ok().and_then(|text| field(&text, "oom_kill")).unwrap_or_default()
}

pub fn usage() -> Usage {
    let mut ticks = Status::read(1).map_or(0, |agent| agent.reaped_ticks);
    let mut usage = Usage::default();
    for status in workloads().filter_map(Status::read) {
        ticks += status.own_ticks + status.reaped_ticks;
        usage.memory += status.resident_pages * rustix::param::page_size() as u64;
        usage.processes += u32::from(status.state != 'Z');
    }
    usage.cpu = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    usage
}

/// Freezes with SIGSTOP. Parents stop before their children and go on after them, so no shell sees a job stopped.
#[derive(Default)]
pub struct Stopped {
    order: Vec<i32>,
    signalled: BTreeSet<i32>,
}

impl Stopped {
    /// Stops those whose turn it is, and tells whether all stand still. With `hurry` nobody waits for a parent,
    /// and a process that is stuck in the kernel with the signal pending counts as still.
    pub fn advance(&mut self, hurry: bool) -> bool {
        let is_still = |pid: i32, status: &Status| {
            let still = |state| {
                matches!(state, 'T' | 't' | 'Z' | 'X')
                    || (hurry && state == 'D' && self.signalled.contains(&pid))
            };
            let mut threads =
                (status.threads > 1).then(|| numbered(&format!("{pid}/task"))).into_iter().flatten();
            still(status.state)
                && threads.all(|task| {
                    Status::read(format_args!("{pid}/task/{task}")).is_none_or(|task| still(task.state))
                })
        };
        let moving: std::collections::BTreeMap<i32, i32> = workloads()
            .filter_map(|pid| {
                Status::read(pid).filter(|status| !is_still(pid, status)).map(|status| (pid, status.parent))
            })
            .collect();
        for (&pid, parent) in &moving {
            if hurry || !moving.contains_key(parent) {
                kill(pid, libc::SIGSTOP);
                if self.signalled.insert(pid) {
                    self.order.push(pid);
                }
            }
        }
        moving.is_empty()
    }

    pub fn resume(self) {
        for pid in self.order.into_iter().rev() {
            kill(pid, libc::SIGCONT);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_cannot_forge_its_status() {
        let text = "7 (a) T 1 (b) S 3 7 7 0 -1 4194304 90 0 0 0 11 12 13 14 20 0 2 0 555 8192 42 0\n";
        let expected =
            Status { state: 'S', parent: 3, own_ticks: 23, reaped_ticks: 27, threads: 2, resident_pages: 42 };
        assert_eq!(Status::parse(text), Some(expected));
        assert_eq!(Status::parse("7 (cut) S 3"), None);
    }
}
