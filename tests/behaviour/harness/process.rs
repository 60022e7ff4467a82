//! The processes that the run has started. It knows and ends no others.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

/// Names the directory that holds everything of one run.
pub const RUN_DIR: &str = "MARCOT_TEST_RUN";
/// For the last supervisors to finish exiting.
const GRACE: Duration = Duration::from_secs(10);

/// One process, which a later one with the same pid is not mistaken for.
#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    parent: u32,
    born: u64,
}

impl Process {
    /// `None` once it has exited.
    pub fn find(pid: u32) -> Option<Process> {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        // A leader that has exited waits as a zombie for its other threads, which still hold its files.
        let exited = ["Z", "X"].contains(&fields[0]) && fields[17] == "1";
        let (parent, born) = (fields[1].parse().ok()?, fields[19].parse().ok()?);
        (!exited).then(|| Process { pid, name: name.into(), parent, born })
    }

    /// All that the run has started and that still lives, orphans too.
    pub fn of_this_run() -> Vec<Process> {
        Process::find(std::os::unix::process::parent_id()).unwrap().descendants()
    }

    pub fn is_alive(&self) -> bool {
        Process::find(self.pid).is_some_and(|now| now.born == self.born)
    }

    pub fn descendants(&self) -> Vec<Process> {
        let pids =
            std::fs::read_dir("/proc").unwrap().filter_map(|e| e.ok()?.file_name().to_str()?.parse().ok());
        let all: Vec<_> = pids.filter_map(Process::find).collect();
        let mut found = vec![self.clone()];
        let mut next = 0;
        while let Some(parent) = found.get(next).map(|process| process.pid) {
            found.extend(all.iter().filter(|process| process.parent == parent).cloned());
            next += 1;
        }
        found.split_off(1)
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill_process(Pid::from_raw(self.pid.cast_signed()).unwrap(), signal);
        }
    }

    /// One of its files in /proc.
    pub fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default())
            .into()
    }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_interrupt(_: i32) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

/// Runs the tests in a child, and adopts every orphan. However the child ends, nothing outlives the run, and
/// a run that leaked fails.
pub fn watch_over_the_run() -> ExitCode {
    let dir = tempfile::Builder::new().prefix("marcot-test-").tempdir().unwrap();
    std::fs::set_permissions(dir.path(), PermissionsExt::from_mode(0o755)).unwrap();
    set_child_subreaper(Some(getpid())).unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note_interrupt as *const () as usize) };
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let tests =
        command.args(std::env::args_os().skip(1)).env(RUN_DIR, dir.path()).spawn().map(|child| child.id());
    let (tests, mut passed) = (tests.unwrap(), None);
    let mut reap = || {
        std::thread::sleep(Duration::from_millis(50));
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid.as_raw_nonzero().get().cast_unsigned() == tests {
                passed.get_or_insert(status.exit_status() == Some(0));
            }
        }
        passed.or(INTERRUPTED.load(Ordering::Relaxed).then_some(false))
    };
    let passed = std::iter::repeat_with(&mut reap).flatten().next() == Some(true);

    let (me, ended) = (Process::find(std::process::id()).unwrap(), Instant::now());
    while passed && !me.descendants().is_empty() && ended.elapsed() < GRACE {
        reap();
    }
    let mut leaks: Vec<_> =
        me.descendants().iter().map(|process| process.read("cmdline").replace('\0', " ")).collect();
    while !me.descendants().is_empty() && ended.elapsed() < super::PATIENCE {
        me.descendants().iter().for_each(|process| process.signal(Signal::KILL));
        reap();
    }
    for home in std::fs::read_dir(dir.path().join("homes")).into_iter().flatten().flatten() {
        leaks.extend(super::world::sandbox_dirs(&home.path()));
    }
    if let Err(error) = super::world::remove_tree(dir.path()) {
        leaks.push(format!("{}: {error}", dir.path().display()));
    }
    for leak in &leaks {
        eprintln!("left behind: {leak}");
    }
    ExitCode::from(u8::from(!passed || !leaks.is_empty()))
}
