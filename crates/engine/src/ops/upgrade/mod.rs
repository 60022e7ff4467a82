//! Puts a newer release in the program's place, and has the home's servers and supervisors execute it.

mod release;

use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use marcot_api::{Code, Error, Result, Upgrade, Upgraded};
use semver::Version;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use self::release::{Release, Source};
use crate::io::{Events, caller_left};
use crate::program::{self, CHECK, SERVERS};
use crate::wire::{Order, typed};
use crate::{Engine, lifecycle};

const WAIT: Duration = Duration::from_secs(60);
/// Between two tries with a busy sandbox, each of which holds up its new clients.
const PAUSE: Duration = Duration::from_secs(3);
/// How long a server or a supervisor may take to answer.
const HUNG: Duration = Duration::from_secs(120);

fn hung<T>(_: T) -> Error {
    Error::new(Code::Timeout, "it does not answer")
}

async fn version_of(program: &Path) -> Result<Version> {
    let printed = program::ask(program, ["--version"]).await?;
    let version = printed.strip_prefix("marcot ").and_then(|version| version.parse().ok());
    version.ok_or_else(|| Error::new(Code::Unsupported, format!("it gives its version as {printed:.100?}")))
}

/// A process that was started from another file is left alone, since that may be another installation's.
fn note_stranger(who: &str, pid: Option<u32>, program: &Path, events: &Events) {
    let own = pid.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
    if let Some(own) = own.filter(|own| own != program && *own != program::replaced(program)) {
        events.notice(format!("{who} runs {}, and switches only when that file is replaced", own.display()));
    }
}

impl Engine {
    pub(super) async fn upgrade(&self, request: Upgrade, events: &Events) -> Result<Upgraded> {
        let source = Source::of(&request)?;
        let Some(every) = request.every else { return self.upgrade_once(&request, source, events).await };
        if every.0.is_zero() || request.check {
            return Err(Error::invalid("--every must be above 0, and does not go with --check"));
        }
        loop {
            match self.upgrade_once(&request, source.clone(), events).await {
                Ok(round) => round.failures.iter().for_each(|error| events.notice(error.to_string())),
                Err(error) => events.notice(error.to_string()),
            }
            if timeout(every.0, events.abandoned()).await.is_ok() {
                return Err(caller_left());
            }
        }
    }

    async fn upgrade_once(
        &self,
        request: &Upgrade,
        source: Option<Source>,
        events: &Events,
    ) -> Result<Upgraded> {
        let program = fs_err::canonicalize(&request.program)?;
        let turn = fs_err::File::open(program.parent().unwrap_or(&program))?;
        if !request.check && turn.file().try_lock().is_err() {
            let message = format!("another upgrade of {} is under way", program.display());
            return Err(Error::new(Code::Busy, message).hint("try again when it has finished"));
        }
        let previous = version_of(&program).await.map_err(|error| error.context(program.display()))?;
        let text = previous.to_string();
        let mut done = Upgraded { previous: text.clone(), version: text, ..Upgraded::default() };
        let release = self.blocking(move |_| source.map(Source::release).transpose()).await?;
        done.offered = release.as_ref().map(|release| release.version.to_string());
        match release {
            _ if request.check => return Ok(done),
            Some(release) if release.version < previous => {
                let message =
                    format!("the source offers {}, which is older than {previous}", release.version);
                return Err(
                    Error::new(Code::Conflict, message).hint("marcot never goes back; check the source")
                );
            }
            Some(release) if release.version > previous => {
                done.version = release.version.to_string();
                self.install(release, &program, events).await?;
                turn.sync_all()?;
                events.notice(format!("{} is now version {}", program.display(), done.version));
            }
            _ => self.check_build(&program).await?,
        }
        // The servers come first, so that they start no more supervisors of the old build.
        self.switch_servers(&program, &mut done, events).await?;
        self.switch_sandboxes(&program, request.wait.map_or(WAIT, |it| it.0), &mut done, events).await?;
        Ok(done)
    }

