//! Starts calls by name, within the limits, and counts them. Every transport goes through here.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use marcot::api::{self, Backend, Code, Error, Event, Input, Request, Result, Run, Started};
use marcot::{Call, Client};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc};

use crate::Config;
use crate::limits::{Gate, Limits, Place};
use crate::metrics::Metrics;

#[derive(Clone)]
pub struct Service {
    pub client: Client,
    pub limits: Limits,
    pub gate: Arc<Gate>,
    pub metrics: Arc<Metrics>,
    backend: Option<Backend>,
    names: Arc<[&'static str]>,
}

/// A request that has been understood.
pub struct Order {
    pub name: &'static str,
    pub request: Request,
}

impl Service {
    pub fn new(client: Client, config: &Config) -> Service {
        let names = api::operation::describe(&mut Default::default()).iter().map(|it| it.name).collect();
        let (limits, backend) = (config.limits, config.backend);
        Service { client, limits, gate: Gate::new(limits).into(), metrics: Arc::default(), backend, names }
    }

    /// With the same limits and counters.
    pub fn for_client(&self, client: Client) -> Service {
        Service { client, ..self.clone() }
    }

    pub fn name(&self, name: &str) -> Result<&'static str> {
        self.names.iter().copied().find(|known| *known == name).ok_or_else(|| {
            Error::new(Code::NotFound, format!("there is no operation `{name:.100}`"))
                .hint("`marcot manifest` and /v1/openapi.json list them")
        })
    }

    pub fn understand(&self, name: &str, args: Option<Value>) -> Result<Order> {
        let (name, args) = (self.name(name)?, args.unwrap_or_else(|| json!({})));
        let wrong = |problem: String| {
            let hint = format!("`marcot manifest` and /v1/openapi.json have the arguments of `{name}`");
            not_started(name, Error::invalid(problem).hint(hint))
        };
        if !args.is_object() {
            return Err(wrong("the arguments are not a JSON object".into()));
        }
        // With the name first, serde reads the arguments in place, and so can say where a fault is.
        let fields = [("op", Value::from(name)), ("args", args)].into_iter();
        let mut request = serde_path_to_error::deserialize(serde::de::value::MapDeserializer::new(fields))
            .map_err(|error| wrong(error.to_string()))?;
        if let Request::Create(create) | Request::Run(Run { create, .. }) = &mut request {
            create.options.backend = create.options.backend.or(self.backend);
        }
        Ok(Order { name, request })
    }

    pub fn start(&self, Order { name, request }: Order) -> Result<Running> {
        let place = self.gate.admit().inspect_err(|_| self.metrics.refused("limit"));
        let _place = place.map_err(|error| not_started(name, error))?;
        let call = self.client.call_any(request);
        let intake =
            Intake { input: call.input(), limits: self.limits, taken: 0.into(), full: Notify::new() };
        let tally = Tally {
            name,
            metrics: self.metrics.clone(),
            since: Instant::now(),
            failure: Some(Code::Interrupted),
        };
        Ok(Running { call: Some(call), intake: intake.into(), tally, _place })
    }
}

fn not_started(name: &str, error: Error) -> Error {
    if ["run", "exec"].contains(&name) { error.started(Started::No) } else { error }
}

/// Where a call's input goes.
pub struct Intake {
    input: mpsc::Sender<Input>,
    limits: Limits,
    taken: AtomicU64,
    full: Notify,
}

impl Intake {
    /// Waits while the operation is behind. Past the limit the call fails, and what follows is dropped.
    pub async fn send(&self, input: Input) {
        let length = if let Input::Data { data } = &input { data.len() as u64 } else { 0 };
        if self.taken.fetch_add(length, Ordering::Relaxed) + length > self.limits.upload.0 {
            return self.full.notify_one();
        }
        // An operation may end before its input does.
        let _ = self.input.send(input).await;
    }
}

/// Counts a call when it is dropped, however it ended.
struct Tally {
    name: &'static str,
    metrics: Arc<Metrics>,
    since: Instant,
    failure: Option<Code>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.metrics.ended(self.name, self.failure, self.since.elapsed());
    }
}

pub struct Running {
    call: Option<Call<Value>>,
    pub intake: Arc<Intake>,
    tally: Tally,
    _place: Place,
}

#[allow(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Step {
    Event(Event),
    Reply(Result<Value>),
}

impl Running {
    /// It can be cancelled without loss. Nothing follows the reply.
    pub async fn next(&mut self) -> Step {
        let Some(call) = &mut self.call else { return std::future::pending().await };
        let reply = tokio::select! {
            event = call.event() => match event {
                Some(event) => return Step::Event(event),
                None => None,
            },
            () = self.intake.full.notified() => Some(Err(self.intake.limits.upload_too_large())),
        };
        let call = self.call.take().expect("it was there just now");
        let reply = match reply {
            Some(reply) => reply,
            // With no event left it is ready at once, which spares this a point of cancellation.
            None => tokio::task::unconstrained(call.reply()).await,
        };
        self.tally.failure = reply.as_ref().err().map(|error| error.code);
        Step::Reply(reply)
    }
}
