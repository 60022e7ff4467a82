//! Runs a test in a process of its own under each kind of account, with a busybox guest.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use marcot_api::Result;
use marcot_protocol::edit::{Edit, Meta, Sink, Special};
use marcot_protocol::job::{JobOutput, Spawn};
use marcot_protocol::mux::Item;
use marcot_protocol::{ByteString, Outcome, Request, Setup, Track};
use marcot_store::{Editor, Entry, Store, TreeId};
use rustix::fs::{Gid, Uid};
use rustix::process::{DumpableBehavior, Pid, WaitOptions, WaitStatus};

use crate::cache::Cache;
use crate::namespace::ids::program;
use crate::namespace::{launch, own_mounts, remove_tree, unique};
use crate::{Capture, Host, Launch, Limits, Machine, Start};

const ACCOUNT: &str = "MARCOT_TEST_ACCOUNT";
const USER: u32 = 47_000;
const SECONDS: u32 = 120;
/// An owner that only root's range of ids holds.
pub const HIGH_OWNER: u32 = 3_000_000;
/// cap_net_raw+ep.
pub const CAPABILITY: [u8; 20] = [1, 0, 0, 2, 0, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Runs `work` in a child, which has one thread. No other thread of this process may be at work.
pub fn forked(work: impl FnOnce()) -> WaitStatus {
    // SAFETY: no other thread holds a lock, and the child never returns.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1,
        // SAFETY: as above.
        None => unsafe {
            libc::alarm(SECONDS);
            libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into())
        },
    }
}

