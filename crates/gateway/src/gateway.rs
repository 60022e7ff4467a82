//! The handle that a supervisor holds, and what its tasks share.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use marcot_api::{Code, EgressEntry, EgressVerdict, Error, PublishedPort, Result, Traffic, Transport};

use crate::flow::{Flows, Origin};
use crate::packet::{Ends, Frame};
use crate::stack::Stack;
use crate::task::Task;
use crate::upstream::Meter;
use crate::{Config, Link, PortSpec, dns, inbound, link, lock, members, outbound, packet, udp};

/// What becomes of the open connections when a link is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connections {
    /// The same guest goes on from the same moment.
    Keep,
    /// The guest was restarted or restored.
    Drop,
}

/// Dropping it is [`Gateway::cut`]. Its methods must be called inside a tokio runtime.
pub struct Gateway {
    shared: Arc<Shared>,
    tasks: Mutex<Tasks>,
}

#[derive(Default)]
struct Tasks {
    link: Option<Task>,
    ports: Vec<inbound::Port>,
    membership: Option<members::Listener>,
}

pub(crate) struct Shared {
    config: Mutex<Arc<Config>>,
    audit: Box<dyn Fn(EgressEntry) + Send + Sync>,
    is_cut: AtomicBool,
    pub stack: Arc<Mutex<Stack>>,
    pub flows: Flows,
    pub listeners: inbound::Listeners,
    pub dns: dns::State,
    pub udp: udp::Table,
    pub sent: Meter,
    pub received: Meter,
    denied: AtomicU64,
    malformed: AtomicU64,
}

impl Gateway {
    /// `audit` is told of each lookup, request and denial before the guest has its answer, and of each other
    /// connection when it ends. It is also called from within the methods that end connections.
    pub fn new(config: Config, audit: impl Fn(EgressEntry) + Send + Sync + 'static) -> Result<Gateway> {
        let shared = Shared {
            config: Mutex::default(),
            audit: Box::new(audit),
            is_cut: AtomicBool::new(false),
            stack: Arc::default(),
            flows: Flows::default(),
            listeners: inbound::Listeners::default(),
            dns: dns::State::default(),
            udp: udp::Table::default(),
            sent: Meter::default(),
            received: Meter::default(),
            denied: AtomicU64::new(0),
            malformed: AtomicU64::new(0),
        };
        let gateway = Gateway { shared: Arc::new(shared), tasks: Mutex::default() };
        gateway.reconfigure(config)?;
        Ok(gateway)
    }

    /// Takes effect at once, and cuts the connections that are no longer allowed. An error changes nothing.
    pub fn reconfigure(&self, config: Config) -> Result<()> {
        self.check_uncut()?;
        if config.max_connections == Some(0) || config.bandwidth.is_some_and(|it| it.0 == 0) {
            return Err(Error::invalid("a limit on connections or bandwidth must be above 0")
                .hint("`--net none` allows nothing"));
        }
        if config.network != self.shared.config().network {
            let listener = config.network.as_ref().map(|it| members::listen(&self.shared, it)).transpose()?;
            lock(&self.tasks).membership = listener;
        }
        for meter in [&self.shared.sent, &self.shared.received] {
            meter.limit(config.bandwidth);
        }
        *lock(&self.shared.config) = Arc::new(config);
        self.shared.flows.all().iter().for_each(|flow| flow.review());
        Ok(())
    }

    /// Serves a guest on this link, in place of any earlier one.
    pub fn attach(&self, link: Link, connections: Connections) -> Result<()> {
        self.check_uncut()?;
        let wire = link::Wire::new(link)?;
        if connections == Connections::Drop {
            self.detach();
        }
        self.drive(wire);
        Ok(())
    }

    fn drive(&self, wire: link::Wire) {
        let driver = link::drive(self.shared.clone(), &wire);
        lock(&self.shared.stack).attach(wire);
        lock(&self.tasks).link = Some(Task::spawn(driver));
    }

    /// Lets go of the link, and ends every connection. Ports stay published.
    pub fn detach(&self) {
        self.hang_up();
        self.shared.dns.stop();
        lock(&self.tasks).link = None;
        lock(&self.shared.stack).detach();
    }

    /// Makes a restored guest drop those of its TCP connections that the gateway does not know, even if no
    /// program writes to them. Each is the guest's own port and the other side's address.
    pub fn reset(&self, connections: impl IntoIterator<Item = (u16, SocketAddr)>) {
        let mut stack = lock(&self.shared.stack);
        for (port, remote) in connections {
            let ends = Ends::new(port, (remote.ip().to_canonical(), remote.port()).into());
            if !ends.remote.ip().is_loopback() && ends.remote.ip() != ends.guest.ip() {
                stack.challenge(ends);
            }
        }
    }

    /// Resets every connection. The link and the published ports stay.
    pub fn hang_up(&self) {
        self.shared.flows.all().iter().for_each(|flow| flow.cut());
    }

