//! A TCP connection with the guest, as a task uses it.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::lock;
use crate::stack::{Connection, Id, Stack};
use crate::tcp::{Ending, Phase};

/// Dropping it is like `close`: what was written is still delivered.
pub struct GuestStream {
    stack: Arc<Mutex<Stack>>,
    pub id: Id,
    /// Taken from the connection, and used up to `at`.
    held: Vec<u8>,
    at: usize,
}

fn reset<T>() -> Poll<io::Result<T>> {
    Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
}

impl GuestStream {
    pub fn new(stack: &Arc<Mutex<Stack>>, id: Id) -> GuestStream {
        GuestStream { stack: stack.clone(), id, held: Vec::new(), at: 0 }
    }

    /// Begins a connection to a port of the guest.
    pub fn call(stack: &Arc<Mutex<Stack>>, from: IpAddr, port: u16) -> Option<GuestStream> {
        let id = lock(stack).call(from, port)?;
        Some(GuestStream::new(stack, id))
    }

    fn change(&self, change: impl FnOnce(&mut Connection)) {
        lock(&self.stack).change(self.id, change);
    }

    /// Waits for an event that `check` has an answer to.
    fn poll_until<T>(
        &self,
        cx: &Context,
        check: impl FnOnce(&Connection, usize) -> Option<T>,
    ) -> Poll<io::Result<T>> {
        let mut stack = lock(&self.stack);
        let limit = stack.limit();
        let Some(connection) = stack.get(self.id).filter(|it| it.tcp.phase != Phase::Reset) else {
            return reset();
        };
        check(connection, limit).map(Ok).map_or_else(
            || {
                connection.writer = Some(cx.waker().clone());
                Poll::Pending
            },
            Poll::Ready,
        )
    }

    /// Waits until the guest has accepted a call.
    pub async fn established(&self) -> io::Result<()> {
        let check = |connection: &Connection, _| (connection.tcp.phase != Phase::Calling).then_some(());
        std::future::poll_fn(|cx| self.poll_until(cx, check)).await
    }

    /// Waits until the connection is reset, and says whether the guest had sent all that it meant to.
    pub fn poll_reset(&self, cx: &Context) -> Poll<bool> {
        let _ = ready!(self.poll_until(cx, |_, _| None::<()>));
        Poll::Ready(lock(&self.stack).get(self.id).is_some_and(|connection| connection.tcp.has_fin))
    }

    /// Lets the guest's `connect` succeed. If it is dropped before, that is refused.
    pub fn answer(&self) {
        self.change(|connection| connection.tcp.answer());
    }

    /// Says what follows the bytes that were written.
    pub fn end(&self, ending: Ending) {
        self.change(|connection| _ = connection.tcp.ending.get_or_insert(ending));
    }

    /// The bytes that have come and are not yet consumed.
    pub fn pending(&self) -> &[u8] {
        &self.held[self.at..]
    }

    pub fn consume(&mut self, count: usize) {
        self.at += count;
    }

    /// Adds to the pending bytes. It is false at their end.
    pub fn poll_more(&mut self, cx: &Context) -> Poll<io::Result<bool>> {
        self.held.drain(..std::mem::take(&mut self.at));
        let mut stack = lock(&self.stack);
        let Some(Connection { tcp, reader, .. }) = stack.get(self.id) else { return reset() };
        if tcp.incoming.is_empty() {
            if self.held.is_empty() {
                // The connection fills it next, or frees it when it has been idle.
                let spare = std::mem::take(&mut self.held);
                if tcp.deadline.is_some() && spare.capacity() > tcp.incoming.capacity() {
                    tcp.incoming = spare;
                }
            }
            *reader = Some(cx.waker().clone());
            return match tcp.phase {
                _ if tcp.has_fin => Poll::Ready(Ok(false)),
                Phase::Reset => reset(),
                _ => Poll::Pending,
            };
        }
        match self.held.is_empty() {
            true => std::mem::swap(&mut self.held, &mut tcp.incoming),
            false => self.held.append(&mut tcp.incoming),
        }
        stack.change(self.id, |_| ());
        Poll::Ready(Ok(true))
    }

    /// Waits until bytes may be pushed, and says how many.
    pub fn poll_room(&self, cx: &Context) -> Poll<io::Result<usize>> {
        self.poll_until(cx, |it, limit| Some(it.tcp.room(limit)).filter(|room| *room >= limit / 4))
    }

    /// Bytes that come after the end are dropped.
    pub fn push(&self, bytes: &[u8]) {
        self.change(|Connection { tcp, .. }| {
            if tcp.ending.is_none() && !tcp.is_over() {
                tcp.write(bytes);
            }
        });
    }
}

impl Drop for GuestStream {
    fn drop(&mut self) {
        let mut stack = lock(&self.stack);
        let Some(Connection { tcp, .. }) = stack.get(self.id) else { return };
        tcp.is_orphan = true;
        tcp.incoming = Vec::new();
        tcp.ending.get_or_insert(Ending::Fin);
        match tcp.phase {
            Phase::Ringing | Phase::Calling => stack.abort(self.id),
            _ => drop(stack.change(self.id, |_| ())),
        }
    }
}

impl AsyncRead for GuestStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.pending().is_empty() {
            ready!(self.poll_more(cx))?;
        }
        let count = self.pending().len().min(buffer.remaining());
        buffer.put_slice(&self.pending()[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(self.poll_room(cx))?.min(bytes.len());
        self.push(&bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.end(Ending::Fin);
        Poll::Ready(Ok(()))
    }
}
