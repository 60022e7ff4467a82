//! Images that are files on this host.

mod archive;
mod busybox;
mod carry;
mod directory;
mod layout;

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use marcot_api::{Code, Error, ImageConfig, Result};
use marcot_store::Batch;
use sha2::{Digest as _, Sha256};

pub use carry::HostImage;
pub use layout::{Found, Shelf};

use crate::compression::decompress;
use crate::config::{Draft, Step};
use crate::digest::Digest;
use crate::layer::{self, Ending, Feed, Names};
use crate::progress::Metered;
use crate::reference::Local;
use crate::{Image, Images};

/// File times come from a clock that moves in ticks of up to 10 ms.
const CLOCK_TICK: Duration = Duration::from_millis(20);
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What `stat` says about the files of a source. While that stays the same, they are not read again.
#[derive(Default)]
pub struct Stamp {
    hash: Sha256,
    newest: Duration,
    /// A pipe has other content each time.
    fleeting: bool,
}

impl Stamp {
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

    /// The memo for what was made of the source under this name.
    pub fn key(&self, name: &str) -> Option<String> {
        (!self.fleeting).then(|| format!("source1:{}", Digest::from(self.hash.clone().chain_update(name))))
    }

    /// Waits until any further write would change the stamp. Reading starts only then.
    pub fn settle(&self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        std::thread::sleep((self.newest + CLOCK_TICK).saturating_sub(now).min(CLOCK_TICK));
    }
}

impl Images {
    pub(crate) fn stamp(&self, local: &Local) -> Result<Stamp> {
        let mut stamp = Stamp::default();
        let path = self.path_of(local)?;
        let stat = stat(&path)?;
        match local {
            Local::Rootfs(_) if stat.is_dir() => directory::walk(&path, &self.home, &mut |found| {
                stamp.add(found.name, found.stat);
                Ok(())
            })?,
            // Blobs are named by their content, so the index speaks for them.
            Local::Layout(_) if stat.is_dir() => stamp.add(b"", &fs_err::metadata(layout::index_of(&path)?)?),
            _ => stamp.add(b"", &stat),
        }
        stamp.fleeting = !stat.is_dir() && !stat.is_file();
        Ok(stamp)
    }

    pub(crate) fn import(&self, batch: &Batch, local: &Local) -> Result<Found> {
        let path = self.path_of(local)?;
        let task = local.to_string();
        let image = match local {
            Local::Layout(layout) => return Shelf::open(self, &path)?.one(batch, layout.tag.as_deref()),
            Local::Busybox => flat(batch, "sh", "marcot builtin", |feed| busybox::write(&path, feed)),
            Local::Rootfs(_) if path.is_dir() => flat(batch, "/bin/sh", "marcot rootfs", |feed| {
                directory::write(
                    &path,
                    &self.home,
                    &self.report,
                    Metered::new(feed, &self.report, task, None),
                )
            }),
            Local::Rootfs(_) => flat(batch, "/bin/sh", "marcot rootfs", |feed| {
                let file = fs_err::File::open(&path)?;
                let size = Some(file.metadata()?.len()).filter(|&size| size > 0);
                Ok(feed.take_from(decompress(Metered::new(file, &self.report, task, size))?)?)
            }),
        }?;
        Ok(Found { image, digest: None, names: Vec::new() })
    }

    fn path_of(&self, local: &Local) -> Result<PathBuf> {
        match local {
            Local::Busybox => busybox::find(&self.env),
            Local::Rootfs(path) => Ok(path.clone()),
            Local::Layout(layout) => Ok(layout.path.clone()),
        }
    }
}

fn stat(path: &Path) -> Result<Metadata> {
    std::fs::metadata(path).map_err(|error| match Error::from(error) {
        Error { code: Code::NotFound, .. } => {
            Error::new(Code::NotFound, format!("{} does not exist", path.display()))
                .hint("check the path; a relative one starts at the current directory")
        }
        error => error.context(path.display()),
    })
}

/// An image of one layer, which is a whole root.
fn flat(
    batch: &Batch,
    shell: &str,
    by: &str,
    produce: impl FnOnce(&mut Feed) -> Result<()> + Send,
) -> Result<Image> {
    let layer = layer::import(batch, Ending::Marked, produce)?;
    let tree = layer::apply(batch, &layer, None, Names::Literal)?;
    layer.remember(batch)?;
    let config = ImageConfig { cmd: vec![shell.into()], env: vec![PATH.into()], ..ImageConfig::default() };
    let json =
        Draft::new().run(&config).add_layer(&[], layer.diff_id, &Step { by, time: None, comment: None });
    Image::put(batch, tree, vec![layer.object], json.finish()?)
}
