//! Reads files with their holes, and takes digests, so that what is unchanged need not be sent.

use std::hash::{BuildHasher, Hash, RandomState};
use std::io;
use std::sync::LazyLock;

use marcot_protocol::edit::{Edit, Sink};
use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, pread};
use xxhash_rust::xxh3::Xxh3;

use crate::path::At;
use crate::sys::{Node, Stat};

const BLOCK: usize = 256 << 10;
/// A file up to this size that has blocks for all of its bytes is not searched for holes.
const SMALL: u64 = 16 << 10;

/// Digests never leave the process. They are seeded, so that no two files are alike in every sandbox.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(u64, u64);

impl Digest {
    pub fn of(value: &impl Hash) -> Digest {
        let mut hasher = Xxh3::with_seed(*SEED);
        value.hash(&mut hasher);
        Digest::finish(&hasher)
    }

    #[expect(clippy::cast_possible_truncation, reason = "two halves need less alignment than a u128")]
    fn finish(hasher: &Xxh3) -> Digest {
        let digest = hasher.digest128();
        Digest((digest >> 64) as u64, digest as u64)
    }
}

/// Takes the digest of a file's content, whatever pieces it comes in.
pub struct Digester {
    data: Xxh3,
    offset: u64,
    /// The start and end of the last hole, and a digest of those before it.
    hole: (u64, u64),
    earlier: Option<Digest>,
}

impl Digester {
    pub fn new() -> Digester {
        Digester { data: Xxh3::with_seed(*SEED), offset: 0, hole: (0, 0), earlier: None }
    }

    pub fn data(&mut self, data: &[u8]) {
        self.data.update(data);
        self.offset = self.offset.saturating_add(data.len() as u64);
    }

    pub fn hole(&mut self, length: u64) {
        if self.hole.1 != self.offset {
            self.earlier = Some(Digest::of(&(self.hole, self.earlier.map(|Digest(a, b)| (a, b)))));
            self.hole.0 = self.offset;
        }
        self.offset = self.offset.saturating_add(length);
        self.hole.1 = self.offset;
    }

    pub fn finish(mut self) -> Digest {
        (self.hole, self.earlier.map(|Digest(a, b)| (a, b))).hash(&mut self.data);
        Digest::finish(&self.data)
    }
}

/// Takes edits and does nothing with them.
pub struct Discard;

impl Sink for Discard {
    fn edit(&mut self, _: Edit) -> io::Result<()> {
        Ok(())
    }

    fn data(&mut self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
pub struct Reader {
    buffer: Vec<u8>,
}

impl Reader {
    /// Sends the content up to the size in `stat`, so that it ends however fast the file grows.
    pub fn send(&mut self, file: &Node, stat: &Stat, path: &[u8], sink: &mut dyn Sink) -> io::Result<Digest> {
        let mut digester = Digester::new();
        let dense = stat.size <= SMALL && stat.allocated >= stat.size;
        let mut offset = 0;
        while offset < stat.size {
            let (start, end) =
                if dense { (0, stat.size) } else { next_data(file, offset, stat.size).at(path)? };
            if start > offset {
                digester.hole(start - offset);
                sink.edit(Edit::Hole(start - offset))?;
                offset = start;
            }
            while offset < end {
                let wanted = usize::try_from(end - offset).map_or(BLOCK, |left| left.min(BLOCK));
                if self.buffer.len() < wanted {
                    self.buffer = vec![0; wanted.next_power_of_two()];
                }
                let length = pread(file, &mut self.buffer[..wanted], offset).at(path)?;
                if length == 0 {
                    return Ok(digester.finish());
                }
                digester.data(&self.buffer[..length]);
                sink.data(&self.buffer[..length])?;
                offset += length as u64;
            }
        }
        Ok(digester.finish())
    }
}

/// The next run of data. It always ends after `offset`, even in a file that is changing.
fn next_data(file: &Node, offset: u64, size: u64) -> Result<(u64, u64), Errno> {
    let find = |target| match seek(file, target) {
        Err(Errno::NXIO) => Ok(size),
        found => found.map(|found| found.min(size)),
    };
    let start = find(SeekFrom::Data(offset))?;
    Ok((start, find(SeekFrom::Hole(start))?.max(start + 1).min(size)))
}
