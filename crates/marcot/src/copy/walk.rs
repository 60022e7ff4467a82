//! Items from the host's files.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use marcot_api::{Code, Error, Result};

use super::{Item, Kind, MAX_DEPTH, Names, Sink};

pub(super) fn read(top: &Path, follow: bool, sink: &mut dyn Sink, notice: &dyn Fn(String)) -> Result<()> {
    walk(top, follow, notice, &mut |path, item| {
        let mut content: Box<dyn Read> = match item.kind {
            Kind::File { .. } => Box::new(fs_err::File::open(path)?),
            _ => Box::new(io::empty()),
        };
        sink.put(&item, &mut content).map_err(|error| match error.code {
            Code::Corrupt => error.context(path.display()),
            _ => error,
        })
    })
}

/// How much content there is.
pub(super) fn size(top: &Path, follow: bool) -> Result<u64> {
    let mut total = 0u64;
    walk(top, follow, &|_| {}, &mut |_, item| {
        if let Kind::File { size, .. } = item.kind {
            total = total.saturating_add(size);
        }
        Ok(())
    })?;
    Ok(total)
}

type Visit<'a> = &'a mut dyn FnMut(&Path, Item) -> Result<()>;

fn walk(top: &Path, follow: bool, notice: &dyn Fn(String), visit: Visit) -> Result<()> {
    let unreadable = |error| Error::from(error).context(format!("cannot copy {}", top.display()));
    let metadata = if follow { top.metadata() } else { top.symlink_metadata() }.map_err(unreadable)?;
    if metadata.file_type().is_socket()
        || metadata.file_type().is_char_device()
        || metadata.file_type().is_block_device()
    {
        return Err(Error::invalid(format!("{} is a socket or a device", top.display())));
    }
    let mut pending = vec![(top.to_path_buf(), Names::new(), metadata)];
    let mut linked = HashMap::new();
    while let Some((path, names, metadata)) = pending.pop() {
        let Some(kind) = kind(&path, &names, &metadata, &mut linked)? else {
            notice(format!("skipped {}, which is a socket or a device", path.display()));
            continue;
        };
        if kind == Kind::Directory {
            if names.len() >= MAX_DEPTH {
                let message = format!("{} is more than {MAX_DEPTH} levels deep", top.display());
                return Err(Error::new(Code::LimitExceeded, message));
            }
            let mut children = fs_err::read_dir(&path)?.collect::<io::Result<Vec<_>>>()?;
            children.sort_by_cached_key(|child| child.file_name());
            for child in children.into_iter().rev() {
                let names = [&names[..], &[child.file_name().into_vec()]].concat();
                pending.push((child.path(), names, child.metadata()?));
            }
        }
        let (mode, mtime) = (metadata.mode() & 0o7777, metadata.mtime().try_into().unwrap_or(0));
        let (uid, gid) = (metadata.uid(), metadata.gid());
        visit(&path, Item { names, kind, mode, uid, gid, mtime })?;
    }
    Ok(())
}

/// `linked` holds the first name of each file that has several.
fn kind(
    path: &Path,
    names: &Names,
    metadata: &Metadata,
    linked: &mut HashMap<(u64, u64), Names>,
) -> Result<Option<Kind>> {
    let kind = metadata.file_type();
    if kind.is_file() && metadata.nlink() > 1 {
        let first = linked.entry((metadata.dev(), metadata.ino())).or_insert_with(|| names.clone());
        if first != names {
            return Ok(Some(Kind::HardLink { to: first.clone() }));
        }
    }
    Ok(match kind {
        _ if kind.is_dir() => Some(Kind::Directory),
        _ if kind.is_file() => {
            Some(Kind::File { size: metadata.len(), data: std::iter::once(0..metadata.len()).collect() })
        }
        _ if kind.is_symlink() => {
            Some(Kind::Symlink { target: fs_err::read_link(path)?.into_os_string().into_vec() })
        }
        _ if kind.is_fifo() => Some(Kind::Fifo),
        _ => None,
    })
}
