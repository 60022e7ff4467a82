//! Ethernet frames, to a gateway that allows nothing and so opens no socket. It must go on answering, with sound
//! packets.
//!
//! IPv4 headers are given their length and checksum, and acknowledgements count from the gateway's last SYN.

use std::net::Ipv4Addr;

use marcot_api::{EgressVerdict, Net};
use marcot_gateway::{Config, Connections, Gateway, Link, Policy};
use marcot_protocol::net::{GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber};
use tokio::net::UnixDatagram;

use crate::{SEPARATOR, runtime, split};

/// `struct virtio_net_hdr`, saying that the transport's checksum was left to the device.
const VNET_HEADER: [u8; 10] = [1, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const ETHERNET: usize = 14;
const IPV4: [u8; 2] = [8, 0];
const LONGEST: usize = 8 << 10;
/// The gateway answers in order, so its answer about this neighbour ends a round.
const MARK: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 251);
const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";

fn ethernet(kind: [u8; 2], parts: &[&[u8]]) -> Vec<u8> {
    [&GATEWAY_MAC[..], &GUEST_MAC, &kind, &parts.concat()].concat()
}

fn arp(target: Ipv4Addr) -> Vec<u8> {
    ethernet([8, 6], &[&[0, 1, 8, 0, 6, 4, 0, 1], &GUEST_MAC, &GUEST.v4.octets(), &[0; 6], &target.octets()])
}

fn size(bytes: usize) -> [u8; 2] {
    u16::try_from(bytes).unwrap().to_be_bytes()
}

fn ipv4(protocol: u8, to: Ipv4Addr, body: &[u8]) -> Vec<u8> {
    ethernet(
        IPV4,
        &[&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0], &GUEST.v4.octets(), &to.octets(), body],
    )
}

fn ipv6(protocol: u8, body: &[u8]) -> Vec<u8> {
    let ends = [GUEST.v6.octets(), GATEWAY.v6.octets()].concat();
    ethernet([0x86, 0xdd], &[&[0x60, 0, 0, 0], &size(body.len()), &[protocol, 255], &ends, body])
}

/// A segment to port 53, with options for the segment's size and the window's scale.
fn tcp(sequence: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let header = [9, 9, 0, 53, 0, 0, 0, sequence, 0, 0, 0, 1, 0x70, flags, 9, 9, 0, 0, 0, 0];
    [&header[..], &[2, 4, 5, 0, 3, 3, 2, 1], payload].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let udp = [&[9, 9, 0, 53][..], &size(8 + QUERY.len()), &[0, 0], QUERY].concat();
    let (outside, query) = (Ipv4Addr::new(203, 0, 113, 1), [&size(QUERY.len()), QUERY].concat());
    let fin = 1 + u8::try_from(query.len()).unwrap();
    let lookup = [tcp(0, 0x02, b""), tcp(1, 0x10, b""), tcp(1, 0x18, &query), tcp(fin, 0x11, b"")];
    let solicitation = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &GATEWAY.v6.octets()].concat();
    let inputs = [
        lookup.map(|segment| ipv4(6, GATEWAY.v4, &segment)).into(),
        vec![ipv4(17, GATEWAY.v4, &udp), ipv4(17, outside, &udp), ipv4(6, outside, &tcp(0, 0x02, b""))],
        vec![arp(GATEWAY.v4), ipv4(1, GATEWAY.v4, b"\x08\0\0\0ping"), ipv4(1, outside, b"\x08\0\0\0ping")],
        vec![
            ipv6(58, &solicitation),
            ipv6(58, b"\x80\0\0\0ping"),
            ipv6(17, &udp),
            ipv6(6, &tcp(0, 0x02, b"")),
        ],
    ];
    inputs.map(|frames: Vec<_>| frames.join(SEPARATOR)).into()
}

fn ipv4_in(frame: &mut [u8]) -> Option<&mut [u8]> {
    (frame.len() >= ETHERNET + 20 && frame[12..ETHERNET] == IPV4).then(|| &mut frame[ETHERNET..])
}

fn tcp_in(packet: &mut [u8]) -> Option<TcpPacket<&mut [u8]>> {
    let header = Ipv4Packet::new_checked(&*packet).ok().filter(|it| it.next_header() == IpProtocol::Tcp)?;
    let start = header.header_len().into();
    TcpPacket::new_checked(&mut packet[start..]).ok()
}

fn mend(frame: &mut [u8], base: TcpSeqNumber) -> Option<()> {
    let packet = ipv4_in(frame)?;
    let total = size(packet.len());
    packet[2..4].copy_from_slice(&total);
    Ipv4Packet::new_checked(&mut *packet).ok()?.fill_checksum();
    let mut segment = tcp_in(packet)?;
    segment.set_ack_number(TcpSeqNumber(segment.ack_number().0.wrapping_add(base.0)));
    Some(())
}

async fn converse(input: &[u8]) -> std::io::Result<bool> {
    let config = Config { policy: Policy::new(Net::None, &[], &[])?, ..Config::default() };
    let gateway = Gateway::new(config, |entry| {
        // The gateway answers for its own names.
        let is_own = entry.name.as_ref().is_some_and(|name| name.ends_with(".marcot.internal"));
        assert!(entry.verdict == EgressVerdict::Denied || is_own, "{entry:?}");
    })?;
    let (guest, other) = UnixDatagram::pair()?;
    gateway.attach(Link::Tap(other.into_std()?.into()), Connections::Drop)?;
    let (mut base, mut buffer) = (TcpSeqNumber(0), vec![0; 2 * LONGEST]);
    for frame in split(input) {
        let mut frame = frame[..frame.len().min(LONGEST)].to_vec();
        mend(&mut frame, base);
        // The second round brings what the gateway's other tasks have to say.
        for frame in [frame, arp(GATEWAY.v4)] {
            guest.send(&[&VNET_HEADER[..], &frame].concat()).await?;
            guest.send(&[&VNET_HEADER[..], &arp(MARK)].concat()).await?;
            loop {
                let length = guest.recv(&mut buffer).await?;
                let answer = &mut buffer[VNET_HEADER.len()..length];
                assert_eq!(answer[..12], [GUEST_MAC, GATEWAY_MAC].concat());
                let Some(packet) = ipv4_in(answer) else {
                    if answer.get(28..32) == Some(&MARK.octets()) { break } else { continue }
                };
                assert!(Ipv4Packet::new_checked(&*packet).unwrap().verify_checksum());
                base = tcp_in(packet).filter(|segment| segment.syn()).map_or(base, |syn| syn.seq_number());
            }
        }
    }
    Ok(gateway.stats().malformed == 0)
}

pub fn run(input: &[u8]) -> bool {
    let answered = async { tokio::time::timeout(std::time::Duration::from_secs(120), converse(input)).await };
    runtime().block_on(answered).expect("the gateway has fallen silent").unwrap()
}
