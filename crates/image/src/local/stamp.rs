//! Tells whether the files of an image have changed, without reading them.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use marcot_api::Result;
use sha2::{Digest as _, Sha256};

use super::{directory, layout, stat};
use crate::digest::Digest;
use crate::reference::Local;

/// File times come from a clock that moves in ticks of up to 10 ms.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// What `stat` says about the files of a source. While that stays the same, they are not read again.
#[derive(Default)]
pub struct Stamp {
    hash: Sha256,
    newest: Duration,
    /// A pipe has other content each time.
    fleeting: bool,
}

impl Stamp {
    /// Of `local`, whose files are at `path`. A walk passes over `home`.
    pub fn of(local: &Local, path: &Path, home: &Path) -> Result<Stamp> {
        let mut stamp = Stamp::default();
        let stat = stat(path)?;
        match local {
            Local::Rootfs(_) if stat.is_dir() => directory::walk(path, home, &mut |found| {
                stamp.add(found.name, found.stat);
                Ok(())
            })?,
            // Blobs are named by their content, so the index speaks for them.
            Local::Layout(_) if stat.is_dir() => stamp.add(b"", &fs_err::metadata(layout::index_of(path)?)?),
            _ => stamp.add(b"", &stat),
        }
        stamp.fleeting = !stat.is_dir() && !stat.is_file();
        Ok(stamp)
    }

    fn add(&mut self, name: &[u8], stat: &Metadata) {
        let numbers = [name.len() as u64, stat.dev(), stat.ino(), stat.size()];
        let times = [stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec()];
        numbers.iter().for_each(|number| self.hash.update(number.to_le_bytes()));
        times.iter().for_each(|time| self.hash.update(time.to_le_bytes()));
        self.hash.update(name);
        let changed =
            Duration::new(stat.ctime().try_into().unwrap_or(0), stat.ctime_nsec().try_into().unwrap_or(0));
        self.newest = self.newest.max(changed);
    }

    /// Of the source under this name, unless it is fleeting.
    pub fn digest(&self, name: &str) -> Option<Digest> {
        (!self.fleeting).then(|| Digest::from(self.hash.clone().chain_update(name)))
    }

    /// The memo for what was made of the source under this name.
    pub fn key(&self, name: &str) -> Option<String> {
        self.digest(name).map(|digest| format!("source1:{digest}"))
    }

    /// Waits until any further write would change the stamp. Reading starts only then.
    pub fn settle(&self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        std::thread::sleep((self.newest + CLOCK_TICK).saturating_sub(now).min(CLOCK_TICK));
    }
}
