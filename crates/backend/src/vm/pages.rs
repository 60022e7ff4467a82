//! RAM and disks in the store: a radix tree whose leaves point at pages inside groups.
//!
//! A new version shares every unchanged page and subtree with the old, and holds no reference to it. Pages of
//! zeros, and subtrees of them, are left out.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use marcot_api::{Code, Error, Result};
use marcot_store::{Batch, Hash, Object, Store};
use serde::{Deserialize, Serialize};

pub const PAGE: usize = 4096;
pub const PAGE_BYTES: u64 = PAGE as u64;
pub static ZEROS: [u8; PAGE] = [0; PAGE];
const FANOUT: usize = 256;
/// Pages in one object. More would mean fewer rows in the store's index, but more to unpack for one page.
const GROUP: usize = 32;
/// A slot is 16 bits: the number of its reference, counted from 1, above this many for the page in the group.
const INDEX_BITS: u32 = 7;
/// The most pages that wait in memory to be stored.
const BUFFERED: usize = 4096;
const MAX_THREADS: usize = 4;

/// In a leaf, a group and the page in it. Above, a subtree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    object: Hash,
    index: u16,
}

/// A page's number, and where its content is unless that is zeros.
pub type Change = (u64, Option<Place>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageMap {
    pub pages: u64,
    pub root: Option<Hash>,
}

fn malformed(object: Hash) -> Error {
    Error::new(Code::Corrupt, format!("the object {object} is no part of a page map"))
}

fn load(store: &Store, node: Option<Hash>) -> Result<Vec<Option<Place>>> {
    let Some(hash) = node else { return Ok(vec![None; FANOUT]) };
    let object = store.get(hash)?;
    if object.payload.len() != FANOUT * 2 {
        return Err(malformed(hash));
    }
    let slots = object.payload.as_chunks().0.iter().map(|slot| {
        let slot = u16::from_le_bytes(*slot);
        let Some(number) = usize::from(slot >> INDEX_BITS).checked_sub(1) else { return Ok(None) };
        let object = *object.refs.get(number).ok_or_else(|| malformed(hash))?;
        Ok(Some(Place { object, index: slot % (1 << INDEX_BITS) }))
    });
    slots.collect()
}

fn put(batch: &Batch, slots: &[Option<Place>]) -> Result<Option<Hash>> {
    let (mut refs, mut payload) = (Vec::<Hash>::new(), Vec::with_capacity(FANOUT * 2));
    for slot in slots {
        let encoded = slot.map_or(0, |Place { object, index }| {
            let number = refs.iter().rposition(|known| *known == object).unwrap_or_else(|| {
                refs.push(object);
                refs.len() - 1
            });
            u16::try_from(number + 1).expect("a node has FANOUT slots") << INDEX_BITS | index
        });
        payload.extend(encoded.to_le_bytes());
    }
    (!refs.is_empty()).then(|| batch.put(&refs, &payload)).transpose()
}

/// The slot of `page` in a node whose slots each span `span` pages.
fn slot_of(page: u64, span: u64) -> usize {
    usize::from((page / span).to_le_bytes()[0])
}

fn subtree(slot: Option<Place>) -> Option<Hash> {
    slot.map(|place| place.object)
}

impl PageMap {
    pub fn zeros(bytes: u64) -> PageMap {
        PageMap { pages: bytes / PAGE_BYTES, root: None }
    }

    pub fn bytes(&self) -> u64 {
        self.pages * PAGE_BYTES
    }

    /// The pages under each slot of the root.
    fn span(&self) -> u64 {
        let mut span = 1;
        while span * (FANOUT as u64) < self.pages {
            span *= FANOUT as u64;
        }
        span
    }

    /// Fills `buffer` with the pages from `first` on.
    pub fn read(&self, store: &Store, first: u64, buffer: &mut [u8]) -> Result<()> {
        let (mut leaf, mut groups) = (Vec::new(), Groups::new(store));
        for (page, out) in (first..).zip(buffer.chunks_exact_mut(PAGE)) {
            if page == first || slot_of(page, 1) == 0 {
                let mut span = self.span();
                leaf = load(store, self.root)?;
                while span > 1 {
                    leaf = load(store, subtree(leaf[slot_of(page, span)]))?;
                    span /= FANOUT as u64;
                }
            }
            out.copy_from_slice(groups.page(leaf[slot_of(page, 1)].filter(|_| page < self.pages))?);
        }
        Ok(())
    }

    /// Gives `each` what makes this map out of the one with the root `from`, in order, until it returns false.
    /// Returns whether that was all.
    pub fn changes(
        &self,
        store: &Store,
        from: Option<Hash>,
        each: &mut dyn FnMut(Change) -> Result<bool>,
    ) -> Result<bool> {
        self.compare(store, [from, self.root], 0, self.span(), each)
    }

    fn compare(
        &self,
        store: &Store,
        [from, to]: [Option<Hash>; 2],
        first: u64,
        span: u64,
        each: &mut dyn FnMut(Change) -> Result<bool>,
    ) -> Result<bool> {
        if from == to {
            return Ok(true);
        }
        let pages = (0..).map(|slot| first + slot * span).take_while(|page| *page < self.pages);
        for (page, (old, new)) in pages.zip(load(store, from)?.into_iter().zip(load(store, to)?)) {
            let go_on = match span {
                _ if old == new => true,
                1 => each((page, new))?,
                _ => self.compare(store, [old, new].map(subtree), page, span / FANOUT as u64, each)?,
            };
            if !go_on {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// `changes` are sorted, and all below `node`.
fn update(batch: &Batch, node: Option<Hash>, span: u64, changes: &[Change]) -> Result<Option<Hash>> {
    let mut slots = load(batch, node)?;
    for changes in changes.chunk_by(|a, b| a.0 / span == b.0 / span) {
        let slot = &mut slots[slot_of(changes[0].0, span)];
        *slot = match span {
            1 => changes[0].1,
            _ => update(batch, subtree(*slot), span / FANOUT as u64, changes)?
                .map(|object| Place { object, index: 0 }),
        };
    }
    put(batch, &slots)
}

/// How many groups must be unpacked for `changes`.
pub fn count_groups(changes: &[Change]) -> usize {
    changes.iter().filter_map(|(_, place)| subtree(*place)).collect::<HashSet<Hash>>().len()
}

/// Reads pages, and keeps the last group at hand.
pub struct Groups<'a> {
    store: &'a Store,
    last: Option<(Hash, Arc<Object>)>,
}

impl<'a> Groups<'a> {
    pub fn new(store: &'a Store) -> Groups<'a> {
        Groups { store, last: None }
    }

    pub fn page(&mut self, place: Option<Place>) -> Result<&[u8]> {
        let Some(Place { object, index }) = place else { return Ok(&ZEROS) };
        let (_, group) = match self.last.take() {
            Some(last) if last.0 == object => self.last.insert(last),
            _ => self.last.insert((object, self.store.get(object)?)),
        };
        group.payload.chunks_exact(PAGE).nth(index.into()).ok_or_else(|| malformed(object))
    }
}

/// Makes a new version of a map, in bounded memory. Each page may be set once.
pub struct Writer<'a> {
    batch: &'a Batch,
    map: PageMap,
    cleared: Vec<Change>,
    /// The unfinished groups of lasting pages and of fleeting ones.
    open: [Group; 2],
    packers: Option<Packers>,
}

/// Pages, and their content.
type Group = (Vec<u64>, Vec<u8>);

/// Threads that store full groups while more pages are still being read.
struct Packers {
    queue: mpsc::Sender<Group>,
    waiting: Arc<Mutex<mpsc::Receiver<Group>>>,
    threads: Vec<JoinHandle<Result<Vec<Change>>>>,
    given: usize,
}

fn put_groups(batch: &Batch, groups: impl IntoIterator<Item = Group>) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for (pages, data) in groups.into_iter().filter(|(pages, _)| !pages.is_empty()) {
        let object = batch.put(&[], &data)?;
        changes.extend((0..).zip(pages).map(|(index, page)| (page, Some(Place { object, index }))));
    }
    Ok(changes)
}

impl Packers {
    fn start(batch: &Batch) -> Result<Packers> {
        let (queue, waiting) = mpsc::channel();
        let waiting = Arc::new(Mutex::new(waiting));
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize);
        let spawn = |_| {
            let (batch, waiting) = (batch.clone(), waiting.clone());
            std::thread::Builder::new().spawn(move || Packers::work(&batch, &waiting))
        };
        let threads = (1..cores.min(MAX_THREADS)).map(spawn).collect::<Result<_, _>>()?;
        Ok(Packers { queue, waiting, threads, given: 0 })
    }

    fn work(batch: &Batch, waiting: &Mutex<mpsc::Receiver<Group>>) -> Result<Vec<Change>> {
        put_groups(batch, std::iter::from_fn(|| super::lock(waiting).recv().ok()))
    }

    /// Helps with what is left.
    fn finish(self, batch: &Batch) -> Result<Vec<Change>> {
        drop(self.queue);
        let own = Packers::work(batch, &self.waiting);
        let join =
            |thread: JoinHandle<_>| thread.join().map_err(|_| Error::internal("storing pages panicked"))?;
        let all: Vec<Result<Vec<Change>>> = self.threads.into_iter().map(join).chain([own]).collect();
        Ok(all.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}

impl<'a> Writer<'a> {
    pub fn new(batch: &'a Batch, map: PageMap) -> Writer<'a> {
        Writer { batch, map, cleared: Vec::new(), open: Default::default(), packers: None }
    }

    pub fn set(&mut self, page: u64, content: &[u8]) -> Result<()> {
        self.set_apart(page, content, false)
    }

    /// `fleeting` pages, which will soon change again, are grouped apart from the others. Old groups then hold
    /// little that later versions must unpack and keep without using it.
    pub fn set_apart(&mut self, page: u64, content: &[u8], fleeting: bool) -> Result<()> {
        if content == ZEROS {
            return self.clear(page);
        }
        let group = &mut self.open[usize::from(fleeting)];
        group.0.push(page);
        group.1.reserve_exact(GROUP * PAGE - group.1.len());
        group.1.extend_from_slice(content);
        if group.0.len() < GROUP {
            return Ok(());
        }
        let packers = match &mut self.packers {
            Some(packers) => packers,
            none => none.insert(Packers::start(self.batch)?),
        };
        let _ = packers.queue.send(std::mem::take(group));
        packers.given += GROUP;
        if packers.given >= BUFFERED { self.flush() } else { Ok(()) }
    }

    pub fn clear(&mut self, page: u64) -> Result<()> {
        self.cleared.push((page, None));
        if self.cleared.len() >= 16 * BUFFERED { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<PageMap> {
        self.flush()?;
        Ok(self.map)
    }

    fn flush(&mut self) -> Result<()> {
        let mut changes = std::mem::take(&mut self.cleared);
        changes.extend(put_groups(self.batch, std::mem::take(&mut self.open))?);
        if let Some(packers) = self.packers.take() {
            changes.extend(packers.finish(self.batch)?);
        }
        if !changes.is_empty() {
            changes.sort_unstable_by_key(|(page, _)| *page);
            self.map.root = update(self.batch, self.map.root, self.map.span(), &changes)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn versions_agree_with_a_model() {
        let dir = tempfile::tempdir().unwrap();
        let batch = Store::open(dir.path()).unwrap().begin().unwrap();
        let mut random = StdRng::seed_from_u64(1);
        let (mut map, mut model) = (PageMap { pages: 70_000, root: None }, BTreeMap::new());
        for _ in 0..8 {
            let pick = |_| {
                (random.random_range(0..300) + 65_400 * random.random_range(0..2), random.random_range(0..3))
            };
            let written: BTreeMap<u64, u8> = (0..150).map(pick).collect();
            let mut writer = Writer::new(&batch, map);
            written.iter().for_each(|(page, byte)| writer.set(*page, &[*byte; PAGE]).unwrap());
            let before = std::mem::replace(&mut map, writer.finish().unwrap());

            let mut replayed = model.clone();
            model.extend(&written);
            let mut replay = |(page, place)| {
                assert!(written.contains_key(&page));
                replayed.insert(page, Groups::new(&batch).page(place)?[0]);
                Ok(true)
            };
            assert!(map.changes(&batch, before.root, &mut replay).unwrap());
            for first in [0, 65_400] {
                let mut content = vec![9; 300 * PAGE];
                map.read(&batch, first, &mut content).unwrap();
                for (page, content) in (first..).zip(content.chunks(PAGE)) {
                    let expected = model.get(&page).copied().unwrap_or(0);
                    assert!(
                        content == [expected; PAGE] && replayed.get(&page).copied().unwrap_or(0) == expected
                    );
                }
            }
        }
        let mut writer = Writer::new(&batch, map);
        model.keys().for_each(|page| writer.clear(*page).unwrap());
        assert_eq!(writer.finish().unwrap().root, None);
    }

    #[test]
    fn a_slot_without_its_reference_is_corrupt() {
        let dir = tempfile::tempdir().unwrap();
        let batch = Store::open(dir.path()).unwrap().begin().unwrap();
        let map = PageMap { pages: 1, root: Some(batch.put(&[], &[0xff; FANOUT * 2]).unwrap()) };
        assert_eq!(map.read(&batch, 0, &mut [0; PAGE]).unwrap_err().code, Code::Corrupt);
    }
}
