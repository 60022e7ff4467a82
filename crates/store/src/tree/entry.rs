//! What a directory says of each of its children.

use marcot_api::{Error, Result};

use super::{
    MAX_BYTES, MAX_CHILDREN, MAX_DEPTH, MAX_ENTRIES, MAX_NAME, MAX_TARGET, MAX_XATTR_COUNT, MAX_XATTRS,
};
use crate::codec::{Decoder, Encoder};
use crate::{Blob, ByteString, Hash, Meta, Special, Time, exceeded};

/// Two entries are one inode if they have a link id and are equal in every way. So no merge or graft can make
/// one inode of two different files.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub meta: Meta,
    pub kind: Kind,
    /// Set on a file that has, or once had, other hard links. It means nothing by itself: use the whole entry as
    /// the key of an inode.
    pub link: Option<LinkId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Dir(DirRef),
    File(Blob),
    Special(Special),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// An amount of files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Totals {
    pub entries: u64,
    /// Of regular files: without holes, and once for each hard link.
    pub bytes: u64,
}

/// The children of a directory, or some of them, with a summary of all that is below. The default is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DirRef {
    pub(super) hash: Hash,
    pub(super) children: u64,
    pub(super) totals: Totals,
    /// The most names in a path from here.
    pub(super) height: usize,
    /// A Bloom filter of link ids.
    pub(super) links: u128,
}

