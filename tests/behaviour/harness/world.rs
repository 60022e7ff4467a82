//! One test's surroundings: a mode, a directory, a home, and names that no other test uses.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fs, io};

use super::command::{Transcript, Words};
use super::server::CLIENT_HOME;
use super::{BUSYBOX, Backend, Cmd, Code, Done, Error, Mode, Sandbox, Sandboxes, Server, plain, shared};

pub struct World {
    pub mode: Mode,
    /// The test's own directory, where every command starts.
    pub dir: PathBuf,
    /// Whether the CLI goes through a server, which is started when it is first needed.
    pub remote: bool,
    server: RefCell<Option<Server>>,
    id: String,
    names: Cell<u32>,
    home: RefCell<PathBuf>,
    program: RefCell<PathBuf>,
    transcript: Transcript,
}

/// Does `work` once in the run for each key. Others wait for it, and try again if it fails.
fn once(key: String, work: impl FnOnce()) {
    static DONE: Mutex<BTreeMap<String, Arc<OnceLock<()>>>> = Mutex::new(BTreeMap::new());
    let done = DONE.lock().unwrap().entry(key).or_default().clone();
    done.get_or_init(work);
}

impl World {
    pub(super) fn new(mode: Mode, remote: bool) -> World {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (id, user) = (format!("t{}", COUNT.fetch_add(1, Ordering::Relaxed)), shared::user(mode));
        let home = shared::directory(&format!("homes/{}", user.unwrap_or(0)), user).into();
        let dir = shared::directory(&id, user);
        let (names, server, transcript) = Default::default();
        let program = shared::MARCOT.clone().into();
        let world = World { mode, dir, remote, server, id, names, home, program, transcript };
        if world.is_vm() {
            world.install_kernel();
            once(format!("template in {:?}", world.home()), || drop(world.run("", BUSYBOX, "true").ok()));
        }
        world
    }

    pub fn is_vm(&self) -> bool {
        self.mode.backend() == Backend::Vm
    }

    pub fn home(&self) -> PathBuf {
        self.home.borrow().clone()
    }

    /// Leaves the run's home for a new one at this place in the test's directory.
    pub fn use_own_home(&self, name: &str) {
        self.home.replace(self.dir.join(name));
        self.end_server();
        if self.is_vm() {
            self.install_kernel();
        }
    }

    pub fn program(&self) -> PathBuf {
        self.program.borrow().clone()
    }

    /// Leaves the run's `marcot` for a copy that the test may replace.
    pub fn use_own_program(&self) {
        self.host_sh(&format!("mkdir bin; cp {} bin", self.program().display()));
        self.program.replace(self.dir.join("bin/marcot"));
    }

    /// The next command starts another, in the namespaces that the test is then in.
    pub fn end_server(&self) {
        self.server.take();
    }

