//! Sums up what the gateway reports: for the next node, and for the command that was refused something.

use std::collections::{HashMap, VecDeque};

use marcot_api::{Contact, EgressEntry, EgressKind, EgressVerdict, Timestamp};
use serde::{Deserialize, Serialize};

/// The most places that a node lists. The rest are counted together, under [`ELSEWHERE`].
const MAX_CONTACTS: usize = 100;
const ELSEWHERE: &str = "(others)";
const MAX_DETAIL: usize = 200;
const MAX_DENIALS: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Contacts {
    pending: Vec<Contact>,
    /// The bytes of open connections that are already in `pending` or in a node.
    counted: HashMap<Timestamp, (u64, u64)>,
    /// The latest, each with its time.
    denials: VecDeque<(Timestamp, String)>,
}

fn host(entry: &EgressEntry) -> String {
    entry.name.clone().or(entry.address.map(|it| it.to_string())).unwrap_or_default()
}

impl Contacts {
    /// Takes note of something that has ended, or of how far a connection has come.
    pub fn note(&mut self, entry: &EgressEntry) {
        let is_connection = matches!(entry.kind, EgressKind::Tcp | EgressKind::Udp);
        let before = match entry.duration {
            _ if !is_connection || entry.verdict != EgressVerdict::Allowed => None,
            None => self.counted.insert(entry.time, (entry.sent, entry.received)),
            Some(_) => self.counted.remove(&entry.time),
        };
        if entry.verdict == EgressVerdict::Denied {
            self.note_denial(entry);
        }
        let (sent, received) = before.unwrap_or_default();
        let (sent, received) = (entry.sent.saturating_sub(sent), entry.received.saturating_sub(received));
        if before.is_some() && sent + received == 0 {
            return;
        }
        let detail = entry.detail.as_ref().filter(|_| entry.kind == EgressKind::Http);
        let (kind, verdict, port) = (entry.kind, entry.verdict, entry.port);
        let detail = detail.map(|text| text.chars().take(MAX_DETAIL).collect());
        let mut new =
            Contact { kind, verdict, host: host(entry), port, detail, count: 0, sent: 0, received: 0 };
        let place = |pending: &[Contact], new: &Contact| {
            let is_same = |it: &Contact| {
                (it.kind, it.verdict, it.port, &it.host, &it.detail)
                    == (kind, verdict, new.port, &new.host, &new.detail)
            };
            pending.iter().position(is_same)
        };
        if self.pending.len() >= MAX_CONTACTS && place(&self.pending, &new).is_none() {
            (new.host, new.port, new.detail) = (ELSEWHERE.into(), None, None);
        }
        let at = place(&self.pending, &new).unwrap_or_else(|| {
            self.pending.push(new);
            self.pending.len() - 1
        });
        let contact = &mut self.pending[at];
        contact.count += u64::from(before.is_none() || contact.count == 0);
        contact.sent += sent;
        contact.received += received;
    }

    fn note_denial(&mut self, entry: &EgressEntry) {
        let port = entry.port.filter(|_| entry.kind != EgressKind::Dns);
        let port = port.map(|port| format!(" port {port}")).unwrap_or_default();
        let why = entry.detail.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        let remedy =
            entry.rule.as_ref().map(|rule| format!("; `--allow {rule}` allows it")).unwrap_or_default();
        let text = format!("the network's rules denied {}{port}{why}{remedy}", host(entry));
        self.denials.retain(|(_, known)| *known != text);
        self.denials.push_back((Timestamp::now(), text));
        self.denials.drain(..self.denials.len().saturating_sub(MAX_DENIALS));
    }

    pub fn denials_since(&self, time: Timestamp) -> impl Iterator<Item = &String> {
        self.denials.iter().filter(move |(when, _)| *when >= time).map(|(_, text)| text)
    }

    /// All that is in no node yet. It stays until [`Contacts::clear`], since the node may fail.
    pub fn pending(&mut self, open: &[EgressEntry]) -> Vec<Contact> {
        open.iter().for_each(|entry| self.note(entry));
        self.pending.clone()
    }

    pub fn clear(&mut self) {
        self.pending.clear();
    }
}

#[cfg(test)]
mod tests {
    use marcot_api::Span;

    use super::*;

    fn entry(name: &str, received: u64, ended: bool) -> EgressEntry {
        EgressEntry {
            time: Timestamp::UNIX_EPOCH,
            kind: EgressKind::Tcp,
            verdict: EgressVerdict::Allowed,
            name: Some(name.into()),
            address: None,
            port: Some(443),
            detail: None,
            rule: None,
            sent: 0,
            received,
            duration: ended.then_some(Span(Default::default())),
        }
    }

    #[test]
    fn a_connection_that_outlives_a_node_is_in_the_next_only_if_it_carried_more() {
        let mut contacts = Contacts::default();
        for (so_far, new) in [(5, Some(5)), (5, None), (8, Some(3))] {
            assert_eq!(contacts.pending(&[entry("a", so_far, false)]).pop().map(|it| it.received), new);
            contacts.clear();
        }
        contacts.note(&entry("a", 8, true));
        assert_eq!((contacts.pending(&[]), contacts.counted.len()), (vec![], 0));
    }

    #[test]
    fn any_number_of_places_takes_bounded_room_and_all_are_counted() {
        let mut contacts = Contacts::default();
        (0..1000).for_each(|number| contacts.note(&entry(&number.to_string(), 1, true)));
        let pending = contacts.pending(&[]);
        assert_eq!((pending.len(), pending.iter().map(|it| it.count).sum()), (MAX_CONTACTS + 1, 1000u64));
    }
}
