//! Garbage collection: thinning history, sweeping the index, and giving space back.

use std::time::Duration;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use marcot_api::{Code, Collected, Result, Size, Timestamp};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::catalog::{ObjectRow, PackRow};
use crate::lock::{Exclusive, Lease};
use crate::pack::{PACK_SIZE, PackWriter};
use crate::sweep::{Heap, Listed, sweep};
use crate::{Catalog, Hash, Store, locked, to_usize};

const PATIENCE: Duration = Duration::from_secs(120);
/// Few enough that a capture hardly waits, and that the log fits in the reserve.
const ROWS_AT_ONCE: usize = 256;
/// Longer than a waiting writer sleeps.
const PAUSE: Duration = Duration::from_millis(3);
/// A pack is copied when one part in this many is garbage. Less is only erased where it is.
const COMPACT_AT: u64 = 8;
const PACKS_AT_ONCE: usize = 32;

impl Store {
    /// Thins old history, and erases every object that nothing reaches. It waits for the batches that are live
    /// when it starts, so the caller must hold none, and fails with `Busy` if one lasts two minutes.
    pub fn gc(&self) -> Result<Collected> {
        self.gc_within(PATIENCE)
    }

    /// As [`Store::gc`], waiting for batches only this long.
    pub fn gc_within(&self, patience: Duration) -> Result<Collected> {
        let _collector = self.exclude_collectors()?;
        self.make_room();
        self.shorten_log(0);
        let (size, now) = (self.size()?, Timestamp::now());
        let nodes = self.write(|catalog| catalog.expire_orphans(now))?;
        let mut collected = Collected { nodes, ..Collected::default() };
        for sandbox in self.read(Catalog::sandboxes)? {
            let thinned = self.write(|catalog| catalog.thin(Some(&sandbox.id), now))?;
            collected.nodes += thinned.nodes;
            collected.machines += thinned.machines;
        }

        collected.objects = sweep(self, patience)?;

        self.free_packs()?;
        for sandbox in
            self.read(|catalog| catalog.values::<String>("SELECT sandbox FROM usage WHERE stale", ()))?
        {
            self.thin_to(&sandbox, u64::MAX)?;
        }
        self.write(|catalog| catalog.rows::<(), ()>("PRAGMA incremental_vacuum(4096)", (), |_| Ok(())))?;
        self.shorten_log(0);
        // If there is still no room for it, the next writer tries again.
        let _ = self.fill_reserve();
        collected.freed = Size(size.saturating_sub(self.size()?));
        Ok(collected)
    }

    /// While this is held, no other process deletes or moves an object.
    pub(crate) fn exclude_collectors(&self) -> Result<Exclusive> {
        Ok(Exclusive::wait(&self.dir().join("collector"))?)
    }

    /// Runs a statement for each hash, and counts the rows that it changed.
    pub(crate) fn for_each_object(&self, sql: &str, hashes: impl IntoIterator<Item = Hash>) -> Result<u64> {
        let mut hashes = Vec::from_iter(hashes);
        hashes.sort_unstable();
        self.in_steps(&hashes, |catalog, hash| catalog.run(sql, [hash]))
    }

    /// Changes many rows in short transactions, and counts those for which `change` returns true.
    fn in_steps<T>(&self, items: &[T], change: impl Fn(&Catalog, &T) -> Result<bool>) -> Result<u64> {
        let mut changed = 0;
        for (step, items) in items.chunks(ROWS_AT_ONCE).enumerate() {
            if step > 0 {
                std::thread::sleep(PAUSE);
            }
            changed += self.write(|catalog| {
                items.iter().map(|item| change(catalog, item).map(u64::from)).sum::<Result<u64>>()
            })?;
        }
        Ok(changed)
    }

