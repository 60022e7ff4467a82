//! Items from a tar that cannot be trusted, and items to a tar.

use std::io::{self, Read, Write};

use marcot_api::{Code, Error, Result};
use marcot_image::tar::{Member, Reader, Shape};
use marcot_store::Special;
use tar::{EntryType, Header};

use super::{CHUNK, Item, Kind, MAX_DEPTH, Names, Sink, pour_exactly, rules, shown};

/// The most padding that may follow a tar's end.
const MAX_TRAILER: u64 = 4 << 20;
const MAX_PATH: usize = 64 << 10;
const BLOCK: usize = 512;

fn refused(problem: impl std::fmt::Display) -> Error {
    Error::new(Code::Corrupt, format!("the sandbox sent a bad archive: {problem}"))
}

/// Hands a tar's entries to `sink`, and reads `input` to its end. The first entry must be `top`, and each
/// other one must lie in a directory that is still open: so none lies outside `top`, or behind a link.
pub(super) fn read(input: impl Read, top: &[u8], sink: &mut dyn Sink) -> Result<()> {
    let mut tar = Reader::new(input);
    let (mut open, mut empty) = (None::<Names>, true);
    while let Some(member) = tar.next()? {
        let path = shown(&member.path).into_owned();
        let item = item(member, top)?;
        let parent = item.names.split_last().map(|(_, parent)| parent.to_vec());
        let fits = match &parent {
            None => empty && !matches!(item.kind, Kind::HardLink { .. }),
            Some(parent) => open.is_some_and(|open| open.starts_with(parent)),
        };
        if !fits {
            return Err(refused(format!("{path} is not in one of its directories")));
        }
        open = if item.kind == Kind::Directory { Some(item.names.clone()) } else { parent };
        empty = false;
        sink.put(&item, &mut tar.input)?;
    }
    if io::copy(&mut tar.input.take(MAX_TRAILER), &mut io::sink())? == MAX_TRAILER {
        return Err(refused("it goes on after its end"));
    }
    if empty || !tar.terminated { Err(refused("it is cut off")) } else { Ok(()) }
}

fn item(Member { path, meta, shape }: Member, top: &[u8]) -> Result<Item> {
    let kind = match shape {
        Shape::Dir => Kind::Directory,
        Shape::File { size, data } => Kind::File { size, data },
        Shape::Link(to) => Kind::HardLink { to: below(top, &to)? },
        Shape::Special(Special::Symlink(target)) => Kind::Symlink { target: target.into_vec() },
        Shape::Special(Special::Fifo) => Kind::Fifo,
        Shape::Special(Special::Char { major, minor }) => Kind::Device { block: false, major, minor },
        Shape::Special(Special::Block { major, minor }) => Kind::Device { block: true, major, minor },
    };
    if meta.uid == u32::MAX || meta.gid == u32::MAX {
        return Err(refused("an owner is out of range"));
    }
    let mtime = meta.mtime.seconds.try_into().unwrap_or(0);
    Ok(Item { names: below(top, &path)?, kind, mode: meta.mode.into(), uid: meta.uid, gid: meta.gid, mtime })
}

fn below(top: &[u8], path: &[u8]) -> Result<Names> {
    if path.len() > MAX_PATH || rules::names(path).count() > MAX_DEPTH {
        return Err(Error::new(
            Code::LimitExceeded,
            format!("a path is too long, or more than {MAX_DEPTH} levels deep"),
        )
        .hint("copy it as a tar, with - as the destination"));
    }
    let mut names = rules::names(path);
    let inside = !path.starts_with(b"/") && (top == b"." || names.next() == Some(top));
    let names: Names = names.map(Vec::from).collect();
    if !inside || names.iter().any(|name| name == b".." || name.contains(&0)) {
        return Err(refused(format!("{} is outside {}", shown(path), shown(top))));
    }
    Ok(names)
}

/// Writes a GNU tar, with names and link targets exactly as they are.
pub(super) struct Packer<W> {
    output: W,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<W> {
    pub(super) fn new(output: W) -> Packer<W> {
        Packer { output, buffer: vec![0; CHUNK] }
    }

    /// `path_of` says where the item, and what it is a hard link to, are in the tar.
    pub(super) fn add(
        &mut self,
        item: &Item,
        content: &mut dyn Read,
        path_of: impl Fn(&[Vec<u8>]) -> Vec<u8>,
    ) -> Result<()> {
        let mut header = Header::new_gnu();
        let (kind, size, target) = match &item.kind {
            Kind::Directory => (EntryType::Directory, 0, Vec::new()),
            Kind::File { size, .. } => (EntryType::Regular, *size, Vec::new()),
            Kind::Symlink { target } => (EntryType::Symlink, 0, target.clone()),
            Kind::HardLink { to } => (EntryType::Link, 0, path_of(to)),
            Kind::Fifo => (EntryType::Fifo, 0, Vec::new()),
            Kind::Device { block, major, minor } => {
                header.set_device_major(*major)?;
                header.set_device_minor(*minor)?;
                (if *block { EntryType::Block } else { EntryType::Char }, 0, Vec::new())
            }
        };
        let fields = header.as_old_mut();
        for (long, field, text) in [
            (EntryType::GNULongName, &mut fields.name, path_of(&item.names)),
            (EntryType::GNULongLink, &mut fields.linkname, target),
        ] {
            field.iter_mut().zip(&text).for_each(|(place, byte)| *place = *byte);
            if text.len() > field.len() {
                self.long_name(long, &text)?;
            }
        }
        header.set_mode(item.mode);
        header.set_uid(item.uid.into());
        header.set_gid(item.gid.into());
        header.set_mtime(item.mtime);
        self.header(header, kind, size)?;
        let Kind::File { data, .. } = &item.kind else { return Ok(()) };
        // Holes go as zeros, since not every reader knows sparse files.
        let mut at = 0;
        for range in data.iter().chain([&(size..size)]) {
            pour_exactly(range.start - at, &mut self.buffer, &mut io::repeat(0), &mut self.output)?;
            pour_exactly(range.end - range.start, &mut self.buffer, content, &mut self.output)?;
            at = range.end;
        }
        self.pad(size)
    }

    fn long_name(&mut self, kind: EntryType, name: &[u8]) -> Result<()> {
        let (mut header, size) = (Header::new_gnu(), name.len() as u64 + 1);
        header.set_path("@LongLink")?;
        self.header(header, kind, size)?;
        self.output.write_all(&[name, b"\0"].concat())?;
        self.pad(size)
    }

    fn header(&mut self, mut header: Header, kind: EntryType, size: u64) -> Result<()> {
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        Ok(self.output.write_all(header.as_bytes())?)
    }

    fn pad(&mut self, size: u64) -> Result<()> {
        let padding = usize::try_from(size.wrapping_neg() % BLOCK as u64).map_err(Error::internal)?;
        Ok(self.output.write_all(&[0; BLOCK][..padding])?)
    }

    pub(super) fn finish(mut self) -> Result<W> {
        self.output.write_all(&[0; 2 * BLOCK])?;
        Ok(self.output)
    }
}
