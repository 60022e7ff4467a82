//! Calls operations on a server. A call has a connection to itself, so that TCP is all the flow control that it
//! needs, and leaves it for the next call.

mod context;
pub(crate) mod dial;
mod files;
pub mod message;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt};
use marcot_api::{Code, Error, Event, Input, Request, Result, Started};
use marcot_engine::Io;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message as Frame;

use self::context::settle;
use self::dial::{Address, Link};
use self::message::{Down, Message, Up};

/// Less than the time after which proxies tend to drop an idle connection.
const KEPT: Duration = Duration::from_secs(45);
const MAX_IDLE: usize = 128;
/// The server pings several times as often.
const SILENCE: Duration = Duration::from_secs(90);
/// Larger data is sent in pieces, so that no message passes the server's limit.
const PIECE: usize = 256 << 10;

type Dial = Box<dyn Fn() -> BoxFuture<'static, Result<Link>> + Send + Sync>;

pub(crate) struct Remote {
    /// For messages.
    name: String,
    dial: Dial,
    idle: Mutex<Vec<(Link, Instant)>>,
    calls: AtomicU64,
}

/// Whether its errors must say if the command has started.
pub(crate) fn runs_command(request: &Request) -> bool {
    matches!(request, Request::Run(_) | Request::Exec(_) | Request::Attach(_))
}

pub(crate) fn typed<T: DeserializeOwned>(reply: Value) -> Result<T> {
    serde_json::from_value(reply).map_err(Error::internal)
}

impl Remote {
    pub fn new(url: &str, token: &str) -> Result<Remote> {
        let address = Arc::new(Address::new(url, token)?);
        Ok(Remote::dialled_by(address.url.clone(), move || {
            let address = address.clone();
            async move { address.dial(None).await }
        }))
    }

    pub fn dialled_by<F>(name: String, dial: impl Fn() -> F + Send + Sync + 'static) -> Remote
    where
        F: Future<Output = Result<Link>> + Send + 'static,
    {
        let dial: Dial = Box::new(move || Box::pin(dial()));
        Remote { name, dial, idle: Mutex::default(), calls: AtomicU64::new(0) }
    }

    /// Makes sure that the next call finds a connection.
    #[cfg(feature = "cloud")]
    pub async fn connect(&self) -> Result<()> {
        let link = self.link().await?;
        self.idle.lock().expect("nothing panics with it").push((link, Instant::now()));
        Ok(())
    }

    /// Makes the request mean on the server what it would mean here.
    pub async fn perform(self: Arc<Self>, mut request: Request, mut io: Io) -> Result<Value> {
        let runs_command = runs_command(&request);
        let not_sent = |error: Error| if runs_command { error.started(Started::No) } else { error };
        settle(&mut request).map_err(not_sent)?;
        self.send_images(&mut request, &io).await.map_err(not_sent)?;
        if let Some(reply) = self.with_files(&request, &io).await? {
            return Ok(reply);
        }
        let link = self.link().await.map_err(not_sent)?;
        let mut started = Started::Unknown;
        let take = |event| {
            if let Event::Started { .. } = event {
                started = Started::Yes;
            }
            io.events.send(event)
        };
        let reply = self.exchange(link, &request, &mut io.input, take).await;
        reply.map_err(|error| if runs_command { error.started(started) } else { error })
    }

    async fn link(&self) -> Result<Link> {
        let kept = {
            let mut idle = self.idle.lock().expect("nothing panics with it");
            idle.retain(|(_, since)| since.elapsed() < KEPT);
            std::iter::from_fn(|| idle.pop()).find_map(|(mut link, _)| link.is_quiet().then_some(link))
        };
        match kept {
            Some(link) => Ok(link),
            None => (self.dial)().await,
        }
    }

    fn lost(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(Code::Interrupted, format!("lost the connection to {}: {cause}", self.name))
            .hint("sandboxes and their commands go on; `marcot jobs` and `marcot attach` find them again")
    }

    async fn exchange<F: Future<Output = Result<()>>>(
        &self,
        mut link: Link,
        request: &Request,
        input: &mut mpsc::Receiver<Input>,
        mut take: impl FnMut(Event) -> F,
    ) -> Result<Value> {
        let id = Value::from(self.calls.fetch_add(1, Ordering::Relaxed));
        let first = serde_json::to_value(request).and_then(serde_json::from_value);
        let first = Up { id: id.clone(), ..first.map_err(|error| Error::invalid(error.to_string()))? };
        let (mut sink, mut stream) = (&mut link.socket).split();
        let mut writing = true;
        let write = async {
            let mut send = async |up: Up| sink.send(Frame::Binary(up.pack())).await;
            let up = |input| Up { id: id.clone(), input: Some(input), ..Up::default() };
            // If a write fails, what the server said last tells why.
            let mut sent = send(first).await;
            while sent.is_ok() {
                writing = false;
                let Some(mut next) = input.recv().await else { break };
                writing = true;
                while let Input::Data { data } = &mut next
                    && data.len() > PIECE
                {
                    sent = sent.and(send(up(Input::Data { data: data.split_to(PIECE) })).await);
                }
                sent = sent.and(send(up(next)).await);
            }
            std::future::pending().await
        };
        let read = async {
            loop {
                let packed = match tokio::time::timeout(SILENCE, stream.next()).await {
                    Ok(Some(Ok(Frame::Binary(packed)))) => packed,
                    Ok(Some(Ok(Frame::Text(text)))) => text.into(),
                    Ok(Some(Ok(Frame::Close(_))) | None) => return Err(self.lost("the server closed it")),
                    Ok(Some(Ok(_))) => continue,
                    Ok(Some(Err(error))) => return Err(self.lost(error)),
                    Err(_) => return Err(self.lost("the server is silent")),
                };
                match Down::unpack(packed) {
                    Ok(Down { event: Some(event), .. }) => take(event).await?,
                    Ok(Down { error: Some(error), id, .. }) if id.is_null() => return Err(error),
                    Ok(Down { error: Some(error), .. }) => return Ok(Err(error)),
                    Ok(Down { data, .. }) => return Ok(Ok(data.unwrap_or_default())),
                    Err(error) => {
                        let message = format!("cannot understand {}: {error}", self.name);
                        return Err(Error::new(Code::Unsupported, message).hint("use its version of marcot"));
                    }
                }
            }
        };
        let reply = tokio::select! {
            biased;
            never = write => never,
            reply = read => reply?,
        };
        drop((sink, stream));
        let mut idle = self.idle.lock().expect("nothing panics with it");
        if !writing && idle.len() < MAX_IDLE {
            idle.push((link, Instant::now()));
        }
        reply
    }
}
