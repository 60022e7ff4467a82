//! One client's connection: its login, and a task for each of its channels.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use marcot::api::{Code, Input, Window};
use marcot::{Client, Error, Result};
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, ChannelWriteHalf, Pty, Sig, SshId};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};

use crate::backlog::{Backlog, WINDOW};
use crate::login::Login;
use crate::{Identity, command, forward, sftp};

/// How long channels get to tidy up after their client has gone.
const FAREWELL: Duration = Duration::from_secs(10);

/// Serves one client on `stream`, until it leaves or `hangup` is ready.
pub async fn serve(
    client: Client,
    sandbox: String,
    identity: Identity,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    hangup: impl Future<Output = ()>,
) -> Result<()> {
    let config = Config {
        server_id: SshId::Standard(concat!("SSH-2.0-marcot_", env!("CARGO_PKG_VERSION")).into()),
        keys: vec![identity.key],
        window_size: WINDOW,
        event_buffer_size: 64,
        inactivity_timeout: None,
        ..Config::default()
    };
    let (running, mut finished) = mpsc::channel(1);
    let (channels, backlog) = Default::default();
    let connection = Connection { client, sandbox, login: None, channels, backlog, running };
    let session = async { russh::server::start_stream(config.into(), stream, connection).await?.1.await };
    let outcome = tokio::select! {
        outcome = session => outcome,
        () = hangup => Ok(()),
    };
    _ = tokio::time::timeout(FAREWELL, finished.recv()).await;
    match outcome {
        Ok(()) | Err(Failure::Ssh(russh::Error::IO(_) | russh::Error::Disconnect | russh::Error::HUP)) => {
            Ok(())
        }
        Err(Failure::Ssh(error)) => {
            Err(Error::new(Code::Network, format!("the SSH connection failed: {error}")))
        }
        Err(Failure::Login(error)) => Err(error),
    }
}

enum Failure {
    Ssh(russh::Error),
    Login(Error),
}

impl From<russh::Error> for Failure {
    fn from(error: russh::Error) -> Failure {
        Failure::Ssh(error)
    }
}

/// A channel, as its task has it.
pub struct Line {
    pub login: Arc<Login>,
    pub out: ChannelWriteHalf<Msg>,
    /// Data and its end.
    pub input: mpsc::UnboundedReceiver<Input>,
    pub client: Presence,
}

/// Whether the client still has the channel open.
#[derive(Clone)]
pub struct Presence(watch::Receiver<()>);

impl Presence {
    /// Does `work`, unless the client leaves first.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut present = self.0.clone();
        tokio::select! {
            biased;
            result = work => Some(result),
            _ = present.changed() => None,
        }
    }
}

/// A channel, as the connection has it. Dropping it tells the task that the client has left.
struct Slot {
    input: mpsc::UnboundedSender<Input>,
    /// Signals and sizes, which must not wait behind data.
    control: Option<mpsc::UnboundedSender<Input>>,
    /// Until something is started on it.
    line: Option<Line>,
    env: BTreeMap<String, String>,
    terminal: Option<Window>,
    _present: watch::Sender<()>,
}

struct Connection {
    client: Client,
    sandbox: String,
    login: Option<Arc<Login>>,
    channels: HashMap<ChannelId, Slot>,
    backlog: Backlog,
    /// Each task holds a copy.
    running: mpsc::Sender<()>,
}

fn window(columns: u32, rows: u32) -> Window {
    let or = |size, default| u16::try_from(size).ok().filter(|size| *size > 0).unwrap_or(default);
    Window { rows: or(rows, 24), columns: or(columns, 80) }
}

fn answer(session: &mut Session, id: ChannelId, done: Option<()>) -> Result<(), Failure> {
    Ok(if done.is_some() { session.channel_success(id) } else { session.channel_failure(id) }?)
}

impl Connection {
    fn open(&mut self, channel: Channel<Msg>) -> Option<&mut Slot> {
        let (id, (_, out)) = (channel.id(), channel.split());
        let ((sender, input), (_present, client)) = (mpsc::unbounded_channel(), watch::channel(()));
        let line = Some(Line { login: self.login.clone()?, out, input, client: Presence(client) });
        let slot =
            Slot { input: sender, control: None, line, env: BTreeMap::new(), terminal: None, _present };
        Some(self.channels.entry(id).insert_entry(slot).into_mut())
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let running = self.running.clone();
        tokio::spawn(async move {
            task.await;
            drop(running);
        });
    }

