//! Files that appear whole or not at all.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use marcot_api::{Error, Result};
use tempfile::{NamedTempFile, TempPath};

pub const TEMPORARY: &str = ".marcot-";
pub const BUFFER_SIZE: usize = 1 << 18;

/// A file that takes its name only once it is whole and on the disk.
pub struct Staged {
    file: BufWriter<std::fs::File>,
    temporary: TempPath,
    path: PathBuf,
}

impl Staged {
    pub fn new(path: &Path, permissions: Permissions) -> Result<Staged> {
        // What a link leads to is replaced, and not the link.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let dir = path.parent().unwrap_or(&path);
        let file = tempfile::Builder::new().prefix(TEMPORARY).permissions(permissions).tempfile_in(dir);
        let (file, temporary) = NamedTempFile::into_parts(file.map_err(|error| unwritable(dir, &error))?);
        Ok(Staged { file: BufWriter::with_capacity(BUFFER_SIZE, file), temporary, path })
    }

    /// Gives it another name to take, on the same file system.
    pub fn bound_for(self, path: PathBuf) -> Staged {
        Staged { path, ..self }
    }

    pub fn publish(mut self) -> Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        self.temporary
            .persist(&self.path)
            .map_err(|error| Error::from(error.error).context(self.path.display()))
    }
}

impl Write for Staged {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Says it without the temporary's name, which would only confuse.
pub fn unwritable(dir: &Path, error: &io::Error) -> Error {
    let error =
        Error::from(io::Error::from(error.kind())).context(format_args!("cannot write in {}", dir.display()));
    if error.hint.is_some() {
        error
    } else {
        error.hint("choose a directory that exists and that you may write in")
    }
}
