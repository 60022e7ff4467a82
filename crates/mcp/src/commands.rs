//! Tools that run commands.

use std::time::Duration;

use marcot::api::{
    self, Attach, Code, Command, Event, Exec, ExecResult, JobInfo, SendSignal, Signal, Span, Started, State,
    Stdio, shell_words,
};
use marcot::{Call, Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::timeout;

use crate::clip::{Clip, brief, clip, short};
use crate::tool::{Tool, Turn};

/// Of each stream.
const MAX_OUTPUT: usize = 8000;
const DEFAULT_TIMEOUT: u32 = 120;
const DEFAULT_WAIT: u32 = 5;

/// What a job has written.
struct Transcript {
    job: Option<String>,
    stdout: Clip,
    stderr: Clip,
    /// Where to read on.
    offset: u64,
}

impl Transcript {
    fn new(offset: u64) -> Transcript {
        Transcript { job: None, stdout: Clip::new(MAX_OUTPUT), stderr: Clip::new(MAX_OUTPUT), offset }
    }

    /// Reads until the job has ended, or up to the offset `until`. It can be cancelled without loss.
    async fn read(&mut self, call: &mut Call<ExecResult>, turn: &Turn, until: u64) {
        while self.offset < until {
            match call.event().await {
                Some(Event::Started { job, .. }) => self.job = Some(job),
                Some(Event::Output { stream, offset, data }) => {
                    if stream == Stdio::Stdout { &mut self.stdout } else { &mut self.stderr }.push(&data);
                    self.offset = offset + data.len() as u64;
                }
                Some(Event::Gap { offset, length }) => {
                    turn.note(&format!("{length} bytes of earlier output are no longer kept"));
                    self.offset = offset + length;
                }
                Some(Event::Notice { message }) => turn.note(&message),
                Some(_) => {}
                None => return,
            }
        }
    }

    fn under(&self, status: &str) -> String {
        let section = |title: &str, clip: &Clip| match clip.text() {
            text if text.is_empty() => text,
            text => format!("\n[{title}]\n{}", text.strip_suffix('\n').unwrap_or(&text)),
        };
        format!("{status}{}{}", section("stdout", &self.stdout), section("stderr", &self.stderr))
    }
}

fn status(result: &ExecResult, turn: &Turn) -> String {
    if let Some(error) = &result.capture_error {
        turn.note(&format!(
            "its changes are in no node yet, so undo cannot tell them from the next ones: {error}"
        ));
    }
    let how = match result.signal {
        _ if result.timed_out => format!("Killed at its timeout, after {}", result.duration),
        _ if result.out_of_memory => "Killed for want of memory".into(),
        Some(signal) => format!("Killed by signal {signal}"),
        None => format!("Exit code {}", result.exit_code.unwrap_or_default()),
    };
    how + &result.node.as_ref().map(|node| format!("; node {}", short(node))).unwrap_or_default()
}

/// A command as the model wrote it.
pub fn as_written(argv: &[String]) -> String {
    match argv {
        [shell, flag, script] if flag == "-c" && ["bash", "sh"].contains(&shell.as_str()) => brief(script),
        _ => brief(&shell_words(argv)),
    }
}

/// Run a shell command in a sandbox, and get its exit code and output. Each command starts in a new shell (bash,
/// or else sh) with no stdin, so `cd` and variables do not carry over, while files do. Long output is cut in the
/// middle; to see all of it, send it to a file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// The sandbox's name.
    sandbox: String,
    /// It may have many lines.
    command: String,
    /// Where it runs. Default: the sandbox's directory.
    directory: Option<String>,
    /// Seconds until it is killed, with all that it started. Default: 120, or in the background no limit.
    timeout: Option<u32>,
    /// Return at once with a job id, for servers and long builds. `job` gives the output.
    #[serde(default)]
    background: bool,
}

