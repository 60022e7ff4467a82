//! Moving a lot of data, and doing nothing.

use std::time::Duration;

use marcot::api::SandboxInfo;

use crate::rig::{Goal, Home, MB, Rig, amount, compare, in_turns, memory, settle, shell, time};

/// The time that a process's threads have spent on a CPU.
fn cpu_time(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let spent = |text: String| text.split(' ').next()?.parse().ok().map(Duration::from_nanos);
    threads.filter_map(|thread| spent(std::fs::read_to_string(thread.path().join("schedstat")).ok()?)).sum()
}

pub fn measure(rig: &Rig) {
    let (big, copy) = (rig.gibibyte().display().to_string(), rig.path("copy").display().to_string());
    for (backend, rounds) in [("namespace", 3), ("vm", 1)] {
        let home = Home::new(rig.path("streams"));
        let into_file = |line: String| {
            let _ = std::fs::remove_file(&copy);
            settle();
            time(shell(&line).env("MARCOT_HOME", &home.0).env("marcot", Home::program()))
        };
        let mut peak = 0.0_f64;
        // The store keeps nothing twice, so the last round's copy is purged.
        let copy_in = |history: &str| {
            time(
                home.command(format!("create --name box --backend {backend} {history}").trim_end())
                    .arg(&rig.debian),
            );
            settle();
            home.time(&format!("cp {big} box:/big"))
        };
        let purge = || _ = home.command("rm -f --purge box").output();
        let mut unrecorded = || {
            purge();
            let took = copy_in("--history off");
            purge();
            took
        };
        let supervisor = || home.ask::<SandboxInfo>("inspect box").pid.unwrap();
        let mut through_stdout = || {
            let took = into_file(format!("$marcot exec box cat /big >{copy}"));
            peak = peak.max(memory(supervisor(), "status", "VmHWM:"));
            took
        };
        let [alone, inwards, outwards, stdout, pipe] = in_turns(
            rounds,
            [
                &mut unrecorded,
                &mut || copy_in(""),
                &mut || into_file(format!("$marcot cp box:/big {copy}")),
                &mut through_stdout,
                &mut || into_file(format!("cat {big} | cat >{copy}")),
            ],
        );
        for (work, ours) in [
            ("`cp` in, with history off", alone),
            ("`cp` in, with its node", inwards),
            ("`cp` out", outwards),
            ("through stdout", stdout),
        ] {
            compare(
                &format!("`{backend}`: 1 GiB, {work}"),
                ours,
                ("a host pipe into a file", pipe),
                Goal::Within(3.0).on(backend),
            );
        }
        let bound = |most: f64| (backend == "namespace").then_some(most * MB);
        amount(&format!("`{backend}`: the supervisor's peak memory meanwhile"), peak, bound(64.0));

        let pid = supervisor();
        std::thread::sleep(Duration::from_secs(10));
        let before = cpu_time(pid);
        std::thread::sleep(Duration::from_secs(5));
        let spent = cpu_time(pid).saturating_sub(before).as_secs_f64() * 1e3;
        println!("| `{backend}`: the idle supervisor's CPU time in 5 s | {spent:.2} ms | | | |");
        amount(
            &format!("`{backend}`: its private memory"),
            memory(pid, "smaps_rollup", "Anonymous:"),
            bound(10.0),
        );
    }
}
