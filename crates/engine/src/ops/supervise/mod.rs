//! Restarts a sandbox when it fails. It runs in the caller, since it has to outlive the sandbox's supervisor.

use std::time::{Duration, Instant};

use marcot_api::{
    Code, Command, Error, LifecycleKind, RestartPolicy, Result, Span, Start, State, Stop, Supervise,
    Supervised, Wait,
};
use marcot_secrets::Resolved;
use tokio::time::{sleep, timeout};

use crate::io::{Events, caller_left};
use crate::logbook::Logbook;
use crate::sandbox::Sandbox;
use crate::wire::{Order, Probe};
use crate::{Engine, lifecycle, spec};

mod unit;

const BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_secs(10);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const RETRIES: u32 = 3;
/// How often a sandbox at rest is looked at.
const POLL: Duration = Duration::from_millis(500);
/// How long a supervisor may take, beyond what it was asked to wait, before it counts as hung.
const HUNG: Duration = Duration::from_secs(120);

fn or(given: Option<Span>, default: Duration) -> Duration {
    given.map_or(default, |span| span.0)
}

/// The pause before a restart that follows `earlier` others in a row.
fn pause(request: &Supervise, earlier: u32) -> Duration {
    or(request.backoff, BACKOFF).saturating_mul(2_u32.saturating_pow(earlier)).min(longest_pause(request))
}

fn longest_pause(request: &Supervise) -> Duration {
    or(request.max_backoff, MAX_BACKOFF.max(or(request.backoff, BACKOFF)))
}

fn check(request: &Supervise) -> Result<()> {
    let positive = [
        ("backoff", request.backoff.map(|it| it.0.is_zero())),
        ("health-interval", request.health_interval.map(|it| it.0.is_zero())),
        ("health-timeout", request.health_timeout.map(|it| it.0.is_zero())),
        ("health-retries", request.health_retries.map(|it| it == 0)),
        ("health-port", request.health_port.map(|it| it == 0)),
    ];
    if let Some((name, _)) = positive.iter().find(|(_, is_zero)| *is_zero == Some(true)) {
        return Err(Error::invalid(format!("--{name} must be above 0")).hint("leave it out for the default"));
    }
    if request.max_backoff.is_some_and(|most| most.0 < or(request.backoff, BACKOFF)) {
        return Err(Error::invalid("--max-backoff is below --backoff").hint("raise it, or lower --backoff"));
    }
    let health = request.health_command.as_deref().map(Into::into);
    spec::check_command(&Command {
        argv: request.command.iter().cloned().chain(health).collect(),
        ..Command::default()
    })
}

/// How a stretch of running ended.
enum End {
    Removed,
    /// Its command exited with 0.
    Succeeded,
    Failed(String),
}

struct Care<'a> {
    engine: &'a Engine,
    request: &'a Supervise,
    events: &'a Events,
    /// As it was last seen.
    sandbox: Sandbox,
    /// For the values that a crashed sandbox no longer has.
    secrets: Vec<Resolved>,
    /// Its command has yet to be started, even if it has run before.
    anew: bool,
    /// The longest time for which it has worked since the last restart.
    worked: Duration,
}

impl Engine {
    pub(super) async fn supervise(&self, request: Supervise, events: &Events) -> Result<Supervised> {
        check(&request)?;
        if let Some(unit) = &request.unit {
            return Ok(Supervised { restarts: 0, unit: Some(self.change_unit(&request, unit, events)?) });
        }
        let sandbox = self.supervisable(&request.sandbox)?;
        let only = fs_err::File::create(sandbox.dir.join("supervised"))?;
        if only.file().try_lock().is_err() {
            return Err(Error::new(Code::Busy, format!("{} is supervised already", sandbox.name))
                .hint("end the other `marcot supervise` first"));
        }
        let secrets = match lifecycle::is_live(sandbox.record.state) {
            true => {
                let options = &sandbox.record.options;
                self.resolve_secrets(options, &Default::default(), Some(&sandbox), events).await?
            }
            false => Vec::new(),
        };
        let (request, worked) = (&request, Duration::ZERO);
        let care = Care { engine: self, request, events, sandbox, secrets, anew: true, worked };
        tokio::select! {
            restarts = care.run() => Ok(Supervised { restarts: restarts?, unit: None }),
            () = events.abandoned() => Err(caller_left()),
        }
    }

    fn supervisable(&self, name: &str) -> Result<Sandbox> {
        let sandbox = self.sandbox(name)?;
        sandbox.require_free()?;
        if sandbox.record.disposable {
            return Err(Error::invalid(format!("{name} is removed when it ends, so it cannot be restarted"))
                .hint("make it with `create`, or with `run -d` and without --rm"));
        }
        Ok(sandbox)
    }
}