impl Run {
    async fn in_shell(&self, shell: &str, turn: &Turn) -> Result<String> {
        let seconds = self.timeout.or((!self.background).then_some(DEFAULT_TIMEOUT));
        let command = Command {
            argv: [shell, "-c", &self.command].map(Into::into).into(),
            workdir: self.directory.clone().map(Into::into),
            timeout: seconds.map(|seconds| Span(Duration::from_secs(seconds.into()))),
            ..Command::default()
        };
        let exec =
            Exec { sandbox: self.sandbox.clone(), command, detach: self.background, ..Exec::default() };
        if self.background {
            return Ok(format!("Started job {}", turn.ask(exec).await?.job));
        }
        let (mut call, mut transcript) = (turn.client().call(exec), Transcript::new(0));
        tokio::select! {
            () = transcript.read(&mut call, turn, u64::MAX) => {}
            () = turn.cancelled() => {
                while transcript.job.is_none() && let Some(event) = call.event().await {
                    if let Event::Started { job, .. } = event {
                        transcript.job = Some(job);
                    }
                }
                if let Some(job) = transcript.job.clone() {
                    // It may have ended by itself meanwhile.
                    let _ = turn.ask(SendSignal { sandbox: self.sandbox.clone(), job, signal: Signal::KILL }).await;
                }
            }
        }
        Ok(transcript.under(&status(&call.reply().await?, turn)))
    }
}

impl Tool for Run {
    async fn run(self, turn: &Turn) -> Result<String> {
        let state = turn.sandbox(&self.sandbox).await?.state;
        if matches!(state, State::Stopped | State::Crashed) {
            let start = api::Start { sandbox: self.sandbox.clone(), ..Default::default() };
            turn.ask(start).await.map_err(|error| error.started(Started::No))?;
            turn.note(&format!("the sandbox had {state}, and was started again"));
        }
        match self.in_shell("bash", turn).await {
            Err(error) if error.code == Code::CommandNotFound => self.in_shell("sh", turn).await,
            result => result,
        }
    }
}

/// Get the output of a background command, wait for it, or kill it. With no `job`, list the background commands.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// The sandbox's name.
    sandbox: String,
    /// The id that `run` gave.
    job: Option<String>,
    /// Skip the output that you have seen: the offset in the last reply.
    #[serde(default)]
    offset: u64,
    /// Seconds to wait for its end. Default: 5.
    wait: Option<u32>,
    /// Kill it first, with all that it started.
    #[serde(default)]
    kill: bool,
}

impl Tool for Job {
    async fn run(self, turn: &Turn) -> Result<String> {
        let sandbox = turn.sandbox(&self.sandbox).await?.name;
        let jobs = turn.ask(api::Jobs { sandbox: sandbox.clone() }).await?.jobs;
        let Some(job) = self.job else {
            let line = |job: &JobInfo| {
                let state = job.exit_code.map_or(job.state.to_string(), |code| format!("exit code {code}"));
                format!("{}: {state}: {}\n", job.id, as_written(&job.command))
            };
            let lines: String = jobs.iter().map(line).collect();
            return Ok(if lines.is_empty() {
                "There are no jobs.".into()
            } else {
                clip(lines.trim_end(), MAX_OUTPUT)
            });
        };
        let missing = || {
            Error::new(Code::NotFound, format!("there is no job {job}")).hint("leave `job` out to list them")
        };
        let known = jobs.iter().find(|it| it.id == job).ok_or_else(missing)?;
        if self.kill {
            match turn
                .ask(SendSignal { sandbox: sandbox.clone(), job: job.clone(), signal: Signal::KILL })
                .await
            {
                Err(error) if error.code != Code::InvalidState => return Err(error),
                _ => {}
            }
        }
        let mut call = turn.client().call(Attach { sandbox, job, offset: self.offset, ..Attach::default() });
        let mut transcript = Transcript::new(self.offset);
        // What it has written already, and an end that it has reached, are not subject to the wait.
        let has_ended = self.kill || known.state != api::JobState::Running;
        transcript.read(&mut call, turn, if has_ended { u64::MAX } else { known.output_bytes }).await;
        let wait = Duration::from_secs(self.wait.unwrap_or(DEFAULT_WAIT).into());
        if timeout(wait, transcript.read(&mut call, turn, u64::MAX)).await.is_err() {
            return Ok(transcript.under(&format!("Still running; offset {}", transcript.offset)));
        }
        Ok(transcript.under(&status(&call.reply().await?, turn)))
    }
}
