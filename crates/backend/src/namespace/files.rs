//! Measuring and removing directories that a guest wrote.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use marcot_api::{Error, Result};
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, RawDir, SeekFrom, fstat, seek, statat, unlinkat,
};
use rustix::io::Errno;

use super::ids::Ids;
use super::userns;

/// Down to here, removal goes on where it left a directory, and sizes are counted.
const REMEMBERED_DEPTH: usize = 128;

/// Opens a directory whose last name is no link.
pub fn open_dir(parent: impl AsFd, path: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, path, flags, Mode::empty())
}

/// Removes a directory that may hold a guest's files, whoever owns them. Nothing there is no error.
pub fn remove_tree(path: &Path) -> Result<()> {
    let name = CString::new(path.as_os_str().as_bytes()).map_err(io::Error::from)?;
    let mut outcome = remove(&name);
    if matches!(outcome, Err(Errno::ACCESS | Errno::PERM)) {
        outcome = userns::with_power(Ids::get()?, || remove(&name))?;
    }
    outcome.map_err(|errno| {
        let error =
            Error::from(io::Error::from(errno)).context(format_args!("cannot remove {}", path.display()));
        match errno {
            Errno::ACCESS | Errno::PERM => {
                error.hint("it has files of ids that are not yours; remove it as root")
            }
            _ => error,
        }
    })
}

/// Removes a file or an empty directory, and opens a directory that is not empty.
fn remove_or_open(parent: impl AsFd + Copy, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
    let removed = match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => unlinkat(parent, name, AtFlags::REMOVEDIR),
        removed => removed,
    };
    match removed.map(|()| None).or_else(|errno| match errno {
        Errno::NOTEMPTY | Errno::EXIST => open_dir(parent, name).map(Some),
        errno => Err(errno),
    }) {
        Err(Errno::NOENT) => Ok(None),
        outcome => outcome,
    }
}

/// It needs three descriptors at any depth, and does not allocate. Another remover may work beside it.
fn remove(path: &CStr) -> Result<(), Errno> {
    let identity = |dir: &OwnedFd| fstat(dir).map(|stat| (stat.st_dev, stat.st_ino));
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut positions = [0; REMEMBERED_DEPTH];
    while let Some(mut dir) = remove_or_open(CWD, path)? {
        let (top, mut depth, mut position) = (identity(&dir)?, 0, 0);
        loop {
            // ext4 forgets its positions once another remover has removed the directory.
            seek(&dir, SeekFrom::Start(position)).or_else(|_| seek(&dir, SeekFrom::Start(0)))?;
            let mut entries = RawDir::new(&dir, &mut buffer);
            let mut below = None;
            while below.is_none() {
                let entry = match entries.next() {
                    None | Some(Err(Errno::NOENT)) => break,
                    Some(entry) => entry?,
                };
                if entry.file_name() != c"." && entry.file_name() != c".." {
                    below = remove_or_open(&dir, entry.file_name())?;
                }
                if below.is_none() {
                    position = entry.next_entry_cookie();
                }
            }
            if let Some(below) = below {
                if let Some(remembered) = positions.get_mut(depth) {
                    *remembered = position;
                }
                (dir, depth, position) = (below, depth + 1, 0);
            } else if depth == 0 || identity(&dir)? == top {
                // The identity matters if a directory was moved up meanwhile: `..` must never lead out.
                break;
            } else {
                depth -= 1;
                (dir, position) = (open_dir(&dir, c"..")?, positions.get(depth).copied().unwrap_or(0));
            }
        }
    }
    Ok(())
}

/// The space that a directory takes on disk, as far as this process can read it.
pub fn tree_size(path: &Path) -> u64 {
    open_dir(CWD, path).map_or(0, |dir| size_below(dir, 0, &mut HashSet::new()))
}

fn size_below(dir: OwnedFd, depth: usize, linked: &mut HashSet<u64>) -> u64 {
    let Ok(mut entries) = Dir::new(dir) else { return 0 };
    let mut size = 0;
    while let (Some(Ok(entry)), Ok(dir)) = (entries.read(), entries.fd()) {
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let Ok(stat) = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        let is_dir = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        if is_dir || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
            size += u64::try_from(stat.st_blocks).unwrap_or(0) * 512;
        }
        if is_dir && depth < REMEMBERED_DEPTH {
            size += open_dir(dir, name).map_or(0, |below| size_below(below, depth + 1, linked));
        }
    }
    size
}
