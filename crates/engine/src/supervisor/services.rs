//! Starts a sandbox's services, and waits until they are ready. Each is a job whose id starts with its name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use marcot_api::{Code, Command, CommandLine, Error, Exec, Options, Result, Service, Span};
use marcot_backend::agent::{lost, refused};
use marcot_protocol::job::{Exit, JobOutput};
use marcot_protocol::mux::Item;
use marcot_protocol::{Outcome, Request};
use tokio::time::{Instant, sleep, timeout};

use super::Supervisor;
use super::exec::Role;
use super::job::Job;
use crate::io::Events;
use crate::{random_hex, spec};

const DEFAULT_TIMEOUT: Span = Span(Duration::from_secs(60));
/// The most of a program's last words that an error quotes.
const LAST_WORDS: usize = 2048;

fn command(service: &Service, line: &CommandLine) -> Command {
    Command {
        argv: line.argv(),
        env: service.env.clone(),
        user: service.user.clone(),
        workdir: service.workdir.clone().map(Into::into),
        ..Command::default()
    }
}

/// The services' names, each after those that it waits for.
pub(crate) fn in_order(options: &Options) -> Result<Vec<&String>> {
    let mut waiting: BTreeMap<_, _> = options.services.iter().collect();
    for (name, service) in &waiting {
        let checked = marcot_store::check_name(name)
            .and_then(|()| spec::check_command(&command(service, &service.command)));
        checked.map_err(|error| error.context("a service"))?;
        if let Some(other) = service.after.iter().find(|other| !waiting.contains_key(other)) {
            return Err(Error::invalid(format!(
                "service {name} starts after `{other}`, which is no service"
            )));
        }
    }
    let mut order = Vec::new();
    while let Some(first) = waiting.keys().next() {
        let free = waiting.iter().find(|(_, it)| it.after.iter().all(|other| order.contains(&other)));
        let (&name, _) = free.ok_or_else(|| {
            Error::invalid(format!("service {first} can never start: services wait for each other"))
                .hint("break the circle in their `after`")
        })?;
        waiting.remove(name);
        order.push(name);
    }
    Ok(order)
}

impl Supervisor {
    /// Starts the services that are not running, side by side where `after` allows. The jobs in `ended` are
    /// over, though word of that may not have come yet.
    pub(super) async fn start_services(self: &Arc<Self>, ended: &[Arc<Job>], events: &Events) -> Result<()> {
        let options = self.sandbox().record.options.clone();
        let mut starting = BTreeMap::new();
        for name in in_order(&options)?.into_iter().filter(|_| !self.visiting) {
            let (service, prefix) = (&options.services[name], format!("{name}#"));
            let is_it =
                |job: &Arc<Job>| job.id.starts_with(&prefix) && !ended.iter().any(|it| Arc::ptr_eq(it, job));
            if self.jobs.running().iter().any(is_it) {
                continue;
            }
            for (other, job) in service.after.iter().filter_map(|other| starting.remove_entry(other.as_str()))
            {
                self.until_ready(other, &options.services[other], job).await?;
            }
            let exec = Exec {
                command: command(service, &service.command),
                id: Some(prefix + &random_hex::<4>()),
                detach: true,
                ..Exec::default()
            };
            let started = self.start_behind(exec, Role::Plain, events).await;
            let id = started.map_err(|error| failure(name, format_args!("cannot start: {error}"), b""))?.job;
            starting.insert(name.as_str(), self.jobs.require(&id)?);
        }
        for (name, job) in starting {
            self.until_ready(name, &options.services[name], job).await?;
        }
        Ok(())
    }

    /// Carries out a move of the head, which stands even if a service that it ended does not come back.
    pub(super) async fn with_services<T>(
        self: &Arc<Self>,
        travel: impl Future<Output = Result<T>>,
        events: &Events,
    ) -> Result<T> {
        if self.sandbox().record.options.services.is_empty() {
            return travel.await;
        }
        let (generation, jobs) = (self.timeline.lock().await.generation, self.jobs.running());
        let moved = travel.await?;
        if self.timeline.lock().await.generation != generation
            && let Err(error) = self.start_services(&jobs, events).await
        {
            events.notice(error.message);
        }
        Ok(moved)
    }

    async fn until_ready(&self, name: &str, service: &Service, job: Arc<Job>) -> Result<()> {
        let (limit, start) = (service.timeout.unwrap_or(DEFAULT_TIMEOUT), Instant::now());
        let (mut said, probe_id) = (Vec::new(), format!("ready-{}", random_hex::<6>()));
        let mut attempts = 0;
        let ready = async {
            while !self.is_ready(service, &format!("{probe_id}-{attempts}"), &mut said).await? {
                sleep((start.elapsed() / 8).clamp(Duration::from_millis(20), Duration::from_secs(1))).await;
                attempts += 1;
            }
            Ok::<_, Error>(())
        };
        let problem = tokio::select! {
            ready = timeout(limit.0, ready) => match ready {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => format!("cannot be checked: {error}"),
                Err(_) => format!("was not ready within {limit}"),
            },
            ended = job.outcome() => format!("ended with status {} before it was ready", ended?.exit_code.unwrap_or(0)),
        };
        let kill =
            Request::Signal { job: format!("{probe_id}-{attempts}"), signal: libc::SIGKILL, all: true };
        let _ = self.ask::<()>(&kill).await;
        let last = job.progress.borrow().output.last(LAST_WORDS).map(|(_, data)| data).unwrap_or_default();
        Err(failure(name, problem, &[&last[..], &said].concat()))
    }

    /// The checks are no jobs, and so make no nodes. `said` gets the last words of the command.
    pub(super) async fn is_ready(&self, service: &Service, id: &str, said: &mut Vec<u8>) -> Result<bool> {
        if let Some(port) = service.port
            && self.ask::<()>(&Request::Connect { address: None, port }).await.is_err()
        {
            return Ok(false);
        }
        let Some(line) = &service.ready else { return Ok(true) };
        let spawn = self.sandbox().spawn(id, &command(service, line))?;
        let mut stream = self.machine()?.agent().open(&Request::Spawn(spawn)).await.map_err(lost)?;
        stream.rx.message::<Outcome<u32>>().await.map_err(lost)?.map_err(refused)?;
        loop {
            match stream.rx.next().await.map_err(lost)? {
                Some(Item::Data(data) | Item::Aside(data)) => {
                    *said = data[data.len().saturating_sub(LAST_WORDS)..].to_vec();
                }
                Some(Item::Message(JobOutput::From(_))) => {}
                Some(Item::Message(JobOutput::Exited(exit))) => return Ok(exit == Exit::Code(0)),
                None => return Ok(false),
            }
        }
    }
}

fn failure(name: &str, problem: impl std::fmt::Display, words: &[u8]) -> Error {
    let words = String::from_utf8_lossy(words);
    let colon = if words.trim().is_empty() { "" } else { ": " };
    Error::new(Code::GuestFailed, format!("service {name} {problem}{colon}{}", words.trim()))
        .hint("check its `command`, `port` and `ready`, or give it a longer `timeout`")
}
