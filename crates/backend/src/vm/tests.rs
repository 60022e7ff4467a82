//! Real guests: the busybox image under the fixture kernel.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use marcot_api::{Code, KernelSource, Pull, Reporter, Result, Verdict};
use marcot_image::Images;
use marcot_kernel::Kernels;
use marcot_protocol::job::{JobOutput, Spawn};
use marcot_protocol::mux::{Item, Mux, Stream};
use marcot_protocol::{Outcome, Request, Setup, Track};
use marcot_store::{Batch, Hash, Store, TreeId};
use tempfile::TempDir;

use super::machine::Vm;
use super::state::State;
use super::{baseline, blocking, checks, remains, start};
use crate::cache::Cache;
use crate::{Capture, Host, Launch, Limits, Machine, Remains, Start, agent};

fn kernel_package() -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/fixtures");
    env::var_os("MARCOT_FIXTURES").map_or_else(default, PathBuf::from).join("kernel.deb")
}

struct Home {
    dir: TempDir,
    host: Host,
    image: TreeId,
}

impl Home {
    fn new() -> Home {
        let dir = tempfile::Builder::new().prefix(&"a home, long ".repeat(10)).tempdir().unwrap();
        let (store, report): (_, Reporter) =
            (Store::open(&dir.path().join("store")).unwrap(), Arc::new(drop));
        let host =
            Host { store, cache: Cache::new(dir.path().join("cache")), kernels: dir.path().join("kernels") };
        let kernel = KernelSource::File { path: kernel_package(), sha256: None, modules: None };
        Kernels::new(&host.kernels, report.clone()).install(&kernel).unwrap();
        let images = Images::new(host.store.clone(), dir.path(), report);
        let image =
            images.ensure(&host.store.begin().unwrap(), "builtin:busybox", Pull::Missing).unwrap().tree;
        Home { dir, host, image }
    }

    fn plan(&self, name: &str, start: Start) -> Launch {
        Launch {
            dir: self.dir.path().join(name),
            owner: name.into(),
            image: self.image,
            tree: self.image,
            start,
            limits: Limits::default(),
            mounts: Default::default(),
            track: Some(Track { ignore: Vec::new(), captured: true }),
            setup: Setup { hostname: name.into(), machine_id: "1".repeat(32), ..Setup::default() },
            console: Arc::new(|bytes| eprint!("{}", String::from_utf8_lossy(bytes))),
            report: Arc::new(drop),
        }
    }

    async fn launch(&self, launch: Launch) -> Result<Vm> {
        let host = self.host.clone();
        blocking(move || start::launch(&host, &launch)).await
    }

    async fn start(&self, name: &str, start: Start) -> Vm {
        self.launch(self.plan(name, start)).await.unwrap()
    }

    fn batch(&self) -> Batch {
        self.host.store.begin().unwrap()
    }

    async fn capture(&self, vm: &Vm, previous: TreeId) -> TreeId {
        let batch = self.batch();
        let tree = vm.capture(&batch, Capture { previous, everything: false, freeze: false }).await.unwrap();
        batch.commit(|catalog| catalog.pin("test", &tree.to_string(), &[tree.0])).unwrap();
        tree
    }

    /// A committed checkpoint, and the bytes that it added.
    async fn checkpoint(&self, vm: &Vm) -> (Hash, u64) {
        let batch = self.batch();
        let state = checkpoint(vm, &batch).await.unwrap();
        batch.commit(|catalog| catalog.pin("test", &state.to_string(), &[state])).unwrap();
        (state, batch.added())
    }

    fn collect_everything(&self) {
        self.host.store.gc().unwrap();
        self.host.cache.evict(0).unwrap();
    }
}

async fn checkpoint(vm: &Vm, batch: &Batch) -> Result<Hash> {
    agent::call::<()>(vm.agent(), &Request::Freeze).await?;
    let state = vm.checkpoint(batch).await;
    agent::call::<()>(vm.agent(), &Request::Thaw).await?;
    state
}

