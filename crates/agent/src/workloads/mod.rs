//! All processes but the agent: finding a job's descendants, freezing, limiting and measuring.

mod cgroups;
mod processes;
mod thrashing;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use marcot_protocol::job::JobId;
use marcot_protocol::{Cause, Failure, Outcome, Usage};
use tokio::sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::time::Instant;

pub use self::cgroups::Cgroups;
pub use self::processes::Mark;
use self::processes::Stopped;
use crate::failure::Context;

/// How long processes get to stand still.
const FREEZE_PATIENCE: Duration = Duration::from_secs(20);
/// How long a freeze by signals keeps to the order that hides it.
const FREEZE_COURTESY: Duration = Duration::from_millis(250);
/// Most freezes are over once the others have had a turn on the CPU.
const QUICK_TRIES: u32 = 4;
/// The most passes over a family that keeps growing while it is killed.
const KILL_PASSES: usize = 1000;
/// Marks are looked for in all processes, which is worth it only for this many finished jobs.
const SWEEP_BATCH: usize = 32;

/// Held for writing while the workloads are frozen.
static FROZEN: RwLock<()> = RwLock::const_new(());

/// Waits until the workloads are not frozen, and puts off a freeze while the result lives.
///
/// What the agent does on behalf of workloads stands still with them. Otherwise saved memory could hold a write
/// that the captured files lack, or take output for sent that the host never got.
pub async fn thawed() -> RwLockReadGuard<'static, ()> {
    FROZEN.read().await
}

pub fn kill(pid: i32, signal: i32) -> bool {
    // SAFETY: it takes no pointers.
    unsafe { libc::kill(pid, signal) == 0 }
}

/// All that descends from a job.
pub enum Family {
    Cgroup(String),
    Marked(Mark),
}

struct Freeze {
    stopped: Stopped,
    _gate: RwLockWriteGuard<'static, ()>,
}

pub struct Workloads {
    pub cgroups: Option<&'static Cgroups>,
    /// The limit on processes, where no cgroup enforces it.
    process_limit: Cell<Option<u32>>,
    families: RefCell<BTreeMap<JobId, Family>>,
    /// Jobs that are over, but may have left descendants.
    finished: RefCell<Vec<JobId>>,
    sweep_at: Cell<usize>,
    freeze: Mutex<Option<Freeze>>,
}

impl Workloads {
    pub fn new(cgroups: Option<&'static Cgroups>) -> Workloads {
        Workloads {
            cgroups,
            process_limit: Cell::default(),
            families: RefCell::default(),
            finished: RefCell::default(),
            sweep_at: Cell::new(SWEEP_BATCH),
            freeze: Mutex::default(),
        }
    }

    pub fn limit_pids(&self, pids: Option<u32>) -> Outcome<()> {
        match self.cgroups {
            Some(cgroups) => cgroups.limit_pids(pids)?,
            None => self.process_limit.set(pids),
        }
        Ok(())
    }

    pub fn process_limit(&self) -> Option<u32> {
        self.process_limit.get()
    }

    pub fn adopt(&self, job: &JobId, family: Family) {
        self.families.borrow_mut().insert(job.clone(), family);
    }

    /// From now on the job's family is remembered only while one of it lives.
    pub fn release(&self, job: &JobId) {
        self.finished.borrow_mut().push(job.clone());
        self.sweep();
    }

    /// Forgets the finished jobs that have no descendants left.
    pub fn sweep(&self) {
        let (mut finished, mut families) = (self.finished.borrow_mut(), self.families.borrow_mut());
        if self.cgroups.is_none() && finished.len() < self.sweep_at.get() {
            return;
        }
        let marks = if self.cgroups.is_none() { processes::marks() } else { BTreeSet::new() };
        finished.retain(|job| {
            let lives = match (families.get(job), self.cgroups) {
                (Some(Family::Cgroup(name)), Some(cgroups)) => !cgroups.remove(name),
                (Some(Family::Marked(mark)), _) => mark.is_among(&marks),
                _ => false,
            };
            if !lives {
                families.remove(job);
            }
            lives
        });
        self.sweep_at.set(finished.len() + SWEEP_BATCH);
    }

    /// Signals each descendant of a job once, and tells whether there was any.
    pub fn signal_family(&self, job: &JobId, signal: i32) -> bool {
        let families = self.families.borrow();
        match (families.get(job), self.cgroups) {
            (Some(Family::Cgroup(name)), Some(cgroups)) => {
                (signal == libc::SIGKILL && cgroups.kill(name).is_ok())
                    || signal_each(|| cgroups.members(name).into_iter(), signal)
            }
            (Some(Family::Marked(mark)), _) => signal_each(|| mark.members(), signal),
            _ => false,
        }
    }

    pub async fn freeze(&self) -> Outcome<()> {
        let mut state = self.freeze.lock().await;
        if state.is_some() {
            return Ok(());
        }
        let late = || Failure::new(Cause::System, "the sandbox's processes did not stand still in time");
        let start = Instant::now();
        let gate = match FROZEN.try_write() {
            Ok(gate) => gate,
            Err(_) => tokio::time::timeout(FREEZE_PATIENCE, FROZEN.write()).await.map_err(|_| late())?,
        };
        if let Some(cgroups) = self.cgroups {
            cgroups.set_frozen(true)?;
        }
        let freeze = state.insert(Freeze { stopped: Stopped::default(), _gate: gate });
        let mut tries = 0;
        while !match self.cgroups {
            Some(cgroups) => cgroups.is_frozen(),
            None => freeze.stopped.advance(start.elapsed() > FREEZE_COURTESY),
        } {
            tries += 1;
            if tries <= QUICK_TRIES {
                std::thread::yield_now();
            } else if start.elapsed() < FREEZE_PATIENCE {
                tokio::time::sleep(Duration::from_millis(1)).await;
            } else {
                self.undo(state.take());
                return Err(late());
            }
        }
        Ok(())
    }

    pub async fn thaw(&self) {
        self.undo(self.freeze.lock().await.take());
    }

    fn undo(&self, freeze: Option<Freeze>) {
        match (freeze, self.cgroups) {
            (Some(_), Some(cgroups)) => cgroups.thaw(),
            (Some(freeze), None) => freeze.stopped.resume(),
            (None, _) => {}
        }
    }

    /// How many processes the kernel has killed for want of memory. Without cgroups, that is on the whole host.
    pub fn oom_kills(&self) -> u64 {
        self.cgroups.map_or_else(processes::oom_kills, Cgroups::oom_kills)
    }

    pub fn usage(&self) -> Outcome<Usage> {
        let disk = rustix::fs::statvfs("/").context("measuring the disk")?;
        Ok(Usage {
            disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            disk_free: disk.f_bavail * disk.f_frsize,
            ..self.cgroups.map_or_else(processes::usage, Cgroups::usage)
        })
    }
}

fn signal_each<I: Iterator<Item = i32>>(members: impl Fn() -> I, signal: i32) -> bool {
    if signal != libc::SIGKILL {
        return members().collect::<Vec<_>>().into_iter().filter(|&pid| kill(pid, signal)).count() > 0;
    }
    // Each death makes room for a fork bomb to grow again, so nobody dies until all have been stopped.
    let mut any = false;
    for signal in [libc::SIGSTOP, libc::SIGKILL] {
        let mut reached = BTreeSet::new();
        for _ in 0..KILL_PASSES {
            if members().filter(|&pid| reached.insert(pid) && kill(pid, signal)).count() == 0 {
                break;
            }
            any = true;
        }
    }
    any
}
