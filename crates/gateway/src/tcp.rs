//! Our end of one TCP connection with the guest. It does no I/O and reads no clock.
//!
//! The link is memory: it never reorders, and loses frames only when a queue overflows or QEMU is replaced.
//! So there is no congestion control, no queue of segments out of order and no TIME-WAIT, and after a loss all
//! that is unacknowledged goes again. Buffers hold only what is waiting, and an idle connection has none.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use marcot_protocol::net::MTU;
use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber};

/// What fits the MTU beside IPv6's and TCP's headers.
pub const MAX_SEGMENT: u16 = MTU - 60;
/// Lets a window reach 1 MiB.
const SCALE: u8 = 4;
const FIRST_TIMEOUT: Duration = Duration::from_millis(200);

pub trait Sink {
    fn is_full(&self) -> bool;
    fn send(&mut self, segment: &TcpRepr);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The guest's SYN waits for the upstream's answer.
    Ringing,
    Answering,
    /// Our SYN waits for the guest's answer.
    Calling,
    Open,
    Closed,
    Reset,
}

/// What follows the bytes that have been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Fin,
    Reset,
}

pub struct Tcp {
    pub phase: Phase,
    pub deadline: Option<Instant>,
    timeouts: u32,
    /// The least window that it keeps. The guest stalls on one that is smaller than a segment.
    floor: usize,

    /// The sequence number of the first byte of `outgoing`.
    base: u32,
    outgoing: VecDeque<u8>,
    pub ending: Option<Ending>,
    is_fin_acked: bool,
    /// How far past `base` we have sent since the last loss, and ever. A SYN or a FIN counts as one.
    sent: usize,
    highest: usize,
    /// Up to here, duplicate ACKs come from what was sent twice.
    recovering: Option<usize>,
    duplicates: u32,
    guest_window: usize,
    guest_scale: Option<u8>,
    guest_segment: usize,

    expected: u32,
    pub incoming: Vec<u8>,
    pub has_fin: bool,
    /// What is left of the window that the guest was told of.
    offered: usize,
    is_ack_due: bool,
    /// Nobody will read any more.
    pub is_orphan: bool,
}

#[allow(clippy::cast_possible_truncation, reason = "sequence numbers wrap")]
fn advance(number: u32, by: usize) -> u32 {
    number.wrapping_add(by as u32)
}

fn number(sequence: TcpSeqNumber) -> u32 {
    sequence.0.cast_unsigned()
}