async fn spawn(agent: &Mux, script: &str, stdin: bool) -> Stream {
    let spawn = Spawn {
        id: rand::random::<u64>().to_string(),
        argv: ["/bin/sh", "-c", script].map(|arg| arg.as_bytes().to_vec().into()).into(),
        env: vec![("PATH".into(), b"/bin".to_vec().into())],
        dir: b"/".to_vec().into(),
        stdin,
        ..Spawn::default()
    };
    let mut stream = agent.open(&Request::Spawn(spawn)).await.unwrap();
    stream.rx.message::<Outcome<u32>>().await.unwrap().unwrap();
    stream
}

async fn output(mut job: Stream) -> String {
    let mut text = String::new();
    loop {
        match job.rx.next().await.unwrap().unwrap() {
            Item::Data(bytes) | Item::Aside(bytes) => text += &String::from_utf8_lossy(&bytes),
            Item::Message(JobOutput::From(_)) => {}
            Item::Message(JobOutput::Exited(_)) => return text.trim().into(),
        }
    }
}

async fn sh(vm: &Vm, script: &str) -> String {
    output(spawn(vm.agent(), script, false).await).await
}

async fn assert_clock_is_right(vm: &Vm) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, guest) = (now(), sh(vm, "date +%s").await.parse().unwrap());
    assert!((before - 2..=now()).contains(&guest), "the guest has {guest} at {before}");
}

const FROM_DISK: &str = "sync; echo 3 > /proc/sys/vm/drop_caches;";

#[tokio::test]
async fn files_survive_a_stop_a_crash_and_a_new_start_from_their_tree() {
    let home = Home::new();
    let (vm, twin) = tokio::join!(home.start("box", Start::Fresh), home.start("twin", Start::Fresh));
    let identity = "hostname; head -c 16 /dev/urandom | md5sum";
    assert_ne!(sh(&vm, identity).await.lines().last(), sh(&twin, identity).await.lines().last());
    twin.shut_down(false).await.unwrap();
    assert_eq!(fs::read_dir(home.dir.path().join("twin")).unwrap().count(), 0);

    sh(&vm, "echo one > /note; rm /bin/yes").await;
    let first = home.capture(&vm, home.image).await;
    sh(&vm, "echo two > /note").await;
    vm.apply(home.capture(&vm, first).await, first).await.unwrap();
    assert_eq!(sh(&vm, "cat /note; echo unsynced > /more").await, "one");
    vm.pause().await.unwrap();
    tokio::time::sleep(Duration::from_secs(4)).await;
    vm.resume().await.unwrap();
    assert_clock_is_right(&vm).await;

    let dir = home.dir.path().join("box");
    vm.shut_down(true).await.unwrap();
    assert_eq!(remains(&dir), Remains::Whole);
    drop(vm);
    home.host.store.gc().unwrap();
    let vm = home.start("box", Start::Layer).await;
    assert_eq!(sh(&vm, "cat /note /more; echo synced > /more; sync").await, "one\nunsynced");

    rustix::process::kill_process(vm.pid(), rustix::process::Signal::KILL).unwrap();
    assert!(vm.died().await.contains("signal 9"));
    assert_eq!(vm.shut_down(true).await.unwrap_err().code, Code::GuestFailed);
    assert_eq!(remains(&dir), Remains::Behind);
    let vm = home.start("box", Start::Layer).await;
    assert_eq!(sh(&vm, "cat /more").await, "synced");
    let record = dir.join("layer.json");
    let earlier_boot =
        fs::read_to_string(&record).unwrap().replace(&crate::cache::boot_id().unwrap(), "another");
    fs::write(record, earlier_boot).unwrap();
    assert_eq!(remains(&dir), Remains::Nothing);

    let vm = home.launch(Launch { tree: first, ..home.plan("box", Start::Fresh) }).await.unwrap();
    assert_eq!(sh(&vm, "cat /note; ls /more /bin/yes 2>/dev/null").await, "one");
    let _job = spawn(vm.agent(), "sleep 1; echo c > /proc/sysrq-trigger", false).await;
    assert!(vm.died().await.contains("Kernel panic"));
}

