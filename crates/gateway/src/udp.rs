//! UDP. A flow is the datagrams between two ends, and ends when a whole minute passes without one.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use marcot_api::Transport;
use marcot_protocol::net::GATEWAY;
use rustix::net::{RecvFlags, SocketAddrAny};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep_until, timeout};

use crate::flow::{Flow, Origin};
use crate::gateway::Shared;
use crate::packet::{self, Ends, is_at};
use crate::route::{Route, Target};
use crate::{dns, lock, register};

const IDLE: Duration = Duration::from_secs(60);
/// The bytes that may wait to be sent, in all flows together.
const QUEUED: usize = 4 << 20;

type Datagram = (Vec<u8>, OwnedSemaphorePermit);

type Queue = (Weak<Flow>, mpsc::UnboundedSender<Datagram>);

pub struct Table {
    flows: Mutex<HashMap<Ends, Queue>>,
    room: Arc<Semaphore>,
    /// A run of refused datagrams makes one record a second.
    last_refused: Mutex<Option<(Ends, Instant)>>,
}

impl Default for Table {
    fn default() -> Table {
        Table {
            flows: Mutex::default(),
            room: Arc::new(Semaphore::new(QUEUED)),
            last_refused: Mutex::default(),
        }
    }
}

impl Table {
    pub fn flow(&self, ends: &Ends) -> Option<Arc<Flow>> {
        let flow = lock(&self.flows).get(ends)?.0.upgrade();
        flow.filter(|flow| !flow.is_cut())
    }
}

/// Where a flow's datagrams go.
pub enum Peer {
    /// A socket of its own, with what goes in front of each datagram.
    Connected(AsyncFd<Socket>, Vec<u8>),
    /// The client of a published port, whose listener does the reading.
    Client(Weak<AsyncFd<Socket>>, SocketAddr),
}

pub fn socket(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::DGRAM.nonblocking(), None)
}

/// Waits for a datagram, and shows it with its sender. No buffer is held while it waits.
pub async fn receive_with<T>(
    socket: &AsyncFd<Socket>,
    mut take: impl FnMut(&[u8], Option<SocketAddrAny>) -> T,
) -> io::Result<T> {
    let read = |socket: &Socket| {
        let mut scratch = [MaybeUninit::uninit(); 1 << 16];
        let ((payload, _), _, from) =
            rustix::net::recvfrom(socket.as_fd(), &mut scratch, RecvFlags::empty())?;
        Ok(take(payload, from))
    };
    socket.async_io(Interest::READABLE | Interest::ERROR, read).await
}

/// Hands a datagram to the guest, and says until when its sender must rest.
pub fn deliver(shared: &Shared, ends: Ends, payload: &[u8]) -> Option<Instant> {
    lock(&shared.stack).send(packet::udp(ends, payload)?);
    shared.received.spend(payload.len(), shared.udp.flow(&ends).as_ref().map(|flow| &flow.received))
}

pub async fn rest(until: Option<Instant>) {
    if let Some(until) = until {
        sleep_until(until).await;
    }
}

/// Takes a datagram from the guest.
pub fn receive(shared: &Arc<Shared>, ends: Ends, payload: &[u8]) {
    let table = &shared.udp;
    if table.flow(&ends).is_none() {
        if is_at(GATEWAY, ends.remote.ip()) && ends.remote.port() == 53 {
            return dns::serve_datagram(shared, ends, payload);
        }
        let last = *lock(&table.last_refused);
        let is_repeat = last.is_some_and(|(last, at)| last == ends && at.elapsed() < Duration::from_secs(1));
        if is_repeat || open(shared, ends).is_none() {
            if !is_repeat {
                *lock(&table.last_refused) = Some((ends, Instant::now()));
            }
            return lock(&shared.stack).send(packet::udp_refusal(ends));
        }
    }
    let cost = u32::try_from(payload.len() + 128).unwrap_or(u32::MAX);
    if let Some((_, queue)) = lock(&table.flows).get(&ends)
        && let Ok(permit) = table.room.clone().try_acquire_many_owned(cost)
    {
        let _ = queue.send((payload.into(), permit));
    }
}

fn open(shared: &Arc<Shared>, ends: Ends) -> Option<()> {
    let flow = Flow::outbound(shared, Target::new(shared, ends.remote, Transport::Udp))?;
    let connect = || {
        let (socket, prefix) = match &flow.origin {
            Origin::Guest(_, Route::Member(network, member)) => network.datagrams_to(*member, ends)?,
            Origin::Guest(_, Route::Direct(addresses)) => {
                let socket = socket(Domain::for_address(addresses[0]))?;
                socket.connect(&addresses[0].into())?;
                (socket, Vec::new())
            }
            _ => return Err(io::Error::other("it takes no UDP")),
        };
        Ok(Peer::Connected(register(socket)?, prefix))
    };
    connect().map(|peer| start(&flow, ends, peer)).map_err(|error| flow.fail(error)).ok()
}

/// Takes its flow out of the table when it is dropped.
struct Carrier {
    flow: Arc<Flow>,
    ends: Ends,
    queue: mpsc::UnboundedReceiver<Datagram>,
}

impl Drop for Carrier {
    fn drop(&mut self) {
        let mut flows = lock(&self.flow.shared.udp.flows);
        if flows.get(&self.ends).is_some_and(|(flow, _)| flow.as_ptr() == Arc::as_ptr(&self.flow)) {
            flows.remove(&self.ends);
        }
    }
}

pub fn start(flow: &Arc<Flow>, ends: Ends, peer: Peer) {
    let (sender, queue) = mpsc::unbounded_channel();
    lock(&flow.shared.udp.flows).insert(ends, (Arc::downgrade(flow), sender));
    let mut carrier = Carrier { flow: flow.clone(), ends, queue };
    flow.run(None, async move {
        if let Err(error) = carrier.carry(&peer).await {
            if carrier.flow.received.load(Relaxed) == 0 {
                carrier.flow.fail(error);
            }
            lock(&carrier.flow.shared.stack).send(packet::udp_refusal(ends));
        }
    });
}

impl Carrier {
    async fn carry(&mut self, peer: &Peer) -> io::Result<()> {
        let Carrier { flow, ends, queue } = self;
        let shared = &flow.shared;
        let up = async {
            rest(shared.sent.spend(0, None)).await;
            while let Some((payload, _permit)) = queue.recv().await {
                let sent = match peer {
                    Peer::Connected(socket, prefix) => {
                        let parts = [prefix, &payload].map(|part| io::IoSlice::new(part));
                        socket.async_io(Interest::WRITABLE, |socket| socket.send_vectored(&parts)).await
                    }
                    Peer::Client(socket, client) => {
                        let socket = socket.upgrade().ok_or(io::ErrorKind::NotConnected)?;
                        socket.get_ref().send_to(&payload, &(*client).into()).or(Ok(0))
                    }
                };
                sent?;
                rest(shared.sent.spend(payload.len(), Some(&flow.sent))).await;
            }
            Ok(())
        };
        let down = async {
            let Peer::Connected(socket, _) = peer else { return std::future::pending().await };
            loop {
                rest(receive_with(socket, |payload, _| deliver(shared, *ends, payload)).await?).await;
            }
        };
        let mut both = std::pin::pin!(async {
            tokio::select! { outcome = up => outcome, outcome = down => outcome }
        });
        loop {
            let bytes = || (flow.sent.load(Relaxed), flow.received.load(Relaxed));
            let before = bytes();
            match timeout(IDLE, &mut both).await {
                Ok(outcome) => return outcome,
                Err(_) if bytes() == before => return Ok(()),
                Err(_) => {}
            }
        }
    }
}
