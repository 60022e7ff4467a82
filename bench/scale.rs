//! Many files, nodes and sandboxes.

use std::cell::Cell;
use std::time::Instant;

use marcot::api::Usage;

use crate::checkout::write_files;
use crate::rig::{
    Goal, Home, Rig, compare, compare_in, in_turns, kilobytes, megabytes, microseconds, settle, shell, time,
};

/// What each of ten times as many may cost.
const GROWTH: Goal = Goal::Within(1.5);

fn host_memory(home: &Home, sandbox: &str) -> f64 {
    home.ask::<Usage>(&format!("stats {sandbox}")).host_memory.0 as f64
}

/// Unpacks files that no sandbox has had before. Returns the seconds, and leaves the sandbox `unpack`.
fn unpack(rig: &Rig, history: &str, files: usize, seed: &Cell<u64>) -> f64 {
    let (dir, home) = (rig.path("files"), &rig.home);
    write_files(&dir.join("tree"), files, seed.replace(seed.get() + 1));
    time(shell("tar -cf files.tar -C tree . && rm -r tree").current_dir(&dir));
    home.clear();
    rig.create("unpack", &format!("--backend namespace --history {history}"));
    // No node holds what is in /dev/shm.
    home.time(&format!("cp {} unpack:/dev/shm/files.tar", dir.join("files.tar").display()));
    settle();
    home.time("exec unpack -- tar -xf /dev/shm/files.tar -C /root")
}

pub fn files(rig: &Rig) {
    let seed = Cell::new(1000);
    let [ours, off] =
        in_turns(5, [&mut || unpack(rig, "files", 20_000, &seed), &mut || unpack(rig, "off", 20_000, &seed)]);
    let work = "`namespace`: unpack 20,000 files, and capture them";
    compare(work, ours, ("with history off", off), Goal::Within(1.5));

    let [few, many] = [20_000, 200_000].map(|files| {
        let took = unpack(rig, "files", files, &seed);
        [took, host_memory(&rig.home, "unpack")].map(|all| all / files as f64)
    });
    let work = "`namespace`: that for each of 200,000 files";
    compare_in(microseconds, work, many[0], ("of 20,000", few[0]), GROWTH);
    let work = "`namespace`: the supervisor's memory for each of them";
    compare_in(kilobytes, work, many[1], ("of 20,000", few[1]), GROWTH);
    rig.home.clear();
}

pub fn nodes(rig: &Rig) {
    let home = &rig.home;
    let [few, many] = [500, 5000].map(|nodes| {
        rig.create("nodes", "--backend namespace");
        settle();
        let made: f64 = (0..nodes).map(|it| home.time(&format!("exec nodes -- echo {it} >/root/file"))).sum();
        let [listed] = in_turns(5, [&mut || home.time(&format!("log nodes -n {nodes}"))]);
        let all = [made, listed, host_memory(home, "nodes")];
        home.clear();
        all.map(|all| all / f64::from(nodes))
    });
    compare("`namespace`: making each of 5,000 nodes", many[0], ("of 500", few[0]), GROWTH);
    compare_in(microseconds, "`namespace`: `log`, for each of them", many[1], ("of 500", few[1]), GROWTH);
    let work = "`namespace`: the supervisor's memory for each of them";
    compare_in(kilobytes, work, many[2], ("of 500", few[2]), GROWTH);
}

pub fn sandboxes(rig: &Rig) {
    let home = &rig.home;
    for (backend, fewer) in [("namespace", 50), ("vm", 10)] {
        rig.create("warm", &format!("--backend {backend}"));
        home.clear();
        let [few, many] = [fewer, fewer * 10].map(|count| {
            settle();
            let start = Instant::now();
            (0..count).for_each(|it| rig.create(&format!("box{it}"), &format!("--backend {backend}")));
            let made = start.elapsed().as_secs_f64();
            let memory: f64 = (0..count).map(|it| host_memory(home, &format!("box{it}"))).sum();
            home.clear();
            [made, memory].map(|all| all / f64::from(count))
        });
        let (work, baseline) = (format!("each of {} sandboxes", fewer * 10), format!("of {fewer}"));
        let started = format!("`{backend}`: `create` and a command, for {work}");
        compare(&started, many[0], (&baseline, few[0]), GROWTH);
        compare_in(
            megabytes,
            &format!("`{backend}`: memory for {work}"),
            many[1],
            (&baseline, few[1]),
            GROWTH,
        );
    }
}
