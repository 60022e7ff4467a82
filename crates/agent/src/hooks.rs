//! Runs the executables that want to know of a restore.

use std::time::Duration;

use marcot_protocol::job::{Exit, Spawn};
use marcot_protocol::{ByteString, Setup};
use rustix::fs::{AtFlags, OFlags};
use tokio::time::Instant;

use crate::failure::log;
use crate::job::{DEFAULT_PATH, Jobs};
use crate::paths::{self, shown};

const HOOKS: &str = "/etc/marcot/after-restore.d";
/// For all hooks together.
const HOOK_PATIENCE: Duration = Duration::from_secs(10);

/// The workloads run by then, so a hook can talk to them.
pub async fn run(jobs: &Jobs, setup: &Setup) {
    let Ok(dir) = paths::open(HOOKS.as_bytes(), OFlags::RDONLY | OFlags::DIRECTORY) else { return };
    let deadline = Instant::now() + HOOK_PATIENCE;
    for (index, name) in paths::names(&dir).unwrap_or_default().into_iter().enumerate() {
        let is_program =
            |stat: rustix::fs::Stat| paths::file_type(&stat).is_file() && stat.st_mode & 0o111 != 0;
        if !rustix::fs::statat(&dir, &name[..], AtFlags::empty()).is_ok_and(is_program) {
            continue;
        }
        let path = paths::join(HOOKS.as_bytes(), &name);
        let spawn = Spawn {
            id: format!("hook {index} at {deadline:?}"),
            argv: vec![ByteString::from(&path[..])],
            env: vec![
                ("PATH".into(), ByteString::from(DEFAULT_PATH)),
                ("HOSTNAME".into(), ByteString::from(&*setup.hostname)),
            ],
            ..Spawn::default()
        };
        match jobs.run_on_console(spawn, deadline.saturating_duration_since(Instant::now())).await {
            Ok(Some(Exit::Code(0))) => {}
            Ok(Some(exit)) => log(format_args!("{} failed: {exit:?}", shown(&path))),
            Ok(None) => {
                return log(format_args!("{} was killed: hooks get {HOOK_PATIENCE:?} in all", shown(&path)));
            }
            Err(failure) => log(failure),
        }
    }
}