/// A segment with no data. Its ports are filled in when it is sent.
pub fn bare(control: TcpControl, sequence: u32, ack: Option<u32>) -> TcpRepr<'static> {
    TcpRepr {
        src_port: 0,
        dst_port: 0,
        control,
        seq_number: TcpSeqNumber(sequence.cast_signed()),
        ack_number: ack.map(|ack| TcpSeqNumber(ack.cast_signed())),
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// Answers a segment that belongs to no connection.
pub fn refuse(segment: &TcpRepr, sink: &mut impl Sink) {
    match (segment.control, segment.ack_number) {
        (TcpControl::Rst, _) => {}
        (_, Some(ack)) => sink.send(&bare(TcpControl::Rst, number(ack), None)),
        (_, None) => {
            sink.send(&bare(
                TcpControl::Rst,
                0,
                Some(advance(number(segment.seq_number), segment.segment_len())),
            ));
        }
    }
}

impl Tcp {
    /// A connection that we open, or with the guest's `syn`, one that waits for [`Tcp::answer`].
    pub fn new(syn: Option<&TcpRepr>, base: u32, limit: usize) -> Tcp {
        let mut tcp = Tcp {
            phase: Phase::Calling,
            deadline: None,
            timeouts: 0,
            floor: limit.min(128 << 10),
            base,
            outgoing: VecDeque::new(),
            ending: None,
            is_fin_acked: false,
            sent: 0,
            highest: 0,
            recovering: None,
            duplicates: 0,
            guest_window: 0,
            guest_scale: Some(0),
            guest_segment: 0,
            expected: 0,
            incoming: Vec::new(),
            has_fin: false,
            offered: 0,
            is_ack_due: false,
            is_orphan: false,
        };
        if let Some(syn) = syn {
            tcp.phase = Phase::Ringing;
            tcp.learn(syn);
        }
        tcp
    }

    fn learn(&mut self, syn: &TcpRepr) {
        self.expected = advance(number(syn.seq_number), 1);
        self.guest_window = syn.window_len.into();
        self.guest_scale = syn.window_scale.map(|scale| scale.min(14));
        self.guest_segment = syn.max_seg_size.unwrap_or(536).clamp(536, MAX_SEGMENT).into();
    }

    pub fn answer(&mut self) {
        if self.phase == Phase::Ringing {
            self.phase = Phase::Answering;
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::Reset)
    }

    /// Whether a SYN is a repeat of the one that began this connection.
    pub fn began_with(&self, syn: &TcpRepr) -> bool {
        matches!(self.phase, Phase::Ringing | Phase::Answering | Phase::Open)
            && advance(number(syn.seq_number), 1) == self.expected
    }

    /// How many bytes may be written.
    pub fn room(&self, limit: usize) -> usize {
        limit.saturating_sub(self.outgoing.len())
    }

    pub fn write(&mut self, bytes: &[u8]) {
        if self.outgoing.is_empty() {
            (self.deadline, self.timeouts) = (None, 0);
        }
        self.outgoing.extend(bytes);
    }

    pub fn abort(&mut self, sink: &mut impl Sink) {
        if !self.is_over() {
            sink.send(&bare(TcpControl::Rst, self.next(), Some(self.expected)));
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        (self.phase, self.deadline, self.outgoing) = (Phase::Reset, None, VecDeque::new());
    }

    /// The sequence number for a segment without data, which must lie in the guest's window.
    fn next(&self) -> u32 {
        advance(self.base, self.highest.min(self.guest_window))
    }

    /// Takes in a segment. [`Tcp::transmit`] must follow, but need not follow each.
    pub fn receive(&mut self, segment: &TcpRepr, sink: &mut impl Sink) {
        let acked = segment.ack_number.map(|ack| number(ack).wrapping_sub(self.base) as usize);
        let ahead = number(segment.seq_number).wrapping_sub(self.expected) as usize;
        match (self.phase, segment.control, acked) {
            (Phase::Calling, TcpControl::Rst, Some(1)) => return self.forget(),
            (Phase::Calling, TcpControl::Syn, Some(1)) => {
                self.learn(segment);
                self.is_ack_due = true;
                return self.establish();
            }
            // The guest has an older connection between the same ports.
            (Phase::Calling, ..) => return refuse(segment, sink),
            (_, TcpControl::Rst, _) if ahead <= self.offered => return self.forget(),
            (Phase::Open, TcpControl::Rst | TcpControl::Syn, _) => return self.is_ack_due = true,
            (Phase::Answering, TcpControl::Syn, _) => return self.sent = 0,
            (Phase::Answering, TcpControl::None | TcpControl::Psh | TcpControl::Fin, Some(1)) => {
                self.establish();
                self.acknowledge(0, segment);
            }
            (Phase::Open, _, Some(acked)) if acked <= self.highest => self.acknowledge(acked, segment),
            (Phase::Open, _, Some(_)) => {}
            _ => return,
        }
        let behind = self.expected.wrapping_sub(number(segment.seq_number)) as usize;
        self.is_ack_due |= segment.segment_len() > 0 || behind == 1;
        match segment.payload.get(behind..) {
            _ if self.has_fin => {}
            Some([_, ..]) if self.is_orphan => self.abort(sink),
            Some(new) => {
                let taken = new.len().min(self.offered);
                self.incoming.extend_from_slice(&new[..taken]);
                self.offered -= taken;
                self.has_fin = segment.control == TcpControl::Fin && taken == new.len();
                self.expected = advance(self.expected, taken + usize::from(self.has_fin));
            }
            // One was lost. The guest counts these answers, to send it again without waiting.
            None if !segment.payload.is_empty() => {
                sink.send(&self.header(TcpControl::None, self.next()));
                self.is_ack_due = false;
            }
            None => {}
        }
    }

    fn establish(&mut self) {
        (self.phase, self.base, self.sent, self.highest) = (Phase::Open, advance(self.base, 1), 0, 0);
        (self.deadline, self.timeouts) = (None, 0);
    }

    fn acknowledge(&mut self, acked: usize, segment: &TcpRepr) {
        let window = usize::from(segment.window_len) << self.guest_scale.unwrap_or(0);
        if acked > 0 {
            self.is_fin_acked = acked > self.outgoing.len();
            self.outgoing.drain(..acked.min(self.outgoing.len()));
            self.base = advance(self.base, acked);
            (self.sent, self.highest) = (self.sent.saturating_sub(acked), self.highest - acked);
            self.recovering = self.recovering.and_then(|until| until.checked_sub(acked));
            (self.duplicates, self.deadline, self.timeouts) = (0, None, 0);
        } else if self.guest_window == 0 && window > 0 {
            (self.sent, self.deadline, self.timeouts) = (0, None, 0);
        } else if self.highest > 0 && segment.segment_len() == 0 && window == self.guest_window {
            self.duplicates = self.duplicates.saturating_add(1);
            if self.duplicates == 3 && self.recovering.is_none() {
                self.go_back();
            }
        }
        self.guest_window = window;
    }

    /// Takes all that is unacknowledged for lost.
    pub fn go_back(&mut self) {
        (self.sent, self.recovering) = (0, Some(self.highest).filter(|highest| *highest > 0));
    }

    fn scale(&self) -> u8 {
        if self.guest_scale.is_some() { SCALE } else { 0 }
    }

    fn header(&self, control: TcpControl, sequence: u32) -> TcpRepr<'static> {
        let window_len = u16::try_from(self.offered >> self.scale()).unwrap_or(u16::MAX);
        TcpRepr { window_len, ..bare(control, sequence, Some(self.expected)) }
    }

    /// Sends what is due. `limit` is how much may wait in `incoming`. It is false if the sink was too full.
    pub fn transmit(&mut self, limit: usize, now: Instant, sink: &mut impl Sink) -> bool {
        let is_done = match self.phase {
            Phase::Ringing | Phase::Closed | Phase::Reset => return true,
            Phase::Open => self.send_data(limit, sink),
            Phase::Answering | Phase::Calling => {
                if self.sent == 0 {
                    self.send_syn(sink);
                }
                true
            }
        };
        if !self.is_over() {
            self.deadline.get_or_insert(now + FIRST_TIMEOUT * (1 << self.timeouts.min(7)));
        }
        is_done
    }

    fn send_syn(&mut self, sink: &mut impl Sink) {
        let window_len = u16::try_from(self.floor).unwrap_or(u16::MAX);
        (self.sent, self.highest, self.offered) = (1, 1, window_len.into());
        sink.send(&TcpRepr {
            window_len,
            window_scale: self.guest_scale.map(|_| SCALE),
            max_seg_size: Some(u16::try_from(self.floor / 2).unwrap_or(u16::MAX).min(MAX_SEGMENT)),
            ..bare(TcpControl::Syn, self.base, Some(self.expected).filter(|_| self.phase == Phase::Answering))
        });
    }

    fn send_data(&mut self, limit: usize, sink: &mut impl Sink) -> bool {
        let limit = limit.max(self.floor).min(usize::from(u16::MAX) << self.scale());
        let free = limit.saturating_sub(self.incoming.len());
        self.is_ack_due |= !self.has_fin && free >= self.offered + limit / 2;
        let wants_fin = self.ending == Some(Ending::Fin) && !self.is_fin_acked;
        let end = (self.outgoing.len() + usize::from(wants_fin)).min(self.guest_window);
        if self.is_ack_due || (self.sent < end && !sink.is_full()) {
            self.offered = self.offered.max(free);
        }
        while self.sent < end && !sink.is_full() {
            let (front, back) = self.outgoing.as_slices();
            let rest =
                if self.sent < front.len() { &front[self.sent..] } else { &back[self.sent - front.len()..] };
            let payload = &rest[..rest.len().min(self.guest_segment).min(end - self.sent)];
            let is_last = self.sent + payload.len() == self.outgoing.len() && end > self.outgoing.len();
            let control = if is_last { TcpControl::Fin } else { TcpControl::Psh };
            sink.send(&TcpRepr { payload, ..self.header(control, advance(self.base, self.sent)) });
            self.sent += payload.len() + usize::from(is_last);
            (self.highest, self.is_ack_due) = (self.highest.max(self.sent), false);
        }
        if std::mem::take(&mut self.is_ack_due) {
            sink.send(&self.header(TcpControl::None, self.next()));
        }
        if self.ending == Some(Ending::Reset) && self.outgoing.is_empty() {
            self.abort(sink);
        } else if self.is_fin_acked && self.has_fin {
            (self.phase, self.deadline, self.outgoing) = (Phase::Closed, None, VecDeque::new());
        }
        self.sent >= end
    }

    /// Acts on the deadline. It is true if [`Tcp::transmit`] must follow.
    pub fn expire(&mut self, sink: &mut impl Sink) -> bool {
        self.deadline = None;
        let is_sending = !self.outgoing.is_empty() || (self.ending.is_some() && !self.is_fin_acked);
        if self.outgoing.is_empty() {
            self.outgoing = VecDeque::new();
        }
        if self.incoming.is_empty() {
            self.incoming = Vec::new();
        }
        // A guest that has closed its socket forgets it after a minute, and says so only when asked.
        if self.phase == Phase::Open && !is_sending && !self.has_fin && !self.is_orphan {
            self.timeouts = 0;
            return false;
        }
        self.timeouts = self.timeouts.saturating_add(1);
        let patience = match self.phase {
            Phase::Open if self.ending == Some(Ending::Reset) => 4,
            Phase::Open if self.is_orphan && !is_sending => 6,
            // A paused guest answers nothing, for as long as it likes.
            Phase::Open => u32::MAX,
            _ => 8,
        };
        if self.timeouts > patience {
            self.abort(sink);
        } else if self.phase == Phase::Open && (!is_sending || self.guest_window == 0) && !sink.is_full() {
            sink.send(&self.header(TcpControl::None, self.base.wrapping_sub(1)));
        }
        self.go_back();
        true
    }
}
