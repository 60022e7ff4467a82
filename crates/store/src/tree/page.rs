//! The pages of a directory.
//!
//! A small directory is one list. A large one is a trie over the hashes of its names, so that its shape depends
//! only on which names it has, and changing one entry writes a few small pages. Functions here recurse once for
//! each level of that trie, of which there are at most 16.

use std::collections::BTreeMap;
use std::sync::Arc;

use marcot_api::Result;

use super::path::check_name;
use crate::codec::{Decoder, Encoder, malformed};
use crate::id::short_hash;
use crate::{Batch, ByteString, DirRef, Entry, Hash, Store, exceeded};

/// A list with more entries is split.
const MAX_LIST: u64 = 64;
const FANOUT: usize = 16;
const MAX_LEVEL: u32 = 15;
const LIST_TAG: u8 = b'L';
const SPLIT_TAG: u8 = b'S';

/// A name, with what it was and what it is.
pub(super) type Changed = (ByteString, Option<Entry>, Option<Entry>);

/// Which names a page holds: those whose hash starts with the hex digits that follow this number's leading 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place(u64);

impl Place {
    pub const TOP: Place = Place(1);

    fn level(self) -> u32 {
        self.0.ilog2() / 4
    }

    pub fn below(self, slot: usize) -> Place {
        Place(self.0 << 4 | slot as u64)
    }

    fn slot(self, name: &[u8]) -> usize {
        (short_hash(name) << (4 * self.level()) >> 60) as usize
    }

    fn holds(self, name: &[u8]) -> bool {
        let bits = 4 * self.level();
        bits == 0 || short_hash(name) >> (64 - bits) == self.0 ^ 1 << bits
    }
}

pub(crate) struct Page {
    place: Place,
    summary: DirRef,
    pub(super) body: Body,
}

pub(super) enum Body {
    /// By name.
    List(Vec<(ByteString, Entry)>),
    Split(Vec<DirRef>),
}

impl Body {
    fn summary(&self) -> DirRef {
        let mut summary = DirRef::default();
        match self {
            Body::List(entries) => entries.iter().for_each(|(_, entry)| summary.include(&entry.summary())),
            Body::Split(parts) => parts.iter().for_each(|part| summary.include(part)),
        }
        summary
    }

    fn weight(&self) -> usize {
        match self {
            Body::List(entries) => entries.iter().map(|(name, entry)| 48 + name.len() + entry.weight()).sum(),
            Body::Split(parts) => size_of_val(&parts[..]),
        }
    }
}

impl Store {
    /// A page is checked against the summary that led to it. So no tree, whoever made it, is larger or deeper
    /// than its root says.
    pub(super) fn page(&self, dir: &DirRef, place: Place) -> Result<Arc<Page>> {
        if dir.is_empty() {
            return Ok(Arc::new(Page { place, summary: *dir, body: Body::List(Vec::new()) }));
        }
        let load = || self.read_page(dir.hash).map(|page| (page.body.weight(), page));
        let page = self.0.pages.get_or_load(dir.hash, load)?;
        if page.summary == *dir && page.place == place { Ok(page) } else { Err(malformed(dir.hash)) }
    }

    fn read_page(&self, hash: Hash) -> Result<Page> {
        let object = self.fetch(hash)?;
        let mut input = Decoder::new(hash, &object);
        let (tag, place) = (input.number()?, Place(input.number()?));
        input.require(place.0 > 0)?;
        let body = match tag {
            LIST_TAG => {
                let mut entries = Vec::<(ByteString, Entry)>::new();
                while !input.is_done() {
                    let name = input.bytes()?;
                    input.require(check_name(name).is_ok() && place.holds(name))?;
                    input.require(entries.last().is_none_or(|(last, _)| last.as_slice() < name))?;
                    input.require((entries.len() as u64) < MAX_LIST)?;
                    entries.push((ByteString::from(name), Entry::decode(&mut input)?));
                }
                entries.shrink_to_fit();
                Body::List(entries)
            }
            SPLIT_TAG if place.level() < MAX_LEVEL => {
                Body::Split((0..FANOUT).map(|_| DirRef::decode(&mut input)).collect::<Result<_>>()?)
            }
            _ => return Err(input.malformed()),
        };
        let summary = DirRef { hash, ..body.summary() };
        input.require(tag == LIST_TAG || summary.children > MAX_LIST)?;
        input.finish().map(|()| Page { place, summary, body })
    }

    pub(super) fn child(&self, dir: &DirRef, name: &[u8]) -> Result<Option<Entry>> {
        let (mut dir, mut place) = (*dir, Place::TOP);
        while !dir.is_empty() {
            match &self.page(&dir, place)?.body {
                Body::List(entries) => {
                    let found = entries.binary_search_by(|(other, _)| other.as_slice().cmp(name));
                    return Ok(found.ok().map(|index| entries[index].1.clone()));
                }
                Body::Split(parts) => {
                    let slot = place.slot(name);
                    (dir, place) = (parts[slot], place.below(slot));
                }
            }
        }
        Ok(None)
    }

