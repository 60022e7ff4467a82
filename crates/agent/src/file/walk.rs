//! Visits what is below a directory, by name, following no link.

use std::io;
use std::os::fd::OwnedFd;

use marcot_protocol::Outcome;
use marcot_protocol::file::Entry;
use rustix::fs::{AtFlags, OFlags, Stat};
use rustix::io::Errno;

use crate::failure::Context;
use crate::paths::{self, shown};

/// Deeper than any path that the kernel takes in one piece.
pub const DEPTH_LIMIT: u32 = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Passes over directories that the user may not read.
    Readable,
    /// As `Readable`, and stays out of `/proc` and `/sys` unless it starts there.
    Searchable,
    /// Fails at what the user may not read, and stays out of `/proc` and `/sys` unless it starts there.
    Complete,
}

#[derive(PartialEq)]
pub enum Next {
    /// Into this one, if it is a directory.
    Descend,
    Skip,
    Stop,
}

pub struct Found<'a> {
    pub dir: &'a OwnedFd,
    pub name: &'a [u8],
    /// From the top of the walk.
    pub relative: &'a [u8],
    pub stat: Stat,
    /// One for the children of the top.
    pub depth: u32,
}

impl Found<'_> {
    pub fn entry(&self, top: &[u8]) -> Entry {
        super::entry(paths::join(top, self.relative), &self.stat, self.dir, self.name)
    }

    pub fn open(&self, flags: OFlags) -> io::Result<(OwnedFd, Stat)> {
        paths::open_at(self.dir, self.name, flags | OFlags::RDONLY | OFlags::NOFOLLOW)
    }
}

type Visitor<'a> = dyn FnMut(&Found) -> Outcome<Next> + 'a;

/// `top` is the path of `dir`, for messages. What vanishes meanwhile is left out.
pub fn walk(top: &[u8], dir: &OwnedFd, reach: Reach, visit: &mut Visitor) -> Outcome<()> {
    let device = rustix::fs::fstat(dir).context(shown(top))?.st_dev;
    Walk { top, reach, visit }.children(dir, device, b"", 1).map(drop)
}

struct Walk<'a, 'v> {
    top: &'a [u8],
    reach: Reach,
    visit: &'a mut Visitor<'v>,
}

impl Walk<'_, '_> {
    fn children(&mut self, dir: &OwnedFd, device: u64, relative: &[u8], depth: u32) -> Outcome<Next> {
        let names = if depth > DEPTH_LIMIT { Err(Errno::NAMETOOLONG.into()) } else { paths::names(dir) };
        for name in self.bear(names, relative)?.unwrap_or_default() {
            let relative = &paths::join(relative, &name);
            let stat = rustix::fs::statat(dir, &name[..], AtFlags::SYMLINK_NOFOLLOW).map_err(io::Error::from);
            let Some(stat) = self.bear(stat, relative)? else { continue };
            let found = Found { dir, name: &name, relative, stat, depth };
            let mut next = (self.visit)(&found)?;
            if next == Next::Descend
                && paths::file_type(&stat).is_dir()
                && let Some((child, stat)) = self.bear(found.open(OFlags::DIRECTORY), relative)?
                && (stat.st_dev == device || self.reach == Reach::Readable || !is_the_kernels(&child))
            {
                next = self.children(&child, stat.st_dev, relative, depth + 1)?;
            }
            if next == Next::Stop {
                return Ok(next);
            }
        }
        Ok(Next::Skip)
    }

    fn bear<T>(&self, result: io::Result<T>, relative: &[u8]) -> Outcome<Option<T>> {
        match result.as_ref().map_err(Errno::from_io_error) {
            Err(Some(Errno::NOENT | Errno::SRCH | Errno::NOTDIR)) => Ok(None),
            Err(Some(Errno::ACCESS | Errno::PERM))
                if self.reach != Reach::Complete && !relative.is_empty() =>
            {
                Ok(None)
            }
            Ok(_) => Ok(result.ok()),
            Err(_) => result.map(Some).context(shown(&paths::join(self.top, relative))),
        }
    }
}

fn is_the_kernels(dir: &OwnedFd) -> bool {
    let kinds = [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].map(i128::from);
    rustix::fs::fstatfs(dir).is_ok_and(|fs| kinds.contains(&fs.f_type.into()))
}
