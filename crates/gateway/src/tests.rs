//! What real guests do not do: lose frames at random, and send nonsense. Nothing here opens a socket to anywhere.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use marcot_api::{EgressVerdict, Net};
use marcot_protocol::net::{GATEWAY, GUEST};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use smoltcp::wire::{TcpControl, TcpRepr};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::packet::{self, Ends, Frame, Packet};
use crate::tcp::{Ending, Phase, Sink, Tcp, bare};
use crate::{Config, Connections, Gateway, Link, Policy, lock};

#[derive(Default)]
struct Queue(VecDeque<(TcpRepr<'static>, Vec<u8>)>);

impl Sink for Queue {
    fn is_full(&self) -> bool {
        self.0.len() > 8
    }

    fn send(&mut self, segment: &TcpRepr) {
        self.0.push_back((TcpRepr { payload: &[], ..*segment }, segment.payload.into()));
    }
}

#[test]
fn every_byte_arrives_in_order_whatever_is_lost() {
    for (seed, loss) in (0..40).zip([0.0, 0.01, 0.1, 0.25].into_iter().cycle()) {
        let mut random = SmallRng::seed_from_u64(seed);
        let limit: usize = random.random_range(2000..200_000);
        let data: [Vec<u8>; 2] =
            [0, 1].map(|_| (0..random.random_range(0..100_000)).map(|_| random.random()).collect());
        let (mut queues, mut now) = ([Queue::default(), Queue::default()], Instant::now());
        // Its sequence numbers wrap.
        let mut caller = Tcp::new(None, u32::MAX - 1000, limit);
        caller.transmit(limit, now, &mut queues[1]);
        let mut ends = [caller, Tcp::new(Some(&queues[1].0[0].0), random.random(), limit)];
        ends[1].answer();
        let (mut written, mut read) = ([0_usize; 2], [Vec::new(), Vec::new()]);
        for step in 0.. {
            assert!(step < 1_000_000, "seed {seed} is stuck");
            let side: usize = random.random_range(0..2);
            let (tcp, arrival) = (&mut ends[side], queues[side].0.pop_front());
            let sink = &mut queues[1 - side];
            match arrival {
                Some(_) if random.random_bool(loss) => {}
                Some((header, payload)) => tcp.receive(&TcpRepr { payload: &payload, ..header }, sink),
                // Without loss, nothing may wait for a timer.
                None if loss > 0.0 => now += Duration::from_millis(50),
                None => {}
            }
            if tcp.deadline.is_some_and(|deadline| deadline <= now) {
                tcp.expire(sink);
            }
            let rest = &data[side][written[side]..];
            let count = rest.len().min(tcp.room(limit)).min(random.random_range(1..9000));
            match rest {
                [] => tcp.ending = Some(Ending::Fin),
                _ if count > 0 => tcp.write(&rest[..count]),
                _ => {}
            }
            written[side] += count;
            assert!(tcp.incoming.len() <= limit);
            if random.random_bool(0.2) || tcp.has_fin {
                read[side].append(&mut tcp.incoming);
            }
            tcp.transmit(limit, now, sink);
            if ends.iter().any(Tcp::is_over) {
                break;
            }
        }
        assert!(ends.iter().any(|tcp| tcp.phase == Phase::Closed), "seed {seed}");
        assert!(read[0] == data[1] && read[1] == data[0], "seed {seed}");
    }
}

#[test]
fn no_segment_makes_a_connection_panic_or_pass_its_limit() {
    use TcpControl::{Fin, Psh, Rst, Syn};
    let (mut random, now, payload) = (SmallRng::seed_from_u64(1), Instant::now(), [0; 3000]);
    for _ in 0..300 {
        let (mut tcp, mut sent) = (Tcp::new(Some(&bare(Syn, 0, None)), 0, 4000), Queue::default());
        tcp.answer();
        let mut last = (0_u32, 1_u32);
        for _ in 0..200 {
            tcp.transmit(4000, now, &mut sent);
            for (header, payload) in sent.0.drain(..) {
                let end = header.seq_number + header.segment_len() + payload.len();
                last = (header.ack_number.unwrap().0.cast_unsigned(), end.0.cast_unsigned());
            }
            let mut near = |number: u32| {
                number
                    .wrapping_add_signed(*[0, 0, 0, 1, -1, 999, -999, i32::MIN].choose(&mut random).unwrap())
            };
            let (sequence, ack) = (near(last.0), near(last.1));
            let control =
                if random.random_bool(0.02) { *[Fin, Rst, Syn].choose(&mut random).unwrap() } else { Psh };
            let (payload, window_len) =
                (&payload[..random.random_range(0..3_usize) * 1500], random.random_range(0..3_u16) * 700);
            tcp.receive(&TcpRepr { payload, window_len, ..bare(control, sequence, Some(ack)) }, &mut sent);
            assert!(tcp.incoming.len() <= 4000);
            match random.random_range(0..100) {
                0 => tcp.ending = Some(Ending::Fin),
                1..10 => _ = tcp.expire(&mut sent),
                10..30 => tcp.incoming.clear(),
                30..60 if tcp.ending.is_none() => tcp.write(payload),
                _ => {}
            }
        }
    }
}

/// The guest's end of a link to a gateway that allows nothing.
struct Guest {
    gateway: Gateway,
    link: UnixStream,
    denials: Arc<Mutex<usize>>,
}

/// Ends with which the gateway's own functions build a frame from the guest.
fn towards(remote: SocketAddr) -> Ends {
    Ends { guest: remote, remote: Ends::new(40_000, remote).guest }
}

fn bytes(mut packet: Packet) -> Vec<u8> {
    packet.complete_checksum();
    [&packet.head, packet.payload].concat()
}

impl Guest {
    fn new() -> Guest {
        let config = Config { policy: Policy::new(Net::None, &[], &[]).unwrap(), ..Config::default() };
        let denials = Arc::new(Mutex::new(0));
        let count = denials.clone();
        let audit = move |entry: marcot_api::EgressEntry| {
            *lock(&count) += usize::from(entry.verdict == EgressVerdict::Denied)
        };
        let (gateway, (link, other)) = (Gateway::new(config, audit).unwrap(), UnixStream::pair().unwrap());
        gateway.attach(Link::Stream(other.into_std().unwrap()), Connections::Drop).unwrap();
        Guest { gateway, link, denials }
    }

    async fn send(&mut self, frame: &[u8]) {
        let length = u32::try_from(frame.len()).unwrap().to_be_bytes();
        self.link.write_all(&[&length, frame].concat()).await.unwrap();
    }

    /// Has a connection refused, by which time all that was sent before has been handled.
    async fn settle(&mut self) {
        let syn =
            bytes(packet::tcp(towards((GATEWAY.v4, 1).into()), &bare(TcpControl::Syn, 0x1234_5677, None)));
        self.send(&syn).await;
        loop {
            let mut frame = vec![0; self.link.read_u32().await.unwrap() as usize];
            self.link.read_exact(&mut frame).await.unwrap();
            if frame.get(42..46) == Some(&[0x12, 0x34, 0x56, 0x78]) {
                return;
            }
        }
    }
}

const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";

#[tokio::test]
async fn malformed_packets_are_dropped_and_counted() {
    let mut guest = Guest::new();
    let remote = "203.0.113.1:7".parse().unwrap();
    let good = bytes(packet::udp(towards(remote), b"data").unwrap());
    assert!(
        matches!(packet::parse(&good, true), Ok(Frame::Udp(ends, b"data")) if ends.guest.ip() == GUEST.v4)
    );
    let changed = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
    let forged = bytes(packet::udp(Ends { guest: remote, remote }, b"data").unwrap());
    let bad = [
        vec![],
        good[..10].into(),
        good[..40].into(),
        changed(12),
        changed(14),
        changed(24),
        changed(43),
        forged,
    ];
    for frame in &bad {
        guest.send(frame).await;
    }
    guest.settle().await;
    assert_eq!((guest.gateway.stats().malformed, *lock(&guest.denials)), (bad.len() as u64, 1));
}

#[tokio::test]
async fn no_frame_stops_the_gateway() {
    let (mut guest, mut random) = (Guest::new(), SmallRng::seed_from_u64(2));
    for round in 0..6000 {
        let resolver = if random.random() { (GATEWAY.v4, 53).into() } else { (GATEWAY.v6, 53).into() };
        let mut query = QUERY.to_vec();
        query[random.random_range(0..QUERY.len())] =
            *[0, 1, 12, 0x3f, 0xc0, 0xff].choose(&mut random).unwrap();
        let syn = TcpRepr {
            window_scale: Some(random.random()),
            max_seg_size: Some(random.random()),
            ..bare(TcpControl::Syn, 1, None)
        };
        let mut frame = bytes(if round % 2 == 0 {
            packet::udp(towards(resolver), &query).unwrap()
        } else {
            packet::tcp(towards(resolver), &syn)
        });
        for _ in 0..random.random_range(0..3) {
            let at = random.random_range(0..frame.len());
            frame[at] = *[0, 1, 6, 8, 58, 128, 135, 255].choose(&mut random).unwrap();
        }
        frame.truncate(random.random_range(0..frame.len() * 8));
        // With a checksum most would get no further than that.
        let _ = packet::parse(&frame, false);
        guest.send(&frame).await;
        if round % 100 == 99 {
            guest.settle().await;
        }
    }
    assert!(guest.gateway.stats().malformed > 1000 && *lock(&guest.denials) > 100);
}

#[tokio::test]
async fn a_cut_is_for_good_and_frees_the_ports_at_once() {
    let mut guest = Guest::new();
    let [tcp, udp] = ["80", "53/udp"].map(|spec| guest.gateway.publish(spec.parse().unwrap()).unwrap().host);
    guest.gateway.cut();
    std::net::TcpListener::bind(tcp).unwrap();
    std::net::UdpSocket::bind(udp).unwrap();
    assert_eq!(guest.link.read(&mut [0]).await.unwrap(), 0);
    assert!(guest.gateway.reconfigure(Config::default()).is_err());
    assert!(guest.gateway.publish("80".parse().unwrap()).is_err());
}
