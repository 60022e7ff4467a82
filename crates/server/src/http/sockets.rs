//! WebSockets: a session of many calls, or one call whose data is in binary frames, as for a terminal or a port.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message as Frame, WebSocket, WebSocketUpgrade, close_code};
use axum::http::Uri;
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use marcot::api::{Error, Event, Input, Result};
use marcot::message::{Down, Message, Up};
use serde_json::Value;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite;

use super::Api;
use super::calls::{Parameters, operation};
use super::reply::failure;
use crate::service::{Order, Service, Step};
use crate::session::Session;

/// Pings keep proxies from closing a quiet connection. They also show that a client has gone while its input
/// is backed up, in which case its end cannot be read.
const PING: Duration = Duration::from_secs(5);
/// How long a last message may take.
const FAREWELL: Duration = Duration::from_secs(2);
/// A close frame has room for no more.
const MAX_REASON: usize = 123;

type Upgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;

fn accept(upgrade: Upgrade, service: &Service) -> Result<WebSocketUpgrade> {
    let hint = "POST to an operation, or open a WebSocket";
    let upgrade = upgrade.map_err(|error| Error::invalid(error.body_text()).hint(hint))?;
    let limit = service.limits.request_bytes();
    Ok(upgrade.protocols(["marcot"]).max_message_size(limit).max_frame_size(limit).read_buffer_size(32 << 10))
}

fn text(down: &Down) -> Frame {
    Frame::text(serde_json::to_string(down).expect("messages have only string keys"))
}

fn is_too_large(error: axum::Error) -> bool {
    matches!(error.into_inner().downcast_ref(), Some(tungstenite::Error::Capacity(_)))
}

pub async fn session(State(Api { service, .. }): State<Api>, upgrade: Upgrade) -> Response {
    accept(upgrade, &service).map_or_else(failure, |it| it.on_upgrade(|socket| converse(socket, service)))
}

async fn converse(socket: WebSocket, service: Arc<Service>) {
    let ((mut sink, mut stream), limits) = (socket.split(), service.limits);
    let (mut session, mut outgoing) = Session::new(service);
    let receive = async {
        while let Some(frame) = stream.next().await {
            match frame {
                Ok(Frame::Text(json)) => session.take(serde_json::from_str(&json), false).await,
                Ok(Frame::Binary(packed)) => session.take(Up::unpack(packed), true).await,
                Ok(_) => {}
                Err(error) => {
                    if is_too_large(error) {
                        session.complain(limits.request_too_large()).await;
                        tokio::time::sleep(FAREWELL).await;
                    }
                    return;
                }
            }
        }
    };
    let send = async {
        loop {
            let frame = match timeout(PING, outgoing.recv()).await {
                Ok(Some((down, true))) => Frame::Binary(down.pack()),
                Ok(Some((down, false))) => text(&down),
                _ => Frame::Ping(Default::default()),
            };
            if sink.send(frame).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = receive => {}
        () = send => {}
    }
}

pub async fn call(State(Api { service, .. }): State<Api>, uri: Uri, upgrade: Upgrade) -> Response {
    let accepted = Parameters::of(&uri).and_then(|parameters| {
        let (name, upgrade) = (service.name(operation(&uri))?, accept(upgrade, &service)?);
        Ok((upgrade, service.understand(name, parameters.args()?)?, parameters.raw))
    });
    accepted.map_or_else(failure, |(it, order, raw)| {
        it.on_upgrade(move |socket| relay(socket, service, order, raw))
    })
}

/// With `raw` no text frame is sent, so that tools that pipe a WebSocket pass on nothing but the data.
async fn relay(socket: WebSocket, service: Arc<Service>, order: Order, raw: bool) {
    let (mut sink, mut stream) = socket.split();
    let called = async {
        let mut running = match service.start(order) {
            Ok(running) => running,
            Err(error) => return Some(Err(error)),
        };
        let intake = running.intake.clone();
        let receive = async {
            loop {
                let input = match stream.next().await? {
                    Ok(Frame::Text(json)) if !raw => match serde_json::from_str(&json) {
                        Ok(input) => input,
                        Err(error) => {
                            return Some(Err(Error::invalid(format!("cannot read the input: {error}"))));
                        }
                    },
                    Ok(frame @ (Frame::Binary(_) | Frame::Text(_))) => {
                        Input::Data { data: frame.into_data() }
                    }
                    Ok(_) => continue,
                    Err(error) => {
                        return is_too_large(error).then(|| Err(service.limits.request_too_large()));
                    }
                };
                intake.send(input).await;
            }
        };
        let send = async {
            loop {
                let frame = match timeout(PING, running.next()).await {
                    Ok(Step::Reply(reply)) => return Some(reply),
                    Ok(Step::Event(Event::Data { data } | Event::Output { data, .. })) => Frame::Binary(data),
                    // A bare stream cannot be half closed.
                    Ok(Step::Event(Event::Ended)) if raw => return Some(Ok(Value::Null)),
                    Ok(Step::Event(_)) if raw => continue,
                    Ok(Step::Event(event)) => text(&Down::event(Value::Null, event)),
                    Err(_) => Frame::Ping(Default::default()),
                };
                sink.send(frame).await.ok()?;
            }
        };
        tokio::select! {
            reply = receive => reply,
            reply = send => reply,
        }
    };
    let Some(reply) = called.await else { return };
    let close = match &reply {
        Ok(_) => CloseFrame { code: close_code::NORMAL, reason: "".into() },
        Err(Error { message, .. }) => CloseFrame {
            code: close_code::ERROR,
            reason: message[..message.floor_char_boundary(MAX_REASON)].into(),
        },
    };
    let last = (!raw).then(|| text(&Down::reply(Value::Null, reply)));
    for frame in last.into_iter().chain([Frame::Close(Some(close))]) {
        let _ = sink.send(frame).await;
    }
    // Closing over unread input would reset the connection, and lose the reply.
    let _ = timeout(FAREWELL, async { while let Some(Ok(_)) = stream.next().await {} }).await;
}