impl LinkId {
    pub(super) fn bits(self) -> u128 {
        1 << (self.0 % 128) | 1 << (self.0 / 128 % 128)
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Totals) {
        self.entries = self.entries.saturating_add(other.entries);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl DirRef {
    /// The number of children.
    pub fn len(&self) -> u64 {
        self.children
    }

    pub fn is_empty(&self) -> bool {
        self.children == 0
    }

    /// Of all that is below.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Adds the summary of other children of the same directory.
    pub(super) fn include(&mut self, other: &DirRef) {
        self.children += other.children;
        self.totals += other.totals;
        self.height = self.height.max(other.height);
        self.links |= other.links;
    }

    pub(super) fn check(&self) -> Result<()> {
        let problem = if self.children > MAX_CHILDREN {
            format!("a directory has more than {MAX_CHILDREN} entries")
        } else if self.totals.entries > MAX_ENTRIES {
            format!("a tree has more than {MAX_ENTRIES} entries")
        } else if self.totals.bytes > MAX_BYTES {
            format!("a tree has more than {} of data", marcot_api::Size(MAX_BYTES))
        } else if self.height > MAX_DEPTH {
            format!("directories are nested more than {MAX_DEPTH} deep")
        } else {
            return Ok(());
        };
        Err(exceeded(problem).hint("remove some of it, or leave it out with --ignore"))
    }

    pub(super) fn encode(&self, out: &mut Encoder) {
        out.number(self.children);
        if self.children > 0 {
            out.number(self.totals.entries);
            out.number(self.totals.bytes);
            out.number(self.height as u64);
            out.bytes(&self.links.to_le_bytes()[..if self.links == 0 { 0 } else { 16 }]);
            out.reference(self.hash);
        }
    }

    pub(super) fn decode(input: &mut Decoder) -> Result<DirRef> {
        let children = input.number()?;
        if children == 0 {
            return Ok(DirRef::default());
        }
        let totals = Totals { entries: input.number()?, bytes: input.number()? };
        let height = input.number()?;
        let links = match input.bytes()? {
            [] => 0,
            bytes => u128::from_le_bytes(bytes.try_into().map_err(|_| input.malformed())?),
        };
        let dir = DirRef { hash: input.reference()?, children, totals, height, links };
        dir.check().map(|()| dir)
    }
}

impl Entry {
    /// An empty directory.
    pub fn dir(meta: Meta) -> Entry {
        Entry { meta, kind: Kind::Dir(DirRef::default()), link: None }
    }

    pub fn file(meta: Meta, blob: Blob) -> Entry {
        Entry { meta, kind: Kind::File(blob), link: None }
    }

    pub fn special(meta: Meta, special: Special) -> Entry {
        Entry { meta, kind: Kind::Special(special), link: None }
    }

    pub fn is_dir(&self) -> bool {
        matches!(self.kind, Kind::Dir(_))
    }

    /// The target, if it is a symbolic link.
    pub fn target(&self) -> Option<&[u8]> {
        match &self.kind {
            Kind::Special(Special::Symlink(target)) => Some(target),
            _ => None,
        }
    }

    /// Of itself and all that is below it.
    pub fn totals(&self) -> Totals {
        self.summary().totals
    }

    /// Its children. Only a directory has any.
    pub(super) fn below(&self) -> DirRef {
        match self.kind {
            Kind::Dir(dir) => dir,
            _ => DirRef::default(),
        }
    }

    /// What it adds to the summary of its directory.
    pub(super) fn summary(&self) -> DirRef {
        let DirRef { mut totals, height, links, .. } = self.below();
        totals += Totals { entries: 1, bytes: if let Kind::File(blob) = self.kind { blob.data } else { 0 } };
        let links = links | self.link.map_or(0, LinkId::bits);
        DirRef { hash: Hash::default(), children: 1, totals, height: height + 1, links }
    }

    /// Roughly the memory that it takes.
    pub(super) fn weight(&self) -> usize {
        let xattrs: usize = self.meta.xattrs.iter().map(|(name, value)| 128 + name.len() + value.len()).sum();
        size_of::<Entry>() + self.target().map_or(0, <[u8]>::len) + xattrs
    }

    /// Checks that a file system could hold it.
    pub(super) fn check(&self) -> Result<()> {
        let Meta { mode, mtime, xattrs, .. } = &self.meta;
        let bad_text = |text: &[u8], limit| text.is_empty() || text.len() > limit || text.contains(&0);
        let xattr_bytes: usize = xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
        if xattrs.len() > MAX_XATTR_COUNT || xattr_bytes > MAX_XATTRS {
            return Err(exceeded(format!(
                "more than {MAX_XATTR_COUNT} extended attributes, or more than {MAX_XATTRS} bytes of them"
            )));
        }
        let problem = if *mode > 0o7777 {
            "a mode with more than permission bits"
        } else if mtime.nanos >= 1_000_000_000 {
            "a time with more than a second of nanoseconds"
        } else if xattrs.iter().any(|(name, value)| bad_text(name, MAX_NAME) || value.len() > 1 << 16) {
            "an extended attribute that Linux does not allow"
        } else if self.target().is_some_and(|target| bad_text(target, MAX_TARGET)) {
            "a symbolic link whose target is empty, too long or has a NUL"
        } else if self.is_dir() && self.link.is_some() {
            "a hard link to a directory"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    pub(super) fn encode(&self, out: &mut Encoder) {
        match &self.kind {
            Kind::Dir(dir) => {
                out.number(b'd');
                dir.encode(out);
            }
            Kind::File(blob) => {
                out.number(b'f');
                blob.encode(out);
            }
            Kind::Special(Special::Symlink(target)) => {
                out.number(b'l');
                out.bytes(target);
            }
            Kind::Special(device @ (Special::Char { major, minor } | Special::Block { major, minor })) => {
                out.number(if matches!(device, Special::Char { .. }) { b'c' } else { b'b' });
                out.number(*major);
                out.number(*minor);
            }
            Kind::Special(Special::Fifo) => out.number(b'p'),
        }
        let Meta { mode, uid, gid, mtime, xattrs } = &self.meta;
        out.number(*mode);
        out.number(*uid);
        out.number(*gid);
        out.number(mtime.seconds.cast_unsigned());
        out.number(mtime.nanos);
        out.number(xattrs.len() as u64);
        for (name, value) in xattrs {
            out.bytes(name);
            out.bytes(value);
        }
        out.number(self.link.is_some());
        self.link.into_iter().for_each(|link| out.number(link.0));
    }

    pub(super) fn decode(input: &mut Decoder) -> Result<Entry> {
        let kind = match input.number()? {
            b'd' => Kind::Dir(DirRef::decode(input)?),
            b'f' => Kind::File(Blob::decode(input)?),
            b'l' => Kind::Special(Special::Symlink(ByteString::from(input.bytes()?))),
            b'c' => Kind::Special(Special::Char { major: input.number()?, minor: input.number()? }),
            b'b' => Kind::Special(Special::Block { major: input.number()?, minor: input.number()? }),
            b'p' => Kind::Special(Special::Fifo),
            _ => return Err(input.malformed()),
        };
        let (mode, uid, gid) = (input.number()?, input.number()?, input.number()?);
        let mtime = Time { seconds: input.number::<u64>()?.cast_signed(), nanos: input.number()? };
        let mut meta = Meta { mode, uid, gid, mtime, ..Meta::default() };
        let xattrs: usize = input.number()?;
        input.require(xattrs <= MAX_XATTR_COUNT)?;
        for _ in 0..xattrs {
            meta.xattrs.insert(ByteString::from(input.bytes()?), ByteString::from(input.bytes()?));
        }
        let link = match input.number::<u8>()? {
            0 => None,
            1 => Some(LinkId(input.number()?)),
            _ => return Err(input.malformed()),
        };
        let entry = Entry { meta, kind, link };
        input.require(entry.check().is_ok()).map(|()| entry)
    }
}
