//! Directories that can be made again from the store, shared by all who use them.
//!
//! Beside each is a lock file, which its users hold shared and its maker or evictor exclusively. The file
//! says how large the entry is and in which boot it was finished. Entries are never synced, so those of an
//! earlier boot are made again.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use marcot_api::Result;

use crate::namespace::remove_tree;

#[derive(Clone)]
pub struct Cache {
    dir: PathBuf,
}

/// An entry in use, which is not evicted.
pub struct Entry {
    pub path: PathBuf,
    lock: Arc<File>,
}

impl Entry {
    pub(crate) fn lock(&self) -> Weak<File> {
        Arc::downgrade(&self.lock)
    }
}

/// Tells one boot of the host from another.
pub fn boot_id() -> io::Result<String> {
    Ok(fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The size of a finished entry, and whether it is of this boot.
fn stamp(lock: &File) -> Option<(u64, bool)> {
    let mut text = [0; 128];
    let length = lock.read_at(&mut text, 0).ok()?;
    let (size, boot) = str::from_utf8(&text[..length]).ok()?.split_once(' ')?;
    Some((size.parse().ok()?, boot == boot_id().ok()?))
}

fn is_usable(lock: &File) -> bool {
    stamp(lock).is_some_and(|(_, current)| current)
}

impl Cache {
    pub fn new(dir: PathBuf) -> Cache {
        Cache { dir }
    }

    fn lock_path(&self, key: &str) -> PathBuf {
        self.dir.join(format!("{key}.lock"))
    }

    fn use_entry(&self, key: &str, lock: File) -> Entry {
        let _ = lock.set_modified(SystemTime::now());
        Entry { path: self.dir.join(key), lock: lock.into() }
    }

    /// The entry, if there is one. It waits for one that is being made.
    pub fn get(&self, key: &str) -> Result<Option<Entry>> {
        let lock = match fs_err::File::open(self.lock_path(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            lock => File::from(lock?),
        };
        lock.lock_shared()?;
        Ok(is_usable(&lock).then(|| self.use_entry(key, lock)))
    }

    /// The entry, which `make` first fills if need be, returning its size. Only one process makes it.
    pub fn get_or_make(&self, key: &str, make: impl FnOnce(&Path) -> Result<u64>) -> Result<Entry> {
        let lock = loop {
            if let Some(entry) = self.get(key)? {
                return Ok(entry);
            }
            fs_err::create_dir_all(&self.dir)?;
            let lock =
                fs_err::File::options().read(true).write(true).create(true).open(self.lock_path(key))?;
            let lock = File::from(lock);
            // Waiting for the exclusive lock would wait for everyone who goes on to use the entry.
            match lock.try_lock() {
                Ok(()) if lock.metadata()?.nlink() > 0 && !is_usable(&lock) => break lock,
                Ok(()) | Err(TryLockError::WouldBlock) => std::thread::yield_now(),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        };
        let path = self.dir.join(key);
        lock.set_len(0)?;
        remove_tree(&path)?;
        fs_err::create_dir(&path)?;
        let made = make(&path)
            .and_then(|size| Ok(lock.write_all_at(format!("{size} {}", boot_id()?).as_bytes(), 0)?));
        if let Err(error) = made {
            let _ = self.discard(key, &lock);
            return Err(error);
        }
        lock.lock_shared()?;
        Ok(self.use_entry(key, lock))
    }

    fn discard(&self, key: &str, lock: &File) -> Result<()> {
        lock.set_len(0)?;
        remove_tree(&self.dir.join(key))?;
        Ok(fs_err::remove_file(self.lock_path(key))?)
    }

    fn open(&self, key: &str) -> Option<File> {
        File::options().read(true).write(true).open(self.lock_path(key)).ok()
    }

    /// The keys that start with `prefix`, the most recently used first.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let mut found: Vec<(SystemTime, String)> =
            (std::fs::read_dir(&self.dir).into_iter().flatten().flatten())
                .filter_map(|entry| {
                    let key = entry.file_name().to_str()?.strip_suffix(".lock")?.to_owned();
                    key.starts_with(prefix).then_some((entry.metadata().ok()?.modified().ok()?, key))
                })
                .collect();
        found.sort_unstable_by(|a, b| b.cmp(a));
        found.into_iter().map(|(_, key)| key).collect()
    }

    pub fn size(&self) -> u64 {
        self.keys("").iter().filter_map(|key| stamp(&self.open(key)?)).map(|(size, _)| size).sum()
    }

    /// Removes what is unfinished or stale, and then the least recently used, until the rest fits `limit` or
    /// is in use. Returns the bytes freed.
    pub fn evict(&self, limit: u64) -> Result<u64> {
        let (total, mut freed) = (self.size(), 0);
        for key in self.keys("").iter().rev() {
            let Some(lock) = self.open(key).filter(|lock| lock.try_lock().is_ok()) else { continue };
            let wanted = is_usable(&lock) && limit > 0 && total.saturating_sub(freed) <= limit;
            if !wanted && lock.metadata()?.nlink() > 0 {
                freed += stamp(&lock).map_or(0, |(size, _)| size);
                self.discard(key, &lock)?;
            }
        }
        Ok(freed)
    }
}

#[cfg(test)]
mod tests {
    use marcot_api::Error;

    use super::*;

    #[test]
    fn eviction_spares_what_is_in_use() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path().into());
        let used = cache.get_or_make("used", |_| Ok(10)).unwrap();
        cache.get_or_make("idle", |_| Ok(5)).unwrap();
        cache.get_or_make("idle", |_| panic!("made twice")).unwrap();
        assert_eq!(cache.evict(15).unwrap(), 0);
        assert_eq!(cache.evict(0).unwrap(), 5);
        assert!(used.path.exists() && cache.get("idle").unwrap().is_none());
    }

    #[test]
    fn a_failed_making_leaves_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path().into());
        assert!(cache.get_or_make("key", |_| Err(Error::invalid("no"))).is_err());
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
