//! A sandbox and a server in steady use. Nothing tidies up but marcot itself.
//!
//! `MARCOT_SOAK_MINUTES` is its length. The first third fills the history, and the last must be as the second.

use std::io::Write;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use crate::harness::process::Process;
use crate::harness::*;

/// What is watched, and by how much it may rise besides a twentieth.
const GAUGES: [(&str, u64); 8] = [
    ("supervisor, KiB", 512),
    ("guest, KiB", 512),
    ("server, KiB", 512),
    ("supervisor, descriptors", 2),
    ("guest, descriptors", 2),
    ("server, descriptors", 2),
    ("disk without logs, KiB", 1024),
    ("nodes", 10),
];

fn memory(process: &Process) -> u64 {
    let status = process.read("status");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Without those of packs, of which a store keeps the last 32 open.
fn descriptors(process: &Process) -> u64 {
    let all = std::fs::read_dir(format!("/proc/{}/fd", process.pid)).unwrap().flatten();
    let targets = all.filter_map(|descriptor| descriptor.path().read_link().ok());
    let (packs, others): (Vec<_>, Vec<_>) =
        targets.partition(|target| target.parent().is_some_and(|dir| dir.ends_with("store/packs")));
    assert!(packs.len() <= 40, "{packs:?}");
    others.len() as u64
}

fn read_gauges(t: &World, sb: &Sandbox, server: &Process) -> Option<[u64; 8]> {
    let processes = sb.processes();
    let guest = processes.iter().find(|it| it.name.starts_with("qemu") || it.name == "marcot-agent")?;
    let all = [processes.last()?, guest, server];
    // The logs have a size of their own, which half an hour does not reach.
    let disk = t.host("du", "-sk --exclude *.jsonl --exclude *.old home").run().text();
    let rest = [disk.split('\t').next()?.parse().ok()?, t.marcot("df").data::<Space>().nodes];
    // A guest may move to a new QEMU at any time.
    let alive = all.iter().all(|process| process.is_alive());
    alive.then(|| [&all.map(memory)[..], &all.map(descriptors), &rest].concat().try_into().unwrap())
}

/// Some of all that a user does, through the server.
fn work(t: &World, server: &Server, sb: &Sandbox, port: u16, turn: usize) {
    let marcot = |words: String| server.marcot(t, words);
    let sh = |flags: &str, name: &str, script: &str| {
        marcot(format!("exec {flags} {name} -- sh -ec")).arg(script).ok()
    };
    let script = format!(
        "rm -rf dir*; mkdir dir{turn}; head -c 200000 /dev/urandom > dir{turn}/noise; echo {turn} > turn
         nc host.marcot.internal {port}"
    );
    assert_eq!(sh("", &sb.name, &script), "hello\n");
    assert_eq!(marcot(format!("cat {sb}:/work/turn")).ok(), format!("{turn}\n"));
    match turn % 4 {
        0 => {
            marcot(format!("fs write {sb}:/work/turn")).input("mistake").ok();
            marcot(format!("undo {sb}")).ok();
        }
        1 => {
            let fork = t.name();
            marcot(format!("fork {sb} --name {fork}")).ok();
            assert_eq!(sh("", &fork, "cat turn"), format!("{turn}\n"));
            marcot(format!("rm -f {fork}")).ok();
        }
        2 => {
            let job = sh("-d", &sb.name, "seq 1000");
            assert_eq!(marcot(format!("attach {sb} {job}")).ok().lines().count(), 1000);
            marcot(format!("ack {sb} {job}")).ok();
        }
        _ => {
            let mut left = marcot(format!("exec {sb} -- sh -c")).arg("echo running; sleep 1").spawn();
            left.expect("running");
            drop(left);
            let jobs = || marcot(format!("jobs {sb}")).data::<JobList>().jobs;
            eventually("it ends", || jobs().iter().all(|job| job.state != JobState::Running));
            for job in jobs() {
                marcot(format!("ack {sb} {}", job.id)).ok();
            }
        }
    }
}

pub fn long_use_keeps_memory_descriptors_and_disk_flat(t: &World) {
    let third = Duration::from_secs(20 * super::setting("MARCOT_SOAK_MINUTES", 30) as u64);
    // The head always stays, and on `vm` it holds all memory that the guest has ever written to.
    let (interval, limit) = if t.is_vm() { (12, "64M") } else { (2, "4M") };
    t.use_own_home("home");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut peer| drop(peer.write(b"hello\n")))
    });
    let sb = t.sandbox_with(&format!("--history-limit {limit} --allow host:{port}"));
    t.write("home/config.toml", "cache_limit = \"1\"");
    let server = Server::start(t.serve("--grant all"));
    let home = format!("MARCOT_HOME={}\0", t.home().display());
    let is_server =
        |it: &Process| it.read("cmdline").contains("\0serve\0") && it.read("environ").contains(&home);
    let serving = Process::of_this_run().into_iter().find(is_server).unwrap();
    let supervisor = sb.supervisor();

    let mut turn = 0;
    let medians = [(); 3].map(|()| {
        let (start, mut readings) = (Instant::now(), Vec::new());
        while start.elapsed() < third {
            let next = Instant::now() + Duration::from_secs(interval);
            work(t, &server, &sb, port, turn);
            turn += 1;
            t.let_a_day_pass();
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            readings.extend(read_gauges(t, &sb, &serving));
        }
        std::array::from_fn::<_, 8, _>(|gauge| {
            readings.sort_by_key(|reading| reading[gauge]);
            readings[readings.len() / 2][gauge]
        })
    });

    let (mut table, mut flat) =
        (format!("{}, {turn} turns; the median of each third\n", t.mode.backend()), true);
    for (gauge, (name, slack)) in GAUGES.into_iter().enumerate() {
        let [first, second, last] = medians.map(|third| third[gauge]);
        table += &format!("{name:<24} {first:>8} {second:>8} {last:>8}\n");
        flat &= last <= second + second / 20 + slack;
    }
    eprintln!("{table}");
    assert!(flat, "something grows");
    assert!(supervisor.is_alive());
    assert_eq!(t.marcot("fsck").data::<Checked>().damage, []);
    server.stop();
}
