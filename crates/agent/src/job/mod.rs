//! Jobs from their start to their exit, and the reaping of every process.

mod exec;
mod input;
mod output;
mod stdio;
mod tail;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use marcot_protocol::job::{Exit, JobId, JobSummary, Spawn, Window};
use marcot_protocol::mux::{Receiver, Sender, Stream};
use marcot_protocol::{Cause, Failure, Outcome};
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, WaitStatus};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;

pub use self::exec::DEFAULT_PATH;
use self::exec::Surroundings;
use self::input::Input;
use self::output::{Output, Source};
use self::stdio::Ends;
use self::tail::Lane;
use crate::failure::{Context, checked};
use crate::guest::guest;
use crate::tasks::{self, blocking};
use crate::users::Account;
use crate::workloads::{Family, Mark, Workloads, kill, thawed};

/// How long killed processes get to be gone.
const KILL_PATIENCE: Duration = Duration::from_secs(20);
const HIGHEST_SIGNAL: i32 = 64;

struct Job {
    summary: JobSummary,
    /// Of the first process; zero until there is one.
    pid: Arc<AtomicI32>,
    /// Taken when that process has been reaped, and its id may be another's.
    exit: Option<oneshot::Sender<Exit>>,
    /// A SIGKILL came from the host, and so not from the kernel.
    killed: bool,
    /// The count of kills for want of memory at its start.
    oom_kills: u64,
    terminal: Option<Rc<AsyncFd<OwnedFd>>>,
    streams: Option<(mpsc::UnboundedSender<Sender>, mpsc::UnboundedSender<Receiver>)>,
}

pub struct Jobs {
    workloads: &'static Workloads,
    table: RefCell<BTreeMap<JobId, Job>>,
    reaped: Notify,
    /// The count of kills for want of memory when a job last failed, which accounts for all up to then.
    oom_kills: Cell<u64>,
}

/// A job that has started.
struct Started {
    pid: u32,
    exited: oneshot::Receiver<Exit>,
    /// The agent's ends and the job's, unless it writes to the console.
    ends: Option<(Ends, Ends)>,
}

fn no_such_job(id: &JobId) -> Failure {
    Failure::new(Cause::NoSuchJob, format!("no job {id} is running"))
}

fn check_signal(signal: i32) -> Outcome<()> {
    match signal {
        0..=HIGHEST_SIGNAL => Ok(()),
        _ => Err(Failure::new(Cause::Invalid, format!("there is no signal {signal}"))),
    }
}