    /// Visits the children in no order, leaving out the pages whose summary is not `wanted`.
    pub(super) fn scan(
        &self,
        dir: &DirRef,
        place: Place,
        wanted: &dyn Fn(&DirRef) -> bool,
        visit: &mut dyn FnMut(&ByteString, &Entry),
    ) -> Result<()> {
        if !dir.is_empty() && wanted(dir) {
            match &self.page(dir, place)?.body {
                Body::List(entries) => entries.iter().for_each(|(name, entry)| visit(name, entry)),
                Body::Split(parts) => {
                    for (slot, part) in parts.iter().enumerate() {
                        self.scan(part, place.below(slot), wanted, visit)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The children in no order.
    pub(super) fn list(&self, dir: &DirRef, place: Place) -> Result<Vec<(ByteString, Entry)>> {
        let mut entries = Vec::new();
        self.scan(dir, place, &|_| true, &mut |name, entry| entries.push((name.clone(), entry.clone())))?;
        Ok(entries)
    }

    /// Adds the children that differ in any way to `found`, in no order.
    pub(super) fn changed(
        &self,
        old: &DirRef,
        new: &DirRef,
        place: Place,
        found: &mut Vec<Changed>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        if let (Body::Split(old), Body::Split(new)) =
            (&self.page(old, place)?.body, &self.page(new, place)?.body)
        {
            return (0..FANOUT)
                .try_for_each(|slot| self.changed(&old[slot], &new[slot], place.below(slot), found));
        }
        let mut before = BTreeMap::from_iter(self.list(old, place)?);
        self.scan(new, place, &|_| true, &mut |name, entry| {
            let old = before.remove(name);
            if old.as_ref() != Some(entry) {
                found.push((name.clone(), old, Some(entry.clone())));
            }
        })?;
        found.extend(before.into_iter().map(|(name, entry)| (name, Some(entry), None)));
        Ok(())
    }
}

impl Batch {
    /// Sets some children, and removes those given as `None`.
    pub(super) fn update(
        &self,
        dir: &DirRef,
        place: Place,
        changes: Vec<(ByteString, Option<Entry>)>,
    ) -> Result<DirRef> {
        if changes.is_empty() {
            return Ok(*dir);
        }
        match &self.page(dir, place)?.body {
            Body::List(entries) => {
                let mut entries = BTreeMap::from_iter(entries.iter().cloned());
                for (name, change) in changes {
                    match change {
                        Some(entry) => entries.insert(name, entry),
                        None => entries.remove(&name),
                    };
                }
                self.build(place, entries.into_iter().collect())
            }
            Body::Split(parts) => {
                let parts = by_slot(place, changes)
                    .map(|(slot, changes)| self.update(&parts[slot], place.below(slot), changes))
                    .collect::<Result<Vec<_>>>()?;
                if parts.iter().map(DirRef::len).sum::<u64>() > MAX_LIST {
                    return self.put_page(place, &Body::Split(parts));
                }
                let mut entries = BTreeMap::new();
                for (slot, part) in parts.iter().enumerate() {
                    entries.extend(self.list(part, place.below(slot))?);
                }
                self.build(place, entries.into_iter().collect())
            }
        }
    }

    /// `entries` are by name.
    fn build(&self, place: Place, entries: Vec<(ByteString, Entry)>) -> Result<DirRef> {
        match entries.len() as u64 {
            0 => Ok(DirRef::default()),
            1..=MAX_LIST => self.put_page(place, &Body::List(entries)),
            _ if place.level() == MAX_LEVEL => {
                Err(exceeded("too many names in a directory have the same hash"))
            }
            _ => {
                let parts =
                    by_slot(place, entries).map(|(slot, entries)| self.build(place.below(slot), entries));
                self.put_page(place, &Body::Split(parts.collect::<Result<_>>()?))
            }
        }
    }

    fn put_page(&self, place: Place, body: &Body) -> Result<DirRef> {
        let summary = body.summary();
        summary.check()?;
        let mut out = Encoder::default();
        out.number(if matches!(body, Body::List(_)) { LIST_TAG } else { SPLIT_TAG });
        out.number(place.0);
        match body {
            Body::List(entries) => {
                for (name, entry) in entries {
                    out.bytes(name);
                    entry.encode(&mut out);
                }
            }
            Body::Split(parts) => parts.iter().for_each(|part| part.encode(&mut out)),
        }
        Ok(DirRef { hash: self.put(&out.0.refs, &out.0.payload)?, ..summary })
    }
}

/// Keeps the order within each slot.
fn by_slot<T>(
    place: Place,
    items: Vec<(ByteString, T)>,
) -> impl Iterator<Item = (usize, Vec<(ByteString, T)>)> {
    let mut slots: [Vec<_>; FANOUT] = Default::default();
    for item in items {
        slots[place.slot(&item.0)].push(item);
    }
    slots.into_iter().enumerate()
}
