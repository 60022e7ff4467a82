//! Carries a tar from the thread that produces it to those that store it, without copying.
//!
//! A fixed number of buffers goes round. That is the only limit on how far one thread runs ahead of another.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use sha2::{Digest as _, Sha256};

use crate::digest::Digest;

const BUFFER_SIZE: usize = 256 << 10;
const BUFFERS: usize = 64;

struct Buffer {
    bytes: Vec<u8>,
    home: Sender<Vec<u8>>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Nobody waits for it once the producer has finished.
        let _ = self.home.send(std::mem::take(&mut self.bytes));
    }
}

/// A part of the stream. Its buffer is used again when no slice of it is left.
pub struct Slice(Arc<Buffer>, Range<usize>);

impl Slice {
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes[self.1.clone()]
    }
}

pub fn pipe() -> (Feed, Drain) {
    let (home, empty) = channel();
    let (full, slices) = channel();
    let bytes = vec![0; BUFFER_SIZE];
    let feed = Feed { bytes, filled: 0, made: 1, home, empty, full, hash: Sha256::new(), size: 0 };
    (feed, Drain { slices, current: None })
}

/// The writing end, which also hashes.
pub struct Feed {
    bytes: Vec<u8>,
    filled: usize,
    made: usize,
    home: Sender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
    full: Sender<Slice>,
    hash: Sha256,
    size: u64,
}

impl Feed {
    /// Takes all that `from` has.
    pub fn take_from(&mut self, mut from: impl Read) -> io::Result<()> {
        loop {
            match from.read(self.room()?) {
                Ok(0) => return Ok(()),
                Ok(length) => self.filled += length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Ends the stream, and gives its digest and length.
    pub fn finish(mut self) -> io::Result<(Digest, u64)> {
        self.pass_on()?;
        Ok((self.hash.into(), self.size))
    }

    fn room(&mut self) -> io::Result<&mut [u8]> {
        if self.filled == BUFFER_SIZE {
            self.pass_on()?;
            self.bytes = match self.empty.try_recv() {
                Ok(bytes) => bytes,
                Err(_) if self.made == BUFFERS => self.empty.recv().map_err(io::Error::other)?,
                Err(_) => {
                    self.made += 1;
                    vec![0; BUFFER_SIZE]
                }
            };
        }
        Ok(&mut self.bytes[self.filled..])
    }

    fn pass_on(&mut self) -> io::Result<()> {
        let filled = std::mem::take(&mut self.filled);
        self.hash.update(&self.bytes[..filled]);
        self.size += filled as u64;
        let buffer = Buffer { bytes: std::mem::take(&mut self.bytes), home: self.home.clone() };
        self.full.send(Slice(Arc::new(buffer), 0..filled)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for Feed {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let length = self.room()?.write(data)?;
        self.filled += length;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The reading end.
pub struct Drain {
    slices: Receiver<Slice>,
    current: Option<Slice>,
}

impl Drain {
    /// The next bytes, at most `limit` of them; nothing at the end.
    pub fn slice(&mut self, limit: u64) -> Option<Slice> {
        let Slice(buffer, range) = self.current.take().or_else(|| self.slices.recv().ok())?;
        let end = range.start + range.len().min(limit.try_into().unwrap_or(usize::MAX));
        self.current = (end < range.end).then(|| Slice(buffer.clone(), end..range.end));
        Some(Slice(buffer, range.start..end))
    }
}

impl Read for Drain {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.slice(into.len() as u64).map_or(Ok(0), |slice| slice.bytes().read(into))
    }
}
