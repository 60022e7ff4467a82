//! A tree as a read-only EROFS disk that exists nowhere in one piece.
//!
//! [`build`] stores the file system's metadata, and a table that says which of the store's blobs each data
//! block comes from. [`Disk`] puts the bytes together as they are read.

mod disk;
mod format;
mod layout;

use marcot_api::Result;
use marcot_store::{Batch, Blob, Hash, TreeId};
use serde::{Deserialize, Serialize};

pub use disk::Disk;

use crate::record::{self, Tag};
use format::BLOCK;

const DISK: Tag = *b"erofs1";
const EXTENTS: Tag = *b"extnt1";

/// A reader loads the table in pages of this many extents.
const EXTENTS_PER_PAGE: usize = 256;

/// The payload of a disk's object. Its refs are the tree, which holds every blob that an extent names, the
/// metadata and the pages.
#[derive(Serialize, Deserialize)]
struct Header {
    blocks: u32,
    /// The disk's first bytes: superblock, inodes and directories.
    metadata: Blob,
    /// Each page of extents, with the first block that it describes.
    pages: Vec<(u32, Hash)>,
}

/// Blocks of the disk that show a part of a blob, padded with zeros. Extents follow one another without gaps.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Extent {
    start: u32,
    blocks: u32,
    blob: Blob,
    offset: u64,
}

impl Extent {
    fn end(&self) -> u64 {
        (u64::from(self.start) + u64::from(self.blocks)) * BLOCK
    }
}

/// Makes the disk that shows `tree`, unless it is there, and commits it. No file's content is read. The
/// hash fixes every byte of the disk.
pub fn build(batch: &Batch, tree: TreeId) -> Result<Hash> {
    let key = format!("erofs1:{tree}");
    if let Some(disk) = batch.memo(&key)? {
        return Ok(disk);
    }
    let laid = layout::lay_out(batch, tree)?;
    let mut pages = Vec::new();
    for page in laid.extents.chunks(EXTENTS_PER_PAGE) {
        pages.push((page[0].start, record::put(batch, EXTENTS, &[], &page)?));
    }
    let mut refs = vec![tree.0, laid.metadata.hash()];
    refs.extend(pages.iter().map(|page| page.1));
    let header = Header { blocks: laid.blocks, metadata: laid.metadata, pages };
    let disk = record::put(batch, DISK, &refs, &header)?;
    batch.commit(|catalog| catalog.set_memo(&key, disk))?;
    Ok(disk)
}
