//! Drives marcots that a [`Place`] launches, one for each sandbox.
//!
//! The place keeps the record of these stations, and a remote carries history between them, so a client holds
//! nothing that another needs. What needs no sandbox is done in the workshop, a home of the client's own.

mod carry;
mod launch;
mod note;
mod references;
mod route;
mod stations;
mod tether;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::future::BoxFuture;
use marcot_api::{Error, Event, Operation, Request, Result, SecretValues, Started};
use marcot_cloud::{Place, Terms};
use marcot_engine::{Engine, Grant, Io};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{OnceCell, mpsc};

use self::stations::Visit;
use crate::remote::{runs_command, typed};
use crate::{Client, On};

#[derive(Clone)]
pub(crate) struct Fleet {
    shared: Arc<Shared>,
    /// The workshop, within the caller's grants.
    engine: Engine,
}

struct Shared {
    on: On,
    place: OnceCell<Arc<dyn Place>>,
    terms: OnceCell<Terms>,
    /// For the steps that the fleet takes by itself.
    workshop: Client,
    /// The stations that were used a moment ago, by name.
    visits: Mutex<HashMap<String, Visit>>,
    /// By name.
    memories: Mutex<HashMap<String, Memory>>,
}

/// What only this process knows of a station.
#[derive(Clone, Default)]
struct Memory {
    station: String,
    /// No record may hold them.
    secrets: SecretValues,
    /// This process keeps its sandbox's hold up.
    holds: bool,
    /// Those of its last `apply.ls`, by which `apply.read` finds it.
    trees: [String; 2],
}

async fn open(on: On) -> Result<Arc<dyn Place>> {
    Ok(match on {
        On::Kubernetes => Arc::new(marcot_cloud::Kubernetes::open().await?),
        On::Lambda => Arc::new(marcot_cloud::Lambda::open().await?),
    })
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics with it")
}

fn json(reply: impl Serialize) -> Result<Value> {
    serde_json::to_value(reply).map_err(Error::internal)
}

/// For a step of a larger operation, which has no input.
fn step(io: &Io) -> Io {
    Io { input: mpsc::channel(1).1, events: io.events.clone() }
}

fn notice(io: &Io, message: String) {
    io.events.reporter()(Event::Notice { message });
}

/// Performs a step, and passes on its notices and progress.
async fn ask<O: Operation>(client: &Client, request: O, io: &Io) -> Result<O::Reply> {
    let mut call = client.call(request);
    while let Some(event) = call.event().await {
        io.events.reporter()(event);
    }
    call.reply().await
}

impl Fleet {
    pub fn new(on: On, home: &Path) -> Result<Fleet> {
        let home = home.join("on").join(on.to_string());
        let (place, terms, visits, memories) = Default::default();
        let shared = Shared { on, place, terms, workshop: Client::with_home(&home)?, visits, memories };
        Ok(Fleet { shared: shared.into(), engine: Engine::new(&home)? })
    }

    pub fn restricted(&self, grants: Vec<Grant>) -> Fleet {
        Fleet { shared: self.shared.clone(), engine: self.engine.restricted(grants) }
    }

    pub fn perform(self, request: Request, io: Io) -> BoxFuture<'static, Result<Value>> {
        Box::pin(async move {
            let runs_command = runs_command(&request);
            // A station's own errors have said already whether the command ran.
            let reply = self.route(request, io).await;
            reply.map_err(|error| if runs_command { error.started(Started::No) } else { error })
        })
    }

    async fn place(&self) -> Result<&Arc<dyn Place>> {
        self.shared.place.get_or_try_init(|| open(self.shared.on)).await
    }

    async fn terms(&self) -> Result<&Terms> {
        self.shared.terms.get_or_try_init(|| async { self.place().await?.terms().await }).await
    }

    /// Reads or changes what this process knows of a station.
    fn memory<T>(&self, station: &marcot_cloud::Station, work: impl FnOnce(&mut Memory) -> T) -> T {
        let mut memories = locked(&self.shared.memories);
        let known = memories.remove(&station.name).filter(|it| it.station == station.id);
        let mut memory = known.unwrap_or_else(|| Memory { station: station.id.clone(), ..Memory::default() });
        let result = work(&mut memory);
        if memory.holds || !memory.secrets.is_empty() || !memory.trees[0].is_empty() {
            memories.insert(station.name.clone(), memory);
        }
        result
    }
}
