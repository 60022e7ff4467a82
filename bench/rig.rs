//! Runs and times commands, in a scratch directory that holds all state of marcot and of podman.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde::de::DeserializeOwned;

pub const MB: f64 = 1e6;
pub const PODMAN_IMAGE: &str = "localhost/debian";

pub struct Rig {
    pub home: Home,
    /// The Debian root as a tar, and as an IMAGE.
    pub tar: PathBuf,
    pub debian: String,
    podman: OnceCell<Podman>,
    /// Last, so that it goes after all that uses it.
    dir: tempfile::TempDir,
}

/// Runs a command to its end, and returns the seconds that it took.
pub fn time(command: &mut Command) -> f64 {
    let start = Instant::now();
    let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let took = start.elapsed().as_secs_f64();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    took
}

pub fn shell(line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", line]);
    command
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The medians of some measurements, taken in turns so that they share whatever disturbs them.
pub fn in_turns<const N: usize>(rounds: usize, mut each: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| each.each_mut().map(|measure| measure())).collect();
    std::array::from_fn(|which| median(rounds.iter().map(|round| round[which]).collect()))
}

/// Lets the disk catch up, so that one measurement does not pay for another's writes.
pub fn settle() {
    rustix::fs::sync();
}

/// A field of a file such as `/proc/PID/status`, in bytes.
pub fn memory(pid: u32, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let value = |line: &str| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok();
    text.lines().find_map(value).unwrap_or(0.0) * 1024.0
}

#[derive(Clone, Copy)]
pub enum Goal {
    /// marcot is at least this many times faster.
    Faster(f64),
    /// marcot takes at most this many times as much.
    Within(f64),
    /// There is none, and what is compared is no time.
    Less,
    None,
}

impl Goal {
    /// The goals for files and streams are those of `namespace`; `vm` is only reported.
    pub fn on(self, backend: &str) -> Goal {
        if backend == "namespace" { self } else { Goal::None }
    }
}

pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

fn seconds(value: f64) -> String {
    if value < 1.0 { format!("{:.1} ms", value * 1e3) } else { format!("{value:.2} s") }
}

pub fn microseconds(value: f64) -> String {
    format!("{:.1} µs", value * 1e6)
}

pub fn kilobytes(value: f64) -> String {
    format!("{:.2} kB", value / 1e3)
}

pub fn megabytes(value: f64) -> String {
    format!("{:.*} MB", if value < MB { 2 } else { 1 }, value / MB)
}

pub fn compare(work: &str, ours: f64, baseline: (&str, f64), goal: Goal) {
    compare_in(seconds, work, ours, baseline, goal);
}

pub fn compare_in(unit: fn(f64) -> String, work: &str, ours: f64, (peer, theirs): (&str, f64), goal: Goal) {
    let (faster, within) = (format!("{:.1}× faster", theirs / ours), format!("{:.2}×", ours / theirs));
    let (ratio, goal) = match goal {
        Goal::Faster(times) => (faster, format!("{times}× faster: {}", verdict(theirs / ours >= times))),
        Goal::Within(times) => (within, format!("at most {times}×: {}", verdict(ours / theirs <= times))),
        Goal::Less => (within, String::new()),
        Goal::None => (if ours * 1.5 < theirs { faster } else { within }, String::new()),
    };
    println!("| {work} | {} | {peer}: {} | {ratio} | {goal} |", unit(ours), unit(theirs));
}

pub fn amount(work: &str, bytes: f64, most: Option<f64>) {
    let goal =
        most.map(|most| format!("under {} MB: {}", most / MB, verdict(bytes < most))).unwrap_or_default();
    println!("| {work} | {} | | | {goal} |", megabytes(bytes));
}

/// A `MARCOT_HOME`, whose sandboxes end with it.
pub struct Home(pub PathBuf);

impl Home {
    pub fn new(path: PathBuf) -> Home {
        let home = Home(path);
        time(home.command("kernel install").arg(fixture("kernel.deb")));
        home
    }

    pub fn program() -> PathBuf {
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("marcot")
    }

    /// `marcot` with these words; what follows ` -- ` is a line for the guest's shell.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(Home::program());
        let (words, script) =
            words.split_once(" -- ").map_or((words, None), |(words, script)| (words, Some(script)));
        command.env("MARCOT_HOME", &self.0).env_remove("MARCOT_BACKEND").args(words.split(' '));
        command.args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script]));
        command
    }

    pub fn time(&self, words: &str) -> f64 {
        time(&mut self.command(words))
    }

    pub fn ask<T: DeserializeOwned>(&self, words: &str) -> T {
        let output = self.command(&format!("--json {words}")).output().unwrap();
        let mut reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.success() && reply["data"]["capture_error"].is_null(), "{words}: {reply}");
        serde_json::from_value(reply["data"].take()).unwrap()
    }

    /// Removes every sandbox.
    pub fn clear(&self) {
        for sandbox in self.ask::<marcot::api::Sandboxes>("ls -a").sandboxes {
            self.time(&format!("rm -f {}", sandbox.name));
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.clear();
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// A store of podman's own, whose containers end with it.
pub struct Podman(pub PathBuf);

impl Podman {
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new("podman");
        for (flag, dir) in [("--root", "root"), ("--runroot", "run"), ("--tmpdir", "tmp")] {
            command.arg(flag).arg(self.0.join(dir));
        }
        command.args(["--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]);
        command.args(words.split(' '));
        command
    }

    /// Without a network, which is its fastest; and with limits that it can set without `CAP_SYS_RESOURCE`.
    pub fn run(&self, flags: &str, argv: &[impl AsRef<OsStr>]) -> f64 {
        let plain = "--pull=never --network=none --ulimit=nofile=1024 --ulimit=nproc=4096";
        time(self.command(&format!("run {flags} {plain} {PODMAN_IMAGE}")).args(argv))
    }

    pub fn import(&self, tar: &Path) -> f64 {
        time(self.command("import --quiet").arg(tar).arg(PODMAN_IMAGE))
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.command("rm --all --force --time=0").output();
        let _ = Command::new("umount").arg(self.0.join("root/overlay")).output();
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

pub fn fixture(name: &str) -> PathBuf {
    let dir = std::env::var_os("MARCOT_FIXTURES").expect("`make bench` sets MARCOT_FIXTURES");
    Path::new(&dir).join(name).canonicalize().expect("`make bench` makes the fixtures")
}

impl Rig {
    pub fn new() -> Rig {
        assert!(
            rustix::process::geteuid().is_root(),
            "the benchmark runs as root, as podman is fastest then"
        );
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let (home, tar) = (Home::new(dir.path().join("home")), fixture("debian.tar"));
        Rig { debian: format!("rootfs:{}", tar.display()), tar, home, dir, podman: OnceCell::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// With the Debian root, and a container of it named `box`.
    pub fn podman(&self) -> &Podman {
        self.podman.get_or_init(|| {
            let podman = Podman(self.path("podman"));
            podman.import(&self.tar);
            podman.run("--detach --name=box", &["sleep", "infinity"]);
            podman
        })
    }

    /// Makes a sandbox of the Debian root.
    pub fn create(&self, name: &str, options: &str) {
        time(self.home.command(&format!("create --name {name} {options}")).arg(&self.debian));
        self.home.time(&format!("exec {name} true"));
    }

    /// A file of 1 GiB that does not compress.
    pub fn gibibyte(&self) -> PathBuf {
        let path = self.path("gibibyte");
        if !path.exists() {
            time(&mut shell(&format!("head -c 1G /dev/urandom >{}", path.display())));
        }
        path
    }
}
