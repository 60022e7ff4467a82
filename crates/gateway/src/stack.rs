//! All TCP connections with the guest, their one timer, and the wire that they share.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::task::Waker;
use std::time::{Duration, Instant};

use smoltcp::wire::{TcpControl, TcpRepr};

use crate::link::Wire;
use crate::packet::{self, Ends, Packet};
use crate::tcp::{self, Sink, Tcp};

/// Each connection's buffers get an even share of this, within `SHARES`.
const BUDGET: usize = 8 << 20;
const SHARES: (usize, usize) = (16 << 10, 512 << 10);
/// The least time between two looks at all deadlines.
const TICK: Duration = Duration::from_millis(50);

pub type Id = u64;

pub struct Connection {
    pub tcp: Tcp,
    ends: Ends,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    is_queued: bool,
}

#[derive(Default)]
pub struct Stack {
    pub wire: Option<Wire>,
    connections: HashMap<Id, Connection>,
    /// Those that are not over.
    index: HashMap<Ends, Id>,
    /// Those that may have something to send.
    queue: VecDeque<Id>,
    /// No deadline is earlier.
    pub alarm: Option<Instant>,
    /// The task that reads and flushes the wire, and keeps the alarm.
    pub driver: Option<Waker>,
    last_id: Id,
    last_port: u16,
}

struct ToGuest<'a>(&'a mut Option<Wire>, Ends);

impl Sink for ToGuest<'_> {
    fn is_full(&self) -> bool {
        self.0.as_ref().is_some_and(Wire::is_full)
    }

    fn send(&mut self, segment: &TcpRepr) {
        if let Some(wire) = self.0 {
            wire.send(packet::tcp(self.1, segment));
        }
    }
}

impl Connection {
    fn wake(&mut self) {
        let tcp = &self.tcp;
        let is_readable = !tcp.incoming.is_empty() || tcp.has_fin || tcp.is_over();
        [self.reader.take_if(|_| is_readable), self.writer.take()]
            .into_iter()
            .flatten()
            .for_each(Waker::wake);
    }
}

impl Stack {
    pub fn attach(&mut self, wire: Wire) {
        self.wire = Some(wire);
        for id in self.ids() {
            self.change(id, |connection| connection.tcp.go_back());
        }
    }

    pub fn detach(&mut self) {
        self.ids().into_iter().for_each(|id| self.abort(id));
        self.wire = None;
    }

    fn ids(&self) -> Vec<Id> {
        self.index.values().copied().collect()
    }

    pub fn len(&self) -> usize {
        self.connections.len()
    }

    /// How many bytes may wait in each buffer.
    pub fn limit(&self) -> usize {
        let most = self.wire.as_ref().map_or(SHARES.1, |wire| wire.capacity.clamp(SHARES.0, SHARES.1));
        (BUDGET / self.len().max(1)).clamp(SHARES.0, most)
    }

    pub fn send(&mut self, packet: Packet) {
        if let Some(wire) = &mut self.wire {
            wire.send(packet);
        }
        self.rouse_driver(false);
    }

    fn rouse_driver(&mut self, has_new_alarm: bool) {
        if (has_new_alarm || self.wire.as_ref().is_some_and(Wire::has_backlog))
            && let Some(driver) = self.driver.take()
        {
            driver.wake();
        }
    }

    /// Draws an ACK from the guest if it has this connection, which [`Stack::receive`] then refuses.
    pub fn challenge(&mut self, ends: Ends) {
        if !self.index.contains_key(&ends) {
            self.send(packet::tcp(ends, &tcp::bare(TcpControl::Syn, rand::random(), None)));
        }
    }

    fn insert(&mut self, ends: Ends, syn: Option<&TcpRepr>) -> Id {
        self.last_id += 1;
        let tcp = Tcp::new(syn, rand::random(), self.limit());
        self.connections
            .insert(self.last_id, Connection { tcp, ends, reader: None, writer: None, is_queued: false });
        self.index.insert(ends, self.last_id);
        self.last_id
    }

