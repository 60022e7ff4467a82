//! One piece of work, its sudden end, and what must hold afterwards.

use std::time::{Duration, Instant};

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rustix::process::Signal;

use super::leaks::Traces;
use crate::harness::process::Process;
use crate::harness::*;

/// The size of the file in the image that is pulled.
pub const PULLED: usize = 2 << 20;

/// Prints all that a restore must bring back, without any help from marcot.
const WALK: &str = "{ find . -type d; find . ! -type d -exec stat -c '%N %a %u %h %s %Y' {} +
                      find . -type f -exec md5sum {} +; } | sort";

/// Changes files in many ways. `/run` is only memory.
fn change(n: u32) -> String {
    format!(
        "rm -rf junk dir{}; mkdir dir{n}; for i in 1 2 3 4 5 6 7 8 9; do echo {n} $i > dir{n}/$i; done
         head -c 200000 /dev/urandom >> large; ln -sfn dir{n} link; ln dir{n}/1 dir{n}/hard; chmod 600 dir{n}/2
         echo {n} > count; echo {n} > /run/count",
        n - 1
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Exec,
    /// The time between a command's end and its answer.
    Capture,
    Undo,
    Fork,
    Pull,
    Gc,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victim {
    Client,
    Supervisor,
    /// QEMU, or the agent in its namespaces.
    Guest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Nothing,
    FullDisk,
    /// It takes every process along.
    PowerLoss,
}

/// A node that marcot has acknowledged, and the walk of its files.
#[derive(Clone)]
struct Promise {
    node: String,
    files: String,
}

impl Promise {
    fn of(result: ExecResult) -> Option<Promise> {
        let files = result.stdout;
        result.node.filter(|_| result.exit_code == Some(0)).map(|node| Promise { node, files })
    }
}

pub struct Round<'a> {
    t: &'a World,
    sb: Sandbox<'a>,
    fork: Sandbox<'a>,
    image: &'a str,
    work: Work,
    dice: SmallRng,
    promises: Vec<Promise>,
    /// So many of them are synced.
    synced: usize,
    succeeded: bool,
    /// How long a command takes just now.
    pub pace: Duration,
    pub traces: Traces,
}

impl<'a> Round<'a> {
    pub fn prepare(t: &'a World, work: Work, image: &'a str, mut dice: SmallRng) -> Round<'a> {
        // Limits are what makes cgroups.
        let sb =
            t.sandbox_with(if !t.is_vm() && dice.random() { "--memory 256m --pids-limit 99" } else { "" });
        let garbage = (work == Work::Gc).then(|| sb.node("head -c 1000000 /dev/urandom > junk"));
        let commit = |n| Promise::of(sb.exec("", &format!("{}; {WALK}", change(n))).data()).unwrap();
        let first = commit(1);
        t.marcot(["tag", "synced", &first.node]).ok();
        let start = Instant::now();
        let (promises, pace) = (vec![first, commit(2)], start.elapsed());
        if let Some(node) = garbage {
            t.marcot(["drop", &node]).ok();
        }
        let (fork, traces) = (t.named(&t.name()), Traces::default());
        Round { t, sb, fork, image, work, dice, promises, synced: 1, succeeded: false, pace, traces }
    }

    fn command(&self) -> Cmd {
        let Round { t, sb, fork, image, .. } = self;
        match self.work {
            Work::Exec => sb.exec("", &format!("{}; {WALK}", change(3))),
            Work::Capture => sb.exec("-i", &format!("{}; {WALK}; touch /run/ready; read go", change(3))),
            Work::Undo => sb.verb("undo"),
            Work::Fork => sb.verb("fork").args(["--name", &fork.name]),
            Work::Pull => t.marcot("image pull").arg(image),
            Work::Gc => t.marcot("gc"),
        }
        .json()
    }

    /// Does the work, and kills the victim at this moment of it. If the work ends first, returns how long it took.
    pub fn interrupt(
        &mut self,
        victim: Victim,
        moment: Duration,
        trouble: Trouble,
        disk: &mut Disk,
    ) -> Option<Duration> {
        let t = self.t;
        if trouble == Trouble::PowerLoss && self.dice.random() {
            self.sb.verb("snapshot").ok();
            self.synced = self.promises.len();
        }
        let mut processes = self.traces.gather(t);
        let waiting = (self.work == Work::Capture).then(|| {
            let client = self.command().spawn();
            let ready = format!("{}:/run/ready", self.sb);
            eventually("it has written", || t.marcot(["fs", "stat", &ready]).run().status == 0);
            client
        });
        match (trouble, self.dice.random_range(0..3)) {
            (Trouble::FullDisk, _) => disk.leave_free(4096 * self.dice.random_range(0..100)),
            (Trouble::PowerLoss, 0) => disk.commit_journal(),
            _ => {}
        }
        let mut client = match waiting {
            Some(mut client) => {
                client.send("\n");
                client
            }
            None => self.command().spawn(),
        };
        let start = Instant::now();
        while client.is_running() && start.elapsed() < moment {
            std::thread::sleep((moment / 16).min(moment.saturating_sub(start.elapsed())));
        }
        let took = start.elapsed();

        if self.work == Work::Fork {
            processes = self.traces.gather(t);
        }
        let is_victim = |it: &&Process| match victim {
            Victim::Client => false,
            Victim::Supervisor => it.name == "marcot",
            Victim::Guest => it.name.starts_with("qemu") || it.name == "marcot-agent",
        };
        let chosen = Vec::from_iter(processes.iter().filter(is_victim)).choose(&mut self.dice).copied();
        let in_time = client.is_running();
        if trouble == Trouble::PowerLoss {
            if self.dice.random() {
                // The kernel may write any file at any time, and the worst is a catalog that is ahead of its packs.
                std::fs::File::open(t.home().join("store/catalog-wal")).unwrap().sync_all().unwrap();
            }
            disk.cut_power();
        }
        match victim {
            _ if trouble == Trouble::PowerLoss && in_time => client.signal(Signal::KILL),
            Victim::Client if in_time => client.signal(Signal::KILL),
            Victim::Client => {}
            _ => chosen.expect("the victim is not there").signal(Signal::KILL),
        }
        let output = client.wait();
        self.traces.gather(t);
        match trouble {
            Trouble::Nothing => {}
            Trouble::FullDisk => disk.empty(),
            Trouble::PowerLoss => {
                self.traces.wipe(t);
                disk.reboot();
            }
        }
        eventually("the victim is gone", || !chosen.is_some_and(Process::is_alive));

        self.succeeded = output.status == 0;
        if self.succeeded && matches!(self.work, Work::Exec | Work::Capture) {
            self.promises.extend(Promise::of(output.reply().unwrap()));
        }
        (!in_time).then_some(took)
    }

    pub fn check(&mut self, trouble: Trouble) {
        let (t, powered) = (self.t, trouble != Trouble::PowerLoss);
        assert_eq!(t.marcot("fsck").data::<Checked>().damage, []);
        let files = go_on(&self.sb);
        // After power loss the sandbox may be at any node. Work that was cut off may be half done.
        let expected = match self.work {
            _ if !powered => None,
            Work::Fork | Work::Pull | Work::Gc => self.promises.get(1),
            Work::Exec | Work::Capture => self.promises.get(2),
            Work::Undo => self.promises.first().filter(|_| self.succeeded),
        };
        assert_eq!(expected.map_or(&files, |it| &it.files), &files, "the sandbox's files");

        match self.work {
            Work::Fork => self.check_fork(self.succeeded && powered),
            Work::Pull => self.check_image(),
            _ => {}
        }
        assert_eq!(t.node("synced").id, self.promises[0].node);
        for (index, promise) in self.promises.iter().enumerate() {
            self.check_node(promise, powered || index < self.synced);
        }
        if !powered {
            assert_eq!(t.sandbox().sh("echo new"), "new\n");
        }

        self.traces.gather(t);
        t.marcot("tag --delete synced").ok();
        for name in t.sandboxes() {
            // One that was never kept may be going by itself.
            let removal = t.marcot(["rm", "-f", &name]).json().run().reply::<Done>();
            assert!(matches!(removal, Ok(_) | Err(Error { code: Code::NotFound, .. })), "{removal:?}");
        }
    }

    /// A fork that was not acknowledged is whole, or goes by itself.
    fn check_fork(&self, acknowledged: bool) {
        let mut files = None;
        eventually("the fork is gone or can be used", || {
            files = walk(&self.fork);
            files.is_some() || !self.t.sandboxes().contains(&self.fork.name)
        });
        assert!(files.is_some() || !acknowledged, "the fork is gone");
        assert!(files.is_none_or(|files| self.promises.iter().any(|it| it.files == files)));
    }

    /// An image that is listed is whole, and a pull that was cut off can be repeated.
    fn check_image(&self) {
        let Round { t, image, .. } = self;
        if t.marcot("image inspect").arg(image).run().status != 0 {
            assert!(!self.succeeded, "the image is gone");
            t.marcot("image pull").arg(image).ok();
        }
        assert!(t.run("--pull never", image, "cat /large").run().exits(0).stdout == noise(PULLED));
        t.marcot("image rm").arg(image).ok();
    }

    /// One that is not `owed` may be gone, or have lost its machine state.
    fn check_node(&self, Promise { node, files }: &Promise, owed: bool) {
        let shown = self.t.marcot(["show", "--name-status", node]).json().run().reply::<Shown>();
        let machine = match shown {
            Err(Error { code: Code::NotFound, .. }) if !owed => return,
            shown => shown.unwrap().node.machine,
        };
        assert!(machine == self.t.is_vm() || !owed, "{node} has lost its machine state");
        self.sb.verb(if machine { "checkout" } else { "checkout --restart" }).arg(node).ok();
        let memory = if machine { "cmp count /run/count" } else { "" };
        assert_eq!(&self.sb.sh(&format!("{WALK}; {memory}")), files, "the files of {node}");
    }
}

fn walk(sb: &Sandbox) -> Option<String> {
    let output = (sb.verb("start").run().status == 0).then(|| sb.exec("", WALK).run());
    output.filter(|output| output.status == 0).map(|output| output.text())
}

/// Starts the sandbox if it has crashed, and returns its files. A command whose client was killed is let finish.
fn go_on(sb: &Sandbox) -> String {
    let mut files = None;
    eventually("the sandbox can be used", || {
        files = walk(sb);
        files.is_some()
    });
    eventually("no job runs", || {
        let mut jobs = sb.verb("jobs").data::<JobList>().jobs;
        jobs.retain(|job| job.state == JobState::Running);
        // It may wait for input that its client did not live to send.
        jobs.iter().for_each(|job| drop(sb.verb("attach -i").arg(&job.id).input("").run()));
        jobs.is_empty()
    });
    files.unwrap()
}
