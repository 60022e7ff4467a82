//! Machine history, beside what QEMU does by itself with the same guest.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use marcot::api::{ExecResult, Nodes, Sandboxes, Usage};
use marcot_backend::cache::Cache;
use marcot_backend::vm::baseline::{self, Bare};
use marcot_backend::{Host, Launch, Limits, Start, agent};
use marcot_protocol::job::{JobOutput, Spawn};
use marcot_protocol::mux::Item;
use marcot_protocol::{Outcome, Request, Setup, Track};
use marcot_store::Store;
use tokio::runtime::Runtime;

use crate::rig::{Goal, Home, MB, Rig, amount, compare, in_turns, median, megabytes, settle, verdict};

const FORKS: u32 = 100;
const IDLE: Duration = Duration::from_secs(10);

/// Restores a sandbox's head with nothing but QEMU: its machine state, or for a first node its image's template.
struct Baseline<'a> {
    rig: &'a Rig,
    runtime: Runtime,
    host: Host,
    node: marcot_store::Node,
}

impl Baseline<'_> {
    fn new<'a>(rig: &'a Rig, sandbox: &str) -> Baseline<'a> {
        let home = &rig.home.0;
        let store = Store::open(&home.join("store")).unwrap();
        rig.home.time(&format!("tag --force baseline {sandbox}"));
        let node = store.read(|catalog| catalog.node(catalog.resolve(sandbox)?)).unwrap();
        let host = Host { store, cache: Cache::new(home.join("cache")), kernels: home.join("kernels") };
        Baseline {
            rig,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
            host,
            node,
        }
    }

    fn restore(&self) -> Bare {
        let launch = Launch {
            dir: self.rig.path("bare"),
            owner: "bench".into(),
            image: self.node.tree,
            tree: self.node.tree,
            start: self.node.machine.map_or(Start::Fresh, Start::Machine),
            limits: Limits::default(),
            mounts: Default::default(),
            track: Some(Track::default()),
            setup: Setup::default(),
            console: Arc::new(|_| {}),
            report: Arc::new(|_| {}),
        };
        self.runtime.block_on(baseline::restore(&self.host, launch)).unwrap()
    }

    /// Restores the guest, and runs `true` in it.
    fn answer(&self) -> Bare {
        let bare = self.restore();
        self.runtime.block_on(async {
            agent::call::<()>(bare.agent(), &Request::Thaw).await.unwrap();
            let spawn = Spawn {
                id: "bare".into(),
                argv: vec![b"/bin/true".to_vec().into()],
                dir: b"/".to_vec().into(),
                ..Spawn::default()
            };
            let mut stream = bare.agent().open(&Request::Spawn(spawn)).await.unwrap();
            stream.rx.message::<Outcome<u32>>().await.unwrap().unwrap();
            while !matches!(stream.rx.next().await.unwrap().unwrap(), Item::Message(JobOutput::Exited(_))) {}
        });
        bare
    }

    fn migrate(&self) -> f64 {
        let file = tempfile::tempfile_in(self.rig.path("")).unwrap();
        self.runtime.block_on(self.answer().migrate(file)).unwrap().as_secs_f64()
    }
}

pub fn starting(rig: &Rig) {
    let home = &rig.home;
    home.time(&format!("create --name first --backend vm {}", rig.debian));
    let bare = Baseline::new(rig, "first");
    home.clear();
    settle();
    let mut run = || home.time(&format!("run --backend vm {} true", rig.debian));
    let [ours, theirs] = in_turns(15, [&mut run, &mut || bare.answer().began.elapsed().as_secs_f64()]);
    compare("`vm`: warm `run true`", ours, ("bare restore and command", theirs), Goal::Within(1.2));

    rig.create("on", "--backend vm");
    rig.create("off", "--backend vm --history off");
    let [on, off] = in_turns(31, [&mut || home.time("exec on true"), &mut || home.time("exec off true")]);
    compare("`vm`: `exec true` with machine history", on, ("with history off", off), Goal::Within(1.5));
    home.clear();
}

