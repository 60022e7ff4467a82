//! What Python and Node add to an exec. `make bench` puts their packages in place.

use std::process::Command;
use std::time::Instant;

use crate::rig::{Goal, Home, Rig, compare, in_turns, median};

const EXECS: usize = 200;
/// Seconds that an SDK may add.
const MOST: f64 = 0.0005;

/// Runs a script of this directory, which prints seconds.
fn script(rig: &Rig, interpreter: &str, name: &str, arguments: &[&str]) -> f64 {
    let mut command = Command::new(interpreter);
    command.arg(format!("{}/bench/{name}", env!("CARGO_MANIFEST_DIR"))).args(arguments);
    let output = command.env("MARCOT_HOME", &rig.home.0).env("MARCOT_BIN", Home::program()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
}

pub fn measure(rig: &Rig) {
    rig.home.time("create --name box --backend namespace builtin:busybox");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let sandbox = runtime.block_on(marcot::Client::with_home(&rig.home.0).unwrap().sandbox("box")).unwrap();
    let exec = || {
        let start = Instant::now();
        assert_eq!(runtime.block_on(async { sandbox.exec(["true"]).await }).unwrap().exit_code, Some(0));
        start.elapsed().as_secs_f64()
    };
    let count = &*EXECS.to_string();
    let [rust, python, asyncio, node] = in_turns(
        7,
        [
            &mut || median((0..EXECS).map(|_| exec()).collect()),
            &mut || script(rig, "python3", "sdk.py", &["sync", count]),
            &mut || script(rig, "python3", "sdk.py", &["asyncio", count]),
            &mut || script(rig, "node", "sdk.mjs", &[count]),
        ],
    );
    for (name, ours) in [("Python", python), ("asyncio", asyncio), ("Node", node)] {
        let verdict = if ours - rust <= MOST { "met" } else { "**missed**" };
        let [ours, rust, most] = [ours, rust, MOST].map(|seconds| seconds * 1e3);
        println!(
            "| `namespace`: `exec true` through {name} | {ours:.2} ms | Rust: {rust:.2} ms | {:+.2} ms | at most \
             {most} ms more: {verdict} |",
            ours - rust
        );
    }
    let [together, in_turn] =
        ["64", "1"].map(|threads| script(rig, "python3", "sdk.py", &["threads", threads]));
    let work = "`namespace`: 64 Python threads each make a sandbox, run 10 commands and remove it";
    compare(work, together, ("one thread", in_turn), Goal::None);
    rig.home.clear();
}
