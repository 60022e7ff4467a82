//! Reads the guest's frames, answers those that need no state, and builds our own.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use marcot_protocol::net::{GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC, HOST, SERVICES, Station};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, IpRepr,
    Ipv4Packet, Ipv4Repr, Ipv6Packet, Ipv6Repr, TcpPacket, TcpRepr, UdpPacket, UdpRepr, checksum,
};

const ETHERNET: usize = 14;

/// The two ends of a connection, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub guest: SocketAddr,
    pub remote: SocketAddr,
}

impl Ends {
    pub fn new(guest_port: u16, remote: SocketAddr) -> Ends {
        let guest: IpAddr = if remote.is_ipv4() { GUEST.v4.into() } else { GUEST.v6.into() };
        Ends { guest: (guest, guest_port).into(), remote }
    }
}

pub fn is_at(station: Station, address: IpAddr) -> bool {
    address == station.v4 || address == station.v6
}

pub enum Frame<'a> {
    Tcp(Ends, TcpRepr<'a>),
    Udp(Ends, &'a [u8]),
    Answer(Packet<'static>),
    /// Such as multicast, which any kernel sends.
    Ignored,
}

#[derive(Debug)]
pub struct Malformed;

impl From<smoltcp::wire::Error> for Malformed {
    fn from(_: smoltcp::wire::Error) -> Malformed {
        Malformed
    }
}

/// A frame for the guest.
pub struct Packet<'a> {
    pub head: Vec<u8>,
    pub payload: &'a [u8],
    /// Where the transport's header starts, and where in it the checksum is. That holds only the sum of the
    /// pseudo-header, which is what a kernel takes for a checksum that needs no checking.
    pub unsummed: Option<(u16, u16)>,
}

impl Packet<'_> {
    pub fn complete_checksum(&mut self) {
        if let Some((start, offset)) = self.unsummed.take() {
            let parts = [&self.head[start.into()..], self.payload].map(checksum::data);
            let sum = !checksum::combine(&parts);
            // To UDP, zero means that there is none.
            let sum = if sum == 0 { u16::MAX } else { sum };
            self.head[usize::from(start + offset)..][..2].copy_from_slice(&sum.to_be_bytes());
        }
    }
}

fn ethernet(protocol: EthernetProtocol, room: usize) -> Vec<u8> {
    let mut head = [&GUEST_MAC[..], &GATEWAY_MAC, &u16::from(protocol).to_be_bytes()].concat();
    head.resize(ETHERNET + room, 0);
    head
}

fn ip_header(from: IpAddr, to: IpAddr, protocol: IpProtocol, length: usize) -> Vec<u8> {
    // Neighbour discovery takes no other hop limit.
    let header = IpRepr::new(from.into(), to.into(), protocol, length, 255);
    let kind = if from.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
    let mut head = ethernet(kind, header.header_len());
    header.emit(&mut head[ETHERNET..], &ChecksumCapabilities::default());
    head
}

#[allow(clippy::cast_possible_truncation, reason = "no packet is longer than 64 KiB")]
fn ip<'a>(from: IpAddr, to: IpAddr, protocol: IpProtocol, header: &[u8], payload: &'a [u8]) -> Packet<'a> {
    let length = header.len() + payload.len();
    let mut head = ip_header(from, to, protocol, length);
    let start = head.len();
    head.extend(header);
    let offset = match protocol {
        IpProtocol::Tcp => 16,
        IpProtocol::Udp => 6,
        _ => 2,
    };
    let sum = match protocol {
        IpProtocol::Icmp => 0,
        _ => checksum::pseudo_header(&from.into(), &to.into(), protocol, length as u32),
    };
    head[start + offset..][..2].copy_from_slice(&sum.to_be_bytes());
    Packet { head, payload, unsummed: Some((start as u16, offset as u16)) }
}

pub fn tcp<'a>(Ends { guest, remote }: Ends, segment: &TcpRepr<'a>) -> Packet<'a> {
    let bare = TcpRepr { src_port: remote.port(), dst_port: guest.port(), payload: &[], ..*segment };
    let header = &mut [0; 60][..bare.header_len()];
    let (from, to) = (remote.ip(), guest.ip());
    bare.emit(
        &mut TcpPacket::new_unchecked(&mut *header),
        &from.into(),
        &to.into(),
        &ChecksumCapabilities::ignored(),
    );
    ip(from, to, IpProtocol::Tcp, header, segment.payload)
}

fn udp_header(from: SocketAddr, to: SocketAddr, payload: usize) -> Option<Vec<u8>> {
    let length =
        u16::try_from(payload + 8).ok().filter(|length| from.is_ipv6() || *length <= u16::MAX - 20)?;
    Some([from.port(), to.port(), length, 0].map(u16::to_be_bytes).concat())
}

/// `None` if no packet can hold it.
pub fn udp(Ends { guest, remote }: Ends, payload: &[u8]) -> Option<Packet<'_>> {
    Some(ip(remote.ip(), guest.ip(), IpProtocol::Udp, &udp_header(remote, guest, payload.len())?, payload))
}

fn icmp(from: IpAddr, to: IpAddr, kind: [u8; 2], body: &[u8]) -> Packet<'static> {
    let protocol = if from.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 };
    let mut packet = ip(from, to, protocol, &[&kind, &[0; 2], body].concat(), &[]);
    packet.complete_checksum();
    packet
}

