//! A directory of the host, below which no link is followed. Paths in it are bytes, joined by `/`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use marcot_api::{Code, Error, Result};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    [dir, if dir.is_empty() || name.is_empty() { b"" } else { b"/" }, name].concat()
}

/// The directories above `path`, from the top down, without the root.
pub(crate) fn parents(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (0..path.len()).filter(|end| path[*end] == b'/').map(|end| &path[..end])
}

pub(crate) fn is_within(path: &[u8], dir: &[u8]) -> bool {
    dir.is_empty() || path.strip_prefix(dir).is_some_and(|rest| rest.first().is_none_or(|byte| *byte == b'/'))
}

pub(crate) fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

#[derive(Clone)]
pub(crate) struct Dir(Arc<(OwnedFd, PathBuf)>);

impl Dir {
    pub fn open(path: &Path) -> Result<Dir> {
        let path = fs_err::canonicalize(path)?;
        let opened = rustix::fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let fd = opened.map_err(|errno| Error::from(io::Error::from(errno)).context(path.display()))?;
        Ok(Dir(Arc::new((fd, path))))
    }

    pub fn path(&self) -> &Path {
        &self.0.1
    }

    pub fn join(&self, path: &[u8]) -> PathBuf {
        self.path().join(as_path(path))
    }

    fn failure(&self, path: &[u8]) -> impl Fn(Errno) -> Error {
        move |errno| Error::from(io::Error::from(errno)).context(self.join(path).display())
    }

    fn open_below(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let path = if path.is_empty() { b"." } else { path };
        rustix::fs::openat2(&self.0.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    /// The caller has seen that the parents are directories.
    pub fn stat(&self, path: &[u8]) -> Result<Option<Stat>> {
        match rustix::fs::statat(&self.0.0, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            stat => stat.map(Some).map_err(self.failure(path)),
        }
    }

    pub fn has(&self, path: &[u8]) -> bool {
        self.stat(path).is_ok_and(|stat| stat.is_some())
    }

    pub fn target(&self, path: &[u8]) -> Result<Vec<u8>> {
        let link = self.open_below(path, OFlags::PATH | OFlags::NOFOLLOW);
        let target = link.and_then(|link| rustix::fs::readlinkat(link, "", Vec::new()));
        target.map(|target| target.into_bytes()).map_err(self.failure(path))
    }

    /// A regular file, and its size.
    pub fn file(&self, path: &[u8]) -> Result<(File, u64)> {
        let file = File::from(self.open_below(path, OFlags::NONBLOCK).map_err(self.failure(path))?);
        match file.metadata()? {
            found if found.is_file() => Ok((file, found.len())),
            _ => Err(Error::new(Code::Conflict, format!("{} is no regular file", self.join(path).display()))),
        }
    }

    /// The start of a file, if it can be read.
    pub fn read(&self, path: &[u8], limit: u64) -> Option<Vec<u8>> {
        let mut content = Vec::new();
        self.file(path).ok()?.0.take(limit).read_to_end(&mut content).ok().map(|_| content)
    }

    /// The paths in a directory, in order, each with whether it is a directory.
    pub fn children(&self, path: &[u8]) -> Result<Vec<(Vec<u8>, bool)>> {
        let dir = self.open_below(path, OFlags::DIRECTORY).and_then(rustix::fs::Dir::new);
        let mut children = Vec::new();
        for entry in dir.map_err(self.failure(path))? {
            let entry = entry.map_err(self.failure(path))?;
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." {
                let child = join(path, name);
                let is_dir = match entry.file_type() {
                    FileType::Unknown => self.stat(&child)?.is_some_and(|stat| kind(&stat).is_dir()),
                    known => known.is_dir(),
                };
                children.push((child, is_dir));
            }
        }
        children.sort_unstable();
        Ok(children)
    }

    /// Visits all below `path`, a directory before what is in it, for as long as `visit` says to go into it.
    pub fn walk(&self, path: &[u8], mut visit: impl FnMut(&[u8], bool) -> Result<bool>) -> Result<()> {
        let mut pending = vec![path.to_vec()];
        while let Some(dir) = pending.pop() {
            for (child, is_dir) in self.children(&dir)? {
                if visit(&child, is_dir)? && is_dir {
                    pending.push(child);
                }
            }
        }
        Ok(())
    }
}
