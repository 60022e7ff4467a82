//! Opens paths that workloads may have shaped.
//!
//! The kernel lets every thread into its own process's part of `/proc`, whatever its credentials. So a link
//! that a workload plants could lead the agent to its own memory and descriptors, where the workload cannot go.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, XattrFlags};
use rustix::io::Errno;

use crate::guest::guest;

pub fn open(path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    open_at(CWD, path, flags).map(|(fd, _)| fd)
}

/// Never waits for the other end of a fifo, follows no magic link, and refuses the agent's part of `/proc`.
pub fn open_at(dir: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<(OwnedFd, Stat)> {
    resolve(dir.as_fd(), path, flags, ResolveFlags::empty())
}

/// As [`open_at`], with further limits on where the path may lead.
pub fn resolve(
    dir: BorrowedFd,
    path: &[u8],
    mut flags: OFlags,
    how: ResolveFlags,
) -> io::Result<(OwnedFd, Stat)> {
    if !flags.contains(OFlags::PATH) {
        flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
    }
    let fd = rustix::fs::openat2(
        dir,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        how | ResolveFlags::NO_MAGICLINKS,
    )?;
    let stat = rustix::fs::fstat(&fd)?;
    if stat.st_dev == guest().proc_device && is_the_agents(&fd)? {
        return Err(Errno::ACCESS.into());
    }
    Ok((fd, stat))
}

fn is_the_agents(fd: &OwnedFd) -> io::Result<bool> {
    let path = rustix::fs::readlinkat(&guest().proc, in_proc(fd), Vec::new())?;
    let mut names = path.to_bytes().split(|&byte| byte == b'/');
    // Each thread has a directory of its own there, although listings leave it out.
    let pid = names.nth(2).and_then(|name| str::from_utf8(name).ok()?.parse::<u32>().ok());
    Ok(pid.is_some_and(|pid| {
        rustix::fs::statat(&guest().proc, format!("1/task/{pid}"), AtFlags::empty()).is_ok()
    }))
}

/// The name of an open file, relative to `/proc`.
pub fn in_proc(fd: &impl AsFd) -> String {
    format!("self/fd/{}", fd.as_fd().as_raw_fd())
}

/// For calls that take only a path.
pub fn by_descriptor(fd: &impl AsFd) -> String {
    format!("/proc/{}", in_proc(fd))
}

/// Works on a descriptor that was opened with `O_PATH` too.
pub fn set_mode(fd: impl AsFd, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::chmodat(&guest().proc, in_proc(&fd), Mode::from_raw_mode(mode), AtFlags::empty())?)
}

/// Copies the extended attributes that `wanted` accepts. After an error it goes on, and returns the first.
pub fn copy_xattrs(from: impl AsFd, to: impl AsFd, wanted: impl Fn(&[u8]) -> bool) -> io::Result<()> {
    /// The kernel's limit on a value, and on the list of names.
    const LIMIT: usize = 64 << 10;
    let mut names = Vec::with_capacity(LIMIT);
    match rustix::fs::flistxattr(&from, spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(error) => return Err(error.into()),
    }
    let mut result = Ok(());
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty() && wanted(name)) {
        let mut value = Vec::with_capacity(LIMIT);
        let copied = rustix::fs::fgetxattr(&from, name, spare_capacity(&mut value))
            .and_then(|_| rustix::fs::fsetxattr(&to, name, &value, XattrFlags::empty()));
        result = result.and(copied);
    }
    Ok(result?)
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// The start of a regular file.
pub fn read_start(path: &[u8], limit: u64) -> io::Result<Vec<u8>> {
    let (fd, stat) = open_at(CWD, path, OFlags::RDONLY)?;
    if file_type(&stat) != FileType::RegularFile {
        return Err(Errno::INVAL.into());
    }
    let size = limit.min(stat.st_size.unsigned_abs());
    let mut content = Vec::with_capacity(usize::try_from(size).unwrap_or_default());
    File::from(fd).take(size).read_to_end(&mut content)?;
    Ok(content)
}

/// Opens a directory, making what is missing of it.
pub fn make_dirs(path: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    match open(path, flags) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        found => return found,
    }
    let mut dir = open(b"/", flags)?;
    for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
        match rustix::fs::mkdirat(&dir, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => dir = open_at(&dir, name, flags)?.0,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(dir)
}

pub fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    let separator: &[u8] = if dir.is_empty() || dir.ends_with(b"/") { b"" } else { b"/" };
    [dir, separator, name].concat()
}

/// The directory and the last name. A path that ends in no name, such as `/` or `a/..`, has none.
pub fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let path = &path[..=path.iter().rposition(|&byte| byte != b'/')?];
    let (dir, name) = path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
    (name != b"." && name != b"..").then_some((if dir.is_empty() { b"." } else { dir }, name))
}

/// The names in a directory, sorted.
pub fn names(dir: impl AsFd) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in rustix::fs::Dir::read_from(dir)? {
        let name = entry?.file_name().to_bytes().to_vec();
        if name != b"." && name != b".." {
            names.push(name);
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// A path or an argument, for a message.
pub fn shown(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_splits_at_its_last_name() {
        assert_eq!(split(b"/a/b//"), Some((&b"/a/"[..], &b"b"[..])));
        assert_eq!(split(b"/a"), Some((&b"/"[..], &b"a"[..])));
        assert_eq!(split(b"a"), Some((&b"."[..], &b"a"[..])));
        assert_eq!([&b"//"[..], b"", b"/a/.", b"/a/../"].map(split), [None; 4]);
    }
}
