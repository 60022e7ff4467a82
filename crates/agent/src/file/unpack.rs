//! Unpacks a tar into a directory, and nowhere else.

use std::cell::Cell;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};

use marcot_protocol::mux::MAX_DATA;
use marcot_protocol::{Cause, Failure, Outcome};
use pollster::block_on;
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Uid};
use rustix::io::Errno;
use tar::EntryType;

use super::inode::{set_owner, set_times};
use super::staged::{SUCCESSOR, Staged, interim_name};
use super::upload::Room;
use crate::failure::Context;
use crate::paths::{self, shown};
use crate::workloads::thawed;

/// For all that describes one entry, which the library holds in memory.
const HEADER_LIMIT: u64 = 1 << 20;
/// For the names of all directories, which are held until the end.
const DIRECTORY_BYTES_LIMIT: usize = 64 << 20;
/// What an entry takes on the disk besides its content, roughly.
const ENTRY_COST: u64 = 4096;
const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// Fails once its allowance is used up.
struct Metered<'a> {
    from: &'a mut dyn Read,
    allowance: &'a Cell<u64>,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.from.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's header is too large"))?);
        Ok(count)
    }
}

#[derive(Clone, Copy)]
struct Attributes {
    mode: u32,
    owner: Option<(Uid, Gid)>,
    mtime: Timespec,
}

struct Unpacker<'a> {
    path: &'a [u8],
    top: OwnedFd,
    /// How links in the destination are followed.
    within: ResolveFlags,
    room: Room,
    buffer: Vec<u8>,
    /// Directories get their attributes last, since a mode can forbid filling one and filling changes its mtime.
    dirs: Vec<(Vec<u8>, Attributes)>,
    dir_bytes: usize,
}

fn malformed(why: impl std::fmt::Display) -> Failure {
    Failure::new(Cause::Invalid, format!("cannot read the tar archive: {why}"))
}

pub fn unpack(path: &[u8], owners: bool, size: Option<u64>, upload: &mut dyn Read) -> Outcome<()> {
    let (top, stat) = paths::open_at(rustix::fs::CWD, path, DIRECTORY).context(shown(path))?;
    // From the root, an absolute link leads nowhere outside.
    let is_root =
        rustix::fs::stat("/").is_ok_and(|root| (root.st_dev, root.st_ino) == (stat.st_dev, stat.st_ino));
    let within = if is_root { ResolveFlags::empty() } else { ResolveFlags::BENEATH };
    let mut room = Room::default();
    room.check(&top, size.unwrap_or(0), path)?;
    let mut unpacker =
        Unpacker { path, top, within, room, buffer: vec![0; MAX_DATA], dirs: Vec::new(), dir_bytes: 0 };

    let unpacked = unpacker.entries(upload, owners);
    let finished = unpacker.finish();
    unpacked.and(finished)?;
    // The end of the archive may be followed by padding, and only the end of the upload shows that it is whole.
    io::copy(upload, &mut io::sink()).map(drop).context(shown(path))
}

/// A name in an archive as a path below the destination.
fn below(name: &[u8]) -> Outcome<Vec<u8>> {
    let names: Vec<_> =
        name.split(|&byte| byte == b'/').filter(|name| !name.is_empty() && *name != b".").collect();
    if names.contains(&&b".."[..]) {
        return Err(malformed(format_args!("{} leads out of the destination", shown(name))));
    }
    let path = names.join(&b'/');
    if path.len() >= libc::PATH_MAX as usize {
        return Err(malformed(format_args!("the name {:.100}… is too long for a path", shown(name))));
    }
    Ok(path)
}

/// Seconds with an optional fraction, as in a pax header.
fn pax_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let whole = Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: 0 };
    let part = Timespec { tv_sec: 0, tv_nsec: format!("{fraction:0<9.9}").parse::<u32>().ok()?.into() };
    if text.starts_with('-') { whole.checked_sub(part) } else { whole.checked_add(part) }
}

