//! Tar archives, to and from trees.

pub(crate) mod read;
pub(crate) mod writer;

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::ops::Range;

use marcot_api::Result;
use marcot_store::{Entry, Kind, Meta, Special, Store, TreeId};

use crate::content::{copy_range, data_ranges};
pub use crate::layer::{Ending, Layer, Names, apply, import};
pub use read::Reader;
use writer::Writer;

const BLOCK: u64 = 512;
/// In a layer or an export, a file with this many bytes of holes is written as a sparse file. Not every
/// program can read one or pass one on, so it is a last resort.
pub(crate) const SPARSE_FROM: u64 = 64 << 20;

/// What a tar says about one file.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// As it is in the tar, and so not to be trusted.
    pub path: Vec<u8>,
    pub meta: Meta,
    pub shape: Shape,
}

impl Member {
    /// One that belongs to root, and has no time and no attributes.
    pub(crate) fn plain(path: &str, mode: u16, shape: Shape) -> Member {
        Member { path: path.into(), meta: Meta { mode, ..Meta::default() }, shape }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Dir,
    /// The tar holds the ranges `data`, one after the other. The rest is holes.
    File {
        size: u64,
        data: Vec<Range<u64>>,
    },
    /// A hard link to an earlier member.
    Link(Vec<u8>),
    Special(Special),
}

impl Shape {
    /// A file without holes.
    pub fn file(size: u64) -> Shape {
        Shape::File { size, data: (size > 0).then_some(0..size).into_iter().collect() }
    }
}

/// The zeros that fill the last block of so many bytes.
pub(crate) fn padding(length: u64) -> u64 {
    length.wrapping_neg() % BLOCK
}

pub(crate) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, b"/", name].concat() }
}

/// The names in a path, without `.`, and with each `..` taken back but none beyond the root.
pub(crate) fn names(path: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts
}

/// Writes a whole tree as `./`. Files with very large holes are sparse files, in the PAX form.
pub fn export(store: &Store, tree: TreeId, out: impl Write) -> Result<()> {
    let mut packer = Packer::new(store, BufWriter::with_capacity(1 << 16, out));
    store.walk(tree, b"", |path, entry| {
        packer.add(&if path.is_empty() { b".".to_vec() } else { join(b".", path) }, entry)
    })?;
    Ok(packer.tar.finish()?)
}

/// Writes entries of trees as members.
pub(crate) struct Packer<'a, W> {
    pub tar: Writer<W>,
    store: &'a Store,
    first_names: HashMap<Entry, Vec<u8>>,
}

impl<'a, W: Write> Packer<'a, W> {
    pub fn new(store: &'a Store, out: W) -> Self {
        Packer { tar: Writer::new(out, SPARSE_FROM), store, first_names: HashMap::new() }
    }

    pub fn add(&mut self, path: &[u8], entry: &Entry) -> Result<()> {
        let member = |shape| Member { path: path.into(), meta: entry.meta.clone(), shape };
        let first =
            entry.link.map(|_| &*self.first_names.entry(entry.clone()).or_insert_with(|| path.into()));
        let shape = match (first.filter(|first| *first != path), &entry.kind) {
            (Some(first), _) => Shape::Link(first.clone()),
            (None, Kind::Dir(_)) => Shape::Dir,
            (None, Kind::Special(special)) => Shape::Special(special.clone()),
            (None, &Kind::File(blob)) => {
                let member = member(Shape::File { size: blob.size, data: data_ranges(self.store, blob)? });
                let mut content = self.store.blob_reader(blob);
                return Ok(self
                    .tar
                    .add_with(&member, |range, out| Ok(copy_range(&mut content, range, out)?))?);
            }
        };
        Ok(self.tar.add(&member(shape))?)
    }
}
