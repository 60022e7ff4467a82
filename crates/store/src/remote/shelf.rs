//! What a remote needs of the place where it lies, and a directory as such a place.

use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use marcot_api::{Error, Result};

/// Files by key, such as `nodes/ID`. Every call blocks, and may come from any thread.
pub trait Shelf: Send + Sync {
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>>;

    /// Stores a file durably, whole or not at all. Returns false if there is one, and `replace` is not set.
    fn put(&self, key: &str, content: Vec<u8>, replace: bool) -> Result<bool>;

    /// The names in `dir` that start with `prefix`.
    fn list(&self, dir: &str, prefix: &str) -> Result<Vec<String>>;
}

pub struct Directory(pub PathBuf);

impl Shelf for Directory {
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let mut file = match fs_err::File::open(self.0.join(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let (range, mut content) = (range.unwrap_or(0..u64::MAX), Vec::new());
        file.seek(SeekFrom::Start(range.start))?;
        file.take(range.end - range.start).read_to_end(&mut content)?;
        Ok(Some(content))
    }

    fn put(&self, key: &str, content: Vec<u8>, replace: bool) -> Result<bool> {
        let path = self.0.join(key);
        let dir = path.parent().unwrap_or(&self.0);
        fs_err::create_dir_all(dir)?;
        let write = || {
            // Others may share it, as far as the umask says.
            let mode = PermissionsExt::from_mode(0o666);
            let mut draft = tempfile::Builder::new().prefix(".draft-").permissions(mode).tempfile_in(dir)?;
            draft.write_all(&content)?;
            draft.as_file().sync_data()?;
            if replace { draft.persist(&path) } else { draft.persist_noclobber(&path) }?;
            std::fs::File::open(dir)?.sync_all()
        };
        match write() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(Error::from(error).context(format_args!("cannot write {}", path.display()))),
            Ok(()) => Ok(true),
        }
    }

    fn list(&self, dir: &str, prefix: &str) -> Result<Vec<String>> {
        let entries = match fs_err::read_dir(self.0.join(dir)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.retain(|name| name.starts_with(prefix) && !name.starts_with('.'));
        Ok(names)
    }
}
