//! A job's output, addressed by offset: the most recent part, and all that an attached reader has yet to take.

use std::collections::{HashMap, VecDeque};
use std::io;

use bytes::Bytes;
use marcot_api::{Event, Stdio};
use marcot_backend::handover::Fd;
use serde::{Deserialize, Serialize};

/// How much is held for those who attach later, and how far a job may run ahead of a reader.
const CAPACITY: usize = 4 << 20;
/// What holding a piece costs besides its bytes.
const OVERHEAD: usize = 96;

#[derive(Clone)]
struct Piece {
    offset: u64,
    stream: Stdio,
    data: Bytes,
}

impl Piece {
    fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}

#[derive(Clone, Default)]
pub(super) struct Output {
    pieces: VecDeque<Piece>,
    held: usize,
    end: u64,
    /// Where each reader is.
    readers: HashMap<u64, u64>,
    readers_ever: u64,
    /// The job must end, so readers no longer hold it up.
    pub hurried: bool,
    /// The job does not wait for readers, and yet nothing that they need is dropped.
    pub may_overflow: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    end: u64,
    /// The offset, stream and length of each.
    pieces: Vec<(u64, Stdio, usize)>,
    data: Fd,
}

impl Output {
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// Says that what comes first was preceded by output that is not here.
    pub fn start_at(&mut self, offset: u64) {
        if self.pieces.is_empty() {
            self.end = self.end.max(offset.min(1 << 52));
        }
    }

    pub fn push(&mut self, stream: Stdio, data: Bytes) {
        if !data.is_empty() {
            self.held += data.len() + OVERHEAD;
            self.pieces.push_back(Piece { offset: self.end, stream, data });
            self.end = self.pieces.back().map_or(self.end, Piece::end);
            self.shrink(CAPACITY);
        }
    }

    /// Drops the oldest pieces that no reader needs, until at most `capacity` is held.
    pub fn shrink(&mut self, capacity: usize) {
        let needed = self.readers.values().copied().min().filter(|_| !self.hurried).unwrap_or(u64::MAX);
        while self.held > capacity
            && let Some(piece) = self.pieces.front().filter(|piece| piece.end() <= needed)
        {
            self.held -= piece.data.len() + OVERHEAD;
            self.pieces.pop_front();
        }
    }

    /// Whether the job has to wait for a reader.
    pub fn is_full(&self) -> bool {
        self.held > CAPACITY && !self.hurried && !self.may_overflow
    }

    pub fn add_reader(&mut self, offset: u64) -> u64 {
        self.readers_ever += 1;
        self.readers.insert(self.readers_ever, offset);
        self.readers_ever
    }

    pub fn remove_reader(&mut self, reader: u64) {
        self.readers.remove(&reader);
        self.shrink(CAPACITY);
    }

    pub fn place_of(&self, reader: u64) -> u64 {
        self.readers.get(&reader).copied().unwrap_or(self.end)
    }

    pub fn hand_over(&self) -> io::Result<Handover> {
        let pieces = self.pieces.iter().map(|it| (it.offset, it.stream, it.data.len())).collect();
        Ok(Handover { end: self.end, pieces, data: Fd::holding(self.pieces.iter().map(|it| &it.data[..]))? })
    }

    /// It has no readers.
    pub fn adopt(Handover { end, pieces, data }: Handover) -> io::Result<Output> {
        let data = data.content()?;
        let (held, mut rest) = (data.len() + pieces.len() * OVERHEAD, &data[..]);
        let piece = |(offset, stream, length)| {
            Some(Piece { offset, stream, data: Bytes::copy_from_slice(rest.split_off(..length)?) })
        };
        let pieces =
            pieces.into_iter().map(piece).collect::<Option<_>>().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Output { pieces, held, end, ..Output::default() })
    }

    pub fn has_more(&self, reader: u64) -> bool {
        self.readers.get(&reader).is_some_and(|offset| *offset < self.end)
    }

    /// What comes next for this reader: output, or a gap.
    pub fn take(&mut self, reader: u64) -> Option<Event> {
        let offset = *self.readers.get(&reader).filter(|offset| **offset < self.end)?;
        let (event, next) = match self.pieces.get(self.pieces.partition_point(|piece| piece.end() <= offset))
        {
            Some(piece) if piece.offset <= offset => {
                let data = piece.data.slice(usize::try_from(offset - piece.offset).ok()?..);
                (Event::Output { stream: piece.stream, offset, data }, piece.end())
            }
            later => {
                let next = later.map_or(self.end, |piece| piece.offset);
                (Event::Gap { offset, length: next - offset }, next)
            }
        };
        self.readers.insert(reader, next);
        self.shrink(CAPACITY);
        Some(event)
    }

    /// The last piece, cut to at most `length` bytes.
    pub fn last(&self, length: usize) -> Option<(Stdio, Bytes)> {
        self.pieces
            .back()
            .map(|piece| (piece.stream, piece.data.slice(piece.data.len().saturating_sub(length)..)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEGABYTE: u64 = 1 << 20;

    fn megabytes(output: &mut Output, count: usize) {
        (0..count).for_each(|_| output.push(Stdio::Stdout, vec![0; 1 << 20].into()));
    }

    #[test]
    fn a_reader_can_start_in_the_middle_of_a_piece() {
        let mut output = Output::default();
        output.push(Stdio::Stdout, "abc".into());
        output.push(Stdio::Stderr, "de".into());
        let reader = output.add_reader(1);
        assert_eq!(
            output.take(reader),
            Some(Event::Output { stream: Stdio::Stdout, offset: 1, data: "bc".into() })
        );
        assert_eq!(
            output.take(reader),
            Some(Event::Output { stream: Stdio::Stderr, offset: 3, data: "de".into() })
        );
        assert_eq!(output.take(reader), None);
    }

    #[test]
    fn what_nobody_read_in_time_is_a_gap() {
        let mut output = Output::default();
        megabytes(&mut output, 10);
        assert!(!output.is_full());
        let reader = output.add_reader(0);
        assert_eq!(output.take(reader), Some(Event::Gap { offset: 0, length: 7 * MEGABYTE }));
    }

    #[test]
    fn a_slow_reader_holds_the_job_up_until_it_leaves() {
        let mut output = Output::default();
        let reader = output.add_reader(0);
        megabytes(&mut output, 5);
        assert!(output.is_full());
        assert!(matches!(output.take(reader), Some(Event::Output { offset: 0, .. })));
        output.remove_reader(reader);
        assert!(!output.is_full());
    }
}
