//! What lies under a writable layer: the full directory of one tree and at most one delta, from the cache.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};

use marcot_api::{Error, Event, Progress, Reporter, Result};
use marcot_capture::Writer;
use marcot_protocol::edit::{Edit, Sink};
use marcot_store::{Totals, TreeId};
use rustix::fs::CWD;

use super::files::open_dir;
use super::ids::Ids;
use super::index;
use super::translate::ToHost;
use crate::Host;
use crate::cache::Entry;

/// The files of a cache entry.
pub const FILES: &str = "files";
/// How many of the most recently used directories are compared with a new image.
pub(super) const CANDIDATES: usize = 16;
/// An image lies on the directory of another if that leaves at most one part in this many to write.
pub(super) const CLOSE_ENOUGH: u64 = 3;
/// What an entry takes on disk, roughly, besides its content.
const ENTRY_BYTES: u64 = 2048;
/// Work that is over at once shows no progress.
const PROGRESS_FROM: u64 = 16 << 20;
/// The reading thread hands over this much at a time, and runs this many parcels ahead.
const PARCEL_BYTES: u64 = 1 << 20;
const PARCELS: usize = 8;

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

    /// Writes `tree` into a cache entry, while another thread reads it from the store. Returns its size.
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
        let mut writer = ToHost { ids: self.ids, sink: Writer::new(root.try_clone()?) };
        let (mut linked, mut done) = (BTreeSet::new(), 0);

        let filled = std::thread::scope(|scope| {
            let (to, parcels) = sync_channel(PARCELS);
            let reader = scope.spawn(move || {
                let mut packer = Packer { to, parcel: Parcel::default() };
                store.send(None, tree, &mut packer)?;
                Ok::<_, Error>(packer.hand_over()?)
            });
            for parcel in parcels {
                for piece in parcel.pieces {
                    match piece {
                        Piece::Edit(edit) => {
                            if let Edit::Link { to, .. } = &edit {
                                linked.insert(to.clone());
                            }
                            writer.edit(edit)?;
                        }
                        Piece::Data(range) => writer.data(&parcel.data[range])?,
                    }
                }
                done += parcel.weight;
                progress(done, false);
            }
            reader.join().map_err(|_| Error::internal("reading a tree panicked"))??;
            Ok::<_, Error>(writer.sink.finish()?)
        });
        progress(done, true);
        filled.map_err(|error| error.context("cannot unpack the guest's files"))?;
        if self.ids.privileged {
            index::note_links(dir, &root, linked)?;
        }
        Ok(done)
    }
}

enum Piece {
    Edit(Edit),
    Data(std::ops::Range<usize>),
}

#[derive(Default)]
struct Parcel {
    pieces: Vec<Piece>,
    data: Vec<u8>,
    weight: u64,
}

struct Packer {
    to: SyncSender<Parcel>,
    parcel: Parcel,
}

impl Packer {
    fn add(&mut self, piece: Piece, weight: u64) -> io::Result<()> {
        self.parcel.pieces.push(piece);
        self.parcel.weight += weight;
        if self.parcel.weight >= PARCEL_BYTES { self.hand_over() } else { Ok(()) }
    }

    fn hand_over(&mut self) -> io::Result<()> {
        self.to.send(std::mem::take(&mut self.parcel)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Sink for Packer {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        self.add(Piece::Edit(edit), ENTRY_BYTES)
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        let start = self.parcel.data.len();
        self.parcel.data.extend_from_slice(data);
        self.add(Piece::Data(start..self.parcel.data.len()), data.len() as u64)
    }
}
