//! Decides where everything lies on a disk, and writes its metadata.
//!
//! First come the inodes, then the blocks of large directories, then the files. The kernel reads metadata
//! one block at a time, so siblings' inodes lie side by side, and links and small directories lie right
//! behind their inodes.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::ops::Range;

use marcot_api::Result;
use marcot_store::{Batch, Blob, BlobWriter, ByteString, Entry, Kind, TreeId};

use super::Extent;
use super::format::{self, BLOCK, Content, Dirent, INODE_SIZE, NO_BLOCK, SLOT, fit};
use crate::content::data_ranges;

/// A sparse file's chunks grow until its table has at most this many entries, and so many more for each run
/// of data. So a file of a terabyte with a few bytes in it costs little.
const CHUNKS: u64 = 4096;
const CHUNKS_PER_RUN: u64 = 64;
const MAX_CHUNK_BITS: u32 = 31;
/// The memory for a tree's names and inodes: enough for five million files.
const MAX_MEMORY: usize = 2 << 30;

pub struct Laid {
    pub metadata: Blob,
    pub extents: Vec<Extent>,
    pub blocks: u32,
}

struct Node {
    entry: Entry,
    links: u32,
    /// Of a directory: sorted names, `.` and `..` among them, and their nodes.
    children: Vec<(ByteString, usize)>,
    /// Where its inode is.
    at: u64,
    size: u64,
    place: Place,
}

/// Where a node's content is. Blocks count from the start of their region.
#[derive(Clone)]
enum Place {
    Nowhere,
    /// Among the metadata.
    Near {
        block: u32,
        inline: bool,
    },
    Data(u32),
    Chunks {
        bits: u32,
        table: Vec<u32>,
    },
}

pub fn lay_out(batch: &Batch, tree: TreeId) -> Result<Laid> {
    let mut nodes = gather(batch, tree)?;
    let mut data = Data::default();
    let (mut end, mut near_blocks) = (format::SUPERBLOCK_AT + format::SUPERBLOCK_SIZE, 0);
    for index in 0..nodes.len() {
        let node = &nodes[index];
        let head = INODE_SIZE + format::xattrs(&node.entry.meta)?.len() as u64;
        let (size, place, tail) = match (&node.entry.kind, near_content(&nodes, node)?.len() as u64) {
            (Kind::File(blob), _) => (blob.size, data.place(batch, *blob)?, 0),
            (_, 0) => (0, Place::Nowhere, 0),
            (_, size) => {
                let tail = if head + size % BLOCK <= BLOCK { size % BLOCK } else { 0 };
                let block = fit(near_blocks, "the tree")?;
                near_blocks += (size - tail).div_ceil(BLOCK);
                (size, Place::Near { block, inline: tail > 0 }, tail)
            }
        };
        let mut at = end.next_multiple_of(SLOT);
        // The kernel refuses inline content that crosses a block's end.
        if at % BLOCK + head + tail > BLOCK {
            at = at.next_multiple_of(BLOCK);
        }
        end = at + head + tail;
        if let Place::Chunks { table, .. } = &place {
            end += 4 * table.len() as u64;
        }
        let node = &mut nodes[index];
        (node.at, node.size, node.place) = (at, size, place);
    }

    let near_start: u32 = fit(end.div_ceil(BLOCK), "the tree")?;
    let data_start: u32 = fit(u64::from(near_start) + near_blocks, "the tree")?;
    let blocks = fit(u64::from(data_start) + u64::from(data.blocks), "the tree")?;
    let mut uuid = [0; 16];
    uuid.copy_from_slice(&tree.0.as_bytes()[..16]);
    let root = fit(nodes[0].at / SLOT, "the root directory")?;

    let mut out = Output { blob: batch.blob_writer(), at: 0 };
    let superblock = format::Superblock { root, inodes: nodes.len() as u64, blocks, uuid };
    out.put(format::SUPERBLOCK_AT, &superblock.encode())?;
    for (index, node) in nodes.iter().enumerate() {
        let (content, tail) = match &node.place {
            Place::Nowhere => (Content::Plain(0), Vec::new()),
            Place::Data(block) => (Content::Plain(data_start + block), Vec::new()),
            Place::Near { block, inline: false } => (Content::Plain(near_start + block), Vec::new()),
            Place::Near { block, inline: true } => {
                (Content::Inline(near_start + block), split(near_content(&nodes, node)?)?.1)
            }
            Place::Chunks { bits, table } => {
                let address = |&block| if block == NO_BLOCK { block } else { data_start + block };
                (
                    Content::Chunked { bits: *bits },
                    table.iter().map(address).flat_map(u32::to_le_bytes).collect(),
                )
            }
        };
        let Entry { kind, meta, .. } = &node.entry;
        let serial = fit(index + 1, "the tree")?;
        let inode = format::Inode { kind, meta, serial, links: node.links, size: node.size, content };
        out.put(node.at, &[inode.encode()?, tail].concat())?;
    }
    for node in &nodes {
        let Place::Near { block, inline } = node.place else { continue };
        if !inline || node.size > BLOCK {
            let content = near_content(&nodes, node)?;
            out.put(
                u64::from(near_start + block) * BLOCK,
                &if inline { split(content)?.0 } else { content },
            )?;
        }
    }
    data.extents.iter_mut().for_each(|extent| extent.start += data_start);
    Ok(Laid { metadata: out.blob.finish()?, extents: data.extents, blocks })
}

