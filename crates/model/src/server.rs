//! One llama.cpp server for all the sandboxes that use a model.
//!
//! Each of them holds a shared lock on the file `users`. A keeper process runs the server and waits to take that
//! lock for itself, which it gets when the last of them has ended, in whatever way. The keeper lives for as long
//! as the lock on `keeper` is held.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use marcot_api::{Code, Error, Event, Reporter, Result};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;

/// The first argument of a keeper. The server's command line follows.
pub const SERVE_MODEL: &str = "__serve-model";
const PROGRAM: &str = "llama-server";
const USERS: &str = "users";
const KEEPER: &str = "keeper";
const FILES: &str = "files";
const LOG: &str = "log";
/// The server takes a host that ends so for a Unix socket.
const SOCKET: &str = "model.sock";
/// The beginnings of the variables that the server inherits.
const INHERITED: [&str; 10] =
    ["PATH", "HOME", "LD_LIBRARY_PATH", "LLAMA_ARG_", "GGML_", "CUDA_", "HIP_", "HSA_", "OMP_", "VK_"];
/// For a model to load.
const PATIENCE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(25);
const LAST_LINES: usize = 8;
const MAX_LOG: u64 = 16 << 20;

/// Keeps a server running until it is dropped.
pub struct Lease {
    pub socket: PathBuf,
    pub lock: File,
}

fn open(dir: &Path, name: &str) -> io::Result<File> {
    Ok(fs_err::File::options().append(true).create(true).open(dir.join(name))?.into())
}

pub fn is_running(dir: &Path) -> bool {
    File::open(dir.join(KEEPER)).is_ok_and(|keeper| keeper.try_lock_shared().is_err())
}

fn answers(dir: &Path) -> bool {
    let ask = || {
        // The whole path may be too long for a socket.
        let dir = File::open(dir)?;
        let mut socket = UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        socket.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
        let mut status = [0; 12];
        socket.read_exact(&mut status).map(|()| status.ends_with(b" 200"))
    };
    ask().unwrap_or(false)
}

fn program() -> Result<PathBuf> {
    let name = PathBuf::from(
        env::var_os("MARCOT_LLAMA_SERVER").filter(|it| !it.is_empty()).unwrap_or(PROGRAM.into()),
    );
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .map(|dir| dir.join(&name))
        .filter(|it| it.is_absolute())
        .find(is_program)
        .ok_or_else(|| {
            Error::new(
                Code::MissingDependency,
                format!("--model needs llama.cpp: found no {}", name.display()),
            )
            .hint("install llama.cpp, or give the absolute path of its llama-server in MARCOT_LLAMA_SERVER")
        })
}

/// Counts the caller among the users of the server in `dir`, starts it if there is none, and waits for it.
pub fn join(dir: &Path, file: &Path, alias: &str, report: &Reporter) -> Result<Lease> {
    fs_err::create_dir_all(dir)?;
    let lease = Lease { socket: dir.join(SOCKET), lock: open(dir, USERS)? };
    lease.lock.lock_shared()?;
    let (began, mut started) = (Instant::now(), false);
    let failed = |code, what: &str| {
        let log = String::from_utf8_lossy(&std::fs::read(dir.join(LOG)).unwrap_or_default()).into_owned();
        let lines: Vec<_> = log.lines().collect();
        let words = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
        Error::new(code, format!("{PROGRAM} {what} {alias}; its last words:\n{words}"))
            .hint(format!("its log is {}", dir.join(LOG).display()))
    };
    loop {
        let keeper = open(dir, KEEPER)?;
        if keeper.try_lock().is_ok() {
            if std::mem::replace(&mut started, true) {
                return Err(failed(Code::Io, "could not load"));
            }
            spawn_keeper(dir, file, alias, keeper)?;
            report(Event::Notice { message: format!("loading the model {alias}") });
        } else if answers(dir) {
            return Ok(lease);
        } else if began.elapsed() > PATIENCE {
            return Err(failed(Code::Timeout, "takes too long to load"));
        }
        thread::sleep(POLL);
    }
}

fn spawn_keeper(dir: &Path, file: &Path, alias: &str, lock: File) -> Result<()> {
    // The server tells its clients the path of the model, so that one is relative.
    let _ = std::fs::remove_file(dir.join(FILES));
    fs_err::os::unix::fs::symlink(file.parent().unwrap_or(file), dir.join(FILES))?;
    let file = Path::new(FILES).join(file.file_name().unwrap_or_default());
    let mut command = Command::new("/proc/self/exe");
    command.arg0("marcot").arg(SERVE_MODEL).arg(program()?).arg("--model").arg(file);
    // The slots would show one sandbox's prompts to the others.
    command.args(["--alias", alias, "--host", SOCKET, "--no-slots"]);
    let is_inherited =
        |name: &OsString| INHERITED.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()));
    command.env_clear().envs(env::vars_os().filter(|(name, _)| is_inherited(name)));
    let log = open(dir, LOG)?;
    log.set_len(0)?;
    let mut keeper = command.current_dir(dir).stdin(lock).stdout(log.try_clone()?).stderr(log).spawn()?;
    thread::spawn(move || keeper.wait());
    Ok(())
}

/// The keeper's life, in the server's directory, with its lock as stdin and the log as stdout.
pub fn keep_server(command_line: Vec<OsString>) -> ! {
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"marcot-model");
    thread::spawn(|| {
        let _alone = open(Path::new("."), USERS).and_then(|users| users.lock().map(|()| users));
        // Nobody must take a server that is about to be killed for a live one.
        let _ = std::fs::remove_file(SOCKET);
        std::process::exit(0)
    });
    // A server that has worked is started again, since one sandbox could otherwise take it from the others.
    loop {
        match run_server(&command_line) {
            Ok(true) => thread::sleep(Duration::from_secs(1)),
            Ok(false) => std::process::exit(1),
            Err(error) => {
                eprintln!("cannot run {PROGRAM} in a network namespace of its own: {error}");
                std::process::exit(1)
            }
        }
    }
}

/// Runs the server to its end, and returns whether it had answered.
fn run_server(command_line: &[OsString]) -> io::Result<bool> {
    let (program, arguments) = command_line.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let _ = std::fs::remove_file(SOCKET);
    let (mut command, keeper) = (Command::new(program), rustix::process::getpid());
    let confine = move || {
        // SAFETY: these flags leave the descriptors alone.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET) }?;
        rustix::thread::set_no_new_privs(true)?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if rustix::process::getppid() == Some(keeper) {
            Ok(())
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    };
    // SAFETY: the closure makes only system calls.
    let mut server = unsafe { command.pre_exec(confine) }.args(arguments).stdin(Stdio::null()).spawn()?;
    let mut answered = false;
    while server.try_wait()?.is_none() {
        answered = answered || answers(Path::new("."));
        if rustix::fs::fstat(io::stdout())?.st_size.unsigned_abs() > MAX_LOG {
            rustix::fs::ftruncate(io::stdout(), 0)?;
        }
        thread::sleep(if answered { Duration::from_secs(1) } else { POLL });
    }
    Ok(answered)
}