    pub fn kernel_package(&self) -> &'static Path {
        &shared::KERNEL
    }

    pub fn install_kernel(&self) {
        let install = || drop(self.marcot("kernel install").arg(self.kernel_package()).ok());
        once(format!("kernel in {:?}", self.home()), install);
    }

    /// Debian with python3, git, attr and setcap, as an IMAGE.
    pub fn debian(&self) -> &'static str {
        let start = || drop(self.run("", &shared::DEBIAN, "true").ok());
        once(format!("debian on {} in {:?}", self.mode.backend(), self.home()), start);
        &shared::DEBIAN
    }

    /// A new name for a sandbox, a tag or an image. A sandbox whose name starts with it is removed afterwards.
    pub fn name(&self) -> String {
        format!("{}-{}", self.id, self.names.replace(self.names.get() + 1))
    }

    /// The label of every sandbox that `create` and `run` make here.
    pub fn label(&self) -> String {
        format!("test={}", self.id)
    }

    /// A program of the host, with a bare environment.
    pub fn host(&self, program: impl AsRef<Path>, words: impl Words) -> Cmd {
        Cmd::new(program.as_ref(), &self.dir, shared::user(self.mode), self.transcript.clone())
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", &self.dir)
            .args(words)
    }

    /// Runs a script on the host, and returns its output.
    #[track_caller]
    pub fn host_sh(&self, script: &str) -> String {
        self.host("sh", ["-ec", script]).ok()
    }

    pub fn marcot(&self, words: impl Words) -> Cmd {
        if !self.remote {
            return self.local_marcot(words);
        }
        let start = || Server::start(self.serve("--grant all"));
        self.server.borrow_mut().get_or_insert_with(start).marcot(self, words)
    }

    /// On the home itself, in any mode.
    pub fn local_marcot(&self, words: impl Words) -> Cmd {
        let marcot = self.host(self.program(), words);
        marcot.env("MARCOT_HOME", self.home()).env("MARCOT_BACKEND", self.mode.backend().to_string())
    }

    /// `marcot run OPTIONS IMAGE -- ARGV`.
    pub fn run(&self, options: impl Words, image: &str, argv: impl Words) -> Cmd {
        self.marcot(["run", "--label", &self.label()]).args(options).args([image, "--"]).args(argv)
    }

    /// A busybox sandbox whose working directory is empty.
    #[track_caller]
    pub fn sandbox(&self) -> Sandbox<'_> {
        self.sandbox_with("")
    }

    #[track_caller]
    pub fn sandbox_with(&self, options: &str) -> Sandbox<'_> {
        if self.mode == Mode::Plain {
            assert_eq!(options, "", "plain Linux has no options");
            let sandbox = self.named(&self.name());
            fs::create_dir(self.dir.join(&sandbox.name)).unwrap();
            return sandbox;
        }
        self.create(&format!("-w /work {options}"), BUSYBOX)
    }

    #[track_caller]
    pub fn create(&self, options: &str, image: &str) -> Sandbox<'_> {
        let name = self.name();
        let create = self.marcot(["create", "--name", &name, "--label", &self.label()]);
        create
            .args(if self.mode == Mode::VmFiles { "--history files" } else { "" })
            .args(options)
            .arg(image)
            .ok();
        self.named(&name)
    }

    /// A sandbox that the test made in another way.
    pub fn named(&self, name: &str) -> Sandbox<'_> {
        Sandbox::new(self, name)
    }

    /// The names of this test's sandboxes, in any state.
    #[track_caller]
    pub fn sandboxes(&self) -> Vec<String> {
        let all = self.marcot("ls -a").data::<Sandboxes>().sandboxes.into_iter();
        let prefix = format!("{}-", self.id);
        all.filter(|it| it.name.starts_with(&prefix) || it.labels.get("test") == Some(&self.id))
            .map(|it| it.name)
            .collect()
    }

    /// What the sandboxes of the home take up on disk, by directory.
    pub fn sandbox_dirs(&self) -> Vec<String> {
        sandbox_dirs(&self.home())
    }

    /// Writes a file in the test's directory.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (path, user) = (self.dir.join(name), shared::user(self.mode));
        fs::write(&path, contents).unwrap();
        chown(&path, user, user).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.dir.join(name)).unwrap()
    }

    pub(super) fn transcript(&self) -> String {
        self.transcript.recent()
    }

    pub(super) fn clean_up(&self) {
        if self.mode == Mode::Plain {
            plain::end_processes(self);
        } else if self.home().join("sandboxes").exists() {
            for name in self.sandboxes() {
                // One that `run` made may be going by itself.
                let remove = || self.marcot(["rm", "-f", &name]).json().run().reply::<Done>();
                let mut removal = remove();
                if removal.as_ref().is_err_and(|error| error.code == Code::Quarantined) {
                    self.marcot(["quarantine", &name, "--release"]).ok();
                    removal = remove();
                }
                assert!(matches!(removal, Ok(_) | Err(Error { code: Code::NotFound, .. })), "{removal:?}");
            }
        }
        if self.home().starts_with(&self.dir) {
            super::eventually("no sandbox is left on disk", || self.sandbox_dirs().is_empty());
        }
        self.end_server();
        assert!(!self.dir.join(CLIENT_HOME).join("store").exists(), "the client did not use its server");
        remove_tree(&self.dir).unwrap();
    }
}

pub fn sandbox_dirs(home: &Path) -> Vec<String> {
    let entries = fs::read_dir(home.join("sandboxes")).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
        .map(|path| path.display().to_string())
        .collect()
}

/// For an ordinary user, what a home has cached belongs to subordinate ids, and only marcot can remove it.
pub fn remove_tree(dir: &Path) -> io::Result<()> {
    fs::remove_dir_all(dir).or_else(|_| {
        let children =
            |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for home in
            children(dir.into()).chain(children(dir.join("homes"))).filter(|it| it.join("cache").exists())
        {
            let mut gc = std::process::Command::new(env!("CARGO_BIN_EXE_marcot"));
            gc.args(["gc", "--caches"]).env("MARCOT_HOME", home).output()?;
        }
        fs::remove_dir_all(dir)
    })
}