    /// Gives back the space of records that the index does not list.
    fn free_packs(&self) -> Result<()> {
        self.remove_leftovers()?;
        let (packs, objects) = self.read(|catalog| Ok((catalog.packs()?, catalog.objects()?)))?;
        // After power loss, the catalog must not go back to a state that needs what is erased now.
        self.sync()?;
        let mut wasteful = Vec::new();
        for pack in packs {
            let live = in_pack(&objects, pack.id);
            let garbage = pack.size - live.iter().map(|object| u64::from(object.at.length)).sum::<u64>();
            if garbage != pack.erased {
                self.erase_garbage(&pack, live)?;
                self.write(|catalog| {
                    catalog.run("UPDATE packs SET erased = ? WHERE id = ?", (garbage, pack.id))
                })?;
            }
            if garbage * COMPACT_AT >= pack.size {
                wasteful.push(pack);
            }
        }
        drop(objects);
        // Those with room come first, so that they are locked before anything could be copied into them.
        wasteful.sort_by_key(|pack| pack.size);
        for packs in wasteful.chunks(PACKS_AT_ONCE) {
            let sources = packs.iter().filter_map(|pack| PackWriter::attempt(self, pack.id).transpose());
            let sources = sources.collect::<Result<Vec<_>>>()?;
            let objects = self.read(Catalog::objects)?;
            for source in &sources {
                match self.compact(source, in_pack(&objects, source.id)) {
                    // Its garbage is erased already.
                    Err(error) if error.code == Code::NoSpace => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    /// Removes what writers that died had not committed.
    fn remove_leftovers(&self) -> Result<()> {
        for entry in fs_err::read_dir(self.dir().join("packs"))? {
            if let Some(id) = entry?.file_name().to_str().and_then(|name| name.parse().ok())
                && let Some(pack) = PackWriter::attempt(self, id)?
                && pack.committed == 0
            {
                fs_err::remove_file(self.pack_path(id))?;
            }
        }
        Ok(())
    }

    /// Punches holes between the live records. That takes no free space, and no lock: writers only append.
    fn erase_garbage(&self, pack: &PackRow, live: &[ObjectRow]) -> Result<()> {
        let file = crate::lock::open_or_create(&self.pack_path(pack.id))?;
        let records = live.iter().map(|object| (u64::from(object.at.offset), u64::from(object.at.length)));
        let mut start = 0;
        for (offset, length) in records.chain([(pack.size, 0)]) {
            if start < offset {
                erase(&file, start, offset - start)?;
            }
            start = offset + length;
        }
        Ok(())
    }

    /// Moves a pack's records into another, and deletes it.
    fn compact(&self, source: &PackWriter, live: &[ObjectRow]) -> Result<()> {
        let mut rest = live;
        while !rest.is_empty() {
            let (mut target, mut moved) = (PackWriter::acquire(self)?, Vec::new());
            while target.end < PACK_SIZE
                && let Some(object) = rest.split_off_first()
            {
                // A pack that is cut off stays as it is, in case its owner can repair it.
                let Some(record) = self.read_record(object.at)? else { return Ok(()) };
                moved.push((object.hash, target.append(&record, object.at.leaf)?));
            }
            self.write(|catalog| catalog.grow_pack(target.id, target.end))?;
            target.committed = target.end;
            self.sync()?;
            moved.sort_unstable();
            self.in_steps(&moved, |catalog, (hash, at)| {
                let sql = "UPDATE objects SET pack = ?, offset = ? WHERE hash = ? AND pack = ?";
                catalog.run(sql, (at.pack, at.offset, hash, source.id))
            })?;
        }
        self.write(|catalog| {
            catalog.run("UPDATE state SET retired_pack = max(retired_pack, ?)", [source.id])?;
            catalog.run("DELETE FROM packs WHERE id = ?", [source.id])
        })?;
        self.sync()?;
        // Readers that have it open would otherwise keep its blocks.
        source.lock.0.set_len(0)?;
        locked(&self.0.packs).pop(&source.id);
        Ok(fs_err::remove_file(self.pack_path(source.id))?)
    }
}

impl Heap for Store {
    fn set_collecting(&self, on: bool) -> Result<()> {
        self.write(|catalog| {
            catalog.run("UPDATE state SET collecting = ?", [on])?;
            catalog.run("DELETE FROM fresh_roots", ()).map(drop)
        })
    }

    fn survey(&self) -> Result<(Vec<Hash>, Vec<Listed>)> {
        let listed = |row: ObjectRow| Listed { hash: row.hash, leaf: row.at.leaf, doomed: row.doomed };
        self.read(|catalog| Ok((catalog.roots()?, catalog.objects()?.into_iter().map(listed).collect())))
    }

    fn is_leaf(&self, hash: Hash) -> Result<bool> {
        Ok(self.location(hash)?.leaf)
    }

    fn descend(&self, roots: Vec<Hash>, enter: impl FnMut(Hash) -> Result<bool>) -> Result<()> {
        self.follow(roots, enter)
    }

    fn set_doomed(&self, hashes: Vec<Hash>, doomed: bool) -> Result<()> {
        let sql = format!("UPDATE objects SET doomed = {} WHERE hash = ?", u8::from(doomed));
        self.for_each_object(&sql, hashes).map(drop)
    }

    fn outwait(&self, patience: Duration) -> Result<bool> {
        Ok(Lease::outwait(&self.dir().join("leases"), patience)?)
    }

    fn fresh_roots(&self) -> Result<Vec<Hash>> {
        self.read(|catalog| catalog.values("SELECT hash FROM fresh_roots", ()))
    }

    fn delete_doomed(&self, hashes: Vec<Hash>) -> Result<u64> {
        self.write(|catalog| {
            catalog.run(
                "DELETE FROM memos WHERE (SELECT doomed FROM objects WHERE hash = memos.hash) IS NOT 0",
                (),
            )
        })?;
        self.for_each_object("DELETE FROM objects WHERE hash = ? AND doomed", hashes)
    }
}

/// `objects` are in the order in which they are on disk.
pub(crate) fn in_pack(objects: &[ObjectRow], pack: u32) -> &[ObjectRow] {
    let rest = &objects[objects.partition_point(|object| object.at.pack < pack)..];
    &rest[..rest.partition_point(|object| object.at.pack == pack)]
}

fn erase(file: &File, start: u64, length: u64) -> std::io::Result<()> {
    const ZEROS: usize = 64 << 10;
    match rustix::fs::fallocate(
        file.file(),
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        start,
        length,
    ) {
        Err(Errno::OPNOTSUPP) => (0..length).step_by(ZEROS).try_for_each(|done| {
            file.write_all_at(&vec![0; ZEROS.min(to_usize(length - done))], start + done)
        }),
        outcome => Ok(outcome?),
    }
}
