//! Connections to the guest, and the ports of the host that lead to it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use marcot_api::{PublishedPort, Result, Transport};
use marcot_protocol::net::GATEWAY;
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;

use crate::flow::{Flow, Origin};
use crate::gateway::{Shared, Task, cannot_listen};
use crate::packet::Ends;
use crate::relay::relay;
use crate::stream::GuestStream;
use crate::upstream::{self, Upstream};
use crate::{PortSpec, lock, register, udp};

pub struct Port {
    pub published: PublishedPort,
    _listener: Task,
}

pub fn publish(shared: &Arc<Shared>, PortSpec { host, guest, transport }: PortSpec) -> Result<Port> {
    let listen = || {
        let is_tcp = transport == Transport::Tcp;
        let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(host), kind.nonblocking(), None)?;
        socket.set_reuse_address(is_tcp)?;
        if host.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&host.into())?;
        let published =
            PublishedPort { host: socket.local_addr()?.as_socket().unwrap_or(host), guest, transport };
        let (shared, port) = (shared.clone(), published.clone());
        let listener = if is_tcp {
            socket.listen(4096)?;
            Task::spawn(serve_tcp(shared, register(socket)?, port))
        } else {
            Task::spawn(serve_udp(shared, Arc::new(register(socket)?), port))
        };
        Ok(Port { published, _listener: listener })
    };
    listen().map_err(|error| cannot_listen(error, host, transport))
}

pub async fn accept(listener: &AsyncFd<Socket>) -> Socket {
    loop {
        let accept = |socket: &Socket| socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        match listener.async_io(tokio::io::Interest::READABLE, accept).await {
            Ok((socket, _)) => return socket,
            // Such as a lack of descriptors, which may pass.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn serve_tcp(shared: Arc<Shared>, listener: AsyncFd<Socket>, port: PublishedPort) {
    loop {
        if let Ok(stream) = TcpStream::from_std(accept(&listener).await.into()) {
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
    let mut clients: HashMap<SocketAddr, (Ends, std::sync::Weak<Flow>)> = HashMap::new();
    let mut ends_for = |client| {
        let is_open =
            |(_, flow): &(_, std::sync::Weak<Flow>)| flow.upgrade().is_some_and(|flow| !flow.is_cut());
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
