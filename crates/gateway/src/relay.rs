//! Carries bytes both ways, with each half-close and reset. It has no buffer of its own.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::stream::GuestStream;
use crate::tcp::{Ending, MAX_SEGMENT};
use crate::upstream::Upstream;

/// What becomes of the guest's pending bytes.
pub enum Gate<T> {
    Pass(usize),
    /// So many give way to these.
    Replace(usize, Vec<u8>),
    /// Until there are more.
    Wait,
    Stop(T),
}

pub trait Watcher {
    type Reason;

    /// It may not wait if `is_last`.
    fn sending(&mut self, pending: &[u8], is_last: bool) -> Gate<Self::Reason>;
    fn replied(&mut self, bytes: &[u8]);
}

/// Passes everything.
impl Watcher for () {
    type Reason = ();

    fn sending(&mut self, pending: &[u8], _: bool) -> Gate<()> {
        Gate::Pass(pending.len())
    }

    fn replied(&mut self, _: &[u8]) {}
}

struct Relay<'a, W> {
    guest: &'a mut GuestStream,
    upstream: &'a mut Upstream,
    watcher: &'a mut W,
    /// How many pending bytes have passed the gate.
    cleared: usize,
    replacement: Vec<u8>,
    is_waiting: bool,
    is_last: bool,
}

/// Runs until both directions have ended, or the watcher stops it. Then what was not passed is still pending.
pub async fn relay<W: Watcher>(
    guest: &mut GuestStream,
    upstream: &mut Upstream,
    watcher: &mut W,
) -> Option<W::Reason> {
    let mut relay = Relay {
        guest,
        upstream,
        watcher,
        cleared: 0,
        replacement: Vec::new(),
        is_waiting: false,
        is_last: false,
    };
    // Whether each direction ended well.
    let (mut up, mut down) = (None, None);
    std::future::poll_fn(|cx| {
        if up.is_none() {
            up = match relay.poll_up(cx) {
                Poll::Ready(Ok(Some(reason))) => return Poll::Ready(Some(reason)),
                Poll::Ready(outcome) => Some(outcome.is_ok()),
                Poll::Pending => None,
            };
        }
        if down.is_none()
            && let Poll::Ready(outcome) = relay.poll_down(cx)
        {
            // The socket reports a reset once. If a write has had it, a read sees a plain end.
            let is_whole = outcome.is_ok() && up != Some(false);
            relay.guest.end(if is_whole { Ending::Fin } else { Ending::Reset });
            down = Some(is_whole);
        }
        let is_whole = match (up, down, relay.guest.poll_reset(cx)) {
            (Some(up), Some(down), _) => up && down,
            // The guest has said all that it had to say, and that is still to be delivered.
            (None, _, Poll::Ready(true)) => return Poll::Pending,
            (_, _, Poll::Ready(_)) | (_, Some(false), _) => false,
            _ => return Poll::Pending,
        };
        relay.upstream.is_broken = up != Some(true) && !is_whole;
        Poll::Ready(None)
    })
    .await
}

impl<W: Watcher> Relay<'_, W> {
    fn poll_up(&mut self, cx: &mut Context) -> Poll<io::Result<Option<W::Reason>>> {
        loop {
            let (upstream, pending) = (Pin::new(&mut *self.upstream), self.guest.pending());
            if !self.replacement.is_empty() {
                let count = ready!(upstream.poll_write(cx, &self.replacement))?;
                self.replacement.drain(..count);
            } else if self.cleared > 0 {
                let count = ready!(upstream.poll_write(cx, &pending[..self.cleared]))?;
                self.guest.consume(count);
                self.cleared -= count;
            } else if !pending.is_empty() && !self.is_waiting {
                match self.watcher.sending(pending, self.is_last) {
                    Gate::Pass(count) => self.cleared = count,
                    Gate::Replace(count, bytes) => {
                        self.guest.consume(count);
                        self.replacement = bytes;
                    }
                    Gate::Wait => self.is_waiting = true,
                    Gate::Stop(reason) => return Poll::Ready(Ok(Some(reason))),
                }
            } else if self.is_last {
                return upstream.poll_shutdown(cx).map_ok(|()| None);
            } else {
                self.is_last = !ready!(self.guest.poll_more(cx))?;
                self.is_waiting = false;
            }
        }
    }

    fn poll_down(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut scratch = [MaybeUninit::uninit(); 2 * MAX_SEGMENT as usize];
        loop {
            let room = ready!(self.guest.poll_room(cx))?.min(scratch.len());
            let mut buffer = ReadBuf::uninit(&mut scratch[..room]);
            ready!(Pin::new(&mut *self.upstream).poll_read(cx, &mut buffer))?;
            if buffer.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.watcher.replied(buffer.filled());
            self.guest.push(buffer.filled());
        }
    }
}
