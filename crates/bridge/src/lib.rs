//! The client as other languages use it: an operation is started by name with JSON, takes input, and gives
//! events with their binary data unencoded. The Python and Node SDKs share all that is here.
//!
//! The work runs on this crate's own threads, and its futures need no runtime.

mod call;
mod local;

use std::sync::{Arc, LazyLock};

use marcot::api::{Code, Error, Request, Result};
pub use marcot::use_program;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;

use self::call::Line;
pub use self::call::{Call, Item};
pub use self::local::schemas;

/// With the process that it belongs to.
static RUNTIME: LazyLock<Result<(u32, Runtime)>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(threads).thread_name("marcot").thread_stack_size(8 << 20).enable_all();
    Ok((std::process::id(), builder.build()?))
});

fn runtime() -> Result<&'static Runtime> {
    match RUNTIME.as_ref().map_err(Error::clone)? {
        (process, runtime) if *process == std::process::id() => Ok(runtime),
        // Neither threads nor an open catalog survive a fork.
        _ => Err(Error::new(Code::Unsupported, "this process was forked from one that had used marcot")
            .hint("start workers with multiprocessing's `spawn` or `forkserver` method, or use threads")),
    }
}

/// Names the field that is wrong.
fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        let cause = Error::invalid(cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause));
        match path.trim_start_matches("args").trim_start_matches('.') {
            "" => cause,
            field => cause.context(field),
        }
    })
}

/// A client, with the hold on the sandboxes that it has made.
#[derive(Clone)]
pub struct Client {
    /// A failure to open it is the outcome of every call.
    client: Result<marcot::Client>,
    hold: Arc<Mutex<Option<marcot::Holder>>>,
}

impl Client {
    /// With no `home`, `host` or `on`, the environment decides.
    pub fn new(home: Option<&str>, host: Option<&str>, token: Option<&str>, on: Option<&str>) -> Client {
        let in_cloud = |on: &str| {
            marcot::Client::on(on.parse()?, home.map_or_else(marcot::default_home, |home| Ok(home.into()))?)
        };
        let client = match (home, host, token, on) {
            (_, None, None, Some(on)) => in_cloud(on),
            (None, None, None, None) => marcot::Client::from_env(),
            (Some(home), None, None, None) => marcot::Client::with_home(home),
            (None, Some(host), Some(token), None) => marcot::Client::remote(host, token),
            (None, Some(host), None, None) => {
                marcot::Client::remote(host, &std::env::var("MARCOT_TOKEN").unwrap_or_default())
            }
            _ => Err(Error::invalid(
                "give a client either a host with its token, or else a home, `on`, or both",
            )),
        };
        Client { client, hold: Arc::default() }
    }

    /// Starts an operation of [`schemas`], or `close`, which ends the hold.
    pub fn start(&self, operation: String, arguments: String) -> Call {
        let (call, mut line) = Call::new();
        let this = self.clone();
        match runtime() {
            Ok(runtime) => drop(runtime.spawn(async move {
                let outcome = this.perform(&operation, arguments, &mut line).await;
                line.finish(outcome);
            })),
            Err(error) => line.finish(Err(error)),
        }
        call
    }

    async fn perform(&self, operation: &str, mut arguments: String, line: &mut Line) -> Result<Value> {
        let client = self.client.as_ref().map_err(Error::clone)?;
        if operation == "close" {
            if let Some(holder) = self.hold.lock().await.take() {
                holder.end().await;
            }
            return Ok(json!({}));
        }
        if matches!(operation, "create" | "fork") {
            let mut fields: Map<String, Value> = parse(&arguments)?;
            if fields.remove("detach") != Some(true.into()) {
                let hold = line.unless_left(self.hold(client)).await?;
                let create = fields.get_mut("create").and_then(Value::as_object_mut);
                match create {
                    Some(create) => create.insert("hold".into(), hold.into()),
                    None => fields.insert("hold".into(), hold.into()),
                };
            }
            arguments = Value::from(fields).to_string();
        }
        if let Some(work) = local::start(client, operation, &arguments, line.reporter()) {
            return line.unless_left(work).await;
        }
        let request: Request = parse(&format!(r#"{{"op":{},"args":{arguments}}}"#, json!(operation)))?;
        line.carry(client, request).await
    }

    async fn hold(&self, client: &marcot::Client) -> Result<String> {
        let mut slot = self.hold.lock().await;
        if let Some(holder) = slot.as_ref().filter(|holder| !holder.has_ended()) {
            return Ok(holder.id().into());
        }
        // Its sandboxes are to last as long as the program, even if nothing refers to this client.
        std::mem::forget(self.hold.clone());
        Ok(slot.insert(client.hold().await?).id().into())
    }
}
