//! An overlay in a mount namespace of its own, with a tracker and the host's side of it.

use std::ffi::CString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use marcot_protocol::Track;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use super::model::{Editor, Report, Tree};
use crate::rules::Rules;
use crate::{Journal, Layer, Tracker};

const INSIDE: &str = "MARCOT_TEST_IN_USER_NAMESPACE";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// As root on the host.
    Root,
    /// As in the VM: fanotify, and a lower tree on another file system.
    Vm,
    /// As an ordinary user, in a user namespace.
    User,
}

/// Runs the calling test in every form that this user can mount. The user namespace takes a new process.
pub fn each_form(test: impl Fn(Form) + Sync) {
    let run = |form| {
        let body = || {
            eprintln!("as {form:?}");
            // SAFETY: the table of descriptors stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
            test(form);
        };
        thread::scope(|scope| scope.spawn(body).join()).unwrap();
    };
    if env::var_os(INSIDE).is_some() {
        return run(Form::User);
    }
    let is_root =
        geteuid().is_root() && fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295");
    if is_root {
        run(Form::Root);
        run(Form::Vm);
    }

    // The shell waits for its ids, since a program gets capabilities only if it starts as root.
    let mut command = Command::new("sh");
    command.args(["-c", r#"read _ && exec "$@""#, "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(INSIDE, "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    // SAFETY: it is one system call, and the table of descriptors stays as it is.
    unsafe { command.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER)?)) };
    let mut child = command.spawn().unwrap();
    let set = |file, text: &str| fs::write(format!("/proc/{}/{file}", child.id()), text).unwrap();
    let count = if is_root { 65536 } else { 1 };
    set("setgroups", "deny");
    set("uid_map", &format!("0 {} {count}", geteuid().as_raw()));
    set("gid_map", &format!("0 {} {count}", getegid().as_raw()));
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
}

pub fn open(path: &Path) -> OwnedFd {
    fs::File::open(path).unwrap().into()
}

/// Runs a shell script in `dir`.
pub fn sh(dir: &Path, script: &str) {
    assert!(
        Command::new("sh").args(["-ec", script]).current_dir(dir).status().unwrap().success(),
        "{script}"
    );
}

pub struct Rig {
    pub form: Form,
    pub rules: Rules,
    pub lower: Tree,
    /// The tree that the host has.
    pub host: Tree,
    pub root: PathBuf,
    tracker: Option<Tracker>,
    ignore: Vec<String>,
    dir: TempDir,
}

impl Rig {
    /// With an image that a script makes.
    pub fn new(form: Form, image: &str) -> Rig {
        Rig::build(form, &[], |lower| sh(lower, image))
    }

    pub fn build(form: Form, ignore: &[&str], image: impl FnOnce(&Path)) -> Rig {
        let dir = TempDir::new().unwrap();
        for name in ["lower", "upper", "work", "root"] {
            fs::create_dir(dir.path().join(name)).unwrap();
        }
        let (lower, root) = (dir.path().join("lower"), dir.path().join("root"));
        if form == Form::Vm {
            mount("tmpfs", &lower, "tmpfs", MountFlags::empty(), None).unwrap();
        }
        image(&lower);
        let ignore: Vec<_> = ignore.iter().map(|&pattern| pattern.to_owned()).collect();
        let (rules, lower) = (Rules::new(&ignore).unwrap(), Tree::walk(&lower));
        let mut rig = Rig { form, rules, host: lower.clone(), lower, root, tracker: None, ignore, dir };
        rig.start(false);
        rig.check();
        rig
    }

    fn start(&mut self, captured: bool) {
        let (base, user_xattr) = (self.dir.path(), self.form == Form::User);
        let features = if user_xattr { "userxattr" } else { "redirect_dir=on,index=on,metacopy=off" };
        let options = format!(
            "lowerdir={0}/lower,upperdir={0}/upper,workdir={0}/work,volatile,{features}",
            base.display()
        );
        let options = CString::new(options).unwrap();
        let _ = fs::remove_dir_all(base.join("work/work/incompat"));
        // A process that another test has just forked holds the last mount until it executes its program.
        while let Err(error) = mount("overlay", &self.root, "overlay", MountFlags::NODEV, &*options) {
            assert_eq!(error, rustix::io::Errno::BUSY);
            thread::sleep(std::time::Duration::from_millis(10));
        }
        let journal = if self.form == Form::Vm { Journal::Fanotify } else { Journal::Inotify };
        let (merged, upper, work) = (open(&self.root), open(&base.join("upper")), open(&base.join("work")));
        let track = Track { ignore: self.ignore.clone(), captured };
        self.tracker =
            Some(Tracker::start(Layer { merged, upper, work, user_xattr, journal }, &track).unwrap());
    }

    /// Mounts the same layer again. No file in it may be open.
    pub fn restart(&mut self, captured: bool) {
        self.tracker = None;
        unmount(&self.root, UnmountFlags::DETACH).unwrap();
        self.start(captured);
    }

    pub fn tracker(&mut self) -> &mut Tracker {
        self.tracker.as_mut().unwrap()
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub fn sh(&self, script: &str) {
        sh(&self.root, script);
    }

    pub fn capture(&mut self, everything: bool) -> Report {
        let mut editor = Editor::new(&self.lower, &self.host);
        self.tracker.as_mut().unwrap().capture(everything, &mut editor).unwrap();
        let report;
        (self.host, report) = editor.finish();
        report
    }

    /// What the overlay shows, but for what is ignored.
    pub fn shown(&self) -> Tree {
        let upper = if self.form == Form::User { &self.dir.path().join("upper") } else { &self.root };
        Tree::walk_over(&self.root, upper).without(&self.rules)
    }

    /// Captures, and makes sure that the host then has what the overlay shows.
    #[track_caller]
    pub fn check(&mut self) -> Report {
        let report = self.capture(false);
        let differences = self.host.without(&self.rules).differences(&self.shown());
        assert!(differences.is_empty(), "host and overlay: {differences:#?}");
        report
    }

    #[track_caller]
    pub fn run(&mut self, script: &str) -> Report {
        self.sh(script);
        self.check()
    }

    pub fn apply(&mut self, to: &Tree) -> std::io::Result<()> {
        let mut applier = self.tracker.as_mut().unwrap().applier();
        std::mem::replace(&mut self.host, to.clone()).send(to, &mut applier)?;
        applier.finish()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.tracker = None;
        for name in ["root", "lower"] {
            let _ = unmount(self.dir.path().join(name), UnmountFlags::DETACH);
        }
    }
}
