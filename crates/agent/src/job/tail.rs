//! The end of a job's output, for a host that attaches again.

use std::collections::VecDeque;

use bytes::Bytes;

/// How much is held at least. The newest piece is always held whole, since it may not have been sent.
const HELD: usize = 64 << 10;
/// Bounds what the bookkeeping takes when output comes a byte at a time.
const PIECE_LIMIT: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Stdout,
    Stderr,
}

#[derive(Default)]
pub struct Tail {
    pieces: VecDeque<(Lane, Bytes)>,
    start: u64,
    length: usize,
}

impl Tail {
    pub fn push(&mut self, lane: Lane, data: Bytes) {
        self.length += data.len();
        self.pieces.push_back((lane, data));
        while let Some(oldest) = self.pieces.front().map(|(_, data)| data.len())
            && (self.length - oldest >= HELD || self.pieces.len() > PIECE_LIMIT)
        {
            self.pieces.pop_front();
            self.length -= oldest;
            self.start += oldest as u64;
        }
    }

    /// The offset of the first byte that is held.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn pieces(&self) -> impl Iterator<Item = (Lane, Bytes)> {
        self.pieces.iter().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_is_the_output_from_its_offset_on() {
        let (mut tail, mut output) = (Tail::default(), Vec::new());
        for (round, size) in (0..=255).zip([1, 5000, 300_000, 17, HELD].into_iter().cycle()) {
            output.resize(output.len() + size, round);
            tail.push(Lane::Stdout, vec![round; size].into());
            let held = tail.pieces().map(|(_, data)| data).collect::<Vec<_>>().concat();
            assert!(held == output[usize::try_from(tail.start()).unwrap()..]);
            assert!(held.len() >= size.max(HELD.min(output.len())) && held.len() < HELD + 300_000);
        }
    }

    #[test]
    fn tiny_pieces_are_bounded_and_keep_their_lanes() {
        let mut tail = Tail::default();
        for lane in [Lane::Stdout, Lane::Stderr].into_iter().cycle().take(PIECE_LIMIT + 1) {
            tail.push(lane, Bytes::from_static(b"x"));
        }
        assert_eq!((tail.start(), tail.pieces().count()), (1, PIECE_LIMIT));
        assert_eq!(tail.pieces().next().unwrap().0, Lane::Stderr);
    }
}
