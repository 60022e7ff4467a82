//! Calls operations.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use marcot_api::{Error, Event, Input, Operation, Request, Result};
use marcot_engine::{Caller, Engine, Grant, Io};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::remote::Remote;

/// Drives the sandboxes of one home, here or on a server. It is cheap to clone, and is used inside a tokio runtime.
#[derive(Clone)]
pub struct Client(Way);

#[derive(Clone)]
enum Way {
    Local(Engine),
    Remote(Arc<Remote>),
}

impl Client {
    /// Drives the server that `MARCOT_HOST` names, with `MARCOT_TOKEN`. Without one it uses `MARCOT_HOME`, or
    /// else `marcot` in the XDG data directory.
    pub fn from_env() -> Result<Client> {
        match std::env::var("MARCOT_HOST").ok().filter(|host| !host.is_empty()) {
            Some(host) => Client::remote(&host, &std::env::var("MARCOT_TOKEN").unwrap_or_default()),
            None => Client::with_home(marcot_engine::default_home()?),
        }
    }

    /// Drives the marcot that `marcot serve --listen` offers at this URL. It connects at the first call.
    ///
    /// The paths of images, bundles and kernels are still this host's. Mounts and secret sources are the server's.
    pub fn remote(url: &str, token: &str) -> Result<Client> {
        Ok(Client(Way::Remote(Remote::new(url, token)?.into())))
    }

    /// Whether its sandboxes are on a server, whose files are not this program's.
    pub fn is_remote(&self) -> bool {
        matches!(self.0, Way::Remote(_))
    }

    /// A client for requests that others have written. They get nothing of the host but what is granted, and may
    /// give `-` for the file of an image or a bundle, to mean the call's own data.
    pub fn restricted(&self, grants: impl IntoIterator<Item = Grant>) -> Result<Client> {
        match &self.0 {
            Way::Local(engine) => Ok(Client(Way::Local(engine.restricted(grants.into_iter().collect())))),
            Way::Remote(_) => Err(Error::invalid("a remote client has the grants that its server gives it")),
        }
    }

    /// Keeps all state in this directory, which is made on first use.
    pub fn with_home(home: impl AsRef<Path>) -> Result<Client> {
        Ok(Client(Way::Local(Engine::new(home.as_ref())?)))
    }

    /// Starts an operation whose input or events matter.
    pub fn call<O: Operation>(&self, operation: O) -> Call<O::Reply> {
        self.start(operation.into())
    }

    /// Starts an operation that is not known until run time. Its reply is left as JSON.
    pub fn call_any(&self, request: Request) -> Call<serde_json::Value> {
        self.start(request)
    }

    fn start<R>(&self, request: Request) -> Call<R> {
        let (io, caller) = Io::pair();
        let task = match &self.0 {
            Way::Local(engine) => tokio::spawn(engine.clone().serve(request, io)),
            Way::Remote(remote) => tokio::spawn(remote.clone().perform(request, io)),
        };
        Call { caller, task, outcome: None, reply: PhantomData }
    }

    /// Performs an operation with no input, and drops its events.
    pub async fn send<O: Operation>(&self, operation: O) -> Result<O::Reply> {
        self.call(operation).reply().await
    }
}

/// A running operation. Dropping it is like a client's going away: a job runs on, an upload is abandoned.
pub struct Call<R> {
    caller: Caller,
    task: JoinHandle<Result<serde_json::Value>>,
    outcome: Option<Result<serde_json::Value>>,
    reply: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Call<R> {
    /// Where the operation's input goes.
    pub fn input(&self) -> mpsc::Sender<Input> {
        self.caller.input.clone()
    }

    /// The next event, or `None` once only the reply is left. It can be cancelled without loss.
    pub async fn event(&mut self) -> Option<Event> {
        if self.outcome.is_none() {
            let joined = tokio::select! {
                biased;
                Some(event) = self.caller.events.next() => return Some(event),
                joined = &mut self.task => joined,
            };
            self.outcome = Some(joined.unwrap_or_else(|error| Err(Error::internal(error))));
            self.caller.events.close();
        }
        self.caller.events.next().await
    }

    /// Waits for the reply, dropping the events that are left.
    pub async fn reply(mut self) -> Result<R> {
        loop {
            while self.event().await.is_some() {}
            if let Some(outcome) = self.outcome.take() {
                return serde_json::from_value(outcome?).map_err(Error::internal);
            }
        }
    }
}

impl<R> Drop for Call<R> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