    /// Ends from which the guest can be reached at a port. `is_taken` names those that UDP is using.
    pub fn free_ends(&mut self, from: IpAddr, port: u16, is_taken: impl Fn(&Ends) -> bool) -> Option<Ends> {
        (0..1 << 15).find_map(|_| {
            self.last_port = self.last_port.wrapping_add(1) | 1 << 15;
            let ends = Ends::new(port, (from, self.last_port).into());
            (!self.index.contains_key(&ends) && !is_taken(&ends)).then_some(ends)
        })
    }

    /// Sends a SYN to the guest.
    pub fn call(&mut self, from: IpAddr, port: u16) -> Option<Id> {
        let ends = self.free_ends(from, port, |_| false)?;
        let id = self.insert(ends, None);
        self.change(id, |_| ());
        Some(id)
    }

    /// Takes in a segment. If it begins a connection, the caller must make a stream of it.
    pub fn receive(&mut self, ends: Ends, segment: &TcpRepr) -> Option<Id> {
        let is_syn = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        let known = self.index.get(&ends).and_then(|id| Some((*id, self.connections.get_mut(id)?)));
        match known {
            Some((id, connection)) if !is_syn || connection.tcp.began_with(segment) => {
                connection.tcp.receive(segment, &mut ToGuest(&mut self.wire, ends));
                if !std::mem::replace(&mut connection.is_queued, true) {
                    self.queue.push_back(id);
                }
                return None;
            }
            // The guest has given up the old one.
            Some((id, _)) => drop(self.change(id, |connection| connection.tcp.forget())),
            None if is_syn => {}
            None => {
                tcp::refuse(segment, &mut ToGuest(&mut self.wire, ends));
                return None;
            }
        }
        Some(self.insert(ends, Some(segment)))
    }

    pub fn get(&mut self, id: Id) -> Option<&mut Connection> {
        self.connections.get_mut(&id)
    }

    /// Does something to a connection, and sends what follows from it.
    pub fn change<T>(&mut self, id: Id, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        let limit = self.limit();
        let connection = self.connections.get_mut(&id)?;
        let outcome = change(connection);
        let ends = connection.ends;
        let is_done = connection.tcp.transmit(limit, Instant::now(), &mut ToGuest(&mut self.wire, ends));
        if !is_done && !std::mem::replace(&mut connection.is_queued, true) {
            self.queue.push_back(id);
        }
        let alarm =
            connection.tcp.deadline.filter(|deadline| self.alarm.is_none_or(|alarm| *deadline < alarm));
        self.alarm = alarm.or(self.alarm);
        if connection.tcp.is_over() {
            connection.wake();
            if self.index.get(&ends) == Some(&id) {
                self.index.remove(&ends);
            }
            if connection.tcp.is_orphan {
                self.connections.remove(&id);
            }
        }
        self.rouse_driver(alarm.is_some());
        Some(outcome)
    }

    /// Resets a connection now, with all that waits in it.
    pub fn abort(&mut self, id: Id) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.tcp.abort(&mut ToGuest(&mut self.wire, connection.ends));
            connection.tcp.forget();
            (connection.tcp.incoming, connection.tcp.has_fin) = (Vec::new(), false);
            self.change(id, |_| ());
        }
    }

    /// Gives each waiting connection a turn. One that fills the wire goes behind those that it kept waiting.
    pub fn run_queue(&mut self) {
        let mut kept_waiting = Vec::new();
        for _ in 0..self.queue.len() {
            let Some(id) = self.queue.pop_front() else { break };
            let (was_full, length) = (self.wire.as_ref().is_some_and(Wire::is_full), self.queue.len());
            self.change(id, |connection| {
                connection.is_queued = false;
                connection.wake();
            });
            if was_full && self.queue.len() > length {
                kept_waiting.extend(self.queue.pop_back());
            }
        }
        kept_waiting.into_iter().rev().for_each(|id| self.queue.push_front(id));
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn ring_alarm(&mut self) {
        let now = Instant::now();
        let mut due = Vec::new();
        for (id, Connection { tcp, ends, .. }) in &mut self.connections {
            if tcp.deadline.is_some_and(|at| at <= now) && tcp.expire(&mut ToGuest(&mut self.wire, *ends)) {
                due.push(*id);
            }
        }
        for id in due {
            self.change(id, |_| ());
        }
        let next = self.connections.values().filter_map(|connection| connection.tcp.deadline).min();
        self.alarm = next.map(|next| next.max(now + TICK));
    }
}