impl Care<'_> {
    /// Returns how many restarts there were.
    async fn run(mut self) -> Result<u32> {
        let (request, name) = (self.request, &self.request.sandbox);
        let (mut restarts, mut in_a_row) = (0, 0);
        let mut started =
            if lifecycle::is_live(self.sandbox.record.state) { Ok(()) } else { self.start().await };
        loop {
            let end = match started {
                Ok(()) => self.watch().await?,
                Err(_) if self.look()?.is_none() => End::Removed,
                Err(error) if matches!(error.code, Code::InvalidArgument | Code::Quarantined) => {
                    return Err(error);
                }
                Err(error) => End::Failed(format!("it did not start: {error}")),
            };
            let why = match end {
                End::Failed(why) => why,
                End::Succeeded if request.restart == RestartPolicy::Always => "its command has ended".into(),
                End::Removed | End::Succeeded => return Ok(restarts),
            };
            if std::mem::take(&mut self.worked) >= longest_pause(request) {
                in_a_row = 0;
            }
            if request.restart == RestartPolicy::Never || request.max_restarts == Some(in_a_row) {
                let message = format!("gave up on {name} after {restarts} restarts: {why}");
                self.log(&message);
                return Err(Error::new(Code::GuestFailed, message)
                    .hint(format!("`marcot logs {name}` may show the cause")));
            }
            let pause = pause(request, in_a_row);
            (restarts, in_a_row) = (restarts.saturating_add(1), in_a_row.saturating_add(1));
            let message = format!("restart {restarts} of {name} in {}: {why}", Span(pause));
            self.log(&message);
            self.events.notice(message);
            sleep(pause).await;
            started = match self.look()? {
                None => return Ok(restarts),
                // Somebody else has taken it in hand.
                Some(true) if self.sandbox.record.state != State::Crashed => Ok(()),
                Some(_) => self.restart().await,
            };
        }
    }

    fn log(&self, message: &str) {
        Logbook::new(&self.sandbox).event(LifecycleKind::Warning, message);
    }

    /// Tells whether the sandbox has changed state since the last look, unless it is gone.
    fn look(&mut self) -> Result<Option<bool>> {
        let Some(now) = self.engine.refresh(&self.sandbox)? else { return Ok(None) };
        now.require_free()?;
        let (before, now) = (std::mem::replace(&mut self.sandbox, now).record, &self.sandbox.record);
        Ok(Some((before.state, before.since) != (now.state, now.since)))
    }

    async fn start(&mut self) -> Result<()> {
        let (options, given) = (&self.sandbox.record.options, Default::default());
        crate::secrets::check(options)?;
        self.secrets = marcot_secrets::resolve(options.all_secrets()?, &given, &self.secrets).await?;
        let start = Start { sandbox: self.sandbox.name.clone(), ..Start::default() };
        self.anew = true;
        self.engine.start(start, Some(self.secrets.clone()), self.events).await.map(drop)
    }

    async fn restart(&mut self) -> Result<()> {
        let name = &self.sandbox.name;
        let stop = self.engine.stop(Stop { sandbox: name.clone(), ..Stop::default() }, self.events);
        if !matches!(timeout(HUNG, stop).await, Ok(Ok(_))) {
            self.engine.kill(name, self.events).await?;
        }
        self.start().await
    }

    async fn watch(&mut self) -> Result<End> {
        let (mut began, mut failures, mut has_passed) = (Instant::now(), 0, false);
        let mut found = None;
        loop {
            let Some(has_changed) = self.look()? else { return Ok(End::Removed) };
            // What is found in a sandbox that is being stopped or paused is no failure.
            if has_changed {
                (began, failures, has_passed, found) = (Instant::now(), 0, false, None);
            }
            match found.take() {
                Some(Ok(Some(0))) => return Ok(End::Succeeded),
                Some(Ok(Some(code))) => return Ok(End::Failed(format!("its command exited with {code}"))),
                Some(Ok(None)) => (failures, has_passed, self.worked) = (0, true, began.elapsed()),
                Some(Err(Error { code: Code::CommandNotFound | Code::NotExecutable, message, .. })) => {
                    return Ok(End::Failed(message));
                }
                Some(Err(error)) => {
                    let grace = or(self.request.health_start_period, Duration::ZERO);
                    failures += u32::from(has_passed || began.elapsed() >= grace);
                    if failures >= self.request.health_retries.unwrap_or(RETRIES) {
                        return Ok(End::Failed(format!("it is unhealthy: {error}")));
                    }
                }
                None => {}
            }
            let record = &self.sandbox.record;
            match record.state {
                State::Running => found = Some(self.examine().await),
                State::Crashed => {
                    let reason = record.reason.as_deref().and_then(|it| it.lines().next());
                    return Ok(End::Failed(format!("it crashed: {}", reason.unwrap_or_default())));
                }
                _ => sleep(POLL).await,
            }
        }
    }

    /// Sees that the command runs, gives it one interval to end, and if it has not, checks the sandbox's health.
    async fn examine(&mut self) -> Result<Option<u8>> {
        let request = self.request;
        let (interval, limit) =
            (or(request.health_interval, INTERVAL), or(request.health_timeout, CHECK_TIMEOUT));
        let command = Command { argv: request.command.clone(), ..Command::default() };
        let command = (!command.argv.is_empty()).then_some(command);
        match self.order(Order::EnsureMain { command, anew: self.anew }, Duration::ZERO).await {
            Ok(()) => self.anew = false,
            Err(error) => {
                sleep(POLL.min(interval)).await;
                return Err(error.context("its command cannot start"));
            }
        }
        let wait = Wait { sandbox: request.sandbox.clone(), timeout: Some(Span(interval)) };
        match self.engine.wait(wait, self.events).await {
            Err(error) if error.code == Code::Timeout => {}
            waited => return Ok(waited?.exit_code),
        }
        let probe = Probe { line: request.health_command.clone(), port: request.health_port, limit };
        self.order(Order::Probe(probe), limit).await.map(|()| None)
    }

    async fn order(&self, order: Order, limit: Duration) -> Result<()> {
        let asked = self.engine.order_live(&self.sandbox.name, order, self.events);
        let hung = |_| Error::new(Code::Timeout, "its supervisor does not answer");
        timeout(limit.saturating_add(HUNG), asked).await.map_err(hung)?.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest() {
        let pauses = [0, 1, 2, 5, 6, u32::MAX].map(|earlier| pause(&Supervise::default(), earlier).as_secs());
        assert_eq!(pauses, [1, 2, 4, 32, 60, 60]);
    }
}
