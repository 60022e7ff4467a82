//! Caps a command's output, and collects it for the reply.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use marcot_api::{Delivery, Event, ExecResult, Stdio, twin};

const COLLECT_LIMIT: u64 = 16 << 20;

fn continues_a_character(byte: &u8) -> bool {
    byte & 0xc0 == 0x80
}

/// One stream. Its head goes out as it comes; its tail is held until the end, since more may follow.
#[derive(Default)]
struct Lane {
    sent: u64,
    head_is_full: bool,
    tail: VecDeque<(u64, Bytes)>,
    held: u64,
    /// Where the first dropped byte was, and how many were dropped.
    cut: Option<(u64, u64)>,
    collected: Vec<u8>,
}

impl Lane {
    /// Returns the part that belongs to the head.
    fn take(&mut self, offset: u64, mut data: Bytes, limit: u64) -> Bytes {
        let room = if self.head_is_full { 0 } else { limit.div_ceil(2) - self.sent };
        let end = usize::try_from(room).map_or(data.len(), |room| room.min(data.len()));
        let head = data.split_to(
            (end.saturating_sub(3)..=end)
                .rfind(|end| !data.get(*end).is_some_and(continues_a_character))
                .unwrap_or(end),
        );
        self.sent += head.len() as u64;
        if !data.is_empty() {
            self.head_is_full = true;
            self.held += data.len() as u64;
            self.tail.push_back((offset + head.len() as u64, data));
            self.drop_oldest(self.held.saturating_sub(limit - self.sent));
        }
        head
    }

    fn drop_oldest(&mut self, mut count: u64) {
        while count > 0
            && let Some((offset, data)) = self.tail.front_mut()
        {
            let length = count.min(data.len() as u64);
            self.cut.get_or_insert((*offset, 0)).1 += length;
            data.advance(usize::try_from(length).unwrap_or(data.len()));
            (*offset, self.held, count) = (*offset + length, self.held - length, count - length);
            if data.is_empty() {
                self.tail.pop_front();
            }
        }
    }

    fn finish(&mut self, stream: Stdio) -> Vec<Event> {
        if self.cut.is_some() {
            let rest_of_character = self
                .tail
                .iter()
                .flat_map(|(_, data)| data)
                .take(3)
                .take_while(|byte| continues_a_character(byte));
            self.drop_oldest(rest_of_character.count() as u64);
        }
        let gap = self.cut.take().map(|(offset, length)| Event::Gap { offset, length });
        gap.into_iter()
            .chain(self.tail.drain(..).map(|(offset, data)| Event::Output { stream, offset, data }))
            .collect()
    }
}

pub(super) struct Outlet {
    collect: bool,
    limit: Option<u64>,
    stdout: Lane,
    stderr: Lane,
    lost: u64,
}

impl Outlet {
    pub fn new(delivery: &Delivery) -> Outlet {
        let limit = delivery.max_output.map(|size| size.0).or(delivery.collect.then_some(COLLECT_LIMIT));
        Outlet { collect: delivery.collect, limit, stdout: Lane::default(), stderr: Lane::default(), lost: 0 }
    }

    fn lane(&mut self, stream: Stdio) -> &mut Lane {
        if stream == Stdio::Stdout { &mut self.stdout } else { &mut self.stderr }
    }

    /// What the caller is to get of this event now.
    pub fn pass(&mut self, event: Event) -> Option<Event> {
        match (event, self.limit) {
            (Event::Output { stream, offset, data }, Some(limit)) => {
                let data =
                    Some(self.lane(stream).take(offset, data, limit)).filter(|head| !head.is_empty())?;
                self.emit(Event::Output { stream, offset, data })
            }
            (event, _) => self.emit(event),
        }
    }

    fn emit(&mut self, event: Event) -> Option<Event> {
        match &event {
            Event::Output { stream, data, .. } if self.collect => {
                self.lane(*stream).collected.extend_from_slice(data)
            }
            Event::Gap { length, .. } => {
                self.lost += length;
                return Some(event).filter(|_| !self.collect);
            }
            _ => return Some(event),
        }
        None
    }

    /// What was held back.
    pub fn flush(&mut self) -> Vec<Event> {
        let held = [self.stdout.finish(Stdio::Stdout), self.stderr.finish(Stdio::Stderr)];
        held.into_iter().flatten().filter_map(|event| self.emit(event)).collect()
    }

    pub fn complete(self, result: ExecResult) -> ExecResult {
        let ((stdout, stdout_base64), (stderr, stderr_base64)) =
            (twin(self.stdout.collected), twin(self.stderr.collected));
        ExecResult {
            stdout,
            stdout_base64,
            stderr,
            stderr_base64,
            truncated: self.lost > 0,
            lost_bytes: self.lost,
            ..result
        }
    }
}

#[cfg(test)]
mod tests {
    use marcot_api::Size;

    use super::*;

    fn collected(limit: u64, pieces: &[&[u8]]) -> ExecResult {
        let mut outlet = Outlet::new(&Delivery { collect: true, max_output: Some(Size(limit)) });
        for data in pieces {
            assert_eq!(
                outlet.pass(Event::Output { stream: Stdio::Stdout, offset: 0, data: data.to_vec().into() }),
                None
            );
        }
        assert_eq!(outlet.flush(), []);
        outlet.complete(ExecResult::default())
    }

    #[test]
    fn output_that_just_fits_is_whole() {
        let result = collected(7, &[b"abc", b"defg"]);
        assert_eq!((&*result.stdout, result.truncated), ("abcdefg", false));
    }

    #[test]
    fn head_and_tail_are_kept_and_the_loss_is_counted() {
        let result = collected(4, &[b"a", b"bcd", b"efg", b"h"]);
        assert_eq!((&*result.stdout, result.truncated, result.lost_bytes), ("abgh", true, 4));
    }

    #[test]
    fn the_cut_splits_no_character() {
        let result = collected(10, &["€€€€€€".as_bytes()]);
        assert_eq!((&*result.stdout, result.stdout_base64, result.lost_bytes), ("€€€", None, 9));
    }

    #[test]
    fn a_character_survives_two_writes() {
        assert_eq!(collected(100, &[b"\xe2\x82", b"\xac"]).stdout, "€");
    }
}
