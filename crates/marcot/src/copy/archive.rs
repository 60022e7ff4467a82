//! Items from a tar that cannot be trusted, and items to a tar.

use std::cell::Cell;
use std::io::{self, Read, Write};

use marcot_api::{Code, Error, Result};
use tar::{EntryType, Header};

use super::{CHUNK, Item, Kind, MAX_DEPTH, Names, Sink, pour_exactly, rules, shown};

/// The most that may lie between two files' contents, or after the last. Long names and PAX records are held in memory.
const MAX_HEADERS: u64 = 4 << 20;
const MAX_PATH: usize = 64 << 10;
const BLOCK: usize = 512;

fn refused(problem: impl std::fmt::Display) -> Error {
    Error::new(Code::Corrupt, format!("the sandbox sent a bad archive: {problem}"))
}

/// Reads no more than it is allowed to, and takes the end of its input for an error.
struct Rationed<'a, R> {
    input: R,
    allowed: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match (&mut self.input).take(self.allowed.get()).read(buffer)? {
            0 if self.allowed.get() == 0 => Err(refused("its headers are too long").into()),
            0 if !buffer.is_empty() => Err(refused("it is cut off").into()),
            length => {
                self.allowed.set(self.allowed.get() - length as u64);
                Ok(length)
            }
        }
    }
}

/// Hands a tar's entries to `sink`, and reads `input` to its end. The first entry must be `top`, and each
/// other one must lie in a directory that is still open: so none lies outside `top`, or behind a link.
pub(super) fn read(mut input: impl Read, top: &[u8], sink: &mut dyn Sink) -> Result<()> {
    let allowed = Cell::new(MAX_HEADERS);
    let mut archive = tar::Archive::new(Rationed { input: &mut input, allowed: &allowed });
    let (mut open, mut empty) = (None::<Names>, true);
    for entry in archive.entries()? {
        let mut entry = entry.map_err(unreadable)?;
        let item = item(&mut entry, top).map_err(unreadable)?;
        let fits = match item.names.split_last() {
            None => empty && !matches!(item.kind, Kind::HardLink { .. }),
            Some((_, parent)) => open.as_ref().is_some_and(|open| open.starts_with(parent)),
        };
        if !fits {
            return Err(refused(format!("{} is not in one of its directories", shown(&entry.path_bytes()))));
        }
        let parent = item.names.split_last().map(|(_, parent)| parent.to_vec());
        open = if item.kind == Kind::Directory { Some(item.names.clone()) } else { parent };
        empty = false;
        allowed.set(u64::MAX);
        sink.put(&item, &mut entry)?;
        allowed.set(MAX_HEADERS);
    }
    if io::copy(&mut input.take(MAX_HEADERS), &mut io::sink())? == MAX_HEADERS {
        return Err(refused("it goes on after its end"));
    }
    if empty { Err(refused("it is empty")) } else { Ok(()) }
}

/// What the tar library found wrong is the archive's fault. What its input reported stays as it is.
fn unreadable(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(refused)
}

fn item(entry: &mut tar::Entry<impl Read>, top: &[u8]) -> io::Result<Item> {
    let mut xattrs = Vec::new();
    // Asked for its records, the library would read an extension that stands alone whatever its size.
    if !matches!(entry.header().entry_type(), EntryType::XHeader | EntryType::XGlobalHeader) {
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(key) = record.key().ok().filter(|key| key.starts_with("SCHILY.xattr.")) {
                xattrs.push((key.into(), record.value_bytes().into()));
            }
        }
    }
    let (header, path) = (entry.header(), entry.path_bytes());
    let target = || entry.link_name_bytes().unwrap_or_default().into_owned();
    let device = |block| -> io::Result<Kind> {
        let (major, minor) = (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0));
        Ok(Kind::Device { block, major, minor })
    };
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: entry.size() }
        }
        EntryType::Symlink => Kind::Symlink { target: target() },
        EntryType::Link => Kind::HardLink { to: below(top, &target())? },
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char => device(false)?,
        EntryType::Block => device(true)?,
        _ => return Err(refused(format!("{} is of an unknown kind", shown(&path))).into()),
    };
    let id = |id: u64| {
        u32::try_from(id).ok().filter(|&id| id != u32::MAX).ok_or_else(|| refused("an owner is out of range"))
    };
    Ok(Item {
        names: below(top, &path)?,
        kind,
        mode: header.mode()? & 0o7777,
        uid: id(header.uid()?)?,
        gid: id(header.gid()?)?,
        mtime: header.mtime()?,
        xattrs,
    })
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
            Kind::File { size } => (EntryType::Regular, *size, Vec::new()),
            Kind::Symlink { target } => (EntryType::Symlink, 0, target.clone()),
            Kind::HardLink { to } => (EntryType::Link, 0, path_of(to)),
            Kind::Fifo => (EntryType::Fifo, 0, Vec::new()),
            Kind::Device { block, major, minor } => {
                header.set_device_major(*major)?;
                header.set_device_minor(*minor)?;
                (if *block { EntryType::Block } else { EntryType::Char }, 0, Vec::new())
            }
        };
        if !item.xattrs.is_empty() {
            let records: Vec<u8> =
                item.xattrs.iter().flat_map(|(key, value)| pax_record(key, value)).collect();
            self.extension(EntryType::XHeader, &records)?;
        }
        let fields = header.as_old_mut();
        for (long, field, text) in [
            (EntryType::GNULongName, &mut fields.name, path_of(&item.names)),
            (EntryType::GNULongLink, &mut fields.linkname, target),
        ] {
            field.iter_mut().zip(&text).for_each(|(place, byte)| *place = *byte);
            if text.len() > field.len() {
                self.extension(long, &[&text[..], b"\0"].concat())?;
            }
        }
        header.set_mode(item.mode);
        header.set_uid(item.uid.into());
        header.set_gid(item.gid.into());
        header.set_mtime(item.mtime);
        self.entry(header, kind, size, content)
    }

    fn extension(&mut self, kind: EntryType, mut content: &[u8]) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_path("extension")?;
        self.entry(header, kind, content.len() as u64, &mut content)
    }

    fn entry(
        &mut self,
        mut header: Header,
        kind: EntryType,
        size: u64,
        content: &mut dyn Read,
    ) -> Result<()> {
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        self.output.write_all(header.as_bytes())?;
        pour_exactly(size, &mut self.buffer, content, &mut self.output)?;
        let padding = usize::try_from(size.wrapping_neg() % BLOCK as u64).map_err(Error::internal)?;
        Ok(self.output.write_all(&[0; BLOCK][..padding])?)
    }

    pub(super) fn finish(mut self) -> Result<W> {
        self.output.write_all(&[0; 2 * BLOCK])?;
        Ok(self.output)
    }
}

/// A record starts with its own length, digits included.
fn pax_record(key: &str, value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + " =\n".len();
    let length = rest + (rest + rest.to_string().len()).to_string().len();
    [format!("{length} {key}=").as_bytes(), value, b"\n"].concat()
}