#[tokio::test]
async fn machine_state_holds_processes_and_disk_and_needs_only_the_store() {
    let home = Home::new();
    let vm = home.start("box", Start::Fresh).await;
    let counter = "mkfifo /run/ask /run/tell; (n=0; while read x < /run/ask; do n=$((n+1)); echo $n > /run/tell; done) &";
    let count = "echo > /run/ask; cat /run/tell";
    sh(&vm, &format!("{counter} echo early > /note; sync")).await;
    let (early, _) = home.checkpoint(&vm).await;

    assert_eq!(sh(&vm, count).await, "1");
    let (_, added) = home.checkpoint(&vm).await;
    assert!(added < 1 << 20, "a small command added {added} bytes");

    // One batch is never committed, and one fails.
    sh(&vm, "echo lost > /other; sync").await;
    checkpoint(&vm, &home.batch()).await.unwrap();
    let full = home.batch();
    full.limit(1000);
    assert_eq!(checkpoint(&vm, &full).await.unwrap_err().code, Code::LimitExceeded);
    drop(full);
    let sum = sh(
        &vm,
        "seq 3 | xargs -I % cat /bin/busybox /bin/busybox /bin/busybox /bin/busybox > /big; md5sum /big",
    )
    .await;
    home.checkpoint(&vm).await;

    let (before, mut job) = (vm.pid(), spawn(vm.agent(), "head -n 1", true).await);
    assert_eq!(sh(&vm, &format!("echo late > /note; sync; {count}")).await, "2");
    vm.tidy().await.unwrap();
    let after = vm.pid();
    vm.tidy().await.unwrap();
    assert!(before != after && vm.pid() == after);
    job.tx.data("still here\n".into()).await.unwrap();
    assert_eq!(output(job).await, "still here");
    let (late, _) = home.checkpoint(&vm).await;

    let undone = home.start("box", Start::Machine(early)).await;
    vm.shut_down(false).await.unwrap();
    assert_eq!(remains(&home.dir.path().join("box")), Remains::Behind);
    assert_eq!(sh(&undone, &format!("{FROM_DISK} {count}; cat /note")).await, "1\nearly");
    let (branch, _) = home.checkpoint(&undone).await;
    undone.shut_down(false).await.unwrap();

    let bare = baseline::restore(&home.host, home.plan("bare", Start::Fresh)).await.unwrap();
    let file = tempfile::tempfile().unwrap();
    bare.migrate(file.try_clone().unwrap()).await.unwrap();
    assert!(file.metadata().unwrap().len() > bare.private_memory());
    assert_eq!(output(spawn(bare.agent(), "echo bare", false).await).await, "bare");

    drop((vm, undone, bare));
    fs::remove_dir_all(&home.host.kernels).unwrap();
    home.collect_everything();
    let (fork, other) =
        tokio::join!(home.start("fork", Start::Machine(late)), home.start("b", Start::Machine(branch)));
    let all = format!("{FROM_DISK} {count}; hostname; cat /note /other; md5sum /big");
    assert_eq!(sh(&fork, &all).await, format!("3\nfork\nlate\nlost\n{sum}"));
    assert_eq!(sh(&other, count).await, "2");
    assert_clock_is_right(&fork).await;

    let limits = Limits { memory: Some(1 << 30), ..Limits::default() };
    let error = home.launch(Launch { limits, ..home.plan("no", Start::Machine(late)) }).await.err().unwrap();
    assert!(error.code == Code::Unsupported && error.message.contains("--memory"), "{error}");
    let (batch, state) = (home.batch(), State::load(&home.host.store, late).unwrap());
    let mut foreign = state.clone();
    foreign.machine.qemu = (99, 0);
    let error =
        home.launch(home.plan("no", Start::Machine(foreign.put(&batch).unwrap()))).await.err().unwrap();
    assert!(error.message.contains("QEMU 99.0") && error.hint.unwrap().contains("--files"));
    let damaged = State { devices: batch.put(&[], b"nonsense").unwrap(), ..state }.put(&batch).unwrap();
    let error = home.launch(home.plan("no", Start::Machine(damaged))).await.err().unwrap();
    assert!(error.message.contains("the last words of QEMU"), "{error}");
    assert_eq!(fs::read_dir(home.dir.path().join("no")).unwrap().count(), 0);
}

