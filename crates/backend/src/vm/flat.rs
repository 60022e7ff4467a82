//! Flat files: a version of RAM as one sparse file in the cache, which any number of QEMUs map privately.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use marcot_api::Result;
use marcot_store::{Hash, Store};

use super::disk::{extents, punch};
use super::jail::RAM_FILE;
use super::pages::{Change, Groups, PAGE, PAGE_BYTES, PageMap, count_groups};
use crate::Host;
use crate::cache::Entry;

/// The most pages that are written into a QEMU, where they are private, rather than into a new flat file.
const MAX_PATCH: usize = 2048;
/// The most groups that those may lie in: about what can be unpacked while QEMU starts.
const MAX_GROUPS: usize = 160;
/// How many of the most recently used files are tried as the nearest.
const CANDIDATES: usize = 4;
/// How many pages are put in the order of their groups at a time.
const SORTED: usize = 1 << 16;

pub struct Flat {
    pub map: PageMap,
    pub file: File,
    pub entry: Entry,
}

fn prefix(map: PageMap) -> String {
    format!("ram-{}-", map.pages)
}

fn key(map: PageMap) -> String {
    prefix(map) + &map.root.map_or("zeros".into(), |root| root.to_string())
}

fn file_in(dir: &Path) -> PathBuf {
    dir.join(&*RAM_FILE.to_string_lossy())
}

impl Flat {
    pub fn dir(&self) -> &Path {
        &self.entry.path
    }

    fn open(map: PageMap, entry: Entry) -> Result<Flat> {
        Ok(Flat { map, file: fs_err::File::open(file_in(&entry.path))?.into(), entry })
    }

    /// Whether `map` has a file. Asking does not count as a use.
    pub fn exists(host: &Host, map: PageMap) -> bool {
        !host.cache.keys(&key(map)).is_empty()
    }

    /// The file of `map`, if there is one and the map is still in the store.
    fn cached(host: &Host, map: PageMap) -> Result<Option<Flat>> {
        if !map.root.map_or(Ok(true), |root| host.store.has(root))? {
            return Ok(None);
        }
        host.cache.get(&key(map))?.map(|entry| Flat::open(map, entry)).transpose()
    }

    /// The file of exactly `map`. If it must be made, the one of the root `near` spares unpacking what they share.
    pub fn exact(host: &Host, map: PageMap, near: Option<Hash>) -> Result<Flat> {
        if let Some(entry) = host.cache.get(&key(map))? {
            return Flat::open(map, entry);
        }
        let near =
            near.map(|root| Flat::cached(host, PageMap { root: Some(root), ..map })).transpose()?.flatten();
        let entry = host.cache.get_or_make(&key(map), |dir| {
            let file = File::from(fs_err::File::create(file_in(dir))?);
            file.set_len(map.bytes())?;
            fill(&host.store, &file, map, near.as_ref())?;
            Ok(file.metadata()?.blocks() * 512)
        })?;
        Flat::open(map, entry)
    }

    /// A file that is close to `map`, and the few changes that make `map` out of it. It needs a lease on the store.
    pub fn nearest(host: &Host, map: PageMap, near: Option<Hash>) -> Result<(Flat, Vec<Change>)> {
        if let Some(flat) = Flat::cached(host, map)? {
            return Ok((flat, Vec::new()));
        }
        let (prefix, mut best) = (prefix(map), None::<(Flat, Vec<Change>)>);
        let recent = host.cache.keys(&prefix).into_iter().filter_map(|key| key[prefix.len()..].parse().ok());
        for root in near.into_iter().chain(recent.filter(|root| Some(*root) != near).take(CANDIDATES)) {
            if !host.store.has(root)? {
                continue;
            }
            let (limit, mut changes) = (best.as_ref().map_or(MAX_PATCH, |(_, best)| best.len()), Vec::new());
            let is_closer = map.changes(&host.store, Some(root), &mut |change| {
                changes.push(change);
                Ok(changes.len() < limit)
            })?;
            if is_closer && let Some(flat) = Flat::cached(host, PageMap { root: Some(root), ..map })? {
                best = Some((flat, changes));
            }
        }
        match best {
            Some(best) if count_groups(&best.1) <= MAX_GROUPS => Ok(best),
            best => Ok((Flat::exact(host, map, best.map_or(near, |(flat, _)| flat.map.root))?, Vec::new())),
        }
    }
}

fn fill(store: &Store, mut file: &File, map: PageMap, near: Option<&Flat>) -> Result<()> {
    if let Some(mut source) = near.map(|near| &near.file) {
        for extent in extents(source)? {
            source.seek(SeekFrom::Start(extent.start))?;
            file.seek(SeekFrom::Start(extent.start))?;
            io::copy(&mut source.take(extent.end - extent.start), &mut file)?;
        }
    }
    let write = |changes: &mut Vec<Change>| -> Result<()> {
        changes.sort_unstable_by_key(|(page, place)| (*place, *page));
        let (mut groups, mut data) = (Groups::new(store), Vec::with_capacity(32 * PAGE));
        for run in changes.chunk_by(|a, b| a.0 + 1 == b.0 && a.1.is_some() == b.1.is_some()) {
            if run[0].1.is_none() {
                punch(file, run[0].0 * PAGE_BYTES, run.len() as u64)?;
                continue;
            }
            for part in run.chunks(32) {
                data.clear();
                for (_, place) in part {
                    data.extend_from_slice(groups.page(*place)?);
                }
                file.write_all_at(&data, part[0].0 * PAGE_BYTES)?;
            }
        }
        changes.clear();
        Ok(())
    };
    let mut changes = Vec::new();
    map.changes(store, near.and_then(|near| near.map.root), &mut |change| {
        changes.push(change);
        if changes.len() == SORTED { write(&mut changes) } else { Ok(()) }.map(|()| true)
    })?;
    write(&mut changes)
}
