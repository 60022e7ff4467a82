//! envd's services, over the Connect protocol with its JSON codec.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::E2b;
use crate::accounts::Actor;
use crate::failure::{Failure, Result};
use crate::http::{self, MAX_MESSAGE, header, json};

const STREAM_TYPE: &str = "application/connect+json";
/// Of an envelope: one byte of flags, and four of length.
const PREFIX: usize = 5;
const LAST: u8 = 2;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(50);

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    let length = u32::try_from(json.len()).expect("no message has gigabytes");
    [&[flags][..], &length.to_be_bytes(), json.as_bytes()].concat().into()
}

/// The messages of a streaming request.
pub struct Incoming {
    body: BodyDataStream,
    buffer: BytesMut,
}

impl Incoming {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(&[flags, a, b, c, d]) = self.buffer.first_chunk::<PREFIX>() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if flags != 0 {
                    return Err(Failure::unserved("compressed messages", "send them as they are"));
                } else if length > MAX_MESSAGE {
                    return Err(http::too_large());
                } else if self.buffer.len() >= PREFIX + length {
                    self.buffer.advance(PREFIX);
                    return http::parse(&self.buffer.split_to(length)).map(Some);
                }
            }
            match self.body.next().await {
                Some(data) => self.buffer.extend_from_slice(&data.map_err(Failure::invalid)?),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Failure::invalid("the request ends in the middle of a message")),
            }
        }
    }

    pub async fn first<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.next().await?.ok_or_else(|| Failure::invalid("the request has no message"))
    }

    async fn only<T: DeserializeOwned>(&mut self) -> Result<T> {
        let message = self.first().await?;
        self.next::<Value>().await?.map_or(Ok(message), |_| Err(Failure::invalid("this takes one message")))
    }
}

/// The messages of a streaming reply.
pub struct Outgoing {
    sender: mpsc::Sender<Bytes>,
    keepalive: Duration,
}

impl Outgoing {
    /// Waits while the client is behind.
    pub async fn send(&self, message: Value) {
        let _ = self.sender.send(envelope(0, &message)).await;
    }

    /// The call's next event. While there is none, it sends `ping` now and then.
    pub async fn event<R: DeserializeOwned>(
        &self,
        call: &mut marcot::Call<R>,
        ping: &Value,
    ) -> Option<marcot::api::Event> {
        loop {
            match timeout(self.keepalive, call.event()).await {
                Ok(event) => return event,
                Err(_) => self.send(ping.clone()).await,
            }
        }
    }
}

pub fn late() -> Failure {
    Failure::new(StatusCode::GATEWAY_TIMEOUT, "the time limit was reached")
}

fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    header(headers, name)?.parse::<u32>().ok().filter(|number| *number > 0).map(Into::into)
}

/// The name in Basic auth is the Unix user.
fn user(headers: &HeaderMap) -> Option<String> {
    let pair = BASE64_STANDARD.decode(header(headers, "authorization")?.strip_prefix("Basic ")?).ok()?;
    Some(String::from_utf8_lossy(&pair).split(':').next()?.into())
}

