//! Limits and pausing, through cgroups. Each is noted in the sandbox's directory before it is made, so that
//! whoever comes after a crash can remove it.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Result};
use rustix::fs::Access;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::patiently;
use crate::Limits;

const NOTE: &str = "cgroups";
/// The agent shares the workloads' cgroup, so it gets this much on top of their limits.
const AGENT_MEMORY: u64 = 8 << 20;
const AGENT_TASKS: u64 = 64;
const PERIOD_MICROS: f64 = 100_000.0;
const LEAST_QUOTA_MICROS: f64 = 1000.0;
/// The kernel's highest `pids.max`.
const MOST_TASKS: u64 = 1 << 22;

/// This process's place in one hierarchy.
struct Place {
    mount: PathBuf,
    own: PathBuf,
}

impl Place {
    /// In the version 1 hierarchy of `controller`, or without one in the unified hierarchy.
    fn find(controller: Option<&str>) -> Option<Place> {
        let read = |path| Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned());
        let (cgroups, mounts) = (read("/proc/self/cgroup")?, read("/proc/self/mountinfo")?);
        let lists = |list: &str| list.split(',').any(|name| name == controller.unwrap_or(""));
        let own = cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            lists(controllers).then_some(Path::new(path))
        })?;
        mounts.lines().find_map(|line| {
            let (place, system) = line.split_once(" - ")?;
            let fits = match system.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup", _, options] => controller.is_some() && lists(options),
                ["cgroup2", ..] => controller.is_none(),
                _ => false,
            };
            let mut fields = place.split(' ').skip(3);
            let (root, mount) = (fields.next()?, PathBuf::from(fields.next()?));
            fits.then_some(Place { own: mount.join(own.strip_prefix(root).ok()?), mount })
        })
    }

    /// The nearest unified cgroup that may have a child of ours with these controllers. One that holds
    /// processes cannot pass controllers on, so it is seldom our own.
    fn parent_for(&self, controllers: &[&str]) -> Option<&Path> {
        self.own.ancestors().take_while(|dir| dir.starts_with(&self.mount)).find(|dir| {
            let control = dir.join("cgroup.subtree_control");
            let enabled = std::fs::read_to_string(&control).unwrap_or_default();
            // Enabling cpu or pids alone beside processes would make the cgroup threaded.
            let may_enable = || *dir != self.own || !dir.join("cgroup.type").exists();
            rustix::fs::access(dir.join("cgroup.procs"), Access::WRITE_OK).is_ok()
                && controllers.iter().all(|name| {
                    enabled.split_whitespace().any(|other| other == *name)
                        || may_enable() && set(&control, format!("+{name}")).is_ok()
                })
        })
    }
}

fn set(file: &Path, value: impl ToString) -> io::Result<()> {
    fs_err::File::options().write(true).open(file)?.write_all(value.to_string().as_bytes())
}

fn unenforceable(limit: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Unsupported, format!("cannot enforce --{limit} on this host: {cause}")).hint(
        "run marcot where cgroups are delegated to it (systemd-run --user --scope marcot …) or as root, \
         or use --backend vm",
    )
}

/// The cgroups of one guest, which go when this is dropped.
#[derive(Serialize, Deserialize)]
pub struct Cgroups {
    #[serde(skip)]
    dir: PathBuf,
    /// Those that hold limits.
    limiting: Vec<PathBuf>,
    unified: Option<PathBuf>,
    freezer: Option<PathBuf>,
    made: Vec<PathBuf>,
}

impl Cgroups {
    /// Without limits it touches nothing.
    pub fn new(dir: &Path, limits: &Limits) -> Result<Cgroups> {
        let mut cgroups =
            Cgroups { dir: dir.into(), limiting: Vec::new(), unified: None, freezer: None, made: Vec::new() };
        if let Some(bytes) = limits.memory {
            let wanted: &[&str] = if limits.cpus.is_some() { &["memory", "cpu"] } else { &["memory"] };
            cgroups.limit_memory(bytes, wanted).map_err(|error| unenforceable("memory", error))?;
        }
        if let Some(cpus) = limits.cpus {
            cgroups.limit_cpus(cpus).map_err(|error| unenforceable("cpus", error))?;
        }
        if let Some(pids) = limits.pids {
            // The agent enforces this limit too, so a host without the controller will do.
            let most = (u64::from(pids) + AGENT_TASKS).min(MOST_TASKS);
            let _ = cgroups.with(&["pids"]).and_then(|(cgroup, _)| set(&cgroup.join("pids.max"), most));
        }
        Ok(cgroups)
    }

    /// Takes over those that this process described while it ran another program.
    pub fn inherit(dir: &Path, described: serde_json::Value) -> Result<Cgroups> {
        let mut cgroups: Cgroups = serde_json::from_value(described).map_err(Error::internal)?;
        cgroups.dir = dir.into();
        Ok(cgroups)
    }

    fn limit_memory(&mut self, bytes: u64, controllers: &[&str]) -> io::Result<()> {
        let bytes = bytes.saturating_add(AGENT_MEMORY);
        let (cgroup, unified) = self.with(controllers)?;
        let (memory, swap, swap_limit) = match unified {
            true => ("memory.max", "memory.swap.max", 0),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
        };
        set(&cgroup.join(memory), bytes)?;
        if cgroup.join(swap).exists() {
            set(&cgroup.join(swap), swap_limit)
        } else if std::fs::read_to_string("/proc/swaps").is_ok_and(|swaps| swaps.lines().count() > 1) {
            Err(io::Error::other("it has swap, which its kernel does not account (boot with swapaccount=1)"))
        } else {
            Ok(())
        }
    }

