//! The host's side of a connection, where bytes are counted and paced.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use marcot_api::Size;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::flow::Flow;
use crate::{Duplex, lock};

/// Counts the bytes of one direction, and holds them to a rate. Whoever has moved some waits until they
/// and all before them are paid for, so connections take turns.
#[derive(Default)]
pub struct Meter {
    total: AtomicU64,
    /// Bytes a second, or 0.
    rate: AtomicU64,
    paid_at: Mutex<Option<Instant>>,
}

impl Meter {
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    pub fn limit(&self, rate: Option<Size>) {
        let rate = rate.map_or(0, |rate| rate.0);
        if self.rate.swap(rate, Relaxed) != rate {
            *lock(&self.paid_at) = None;
        }
    }

    /// The most bytes of one turn.
    fn turn(&self) -> usize {
        match self.rate.load(Relaxed) {
            0 => usize::MAX,
            rate => usize::try_from(rate.div_ceil(20)).unwrap_or(usize::MAX),
        }
    }

    /// Adds to the total and to a flow's own, and says until when the flow must rest.
    pub fn spend(&self, count: usize, own: Option<&AtomicU64>) -> Option<Instant> {
        for total in own.into_iter().chain([&self.total]) {
            total.fetch_add(count as u64, Relaxed);
        }
        let rate = Some(self.rate.load(Relaxed)).filter(|rate| *rate > 0)?;
        let (now, mut paid_at) = (Instant::now(), lock(&self.paid_at));
        // A little credit makes up for timers that ring late.
        let earliest = now.checked_sub(Duration::from_millis(20)).unwrap_or(now);
        let until =
            paid_at.unwrap_or(earliest).max(earliest) + Duration::from_secs_f64(count as f64 / rate as f64);
        *paid_at = Some(until);
        (until > now).then_some(until)
    }
}

struct Rest(Option<Pin<Box<Sleep>>>);

impl Rest {
    fn until(moment: Option<Instant>) -> Rest {
        Rest(moment.map(|moment| Box::pin(sleep_until(moment))))
    }

    fn poll(&mut self, cx: &mut Context, flow: &Flow) -> Poll<io::Result<()>> {
        if flow.is_cut() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        if let Some(sleep) = &mut self.0 {
            ready!(sleep.as_mut().poll(cx));
            self.0 = None;
        }
        Poll::Ready(Ok(()))
    }
}

pub enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Socket {
    fn pinned(&mut self) -> Pin<&mut dyn Duplex> {
        match self {
            Socket::Tcp(stream) => Pin::new(stream),
            Socket::Unix(stream) => Pin::new(stream),
        }
    }
}

pub struct Upstream {
    socket: Socket,
    flow: Arc<Flow>,
    reading: Rest,
    writing: Rest,
    /// It is to end with a reset, so that nobody takes what came for all that was meant.
    pub is_broken: bool,
}

impl Upstream {
    pub fn new(socket: Socket, flow: Arc<Flow>) -> Upstream {
        if let Socket::Tcp(stream) = &socket {
            // The guest's own options do not reach this socket. It has gathered its small writes already.
            let _ = stream.set_nodelay(true);
            let _ = SockRef::from(stream)
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)));
        }
        let [reading, writing] =
            [&flow.shared.received, &flow.shared.sent].map(|it| Rest::until(it.spend(0, None)));
        Upstream { socket, flow, reading, writing, is_broken: false }
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        if let Socket::Tcp(stream) = &self.socket
            && (self.is_broken || self.flow.is_cut())
        {
            let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Upstream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Upstream { socket, flow, reading, .. } = self.get_mut();
        ready!(reading.poll(cx, flow))?;
        let (meter, before) = (&flow.shared.received, buffer.filled().len());
        ready!(Pin::new(&mut socket.pinned().take(meter.turn() as u64)).poll_read(cx, buffer))?;
        *reading = Rest::until(meter.spend(buffer.filled().len() - before, Some(&flow.received)));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Upstream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Upstream { socket, flow, writing, .. } = self.get_mut();
        ready!(writing.poll(cx, flow))?;
        let meter = &flow.shared.sent;
        let count = ready!(socket.pinned().poll_write(cx, &bytes[..bytes.len().min(meter.turn())]))?;
        *writing = Rest::until(meter.spend(count, Some(&flow.sent)));
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.get_mut().socket.pinned().poll_shutdown(cx)
    }
}
