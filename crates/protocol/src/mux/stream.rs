//! The two halves of a stream. Their futures need no runtime, so a thread can drive them with `pollster`.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, mpsc};

use super::MAX_MESSAGE;
use super::link::{Link, WINDOW, cost};
use crate::frame::{Frame, Kind, MAX_PAYLOAD, violation};

#[derive(Clone)]
pub(super) struct Address {
    pub link: Arc<Link>,
    pub epoch: u64,
    pub id: u32,
}

impl Address {
    fn send(&self, kind: Kind, payload: Bytes) {
        self.link.send(self.epoch, Frame { kind, stream: self.id, payload });
    }
}

pub struct Stream {
    pub tx: Sender,
    pub rx: Receiver,
}

impl Stream {
    pub(super) fn new(
        address: Address,
        credit: Arc<Semaphore>,
        frames: mpsc::UnboundedReceiver<Frame>,
        taken: u32,
    ) -> Stream {
        Stream {
            tx: Sender { address: address.clone(), credit },
            rx: Receiver { address, frames, taken, parts: Vec::new(), ended: false },
        }
    }
}

/// What a stream carries, in the order in which it was sent.
#[derive(Debug, PartialEq)]
pub enum Item<M> {
    Message(M),
    Data(Bytes),
    /// Data on a second lane: a command's stderr.
    Aside(Bytes),
}

/// The sending half. Dropping it ends the stream for the peer's reader.
///
/// A send waits for credit. If it is cancelled, an item that fits one frame is sent whole or not at all.
pub struct Sender {
    address: Address,
    credit: Arc<Semaphore>,
}

impl Sender {
    /// The stream's number on its channel.
    pub fn id(&self) -> u32 {
        self.address.id
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let encoded = postcard::to_stdvec(message).map_err(io::Error::other)?;
        if encoded.len() > MAX_MESSAGE {
            let text = format!("a message of {} bytes is above the limit of {MAX_MESSAGE}", encoded.len());
            return Err(io::Error::new(io::ErrorKind::ArgumentListTooLong, text));
        }
        self.split(Kind::Part, Kind::Message, encoded.into()).await
    }

    pub async fn data(&mut self, data: Bytes) -> io::Result<()> {
        self.split(Kind::Data, Kind::Data, data).await
    }

    pub async fn aside(&mut self, data: Bytes) -> io::Result<()> {
        self.split(Kind::Aside, Kind::Aside, data).await
    }

    /// Whether the peer has dropped its receiver, or the channel or epoch is lost.
    pub fn is_closed(&self) -> bool {
        self.credit.is_closed()
    }

    /// Waits until [`Sender::is_closed`]. It can be cancelled.
    pub async fn closed(&mut self) {
        // There is never this much credit, so only closing ends the wait.
        let _ = self.credit.acquire_many(cost(WINDOW)).await;
    }

    async fn split(&mut self, early: Kind, last: Kind, mut bytes: Bytes) -> io::Result<()> {
        while bytes.len() > MAX_PAYLOAD {
            self.frame(early, bytes.split_to(MAX_PAYLOAD)).await?;
        }
        self.frame(last, bytes).await
    }

    async fn frame(&mut self, kind: Kind, payload: Bytes) -> io::Result<()> {
        let credit = self.credit.acquire_many(cost(payload.len())).await;
        credit.map_err(|_| self.address.link.broken())?.forget();
        self.address.send(kind, payload);
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.address.send(Kind::End, Bytes::new());
    }
}

/// The receiving half. Dropping it makes the peer's sends fail. Receiving can be cancelled without loss.
pub struct Receiver {
    address: Address,
    frames: mpsc::UnboundedReceiver<Frame>,
    /// What has been read but not yet given back as credit.
    taken: u32,
    parts: Vec<u8>,
    ended: bool,
}

impl Receiver {
    /// The next item, or `None` once the peer has dropped its sender. A lost channel or epoch is an error.
    pub async fn next<M: DeserializeOwned>(&mut self) -> io::Result<Option<Item<M>>> {
        while !self.ended {
            let frame = self.frames.recv().await.ok_or_else(|| self.address.link.broken())?;
            // A stream has no `Hold` but a mark.
            if let Kind::End | Kind::Hold = frame.kind {
                self.ended = frame.kind == Kind::End;
                continue;
            }
            self.taken += cost(frame.payload.len());
            if self.taken as usize >= WINDOW / 4 {
                let credit = std::mem::take(&mut self.taken).to_le_bytes();
                self.address.send(Kind::Credit, Bytes::copy_from_slice(&credit));
            }
            match frame.kind {
                Kind::Data => return Ok(Some(Item::Data(frame.payload))),
                Kind::Aside => return Ok(Some(Item::Aside(frame.payload))),
                _ if self.parts.len() + frame.payload.len() > MAX_MESSAGE => {
                    return Err(violation("a message above the limit"));
                }
                _ => self.parts.extend_from_slice(&frame.payload),
            }
            if frame.kind == Kind::Message {
                let message = postcard::from_bytes(&std::mem::take(&mut self.parts)).map_err(violation)?;
                return Ok(Some(Item::Message(message)));
            }
        }
        Ok(None)
    }

    /// The next item, which must be a message.
    pub async fn message<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        match self.next().await? {
            Some(Item::Message(message)) => Ok(message),
            Some(_) => Err(violation("data in place of a message")),
            None => Err(violation("a stream ended before its answer")),
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.address.send(Kind::Stop, Bytes::new());
    }
}
