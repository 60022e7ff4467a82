//! A sandbox, as a test sees it in every mode.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use super::command::Words;
use super::process::Process;
use super::{
    Cmd, History, JobInfo, JobList, Mode, Node, Nodes, SandboxInfo, State, Usage, World, eventually, plain,
};

/// It prints as its name.
pub struct Sandbox<'a> {
    pub name: String,
    pub(super) world: &'a World,
    steps: Cell<u32>,
    /// Each command in flight holds a copy.
    in_flight: Rc<()>,
}

impl fmt::Display for Sandbox<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl<'a> Sandbox<'a> {
    pub(super) fn new(world: &'a World, name: &str) -> Sandbox<'a> {
        Sandbox { name: name.into(), world, steps: Cell::new(0), in_flight: Rc::new(()) }
    }

    /// `marcot WORDS NAME`.
    pub fn verb(&self, words: &str) -> Cmd {
        self.world.marcot(words).arg(&self.name)
    }

    /// A command of marcot that counts as a step: in the restored mode, a restore comes before it.
    #[track_caller]
    pub fn step(&self, words: impl Words) -> Cmd {
        let step = self.steps.replace(self.steps.get() + 1);
        if self.world.mode == Mode::Restored && step > 0 && Rc::strong_count(&self.in_flight) == 1 {
            self.restore(step);
        }
        let mut command = self.world.marcot(words);
        command.token = Some(self.in_flight.clone());
        command
    }

    /// Replaces the guest with a restore of its checkpoint, if it runs and may have one.
    #[track_caller]
    fn restore(&self, step: u32) {
        let Ok(info) = self.verb("inspect").json().run().reply::<SandboxInfo>() else { return };
        if (info.state, info.history) != (State::Running, History::Machine) {
            return;
        }
        // The last step's own checkpoint is all there is of an idle guest, and adds no node to its history.
        if self.verb("stats").data::<Usage>().processes == 0 && self.world.node(&info.head).machine {
            self.verb("checkout").arg(info.head).ok();
        } else if step % 2 == 1 {
            let node: Node = self.verb("snapshot").data();
            self.verb("checkout").arg(node.id).ok();
        } else {
            self.verb("suspend").ok();
            self.verb("resume").ok();
        }
    }

    /// `marcot exec FLAGS NAME -- ARGV`.
    #[track_caller]
    pub fn argv(&self, flags: impl Words, argv: impl Words) -> Cmd {
        match self.world.mode {
            Mode::Plain => plain::exec(self, flags.words(), argv.words()),
            _ => self.step("exec").args(flags).args([&self.name, "--"]).args(argv),
        }
    }

    /// `marcot exec FLAGS NAME -- sh -c SCRIPT`.
    #[track_caller]
    pub fn exec(&self, flags: impl Words, script: &str) -> Cmd {
        self.argv(flags, ["sh", "-c", script])
    }

    /// Runs a script, all of whose commands must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.argv("", ["sh", "-ec", script]).ok()
    }

    /// Waits in the guest until a shell condition holds.
    #[track_caller]
    pub fn until(&self, condition: &str) {
        self.sh(&format!("until {condition}; do sleep 0.1; done"));
    }

    /// Starts a script with `exec -d`, and returns its job.
    #[track_caller]
    pub fn detach(&self, flags: &str, script: &str) -> String {
        self.exec(format!("-d {flags}"), script).ok().trim().into()
    }

    #[track_caller]
    pub fn job(&self, id: &str) -> Option<JobInfo> {
        self.verb("jobs").data::<JobList>().jobs.into_iter().find(|job| job.id == id)
    }

    #[track_caller]
    pub fn info(&self) -> SandboxInfo {
        self.verb("inspect").data()
    }

    #[track_caller]
    pub fn reaches(&self, state: State) -> SandboxInfo {
        eventually(&format!("the sandbox is {state}"), || self.info().state == state);
        self.info()
    }

    /// Newest first.
    #[track_caller]
    pub fn log(&self) -> Vec<Node> {
        self.verb("log").data::<Nodes>().nodes
    }

    #[track_caller]
    pub fn supervisor(&self) -> Process {
        self.info().pid.and_then(Process::find).expect("the sandbox has no supervisor")
    }

    /// The supervisor, and all that it has started.
    #[track_caller]
    pub fn processes(&self) -> Vec<Process> {
        let supervisor = self.supervisor();
        [supervisor.descendants(), vec![supervisor]].concat()
    }

    /// The host's process without which there is no guest: QEMU, or the guest's PID 1.
    #[track_caller]
    pub fn guest_process(&self) -> Process {
        let is_init = |process: &Process| {
            process.read("status").lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        };
        let wanted =
            |it: &Process| if self.world.is_vm() { it.name.starts_with("qemu") } else { is_init(it) };
        self.supervisor().descendants().into_iter().find(wanted).expect("the guest has no process")
    }
}
