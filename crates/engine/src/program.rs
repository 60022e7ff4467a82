//! The `marcot` program as a file: whether it has been replaced, and whether another build can take its place.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use marcot_api::{Code, Error, Result};
use marcot_protocol::{OLDEST_VERSION, VERSION};
use marcot_store::Store;

use crate::Engine;

/// The first argument of a build that checks itself. The second is a home.
pub(crate) const CHECK: &str = "__check";
/// The first argument of a build that is asked whether it can take over a running sandbox. The others are the format
/// of the handover, the agent's version, the backend and the home.
pub(crate) const ADOPTS: &str = "__adopts";
/// The directory of a home in which each server has a socket, where it can be told to switch.
pub const SERVERS: &str = "servers";
const PATIENCE: Duration = Duration::from_secs(60);

/// What the kernel calls a running program whose name has gone to another file.
pub(crate) fn replaced(program: &Path) -> PathBuf {
    let mut name = program.as_os_str().to_owned();
    name.push(" (deleted)");
    name.into()
}

/// Whether this process was started from `program`, and another file has that name now.
pub fn is_replaced(program: &Path) -> bool {
    std::fs::read_link("/proc/self/exe").is_ok_and(|own| own == replaced(program))
}

/// Executes `command` in this process.
pub fn exec(mut command: Command) -> Result<Infallible> {
    let error = command.arg0("marcot").exec();
    // SAFETY: it takes no handler. The attempt has given the signal its default action.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    Err(Error::from(error).context(format_args!("cannot execute {}", command.get_program().display())))
}

/// Runs a build, and returns what it prints.
pub(crate) async fn ask(program: &Path, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
    let mut command = tokio::process::Command::new(program);
    let output =
        tokio::time::timeout(PATIENCE, command.args(args).stdin(Stdio::null()).kill_on_drop(true).output());
    let output = output.await.map_err(|_| Error::new(Code::Timeout, "it does not answer"))??;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).trim().into()),
        "" => Err(Error::new(Code::Unsupported, format!("it ended with {}", output.status))),
        words => Err(Error::new(Code::Unsupported, format!("{words:.500}"))),
    }
}

/// Reads the home's settings and the record of each sandbox, and tries a store of its own.
pub(crate) fn check_self(args: &[OsString]) -> Result<()> {
    let [home] = args else { return Err(Error::invalid("a check needs a home")) };
    let engine = Engine::new(home.as_ref())?;
    engine.home.config()?;
    let rows = engine.store()?.read(|catalog| catalog.sandboxes())?;
    rows.into_iter().try_for_each(|row| engine.decode(row).map(drop))?;

    let (scratch, content) = (tempfile::tempdir()?, marcot_backend::agent::PROGRAM);
    let batch = Store::open(scratch.path())?.begin()?;
    let hash = batch.put(&[], &content[..content.len().min(1 << 16)])?;
    batch.commit(|catalog| catalog.pin("check", "check", &[hash]))?;
    Store::open(scratch.path())?.get(hash).map(drop)
}

pub(crate) fn adopts(args: &[OsString]) -> Result<()> {
    let number = |text: &OsString| text.to_str()?.parse::<u32>().ok();
    match args {
        [format, agent, backend, home]
            if number(format) == Some(crate::supervisor::HANDOVER_FORMAT)
                && number(agent).is_some_and(|it| (OLDEST_VERSION..=VERSION).contains(&it)) =>
        {
            let host = Engine::new(home.as_ref())?.host()?;
            marcot_backend::handover::prepare(backend.to_string_lossy().parse()?, &host)
        }
        _ => Err(Error::new(Code::Unsupported, "the new build cannot take over from one so different")),
    }
}