    async fn check_build(&self, program: &Path) -> Result<()> {
        let checked = program::ask(program, [CHECK.as_ref(), self.home.root.as_os_str()]).await;
        checked.map(drop).map_err(|error| {
            error.context("the build fails its self-check").hint("all runs on as it was; try a later release")
        })
    }

    async fn install(&self, release: Release, program: &Path, events: &Events) -> Result<()> {
        let staged = tempfile::TempPath::try_from_path(program.with_file_name(".marcot.new"))?;
        let (version, path, report) = (release.version.clone(), staged.to_path_buf(), events.reporter());
        self.blocking(move |_| release.fetch(&path, &report)).await?;
        let mode = fs_err::metadata(program)?.permissions().mode() & 0o777;
        fs_err::set_permissions(&staged, PermissionsExt::from_mode(mode))?;
        let found = version_of(&staged).await.map_err(|error| error.context("the new build does not run"))?;
        if found != version {
            return Err(Error::new(Code::Corrupt, format!("the release {version} holds version {found}")));
        }
        self.check_build(&staged).await?;
        Ok(staged.persist(program).map_err(|failed| failed.error)?)
    }

    async fn switch_servers(&self, program: &Path, done: &mut Upgraded, events: &Events) -> Result<()> {
        let dir = match fs_err::File::open(self.home.root.join(SERVERS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            dir => dir?,
        };
        for socket in std::fs::read_dir(format!("/proc/self/fd/{}", dir.as_raw_fd()))?.flatten() {
            let Ok(mut server) = tokio::net::UnixStream::connect(socket.path()).await else { continue };
            let pid = server.peer_cred().ok().and_then(|it| it.pid()?.try_into().ok());
            let asked = async {
                server.write_all(program.as_os_str().as_encoded_bytes()).await?;
                server.shutdown().await?;
                let mut reply = Vec::new();
                server.read_to_end(&mut reply).await?;
                serde_json::from_slice::<Result<Option<u32>>>(&reply).map_err(Error::internal)?
            };
            match timeout(HUNG, asked).await.map_err(hung).flatten() {
                Ok(Some(pid)) => {
                    events.notice(format!("server {pid} gives new connections to {}", done.version));
                    done.servers.push(pid);
                }
                Ok(None) => note_stranger("a server", pid, program, events),
                Err(error) => done.failures.push(error.context("a server has not switched")),
            }
        }
        Ok(())
    }

    async fn switch_sandboxes(
        &self,
        program: &Path,
        wait: Duration,
        done: &mut Upgraded,
        events: &Events,
    ) -> Result<()> {
        let is_live = |name: &str| self.sandbox(name).is_ok_and(|it| lifecycle::is_live(it.record.state));
        let (began, mut names) =
            (Instant::now(), Vec::from_iter(self.sandboxes()?.into_iter().map(|it| it.name)));
        loop {
            for name in std::mem::take(&mut names).into_iter().filter(|name| is_live(name)) {
                let asked = self.order_live(&name, Order::Switch(program.into()), events);
                match timeout(HUNG, asked).await.map_err(hung).flatten().and_then(typed::<bool>) {
                    Ok(false) => note_stranger(
                        &name,
                        self.sandbox(&name).ok().and_then(|it| it.record.pid),
                        program,
                        events,
                    ),
                    Ok(true) => {
                        events.notice(format!("{name} has switched to {}", done.version));
                        done.sandboxes.push(name);
                    }
                    Err(error) if error.code == Code::Busy && began.elapsed() < wait => names.push(name),
                    // A sandbox that was lost over the switch is a failure, and one that has ended is none.
                    Err(_) if self.has_ended_well(&name) => {}
                    Err(error) => done.failures.push(error.context(format_args!("{name} has not switched"))),
                }
            }
            if names.is_empty() {
                return Ok(());
            }
            sleep(PAUSE.min(wait)).await;
        }
    }

    fn has_ended_well(&self, name: &str) -> bool {
        use marcot_api::State::{Stopped, Stopping, Suspended};
        self.lookup(name)
            .is_ok_and(|it| it.is_none_or(|it| matches!(it.record.state, Stopping | Stopped | Suspended)))
    }
}
