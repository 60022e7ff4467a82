//! What lies under a writable layer: the full directory of one tree and at most one delta, from the cache.

use std::io;
use std::path::Path;

use marcot_api::{Event, Progress, Reporter, Result};
use marcot_store::{Totals, TreeId};
use rustix::fs::CWD;

use super::files::open_dir;
use super::ids::Ids;
use super::index;
use super::parcel::ENTRY_BYTES;
use super::unpack::unpack;
use crate::Host;
use crate::cache::Entry;

/// The files of a cache entry.
pub const FILES: &str = "files";
/// How many of the most recently used directories are compared with a new image.
pub(super) const CANDIDATES: usize = 16;
/// An image lies on the directory of another if that leaves at most one part in this many to write.
pub(super) const CLOSE_ENOUGH: u64 = 3;
/// Work that is over at once shows no progress.
const PROGRESS_FROM: u64 = 16 << 20;

pub struct Lower {
    /// The tree of the full directory.
    pub base: TreeId,
    /// The tree that the directories show together.
    pub tree: TreeId,
    /// The top one first.
    pub entries: Vec<Entry>,
}

pub(super) fn weight(totals: Totals) -> u64 {
    totals.bytes.saturating_add(totals.entries.saturating_mul(ENTRY_BYTES))
}

pub struct Directories<'a> {
    pub host: &'a Host,
    pub ids: &'a Ids,
    pub report: &'a Reporter,
}

impl Directories<'_> {
    fn full_prefix(&self) -> String {
        format!("dir-{}-", self.ids.key())
    }

    fn delta_prefix(&self, tree: TreeId) -> String {
        format!("delta-{}-{tree}-", self.ids.key())
    }

    fn cached(&self, prefix: &str) -> Vec<TreeId> {
        self.host.cache.keys(prefix).iter().filter_map(|key| key.strip_prefix(prefix)?.parse().ok()).collect()
    }

    /// The directories that show `tree`, a state of `image`, for the least work.
    pub fn choose(&self, image: TreeId, tree: TreeId) -> Result<Lower> {
        if self.host.cache.get(&format!("{}{image}", self.full_prefix()))?.is_some() {
            return self.over(image, tree);
        }
        let store = &self.host.store;
        let mut full = self.cached(&self.full_prefix());
        // A directory may outlive its tree.
        full.retain(|base| store.has(base.0).unwrap_or(false));
        let known = [tree, image].into_iter().flat_map(|tree| self.cached(&self.delta_prefix(tree)));
        if let Some(base) = known.into_iter().find(|base| full.contains(base)) {
            return self.over(base, tree);
        }
        let most = weight(store.totals(image)?) / CLOSE_ENOUGH;
        let closest = (full.into_iter().take(CANDIDATES))
            .filter_map(|base| Some((weight(store.distance(base, image).ok()?), base)))
            .min()
            .filter(|(distance, _)| *distance <= most);
        self.over(closest.map_or(image, |(_, base)| base), tree)
    }

    /// The directories that show `tree` with that of `base` at the bottom.
    pub fn over(&self, base: TreeId, tree: TreeId) -> Result<Lower> {
        let cache = &self.host.cache;
        let mut entries = vec![cache.get_or_make(&format!("{}{base}", self.full_prefix()), |dir| {
            if self.ids.is_single() {
                let message = "without subordinate ids the guest has no user but root; see `marcot doctor`";
                (self.report)(Event::Notice { message: message.into() });
            }
            self.fill(dir, base)
        })?];
        if tree != base {
            let delta = cache.get_or_make(&format!("{}{base}", self.delta_prefix(tree)), |dir| {
                // The delta's own objects are needed no longer than this batch.
                let batch = self.host.store.begin()?;
                self.fill(dir, batch.delta(base, tree)?)
            })?;
            entries.insert(0, delta);
        }
        Ok(Lower { base, tree, entries })
    }

    /// Writes `tree` into a cache entry. Returns its size.
    fn fill(&self, dir: &Path, tree: TreeId) -> Result<u64> {
        let store = &self.host.store;
        let total = weight(store.totals(tree)?);
        let progress = |done: u64, finished| {
            if total >= PROGRESS_FROM {
                let (task, done) = ("unpacking files".into(), done.min(total));
                (self.report)(Event::Progress(Progress { task, done, total: Some(total), finished }));
            }
        };
        fs_err::create_dir(dir.join(FILES))?;
        let root = open_dir(CWD, dir.join(FILES)).map_err(io::Error::from)?;
        let mut done = 0;
        let filled = unpack(store, tree, self.ids, &root, |weight| {
            done += weight;
            progress(done, false);
        });
        progress(done, true);
        let linked = filled.map_err(|error| error.context("cannot unpack the guest's files"))?;
        if self.ids.privileged {
            index::note_links(dir, &root, linked)?;
        }
        Ok(done)
    }
}