impl Jobs {
    /// Must run before any thread starts, since all of them have to block SIGCHLD.
    pub fn start(workloads: &'static Workloads) -> io::Result<&'static Jobs> {
        // SAFETY: the set is initialised before it is read, and the new descriptor has no other owner.
        let signals = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            checked(libc::sigprocmask(libc::SIG_SETMASK, &set, std::ptr::null_mut()))?;
            OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &set, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC))?)
        };
        let signals = tasks::watch(signals, Interest::READABLE)?;
        let jobs =
            Jobs { workloads, table: RefCell::default(), reaped: Notify::new(), oom_kills: Cell::new(0) };
        let jobs: &Jobs = Box::leak(Box::new(jobs));
        tokio::task::spawn_local(async move {
            while let Ok(mut ready) = signals.readable().await {
                ready.clear_ready();
                // Room for the process's pending signal and this thread's.
                let _ = rustix::io::read(&signals, &mut [0; 2 * size_of::<libc::signalfd_siginfo>()]);
                jobs.reap();
            }
        });
        Ok(jobs)
    }

    fn reap(&self) {
        let mut table = self.table.borrow_mut();
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let is_it =
                |job: &&mut Job| job.exit.is_some() && job.pid.load(Ordering::SeqCst) == pid.as_raw_pid();
            if let Some(job) = table.values_mut().find(is_it)
                && let Some(exit) = job.exit.take()
            {
                let _ = exit.send(self.classify(status, job));
            }
        }
        self.workloads.sweep();
        self.reaped.notify_waiters();
    }

    fn classify(&self, status: WaitStatus, job: &Job) -> Exit {
        let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
        // The kernel does not say who sent a SIGKILL, only how many it has sent for want of memory.
        let starved = status.exit_status() != Some(0) && {
            let count = self.workloads.oom_kills();
            count > self.oom_kills.replace(count).max(job.oom_kills)
        };
        match status.terminating_signal() {
            Some(libc::SIGKILL) if starved && !job.killed => Exit::OutOfMemory,
            Some(signal) => Exit::Signal(byte(signal)),
            // How a shell reports that its last command was killed.
            None if starved && status.exit_status() == Some(128 + libc::SIGKILL) => Exit::OutOfMemory,
            None => Exit::Code(status.exit_status().map_or(u8::MAX, byte)),
        }
    }

    /// Enters a job in the table and starts its first process. If that fails, nothing is left of it.
    async fn launch(&self, spawn: Spawn, to_console: bool) -> Outcome<Started> {
        let id = spawn.id.clone();
        if self.table.borrow().contains_key(&id) {
            return Err(Failure::new(Cause::Invalid, format!("job {id} exists already")));
        }
        let (name, cgroup) = self.workloads.cgroups.map(|cgroups| cgroups.add()).transpose()?.unzip();
        if let Some(name) = name {
            self.workloads.adopt(&id, Family::Cgroup(name));
        }
        let summary = JobSummary {
            id: id.clone(),
            argv: spawn.argv.clone(),
            terminal: spawn.terminal.is_some(),
            stdin: spawn.stdin,
        };
        let (pid, (exit, exited)) = (Arc::new(AtomicI32::new(0)), oneshot::channel());
        let job = Job {
            summary,
            pid: pid.clone(),
            exit: Some(exit),
            killed: false,
            oom_kills: self.workloads.oom_kills(),
            terminal: None,
            streams: None,
        };
        self.table.borrow_mut().insert(id.clone(), job);

        drop(thawed().await);
        let process_limit = self.workloads.process_limit();
        let started = blocking(move || {
            let account = Account::find(&spawn.user)?;
            let ends = (!to_console).then(|| Ends::open(&spawn, &account)).transpose();
            let ends = ends.context("opening the job's standard streams")?;
            let console = [guest().null.as_fd(), rustix::stdio::stdout(), rustix::stdio::stderr()];
            let stdio = ends.as_ref().map_or(console, |(_, theirs)| theirs.standard());
            let mark = cgroup
                .is_none()
                .then(Mark::apply)
                .transpose()
                .context("making the job's cgroup namespace")?;
            exec::start(&spawn, Surroundings { account: &account, stdio, cgroup, process_limit }, &pid)?;
            Ok((Started { pid: pid.load(Ordering::SeqCst).unsigned_abs(), exited, ends }, mark))
        });
        let (started, mark) = started.await.inspect_err(|_| self.forget(&id))?;
        if let Some(mark) = mark {
            self.workloads.adopt(&id, Family::Marked(mark));
        }
        Ok(started)
    }

    fn forget(&self, id: &JobId) {
        self.table.borrow_mut().remove(id);
        self.workloads.release(id);
    }

    /// Runs a job to its end. It outlives `stream` and any that is attached later.
    pub async fn run(&self, spawn: Spawn, mut stream: Stream) {
        let id = spawn.id.clone();
        let started = self.launch(spawn, false).await.and_then(|started| {
            self.connect(&id, started).context("watching the job's standard streams").inspect_err(|_| {
                let _ = self.signal(&id, libc::SIGKILL, true);
                self.forget(&id);
            })
        });
        let (pid, mut input, mut output) = match started {
            Ok(parts) => parts,
            Err(failure) => return drop(stream.tx.send(&Outcome::<u32>::Err(failure)).await),
        };
        let ((senders, mut next_sender), (receivers, mut next_receiver)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        if let Some(job) = self.table.borrow_mut().get_mut(&id) {
            job.streams = Some((senders, receivers));
        }
        let Stream { tx, rx } = stream;
        tokio::select! {
            biased;
            () = on_newest(tx, &mut next_sender, async |tx| output.deliver(pid, tx).await.is_ok()) => {}
            () = on_newest(rx, &mut next_receiver, async |rx| { input.feed(rx).await; false }) => {}
        }
        drop(input);
        self.forget(&id);
        // An attach that came too late by a hair.
        while let Ok(mut tx) = next_sender.try_recv() {
            let _ = tx.send(&Outcome::<u32>::Err(no_such_job(&id))).await;
        }
        drop(next_receiver);
        output.discard().await;
    }

    fn connect(&self, id: &JobId, started: Started) -> io::Result<(u32, Input, Output)> {
        let watch = |fd, interest| tasks::watch(fd, interest).map(Rc::new);
        let (input, sources) = match started.ends {
            Some((Ends::Terminal(master), Ends::Terminal(slave))) => {
                let master = watch(master, Interest::READABLE | Interest::WRITABLE)?;
                if let Some(job) = self.table.borrow_mut().get_mut(id) {
                    job.terminal = Some(master.clone());
                }
                (Input::new(Some(master.clone()), true), vec![Source::new(master, Lane::Stdout, Some(slave))])
            }
            Some((Ends::Pipes { stdin, stdout, stderr }, _)) => {
                let stdin = stdin.map(|stdin| watch(stdin, Interest::WRITABLE)).transpose()?;
                let source = |fd, lane| watch(fd, Interest::READABLE).map(|fd| Source::new(fd, lane, None));
                (Input::new(stdin, false), vec![source(stdout, Lane::Stdout)?, source(stderr, Lane::Stderr)?])
            }
            _ => (Input::new(None, false), Vec::new()),
        };
        Ok((started.pid, input, Output::new(sources, started.exited)))
    }

    /// Runs a program with its output on the console. At the time limit it is killed, and the result is `None`.
    pub async fn run_on_console(&self, spawn: Spawn, limit: Duration) -> Outcome<Option<Exit>> {
        let id = spawn.id.clone();
        let started = self.launch(spawn, true).await?;
        let exit = timeout(limit, started.exited).await.ok().and_then(Result::ok);
        if exit.is_none() {
            let _ = self.signal(&id, libc::SIGKILL, true);
        }
        self.forget(&id);
        Ok(exit)
    }

    pub async fn attach(&self, id: &JobId, mut stream: Stream) {
        let streams = self.table.borrow().get(id).and_then(|job| job.streams.clone());
        match streams {
            Some((senders, receivers)) => drop((senders.send(stream.tx), receivers.send(stream.rx))),
            None => drop(stream.tx.send(&Outcome::<u32>::Err(no_such_job(id))).await),
        }
    }

    pub fn list(&self) -> Vec<JobSummary> {
        self.table
            .borrow()
            .values()
            .filter(|job| job.streams.is_some())
            .map(|job| job.summary.clone())
            .collect()
    }

    pub fn signal(&self, id: &JobId, signal: i32, all: bool) -> Outcome<()> {
        check_signal(signal)?;
        let mut table = self.table.borrow_mut();
        let job = table.get_mut(id);
        let known = job.is_some();
        if let Some(job) = job {
            job.killed |= signal == libc::SIGKILL;
            let pid = job.pid.load(Ordering::SeqCst);
            // A group is signalled in one step, which no fork outruns. Other signals must not arrive twice.
            if pid > 1 && job.exit.is_some() && (!all || signal == libc::SIGKILL) && !kill(-pid, signal) {
                kill(pid, signal);
            }
        }
        if (all && self.workloads.signal_family(id, signal)) || known { Ok(()) } else { Err(no_such_job(id)) }
    }

    pub fn resize(&self, id: &JobId, size: Window) -> Outcome<()> {
        let table = self.table.borrow();
        let terminal = table.get(id).ok_or_else(|| no_such_job(id))?.terminal.as_ref();
        let terminal =
            terminal.ok_or_else(|| Failure::new(Cause::Invalid, format!("job {id} has no terminal")))?;
        stdio::resize(&**terminal, size).context("resizing the terminal")
    }

    pub async fn end_all(&self, signal: i32, grace: Duration) -> Outcome<()> {
        check_signal(signal)?;
        for (signal, patience) in [(signal, grace), (libc::SIGKILL, KILL_PATIENCE)] {
            self.table.borrow_mut().values_mut().for_each(|job| job.killed |= signal == libc::SIGKILL);
            if has_children() {
                kill(-1, signal);
                // A stopped process would handle the signal only when somebody continued it.
                kill(-1, libc::SIGCONT);
            }
            self.workloads.thaw().await;
            let gone = async {
                while has_children() {
                    self.reaped.notified().await;
                    if signal == libc::SIGKILL {
                        // A job that was starting may have been missed.
                        kill(-1, signal);
                    }
                }
            };
            if !has_children() || timeout(patience, gone).await.is_ok() {
                return Ok(());
            }
        }
        Err(Failure::new(Cause::System, "some processes are stuck in the kernel, and cannot be killed"))
    }
}

/// Every process descends from PID 1, so without children it is alone.
fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::waitid(WaitId::All, options).is_ok()
}

/// Works on one half of a stream after another, leaving each for a newer one, until `work` says that it is done.
async fn on_newest<T>(
    first: T,
    newer: &mut mpsc::UnboundedReceiver<T>,
    mut work: impl AsyncFnMut(T) -> bool,
) {
    let mut next = Some(first);
    while let Some(half) = next.take() {
        tokio::select! {
            biased;
            newest = newer.recv() => next = newest,
            done = work(half) => if !done {
                next = newer.recv().await;
            },
        }
    }
}
