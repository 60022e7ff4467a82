//! What a client needs of an engine that launches marcots. Everything that is said to a marcot is the client's.

use async_trait::async_trait;
use marcot_api::{Backend, Code, Error, Options, Reporter, Request, Result};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};

/// What holds for all stations of a place.
#[derive(Clone, Debug)]
pub struct Terms {
    /// Where they share history, as they name it.
    pub remote: String,
    /// For sandboxes that name none.
    pub backend: Backend,
    /// The place itself holds a station to `cpus`, `memory` and `disk`, so `namespace` is not asked to.
    pub confines: bool,
    /// Whether [`Place::suspend`] works. Otherwise that is left to the station's backend.
    pub suspends: bool,
}

/// The order for a station.
#[derive(Clone)]
pub struct Launch {
    /// The sandbox's, which is a valid one.
    pub name: String,
    /// For its marcot's API.
    pub token: String,
    /// The sandbox's, with the backend set, and without the values of secrets.
    pub options: Options,
    /// The first [`Station::note`].
    pub note: String,
}

/// A marcot that was launched for one sandbox. Its record outlives the machine that it runs on.
#[derive(Clone)]
pub struct Station {
    pub name: String,
    /// Tells it from earlier and later stations of the same name. It stays when the machine is replaced.
    pub id: String,
    /// Names the machine, and so changes whenever the marcot's home has been lost.
    pub life: String,
    pub token: String,
    pub phase: Phase,
    /// What clients keep with the record: some kilobytes of text, which the place does not read.
    pub note: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Running,
    Suspended,
    /// It has no machine that runs, for this reason.
    Down(String),
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// The way to a station's HTTP port, for one connection.
#[derive(Default)]
pub struct Door {
    /// `http://HOST[:PORT]` or `https://HOST[:PORT]`.
    pub url: String,
    /// Added to the WebSocket's handshake, beside the station's token. Subprotocols go in `sec-websocket-protocol`.
    pub headers: Vec<(&'static str, String)>,
    /// A connection that is already open, in place of one to `url`.
    pub stream: Option<Box<dyn Stream>>,
}

/// An engine that launches marcots and keeps the record of them. Any number of clients may use it at once.
#[async_trait]
pub trait Place: Send + Sync {
    async fn terms(&self) -> Result<Terms>;

    /// Records a station, and returns once its marcot answers. A name that is taken is `already_exists`. A failure
    /// leaves nothing, and what a caller leaves by dying must go by itself.
    async fn launch(&self, launch: Launch, report: &Reporter) -> Result<Station>;

    async fn find(&self, name: &str) -> Result<Option<Station>>;

    async fn list(&self) -> Result<Vec<Station>>;

    /// Replaces the note. A station that is `lasting` must keep its record when its machine is lost.
    async fn annotate(&self, station: &Station, note: &str, lasting: bool) -> Result<()>;

    /// Returns once a station that was not running answers: resumed, or on a new machine with an empty home.
    async fn wake(&self, station: &Station, report: &Reporter) -> Result<Station>;

    /// Asked anew for each connection.
    async fn door(&self, station: &Station) -> Result<Door>;

    /// Ends its machine and deletes its record, unless that is gone or is by now another station's.
    async fn remove(&self, station: &Station) -> Result<()>;

    /// Freezes its machine, with all processes.
    async fn suspend(&self, station: &Station) -> Result<()> {
        Err(Error::new(Code::Unsupported, format!("{} cannot be suspended here", station.name)))
    }

    /// Runs beside each call to a station, to keep that alive. If it returns, the call ends with that error.
    async fn attend(&self, _station: &Station) -> Error {
        std::future::pending().await
    }

    /// Is offered each request first, once grants are checked, and performs those that are the place's own.
    async fn perform(&self, _request: &Request, _report: &Reporter) -> Option<Result<Value>> {
        None
    }
}