/// One node for each inode, the root first, in the order in which they lie on the disk.
fn gather(batch: &Batch, tree: TreeId) -> Result<Vec<Node>> {
    let node = |entry| Node { entry, links: 0, children: Vec::new(), at: 0, size: 0, place: Place::Nowhere };
    let mut nodes = vec![node(batch.root(tree)?)];
    let mut linked = HashMap::new();
    let (mut pending, mut memory) = (vec![(0, 0)], 0);
    while let Some((dir, parent)) = pending.pop() {
        let mut entries = batch.children(&nodes[dir].entry)?;
        // Directories are long, with their entries; apart from them, 64 files share a block.
        entries.sort_by_key(|(_, entry)| entry.is_dir());
        let mut children = vec![(ByteString::from("."), dir), (ByteString::from(".."), parent)];
        let first_pending = pending.len();
        for (name, entry) in entries {
            let xattrs = entry.meta.xattrs.iter().map(|(name, value)| 128 + name.len() + value.len());
            memory += size_of::<Node>()
                + 64
                + name.len()
                + entry.target().map_or(0, <[u8]>::len)
                + xattrs.sum::<usize>();
            if memory > MAX_MEMORY {
                return Err(format::too_large("the list of files"));
            }
            let index =
                entry.link.map_or(nodes.len(), |_| *linked.entry(entry.clone()).or_insert(nodes.len()));
            if index == nodes.len() {
                if entry.is_dir() {
                    pending.push((index, dir));
                }
                nodes.push(node(entry));
            }
            children.push((name, index));
        }
        pending[first_pending..].reverse();
        children.iter().for_each(|&(_, index)| nodes[index].links += 1);
        children.sort_unstable();
        nodes[dir].children = children;
    }
    Ok(nodes)
}

/// The content of a directory or a symbolic link. Its length does not depend on where inodes are.
fn near_content(nodes: &[Node], node: &Node) -> Result<Vec<u8>> {
    if let Some(target) = node.entry.target() {
        return Ok(target.to_vec());
    }
    let entries = node.children.iter().map(|(name, index)| Dirent {
        name,
        inode: nodes[*index].at / SLOT,
        file_type: format::file_type(&nodes[*index].entry.kind).1,
    });
    format::directory(&entries.collect::<Vec<_>>())
}

/// The whole blocks, and the rest.
fn split(mut content: Vec<u8>) -> Result<(Vec<u8>, Vec<u8>)> {
    let tail = content.split_off(fit(content.len() as u64 / BLOCK * BLOCK, "a directory")?);
    Ok((content, tail))
}

/// The region of file content. Equal files share their blocks.
#[derive(Default)]
struct Data {
    extents: Vec<Extent>,
    blocks: u32,
    placed: HashMap<Blob, Place>,
}

impl Data {
    fn place(&mut self, batch: &Batch, blob: Blob) -> Result<Place> {
        if blob.size == 0 {
            return Ok(Place::Nowhere);
        }
        if let Some(place) = self.placed.get(&blob) {
            return Ok(place.clone());
        }
        let blocks = blob.size.div_ceil(BLOCK);
        let runs: Vec<Range<u64>> = data_ranges(batch, blob)?
            .iter()
            .map(|range| range.start / BLOCK..range.end.div_ceil(BLOCK))
            .collect();
        let place = if runs.len() == 1 && runs[0] == (0..blocks) {
            Place::Data(self.allot(blob, 0..blocks)?)
        } else {
            self.chunks(blob, &runs)?
        };
        self.placed.insert(blob, place.clone());
        Ok(place)
    }

    fn chunks(&mut self, blob: Blob, runs: &[Range<u64>]) -> Result<Place> {
        let blocks = blob.size.div_ceil(BLOCK);
        let most = CHUNKS + CHUNKS_PER_RUN * runs.len() as u64;
        let edges = runs.iter().flat_map(|run| [run.start, run.end]).filter(|&edge| edge != blocks);
        let exact = edges.fold(blocks.next_power_of_two(), |all, edge| all | edge).trailing_zeros();
        let bits = exact.max(blocks.div_ceil(most).next_power_of_two().trailing_zeros()).min(MAX_CHUNK_BITS);
        let mut table = Vec::new();
        for run in runs {
            let first = (run.start >> bits).max(table.len() as u64);
            let end = run.end.div_ceil(1 << bits);
            if first < end {
                let start = self.allot(blob, first << bits..(end << bits).min(blocks))?;
                table.resize(fit(first, "a sparse file")?, NO_BLOCK);
                table.extend((0..fit::<u32, _>(end - first, "a sparse file")?).map(|n| start + (n << bits)));
            }
        }
        table.resize(fit(blocks.div_ceil(1 << bits), "a sparse file")?, NO_BLOCK);
        Ok(Place::Chunks { bits, table })
    }

    /// Gives these blocks of a blob a place.
    fn allot(&mut self, blob: Blob, blocks: Range<u64>) -> Result<u32> {
        let start = self.blocks;
        self.blocks = fit(u64::from(start) + (blocks.end - blocks.start), "the tree")?;
        self.extents.push(Extent { start, blocks: self.blocks - start, blob, offset: blocks.start * BLOCK });
        Ok(start)
    }
}

struct Output {
    blob: BlobWriter,
    at: u64,
}

impl Output {
    /// Writes at a place that is not behind what was written.
    fn put(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        if at > self.at {
            io::copy(&mut io::repeat(0).take(at - self.at), &mut self.blob)?;
        }
        self.at = at + bytes.len() as u64;
        self.blob.write_all(bytes)
    }
}