impl E2b {
    pub(crate) async fn rpc(
        &self,
        allowed: Result<()>,
        id: &str,
        method: &str,
        request: Request,
    ) -> Response {
        let (head, body) = request.into_parts();
        let kind = header(&head.headers, "content-type").unwrap_or_default();
        let actor = async {
            allowed?;
            if kind.contains("proto") || kind.contains("grpc") {
                return Err(Failure::unserved("binary protobuf", "use the Connect protocol with JSON"));
            }
            let sandbox = self.running(id, true).await?;
            sandbox.explain(sandbox.actor(user(&head.headers)).await).await
        };
        if !kind.starts_with(STREAM_TYPE) {
            let answer = async {
                let actor = actor.await?;
                actor.sandbox.explain(self.unary(&actor, method, body).await).await
            };
            return match answer.await {
                Ok(reply) => Json(reply).into_response(),
                Err(failure) => (failure.status, Json(failure.for_rpc())).into_response(),
            };
        }

        let (actor, method) = (actor.await, method.to_owned());
        let limit = number(&head.headers, "connect-timeout-ms").map(Duration::from_millis);
        let keepalive = number(&head.headers, "keepalive-ping-interval").map(Duration::from_secs);
        let (sender, mut receiver) = mpsc::channel(1);
        let out = Outgoing { sender, keepalive: keepalive.unwrap_or(DEFAULT_KEEPALIVE) };
        let mut incoming = Incoming { body: body.into_data_stream(), buffer: BytesMut::new() };
        let work = async move {
            let answer = async {
                let actor = actor?;
                actor.sandbox.explain(streaming(&actor, &method, limit, &mut incoming, &out).await).await
            };
            let outcome = tokio::select! {
                outcome = answer => outcome,
                () = sleep(limit.unwrap_or(Duration::MAX)) => Err(late()),
                () = out.sender.closed() => return,
            };
            let last = outcome.map_or_else(|failure| json!({ "error": failure.for_rpc() }), |()| json!({}));
            let _ = out.sender.send(envelope(LAST, &last)).await;
        };
        tokio::spawn(work);
        // The Python SDK stops sending once a reply has begun, so it begins with its first message.
        let first = receiver.recv().await;
        let rest = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
        let body = Body::from_stream(futures_util::stream::iter(first).chain(rest).map(Ok::<_, Infallible>));
        ([("content-type", STREAM_TYPE)], body).into_response()
    }

    async fn unary(&self, actor: &Actor, method: &str, body: Body) -> Result<Value> {
        let (sandbox, empty) = (&actor.sandbox, |()| json!({}));
        match method {
            "/process.Process/List" => sandbox.processes().await,
            "/process.Process/SendInput" => sandbox.feed(json(body).await?, false).await.map(empty),
            "/process.Process/CloseStdin" => sandbox.feed(json(body).await?, true).await.map(empty),
            "/process.Process/Update" => sandbox.feed(json(body).await?, false).await.map(empty),
            "/process.Process/SendSignal" => sandbox.signal(json(body).await?).await.map(empty),
            "/filesystem.Filesystem/Stat" => actor.stat(json(body).await?).await,
            "/filesystem.Filesystem/ListDir" => actor.list(json(body).await?).await,
            "/filesystem.Filesystem/MakeDir" => actor.make_dir(json(body).await?).await,
            "/filesystem.Filesystem/Move" => actor.rename(json(body).await?).await,
            "/filesystem.Filesystem/Remove" => actor.remove(json(body).await?).await.map(empty),
            "/filesystem.Filesystem/CreateWatcher" => self.watchers.create(actor, json(body).await?).await,
            "/filesystem.Filesystem/GetWatcherEvents" => self.watchers.poll(actor, json(body).await?).await,
            "/filesystem.Filesystem/RemoveWatcher" => {
                self.watchers.remove(actor, json(body).await?).map(empty)
            }
            _ => Err(unserved(method)),
        }
    }
}

async fn streaming(
    actor: &Actor,
    method: &str,
    limit: Option<Duration>,
    incoming: &mut Incoming,
    out: &Outgoing,
) -> Result<()> {
    match method {
        "/process.Process/Start" => actor.start(incoming.only().await?, limit, out).await,
        "/process.Process/Connect" => actor.sandbox.attach(incoming.only().await?, out).await,
        "/process.Process/StreamInput" => actor.sandbox.stream_input(incoming, out).await,
        "/filesystem.Filesystem/WatchDir" => actor.watch(incoming.only().await?, out).await,
        _ => Err(unserved(method)),
    }
}

fn unserved(method: &str) -> Failure {
    Failure::unserved(&format!("envd's {method}"), "docs/e2b.md lists what it serves")
}
