//! Commands.

use bytes::Bytes;
use marcot_api::{
    self as api, Code, Command, Delivery, Error, Event, ExecResult, Input, Result, Signal, Stdio, Text,
    Window,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::builder::{Builder, Draft, feed, pour};
use super::{Sandbox, opening};
use crate::{Call, Client};

/// A running command. It waits while its output is not read, and runs on if this value is dropped.
pub struct Job {
    client: Client,
    sandbox: String,
    id: String,
    call: Call<ExecResult>,
    _feeding: JoinSet<()>,
}

/// A piece of a command's output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// On a terminal all is stdout.
    pub stream: Stdio,
    /// Counts stdout and stderr together. It skips what is no longer held.
    pub offset: u64,
    /// It may end within a character.
    pub data: Bytes,
}

/// # Commands
impl Sandbox {
    /// Runs a program with its arguments, collects its output, and records a node. Any exit code is `Ok`.
    pub fn exec(&self, argv: impl IntoIterator<Item = impl Into<Text>>) -> Builder<api::Exec> {
        let command = Command { argv: argv.into_iter().map(Into::into).collect(), ..Default::default() };
        let output = Delivery { collect: true, ..Default::default() };
        Builder::new(
            &self.client,
            api::Exec { sandbox: self.name.clone(), command, output, ..Default::default() },
        )
    }

    /// As [`Sandbox::exec`], for a line of the guest's `sh`.
    pub fn sh(&self, line: impl Into<Text>) -> Builder<api::Exec> {
        self.exec(["sh".into(), "-c".into(), line.into()])
    }

    /// Follows a job that was started in the background, or with an id.
    pub fn attach(&self, job: impl Into<String>) -> Builder<api::Attach, Job> {
        let request = api::Attach { sandbox: self.name.clone(), job: job.into(), ..Default::default() };
        Builder::doing(&self.client, request, Job::start)
    }

    /// Lists the commands that are running, and those whose results are kept.
    pub fn jobs(&self) -> Builder<api::Jobs, Vec<api::JobInfo>> {
        Builder::giving(&self.client, api::Jobs { sandbox: self.name.clone() }, |reply| reply.jobs)
    }

    /// Signals a job's process group. KILL reaches every descendant.
    pub fn signal(&self, job: impl Into<String>, signal: Signal) -> Builder<api::SendSignal, ()> {
        Builder::giving(
            &self.client,
            api::SendSignal { sandbox: self.name.clone(), job: job.into(), signal },
            drop,
        )
    }
}

impl Builder<api::Exec> {
    /// All that the command reads.
    pub fn input(mut self, data: impl Into<Bytes>) -> Self {
        self.draft.input = Some(data.into());
        self.stdin(true)
    }

    /// Starts the command, whose output then comes from the [`Job`] and is not in its result.
    pub async fn spawn(self) -> Result<Job> {
        Job::start(self.with(|exec| exec.output.collect = false).draft).await
    }

    /// Starts the command in the background, and returns its id for [`Sandbox::attach`]. Its output need not
    /// be read, and it does not stand in the way of an undo.
    pub async fn background(self) -> Result<String> {
        if self.draft.input.is_some() {
            return Err(Error::invalid("a command in the background starts with no input")
                .hint("give it a stdin, and attach to write to that"));
        }
        Ok(self.with(|exec| exec.detach = true).await?.job)
    }
}

impl Job {
    async fn start<O: api::Operation<Reply = ExecResult>>(mut draft: Draft<O>) -> Result<Job> {
        let (call, mut feeding) = (draft.client.call(draft.request), JoinSet::new());
        feeding.spawn(feed(call.input(), draft.input));
        let started = |event| {
            let Event::Started { sandbox, job, .. } = event else {
                (draft.report)(event);
                return None;
            };
            Some((sandbox, job))
        };
        let (call, (sandbox, id)) = opening(call, started).await?;
        Ok(Job { client: draft.client, sandbox, id, call, _feeding: feeding })
    }

    /// What [`Sandbox::attach`] and [`Sandbox::signal`] know it by.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The next piece of output, or `None` once it has ended. It can be cancelled without loss.
    pub async fn next(&mut self) -> Option<Output> {
        loop {
            if let Event::Output { stream, offset, data } = self.call.event().await? {
                return Some(Output { stream, offset, data });
            }
        }
    }

    /// Writes to its stdin, if it was started with one.
    pub async fn write(&self, data: impl Into<Bytes>) -> Result<()> {
        if pour(&self.input(), data.into()).await { Ok(()) } else { Err(self.has_ended()) }
    }

    /// Ends its stdin.
    pub async fn close_stdin(&self) {
        let _ = self.input().send(Input::End).await;
    }

    /// Gives its terminal a new size.
    pub async fn resize(&self, size: Window) -> Result<()> {
        self.input().send(Input::Resize(size)).await.map_err(|_| self.has_ended())
    }

    /// For writing from one task while another reads.
    pub fn input(&self) -> mpsc::Sender<Input> {
        self.call.input()
    }

    /// Signals its process group. KILL reaches every descendant.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let request = api::SendSignal { sandbox: self.sandbox.clone(), job: self.id.clone(), signal };
        self.client.send(request).await.map(drop)
    }

    /// Waits for its end, and drops the output that has not been read.
    pub async fn wait(self) -> Result<ExecResult> {
        self.call.reply().await
    }

    fn has_ended(&self) -> Error {
        Error::new(Code::InvalidState, format!("job {} has ended", self.id))
    }
}
