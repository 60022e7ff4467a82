//! A job on its way to the next program.

use std::collections::HashMap;
use std::sync::Arc;

use marcot_api::{Error, ExecResult, Result};
use marcot_protocol::mux::{Held, Stream};
use serde::{Deserialize, Serialize};

use super::Supervisor;
use super::exec::Charge;
use super::job::{Job, Progress};
use super::ledger::Entry;
use super::output::{self, Output};
use super::switch::busy;

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    entry: Entry,
    durable: bool,
    foreground: bool,
    output: output::Handover,
    /// Unless it has ended.
    course: Option<(Charge, Stage)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    /// On this stream of the channel.
    Running(u32),
    /// It waits for its node.
    Exited(Box<ExecResult>),
}

impl Job {
    pub fn hand_over(&self, channel: &Held) -> Result<Handover> {
        let (entry, progress) = (self.entry(), self.progress.borrow());
        let course = || {
            let stage = match &progress.exited {
                Some(result) => Stage::Exited(result.clone().into()),
                None => Stage::Running(
                    Some(self.stdin.try_lock().ok()?.as_ref()?.id()).filter(|id| channel.is_open(*id))?,
                ),
            };
            Some((self.charge.get()?.clone(), stage))
        };
        let course =
            entry.ended.is_none().then(|| course().ok_or_else(|| busy("a job is starting or ending")));
        let (durable, foreground) = (self.durable, self.is_foreground());
        Ok(Handover {
            entry,
            durable,
            foreground,
            output: progress.output.hand_over()?,
            course: course.transpose()?,
        })
    }
}

impl Supervisor {
    pub(super) fn adopt_job(
        self: &Arc<Self>,
        job: Handover,
        streams: &mut HashMap<u32, Stream>,
    ) -> Result<()> {
        let Handover {
            entry: Entry { info, digest, timeout, ended, .. },
            durable,
            foreground,
            output,
            course,
        } = job;
        let progress =
            Progress { output: Output::adopt(output)?, silent: ended.is_some(), exited: None, ended };
        let mut job = Job {
            digest,
            pid: info.pid.map(Into::into).unwrap_or_default(),
            started: info.started,
            timeout,
            terminal: info.terminal,
            takes_stdin: info.stdin,
            durable,
            foreground: foreground.into(),
            progress: tokio::sync::watch::Sender::new(progress),
            ..Job::new(info.id, info.command)
        };
        let mut output = None;
        if let Some((_, Stage::Running(id))) = &course {
            let Stream { tx, rx } =
                streams.remove(id).ok_or_else(|| Error::internal("a job has no stream"))?;
            (job.stdin, output) = (Some(tx).into(), Some(rx));
        }
        let job = Arc::new(job);
        self.jobs.insert(job.clone());
        match (course, output) {
            (Some((charge, _)), Some(output)) => drop(tokio::spawn(self.clone().see_to(job, output, charge))),
            (Some((charge, Stage::Exited(result))), None) => {
                tokio::spawn(self.clone().see_off(job, Ok(*result), charge));
            }
            _ => {}
        }
        Ok(())
    }
}
