//! Shares history through remotes.

mod abroad;

use std::path::Path;

use marcot_api::{BundleInfo, Error, Fetch, Push, Reporter, Result, TagInfo, Tags};
use marcot_store::{Directory, Remote, Shelf};

use crate::Engine;
use crate::io::Events;

/// The directory that a remote is, unless it is a bucket.
pub(crate) fn directory(remote: &str) -> Result<Option<&Path>> {
    match remote.split_once("://") {
        Some(("s3", _)) => Ok(None),
        Some(("file", path)) if path.starts_with('/') => Ok(Some(Path::new(path))),
        None if !remote.is_empty() => Ok(Some(Path::new(remote))),
        _ => Err(Error::invalid(format!("`{remote}` is not a remote"))
            .hint("give s3://BUCKET[/PREFIX] or a directory")),
    }
}

/// The same remote, from any working directory.
pub(crate) fn anchored(remote: &str) -> Result<String> {
    let absolute = directory(remote)?.map(std::path::absolute).transpose()?;
    Ok(absolute.map_or(remote.into(), |path| path.to_string_lossy().into_owned()))
}

#[cfg(feature = "s3")]
fn bucket(url: &str) -> Result<Box<dyn Shelf>> {
    Ok(Box::new(marcot_s3::Bucket::open(url)?))
}

#[cfg(not(feature = "s3"))]
fn bucket(url: &str) -> Result<Box<dyn Shelf>> {
    Err(Error::new(marcot_api::Code::Unsupported, format!("this build of marcot cannot reach {url}"))
        .hint("build it with the feature `s3`"))
}

fn shelf(remote: &str) -> Result<Box<dyn Shelf>> {
    directory(remote)?.map_or_else(|| bucket(remote), |path| Ok(Box::new(Directory(path.into()))))
}

fn open(remote: &str, report: Reporter) -> Result<Remote> {
    Ok(Remote::new(remote, shelf(remote)?, report))
}

impl Engine {
    pub(crate) fn push(&self, request: &Push, report: Reporter) -> Result<BundleInfo> {
        // A sandbox's pushes take turns, so that the remote's name for it never goes back to an older head.
        let mut turn = None;
        if let [name] = &request.references[..]
            && let Some(sandbox) = self.store()?.read(|catalog| catalog.sandbox(name))?
            && let Ok(file) = std::fs::File::create(self.dir(&sandbox.id).join("push"))
        {
            turn.insert(file).lock()?;
        }
        self.store()?.push(&open(&request.remote, report)?, request)
    }

    /// The tags that were pushed to a remote.
    pub async fn remote_tags(&self, remote: String) -> Result<Tags> {
        self.blocking(move |_| {
            let (shelf, mut tags) = (shelf(&remote)?, Vec::new());
            for name in shelf.list("tags", "")? {
                let node = shelf.get(&format!("tags/{name}"), None)?.unwrap_or_default();
                tags.push(TagInfo { name, node: String::from_utf8_lossy(&node).trim().into() });
            }
            tags.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(Tags { tags })
        })
        .await
    }

    pub(super) fn fetch(&self, request: &Fetch, events: &Events) -> Result<BundleInfo> {
        let loaded = self.store()?.fetch_from(&open(&request.remote, events.reporter())?, request)?;
        Ok(super::refs::tell_of_machines(loaded, events))
    }
}
