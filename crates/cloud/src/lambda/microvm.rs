//! The life of a sandbox's MicroVM.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aws_sdk_lambdamicrovms::operation::get_microvm::GetMicrovmOutput;
use aws_sdk_lambdamicrovms::types::{IdlePolicy, MicrovmItem, MicrovmState};
use marcot_api::{Code, Error, Event, Reporter, Result, Span, Timestamp};
use marcot_cost::Use;

use super::account::{Account, between, found, timestamp};
use super::bucket::Record;
use super::image::name_of;
use super::meter::{Life, Reading};
use super::{LONGEST_LIFE, pause};

/// For a change of state, whose hook has a minute.
const PATIENCE: Duration = Duration::from_secs(300);
/// For how long after its launch a MicroVM may be unknown to AWS's other operations, or to its record.
pub(super) const SETTLING: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub(super) enum State {
    Pending,
    Running,
    Suspending,
    Suspended,
    Ending,
    Ended { when: Timestamp, why: String },
}

impl Record {
    pub fn life(&self) -> Result<&Life> {
        let starting =
            || Error::new(Code::Busy, format!("{} is being launched", self.name)).hint("try again");
        self.lives.last().ok_or_else(starting)
    }
}

fn seconds(time: Duration) -> i32 {
    time.as_secs().try_into().unwrap_or(i32::MAX)
}

impl Account {
    pub async fn describe(&self, id: &str) -> Result<Option<GetMicrovmOutput>> {
        found(
            self.api
                .get_microvm()
                .microvm_identifier(id)
                .send()
                .await
                .map_err(self.failed("look at the MicroVM")),
        )
    }

    /// Those of this bucket's images, by id.
    pub async fn microvms(&self) -> Result<BTreeMap<String, MicrovmItem>> {
        let pages = self.api.list_microvms().max_results(50).into_paginator();
        let all = pages.items().send().try_collect().await.map_err(self.failed("list the MicroVMs"))?;
        let family = self.settings.family();
        // An item can be on two pages.
        Ok(all
            .into_iter()
            .filter(|it| name_of(&it.image_arn).starts_with(&family))
            .map(|it| (it.microvm_id.clone(), it))
            .collect())
    }

    pub async fn state(&self, life: &Life) -> Result<State> {
        let now = Timestamp::now();
        let Some(seen) = self.describe(&life.id).await? else {
            let is_new = life.reading.is_none() && between(life.started, now) < SETTLING;
            return Ok(if is_new {
                State::Pending
            } else {
                State::Ended { when: now, why: "AWS no longer knows it".into() }
            });
        };
        Ok(match seen.state {
            MicrovmState::Pending => State::Pending,
            MicrovmState::Suspending => State::Suspending,
            MicrovmState::Suspended => State::Suspended,
            MicrovmState::Terminating => State::Ending,
            MicrovmState::Terminated => State::Ended {
                when: seen.terminated_at.as_ref().map_or(now, timestamp),
                why: seen.state_reason.unwrap_or("AWS gives no reason".into()),
            },
            // A state that is new to us is no reason to launch another.
            _ => State::Running,
        })
    }

    async fn state_when(&self, life: &Life, wanted: impl Fn(&State) -> bool + Send) -> Result<State> {
        let start = Instant::now();
        loop {
            match self.state(life).await? {
                state if wanted(&state) => return Ok(state),
                state if start.elapsed() > PATIENCE => {
                    let message =
                        format!("the MicroVM {} is still {state:?} after {}", life.id, Span(PATIENCE));
                    return Err(Error::new(Code::Timeout, message).hint("try again"));
                }
                _ => pause(start, Duration::from_secs(2)).await,
            }
        }
    }

    /// Launches its next MicroVM, and waits until the marcot there answers.
    pub async fn launch(&self, record: &Record, report: &Reporter) -> Result<Record> {
        let (settings, generation) = (&self.settings, record.lives.len());
        let limit = record.time_left(Some(Use::Launch))?;
        let image = match generation == 0 || self.has_image(&record.image).await? {
            true => record.image.clone(),
            false => self.image(&record.machine, report).await?.arn,
        };
        let idle = IdlePolicy::builder().max_idle_duration_seconds(seconds(settings.idle));
        let idle = idle.suspended_duration_seconds(seconds(LONGEST_LIFE)).auto_resume_enabled(true).build();
        let request = self
            .api
            .run_microvm()
            .image_identifier(&image)
            .execution_role_arn(&settings.role)
            .ingress_network_connectors(settings.connector(&self.region, "ALL_INGRESS"))
            .egress_network_connectors(settings.connector(&self.region, &settings.egress))
            .idle_policy(idle.map_err(Error::internal)?)
            // The platform holds it to its money even when no client is there.
            .maximum_duration_in_seconds(seconds(limit))
            .run_hook_payload(&record.token)
            // Clients that wake it at once get the same one.
            .client_token(format!("{}-{generation}", record.id));
        let launched = request.send().await.map_err(self.failed("launch a MicroVM"))?;
        let started = timestamp(&launched.started_at);
        let life = Life {
            id: launched.microvm_id,
            endpoint: launched.endpoint,
            started,
            deadline: started.saturating_add(limit).map_err(Error::internal)?,
            idle: Span(settings.idle),
            ended: None,
            reading: None,
        };
        let add = |record: &mut Record| {
            if record.lives.len() == generation {
                record.lives.push(life.clone());
                record.image.clone_from(&image);
            }
        };
        let outcome =
            async { self.until_it_answers(self.bucket.change(&record.name, &record.id, add).await?).await }
                .await;
        let is_in_use =
            outcome.as_ref().is_ok_and(|it| it.lives.last().is_some_and(|last| last.id == life.id));
        if !is_in_use && let Err(error) = self.terminate(&life.id).await {
            report(Event::Notice { message: format!("{error}; `marcot cloud clean` removes {}", life.id) });
        }
        outcome
    }

