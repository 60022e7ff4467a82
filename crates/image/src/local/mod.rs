//! Images that are files on this host.

mod archive;
mod busybox;
mod carry;
mod directory;
mod layout;
mod stamp;

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, ImageConfig, Result};
use marcot_store::Batch;

pub use carry::HostImage;
pub use layout::{Found, Shelf};
use stamp::Stamp;

use crate::compression::decompress;
use crate::config::{Draft, Step};
use crate::layer::{self, Ending, Feed, Names};
use crate::progress::Metered;
use crate::reference::Local;
use crate::{Image, Images};

const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Images {
    pub(crate) fn stamp(&self, local: &Local) -> Result<Stamp> {
        Stamp::of(local, &self.path_of(local)?, &self.home)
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
