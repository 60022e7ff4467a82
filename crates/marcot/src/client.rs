//! Calls operations.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use marcot_api::{Error, Event, Input, Operation, Request, Result};
use marcot_engine::{Caller, Engine, Grant, Io};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::On;
#[cfg(feature = "cloud")]
use crate::fleet::Fleet;
use crate::remote::Remote;

/// Drives the sandboxes of one home, here, on a server or in a cloud. It is cheap to clone, and is used inside a tokio runtime.
#[derive(Clone)]
pub struct Client(Way);

#[derive(Clone)]
enum Way {
    Local(Engine),
    Remote(Arc<Remote>),
    #[cfg(feature = "cloud")]
    Fleet(Fleet),
}

impl Client {
    /// Drives the server that `MARCOT_HOST` names, with `MARCOT_TOKEN`, or the place that `MARCOT_ON` names.
    /// Without either it uses `MARCOT_HOME`, or else `marcot` in the XDG data directory.
    pub fn from_env() -> Result<Client> {
        match (std::env::var("MARCOT_HOST").ok().filter(|host| !host.is_empty()), On::from_env()?) {
            (Some(_), Some(_)) => Err(Error::invalid("MARCOT_HOST and MARCOT_ON are both set")
                .hint("unset one, or choose with --host or --on")),
            (Some(host), None) => Client::remote(&host, &std::env::var("MARCOT_TOKEN").unwrap_or_default()),
            (None, Some(on)) => Client::on(on, marcot_engine::default_home()?),
            (None, None) => Client::with_home(marcot_engine::default_home()?),
        }
    }

    /// Launches a marcot there for each sandbox. It connects at the first call.
    ///
    /// Images, imported files and the history that it has read are kept in a store of their own below `home`.
    #[cfg(feature = "cloud")]
    pub fn on(on: On, home: impl AsRef<Path>) -> Result<Client> {
        Ok(Client(Way::Fleet(Fleet::new(on, home.as_ref())?)))
    }

    /// Fails, since this build lacks the feature `cloud`.
    #[cfg(not(feature = "cloud"))]
    pub fn on(on: On, _home: impl AsRef<Path>) -> Result<Client> {
        let message = format!("this build of marcot cannot run sandboxes on {on}");
        Err(Error::new(marcot_api::Code::Unsupported, message).hint("build it with the feature `cloud`"))
    }

    #[cfg(feature = "cloud")]
    pub(crate) fn over(remote: Arc<Remote>) -> Client {
        Client(Way::Remote(remote))
    }

    /// Drives the marcot that `marcot serve --listen` offers at this URL. It connects at the first call.
    ///
    /// The paths of images, bundles and kernels are still this host's. Mounts and secret sources are the server's.
    pub fn remote(url: &str, token: &str) -> Result<Client> {
        Ok(Client(Way::Remote(Remote::new(url, token)?.into())))
    }

    /// Whether its sandboxes are on other hosts, whose files are not this program's.
    pub fn is_remote(&self) -> bool {
        !matches!(self.0, Way::Local(_))
    }

    /// A client for requests that others have written. They get nothing of the host but what is granted, and may
    /// give `-` for the file of an image or a bundle, to mean the call's own data.
    pub fn restricted(&self, grants: impl IntoIterator<Item = Grant>) -> Result<Client> {
        match &self.0 {
            Way::Local(engine) => Ok(Client(Way::Local(engine.restricted(grants.into_iter().collect())))),
            Way::Remote(_) => Err(Error::invalid("a remote client has the grants that its server gives it")),
            #[cfg(feature = "cloud")]
            Way::Fleet(fleet) => Ok(Client(Way::Fleet(fleet.restricted(grants.into_iter().collect())))),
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
        Call { caller, task: self.spawn(request, io), outcome: None, reply: PhantomData }
    }

    /// If this were generic or inlined, each crate that makes a call would compile the whole engine again.
    #[inline(never)]
    fn spawn(&self, request: Request, io: Io) -> JoinHandle<Result<serde_json::Value>> {
        match &self.0 {
            Way::Local(engine) => tokio::spawn(engine.clone().serve(request, io)),
            Way::Remote(remote) => tokio::spawn(remote.clone().perform(request, io)),
            #[cfg(feature = "cloud")]
            Way::Fleet(fleet) => tokio::spawn(fleet.clone().perform(request, io)),
        }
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
