//! Assets: copies of single files, which a sandbox keeps as a tree of its own in the store.

use std::collections::BTreeMap;
use std::fs::File;

use marcot_api::{Error, Result};
use marcot_backend::mounts::open_source;
use marcot_store::{Batch, Editor, Entry, Meta, TreeId};
use rustix::fs::{FileType, OFlags};

const MAX_NAME: usize = 255;

pub(super) fn check_name(name: &str) -> Result<()> {
    if ["", ".", ".."].contains(&name) || name.contains(['/', '\0']) || name.len() > MAX_NAME {
        return Err(Error::invalid(format!("--asset: {name:?} is not the name of a file"))
            .hint("write NAME=FILE, with no `/` in NAME"));
    }
    Ok(())
}

/// `inherited`, with these files as they are now.
pub(crate) fn copy(
    batch: &Batch,
    inherited: Option<TreeId>,
    files: &BTreeMap<String, String>,
) -> Result<Option<TreeId>> {
    if files.is_empty() {
        return Ok(inherited);
    }
    let mut editor = Editor::new(batch, inherited)?;
    editor.dir(b"", Meta { mode: 0o555, ..Meta::default() })?;
    for (name, path) in files {
        let (file, stat) = open_source(path.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK)?;
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(Error::invalid(format!("--asset {name}: {path} is not a regular file")));
        }
        let mut blob = batch.blob_writer();
        std::io::copy(&mut File::from(file), &mut blob).map_err(|error| Error::from(error).context(path))?;
        let mode = if stat.st_mode & 0o100 == 0 { 0o444 } else { 0o555 };
        editor.set(name.as_bytes(), Entry::file(Meta { mode, ..Meta::default() }, blob.finish()?))?;
    }
    editor.finish().map(Some)
}
