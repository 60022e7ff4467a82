//! Commands and terminals. Each is a job, which the SDK knows by its pid.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use marcot::Call;
use marcot::api::{
    Attach, Code, Command, Error, Event, Exec, ExecResult, JobInfo, Jobs, SendInput, SendSignal, Signal,
    Span, Stdio, Text, Window,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::accounts::Actor;
use crate::failure::{Failure, Result};
use crate::rpc::{Incoming, Outgoing, late};
use crate::sandbox::Sandbox;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Start {
    process: Process,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: PtySize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PtySize {
    rows: u16,
    cols: u16,
}

impl Pty {
    fn window(self) -> Window {
        Window { rows: self.size.rows, columns: self.size.cols }
    }
}

/// Every request about a process that runs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Address {
    process: Selector,
    input: Data,
    pty: Option<Pty>,
    signal: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
}

#[derive(Default, Deserialize)]
struct Data {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<Address>,
    data: Option<Address>,
}

fn no_tags() -> Failure {
    Failure::unserved("tags on processes", "name a process by its pid")
}

/// A job that has just ended is one that is not there.
fn ended_is_missing(error: Error) -> Failure {
    match error.code {
        Code::InvalidState if error.hint.is_none() => Failure::not_found(error.message),
        _ => error.into(),
    }
}

fn end(result: &ExecResult) -> Value {
    let code = result.exit_code.unwrap_or_default();
    let status = match result.signal {
        _ if result.out_of_memory => "killed for want of memory".into(),
        Some(9) => "signal: killed".into(),
        Some(15) => "signal: terminated".into(),
        Some(number) => format!("signal: {number}"),
        None => format!("exit status {code}"),
    };
    let (exited, error) = (result.signal.is_none(), (code != 0).then_some(&status));
    json!({ "exitCode": if exited { code.into() } else { -1 }, "exited": exited, "status": status, "error": error })
}

impl Actor {
    /// The request's time limit is also the command's, whether or not its client stays.
    pub async fn start(&self, request: Start, limit: Option<Duration>, out: &Outgoing) -> Result<()> {
        let (sandbox, Process { cmd, args, envs, cwd }) = (&self.sandbox, request.process);
        if request.tag.is_some() {
            return Err(no_tags());
        }
        let options = &sandbox.info.options;
        let chosen = options.workdir.clone().filter(|dir| *dir != sandbox.settings.home);
        let mut env = sandbox.variables();
        env.extend(
            [("HOME", &self.home), ("USER", &self.user), ("LOGNAME", &self.user)]
                .map(|(name, value)| (name.into(), options.env.get(name).unwrap_or(value).clone())),
        );
        env.extend(envs);
        let command = Command {
            argv: [cmd].into_iter().chain(args).map(Text::from).collect(),
            env,
            user: Some(self.user.clone()),
            workdir: Some(
                self.absolute(&cwd.filter(|dir| !dir.is_empty()).or(chosen).unwrap_or_default()).into(),
            ),
            timeout: limit.map(Span),
            stdin: request.pty.is_some() || request.stdin != Some(false),
            terminal: request.pty.map(Pty::window),
            ..Command::default()
        };
        let call = sandbox.client.call(Exec { sandbox: sandbox.id(), command, ..Exec::default() });
        // To the SDK "not found" would be about the sandbox, and here it is about a directory.
        let followed = sandbox.follow(call, out).await;
        followed.map_err(
            |failure| if failure.is_not_found() { Failure::invalid(failure.message) } else { failure },
        )
    }
}

impl Sandbox {
    /// What E2B tells every program.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let template = self.settings.template.clone();
        let pairs =
            [("E2B_SANDBOX", "true".into()), ("E2B_SANDBOX_ID", self.id()), ("E2B_TEMPLATE_ID", template)];
        pairs.map(|(name, value)| (name.into(), value)).into()
    }

    async fn follow(&self, mut call: Call<ExecResult>, out: &Outgoing) -> Result<()> {
        let (ping, mut on_terminal) = (json!({ "event": { "keepalive": {} } }), false);
        while let Some(event) = out.event(&mut call, &ping).await {
            match event {
                Event::Started { pid, terminal, .. } => {
                    on_terminal = terminal;
                    out.send(json!({ "event": { "start": { "pid": pid } } })).await;
                }
                Event::Output { stream, data, .. } => {
                    let name = match stream {
                        _ if on_terminal => "pty",
                        Stdio::Stdout => "stdout",
                        Stdio::Stderr => "stderr",
                    };
                    out.send(json!({ "event": { "data": { name: BASE64_STANDARD.encode(data) } } })).await;
                }
                _ => {}
            }
        }
        match call.reply().await? {
            result if result.timed_out => return Err(late()),
            result if result.signal.is_some() && self.has_left().await => {
                return Err(Failure::gone(&self.id()));
            }
            result => out.send(json!({ "event": { "end": end(&result) } })).await,
        }
        Ok(())
    }

    async fn jobs(&self) -> Result<impl Iterator<Item = JobInfo>> {
        Ok(self
            .client
            .send(Jobs { sandbox: self.id() })
            .await?
            .jobs
            .into_iter()
            .filter(|job| job.pid.is_some()))
    }

    async fn job(&self, selector: &Selector) -> Result<JobInfo> {
        let pid = selector.pid.ok_or_else(no_tags)?;
        let job = self.jobs().await?.find(|job| job.pid == Some(pid));
        job.ok_or_else(|| Failure::not_found(format!("no command with pid {pid} is running")))
    }

    pub async fn processes(&self) -> Result<Value> {
        let describe = |job: JobInfo| {
            let (cmd, args) = job.command.split_first().unzip();
            json!({ "pid": job.pid, "config": { "cmd": cmd, "args": args } })
        };
        let others = self.jobs().await?.filter(|job| !self.is_start_command(&job.command));
        Ok(json!({ "processes": others.map(describe).collect::<Vec<_>>() }))
    }

    /// Sends what the process writes from now on.
    pub async fn attach(&self, request: Address, out: &Outgoing) -> Result<()> {
        let JobInfo { id: job, output_bytes: offset, .. } = self.job(&request.process).await?;
        self.follow(self.client.call(Attach { sandbox: self.id(), job, offset, ..Attach::default() }), out)
            .await
    }

    pub async fn signal(&self, request: Address) -> Result<()> {
        let signal = match request.signal.unwrap_or_default() {
            name if name == "SIGNAL_SIGKILL" || name == 9 => Signal::KILL,
            name if name == "SIGNAL_SIGTERM" || name == 15 => Signal::TERM,
            name => {
                return Err(Failure::invalid(format!("{name} is neither SIGNAL_SIGKILL nor SIGNAL_SIGTERM")));
            }
        };
        let job = self.job(&request.process).await?.id;
        self.client
            .send(SendSignal { sandbox: self.id(), job, signal })
            .await
            .map(drop)
            .map_err(ended_is_missing)
    }

    /// Data for stdin, its end, or a terminal's size.
    pub async fn feed(&self, request: Address, end: bool) -> Result<()> {
        self.feed_job(self.job(&request.process).await?.id, request, end).await
    }

    async fn feed_job(&self, job: String, request: Address, end: bool) -> Result<()> {
        let data =
            Text(BASE64_STANDARD.decode(request.input.stdin.unwrap_or_default()).map_err(Failure::invalid)?);
        let input = SendInput { sandbox: self.id(), job, data, end, resize: request.pty.map(Pty::window) };
        Ok(self.client.send(input).await.map(drop)?)
    }

    pub async fn stream_input(&self, incoming: &mut Incoming, out: &Outgoing) -> Result<()> {
        let start = incoming.first::<InputEvent>().await?.start;
        let job = self
            .job(&start.ok_or_else(|| Failure::invalid("the stream must name its process first"))?.process)
            .await?;
        while let Some(event) = incoming.next::<InputEvent>().await? {
            if let Some(data) = event.data {
                self.feed_job(job.id.clone(), data, false).await?;
            }
        }
        out.send(json!({})).await;
        Ok(())
    }
}