    /// Listens on the host. Connections arrive at the guest's IPv4 address, from the gateway's.
    pub fn publish(&self, spec: PortSpec) -> Result<PublishedPort> {
        self.check_uncut()?;
        let port = inbound::publish(&self.shared, spec)?;
        let published = port.published.clone();
        lock(&self.tasks).ports.push(port);
        Ok(published)
    }

    /// Frees the host's port, and cuts the connections that came through it.
    pub fn unpublish(&self, port: &PublishedPort) {
        lock(&self.tasks).ports.retain(|it| it.published != *port);
        self.shared.flows.all().iter().filter(|flow| flow.came_through(port)).for_each(|flow| flow.cut());
    }

    pub fn ports(&self) -> Vec<PublishedPort> {
        lock(&self.tasks).ports.iter().map(|port| port.published.clone()).collect()
    }

    /// Closes the link, the ports and every connection, and drops the interceptor, for good. No byte passes
    /// once it has returned.
    pub fn cut(&self) {
        self.shared.is_cut.store(true, Relaxed);
        self.detach();
        *lock(&self.tasks) = Tasks::default();
        *lock(&self.shared.config) = Arc::default();
    }

    pub fn stats(&self) -> Traffic {
        let shared = &self.shared;
        Traffic {
            sent: shared.sent.total(),
            received: shared.received.total(),
            connections: shared.flows.count(),
            denied: shared.denied.load(Relaxed),
            malformed: shared.malformed.load(Relaxed),
        }
    }

    /// The guest's connections that `audit` has not yet been told of, oldest first, with their bytes so far.
    /// Each keeps its `time`, which no other connection has, when it is told later.
    pub fn open_connections(&self) -> Vec<EgressEntry> {
        self.shared.flows.all().iter().filter_map(|flow| flow.so_far()).collect()
    }

    fn check_uncut(&self) -> Result<()> {
        match self.shared.is_cut() {
            true => Err(Error::new(Code::InvalidState, "the sandbox's network has been cut")),
            false => Ok(()),
        }
    }
}

/// What it takes to move a guest to the gateway of another program. Its connections do not move.
impl Gateway {
    /// With `false`, new connections to the guest wait in their listeners' backlogs.
    pub fn admit(&self, admit: bool) {
        self.shared.listeners.closed.send_replace(!admit);
    }

    /// Whether a connection to the guest is open.
    pub fn has_callers(&self) -> bool {
        self.shared.flows.all().iter().any(|flow| match &flow.origin {
            Origin::Port(port) => port.transport == Transport::Tcp,
            Origin::Member(_) => true,
            Origin::Guest(..) => false,
        })
    }

    /// As [`Gateway::detach`], but returns the link, with what it has given of its next frame and has yet to take.
    pub fn unplug(&self) -> Option<link::Unplugged> {
        self.hang_up();
        let wire = lock(&self.shared.stack).wire.take();
        self.detach();
        wire?.unplug()
    }

    pub fn replug(&self, unplugged: link::Unplugged) -> Result<()> {
        self.check_uncut()?;
        self.drive(link::Wire::replug(unplugged)?);
        Ok(())
    }

    /// Copies of the sockets that it listens on.
    pub fn listeners(&self) -> Result<Vec<(String, OwnedFd)>> {
        Ok(self.shared.listeners.copies()?)
    }

    /// The addresses that the guest has looked up, which its rules for names depend on.
    pub fn names(&self) -> Vec<(IpAddr, String)> {
        self.shared.dns.learnt()
    }

    /// Takes those of an earlier gateway. Each listener serves when the same port or network is asked for.
    pub fn inherit(&self, listeners: Vec<(String, OwnedFd)>, names: &[(IpAddr, String)]) {
        lock(&self.shared.listeners.inherited).extend(listeners);
        names.iter().for_each(|(address, name)| self.shared.dns.learn(*address, name));
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.cut();
    }
}

impl Shared {
    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut.load(Relaxed)
    }

    pub fn record(&self, entry: EgressEntry) {
        self.denied.fetch_add(u64::from(entry.verdict == EgressVerdict::Denied), Relaxed);
        (self.audit)(entry);
    }

    pub fn count_malformed(&self) {
        self.malformed.fetch_add(1, Relaxed);
    }

    /// Acts on one frame from the guest.
    pub fn receive(self: &Arc<Self>, frame: &[u8], has_checksum: bool) {
        match packet::parse(frame, has_checksum) {
            Ok(Frame::Tcp(ends, segment)) => {
                let call = lock(&self.stack).receive(ends, &segment);
                if let Some(id) = call {
                    outbound::open(self, ends, id);
                }
            }
            Ok(Frame::Udp(ends, payload)) => udp::receive(self, ends, payload),
            Ok(Frame::Answer(answer)) => lock(&self.stack).send(answer),
            Ok(Frame::Ignored) => {}
            Err(packet::Malformed) => self.count_malformed(),
        }
    }
}