/// Tells the guest that what it sent, of which `start` is the first eight bytes, went nowhere.
fn unreachable(guest: IpAddr, remote: IpAddr, protocol: IpProtocol, start: &[u8]) -> Packet<'static> {
    let kind = match (protocol, guest.is_ipv4()) {
        (IpProtocol::Udp, true) => [3, 3],
        (IpProtocol::Udp, false) => [1, 4],
        (_, true) => [3, 13],
        (_, false) => [1, 1],
    };
    let original = ip_header(guest, remote, protocol, start.len());
    icmp(remote, guest, kind, &[&[0; 4], &original[ETHERNET..], start].concat())
}

/// Makes the guest's socket fail with "connection refused".
pub fn udp_refusal(Ends { guest, remote }: Ends) -> Packet<'static> {
    unreachable(guest.ip(), remote.ip(), IpProtocol::Udp, &udp_header(guest, remote, 0).unwrap_or_default())
}

/// Every neighbour is the gateway.
fn arp(bytes: &[u8]) -> Result<Frame<'static>, Malformed> {
    let ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr,
        source_protocol_addr,
        target_protocol_addr,
        ..
    } = ArpRepr::parse(&ArpPacket::new_checked(bytes)?)?
    else {
        return Err(Malformed);
    };
    if operation != ArpOperation::Request
        || source_protocol_addr != GUEST.v4
        || target_protocol_addr == GUEST.v4
    {
        return Ok(Frame::Ignored);
    }
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(GATEWAY_MAC),
        source_protocol_addr: target_protocol_addr,
        target_hardware_addr: source_hardware_addr,
        target_protocol_addr: source_protocol_addr,
    };
    let mut head = ethernet(EthernetProtocol::Arp, reply.buffer_len());
    reply.emit(&mut ArpPacket::new_unchecked(&mut head[ETHERNET..]));
    Ok(Frame::Answer(Packet { head, payload: &[], unsummed: None }))
}

fn neighbour(asker: IpAddr, solicitation: &[u8]) -> Result<Frame<'static>, Malformed> {
    const ROUTER_SOLICITED_OVERRIDE: [u8; 4] = [0xe0, 0, 0, 0];
    const TARGET_ADDRESS_OPTION: [u8; 2] = [2, 1];
    let target = Ipv6Addr::from(*solicitation.get(8..).and_then(<[u8]>::first_chunk::<16>).ok_or(Malformed)?);
    if asker.is_unspecified() || target == GUEST.v6 {
        return Ok(Frame::Ignored);
    }
    let body =
        [&ROUTER_SOLICITED_OVERRIDE[..], &target.octets(), &TARGET_ADDRESS_OPTION, &GATEWAY_MAC].concat();
    Ok(Frame::Answer(icmp(target.into(), asker, [136, 0], &body)))
}

/// Without `has_checksum` the guest's kernel has left the transport's checksum to its device.
pub fn parse(frame: &[u8], has_checksum: bool) -> Result<Frame<'_>, Malformed> {
    let frame = EthernetFrame::new_checked(frame)?;
    let (header, body) = match frame.ethertype() {
        EthernetProtocol::Arp => return arp(frame.payload()),
        EthernetProtocol::Ipv4 => {
            let packet = Ipv4Packet::new_checked(frame.payload())?;
            (IpRepr::from(Ipv4Repr::parse(&packet, &ChecksumCapabilities::default())?), packet.payload())
        }
        EthernetProtocol::Ipv6 => {
            let packet = Ipv6Packet::new_checked(frame.payload())?;
            (IpRepr::from(Ipv6Repr::parse(&packet)?), packet.payload())
        }
        // With RARP, QEMU announces a guest that it has restored.
        EthernetProtocol::Unknown(0x8035) => return Ok(Frame::Ignored),
        EthernetProtocol::Unknown(_) => return Err(Malformed),
    };
    let (source, destination) = (header.src_addr(), header.dst_addr());
    let (from, to, protocol) = (IpAddr::from(source), IpAddr::from(destination), header.next_header());
    if protocol == IpProtocol::Icmpv6 && from.is_ipv6() && body.first() == Some(&135) {
        return neighbour(from, body);
    } else if frame.dst_addr().is_multicast() {
        return Ok(Frame::Ignored);
    } else if !is_at(GUEST, from) {
        return Err(Malformed);
    }
    let sums = if has_checksum { ChecksumCapabilities::default() } else { ChecksumCapabilities::ignored() };
    let ends = |guest, remote| Ends { guest: (from, guest).into(), remote: (to, remote).into() };
    Ok(match (protocol, from.is_ipv4(), body) {
        (IpProtocol::Tcp, ..) => {
            let segment = TcpRepr::parse(&TcpPacket::new_checked(body)?, &source, &destination, &sums)?;
            Frame::Tcp(ends(segment.src_port, segment.dst_port), segment)
        }
        (IpProtocol::Udp, ..) => {
            let packet = UdpPacket::new_checked(body)?;
            let ports = UdpRepr::parse(&packet, &source, &destination, &sums)?;
            Frame::Udp(ends(ports.src_port, ports.dst_port), packet.payload())
        }
        (IpProtocol::Icmp, true, [8, 0, _, _, echo @ ..])
        | (IpProtocol::Icmpv6, false, [128, 0, _, _, echo @ ..]) => {
            Frame::Answer(match [GATEWAY, HOST, SERVICES].iter().any(|&station| is_at(station, to)) {
                true => icmp(to, from, [if from.is_ipv4() { 0 } else { 129 }, 0], echo),
                false => unreachable(from, to, protocol, body.get(..8).ok_or(Malformed)?),
            })
        }
        (IpProtocol::Icmp | IpProtocol::Icmpv6, ..) => Frame::Ignored,
        _ => return Err(Malformed),
    })
}
