//! Pausing, and every way in which a live sandbox ends.

use std::sync::Arc;
use std::time::Duration;

use marcot_api::{Error, LifecycleKind, NodeKind, Result, SandboxInfo, Signal, State};
use marcot_protocol::Request;
use tokio::time::{sleep, timeout};

use super::timeline::{Depth, Note, SEEN};
use super::{Supervisor, locked};
use crate::io::Events;
use crate::lifecycle::{self, Trigger};
use crate::sandbox::{Layer, Record};
use crate::spec;

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// How long a guest that has nothing left to wait for may take before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) enum Ending {
    Stop {
        signal: Option<Signal>,
        grace: Option<Duration>,
        reason: Option<String>,
    },
    Kill,
    Suspend {
        reason: Option<String>,
    },
    Remove {
        purge: bool,
    },
    /// The maker of a disposable sandbox is done with it, or has died.
    Discard,
    Crash(String),
    /// The guest did not start.
    Failed(String),
}

impl Ending {
    pub fn stop(reason: &str) -> Ending {
        Ending::Stop { signal: None, grace: None, reason: Some(reason.into()) }
    }
}

/// What an ending leaves.
struct Rest {
    state: State,
    layer: Layer,
    reason: Option<String>,
    warning: Option<Error>,
}

impl Supervisor {
    pub(super) async fn pause(&self) -> Result<SandboxInfo> {
        if self.state() != State::Paused {
            self.sandbox().allow(Trigger::Pause)?;
            // A guest that is frozen while it is being stopped would never get its signal.
            let _turn = self.ending.lock().await;
            let _between_captures = self.timeline.lock().await;
            let state = self.sandbox().allow(Trigger::Pause)?;
            if state != self.state() {
                self.machine()?.pause().await?;
                self.arrive(Trigger::Pause, LifecycleKind::Paused)?;
            }
        }
        Ok(self.sandbox().info())
    }

    pub(super) async fn resume(&self) -> Result<SandboxInfo> {
        let state = self.sandbox().allow(Trigger::Resume)?;
        if state != self.state() {
            self.machine()?.resume().await?;
            self.arrive(Trigger::Resume, LifecycleKind::Resumed)?;
            self.give_owed_secrets().await?;
        }
        Ok(self.sandbox().info())
    }

    fn arrive(&self, trigger: Trigger, event: LifecycleKind) -> Result<()> {
        let state = self.sandbox().allow(trigger)?;
        self.log.event(event, "");
        self.updated.notify_one();
        self.amend(|record| record.enter(state, None))
    }

    pub(super) fn end_soon(self: &Arc<Self>, ending: Ending) {
        let this = self.clone();
        tokio::spawn(async move {
            if let Err(error) = this.end(ending).await {
                this.log.event(LifecycleKind::Warning, error.message);
            }
        });
    }

    pub(super) async fn end_for(self: &Arc<Self>, ending: Ending, events: &Events) -> Result<SandboxInfo> {
        if let Some(warning) = self.end(ending).await? {
            events.notice(warning.message);
        }
        Ok(self.sandbox().info())
    }

    /// Ends the sandbox, unless somebody else has. Returns what went wrong without preventing that.
    pub(super) async fn end(self: &Arc<Self>, ending: Ending) -> Result<Option<Error>> {
        let _wanted = self.presence.start_ending();
        let forced = matches!(ending, Ending::Kill | Ending::Remove { .. } | Ending::Discard);
        let mut pressure = tokio::task::JoinSet::new();
        let _turn = match self.ending.try_lock() {
            Ok(turn) => turn,
            Err(_) => {
                if forced {
                    let this = self.clone();
                    pressure.spawn(async move {
                        this.end_processes(Signal::KILL, Duration::ZERO).await;
                        this.give_up_after(PATIENCE).await;
                    });
                }
                self.ending.lock().await
            }
        };
        if *self.ended.borrow() {
            return Ok(None);
        }
        if forced {
            let this = self.clone();
            pressure.spawn(async move { this.give_up_after(PATIENCE).await });
        }

        let is_held = self.sandbox().record.quarantine.is_some() && !self.visiting;
        let ending = if is_held && !matches!(ending, Ending::Crash(_)) { Ending::Kill } else { ending };
        let Record { disposable, layer, .. } = self.sandbox().record;
        let purge = matches!(ending, Ending::Remove { purge: true });
        let removed = disposable || matches!(ending, Ending::Remove { .. } | Ending::Discard);
        let rest = |state, reason| Rest { state, layer, reason: Some(reason), warning: None };
        let is_wanted = !matches!(ending, Ending::Failed(_));
        let mut rest = match ending {
            Ending::Stop { signal, grace, reason } => {
                let image =
                    self.sandbox().record.config.stop_signal.as_ref().and_then(|name| name.parse().ok());
                self.wind_down(signal.or(image).unwrap_or(Signal::TERM), grace.unwrap_or(DEFAULT_GRACE))
                    .await;
                Rest { reason, ..self.halt(true, !removed).await }
            }
            Ending::Kill | Ending::Remove { .. } => {
                self.wind_down(Signal::KILL, Duration::ZERO).await;
                Rest { reason: Some("killed".into()), ..self.halt(!purge, !removed).await }
            }
            Ending::Discard => {
                self.sandbox().record.state = State::Stopping;
                self.halt(false, false).await
            }
            Ending::Suspend { .. } if disposable => {
                return Err(Error::invalid("a sandbox that is removed when it ends cannot be suspended"));
            }
            Ending::Suspend { reason } => Rest { reason, ..self.suspend().await? },
            Ending::Crash(how) => {
                rest(lifecycle::next(self.state(), Trigger::Died).unwrap_or(State::Crashed), how)
            }
            Ending::Failed(why) if layer == Layer::Machine => rest(State::Suspended, why),
            Ending::Failed(why) => rest(State::Stopped, why),
        };
        if let Some(machine) = self.retire() {
            machine.agent().close("the sandbox has ended");
        }
        *locked(&self.holdings) = Default::default();
        self.network.gateway.cut();
        if !purge && rest.state != State::Crashed && is_wanted {
            rest.warning = rest.warning.or(self.push_last().await.err());
        }
        let settled = self.settle(&rest, removed.then_some(purge)).await;
        self.ended.send_replace(true);
        settled.map(|()| rest.warning)
    }

