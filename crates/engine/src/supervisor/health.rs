//! The supervisor's part in `supervise`: it starts the sandbox's command, and checks its health.

use std::sync::Arc;

use marcot_api::{Code, Command, CommandLine, Error, Exec, Result, Service, Span};
use marcot_protocol::Request;
use tokio::time::timeout;

use super::Supervisor;
use super::exec::Role;
use crate::io::Events;
use crate::random_hex;
use crate::wire::Probe;

/// Holds the command of `run`.
const MAIN: &str = "main.json";

impl Supervisor {
    /// Keeps the command of `run` for later starts.
    pub(super) fn note_main(&self, exec: &Exec, remove: bool) -> Result<Role> {
        if !self.sandbox().record.disposable {
            let command = serde_json::to_vec(&exec.command).map_err(Error::internal)?;
            fs_err::write(self.sandbox().dir.join(MAIN), command)?;
        }
        Ok(Role::Main { remove })
    }

    /// Starts the sandbox's command unless it runs, or has ended and is not wanted `anew`.
    pub(super) async fn ensure_main(
        self: &Arc<Self>,
        given: Option<Command>,
        anew: bool,
        events: &Events,
    ) -> Result<()> {
        let sandbox = self.sandbox().clone();
        let main = sandbox.record.main.and_then(|id| self.jobs.get(&id));
        let is_due =
            main.is_none_or(|job| job.ended_at().is_some()) && (anew || sandbox.record.exit_code.is_none());
        if is_due {
            let of_run = || match fs_err::read(sandbox.dir.join(MAIN)) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
                bytes => serde_json::from_slice(&bytes?).map_err(|error| {
                    Error::new(Code::Corrupt, format!("the command of `run` is lost: {error}"))
                        .hint("give it after `--`")
                }),
            };
            let Some(command) = given.map_or_else(of_run, |given| Ok(Some(given)))? else { return Ok(()) };
            let exec = Exec { command, detach: true, ..Exec::default() };
            self.start_behind(exec, Role::Main { remove: false }, events).await?;
        }
        // After a crash, saved memory may bring the job back, and it must then be known for what it is.
        if is_due || anew { self.amend(|_| {}) } else { Ok(()) }
    }

    /// Fails with what is wrong. A check is no job, and makes no node.
    pub(super) async fn probe(&self, Probe { line, port, limit }: Probe) -> Result<()> {
        self.usable()?;
        let unhealthy = |why: String| Err(Error::new(Code::GuestFailed, why));
        let (services, running) = (self.sandbox().record.options.services.clone(), self.jobs.running());
        let runs = |name: &&String| running.iter().any(|job| job.id.starts_with(&format!("{name}#")));
        if let Some(name) = services.keys().find(|name| !runs(name)) {
            return unhealthy(format!("service {name} has ended"));
        }
        let check = |port, ready| Service {
            command: CommandLine::Words(Vec::new()),
            env: Default::default(),
            user: None,
            workdir: None,
            port,
            ready,
            timeout: None,
            after: Vec::new(),
        };
        let (id, mut said) = (format!("health-{}", random_hex::<6>()), Vec::new());
        let checks = async {
            if !self.is_ready(&check(port, None), &id, &mut said).await? {
                return unhealthy(format!("port {} takes no connection", port.unwrap_or_default()));
            }
            if !self.is_ready(&check(None, line.map(CommandLine::Shell)), &id, &mut said).await? {
                let words = String::from_utf8_lossy(&said);
                let colon = if words.trim().is_empty() { "" } else { ": " };
                return unhealthy(format!("its check failed{colon}{}", words.trim()));
            }
            Ok(())
        };
        let Ok(checked) = timeout(limit, checks).await else {
            let kill = Request::Signal { job: id, signal: libc::SIGKILL, all: true };
            let _ = timeout(limit, self.ask::<()>(&kill)).await;
            return unhealthy(format!("its check took more than {}", Span(limit)));
        };
        checked
    }
}
