//! Holds. A hold is a locked file in `holds/`, and a held sandbox has a link to it in its directory.
//!
//! The lock goes with the process, however that ends. A live sandbox's supervisor waits for that; one at rest
//! is removed by whoever next looks at it.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use marcot_api::{Code, Error, Event, Result};

use crate::io::Events;
use crate::sandbox::Dir;
use crate::{Engine, random_hex};

/// A file that is older than this, and not locked, is not about to be.
const SETTLED: Duration = Duration::from_secs(60);

/// A hold's file, which goes with it.
struct Grip(PathBuf, File);

impl Drop for Grip {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// In doubt it has not, since that would remove sandboxes.
fn has_ended(hold: &Path) -> bool {
    match File::open(hold) {
        Ok(file) => file.try_lock_shared().is_ok(),
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

impl Dir {
    /// Whether the sandbox has a hold, and that has ended.
    pub fn is_abandoned(&self) -> bool {
        let link = self.join("hold");
        has_ended(&link) && link.is_symlink()
    }

    /// Returns once the sandbox is abandoned, which may be never.
    pub async fn until_abandoned(&self) {
        if let Ok(file) = File::open(self.join("hold")) {
            let wait =
                move || while file.lock_shared().is_err_and(|it| it.kind() == ErrorKind::Interrupted) {};
            let _ = tokio::task::spawn_blocking(wait).await;
        }
        if !self.is_abandoned() {
            std::future::pending().await
        }
    }
}

impl Engine {
    fn holds(&self) -> PathBuf {
        self.home.root.join("holds")
    }

    pub(crate) async fn hold(&self, events: &Events) -> Result<()> {
        self.home.make()?;
        fs_err::create_dir_all(self.holds())?;
        for left in fs_err::read_dir(self.holds())?.flatten() {
            let age = left.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
            if age.is_some_and(|age| age > SETTLED) && has_ended(&left.path()) {
                let _ = std::fs::remove_file(left.path());
            }
        }
        let hold = random_hex::<16>();
        let path = self.holds().join(&hold);
        let grip = Grip(path.clone(), fs_err::File::create_new(path)?.into_file());
        grip.1.try_lock().map_err(|error: TryLockError| Error::from(std::io::Error::from(error)))?;
        events.send(Event::Holding { hold }).await?;
        events.abandoned().await;
        Ok(())
    }

    /// Puts a sandbox that is about to be recorded under a hold.
    pub(crate) fn put_under(&self, hold: &str, dir: &Dir) -> Result<()> {
        let is_id = hold.len() == 32 && hold.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_id || has_ended(&self.holds().join(hold)) {
            return Err(Error::new(Code::NotFound, format!("there is no hold {hold:?}"))
                .hint("a hold lasts as long as the `hold` call that gave its id"));
        }
        Ok(fs_err::os::unix::fs::symlink(Path::new("../../holds").join(hold), dir.join("hold"))?)
    }

    pub(crate) fn detach(&self, name: &str) -> Result<()> {
        match fs_err::remove_file(self.sandbox(name)?.dir.join("hold")) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}