    async fn give_up_after(&self, patience: Duration) {
        sleep(patience).await;
        self.give_up();
    }

    /// Makes everything fail that waits for the guest.
    fn give_up(&self) {
        if let Ok(machine) = self.machine() {
            machine.agent().close("it did not answer in time");
        }
    }

    pub(super) async fn end_processes(&self, signal: Signal, grace: Duration) {
        let request = Request::EndAll { signal: signal.number().into(), grace };
        if timeout(grace + PATIENCE, self.ask::<()>(&request)).await.is_err() {
            self.give_up();
        }
    }

    /// Ends the guest's processes, and lets its jobs record their nodes.
    async fn wind_down(&self, signal: Signal, grace: Duration) {
        if self.visiting {
            return;
        }
        let was = self.state();
        let _ = self.amend(|record| record.enter(lifecycle::next(was, Trigger::Stop).unwrap_or(was), None));
        if let (State::Paused, Ok(machine)) = (was, self.machine()) {
            let _ = timeout(PATIENCE, machine.resume()).await;
        }
        let jobs = self.jobs.running();
        jobs.iter().for_each(|job| job.hurry());
        self.end_processes(signal, grace).await;
        for job in jobs {
            if timeout(PATIENCE, job.silent()).await.is_err() {
                self.give_up();
            }
            let _ = job.outcome().await;
        }
    }

    /// Shuts the guest down, after a last capture if one is wanted.
    async fn halt(&self, capture: bool, keep: bool) -> Rest {
        let (mut layer, mut warning) = (Layer::Kept, None);
        let is_recorded = {
            let record = &self.sandbox().record;
            record.is_automatic() && record.quarantine.is_none()
        };
        // With nothing to capture or keep, a capture that is under way need not be waited for.
        let mut timeline = if capture || keep { Some(self.timeline.lock().await) } else { None };
        if let Some(timeline) = timeline.as_mut().filter(|_| capture && is_recorded) {
            let depth = if keep { Depth::Usual } else { Depth::Files };
            match self.record(timeline, Note { depth, ..Note::changes() }).await {
                Ok(_) => layer = Layer::Captured(timeline.seen),
                Err(error) => warning = Some(error.context("the last changes are in no node")),
            }
        }
        let shut = match self.retire() {
            Some(machine) => machine.shut_down(keep).await,
            None => Err(Error::internal("the guest is gone")),
        };
        if let (Err(error), true) = (shut, keep) {
            (layer, warning) = (Layer::InUse, Some(error.context("the guest was not shut down cleanly")));
        }
        let state = lifecycle::next(self.state(), Trigger::Halted).unwrap_or(State::Stopped);
        Rest { state, layer, reason: None, warning }
    }

    async fn suspend(&self) -> Result<Rest> {
        spec::require_memory(&self.sandbox().record.options, "suspend")?;
        let state = self.sandbox().allow(Trigger::Suspend)?;
        self.resume().await?;
        let mut timeline = self.timeline.lock().await;
        let note = Note {
            always: true,
            depth: Depth::Last,
            message: Some("suspended".into()),
            ..Note::of(NodeKind::Changes)
        };
        self.record(&mut timeline, note).await?;
        self.sandbox().record.state = State::Stopping;
        // From here on the head is all there is of it, even if this process dies.
        self.amend(|record| record.layer = Layer::Machine)?;
        let warning = match self.retire() {
            Some(machine) => machine.shut_down(false).await.err(),
            None => None,
        };
        Ok(Rest { state, layer: Layer::Machine, reason: None, warning })
    }

    /// Records the end, or with `remove` erases the sandbox; and lets go of the lock.
    async fn settle(&self, rest: &Rest, remove: Option<bool>) -> Result<()> {
        let lock = locked(&self.lock).take().ok_or_else(|| Error::internal("ended twice"))?;
        let sandbox = {
            let mut sandbox = self.sandbox();
            sandbox.record.layer = rest.layer;
            if !self.visiting || rest.state != State::Stopped {
                sandbox.record.enter(rest.state, rest.reason.clone());
            }
            sandbox.clone()
        };
        self.log.console(None);
        rest.warning.iter().for_each(|warning| self.log.event(LifecycleKind::Warning, &warning.message));
        let kind = match rest.state {
            _ if remove.is_some() => Some(LifecycleKind::Removed),
            State::Crashed => Some(LifecycleKind::Crashed),
            State::Suspended => Some(LifecycleKind::Suspended),
            _ => (!self.visiting).then_some(LifecycleKind::Stopped),
        };
        kind.into_iter().for_each(|kind| self.log.event(kind, rest.reason.clone().unwrap_or_default()));
        let _ = std::fs::remove_file(sandbox.dir.join("socket"));
        self.engine
            .blocking(move |engine| {
                if let Some(purge) = remove {
                    return engine.erase(&sandbox, &lock, purge);
                }
                engine.store()?.write(|catalog| {
                    if let Layer::Captured(tree) = sandbox.record.layer {
                        catalog.pin(&sandbox.id, SEEN, &[tree.0])?;
                    }
                    sandbox.save(catalog)
                })?;
                engine.store()?.sync()
            })
            .await
    }
}