pub fn measure(rig: &Rig) {
    let (home, count) = (&rig.home, Cell::new(0));
    let checkpoint = |name: &str| {
        let result: ExecResult =
            home.ask(&format!("exec {name} -- echo {} >/root/file", count.replace(count.get() + 1)));
        result.capture_time.0.as_secs_f64()
    };
    let undo = |name: &str| {
        checkpoint(name);
        home.time(&format!("undo {name}"))
    };
    rig.create("box", "--backend vm");
    rig.create("large", "--backend vm --memory 4G");
    rig.create("dirty", "--backend vm");
    home.time("exec -d dirty -- exec python3 -c 'import os, time; held = os.urandom(1 << 20) * 300; open(\"/held\", \"w\"); time.sleep(1e6)'");
    home.time("exec dirty -- until test -e /held; do sleep 0.2; done");
    (0..10).for_each(|_| _ = checkpoint("box"));
    let bare = Baseline::new(rig, "box");
    std::thread::sleep(Duration::from_secs(5));
    settle();

    let [ours, large, dirty] =
        in_turns(21, [&mut || checkpoint("box"), &mut || checkpoint("large"), &mut || checkpoint("dirty")]);
    let migration = median((0..7).map(|_| bare.migrate()).collect());
    compare(
        "`vm`: a checkpoint after a small command",
        ours,
        ("uncapped migration to a file", migration),
        Goal::Faster(20.0),
    );
    let nodes = home.ask::<Nodes>("log box -n 21").nodes;
    amount(
        "`vm`: stored for it, on average",
        nodes.iter().map(|node| node.facts.size.0 as f64).sum::<f64>() / 21.0,
        Some(MB),
    );
    compare("`vm`: that checkpoint with 4 GiB", large, ("512 MiB", ours), Goal::Within(2.0));
    compare(
        "`vm`: that checkpoint, a moment after 300 MB were dirtied",
        dirty,
        ("before", ours),
        Goal::Within(2.0),
    );
    home.time("rm -f large dirty");

    // The command's own checkpoint comes after its answer.
    let answer = |name: &str| {
        let start = std::time::Instant::now();
        let result: ExecResult = home.ask(&format!("exec {name} true"));
        (start.elapsed() - result.capture_time.0).as_secs_f64()
    };
    let fork = || {
        let took = [home.time("fork box --name fork"), answer("fork")];
        home.time("rm -f fork");
        took
    };
    let seconds = |bare: Bare| bare.began.elapsed().as_secs_f64();
    let rounds: Vec<_> = (0..11)
        .map(|_| [[undo("box"), answer("box")], fork(), [seconds(bare.restore()), seconds(bare.answer())]])
        .collect();
    let of = |pick: &dyn Fn(&[[f64; 2]; 3]) -> f64| median(rounds.iter().map(pick).collect());
    for (which, verb) in ["undo", "fork"].into_iter().enumerate() {
        let work = format!("`vm`: `{verb}`, to the end of a first command");
        compare(
            &work,
            of(&|round| round[which].iter().sum()),
            ("bare restore and command", of(&|round| round[2][1])),
            Goal::Within(1.5),
        );
        compare(
            &format!("`vm`: `{verb}` alone"),
            of(&|round| round[which][0]),
            ("bare restore to the agent's greeting", of(&|round| round[2][0])),
            Goal::None,
        );
    }

    rig.create("deep", "--backend vm");
    rig.create("shallow", "--backend vm");
    (0..1000).for_each(|_| _ = checkpoint("deep"));
    (0..10).for_each(|_| _ = checkpoint("shallow"));
    let [deep, shallow] = in_turns(11, [&mut || checkpoint("deep"), &mut || checkpoint("shallow")]);
    compare("`vm`: a checkpoint at depth 1,000", deep, ("at depth 10", shallow), Goal::Within(1.5));
    let [deep, shallow] = in_turns(11, [&mut || undo("deep"), &mut || undo("shallow")]);
    compare("`vm`: an undo at depth 1,000", deep, ("at depth 10", shallow), Goal::Within(1.5));
    home.clear();
}

/// The seconds that the supervisors and their children have spent on a CPU.
fn cpu_time(home: &Home) -> f64 {
    fn of(pid: &str) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let each = threads.map(|thread| {
            let read = |name| std::fs::read_to_string(thread.path().join(name)).unwrap_or_default();
            let own = read("schedstat").split(' ').next().and_then(|nanos| nanos.parse::<f64>().ok());
            own.unwrap_or(0.0) / 1e9 + read("children").split_whitespace().map(of).sum::<f64>()
        });
        each.sum()
    }
    let sandboxes = home.ask::<Sandboxes>("ls").sandboxes;
    sandboxes.iter().map(|sandbox| of(&sandbox.pid.unwrap().to_string())).sum()
}

pub fn idle_forks(rig: &Rig) {
    let home = &rig.home;
    rig.create("box", "--backend vm");
    let bare = Baseline::new(rig, "box");
    home.time(&format!("fork box --name idle --count {FORKS}"));
    home.time("rm -f box");
    let alone = bare.restore();
    std::thread::sleep(IDLE * 2);
    let before = cpu_time(home);
    std::thread::sleep(IDLE);
    let busy = (cpu_time(home) - before).max(0.0) / f64::from(FORKS);
    let each = (1..=FORKS)
        .map(|fork| home.ask::<Usage>(&format!("stats idle-{fork}")).host_memory.0 as f64)
        .sum::<f64>()
        / f64::from(FORKS);
    let work = format!(
        "`vm`: each of {FORKS} idle forks with its supervisor, above a bare QEMU's {}",
        megabytes(alone.private_memory() as f64)
    );
    amount(&work, each - alone.private_memory() as f64, Some(8.0 * MB));
    let (millis, met) = (busy * 1e3, verdict(busy < 5e-6));
    println!("| `vm`: the CPU time of each in {IDLE:?} | {millis:.2} ms | | | none: {met} |");
    home.clear();
}