fn attributes(entry: &mut tar::Entry<impl Read>, owners: bool) -> io::Result<Attributes> {
    let id = |id: u64| {
        u32::try_from(id)
            .ok()
            .filter(|&id| id != u32::MAX)
            .ok_or_else(|| io::Error::other("an id is too large"))
    };
    let header = entry.header();
    let owner = if owners {
        Some((Uid::from_raw(id(header.uid()?)?), Gid::from_raw(id(header.gid()?)?)))
    } else {
        None
    };
    let mtime = Timespec { tv_sec: header.mtime()?.cast_signed(), tv_nsec: 0 };
    let mut attributes = Attributes { mode: header.mode()?, owner, mtime };
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if extension.key_bytes() == b"mtime" {
            attributes.mtime = extension.value().ok().and_then(pax_time).unwrap_or(mtime);
        } else if extension.key_bytes().starts_with(b"GNU.sparse.") {
            return Err(io::Error::other(
                "sparse files in pax form are not supported; pack without --sparse",
            ));
        }
    }
    Ok(attributes)
}

impl Unpacker<'_> {
    fn entries(&mut self, upload: &mut dyn Read, owners: bool) -> Outcome<()> {
        let allowance = Cell::new(HEADER_LIMIT);
        let mut archive = tar::Archive::new(Metered { from: upload, allowance: &allowance });
        for entry in archive.entries().map_err(malformed)? {
            let mut entry = entry.map_err(malformed)?;
            let name = below(&entry.path_bytes())?;
            // The destination itself keeps what it has.
            if !name.is_empty() && !entry.header().entry_type().is_pax_global_extensions() {
                let attributes = attributes(&mut entry, owners).map_err(malformed)?;
                allowance.set(u64::MAX);
                self.entry(&name, &mut entry, attributes)?;
            }
            allowance.set(HEADER_LIMIT);
        }
        Ok(())
    }

    fn entry(
        &mut self,
        name: &[u8],
        entry: &mut tar::Entry<impl Read>,
        attributes: Attributes,
    ) -> Outcome<()> {
        let path = paths::join(self.path, name);
        let what = shown(&path);
        let (dir, last) = self.parent(name).context(&what)?;
        self.room.take(&dir, ENTRY_COST, &path)?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let node = |kind, device| {
            let make = |name: &[u8]| rustix::fs::mknodat(&dir, name, kind, Mode::empty(), device);
            replace(&dir, last, make).and_then(|()| attributes.give_to_name(&dir, last))
        };
        let header = entry.header();
        let device = || {
            let number =
                |number: io::Result<Option<u32>>| number.map(Option::unwrap_or_default).map_err(malformed);
            Outcome::Ok(rustix::fs::makedev(number(header.device_major())?, number(header.device_minor())?))
        };
        match header.entry_type() {
            // Old archives mark a directory only by its slash.
            kind if kind.is_dir() || (kind.is_file() && entry.path_bytes().ends_with(b"/")) => {
                self.dir_bytes += name.len() + size_of::<(Vec<u8>, Attributes)>();
                if self.dir_bytes > DIRECTORY_BYTES_LIMIT {
                    return Err(malformed("it has too many directories"));
                }
                self.directory(name, &dir, last, attributes)
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let file = self.content(&dir, entry, &path)?;
                attributes.give(&file, true).and_then(|()| file.publish(last, true))
            }
            EntryType::Symlink => replace(&dir, last, |name| rustix::fs::symlinkat(&target[..], &dir, name))
                .and_then(|()| attributes.give_to_name(&dir, last)),
            EntryType::Link => {
                let target = below(&target)?;
                let (from, first) =
                    paths::split(&target).ok_or_else(|| malformed("a hard link has no target"))?;
                self.open(from, DIRECTORY).and_then(|from| {
                    replace(&dir, last, |name| rustix::fs::linkat(&from, first, &dir, name, AtFlags::empty()))
                })
            }
            EntryType::Fifo => node(FileType::Fifo, 0),
            EntryType::Char => node(FileType::CharacterDevice, device()?),
            EntryType::Block => node(FileType::BlockDevice, device()?),
            kind => {
                return Err(malformed(format_args!(
                    "{what} is of the unknown type {:?}",
                    char::from(kind.as_byte())
                )));
            }
        }
        .context(&what)
    }

    fn content<'d>(
        &mut self,
        dir: &'d OwnedFd,
        entry: &mut tar::Entry<impl Read>,
        path: &[u8],
    ) -> Outcome<Staged<'d>> {
        let mut left = entry.size();
        if left > self.buffer.len() as u64 {
            self.room.check(dir, left, path)?;
        }
        let mut file = Staged::new(dir, 0o600).context(shown(path))?;
        while left > 0 {
            let count = entry.read(&mut self.buffer).map_err(malformed)?;
            if count == 0 {
                return Err(malformed(format_args!("it ends within {}", shown(path))));
            }
            self.room.take(dir, count as u64, path)?;
            file.write(&self.buffer[..count]).context(shown(path))?;
            left = left.saturating_sub(count as u64);
        }
        Ok(file)
    }

    fn directory(
        &mut self,
        name: &[u8],
        dir: &OwnedFd,
        last: &[u8],
        attributes: Attributes,
    ) -> io::Result<()> {
        let _thawed = block_on(thawed());
        match rustix::fs::mkdirat(dir, last, Mode::RWXU) {
            Ok(()) => {}
            Err(Errno::EXIST) => drop(self.open(name, DIRECTORY)?),
            Err(error) => return Err(error.into()),
        }
        self.dirs.push((name.to_vec(), attributes));
        Ok(())
    }

    fn finish(&self) -> Outcome<()> {
        for (name, attributes) in self.dirs.iter().rev() {
            // A link that stands for a directory leaves that as it is, and so does a user who does not own it.
            let Ok(dir) = self.open(name, DIRECTORY | OFlags::NOFOLLOW) else { continue };
            let _thawed = block_on(thawed());
            match attributes.give(dir, true) {
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied && attributes.owner.is_none() => {}
                result => result.context(shown(&paths::join(self.path, name)))?,
            }
        }
        Ok(())
    }

    fn open(&self, name: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
        loop {
            let opened = paths::resolve(self.top.as_fd(), name, flags, self.within);
            match opened.as_ref().map_err(Errno::from_io_error) {
                // Something was renamed while the kernel checked a `..` in a link.
                Err(Some(Errno::AGAIN)) => {}
                Err(Some(Errno::XDEV)) => {
                    return Err(io::Error::other("a link leads out of the destination"));
                }
                _ => return opened.map(|(fd, _)| fd),
            }
        }
    }

    /// The directory for `name`, made if the archive has left it out, and the last name.
    fn parent<'n>(&self, name: &'n [u8]) -> io::Result<(OwnedFd, &'n [u8])> {
        let (dir, last) = paths::split(name).ok_or(Errno::NOENT)?;
        match self.open(dir, DIRECTORY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => return Ok((opened?, last)),
        }
        let (above, missing) = self.parent(dir)?;
        let _thawed = block_on(thawed());
        rustix::fs::mkdirat(above, missing, Mode::from_raw_mode(0o777))?;
        Ok((self.open(dir, DIRECTORY)?, last))
    }
}