    fn start(&mut self, id: ChannelId, script: Option<&[u8]>, session: &Session) -> Option<()> {
        let slot = self.channels.get_mut(&id)?;
        let (line, (sender, control)) = (slot.line.take()?, mpsc::unbounded_channel());
        slot.control = Some(sender);
        let exec = command::request(&line.login, script, std::mem::take(&mut slot.env), slot.terminal);
        self.spawn(command::run(line, exec, control, session.handle()));
        Some(())
    }

    fn send(&self, id: ChannelId, input: Input) -> Option<()> {
        let slot = self.channels.get(&id)?;
        let is_data = matches!(input, Input::Data { .. } | Input::End);
        if is_data { &slot.input } else { slot.control.as_ref()? }.send(input).ok()
    }
}

impl Handler for Connection {
    type Error = Failure;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Failure> {
        let login = Login::find(self.client.clone(), self.sandbox.clone(), user).await;
        self.login = Some(login.map_err(Failure::Login)?.into());
        Ok(Auth::Accept)
    }

    async fn auth_password(&mut self, user: &str, _: &str) -> Result<Auth, Failure> {
        self.auth_none(user).await
    }

    async fn auth_publickey(
        &mut self,
        user: &str,
        _: russh::server::VerifiedPublicKey<'_>,
    ) -> Result<Auth, Failure> {
        self.auth_none(user).await
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Failure> {
        if self.open(channel).is_some() {
            reply.accept().await;
        }
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Failure> {
        // A channel that is refused is never closed.
        self.channels.retain(|_, slot| slot.control.is_some() || !slot.input.is_closed());
        if let Some(line) = self.open(channel).and_then(|slot| slot.line.take()) {
            self.spawn(forward::run(line, host.into(), port, reply));
        }
        Ok(())
    }

    async fn channel_close(&mut self, id: ChannelId, _: &mut Session) -> Result<(), Failure> {
        self.channels.remove(&id);
        Ok(())
    }

    async fn channel_eof(&mut self, id: ChannelId, _: &mut Session) -> Result<(), Failure> {
        self.send(id, Input::End);
        Ok(())
    }

    async fn data(&mut self, id: ChannelId, data: &[u8], _: &mut Session) -> Result<(), Failure> {
        let data = self.backlog.admit(data).await;
        self.send(id, Input::Data { data });
        Ok(())
    }

    fn adjust_window(&mut self, _: ChannelId, _: u32) -> u32 {
        self.backlog.window()
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        term: &str,
        columns: u32,
        rows: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Failure> {
        let done = self.channels.get_mut(&id).map(|slot| {
            slot.terminal = Some(window(columns, rows));
            slot.env.extend((!term.is_empty()).then(|| ("TERM".into(), term.into())));
        });
        answer(session, id, done)
    }

    async fn env_request(
        &mut self,
        id: ChannelId,
        name: &str,
        value: &str,
        session: &mut Session,
    ) -> Result<(), Failure> {
        let done = self.channels.get_mut(&id).map(|slot| drop(slot.env.insert(name.into(), value.into())));
        answer(session, id, done)
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Failure> {
        answer(session, id, None)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result<(), Failure> {
        let done = self.start(id, None, session);
        answer(session, id, done)
    }

    async fn exec_request(
        &mut self,
        id: ChannelId,
        script: &[u8],
        session: &mut Session,
    ) -> Result<(), Failure> {
        let done = self.start(id, Some(script), session);
        answer(session, id, done)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Failure> {
        let line = self.channels.get_mut(&id).filter(|_| name == "sftp").and_then(|slot| slot.line.take());
        answer(session, id, line.map(|line| self.spawn(sftp::run(line))))
    }

    async fn window_change_request(
        &mut self,
        id: ChannelId,
        columns: u32,
        rows: u32,
        _: u32,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Failure> {
        answer(session, id, self.send(id, Input::Resize(window(columns, rows))))
    }

    async fn signal(&mut self, id: ChannelId, signal: Sig, session: &mut Session) -> Result<(), Failure> {
        let name = if let Sig::Custom(name) = signal { name } else { format!("{signal:?}") };
        answer(session, id, name.parse().ok().and_then(|signal| self.send(id, Input::Signal { signal })))
    }
}
