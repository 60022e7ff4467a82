//! `exec` on plain Linux: the same busybox, in a directory of the host.

use std::path::PathBuf;
use std::sync::LazyLock;

use rustix::process::Signal;

use super::process::Process;
use super::{Cmd, Sandbox, World, eventually, shared};

static APPLETS: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = shared::directory("applets", None);
    let install = std::process::Command::new(&*shared::BUSYBOX).args(["--install", "-s"]).arg(&dir).status();
    assert!(install.unwrap().success());
    dir
});

pub fn exec(sandbox: &Sandbox, flags: Vec<String>, argv: Vec<String>) -> Cmd {
    let mut command = sandbox.world.host(&*shared::BUSYBOX, "").env("PATH", &*APPLETS).within(&sandbox.name);
    let (mut flags, mut launcher) = (flags.into_iter(), r#"exec "$@" </dev/null"#);
    while let Some(flag) = flags.next() {
        match flag.as_str() {
            "-i" | "-it" => launcher = r#"exec "$@""#,
            "-w" => command = command.within(&flags.next().unwrap()),
            "-e" => {
                let pair = flags.next().unwrap();
                let (name, value) = pair.split_once('=').unwrap();
                command = command.env(name, value);
            }
            _ => panic!("plain Linux has no {flag}"),
        }
    }
    command.args(["sh", "-c", launcher, "sh"]).args(argv)
}

/// Ends what a test's commands left running in its directory.
pub fn end_processes(world: &World) {
    eventually("the test's processes are gone", || {
        let cwd = |process: &Process| std::fs::read_link(format!("/proc/{}/cwd", process.pid));
        let mut left = Process::of_this_run();
        left.retain(|process| cwd(process).is_ok_and(|dir| dir.starts_with(&world.dir)));
        left.iter().for_each(|process| process.signal(Signal::KILL));
        left.is_empty()
    });
}
