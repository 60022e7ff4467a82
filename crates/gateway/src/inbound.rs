//! Connections to the guest, and the ports of the host that lead to it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use marcot_api::{Code, Error, PublishedPort, Result, Transport};
use marcot_protocol::net::GATEWAY;
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::config::transport_suffix;
use crate::flow::{Flow, Origin};
use crate::gateway::Shared;
use crate::packet::Ends;
use crate::relay::relay;
use crate::stream::GuestStream;
use crate::task::Task;
use crate::upstream::{self, Upstream};
use crate::{PortSpec, lock, register, udp};

pub struct Port {
    pub published: PublishedPort,
    _listener: Task,
}

/// The sockets that the gateway listens on, each under a name that says what for.
#[derive(Default)]
pub struct Listeners {
    open: Mutex<HashMap<String, Weak<AsyncFd<Socket>>>>,
    /// Those of an earlier gateway.
    pub inherited: Mutex<HashMap<String, OwnedFd>>,
    /// New connections wait in the backlogs.
    pub closed: watch::Sender<bool>,
}

impl Listeners {
    pub fn open(
        &self,
        name: String,
        bind: impl FnOnce() -> io::Result<Socket>,
    ) -> io::Result<Arc<AsyncFd<Socket>>> {
        let inherited = lock(&self.inherited).remove(&name);
        let socket = Arc::new(register(inherited.map_or_else(bind, |socket| Ok(socket.into()))?)?);
        let mut open = lock(&self.open);
        open.retain(|_, socket| socket.strong_count() > 0);
        open.insert(name, Arc::downgrade(&socket));
        Ok(socket)
    }

    pub fn copies(&self) -> io::Result<Vec<(String, OwnedFd)>> {
        let open = lock(&self.open);
        let alive = open.iter().filter_map(|(name, socket)| Some((name.clone(), socket.upgrade()?)));
        alive.map(|(name, socket)| Ok((name, socket.get_ref().try_clone()?.into()))).collect()
    }
}

pub fn publish(shared: &Arc<Shared>, PortSpec { host, guest, transport }: PortSpec) -> Result<Port> {
    let is_tcp = transport == Transport::Tcp;
    let bind = || {
        let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(host), kind.nonblocking(), None)?;
        socket.set_reuse_address(is_tcp)?;
        if host.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&host.into())?;
        if is_tcp {
            socket.listen(4096)?;
        }
        Ok(socket)
    };
    let listen = || {
        let socket = shared.listeners.open(format!("{host}:{guest}/{transport}"), bind)?;
        let published = PublishedPort {
            host: socket.get_ref().local_addr()?.as_socket().unwrap_or(host),
            guest,
            transport,
        };
        let (shared, port) = (shared.clone(), published.clone());
        let listener = if is_tcp {
            Task::spawn(serve_tcp(shared, socket, port))
        } else {
            Task::spawn(serve_udp(shared, socket, port))
        };
        Ok(Port { published, _listener: listener })
    };
    listen().map_err(|error| cannot_listen(error, host, transport))
}

/// Says what could not be done with a socket of the host.
fn cannot_listen(error: io::Error, address: SocketAddr, transport: Transport) -> Error {
    let (code, hint) = match error.kind() {
        io::ErrorKind::AddrInUse => (Code::Busy, "choose another port of the host, or 0 for a free one"),
        io::ErrorKind::PermissionDenied => (Code::PermissionDenied, "choose a port of the host above 1023"),
        io::ErrorKind::AddrNotAvailable => (Code::InvalidArgument, "name an address that the host has"),
        _ => return Error::from(error).context(format!("cannot listen on {address}")),
    };
    let udp = transport_suffix(transport);
    Error::new(code, format!("cannot listen on {address}{udp}: {error}")).hint(hint)
}

pub async fn accept(shared: &Shared, listener: &AsyncFd<Socket>) -> Socket {
    loop {
        drop(listener.readable().await);
        let _ = shared.listeners.closed.subscribe().wait_for(|closed| !closed).await;
        let accept = |socket: &Socket| socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        match listener.try_io(tokio::io::Interest::READABLE, accept) {
            Ok((socket, _)) => return socket,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Such as a lack of descriptors, which may pass.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn serve_tcp(shared: Arc<Shared>, listener: Arc<AsyncFd<Socket>>, port: PublishedPort) {
    loop {
        if let Ok(stream) = TcpStream::from_std(accept(&shared, &listener).await.into()) {
            let socket = upstream::Socket::Tcp(stream);
            connect(&shared, Origin::Port(port.clone()), socket, GATEWAY.v4.into(), port.guest);
        }
    }
}

/// Joins a socket of the host to a port of the guest, which sees it come from `from`.
pub fn connect(shared: &Arc<Shared>, origin: Origin, mut socket: upstream::Socket, from: IpAddr, port: u16) {
    let Some(flow) = Flow::inbound(shared, origin) else { return };
    let Some(mut guest) = GuestStream::call(&shared.stack, from, port) else { return };
    flow.clone().run(Some(guest.id), async move {
        let mut is_open = guest.established().await.is_ok();
        if let (true, upstream::Socket::Unix(member)) = (is_open, &mut socket) {
            is_open = member.write_u8(0).await.is_ok();
        }
        let mut upstream = Upstream::new(socket, flow);
        upstream.is_broken = !is_open;
        if is_open {
            relay(&mut guest, &mut upstream, &mut ()).await;
        }
    });
}

async fn serve_udp(shared: Arc<Shared>, socket: Arc<AsyncFd<Socket>>, port: PublishedPort) {
    let mut clients: HashMap<SocketAddr, (Ends, Weak<Flow>)> = HashMap::new();
    let mut ends_for = |client| {
        let is_open = |(_, flow): &(_, Weak<Flow>)| flow.upgrade().is_some_and(|flow| !flow.is_cut());
        if let Some((ends, _)) = clients.get(&client).filter(|known| is_open(known)) {
            return Some(*ends);
        }
        let flow = Flow::inbound(&shared, Origin::Port(port.clone()))?;
        let ends = lock(&shared.stack)
            .free_ends(GATEWAY.v4.into(), port.guest, |ends| shared.udp.flow(ends).is_some())?;
        udp::start(&flow, ends, udp::Peer::Client(Arc::downgrade(&socket), client));
        if clients.len() == clients.capacity() {
            clients.retain(|_, known| is_open(known));
        }
        clients.insert(client, (ends, Arc::downgrade(&flow)));
        Some(ends)
    };
    loop {
        let deliver = |payload: &[u8], from: Option<_>| {
            udp::deliver(&shared, ends_for(SocketAddr::try_from(from?).ok()?)?, payload)
        };
        udp::rest(udp::receive_with(&socket, deliver).await.ok().flatten()).await;
    }
}