    async fn until_it_answers(&self, record: Record) -> Result<Record> {
        let (life, start) = (record.life()?, Instant::now());
        loop {
            let state = self.state_when(life, |it| *it != State::Pending).await?;
            if matches!(state, State::Ending | State::Ended { .. }) {
                let seen = self.describe(&life.id).await?.and_then(|it| it.state_reason);
                let message = format!(
                    "the MicroVM {} did not start: {}",
                    life.id,
                    seen.as_deref().unwrap_or("AWS gives no reason")
                );
                return Err(Error::new(Code::GuestFailed, message).hint(format!(
                    "its log is in the group /aws/lambda-microvms/{}",
                    name_of(&record.image)
                )));
            }
            // The state may be ahead of the proxy.
            match self.read_meter(life, &record.token).await {
                Ok(reading) => return self.note_reading(&record, life, reading).await,
                Err(error)
                    if error.code == Code::Unauthorized || start.elapsed() > Duration::from_secs(60) =>
                {
                    return Err(error);
                }
                Err(_) => pause(start, Duration::from_secs(2)).await,
            }
        }
    }

    async fn note_end(&self, record: &Record, life: &Life, when: Timestamp) -> Result<Record> {
        let end = |record: &mut Record| {
            record.lives.iter_mut().filter(|it| it.id == life.id).for_each(|it| it.end(when));
        };
        self.bucket.change(&record.name, &record.id, end).await
    }

    /// Gets it running: on its MicroVM, or if that has ended, on a new one.
    pub async fn wake(&self, record: Record, report: &Reporter) -> Result<Record> {
        let Some(life) = record.lives.last() else { return self.launch(&record, report).await };
        // An end is awaited, since its hook pushes the last node.
        match self.state_when(life, |it| !matches!(it, State::Suspending | State::Ending)).await? {
            State::Ended { when, .. } => {
                let noted = self.note_end(&record, life, when).await?;
                match noted.lives.len() == record.lives.len() {
                    true => self.launch(&noted, report).await,
                    false => self.until_it_answers(noted).await,
                }
            }
            State::Suspended => {
                record.time_left(Some(Use::Resumption))?;
                let resumed = self.api.resume_microvm().microvm_identifier(&life.id).send().await;
                match resumed.map_err(self.failed("resume the MicroVM")) {
                    // Another client was faster.
                    Err(error) if error.code != Code::Conflict => Err(error),
                    _ => self.until_it_answers(record).await,
                }
            }
            _ => self.until_it_answers(record).await,
        }
    }

    pub async fn suspend(&self, record: &Record) -> Result<()> {
        let life = record.life()?;
        if self.state_when(life, |it| *it != State::Pending).await? == State::Running {
            let reading = self.read_meter(life, &record.token).await?;
            self.note_reading(record, life, Reading { asleep: true, ..reading }).await?;
            let asked = self.api.suspend_microvm().microvm_identifier(&life.id).send().await;
            if let Err(error) = asked.map_err(self.failed("suspend the MicroVM"))
                && self.state(life).await? == State::Running
            {
                return self.note_reading(record, life, reading).await.and(Err(error));
            }
        }
        match self.state_when(life, |it| matches!(it, State::Suspended | State::Ended { .. })).await? {
            State::Ended { why, .. } => Err(Error::new(
                Code::InvalidState,
                format!("the MicroVM of {} has ended: {why}", record.name),
            )
            .hint("the next use launches another")),
            _ => Ok(()),
        }
    }

    pub async fn terminate(&self, id: &str) -> Result<()> {
        let ended = self.api.terminate_microvm().microvm_identifier(id).send().await;
        found(ended.map_err(self.failed("terminate the MicroVM"))).map(drop)
    }

    pub async fn until_terminated(&self, id: &str) -> Result<()> {
        let start = Instant::now();
        while self.describe(id).await?.is_some_and(|it| it.state != MicrovmState::Terminated) {
            if start.elapsed() > PATIENCE {
                return Err(Error::new(
                    Code::Timeout,
                    format!("the MicroVM {id} has not ended after {}", Span(PATIENCE)),
                ));
            }
            pause(start, Duration::from_secs(2)).await;
        }
        Ok(())
    }

    /// The MicroVM goes first, so that none is left that no record names.
    pub async fn remove(&self, record: &Record) -> Result<()> {
        let known = record.lives.last();
        if let Some(life) = known {
            if let State::Ended { when, .. } = self.state(life).await? {
                found(self.note_end(record, life, when).await)?;
            } else {
                self.terminate(&life.id).await?;
            }
        }
        let last =
            found(self.bucket.retire(&record.name, &record.id).await)?.and_then(|mut it| it.lives.pop());
        match last.filter(|last| known.is_none_or(|known| known.id != last.id)) {
            Some(newer) => self.terminate(&newer.id).await,
            None => Ok(()),
        }
    }
}