#[tokio::test]
async fn qemu_is_confined() {
    let home = Home::new();
    let host = home.host.clone();
    let checks = blocking(move || Ok(checks(&host))).await.unwrap();
    assert!(checks.iter().all(|check| check.verdict != Verdict::Failed), "{checks:?}");
    for limits in
        [Limits { cpus: Some(1.5), ..Limits::default() }, Limits { memory: Some(1), ..Limits::default() }]
    {
        let error = home.launch(Launch { limits, ..home.plan("no", Start::Fresh) }).await.err().unwrap();
        assert!(error.message.starts_with("a VM cannot have --"), "{error}");
    }

    let vm = home.start("box", Start::Fresh).await;
    home.checkpoint(&vm).await;
    let proc = PathBuf::from(format!("/proc/{}", vm.pid().as_raw_nonzero()));
    let read = |name| fs::read_to_string(proc.join(name)).unwrap();
    for namespace in ["user", "mnt", "net", "pid", "ipc"].map(|name| format!("ns/{name}")) {
        assert_ne!(
            fs::read_link(proc.join(&namespace)).unwrap(),
            fs::read_link(format!("/proc/self/{namespace}")).unwrap()
        );
    }
    let status = read("status");
    for line in ["CapPrm:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(line), "{line} is not in {status}");
    }
    assert!(!status.contains("Uid:\t0\t") && read("environ").is_empty());
    assert!(read("mountinfo").lines().all(|mount| mount.split(' ').nth(5).unwrap().starts_with("ro,")));
    for hidden in [Path::new("/etc/passwd"), Path::new("/bin/sh"), Path::new("/proc/1"), home.dir.path()] {
        assert!(!proc.join("root").join(hidden.strip_prefix("/").unwrap()).exists(), "{}", hidden.display());
    }
    for descriptor in fs::read_dir(proc.join("fd")).unwrap().map(|entry| entry.unwrap().path()) {
        let target = fs::read_link(&descriptor).unwrap();
        let is_writable = descriptor.symlink_metadata().unwrap().permissions().mode() & 0o200 != 0;
        let is_file = target.is_absolute()
            && !target.starts_with("/dev")
            && !target.to_string_lossy().contains("memfd:");
        assert!(!is_file || target == Path::new("/ram") && !is_writable, "{}", target.display());
    }
    vm.shut_down(false).await.unwrap();
    assert!(!proc.exists());
}

/// Root runs the test above again as someone else. For anyone else, it runs again unchanged.
#[test]
fn qemu_is_confined_for_an_ordinary_user() {
    let dir = tempfile::tempdir().unwrap();
    for (from, name) in [(env::current_exe().unwrap(), "tests"), (kernel_package(), "kernel.deb")] {
        // A descriptor of ours that is open for writing could be inherited, and make the program busy.
        assert!(Command::new("install").arg(from).arg(dir.path().join(name)).status().unwrap().success());
    }
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let mut command = Command::new(dir.path().join("tests"));
    command.args(["--exact", "vm::tests::qemu_is_confined"]).current_dir(dir.path());
    command.envs(["MARCOT_FIXTURES", "TMPDIR", "HOME"].map(|name| (name, dir.path())));
    if rustix::process::geteuid().is_root() {
        command.uid(60_001).gid(60_001);
    }
    let said = String::from_utf8_lossy(&command.output().unwrap().stdout).into_owned();
    assert!(said.contains("1 passed"), "{said}");
}
