//! Keeps a writable layer right when the directories under it have been evicted and made again.
//!
//! With `index=on`, overlayfs finds the copy of a lower file with several names by the file's handle, and a
//! file that is made again has another. So each cache entry has a table of the paths and handles of such
//! files. A layer holds on to the tables that it was last mounted over, and is rewritten from old to new.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Result};
use marcot_protocol::edit::TreePath;
use rustix::fs::{XattrFlags, lremovexattr, lsetxattr};
use rustix::io::Errno;

use super::checked;
use super::files::open_dir;
use super::lower::Lower;

const TABLE: &str = "links";
const ORIGIN: &str = "trusted.overlay.origin";
/// An origin is a header (version, magic, length, flags, type, UUID) and then the handle. In hexadecimal it
/// is the name of an entry of the index.
const HEADER: usize = 21;
const LENGTH_AT: usize = 2;
const MAX_HANDLE: usize = 128;

type Table = BTreeMap<TreePath, Vec<u8>>;

fn handle(root: &OwnedFd, path: &[u8]) -> io::Result<Vec<u8>> {
    #[repr(C)]
    struct FileHandle {
        length: u32,
        kind: i32,
        bytes: [u8; MAX_HANDLE],
    }
    let mut names = path.split(|byte| *byte == b'/');
    let name = CString::new(names.next_back().unwrap_or_default())?;
    let parent = names.try_fold(root.try_clone()?, open_dir)?;
    let length = MAX_HANDLE.try_into().expect("a small number");
    let (mut handle, mut mount) = (FileHandle { length, kind: 0, bytes: [0; MAX_HANDLE] }, 0i32);
    // SAFETY: the kernel writes at most `length` bytes of handle, and one mount id.
    checked(unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            parent.as_raw_fd(),
            name.as_ptr(),
            &mut handle,
            &mut mount,
            0,
        )
    })?;
    Ok(handle.bytes[..handle.length as usize].to_vec())
}

/// Writes the table of a cache entry. `paths` has one name of each file that has several.
pub fn note_links(entry: &Path, root: &OwnedFd, paths: BTreeSet<TreePath>) -> Result<()> {
    let table = match paths.into_iter().map(|path| handle(root, &path).map(|handle| (path, handle))).collect()
    {
        // Without handles, overlayfs keeps no index.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => Table::new(),
        table => table?,
    };
    Ok(fs_err::write(entry.join(TABLE), postcard::to_stdvec(&table).map_err(Error::internal)?)?)
}

fn read(table: &Path) -> Result<Table> {
    postcard::from_bytes(&fs_err::read(table)?)
        .map_err(|error| Error::new(Code::Corrupt, format!("{} is damaged: {error}", table.display())))
}

/// For each lower directory, the table that the layer holds and the one in the cache.
fn tables(layer: &Path, lower: &Lower) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    lower
        .entries
        .iter()
        .enumerate()
        .map(move |(n, entry)| (layer.join(format!("{TABLE}-{n}")), entry.path.join(TABLE)))
}

fn hold(held: &Path, cached: &Path) -> io::Result<()> {
    fs_err::hard_link(cached, held).or_else(|_| fs_err::copy(cached, held).map(drop))
}

/// Gives a new layer its tables.
pub fn start(layer: &Path, lower: &Lower) -> Result<()> {
    Ok(tables(layer, lower).try_for_each(|(held, cached)| hold(&held, &cached))?)
}

/// Makes a layer fit `lower`. It may be cut short and run again.
pub fn refit(layer: &Path, upper: &Path, work: &Path, lower: &Lower) -> Result<()> {
    let index = work.join("index");
    for (held, cached) in tables(layer, lower) {
        let identity = |path| fs_err::metadata(path).map(|meta| (meta.dev(), meta.ino()));
        if identity(&held)? == identity(&cached)? {
            continue;
        }
        let mut new = read(&cached)?;
        let moved = read(&held)?.into_iter().filter_map(|(path, old)| Some((old, new.remove(&path)?)));
        rewrite(&index, &moved.collect())?;
        // The next mount notes these anew.
        for (dir, name) in [(upper, ORIGIN), (&index, "trusted.overlay.upper")] {
            match lremovexattr(dir, name) {
                Ok(()) | Err(Errno::NODATA | Errno::NOENT) => {}
                Err(errno) => return Err(io::Error::from(errno).into()),
            }
        }
        let next = held.with_extension("next");
        super::remove_tree(&next)?;
        hold(&next, &cached)?;
        fs_err::rename(next, held)?;
    }
    Ok(())
}

/// Other copies name their origins too, but overlayfs ignores a stale one where it has no index entry.
fn rewrite(index: &Path, moved: &HashMap<Vec<u8>, Vec<u8>>) -> io::Result<()> {
    let entries = match fs_err::read_dir(index) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    for entry in entries {
        let old = hex::decode(entry.file_name().as_encoded_bytes()).unwrap_or_default();
        let Some(handle) = old.get(HEADER..).and_then(|handle| moved.get(handle)) else { continue };
        let mut origin = [&old[..HEADER], handle].concat();
        origin[LENGTH_AT] = origin.len().try_into().map_err(io::Error::other)?;
        lsetxattr(entry.path(), ORIGIN, &origin, XattrFlags::empty())?;
        fs_err::rename(entry.path(), index.join(hex::encode(origin)))?;
    }
    Ok(())
}
