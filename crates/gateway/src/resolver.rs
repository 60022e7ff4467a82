//! Asks the host's resolvers, or those that the sandbox was given.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use simple_dns::rdata::OPT;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

/// For one server, once.
const TIMEOUT: Duration = Duration::from_secs(2);
const DATAGRAM: u16 = 1232;

pub struct Answer {
    pub code: RCODE,
    pub records: Vec<ResourceRecord<'static>>,
}

/// The words of each line of a file such as /etc/hosts.
fn lines(text: &str) -> impl Iterator<Item = std::str::SplitWhitespace<'_>> {
    text.lines().map(|line| line.split(['#', ';']).next().unwrap_or_default().split_whitespace())
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}

/// What the host's /etc/hosts has for a name.
pub fn listed(name: &str) -> Vec<IpAddr> {
    listed_in(&read("/etc/hosts"), name)
}

fn listed_in(hosts: &str, name: &str) -> Vec<IpAddr> {
    let entry = |mut words: std::str::SplitWhitespace| {
        words.next().filter(|_| words.any(|word| word.eq_ignore_ascii_case(name)))?.parse().ok()
    };
    lines(hosts).filter_map(entry).collect()
}

/// The gateway's sockets are the host's, so a stub on its loopback is as good as any server.
fn servers_in(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |mut words: std::str::SplitWhitespace| {
        let address = words.next().filter(|word| *word == "nameserver").and(words.next())?;
        // Only an address, perhaps with a scope, goes to the C library.
        address.split('%').next()?.parse::<IpAddr>().ok()?;
        (address, 53).to_socket_addrs().ok()?.next()
    };
    let servers: Vec<_> = lines(resolv_conf).filter_map(server).take(3).collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, 53).into()] } else { servers }
}

pub async fn read_message(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_message(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[derive(Default)]
pub struct Resolver {
    /// The server that answered last is asked first.
    favourite: AtomicUsize,
}

impl Resolver {
    /// The query is written anew, so nothing of the guest's goes out but the name and the type.
    pub async fn ask(&self, given: &[SocketAddr], name: &str, kind: QTYPE) -> io::Result<Answer> {
        let servers = if given.is_empty() { servers_in(&read("/etc/resolv.conf")) } else { given.into() };
        let (first, mut failure) = (self.favourite.load(Relaxed), String::new());
        for index in (first..).take(servers.len().max(2)).map(|index| index % servers.len()) {
            let why = match tokio::time::timeout(TIMEOUT, exchange(servers[index], name, kind)).await {
                Ok(Ok(answer @ Answer { code: RCODE::NoError | RCODE::NameError, .. })) => {
                    self.favourite.store(index, Relaxed);
                    return Ok(answer);
                }
                Ok(Ok(answer)) => format!("it answered {:?}", answer.code),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it did not answer".into(),
            };
            failure = format!("the resolver {}: {why}", servers[index]);
        }
        Err(io::Error::other(failure))
    }
}

async fn exchange(server: SocketAddr, name: &str, kind: QTYPE) -> io::Result<Answer> {
    let mut query = Packet::new_query(rand::random());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind, CLASS::IN.into(), false));
    *query.opt_mut() = Some(OPT { opt_codes: Vec::new(), udp_packet_size: DATAGRAM, version: 0 });
    let bytes = query.build_bytes_vec().map_err(io::Error::other)?;
    let understand = |reply: &[u8]| {
        let reply = Packet::parse(reply)
            .ok()
            .filter(|it| it.id() == query.id() && it.has_flags(PacketFlag::RESPONSE))?;
        let is_ours = |it: &Question| it.qtype == kind && it.qname.to_string().eq_ignore_ascii_case(name);
        reply.questions.iter().all(is_ours).then(|| Answer {
            code: reply.rcode(),
            records: reply.answers.into_iter().map(ResourceRecord::into_owned).collect(),
        })
    };
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut buffer = vec![0; 4096];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if simple_dns::header_buffer::has_flags(&buffer[..length], PacketFlag::TRUNCATION).unwrap_or(false) {
            break;
        } else if let Some(answer) = understand(&buffer[..length]) {
            return Ok(answer);
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, &bytes).await?;
    understand(&read_message(&mut stream).await?).ok_or_else(|| io::Error::other("its answer makes no sense"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_files_are_read_as_its_c_library_reads_them() {
        let servers = |text| servers_in(text).iter().map(SocketAddr::to_string).collect::<Vec<_>>();
        assert_eq!(
            servers("# stub\nnameserver 127.0.0.53\noptions edns0 trust-ad\nsearch .\n"),
            ["127.0.0.53:53"]
        );
        assert_eq!(
            servers("nameserver\tfe80::1%lo ; x\r\nnameserver x\n#nameserver ::1"),
            ["[fe80::1%1]:53"]
        );
        assert_eq!(servers(""), ["127.0.0.1:53"]);
        let hosts = "192.0.2.1 a B # c\n\n2001:db8::1\tb\nb\n";
        assert_eq!(
            listed_in(hosts, "b").iter().map(IpAddr::to_string).collect::<Vec<_>>(),
            ["192.0.2.1", "2001:db8::1"]
        );
        assert!(listed_in(hosts, "c").is_empty());
    }
}