    fn limit_cpus(&mut self, cpus: f64) -> io::Result<()> {
        let quota = (cpus * PERIOD_MICROS).max(LEAST_QUOTA_MICROS).round();
        match self.with(&["cpu"])? {
            (cgroup, true) => set(&cgroup.join("cpu.max"), format!("{quota} {PERIOD_MICROS}")),
            (cgroup, false) => set(&cgroup.join("cpu.cfs_period_us"), PERIOD_MICROS)
                .and_then(|()| set(&cgroup.join("cpu.cfs_quota_us"), quota)),
        }
    }

    /// The guest's cgroup for the first of `controllers`, and whether it is the unified one. There is only
    /// one of those, so it is placed where the others can be had as well.
    fn with(&mut self, controllers: &[&str]) -> io::Result<(PathBuf, bool)> {
        if let Some(place) = Place::find(Some(controllers[0])) {
            if let Some(shared) = self.limiting.iter().find(|cgroup| cgroup.parent() == Some(&place.own)) {
                return Ok((shared.clone(), false));
            }
            let cgroup = self.make(&place.own)?;
            self.limiting.push(cgroup.clone());
            return Ok((cgroup, false));
        }
        if let Some(cgroup) = &self.unified {
            return Ok((cgroup.clone(), true));
        }
        let place = Place::find(None).ok_or_else(|| io::Error::other("no cgroups are mounted"))?;
        let parent = [controllers, &controllers[..1]].into_iter().find_map(|wanted| place.parent_for(wanted));
        let absent = || io::Error::other(format!("the {} controller is not delegated", controllers[0]));
        let cgroup = self.make(parent.ok_or_else(absent)?)?;
        self.limiting.push(cgroup.clone());
        Ok((self.unified.insert(cgroup).clone(), true))
    }

    fn make(&mut self, parent: &Path) -> io::Result<PathBuf> {
        let cgroup = parent.join(format!("marcot-{}", super::unique()));
        let mut note = fs_err::File::options().append(true).create(true).open(self.dir.join(NOTE))?;
        note.write_all(format!("{}\n", cgroup.display()).as_bytes())?;
        self.made.push(cgroup.clone());
        fs_err::create_dir(&cgroup)?;
        Ok(cgroup)
    }

    /// Puts a process that has no child yet under the limits.
    pub fn admit(&self, pid: Pid) -> Result<()> {
        (self.limiting.iter().try_for_each(|cgroup| set(&cgroup.join("cgroup.procs"), pid)))
            .map_err(|error| Error::from(error).context("cannot put the guest under its limits"))
    }

    /// Freezes every process that `init` has started, unless there is no freezer to be had. That of version
    /// 1 will not do: what it holds would outlive the supervisor, since even SIGKILL waits for the thaw.
    pub fn freeze(&mut self, init: Pid) -> Result<bool> {
        if self.freezer.is_none() {
            let own = || Some(Place::find(None)?.own);
            let usable =
                |dir: &PathBuf| rustix::fs::access(dir.join("cgroup.procs"), Access::WRITE_OK).is_ok();
            let parent = self.unified.clone().or_else(own).filter(usable);
            self.freezer = parent.and_then(|parent| self.make(&parent).ok());
        }
        let Some(freezer) = &self.freezer else { return Ok(false) };
        let frozen = set(&freezer.join("cgroup.freeze"), 1).and_then(|()| gather(freezer, init));
        if frozen.is_err() {
            let _ = self.thaw();
        }
        frozen.map(|()| true).map_err(|error| Error::from(error).context("cannot freeze the guest"))
    }

    /// Returns whether there is a freezer.
    pub fn thaw(&self) -> Result<bool> {
        let Some(freezer) = &self.freezer else { return Ok(false) };
        set(&freezer.join("cgroup.freeze"), 0)?;
        Ok(true)
    }

    /// Removes the cgroups, once the guest is gone.
    pub fn remove(&mut self) {
        if !self.made.is_empty() && self.made.drain(..).rev().all(|cgroup| remove(&cgroup).is_ok()) {
            let _ = std::fs::remove_file(self.dir.join(NOTE));
        }
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Moves the other processes of the PID namespace of `init` into a frozen cgroup, until none is left outside.
fn gather(freezer: &Path, init: Pid) -> io::Result<()> {
    let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/pid"));
    let guest = namespace(&init.to_string())?;
    let mut seen = HashSet::from([init.to_string()]);
    patiently(ErrorKind::TimedOut, || {
        let mut still = fs_err::read_to_string(freezer.join("cgroup.events"))?.contains("frozen 1");
        for entry in fs_err::read_dir("/proc")? {
            let pid = entry?.file_name().to_string_lossy().into_owned();
            if namespace(&pid).is_ok_and(|other| other == guest) && seen.insert(pid.clone()) {
                still = false;
                // It may have exited since.
                set(&freezer.join("cgroup.procs"), &pid)
                    .or_else(|e| namespace(&pid).map_or(Ok(()), |_| Err(e)))?;
            }
        }
        if still { Ok(()) } else { Err(ErrorKind::TimedOut.into()) }
    })
}

/// It waits for processes that are still dying.
fn remove(cgroup: &Path) -> io::Result<()> {
    match patiently(ErrorKind::ResourceBusy, || fs_err::remove_dir(cgroup)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Removes the cgroups that a dead supervisor left.
pub fn release(dir: &Path) -> Result<()> {
    let Ok(note) = std::fs::read_to_string(dir.join(NOTE)) else { return Ok(()) };
    // A line that a full disk cut short names no cgroup of ours.
    for cgroup in note.split_inclusive('\n').rev().filter_map(|line| line.strip_suffix('\n')) {
        remove(Path::new(cgroup))?;
    }
    Ok(fs_err::remove_file(dir.join(NOTE))?)
}
