//! A directory of the host as a tar. No link in it is followed.

use std::collections::{BTreeMap, HashMap};
use std::fs::Metadata;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::OpenOptionsExt;
use marcot_api::{Code, Error, Event, Reporter, Result};
use marcot_store::ByteString;
use marcot_store::{Meta, Special, Time};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::tar::writer::Writer;
use crate::tar::{Member, SPARSE_FROM, Shape, join};

/// Linux's limit on one attribute, and on the list of a file's names of attributes.
const XATTR_BUFFER: usize = 64 << 10;

pub struct Visit<'a> {
    pub path: &'a Path,
    /// Below the root.
    pub name: &'a [u8],
    pub stat: &'a Metadata,
    /// A directory that is not entered.
    pub foreign: bool,
}

/// Visits all below `root`, parents first and in the order of names. It does not enter other file systems,
/// such as a chroot's `/proc`, nor marcot's `home`, which changes as the directory is read.
pub fn walk(root: &Path, home: &Path, visit: &mut dyn FnMut(Visit) -> Result<()>) -> Result<()> {
    let device = fs_err::metadata(root)?.dev();
    let home = fs_err::metadata(home).ok().map(|stat| (stat.dev(), stat.ino()));
    let mut pending = vec![(root.to_path_buf(), Vec::new())];
    while let Some((dir, dir_name)) = pending.pop() {
        let mut entries = fs_err::read_dir(dir).map_err(unreadable)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_cached_key(fs_err::DirEntry::file_name);
        for entry in entries {
            let (path, name) = (entry.path(), join(&dir_name, entry.file_name().as_bytes()));
            let stat = entry.metadata().map_err(unreadable)?;
            let foreign = stat.is_dir() && (stat.dev() != device || home == Some((stat.dev(), stat.ino())));
            visit(Visit { path: &path, name: &name, stat: &stat, foreign })?;
            if stat.is_dir() && !foreign {
                pending.push((path, name));
            }
        }
    }
    Ok(())
}

pub fn write(root: &Path, home: &Path, report: &Reporter, out: impl Write) -> Result<()> {
    let mut tar = Writer::new(out, SPARSE_FROM);
    let mut first_names: HashMap<_, Vec<u8>> = HashMap::new();
    let mut buffer = vec![0; XATTR_BUFFER];
    walk(root, home, &mut |Visit { path, name, stat, foreign }| {
        let kind = stat.file_type();
        if kind.is_socket() {
            return Ok(());
        }
        if foreign {
            let message = format!(
                "{} stays empty in the image: it is another file system, or marcot's home",
                path.display()
            );
            report(Event::Notice { message });
        }
        let meta = Meta {
            mode: (stat.mode() & 0o7777) as u16,
            uid: stat.uid(),
            gid: stat.gid(),
            mtime: Time { seconds: stat.mtime(), nanos: stat.mtime_nsec().try_into().unwrap_or(0) },
            xattrs: xattrs(path, &mut buffer)
                .map_err(|error| unreadable(error.into()).context(path.display()))?,
        };
        let member = |shape| Member { path: name.to_vec(), meta, shape };
        if !kind.is_dir() && stat.nlink() > 1 {
            let first = first_names.entry((stat.dev(), stat.ino())).or_insert_with(|| name.to_vec());
            if first != name {
                return Ok(tar.add(&member(Shape::Link(first.clone())))?);
            }
        }
        let (major, minor) = (rustix::fs::major(stat.rdev()), rustix::fs::minor(stat.rdev()));
        let special = match () {
            () if kind.is_dir() => return Ok(tar.add(&member(Shape::Dir))?),
            () if kind.is_symlink() => {
                Special::Symlink(fs_err::read_link(path)?.into_os_string().into_vec().into())
            }
            () if kind.is_char_device() => Special::Char { major, minor },
            () if kind.is_block_device() => Special::Block { major, minor },
            () if kind.is_fifo() => Special::Fifo,
            () => {
                let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
                let file = fs_err::OpenOptions::new()
                    .read(true)
                    .custom_flags(flags)
                    .open(path)
                    .map_err(unreadable)?;
                let member = member(shape_of(&file, stat)?);
                return Ok(tar.add_with(&member, |range, out| copy(&file, range, &mut buffer, out))?);
            }
        };
        Ok(tar.add(&member(Shape::Special(special)))?)
    })?;
    Ok(tar.finish()?)
}

fn shape_of(file: &File, stat: &Metadata) -> io::Result<Shape> {
    let size = stat.size();
    if stat.blocks() * 512 + SPARSE_FROM > size {
        return Ok(Shape::file(size));
    }
    let mut data: Vec<Range<u64>> = Vec::new();
    loop {
        match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(data.last().map_or(0, |last| last.end))) {
            Ok(start) if start < size => {
                data.push(
                    start..rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?.clamp(start + 1, size),
                );
            }
            Ok(_) | Err(Errno::NXIO) => return Ok(Shape::File { size, data }),
            Err(error) => return Err(error.into()),
        }
    }
}

fn copy(mut file: &File, range: Range<u64>, buffer: &mut [u8], out: &mut impl Write) -> io::Result<()> {
    file.seek(SeekFrom::Start(range.start))?;
    let mut rest = file.take(range.end - range.start);
    while rest.limit() > 0 {
        let length = rest.read(buffer)?;
        if length == 0 {
            let message = format!("{} shrank while it was read", file.path().display());
            return Err(Error::new(Code::Conflict, message)
                .hint("stop what writes there, and try again")
                .into());
        }
        out.write_all(&buffer[..length])?;
    }
    Ok(())
}

fn xattrs(path: &Path, buffer: &mut [u8]) -> Result<BTreeMap<ByteString, ByteString>, Errno> {
    let names = match rustix::fs::llistxattr(path, &mut *buffer) {
        Ok(length) => buffer[..length].to_vec(),
        Err(Errno::NOTSUP) => Vec::new(),
        Err(error) => return Err(error),
    };
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names
        .map(|name| {
            rustix::fs::lgetxattr(path, name, &mut *buffer)
                .map(|length| (name.to_vec().into(), buffer[..length].to_vec().into()))
        })
        .collect()
}

fn unreadable(error: io::Error) -> Error {
    match Error::from(error) {
        error if error.code == Code::PermissionDenied => {
            error.hint("pack the directory as a user who can read all of it, and give `rootfs:` the tar")
        }
        error => error,
    }
}
