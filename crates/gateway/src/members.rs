//! Named networks. Their members' gateways talk over Unix sockets in the network's directory.
//!
//! `members/NAME` is a link whose text is that sandbox's address. While it runs, it listens on `ADDRESS.tcp`
//! and `ADDRESS.udp`. A connection begins with the caller's address and the port that it wants, and is
//! answered with one byte once the guest has accepted. A datagram begins with the sender's address and port,
//! and the port that it is for.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ipnet::Ipv4Net;
use marcot_api::{Code, Error, NetworkMember, Result};
use rustix::fs::{Mode, OFlags};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::flow::Origin;
use crate::gateway::Shared;
use crate::packet::Ends;
use crate::task::Task;
use crate::{inbound, udp, upstream};

pub(crate) const RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 213, 0, 0), 16);

#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub dir: PathBuf,
    /// Where the others reach this member.
    pub address: Ipv4Addr,
}

fn address_at(link: &Path) -> Option<Ipv4Addr> {
    std::fs::read_link(link).ok()?.to_str()?.parse().ok()
}

/// Makes a sandbox a member of the network in `dir`, unless it is one. It keeps its address until it leaves.
pub fn join(dir: &Path, sandbox: &str) -> Result<Membership> {
    let directory = fs_err::File::open(dir)?;
    directory.file().lock()?;
    let link = dir.join("members").join(sandbox);
    if let Some(address) = address_at(&link) {
        return Ok(Membership { dir: dir.into(), address });
    }
    let taken: std::collections::HashSet<_> = list(dir)?.iter().map(|member| member.address).collect();
    let address = RANGE.hosts().skip(1).find(|&address| !taken.contains(&IpAddr::V4(address)));
    let address =
        address.ok_or_else(|| Error::new(Code::LimitExceeded, "the network has no free address"))?;
    fs_err::create_dir_all(dir.join("members"))?;
    fs_err::os::unix::fs::symlink(address.to_string(), link)?;
    Ok(Membership { dir: dir.into(), address })
}

/// It need not be a member.
pub fn leave(dir: &Path, sandbox: &str) -> Result<()> {
    match fs_err::remove_file(dir.join("members").join(sandbox)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// By name.
pub fn list(dir: &Path) -> Result<Vec<NetworkMember>> {
    let entries = match fs_err::read_dir(dir.join("members")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let member = |entry: fs_err::DirEntry| {
        Some(NetworkMember {
            address: address_at(&entry.path())?.into(),
            sandbox: entry.file_name().into_string().ok()?,
        })
    };
    let mut members: Vec<_> = entries.flatten().filter_map(member).collect();
    members.sort_by(|a, b| a.sandbox.cmp(&b.sandbox));
    Ok(members)
}

/// A path to the same file that fits in a socket's address, for as long as the descriptor is open.
pub(crate) fn shortened(path: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let path = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name);
    Ok((dir, path))
}

fn not_running(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            io::Error::other("no member runs at this address")
        }
        _ => error,
    }
}

impl Membership {
    fn socket(&self, member: Ipv4Addr, transport: &str) -> PathBuf {
        self.dir.join(format!("{member}.{transport}"))
    }

    /// The address of the member with this name, which is in lower case.
    pub(crate) fn find(&self, name: &str) -> Option<Ipv4Addr> {
        let members = self.dir.join("members");
        address_at(&members.join(name)).or_else(|| {
            let mut entries = std::fs::read_dir(members).ok()?.flatten();
            address_at(&entries.find(|entry| entry.file_name().eq_ignore_ascii_case(name))?.path())
        })
    }

    pub(crate) async fn connect(&self, member: Ipv4Addr, port: u16) -> io::Result<UnixStream> {
        let (_directory, path) = shortened(&self.socket(member, "tcp"))?;
        let mut stream = UnixStream::connect(path).await.map_err(not_running)?;
        stream.write_all(&[&self.address.octets()[..], &port.to_be_bytes()].concat()).await?;
        stream.read_u8().await.map_err(|_| io::ErrorKind::ConnectionRefused)?;
        Ok(stream)
    }

    /// With what goes in front of each.
    pub(crate) fn datagrams_to(&self, member: Ipv4Addr, ends: Ends) -> io::Result<(Socket, Vec<u8>)> {
        let (_directory, path) = shortened(&self.socket(member, "udp"))?;
        let socket = udp::socket(Domain::UNIX)?;
        socket.connect(&SockAddr::unix(path)?).map_err(not_running)?;
        let ports = [ends.guest.port(), ends.remote.port()].map(u16::to_be_bytes);
        Ok((socket, [&self.address.octets(), ports.as_flattened()].concat()))
    }
}

pub(crate) struct Listener {
    network: Membership,
    _tasks: [Task; 2],
}

impl Drop for Listener {
    fn drop(&mut self) {
        for transport in ["tcp", "udp"] {
            let _ = std::fs::remove_file(self.network.socket(self.network.address, transport));
        }
    }
}

pub(crate) fn listen(shared: &Arc<Shared>, network: &Membership) -> Result<Listener> {
    let bind = |transport, kind: Type| {
        let (_directory, path) = shortened(&network.socket(network.address, transport))?;
        // A crash leaves it behind.
        let _ = std::fs::remove_file(&path);
        let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        if kind == Type::STREAM {
            socket.listen(4096)?;
        }
        Ok(socket)
    };
    let open =
        |transport, kind| shared.listeners.open(format!("member/{transport}"), || bind(transport, kind));
    let listen = || {
        let (tcp, udp) = (open("tcp", Type::STREAM)?, open("udp", Type::DGRAM)?);
        let tcp = Task::spawn(serve_tcp(shared.clone(), tcp, network.clone()));
        let udp = Task::spawn(serve_udp(shared.clone(), udp));
        Ok(Listener { network: network.clone(), _tasks: [tcp, udp] })
    };
    listen().map_err(|error: io::Error| {
        Error::from(error).context(format!("cannot join {}", network.dir.display()))
    })
}

async fn serve_tcp(shared: Arc<Shared>, listener: Arc<AsyncFd<Socket>>, network: Membership) {
    let mut callers = JoinSet::new();
    loop {
        let socket = OwnedFd::from(inbound::accept(&shared, &listener).await);
        let (shared, origin) = (shared.clone(), Origin::Member(network.clone()));
        while callers.try_join_next().is_some() {}
        callers.spawn(async move {
            let mut stream = UnixStream::from_std(socket.into())?;
            let (from, port) = (Ipv4Addr::from(stream.read_u32().await?), stream.read_u16().await?);
            inbound::connect(&shared, origin, upstream::Socket::Unix(stream), from.into(), port);
            io::Result::Ok(())
        });
    }
}

async fn serve_udp(shared: Arc<Shared>, socket: Arc<AsyncFd<Socket>>) {
    let deliver = |datagram: &[u8], _| {
        let (&[a, b, c, d, from_high, from_low, to_high, to_low], payload) = datagram.split_first_chunk()?;
        let from = (Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([from_high, from_low]));
        udp::deliver(&shared, Ends::new(u16::from_be_bytes([to_high, to_low]), from.into()), payload)
    };
    loop {
        udp::rest(udp::receive_with(&socket, deliver).await.ok().flatten()).await;
    }
}
