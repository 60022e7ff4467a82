//! Writes a tree into an empty directory.
//!
//! Making a file costs more than reading it from the store, so one thread reads and makes the directories, and
//! several make the files.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use marcot_api::{Error, Result};
use marcot_capture::Writer;
use marcot_protocol::edit::{Edit, Sink, TreePath};
use marcot_store::{Store, TreeId};

use super::ids::Ids;
use super::parcel::{ENTRY_BYTES, PARCEL_BYTES, PARCELS, Parcel};
use super::translate::ToHost;

const MAX_WRITERS: usize = 4;

/// Tells `progress` the weight of each part. Returns one name of each file that has several.
pub fn unpack(
    store: &Store,
    tree: TreeId,
    ids: &Ids,
    root: &OwnedFd,
    progress: impl FnMut(u64),
) -> Result<BTreeSet<TreePath>> {
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WRITERS);
    let (mut dirs, mut links) = (Writer::new(root.try_clone()?), Vec::new());
    std::thread::scope(|scope| {
        let (lanes, writers): (_, Vec<_>) = (0..count)
            .map(|_| sync_channel(PARCELS))
            .map(|(lane, parcels)| (lane, scope.spawn(|| write(root, parcels))))
            .unzip();
        let (dirs, links) = (&mut dirs, &mut links);
        let sink = Dealer { dirs, links, lanes, parcel: Parcel::default(), dealt: 0, progress };
        let mut dealer = ToHost { ids, sink };
        let read = store.send(None, tree, &mut dealer).and_then(|()| Ok(dealer.sink.hand_over()?));
        drop(dealer);
        // A writer's error is the cause of the reader's.
        for writer in writers {
            writer.join().map_err(|_| Error::internal("writing files panicked"))??;
        }
        read
    })?;
    let mut linked = BTreeSet::new();
    for (path, to) in links {
        linked.insert(to.clone());
        dirs.edit(Edit::Link { path, to })?;
    }
    dirs.finish()?;
    Ok(linked)
}

fn write(root: &OwnedFd, parcels: Receiver<Parcel>) -> io::Result<()> {
    let mut writer = Writer::new(root.try_clone()?);
    parcels.into_iter().try_for_each(|parcel| parcel.deliver(&mut writer))?;
    writer.finish()
}

/// Gives runs of whole files to the writers in turn.
struct Dealer<'a, P> {
    dirs: &'a mut Writer,
    /// These wait until every file is there.
    links: &'a mut Vec<(TreePath, TreePath)>,
    /// The first has its turn.
    lanes: Vec<SyncSender<Parcel>>,
    parcel: Parcel,
    /// The weight of this turn so far.
    dealt: u64,
    progress: P,
}

impl<P: FnMut(u64)> Dealer<'_, P> {
    fn add(&mut self, put: impl FnOnce(&mut Parcel)) -> io::Result<()> {
        let before = self.parcel.weight;
        put(&mut self.parcel);
        self.dealt += self.parcel.weight - before;
        if self.parcel.is_full() { self.hand_over() } else { Ok(()) }
    }

    fn hand_over(&mut self) -> io::Result<()> {
        (self.progress)(self.parcel.weight);
        self.lanes[0].send(std::mem::take(&mut self.parcel)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl<P: FnMut(u64)> Sink for Dealer<'_, P> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        match edit {
            Edit::Dir { .. } => {
                self.parcel.weight += ENTRY_BYTES;
                self.dirs.edit(edit)
            }
            Edit::Link { path, to } => {
                self.links.push((path, to));
                Ok(())
            }
            Edit::Hole(_) => self.add(|parcel| parcel.edit(edit)),
            _ => {
                if self.dealt >= PARCEL_BYTES / 2 {
                    self.hand_over()?;
                    self.lanes.rotate_left(1);
                    self.dealt = 0;
                }
                self.add(|parcel| parcel.edit(edit))
            }
        }
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.add(|parcel| parcel.data(data))
    }
}