/// Has `make` make `name`, in place of anything but a directory.
fn replace(dir: &OwnedFd, name: &[u8], make: impl Fn(&[u8]) -> Result<(), Errno>) -> io::Result<()> {
    let _thawed = block_on(thawed());
    match make(name) {
        Err(Errno::EXIST) => {}
        result => return Ok(result?),
    }
    let interim = interim_name(SUCCESSOR)?;
    make(interim.as_bytes())?;
    let renamed = rustix::fs::renameat(dir, &interim, dir, name);
    // It is also left when both names are links to one file.
    let _ = rustix::fs::unlinkat(dir, &interim, AtFlags::empty());
    Ok(renamed?)
}

impl Attributes {
    fn give_to_name(&self, dir: &OwnedFd, name: &[u8]) -> io::Result<()> {
        let (file, stat) = paths::open_at(dir, name, OFlags::PATH | OFlags::NOFOLLOW)?;
        let _thawed = block_on(thawed());
        self.give(file, !paths::file_type(&stat).is_symlink())
    }

    fn give(&self, file: impl AsFd, has_mode: bool) -> io::Result<()> {
        // First, since a change of owner clears the setuid and setgid bits.
        if let Some((uid, gid)) = self.owner {
            set_owner(&file, Some(uid), Some(gid))?;
        }
        if has_mode {
            paths::set_mode(&file, self.mode)?;
        }
        set_times(&file, None, Some(self.mtime))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pax_times_keep_their_fraction() {
        let time = |text| pax_time(text).map(|time| (time.tv_sec, time.tv_nsec));
        assert_eq!(time("12"), Some((12, 0)));
        assert_eq!(time("12.5"), Some((12, 500_000_000)));
        assert_eq!(time("1.0000000019"), Some((1, 1)));
        assert_eq!(time("-1.25"), Some((-2, 750_000_000)));
        assert_eq!(time("1.-5"), None);
    }
}
