//! `POST /v1/OPERATION`: one call, whose input and events may each be streamed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use marcot::api::{Code, Error, Event, Input, Result, Stdio};
use marcot::message::{Down, Message};
use serde::Deserialize;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio_util::codec::{AnyDelimiterCodecError, FramedRead};
use tokio_util::io::StreamReader;

use super::Api;
use super::guard::header;
use super::reply::{discard, failure, refuse, whole, with_status};
use crate::limits::Limits;
use crate::service::{Order, Running, Service, Step};

const LINES: &str = "application/x-ndjson";
const BYTES: &str = "application/octet-stream";
/// A stream of lines is never silent for longer, so that proxies leave it open.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// The most that is gathered for an answer that is not streamed.
const MAX_GATHERED: usize = 32 << 20;

type Inputs = BoxStream<'static, Result<Input>>;

#[derive(Deserialize)]
pub struct Parameters {
    args: Option<String>,
    /// For a WebSocket that carries only data.
    #[serde(default)]
    pub raw: bool,
}

impl Parameters {
    pub fn of(uri: &Uri) -> Result<Parameters> {
        Query::try_from_uri(uri).map(|query| query.0).map_err(|error| Error::invalid(error.body_text()))
    }

    pub fn args(&self) -> Result<Option<Value>> {
        self.args.as_ref().map_or(Ok(None), |args| parse(args.as_bytes()))
    }
}

fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<Option<T>> {
    let json = Some(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
        .filter(|it| !it.trim_ascii().is_empty());
    json.map(serde_json::from_slice)
        .transpose()
        .map_err(|error| Error::invalid(format!("cannot read the JSON: {error}")))
}

pub fn operation(uri: &Uri) -> &str {
    uri.path().trim_start_matches("/v1/")
}

pub fn length(request: &Request) -> u64 {
    header(request, CONTENT_LENGTH).and_then(|length| length.parse().ok()).unwrap_or(0)
}

fn cut_off(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the request's body was cut off: {cause}"))
}

/// The arguments, and the input that follows them.
async fn read(request: Request, parameters: Parameters, limits: Limits) -> Result<(Option<Value>, Inputs)> {
    let has_lines = header(&request, CONTENT_TYPE).is_some_and(|kind| kind.starts_with(LINES));
    let mut body = request.into_body().into_data_stream();
    if has_lines {
        let reader = StreamReader::new(body.map_err(io::Error::other));
        let mut lines =
            FramedRead::new(reader, crate::socket::lines(limits.request_bytes())).map_err(move |error| {
                match error {
                    AnyDelimiterCodecError::MaxChunkLengthExceeded => limits.request_too_large(),
                    AnyDelimiterCodecError::Io(error) => cut_off(error),
                }
            });
        let args = match parameters.args {
            Some(_) => parameters.args()?,
            None => parse(&lines.try_next().await?.unwrap_or_default())?,
        };
        return Ok((args, lines.try_filter_map(|line| std::future::ready(parse(&line))).boxed()));
    }
    if parameters.args.is_some() {
        return Ok((parameters.args()?, body.map_ok(|data| Input::Data { data }).map_err(cut_off).boxed()));
    }
    let mut json = Vec::new();
    while let Some(chunk) = body.try_next().await.map_err(cut_off)? {
        if json.len() + chunk.len() > limits.request_bytes() {
            return Err(limits.request_too_large());
        }
        json.extend_from_slice(&chunk);
    }
    Ok((parse(&json)?, stream::empty().boxed()))
}

pub async fn call(State(Api { service, keys }): State<Api>, request: Request) -> Response {
    let limits = service.limits;
    let known = service.name(operation(request.uri()));
    let (name, parameters) = match known.and_then(|name| Ok((name, Parameters::of(request.uri())?))) {
        Ok(both) => both,
        Err(error) => {
            discard(request);
            return failure(error);
        }
    };
    let has_input =
        parameters.args.is_some() || header(&request, CONTENT_TYPE).is_some_and(|it| it.starts_with(LINES));
    if length(&request) > if has_input { limits.upload.0 } else { limits.request.0 } {
        service.metrics.refused("size");
        let error = if has_input { limits.upload_too_large() } else { limits.request_too_large() };
        return refuse(request, StatusCode::PAYLOAD_TOO_LARGE, error);
    }
    let accepted = header(&request, ACCEPT).unwrap_or_default();
    let streamed = [LINES, BYTES].into_iter().find(|kind| accepted.starts_with(kind));
    let key = header(&request, "idempotency-key").map(String::from);
    let (args, inputs) = match read(request, parameters, limits).await {
        Ok(both) => both,
        Err(error) if error.code == Code::LimitExceeded => {
            service.metrics.refused("size");
            return with_status(StatusCode::PAYLOAD_TOO_LARGE, &Down::reply(Value::Null, Err(error)));
        }
        Err(error) => return failure(error),
    };
    let order = service.understand(name, args);
    let answered = async {
        if let Some(key) = key {
            return Ok(whole(&Down::reply(Value::Null, keys.once(&service, &key, order?).await)));
        }
        let exchange = Exchange::start(&service, order?, inputs)?;
        Ok(match streamed {
            Some(kind) => exchange.stream(kind).await,
            None => whole(&exchange.gather().await),
        })
    };
    answered.await.unwrap_or_else(failure)
}

/// A call, and the task that feeds it.
pub struct Exchange {
    running: Running,
    feeder: JoinSet<Result<()>>,
}

impl Exchange {
    pub fn start(service: &Service, order: Order, mut inputs: Inputs) -> Result<Exchange> {
        // The job's stdin is not this caller's to close, unless it says so; and a hold lasts as long as its call.
        let mut ended = ["attach", "hold"].contains(&order.name);
        let (running, mut feeder) = (service.start(order)?, JoinSet::new());
        let intake = Arc::clone(&running.intake);
        feeder.spawn(async move {
            while let Some(input) = inputs.try_next().await? {
                ended |= input == Input::End;
                intake.send(input).await;
            }
            if !ended {
                intake.send(Input::End).await;
            }
            Ok(())
        });
        Ok(Exchange { running, feeder })
    }

    async fn next(&mut self) -> Step {
        loop {
            tokio::select! {
                step = self.running.next() => return step,
                Some(fed) = self.feeder.join_next() => if let Ok(Err(error)) = fed {
                    return Step::Reply(Err(error));
                },
            }
        }
    }

    /// The reply, with all events but those of progress.
    pub async fn gather(mut self) -> Down {
        let (mut events, mut size) = (Vec::new(), 0);
        let reply = loop {
            match self.next().await {
                Step::Reply(reply) => break reply,
                Step::Event(Event::Progress(_)) => {}
                Step::Event(event) => {
                    let mut down = Down::event(Value::Null, event);
                    size += down.bulk().map(|data| data.len() + 100).unwrap_or_else(|| down.line().len());
                    events.extend(down.event);
                }
            }
            if size > MAX_GATHERED {
                let error = Error::new(Code::LimitExceeded, "the call's events are too large for one answer");
                return Down::reply(
                    Value::Null,
                    Err(error.hint(format!("stream them, with `Accept: {LINES}`"))),
                );
            }
        };
        Down { events, ..Down::reply(Value::Null, reply) }
    }

    /// The next part of a streamed body, or else the reply.
    async fn part(&mut self, kind: &str) -> Result<Bytes, Result<Value>> {
        loop {
            match (tokio::time::timeout(HEARTBEAT, self.next()).await, kind) {
                (Ok(Step::Reply(reply)), _) => return Err(reply),
                (Ok(Step::Event(event)), LINES) => return Ok(Down::event(Value::Null, event).line().into()),
                (Err(_), LINES) => return Ok(Down::default().line().into()),
                (
                    Ok(Step::Event(Event::Data { data } | Event::Output { data, stream: Stdio::Stdout, .. })),
                    _,
                ) => {
                    return Ok(data);
                }
                _ => {}
            }
        }
    }

    /// A failure that comes first has its status. A later one is the last line, or cuts bytes off.
    async fn stream(mut self, kind: &'static str) -> Response {
        let last = move |reply: Result<Value>| match kind {
            LINES => Ok(Bytes::from(Down::reply(Value::Null, reply).line())),
            _ => reply.map(|_| Bytes::new()),
        };
        let (first, rest) = match self.part(kind).await {
            Ok(part) => (Ok(part), Some(self)),
            Err(Err(error)) => return failure(error),
            Err(reply) => (last(reply), None),
        };
        let rest = stream::unfold(rest, move |exchange| async move {
            let mut exchange = exchange?;
            Some(match exchange.part(kind).await {
                Ok(part) => (Ok(part), Some(exchange)),
                Err(reply) => (last(reply), None),
            })
        });
        let body = Body::from_stream(stream::iter([first]).chain(rest));
        ([(CONTENT_TYPE, kind), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response()
    }
}
