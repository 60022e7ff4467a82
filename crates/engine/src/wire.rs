//! What a client and a supervisor say to each other over a Unix socket.
//!
//! A connection carries one call: an [`Order`], then inputs one way and events the other, then the reply.
//! A message is two lengths (`u32`, little-endian), that much JSON, and that many bytes of data, which
//! belong in the message's `data` field and are thus spared base64.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use marcot_api::{Command, Event, Exec, Input, Request, Result, Update};
use marcot_secrets::Resolved;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::sandbox::Dir;

const MAX_PART: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "there is one for each call")]
pub(crate) enum Order {
    Api(Request),
    /// The command of `run`. With `remove`, the sandbox goes when it ends.
    Main {
        exec: Exec,
        remove: bool,
    },
    /// Starts the command of `supervise`, or else that of `run`, unless it runs, or has ended and is not wanted `anew`.
    EnsureMain {
        command: Option<Command>,
        anew: bool,
    },
    /// Fails if the sandbox is unhealthy.
    Probe(Probe),
    /// Makes the head hold all that is in the guest, for a fork; replies with its id.
    Capture {
        machine: bool,
    },
    /// Captures a quarantine's evidence, in a visit.
    Evidence,
    /// Replies with the connections that are in no log yet.
    OpenConnections,
    /// An update, with the values of the secrets that it names.
    Update(Update, Vec<Resolved>),
    /// Replies with the values that callers have supplied.
    HeldSecrets,
    /// The first call on the tether, the socket that a supervisor is born with. If the tether closes
    /// before `Keep`, a disposable sandbox is removed.
    Boot(Vec<Resolved>),
    /// The second call on the tether: the sandbox outlives its maker, though it may stay disposable.
    Keep {
        disposable: bool,
    },
    /// In place of `Boot`: starts a stopped guest for this one order, which nobody else can reach.
    Visit(Box<Order>),
}

/// A health check.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub line: Option<String>,
    pub port: Option<u16>,
    pub limit: Duration,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    Order(Box<Order>),
    Input(Input),
    Event(Event),
    Reply(Result<serde_json::Value>),
}

impl Message {
    fn data(&mut self) -> Option<&mut Bytes> {
        match self {
            Message::Input(Input::Data { data })
            | Message::Event(Event::Output { data, .. } | Event::Data { data }) => Some(data),
            _ => None,
        }
    }
}

pub(crate) struct Reader(BufReader<OwnedReadHalf>);

pub(crate) struct Writer(OwnedWriteHalf);

pub(crate) struct Connection {
    pub reader: Reader,
    pub writer: Writer,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Connection {
        // Fewer wake-ups for bulk data. The kernel caps it silently.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
        let (read, write) = socket.into_split();
        Connection { reader: Reader(BufReader::new(read)), writer: Writer(write) }
    }
}

/// A path to a sandbox's socket that fits in an address however long the home is, while the file is open.
pub(crate) fn socket_path(dir: &Dir) -> io::Result<(PathBuf, File)> {
    let dir = File::open(&dir.0)?;
    Ok((format!("/proc/self/fd/{}/socket", dir.as_raw_fd()).into(), dir))
}

impl Writer {
    pub async fn send(&mut self, mut message: Message) -> io::Result<()> {
        let data = message.data().map(std::mem::take).unwrap_or_default();
        let json = serde_json::to_vec(&message)?;
        let mut lengths = Vec::new();
        for length in [json.len(), data.len()] {
            let length = u32::try_from(length).ok().filter(|_| length <= MAX_PART);
            lengths.put_u32_le(length.ok_or(io::ErrorKind::ArgumentListTooLong)?);
        }
        self.0.write_all_buf(&mut Buf::chain(&lengths[..], &json[..]).chain(data)).await
    }
}

impl Reader {
    /// It cannot be cancelled without losing the connection.
    pub async fn receive(&mut self) -> io::Result<Message> {
        let (json, data) = (self.0.read_u32_le().await?, self.0.read_u32_le().await?);
        let mut message: Message = serde_json::from_slice(&self.part(json).await?)?;
        let data = self.part(data).await?;
        if let Some(field) = message.data() {
            *field = data.into();
        }
        Ok(message)
    }

    async fn part(&mut self, length: u32) -> io::Result<Vec<u8>> {
        let length =
            Some(length as usize).filter(|length| *length <= MAX_PART).ok_or(io::ErrorKind::InvalidData)?;
        let mut part = Vec::with_capacity(length).limit(length);
        while part.has_remaining_mut() {
            if self.0.read_buf(&mut part).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(part.into_inner())
    }
}

/// A reply as its type.
pub(crate) fn typed<T: DeserializeOwned>(reply: serde_json::Value) -> Result<T> {
    serde_json::from_value(reply).map_err(marcot_api::Error::internal)
}
