//! A shell or a command on a channel.

use std::collections::BTreeMap;
use std::future::pending;

use marcot::api::{Command, Event, Exec, ExecResult, Input, SendSignal, Signal, Stdio, Text, Window};
use marcot::{Call, Error};
use russh::Sig;
use russh::server::Handle;
use tokio::sync::mpsc;

use crate::connection::Line;
use crate::login::Login;

pub const STDERR: u32 = 1;
/// What `ssh` itself exits with when it fails.
const FAILED: u8 = 255;

pub fn request(
    login: &Login,
    script: Option<&[u8]>,
    given: BTreeMap<String, String>,
    terminal: Option<Window>,
) -> Exec {
    let name = login.account.name.clone().unwrap_or_else(|| login.account.uid.to_string());
    let own = [("USER", name.clone()), ("LOGNAME", name), ("SHELL", login.shell.clone())];
    let env = own.map(|(name, value)| (name.into(), value)).into_iter().chain(given).collect();
    // Not a login shell, whose profile would replace the image's PATH.
    let mut argv = vec![login.shell.as_str().into()];
    argv.extend(script.into_iter().flat_map(|script| ["-c".into(), Text(script.into())]));
    let (user, workdir) = (login.user.clone(), Some(login.dir.as_str().into()));
    let command = Command { argv, env, user, workdir, stdin: true, terminal, ..Command::default() };
    Exec { sandbox: login.sandbox.clone(), command, ..Exec::default() }
}

pub async fn run(mut line: Line, exec: Exec, control: mpsc::UnboundedReceiver<Input>, session: Handle) {
    let newline = if exec.command.terminal.is_some() { "\r\n" } else { "\n" };
    let mut call = line.login.client.call(exec);
    let mut job = None;
    while job.is_none()
        && let Some(event) = call.event().await
    {
        job = if let Event::Started { job, .. } = event { Some(job) } else { None };
    }
    if let Some(job) = job
        && line.client.clone().during(relay(&mut line, &mut call, &job, control)).await.is_none()
    {
        return signal(&line.login, &job, Signal::HUP).await;
    }
    let (status, signal, problem) = match call.reply().await {
        Ok(ExecResult { exit_code, signal, capture_error, .. }) => {
            let unrecorded =
                |error: Error| error.context("the command ran, but its changes were not recorded");
            (exit_code.unwrap_or(FAILED), signal, capture_error.map(unrecorded))
        }
        Err(error) => (FAILED, None, Some(error)),
    };
    let Line { out, client, .. } = line;
    if let Some(problem) = problem {
        client.during(out.extended_data_bytes(STDERR, format!("marcot: {problem}{newline}"))).await;
    }
    // Both, since `ssh` would turn a signal alone into 255.
    if let Some(name) = signal.and_then(named) {
        _ = session.exit_signal_request(out.id(), name, false, String::new(), String::new()).await;
    }
    _ = (out.exit_status(status.into()).await, out.eof().await, out.close().await);
}

/// The signals that the protocol has names for.
fn named(number: u8) -> Option<Sig> {
    let is_it = |name: &&str| name.parse::<Signal>().is_ok_and(|signal| signal.number() == number);
    let names = "ABRT ALRM FPE HUP ILL INT KILL PIPE QUIT SEGV TERM USR1 USR2";
    names.split(' ').find(is_it).map(|name| Sig::Custom(name.into()))
}

async fn signal(login: &Login, job: &str, signal: Signal) {
    // The job may have ended at any moment.
    _ = login.client.send(SendSignal { sandbox: login.sandbox.clone(), job: job.into(), signal }).await;
}

/// Passes input one way and output the other, until the reply is ready.
async fn relay(
    line: &mut Line,
    call: &mut Call<ExecResult>,
    job: &str,
    mut control: mpsc::UnboundedReceiver<Input>,
) {
    let to_job = call.input();
    let input = async {
        while let Some(input) = line.input.recv().await {
            _ = to_job.send(input).await;
        }
        pending().await
    };
    let steer = async {
        while let Some(input) = control.recv().await {
            match input {
                Input::Signal { signal: which } => signal(&line.login, job, which).await,
                resize => _ = to_job.send(resize).await,
            }
        }
        pending().await
    };
    let output = async {
        while let Some(event) = call.event().await {
            let sent = match event {
                Event::Output { stream: Stdio::Stdout, data, .. } => line.out.data_bytes(data).await,
                Event::Output { data, .. } => line.out.extended_data_bytes(STDERR, data).await,
                _ => Ok(()),
            };
            if sent.is_err() {
                // The connection is ending, and the job is about to be told.
                return pending().await;
            }
        }
    };
    tokio::select! {
        () = output => {}
        () = input => {}
        () = steer => {}
    }
}
