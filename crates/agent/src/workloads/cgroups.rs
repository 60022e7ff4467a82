//! Workloads in a VM: one cgroup for all, which limits and freezes them, and below it one for each job.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use marcot_protocol::{Outcome, Usage};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::failure::{Context, tolerate};
use crate::guest::{field, open_dir, read_text, write_text};
use crate::{paths, vm};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// What the workloads must leave to the agent and the kernel: this much, and a share of the RAM.
const RESERVE: u64 = 24 << 20;
const RESERVE_SHARE: u64 = 64;
/// How deep workloads may nest cgroups of their own.
const DEPTH_LIMIT: &str = "32";

pub struct Cgroups {
    all: OwnedFd,
    memory: u64,
    /// Below the kernel's own limit, so that the agent can always start a process.
    most_pids: u64,
    pids: Cell<u64>,
    jobs: Cell<u64>,
}

impl Cgroups {
    /// Must run before any thread starts. Workloads see their common cgroup as the root, as in a container, so
    /// those that they make themselves are limited and frozen with it.
    pub fn mount() -> Outcome<Cgroups> {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let mount = |options| vm::mount("cgroup2", MOUNT_POINT, "cgroup2", flags, options);
        // Without the option, which came with Linux 6.0, each move to a cgroup waits for an RCU grace period.
        mount("favordynmods").or_else(|_| mount(""))?;
        let top = open_dir(CWD, MOUNT_POINT).context(MOUNT_POINT)?;
        write_text(&top, "cgroup.subtree_control", "+memory +pids")
            .context("enabling the memory and pids cgroups")?;
        let all = (|| -> io::Result<OwnedFd> {
            rustix::fs::mkdirat(&top, "workloads", Mode::from_raw_mode(0o755))?;
            let all = open_dir(&top, "workloads")?;
            write_text(&all, "cgroup.max.depth", DEPTH_LIMIT)?;
            write_text(&all, "cgroup.procs", "0")?;
            // SAFETY: this flag does not touch the table of descriptors.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
            write_text(&top, "cgroup.procs", "0")?;
            rustix::mount::unmount(MOUNT_POINT, UnmountFlags::DETACH)?;
            Ok(all)
        })()
        .context("making the workloads' cgroup")?;
        mount("")?;

        let memory = read_text(CWD, "/proc/meminfo").context("/proc/meminfo")?;
        let available = field(&memory, "MemAvailable:").unwrap_or_default() << 10;
        let limit = available.saturating_sub(RESERVE + available / RESERVE_SHARE).max(available / 2);
        write_text(&all, "memory.max", &limit.to_string()).context("limiting memory")?;

        let sysctl = |name| read_text(CWD, name).ok().and_then(|text| text.trim().parse::<u64>().ok());
        let threads =
            ["/proc/sys/kernel/threads-max", "/proc/sys/kernel/pid_max"].into_iter().filter_map(sysctl).min();
        let cgroups = Cgroups {
            all,
            memory: limit,
            most_pids: threads.unwrap_or(1024) / 4 * 3,
            pids: Cell::new(0),
            jobs: Cell::new(0),
        };
        cgroups.limit_pids(None)?;
        Ok(cgroups)
    }

    /// Starts the thread that ends a command which has used up the memory.
    pub fn guard_memory(&self) -> io::Result<()> {
        let (all, limit) = (self.all.try_clone()?, self.memory);
        let guard = move || tolerate(super::thrashing::watch(&all, limit).context("watching the memory"));
        std::thread::Builder::new().spawn(guard).map(drop)
    }

    pub fn limit_pids(&self, pids: Option<u32>) -> Outcome<()> {
        let pids = pids.map_or(self.most_pids, |pids| self.most_pids.min(pids.into()));
        if pids != self.pids.get() {
            write_text(&self.all, "pids.max", &pids.to_string()).context("limiting processes")?;
            self.pids.set(pids);
        }
        Ok(())
    }

