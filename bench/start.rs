//! Starting sandboxes and commands.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::rig::{Goal, Home, MB, Podman, Rig, amount, compare, in_turns, memory, settle, shell, time};

fn run_true(rig: &Rig, home: &Home, backend: &str) -> Command {
    let mut command = home.command(&format!("run --backend {backend}"));
    command.args([&rig.debian, "true"]);
    command
}

pub fn commands(rig: &Rig) {
    let (home, podman, root) = (&rig.home, rig.podman(), rig.path("root"));
    time(&mut shell(&format!("mkdir {0} && tar -xf {1} -C {0}", root.display(), rig.tar.display())));
    let mut bubblewrap = Command::new("bwrap");
    bubblewrap
        .args(["--unshare-all", "--bind"])
        .arg(&root)
        .args(["/", "--proc", "/proc", "--dev", "/dev", "true"]);
    let mut gvisor = Command::new("runsc");
    gvisor.arg("--root").arg(rig.path("runsc")).args(["--network=none", "--ignore-cgroups", "do", "--root"]);
    gvisor.arg(&root).args(["--cwd", "/", "true"]);
    rig.create("box", "--backend namespace");
    settle();

    let [ours, theirs, bare, gvisor] = in_turns(
        31,
        [
            &mut || time(&mut run_true(rig, home, "namespace")),
            &mut || podman.run("--rm", &["true"]),
            &mut || time(&mut bubblewrap),
            &mut || time(&mut gvisor),
        ],
    );
    compare("`namespace`: `run true`", ours, ("`podman run`", theirs), Goal::Faster(10.0));
    compare("`namespace`: `run true`", ours, ("bubblewrap", bare), Goal::Within(3.0));
    compare("`namespace`: `run true`", ours, ("gVisor", gvisor), Goal::Faster(6.0));
    let [ours, theirs] = in_turns(
        31,
        [&mut || home.time("exec box true"), &mut || time(&mut podman.command("exec box true"))],
    );
    compare("`namespace`: `exec true`, with its node", ours, ("`podman exec`", theirs), Goal::Faster(30.0));

    time(&mut run_true(rig, home, "vm"));
    let mut cold = run_true(rig, home, "vm");
    cold.env("MARCOT_VM_TEMPLATES", "off");
    let [ours, theirs] = in_turns(5, [&mut || time(&mut run_true(rig, home, "vm")), &mut || time(&mut cold)]);
    compare("`vm`: warm `run true`", ours, ("a cold boot", theirs), Goal::Faster(5.0));
    home.clear();
}

/// The most memory that marcot's own processes held together while `work` ran.
fn peak_memory(work: impl FnOnce()) -> f64 {
    let (done, program) = (AtomicBool::new(false), Home::program());
    let now = || {
        let pids = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok());
        let ours =
            pids.filter(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|exe| exe == program));
        ours.map(|pid| memory(pid, "status", "VmHWM:")).sum::<f64>()
    };
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0.0;
            while !done.load(Ordering::Relaxed) {
                peak = now().max(peak);
                std::thread::sleep(Duration::from_millis(10));
            }
            peak
        });
        work();
        done.store(true, Ordering::Relaxed);
        watcher.join().unwrap()
    })
}

pub fn import(rig: &Rig) {
    let first_run = |backend: &str| {
        let home = Home::new(rig.path("first"));
        settle();
        time(&mut run_true(rig, &home, backend))
    };
    let mut podman = || {
        let podman = Podman(rig.path("first"));
        settle();
        podman.import(&rig.tar) + podman.run("--rm", &["true"])
    };
    let [namespace, vm, theirs] =
        in_turns(3, [&mut || first_run("namespace"), &mut || first_run("vm"), &mut podman]);
    let size = rig.tar.metadata().unwrap().len() as f64 / MB;
    for (backend, ours) in [("namespace", namespace), ("vm", vm)] {
        let work = format!("`{backend}`: a {size:.0} MB root tar, to the end of its first `run true`");
        compare(&work, ours, ("`podman import` and `run`", theirs), Goal::Faster(3.0).on(backend));
        let home = Home::new(rig.path("first"));
        let peak = peak_memory(|| _ = time(&mut run_true(rig, &home, backend)));
        amount(&format!("`{backend}`: marcot's peak memory for that"), peak, Some(200.0 * MB));
    }
}
