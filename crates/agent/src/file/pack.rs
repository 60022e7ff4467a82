//! Writes a file or a tree as a tar, in GNU's format, which takes any name and any size.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;
use std::io;
use std::os::fd::OwnedFd;

use marcot_protocol::mux::MAX_DATA;
use marcot_protocol::{Cause, Failure, Outcome};
use rustix::fs::{FileType, OFlags, Stat};
use tar::{EntryType, Header};

use super::walk::{Next, Reach, walk};
use super::{locate, open_dir, read_piece};
use crate::failure::Context;
use crate::paths::{self, shown};

const BLOCK: usize = 512;
/// A piece of content that is worth a frame of its own, in place of a copy.
const LARGE: usize = MAX_DATA / 4;

struct Packer<'a> {
    send: &'a mut dyn FnMut(Vec<u8>) -> Outcome<()>,
    pending: Vec<u8>,
    /// The first name of each inode that has several.
    linked: BTreeMap<(u64, u64), Vec<u8>>,
}

/// A file to pack.
struct Source<'a> {
    path: &'a [u8],
    stat: &'a Stat,
    target: &'a [u8],
    open: &'a dyn Fn() -> io::Result<OwnedFd>,
}

pub fn pack(
    path: &[u8],
    name: &[u8],
    follow: bool,
    send: &mut dyn FnMut(Vec<u8>) -> Outcome<()>,
) -> Outcome<()> {
    if name.contains(&0) {
        return Err(Failure::new(Cause::Invalid, "the name in the archive holds a NUL byte"));
    }
    let name = if name.is_empty() { b"." } else { name };
    let mut packer = Packer { send, pending: Vec::new(), linked: BTreeMap::new() };
    let (top, stat) = locate(path, follow)?;
    let target = super::entry(Vec::new(), &stat, top, b"").target.unwrap_or_default();
    // Opened first, so that nothing is sent of a directory that cannot be read.
    let dir = paths::file_type(&stat).is_dir().then(|| open_dir(path)).transpose()?;
    packer.add(
        name,
        &Source { path, stat: &stat, target: &target, open: &|| paths::open(path, OFlags::RDONLY) },
    )?;
    if let Some(dir) = dir {
        walk(path, &dir, Reach::Complete, &mut |found| {
            let (entry, open) = (found.entry(path), || found.open(OFlags::empty()).map(|(file, _)| file));
            let target = entry.target.unwrap_or_default();
            let source = Source { path: &entry.path, stat: &found.stat, target: &target, open: &open };
            packer.add(&paths::join(name, found.relative), &source).map(|()| Next::Descend)
        })?;
    }
    packer.put(vec![0; 2 * BLOCK])?;
    packer.flush()
}

impl Packer<'_> {
    fn add(&mut self, name: &[u8], source: &Source) -> Outcome<()> {
        let stat = source.stat;
        let kind = match paths::file_type(stat) {
            FileType::RegularFile => EntryType::Regular,
            FileType::Directory => {
                return self.header(EntryType::Directory, &paths::join(name, b""), b"", stat);
            }
            FileType::Symlink => EntryType::Symlink,
            FileType::Fifo => EntryType::Fifo,
            FileType::CharacterDevice => EntryType::Char,
            FileType::BlockDevice => EntryType::Block,
            FileType::Socket | FileType::Unknown => return Ok(()),
        };
        let file = match (kind == EntryType::Regular).then(source.open).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file.context(shown(source.path))?,
        };
        if stat.st_nlink > 1 {
            match self.linked.entry((stat.st_dev, stat.st_ino)) {
                Slot::Vacant(slot) => _ = slot.insert(name.to_vec()),
                Slot::Occupied(first) => {
                    let first = first.get().clone();
                    return self.header(EntryType::Link, name, &first, stat);
                }
            }
        }
        self.header(kind, name, source.target, stat)?;
        let Some(file) = file else { return Ok(()) };
        let size = stat.st_size.unsigned_abs();
        let mut left = size;
        while left > 0 {
            let mut piece = read_piece(&file, left).context(shown(source.path))?;
            if piece.is_empty() {
                // It has shrunk since the header gave its size. GNU tar fills up with zeros too.
                piece.resize(usize::try_from(left).map_or(MAX_DATA, |left| left.min(MAX_DATA)), 0);
            }
            left -= piece.len() as u64;
            self.put(piece)?;
        }
        self.pad(size)
    }

    fn header(&mut self, kind: EntryType, name: &[u8], target: &[u8], stat: &Stat) -> Outcome<()> {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        self.text(&mut fields.name, name, EntryType::GNULongName)?;
        self.text(&mut fields.linkname, target, EntryType::GNULongLink)?;
        header.set_entry_type(kind);
        header.set_size(if kind == EntryType::Regular { stat.st_size.unsigned_abs() } else { 0 });
        header.set_mode(stat.st_mode & 0o7777);
        header.set_uid(stat.st_uid.into());
        header.set_gid(stat.st_gid.into());
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        if let Some(fields) = header.as_gnu_mut() {
            fields.set_device_major(rustix::fs::major(stat.st_rdev));
            fields.set_device_minor(rustix::fs::minor(stat.st_rdev));
        }
        header.set_cksum();
        self.put(header.as_bytes().to_vec())
    }

    /// Fills a field byte for byte, where the library would tidy a path. What does not fit goes ahead as an entry.
    fn text(&mut self, field: &mut [u8], text: &[u8], kind: EntryType) -> Outcome<()> {
        field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
        if text.len() <= field.len() {
            return Ok(());
        }
        let size = text.len() as u64 + 1;
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.put([header.as_bytes(), text, b"\0"].concat())?;
        self.pad(size)
    }

    fn pad(&mut self, size: u64) -> Outcome<()> {
        self.put(vec![0; usize::try_from(size.wrapping_neg() % BLOCK as u64).unwrap_or_default()])
    }

    fn put(&mut self, data: Vec<u8>) -> Outcome<()> {
        if data.len() >= LARGE || self.pending.len() + data.len() > MAX_DATA {
            self.flush()?;
        }
        if data.len() >= LARGE {
            return (self.send)(data);
        }
        self.pending.extend(data);
        Ok(())
    }

    fn flush(&mut self) -> Outcome<()> {
        if self.pending.is_empty() { Ok(()) } else { (self.send)(std::mem::take(&mut self.pending)) }
    }
}