    /// Makes a job's cgroup. Returns its name, and the file that a process writes `0` to in order to enter it.
    ///
    /// It has no controllers: a memory cgroup is dear to make, and lingers as long as the pages that it cached.
    pub fn add(&self) -> Outcome<(String, OwnedFd)> {
        self.jobs.set(self.jobs.get() + 1);
        let name = format!("job-{}", self.jobs.get());
        rustix::fs::mkdirat(&self.all, &name, Mode::from_raw_mode(0o755))
            .context("making the job's cgroup")?;
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        match rustix::fs::openat(&self.all, format!("{name}/cgroup.procs"), flags, Mode::empty()) {
            Ok(door) => Ok((name, door)),
            Err(error) => {
                self.remove(&name);
                Err(error).context("opening the job's cgroup")
            }
        }
    }

    /// Removes a job's cgroup if no process is in it, and tells whether it is gone.
    pub fn remove(&self, name: &str) -> bool {
        let unlink = |name: &str| rustix::fs::unlinkat(&self.all, name, AtFlags::REMOVEDIR);
        match unlink(name) {
            Err(rustix::io::Errno::BUSY) if self.event(name, "populated") == Some(0) => {
                self.subtree(name).iter().rev().all(|name| unlink(name).is_ok())
            }
            result => result != Err(rustix::io::Errno::BUSY),
        }
    }

    /// A cgroup and those below it, parents first.
    fn subtree(&self, name: &str) -> Vec<String> {
        let mut found = vec![name.to_owned()];
        let mut next = 0;
        while let Some(parent) = found.get(next).cloned() {
            let entries = open_dir(&self.all, &parent).ok().and_then(|dir| rustix::fs::Dir::new(dir).ok());
            for entry in entries.into_iter().flatten().flatten() {
                let child = paths::shown(entry.file_name().to_bytes());
                if entry.file_type().is_dir() && child != "." && child != ".." {
                    found.push(format!("{parent}/{child}"));
                }
            }
            next += 1;
        }
        found
    }

    pub fn members(&self, name: &str) -> Vec<i32> {
        let lists =
            self.subtree(name).into_iter().filter_map(|name| self.read(&format!("{name}/cgroup.procs")));
        lists.flat_map(|list| list.lines().filter_map(|pid| pid.parse().ok()).collect::<Vec<_>>()).collect()
    }

    /// Kills all in a job's cgroup at once. It fails before Linux 5.14.
    pub fn kill(&self, name: &str) -> io::Result<()> {
        write_text(&self.all, &format!("{name}/cgroup.kill"), "1")
    }

    pub fn set_frozen(&self, frozen: bool) -> Outcome<()> {
        write_text(&self.all, "cgroup.freeze", if frozen { "1" } else { "0" }).context("cgroup.freeze")
    }

    pub fn is_frozen(&self) -> bool {
        self.event(".", "frozen") == Some(1)
    }

    pub fn thaw(&self) {
        tolerate(self.set_frozen(false));
    }

    pub fn oom_kills(&self) -> u64 {
        self.read("memory.events").and_then(|text| field(&text, "oom_kill")).unwrap_or_default()
    }

    pub fn usage(&self) -> Usage {
        let cpu = self.read("cpu.stat").and_then(|text| field(&text, "usage_usec"));
        let charged = self.read("memory.current").and_then(|text| text.trim().parse::<u64>().ok());
        // As in `docker stats`, cache that the kernel would drop first does not count.
        let spare = self.read("memory.stat").and_then(|text| field(&text, "inactive_file"));
        Usage {
            cpu: Duration::from_micros(cpu.unwrap_or_default()),
            memory: charged.unwrap_or_default().saturating_sub(spare.unwrap_or_default()),
            processes: u32::try_from(self.members(".").len()).unwrap_or(u32::MAX),
            ..Usage::default()
        }
    }

    fn event(&self, name: &str, key: &str) -> Option<u64> {
        field(&self.read(&format!("{name}/cgroup.events"))?, key)
    }

    fn read(&self, path: &str) -> Option<String> {
        read_text(self.all.as_fd(), path).ok()
    }
}
