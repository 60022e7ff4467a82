//! Changes a file in place: its content, its attributes and its links.

use std::fs::File;
use std::io::{self, BufRead, Seek, SeekFrom, Write};
use std::os::fd::AsFd;

use marcot_protocol::Outcome;
use marcot_protocol::edit::Time;
use marcot_protocol::file::{Attributes, Patch};
use pollster::block_on;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, UTIME_OMIT, Uid};
use rustix::io::Errno;

use super::upload::Room;
use super::{locate, not_regular, parent};
use crate::failure::Context;
use crate::guest::guest;
use crate::paths::{self, shown};
use crate::users::UNMAPPED;
use crate::workloads::thawed;

/// Opens a regular file for writing. Merely opening a fifo or a device could have an effect.
fn open(path: &[u8], flags: OFlags) -> Outcome<File> {
    let (_, stat) = locate(path, true)?;
    if !paths::file_type(&stat).is_file() {
        return Err(not_regular(path, &stat));
    }
    paths::open(path, flags | OFlags::WRONLY).map(File::from).context(shown(path))
}

pub fn patch(path: &[u8], how: &Patch, upload: &mut dyn BufRead) -> Outcome<()> {
    let what = shown(path);
    let flags = if how.offset.is_none() { OFlags::APPEND } else { OFlags::empty() };
    let held = block_on(thawed());
    // With EXCL no final link is followed, so what this opens is new.
    let made = how.create.map(|mode| {
        let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        rustix::fs::openat2(CWD, path, flags, Mode::from_raw_mode(mode), ResolveFlags::NO_MAGICLINKS)
    });
    let mut file = match made {
        Some(made) if how.exclusive || !matches!(made, Err(Errno::EXIST)) => made.context(&what)?.into(),
        _ => open(path, flags)?,
    };
    if how.truncate {
        file.set_len(0).context(&what)?;
    }
    drop(held);
    file.seek(SeekFrom::Start(how.offset.unwrap_or(0))).context(&what)?;
    let mut room = Room::default();
    loop {
        let piece = upload.fill_buf().context(&what)?;
        let length = piece.len();
        if length == 0 {
            return Ok(());
        }
        room.take(&file, length as u64, path)?;
        let _thawed = block_on(thawed());
        file.write_all(piece).context(&what)?;
        upload.consume(length);
    }
}

pub fn set(path: &[u8], follow: bool, new: &Attributes) -> Outcome<()> {
    let (what, _thawed) = (shown(path), block_on(thawed()));
    let (file, stat) = locate(path, follow)?;
    if paths::file_type(&stat).is_symlink() && (new.size.is_some() || new.mode.is_some()) {
        return Err(Errno::NOTSUP)
            .context(format_args!("{what} is a link, which has no size or mode to set"));
    }
    if let Some(size) = new.size {
        open(path, OFlags::empty())?.set_len(size).context(&what)?;
    }
    // Before the mode, since a change of owner clears the setuid and setgid bits. The largest id is no id.
    let [uid, gid] = [new.uid, new.gid].map(|id| id.filter(|&id| id != u32::MAX));
    if uid.is_some() || gid.is_some() {
        set_owner(&file, uid.map(Uid::from_raw), gid.map(Gid::from_raw)).context(&what)?;
    }
    if let Some(mode) = new.mode {
        paths::set_mode(&file, mode).context(&what)?;
    }
    let timespec = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
    set_times(&file, new.atime.map(timespec), new.mtime.map(timespec)).context(&what)
}

// Like `paths::set_mode`, these work on a descriptor that was opened with `O_PATH` too. `None` changes nothing.

pub fn set_owner(file: impl AsFd, uid: Option<Uid>, gid: Option<Gid>) -> io::Result<()> {
    match rustix::fs::chownat(file, c"", uid, gid, AtFlags::EMPTY_PATH) {
        Err(Errno::INVAL) => Err(io::Error::other(UNMAPPED)),
        result => Ok(result?),
    }
}

pub fn set_times(file: impl AsFd, atime: Option<Timespec>, mtime: Option<Timespec>) -> io::Result<()> {
    let kept = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    let times = Timestamps { last_access: atime.unwrap_or(kept), last_modification: mtime.unwrap_or(kept) };
    Ok(rustix::fs::utimensat(&guest().proc, paths::in_proc(&file), &times, AtFlags::empty())?)
}

pub fn link(path: &[u8], target: &[u8], hard: bool) -> io::Result<()> {
    let _thawed = block_on(thawed());
    let (dir, name) = parent(path, false)?;
    if !hard {
        return Ok(rustix::fs::symlinkat(target, dir, name)?);
    }
    let (from, first) = parent(target, false)?;
    Ok(rustix::fs::linkat(from, first, dir, name, AtFlags::empty())?)
}
