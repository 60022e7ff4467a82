//! Makes, moves and removes names.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use marcot_protocol::Outcome;
use pollster::block_on;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::Errno;

use super::parent;
use super::walk::DEPTH_LIMIT;
use crate::failure::Context;
use crate::paths::{self, shown};
use crate::workloads::thawed;

const CHILD_DIR: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW);

pub fn make_dir(path: &[u8], mode: Option<u32>, parents: bool) -> io::Result<()> {
    let _thawed = block_on(thawed());
    let exists = || paths::open(path, OFlags::PATH | OFlags::DIRECTORY).is_ok();
    if exists() {
        return if parents { Ok(()) } else { Err(Errno::EXIST.into()) };
    }
    let (dir, name) = parent(path, parents)?;
    match (rustix::fs::mkdirat(&dir, name, Mode::from_raw_mode(mode.unwrap_or(0o777))), mode) {
        (Err(Errno::EXIST), _) if parents && exists() => Ok(()),
        // A mode that was asked for is not subject to the umask.
        (Ok(()), Some(mode)) => {
            paths::set_mode(paths::open_at(&dir, name, CHILD_DIR | OFlags::PATH)?.0, mode)
        }
        (result, _) => Ok(result?),
    }
}

pub fn rename(from: &[u8], to: &[u8], replace: bool) -> io::Result<()> {
    let _thawed = block_on(thawed());
    let ((from_dir, from), (to_dir, to)) = (parent(from, false)?, parent(to, false)?);
    rename_at((&from_dir, from), (&to_dir, to), replace, 1)
}

type Name<'a> = (&'a OwnedFd, &'a [u8]);

fn rename_at(from: Name, to: Name, replace: bool, depth: u32) -> io::Result<()> {
    let flags = if replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    match rustix::fs::renameat_with(from.0, from.1, to.0, to.1, flags) {
        Err(Errno::XDEV) if rustix::fs::fstat(from.0)?.st_dev == rustix::fs::fstat(to.0)?.st_dev => {}
        result => return Ok(result?),
    }
    // An ordinary user's overlay cannot rename a directory of the image, so its children move one by one.
    let (old, stat) = paths::open_at(from.0, from.1, CHILD_DIR).map_err(|_| Errno::XDEV)?;
    if depth > DEPTH_LIMIT {
        return Err(Errno::NAMETOOLONG.into());
    }
    if replace {
        match rustix::fs::unlinkat(to.0, to.1, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    rustix::fs::mkdirat(to.0, to.1, Mode::RWXU)?;
    let (new, _) = paths::open_at(to.0, to.1, CHILD_DIR)?;
    let old = File::from(old);
    let mtime = old.metadata()?.modified()?;
    let old = OwnedFd::from(old);
    for name in paths::names(&old)? {
        rename_at((&old, &name), (&new, &name), false, depth + 1)?;
    }
    // As with `mv`, what the user may not give away stays the user's.
    let _ = rustix::fs::fchown(&new, Some(Uid::from_raw(stat.st_uid)), Some(Gid::from_raw(stat.st_gid)));
    let _ = paths::copy_xattrs(&old, &new, |_| true);
    rustix::fs::fchmod(&new, Mode::from_raw_mode(stat.st_mode))?;
    File::from(new).set_modified(mtime)?;
    Ok(rustix::fs::unlinkat(from.0, from.1, AtFlags::REMOVEDIR)?)
}

pub fn remove(path: &[u8], recursive: bool) -> Outcome<()> {
    let (dir, name) = parent(path, false).context(shown(path))?;
    remove_at((&dir, name), path, if recursive { DEPTH_LIMIT } else { 0 })
}

fn remove_at((dir, name): Name, path: &[u8], levels: u32) -> Outcome<()> {
    let unlink = |flags| {
        let _thawed = block_on(thawed());
        rustix::fs::unlinkat(dir, name, flags)
    };
    // A mount point fails here as busy, so nothing below one is touched.
    match unlink(AtFlags::empty())
        .or_else(|errno| if errno == Errno::ISDIR { unlink(AtFlags::REMOVEDIR) } else { Err(errno) })
    {
        Err(Errno::NOTEMPTY) if levels > 0 => {}
        result => return result.context(shown(path)),
    }
    let (inner, _) = paths::open_at(dir, name, CHILD_DIR).context(shown(path))?;
    for child in paths::names(&inner).context(shown(path))? {
        match remove_at((&inner, &child), &paths::join(path, &child), levels - 1) {
            Err(failure) if failure.errno != Some(libc::ENOENT) => return Err(failure),
            _ => {}
        }
    }
    unlink(AtFlags::REMOVEDIR).context(shown(path))
}
