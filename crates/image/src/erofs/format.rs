//! EROFS's on-disk structures, in the subset that Linux 5.15 reads. Numbers are little-endian.

use marcot_api::{Code, Error, Result};
use marcot_store::Kind;
use marcot_store::{Meta, Special};

pub const BLOCK: u64 = 4096;
/// An inode's number is its offset in these units.
pub const SLOT: u64 = 32;
/// Only the long form of inode has room for an mtime and 32-bit owners.
pub const INODE_SIZE: u64 = 64;
pub const SUPERBLOCK_AT: u64 = 1024;
pub const SUPERBLOCK_SIZE: u64 = 128;
/// In a chunk table, a hole.
pub const NO_BLOCK: u32 = u32::MAX;

const MAGIC: u32 = 0xE0F5_E1E2;
const COMPAT_MTIME: u32 = 2;
const INCOMPAT_CHUNKED_FILE: u32 = 4;
const DIRENT_SIZE: u64 = 12;
const XATTR_HEADER_SIZE: usize = 12;
const XATTR_PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// Narrows a number to the width of its field.
pub fn fit<T: TryFrom<U>, U>(value: U, what: &str) -> Result<T> {
    T::try_from(value).map_err(|_| too_large(what))
}

pub fn too_large(what: &str) -> Error {
    Error::new(Code::LimitExceeded, format!("{what} is too large for a root disk"))
        .hint("remove what is so large, or use `--backend namespace`")
}

pub struct Superblock {
    pub root: u16,
    pub inodes: u64,
    pub blocks: u32,
    /// overlayfs tells its lower layers apart by this.
    pub uuid: [u8; 16],
}

impl Superblock {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.extend(MAGIC.to_le_bytes());
        out.extend([0; 4]); // no checksum
        out.extend(COMPAT_MTIME.to_le_bytes());
        out.extend([12, 0]); // log2 of the block size; no extension
        out.extend(self.root.to_le_bytes());
        out.extend(self.inodes.to_le_bytes());
        out.extend([0; 12]); // build time
        out.extend(self.blocks.to_le_bytes());
        out.extend([0; 8]); // inodes and shared attributes count from block 0
        out.extend(self.uuid);
        out.extend([0; 16]); // label
        out.extend(INCOMPAT_CHUNKED_FILE.to_le_bytes());
        out.extend([0; 44]);
        out
    }
}

/// Where an inode's content is.
#[derive(Clone, Copy)]
pub enum Content {
    /// In consecutive blocks from this one.
    Plain(u32),
    /// The same, but the last, partial block follows the inode.
    Inline(u32),
    /// A table follows the inode, with a first block for each chunk of `1 << bits` blocks.
    Chunked { bits: u32 },
}

pub struct Inode<'a> {
    pub kind: &'a Kind,
    pub meta: &'a Meta,
    pub serial: u32,
    pub links: u32,
    pub size: u64,
    pub content: Content,
}

impl Inode<'_> {
    /// The inode with its attributes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let xattrs = xattrs(self.meta)?;
        let xattr_words = xattrs.len().checked_sub(XATTR_HEADER_SIZE).map_or(0, |entries| entries / 4 + 1);
        let (layout, address): (u16, u32) = match self.content {
            Content::Plain(block) => (0, block),
            Content::Inline(block) => (2, block),
            Content::Chunked { bits } => (4, bits),
        };
        let address = match self.kind {
            Kind::Special(Special::Char { major, minor } | Special::Block { major, minor }) => {
                (minor & 0xff) | (major & 0xfff) << 8 | (minor & 0xf_ff00) << 12
            }
            _ => address,
        };
        let mut out = Vec::new();
        out.extend((layout << 1 | 1).to_le_bytes());
        out.extend(fit::<u16, _>(xattr_words, "a file's set of extended attributes")?.to_le_bytes());
        out.extend((file_type(self.kind).0 | self.meta.mode & 0o7777).to_le_bytes());
        out.extend([0; 2]);
        out.extend(self.size.to_le_bytes());
        out.extend(address.to_le_bytes());
        out.extend(self.serial.to_le_bytes());
        out.extend(self.meta.uid.to_le_bytes());
        out.extend(self.meta.gid.to_le_bytes());
        out.extend(self.meta.mtime.seconds.to_le_bytes());
        out.extend(self.meta.mtime.nanos.to_le_bytes());
        out.extend(self.links.to_le_bytes());
        out.extend([0; 16]);
        out.extend(xattrs);
        Ok(out)
    }
}

/// The type's bits in a mode, and its code in a directory entry.
pub fn file_type(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (0o100_000, 1),
        Kind::Dir(_) => (0o040_000, 2),
        Kind::Special(Special::Char { .. }) => (0o020_000, 3),
        Kind::Special(Special::Block { .. }) => (0o060_000, 4),
        Kind::Special(Special::Fifo) => (0o010_000, 5),
        Kind::Special(Special::Symlink(_)) => (0o120_000, 7),
    }
}

/// The attributes that follow an inode. Linux shows no names but those with a known prefix.
pub fn xattrs(meta: &Meta) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for (name, value) in &meta.xattrs {
        let known =
            XATTR_PREFIXES.iter().find_map(|(code, prefix)| Some((*code, name.strip_prefix(*prefix)?)));
        let Some((code, rest)) = known else { continue };
        out.resize(out.len().max(XATTR_HEADER_SIZE), 0);
        out.extend([fit::<u8, _>(rest.len(), "the name of an extended attribute")?, code]);
        out.extend(fit::<u16, _>(value.len(), "an extended attribute")?.to_le_bytes());
        out.extend(rest);
        out.extend(value.iter());
        out.resize(out.len().next_multiple_of(4), 0);
    }
    Ok(out)
}

pub struct Dirent<'a> {
    pub name: &'a [u8],
    pub inode: u64,
    pub file_type: u8,
}

/// A directory's content, from entries sorted by name. Each block has its entries, and then their names.
pub fn directory(mut entries: &[Dirent]) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    while !entries.is_empty() {
        let mut used = 0;
        let fitting = entries.iter().take_while(|entry| {
            used += DIRENT_SIZE + entry.name.len() as u64;
            used <= BLOCK
        });
        let (block, rest) = entries.split_at(fitting.count().max(1));
        out.resize(out.len().next_multiple_of(fit(BLOCK, "a block")?), 0);
        let mut name_at = DIRENT_SIZE * block.len() as u64;
        for entry in block {
            out.extend(entry.inode.to_le_bytes());
            out.extend(fit::<u16, _>(name_at, "a file's name")?.to_le_bytes());
            out.extend([entry.file_type, 0]);
            name_at += u64::from(fit::<u8, _>(entry.name.len(), "a file's name")?);
        }
        block.iter().for_each(|entry| out.extend(entry.name));
        entries = rest;
    }
    Ok(out)
}
