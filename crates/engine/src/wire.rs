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

use bytes::buf::Chain;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use marcot_api::{Command, Event, Exec, Input, Request, Result, Update};
use marcot_backend::handover::Fd;
use marcot_secrets::Resolved;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::sandbox::Dir;

const MAX_PART: usize = 256 << 20;
const LENGTHS: usize = 8;
const READ_AHEAD: usize = 8 << 10;
/// How soon a peer is missed whose messages are not being read.
const PROBE: Duration = Duration::from_millis(250);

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
    /// Has the supervisor execute this program, if it runs a replaced one. Replies whether it has.
    Switch(PathBuf),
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

/// Receiving can be cancelled without loss.
pub(crate) struct Reader {
    socket: OwnedReadHalf,
    unread: BytesMut,
}

/// What a cancelled send leaves goes out before the next.
pub(crate) struct Writer {
    socket: OwnedWriteHalf,
    unsent: Chain<Bytes, Bytes>,
}

/// A connection on its way to the next program.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handover {
    socket: Fd,
    unread: Fd,
    unsent: Fd,
}

pub(crate) struct Connection {
    pub reader: Reader,
    pub writer: Writer,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Connection {
        // Fewer wake-ups for bulk data. The kernel caps it silently.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
        let (read, write) = socket.into_split();
        Connection {
            reader: Reader { socket: read, unread: BytesMut::new() },
            writer: Writer { socket: write, unsent: Bytes::new().chain(Bytes::new()) },
        }
    }

    pub fn hand_over(&self) -> io::Result<Handover> {
        let Connection { reader, writer: Writer { unsent, .. } } = self;
        Ok(Handover {
            socket: Fd::of(reader.socket.as_ref())?,
            unread: Fd::holding([&reader.unread[..]])?,
            unsent: Fd::holding([&unsent.first_ref()[..], unsent.last_ref()])?,
        })
    }

    pub fn adopt(Handover { socket, unread, unsent }: Handover) -> io::Result<Connection> {
        let mut connection = Connection::new(UnixStream::from_std(socket.take())?);
        connection.reader.unread = unread.content()?[..].into();
        *connection.writer.unsent.first_mut() = unsent.content()?.into();
        Ok(connection)
    }
}

/// A path to a sandbox's socket that fits in an address however long the home is, while the file is open.
pub(crate) fn socket_path(dir: &Dir) -> io::Result<(PathBuf, File)> {
    let dir = File::open(&dir.0)?;
    Ok((format!("/proc/self/fd/{}/socket", dir.as_raw_fd()).into(), dir))
}

impl Writer {
    pub async fn send(&mut self, message: Message) -> io::Result<()> {
        self.queue(message)?;
        self.flush().await
    }

    pub fn queue(&mut self, mut message: Message) -> io::Result<()> {
        let data = message.data().map(std::mem::take).unwrap_or_default();
        let json = serde_json::to_vec(&message)?;
        let length = |length| u32::try_from(length).ok().filter(|_| length <= MAX_PART);
        let lengths = length(json.len()).zip(length(data.len())).ok_or(io::ErrorKind::ArgumentListTooLong)?;
        let mut head = Vec::with_capacity(self.unsent.remaining() + LENGTHS + json.len());
        head.put(&mut self.unsent);
        head.put_u32_le(lengths.0);
        head.put_u32_le(lengths.1);
        head.extend(json);
        self.unsent = Bytes::from(head).chain(data);
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all_buf(&mut self.unsent).await
    }
}

impl Reader {
    pub async fn receive(&mut self) -> io::Result<Message> {
        self.fill(LENGTHS).await?;
        let mut lengths = &self.unread[..];
        let (json, data) = (lengths.get_u32_le() as usize, lengths.get_u32_le() as usize);
        if json.max(data) > MAX_PART {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.fill(LENGTHS + json + data).await?;
        let mut message: Message = serde_json::from_slice(&self.unread.split_to(LENGTHS + json)[LENGTHS..])?;
        let data = self.unread.split_to(data).freeze();
        if let Some(field) = message.data() {
            *field = data;
        }
        Ok(message)
    }

    async fn fill(&mut self, length: usize) -> io::Result<()> {
        while let Some(missing @ 1..) = length.checked_sub(self.unread.len()) {
            if self.unread.capacity() < length {
                // A buffer of its own for each large message, so that its data is never copied.
                let old =
                    std::mem::replace(&mut self.unread, BytesMut::with_capacity(length.max(READ_AHEAD)));
                self.unread.put(old);
            }
            if self.socket.read_buf(&mut (&mut self.unread).limit(missing.max(READ_AHEAD))).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// Drops all that comes, until the peer has gone.
    pub async fn until_closed(&mut self) -> io::Error {
        loop {
            if let Err(error) = self.receive().await {
                return error;
            }
        }
    }

    /// Waits until the peer has gone, and reads nothing.
    pub async fn hung_up(&self) -> io::Error {
        loop {
            tokio::time::sleep(PROBE).await;
            if self.socket.ready(Interest::READABLE).await.map_or(true, |it| it.is_read_closed()) {
                return io::ErrorKind::UnexpectedEof.into();
            }
        }
    }
}

/// A reply as its type.
pub(crate) fn typed<T: DeserializeOwned>(reply: serde_json::Value) -> Result<T> {
    serde_json::from_value(reply).map_err(marcot_api::Error::internal)
}
