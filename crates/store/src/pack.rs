//! Packs: files of records, to which one writer at a time appends.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use marcot_api::{Error, Result};

use crate::lock::Exclusive;
use crate::object::MAX_RECORD;
use crate::{Store, locked};

/// A pack of this size takes no more. Compaction copies a pack at a time, so it needs this much free space.
pub(crate) const PACK_SIZE: u64 = 64 << 20;

/// Where a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Location {
    pub pack: u32,
    pub offset: u32,
    pub length: u32,
    /// The object has no references, so following them need not read it.
    pub leaf: bool,
}

/// A pack that is locked for appending. What was not committed is cut off when this is dropped.
pub(crate) struct PackWriter {
    pub id: u32,
    pub end: u64,
    pub committed: u64,
    pub lock: Exclusive,
}

impl PackWriter {
    /// Takes a pack that has room and no writer, so that there are only as many unfilled packs as there have
    /// been writers at one time.
    pub fn acquire(store: &Store) -> Result<PackWriter> {
        let (unfilled, unused) = store.peek(|catalog| catalog.open_packs())?;
        for id in unfilled.into_iter().chain(unused..) {
            if let Some(writer) = PackWriter::attempt(store, id)?.filter(|writer| writer.end < PACK_SIZE) {
                return Ok(writer);
            }
        }
        Err(crate::exceeded("the store has used up its pack numbers"))
    }

    /// `None` if the pack has a writer, or its number is retired.
    pub fn attempt(store: &Store, id: u32) -> Result<Option<PackWriter>> {
        let path = store.pack_path(id);
        let Some(lock) = Exclusive::attempt(&path)? else { return Ok(None) };
        let metadata = lock.0.metadata()?;
        if std::os::unix::fs::MetadataExt::nlink(&metadata) == 0 {
            return Ok(None);
        }
        let Some(committed) = store.peek(|catalog| catalog.pack_size(id))? else {
            fs_err::remove_file(path)?;
            return Ok(None);
        };
        if metadata.len() > committed {
            lock.0.set_len(committed)?;
        }
        Ok(Some(PackWriter { id, end: committed, committed, lock }))
    }

    pub fn append(&mut self, record: &[u8], leaf: bool) -> Result<Location> {
        let offset = u32::try_from(self.end).map_err(io::Error::other)?;
        let length = u32::try_from(record.len()).map_err(io::Error::other)?;
        if let Err(error) = self.lock.0.write_all_at(record, self.end) {
            let _ = self.lock.0.set_len(self.end);
            return Err(error.into());
        }
        self.end += u64::from(length);
        Ok(Location { pack: self.id, offset, length, leaf })
    }
}

impl Drop for PackWriter {
    fn drop(&mut self) {
        if self.end > self.committed {
            // If this fails, the next writer does it.
            let _ = self.lock.0.set_len(self.committed);
        }
    }
}

impl Store {
    pub(crate) fn pack_path(&self, id: u32) -> PathBuf {
        self.dir().join(format!("packs/{id}"))
    }

    /// The bytes at a location, unchecked. `None` if the pack does not have them.
    pub(crate) fn read_record(&self, at: Location) -> Result<Option<Vec<u8>>> {
        let open = || File::open(self.pack_path(at.pack)).map(Arc::new);
        let file = match locked(&self.0.packs).try_get_or_insert(at.pack, open) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?.clone(),
        };
        let mut record = vec![0; MAX_RECORD.min(at.length as usize)];
        // A pack that ends early and a bad sector are both damage.
        match std::os::unix::fs::FileExt::read_exact_at(file.file(), &mut record, at.offset.into()) {
            Ok(()) => Ok(Some(record)),
            Err(error) if matches!(error.raw_os_error(), None | Some(libc::EIO)) => Ok(None),
            Err(error) => Err(Error::from(error).context(format!("reading {}", file.path().display()))),
        }
    }
}