/// Gives `test` a home in an unprepared process: as whoever runs the tests, and if that is root also as users
/// with and without subordinate ids, who exist only in that process's mount namespace.
pub fn under_each_account(test: fn(&Path)) {
    let Ok(account) = std::env::var(ACCOUNT) else {
        let name = std::thread::current().name().unwrap().to_owned();
        let others: &[&str] =
            if rustix::process::geteuid().is_root() { &["subordinate", "single"] } else { &[] };
        for account in ["own"].iter().chain(others) {
            let mut command = Command::new(std::env::current_exe().unwrap());
            let output =
                command.args(["--exact", &name, "--nocapture"]).env(ACCOUNT, account).output().unwrap();
            assert!(output.status.success(), "as {account}: {}", String::from_utf8_lossy(&output.stderr));
        }
        return;
    };
    let scratch = std::env::temp_dir().join(format!("marcot-{}", unique()));
    let home = scratch.join("a home, with: marks\\".repeat(10));
    std::fs::create_dir_all(&home).unwrap();
    std::fs::set_permissions(&home, PermissionsExt::from_mode(0o700)).unwrap();
    let status = forked(|| {
        if account != "own" {
            become_user(&scratch, &home, account == "subordinate");
        }
        test(&home);
    });
    remove_tree(&scratch).unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

fn become_user(scratch: &Path, home: &Path, subordinate: bool) {
    own_mounts().unwrap();
    let range = if subordinate { "tester:5000000:65536\n" } else { "" };
    let passwd = format!("tester:x:{USER}:{USER}::/:/bin/sh\n");
    for (name, text) in [("passwd", &*passwd), ("subuid", range), ("subgid", range)] {
        std::fs::write(scratch.join(name), text).unwrap();
        rustix::mount::mount_bind(scratch.join(name), Path::new("/etc").join(name)).unwrap();
    }
    std::os::unix::fs::chown(home, Some(USER), Some(USER)).unwrap();
    let (uid, gid) = (Uid::from_raw(USER), Gid::from_raw(USER));
    rustix::thread::set_thread_groups(&[]).unwrap();
    rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
    rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
}

pub fn bytes(text: &str) -> ByteString {
    ByteString::from(text)
}

pub fn meta(mode: u16) -> Meta {
    Meta { mode, ..Meta::default() }
}

pub fn write(editor: &mut Editor, path: &str, meta: Meta, content: &[u8]) {
    editor.edit(Edit::File { path: bytes(path), meta }).unwrap();
    editor.data(content).unwrap();
}

fn fill_image(editor: &mut Editor) {
    for dir in ["", "bin", "data", "dev", "etc", "proc", "run", "sys", "tmp"] {
        editor
            .edit(Edit::Dir { path: bytes(dir), meta: meta(if dir.is_empty() { 0o751 } else { 0o755 }) })
            .unwrap();
    }
    let busybox = std::fs::read(program("busybox").expect("install busybox-static")).unwrap();
    write(editor, "bin/busybox", meta(0o755), &busybox);
    let applets = "awk cat chmod chown cut dd env grep head hostname id ln ls mkdir mount mv rm sh sleep stat su \
                   touch tr unshare";
    for applet in applets.split(' ') {
        let special = Special::Symlink(bytes("busybox"));
        editor
            .edit(Edit::Special { path: bytes(&format!("bin/{applet}")), special, meta: meta(0o777) })
            .unwrap();
    }
    write(editor, "etc/passwd", meta(0o644), b"root:x:0:0::/:/bin/sh\nuser:x:1000:1000::/:/bin/sh\n");
    write(editor, "data/first", meta(0o644), b"linked\n");
    editor.edit(Edit::Link { path: bytes("data/second"), to: bytes("data/first") }).unwrap();
    let xattrs = [("trusted.note", &b"kept"[..]), ("user.note", b"seen")]
        .map(|(k, v)| (bytes(k), ByteString::from(v)))
        .into();
    write(editor, "data/owned", Meta { uid: HIGH_OWNER, gid: 1000, xattrs, ..meta(0o666) }, b"owned\n");
    let xattrs = [(bytes("security.capability"), ByteString::from(CAPABILITY))].into();
    write(editor, "data/grep", Meta { xattrs, ..meta(0o755) }, &busybox);
    let special = Special::Char { major: 1, minor: 5 };
    editor.edit(Edit::Special { path: bytes("data/device"), special, meta: meta(0o666) }).unwrap();
}

pub fn host(home: &Path) -> Host {
    let store = Store::open(&home.join("store")).unwrap();
    Host { store, cache: Cache::new(home.join("cache")), kernels: home.join("kernels") }
}

pub struct Rig {
    pub host: Host,
    pub dir: PathBuf,
    pub image: TreeId,
}

/// Prepares the process, and runs `test` on a runtime like the supervisor's.
pub fn supervise(home: &Path, test: impl AsyncFnOnce(Rig)) {
    crate::namespace::prepare_process().unwrap();
    let host = host(home);
    let image = build(&host.store, None, fill_image);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(test(Rig { host, dir: home.join("sandbox"), image }));
}

pub fn build(store: &Store, base: Option<TreeId>, change: impl FnOnce(&mut Editor)) -> TreeId {
    let batch = store.begin().unwrap();
    let mut editor = Editor::new(&batch, base).unwrap();
    change(&mut editor);
    let tree = editor.finish().unwrap();
    batch.commit(|_| Ok(())).unwrap();
    tree
}

impl Rig {
    pub fn plan(&self, start: Start) -> Launch {
        Launch {
            dir: self.dir.clone(),
            owner: "test".into(),
            image: self.image,
            tree: self.image,
            start,
            limits: Limits::default(),
            mounts: Default::default(),
            track: Some(Track { ignore: Vec::new(), captured: start == Start::Fresh }),
            setup: Setup { hostname: "box".into(), machine_id: "0".repeat(32), ..Setup::default() },
            console: Arc::new(|words| eprint!("{}", String::from_utf8_lossy(words))),
            report: Arc::new(drop),
        }
    }

    pub async fn launch(&self, plan: Launch) -> Result<Arc<dyn Machine>> {
        launch(&self.host, plan).await
    }

    pub async fn start(&self, start: Start) -> Arc<dyn Machine> {
        self.launch(self.plan(start)).await.unwrap()
    }

    pub async fn capture(&self, guest: &Arc<dyn Machine>, previous: TreeId) -> TreeId {
        let batch = self.host.store.begin().unwrap();
        let tree =
            guest.capture(&batch, Capture { previous, everything: false, freeze: false }).await.unwrap();
        batch.commit(|_| Ok(())).unwrap();
        tree
    }

    pub fn entry(&self, tree: TreeId, path: &str) -> Entry {
        self.host.store.lookup(tree, path.as_bytes()).unwrap().unwrap_or_else(|| panic!("no {path}"))
    }
}

/// What a script prints, on either stream.
pub async fn sh(guest: &Arc<dyn Machine>, script: &str) -> String {
    let spawn = Spawn {
        id: unique(),
        argv: ["sh", "-c", script].map(bytes).into(),
        env: vec![("PATH".into(), bytes("/bin"))],
        dir: bytes("/"),
        ..Spawn::default()
    };
    let mut stream = guest.agent().open(&Request::Spawn(spawn)).await.unwrap();
    stream.rx.message::<Outcome<u32>>().await.unwrap().unwrap();
    let mut output = Vec::new();
    loop {
        match stream.rx.next().await.unwrap().unwrap() {
            Item::Data(data) | Item::Aside(data) => output.extend(data),
            Item::Message(JobOutput::From(_)) => {}
            Item::Message(JobOutput::Exited(_)) => return String::from_utf8_lossy(&output).trim().to_owned(),
        }
    }
}
