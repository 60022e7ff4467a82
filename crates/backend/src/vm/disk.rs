//! The guest's disks, as this process serves them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};

use marcot_api::{Code, Error, Result};
use marcot_image::erofs;
use marcot_protocol::Disk;
use marcot_store::{Batch, Hash, Store};
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use super::attached::Attached;
use super::lock;
use super::nbd::Device;
use super::pages::{PAGE, PAGE_BYTES, PageMap, Writer, ZEROS};
use super::state::Root;

/// The most pages that wait in memory for space on the host's disk.
const MAX_HELD: u64 = (64 << 20) / PAGE_BYTES;

#[derive(Clone)]
pub struct Disks {
    /// What they were opened from. Without it, all are blank.
    pub root: Option<Root>,
    image: Arc<Lower>,
    delta: Arc<Lower>,
    pub writable: Arc<Writable>,
    pub attached: Attached,
}

impl Disks {
    /// `file` is empty, or was left by the same root's earlier disks.
    pub fn open(store: &Store, root: Option<Root>, file: File) -> Result<Disks> {
        let lower = |object| Arc::new(Lower { store: store.clone(), object, disk: OnceLock::new() });
        let base = root.map_or(PageMap::zeros(0), |root| root.writable);
        Ok(Disks {
            root,
            image: lower(root.map(|root| root.image)),
            delta: lower(root.and_then(|root| root.delta)),
            writable: Arc::new(Writable::open(store, base, file)?),
            attached: Attached::default(),
        })
    }

    /// By serial number.
    pub fn devices(&self) -> impl Iterator<Item = (String, Arc<dyn Device>)> {
        let own: [(_, Arc<dyn Device>); 3] = [
            (Disk::Image, self.image.clone()),
            (Disk::Delta, self.delta.clone()),
            (Disk::Writable, self.writable.clone()),
        ];
        own.map(|(disk, device)| (disk.serial().into(), device))
            .into_iter()
            .chain(self.attached.disks.clone())
    }
}

/// An EROFS disk. It is opened at the first read, which a restored guest may never make.
struct Lower {
    store: Store,
    object: Option<Hash>,
    disk: OnceLock<erofs::Disk>,
}

impl Device for Lower {
    fn read(&self, page: u64, buffer: &mut [u8]) -> Result<()> {
        let disk = match (self.disk.get(), self.object) {
            (Some(disk), _) => disk,
            (None, Some(object)) => {
                let disk = erofs::Disk::open(self.store.clone(), object)?;
                self.disk.get_or_init(|| disk)
            }
            (None, None) => {
                buffer.fill(0);
                return Ok(());
            }
        };
        disk.read_at(buffer, page * PAGE_BYTES)
    }
}

/// A set of pages, as those words of a bitmap that are not zero.
#[derive(Clone, Default)]
struct PageSet(BTreeMap<u64, u64>);

impl PageSet {
    fn word(&self, number: u64) -> u64 {
        self.0.get(&number).copied().unwrap_or(0)
    }

    fn contains(&self, page: u64) -> bool {
        self.word(page / 64) >> (page % 64) & 1 == 1
    }

    /// The words that `pages` touch, as they would be with them in the set.
    fn with(&self, pages: &Range<u64>) -> Vec<(u64, u64)> {
        let word = |number: u64| {
            let (low, high) = (pages.start.saturating_sub(number * 64), (pages.end - number * 64).min(64));
            (number, self.word(number) | u64::MAX << low & u64::MAX >> (64 - high))
        };
        (pages.start / 64..pages.end.div_ceil(64)).map(word).collect()
    }

    fn pages(&self) -> impl Iterator<Item = u64> {
        (self.0.iter()).flat_map(|(number, word)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| number * 64 + bit)
        })
    }
}

/// A map in the store, under a sparse file with what has been written since: a bitmap of those pages, and then
/// each at its own offset. A bit is written after its page, so the file is sound whenever this process dies.
pub struct Writable {
    store: Store,
    base: PageMap,
    file: File,
    sets: Mutex<Sets>,
    /// What a full disk did not take. After one failed write the guest's file system would be read-only for good.
    held: Mutex<Held>,
}

type Held = BTreeMap<u64, Vec<u8>>;

struct Sets {
    written: PageSet,
    /// Written since the last [`Writable::save`].
    changed: PageSet,
    writes: u64,
}

impl Writable {
    fn open(store: &Store, base: PageMap, file: File) -> Result<Writable> {
        let mut written = PageSet::default();
        let (mut offset, mut chunk) = (0, [0; PAGE]);
        while let Some(data) = next_data(&file, offset)?.filter(|data| *data < bitmap_size(base)) {
            offset = data / PAGE_BYTES * PAGE_BYTES;
            file.read_exact_at(&mut chunk, offset)?;
            let words = (offset / 8..).zip(chunk.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
            written.0.extend(words.filter(|(_, word)| *word != 0));
            offset += PAGE_BYTES;
        }
        let sets = Mutex::new(Sets { changed: written.clone(), written, writes: 0 });
        Ok(Writable { store: store.clone(), base, file, sets, held: Mutex::default() })
    }

    fn offset(&self, page: u64) -> u64 {
        bitmap_size(self.base) + page * PAGE_BYTES
    }

    fn read_local(&self, page: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let mut offset = self.offset(page);
        while !buffer.is_empty() {
            match self.file.read_at(buffer, offset)? {
                0 => break,
                count => (buffer, offset) = (&mut buffer[count..], offset + count as u64),
            }
        }
        buffer.fill(0);
        Ok(())
    }

    fn change(&self, pages: Range<u64>, write: impl FnOnce(u64) -> io::Result<()>) -> Result<()> {
        if pages.end > self.base.pages {
            return Err(Error::new(Code::LimitExceeded, "a write beyond the end of the file system"));
        }
        if pages.is_empty() {
            return Ok(());
        }
        let mut sets = lock(&self.sets);
        sets.writes += 1;
        // Even a write that fails may change a page that was written before.
        let words = sets.changed.with(&pages);
        sets.changed.0.extend(words);
        write(self.offset(pages.start))?;
        let words = sets.written.with(&pages);
        if words.iter().any(|(number, word)| sets.written.word(*number) != *word) {
            if sets.written.0.is_empty() && self.file.metadata()?.len() < self.offset(0) {
                self.file.set_len(self.offset(0))?;
            }
            let bytes: Vec<u8> = words.iter().flat_map(|(_, word)| word.to_le_bytes()).collect();
            self.file.write_all_at(&bytes, words[0].0 * 8)?;
            sets.written.0.extend(words);
        }
        Ok(())
    }

    fn write_held(&self, held: &mut Held) -> Result<()> {
        while let Some((&page, data)) = held.first_key_value() {
            self.change(page..page + 1, |offset| self.file.write_all_at(data, offset))?;
            held.pop_first();
        }
        Ok(())
    }

    /// Gives `pages` this data, or else zeros: in the file, or while the disk is full, in memory.
    fn put(&self, pages: Range<u64>, data: Option<&[u8]>) -> Result<()> {
        let (mut held, count) = (lock(&self.held), pages.end - pages.start);
        let write = |offset| match data {
            Some(data) => self.file.write_all_at(data, offset),
            None => punch(&self.file, offset, count),
        };
        let may_wait = pages.end <= self.base.pages && held.len() as u64 + count <= MAX_HELD;
        match self.write_held(&mut held).and_then(|()| self.change(pages.clone(), write)) {
            Err(error) if error.code == Code::NoSpace && may_wait => {
                let contents = data.unwrap_or_default().chunks(PAGE).chain(std::iter::repeat(&ZEROS[..]));
                held.extend(pages.zip(contents.map(Vec::from)));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Starts the next version of the disk's map: from `last`, which the last call led to, or else from the
    /// beginning. The guest must stand still.
    pub fn save<'a>(&self, batch: &'a Batch, last: Option<PageMap>) -> Result<Writer<'a>> {
        self.write_held(&mut lock(&self.held))?;
        let mut sets = lock(&self.sets);
        let changed = std::mem::take(&mut sets.changed);
        let pages = if last.is_some() { &changed } else { &sets.written };
        let mut writer = Writer::new(batch, last.unwrap_or(self.base));
        let (mut content, mut data) = ([0; PAGE], 0);
        for page in pages.pages().filter(|page| sets.written.contains(*page)) {
            if data < self.offset(page) {
                data = next_data(&self.file, self.offset(page))?.unwrap_or(u64::MAX);
            }
            if data >= self.offset(page + 1) {
                writer.clear(page)?;
            } else {
                self.read_local(page, &mut content)?;
                writer.set(page, &content)?;
            }
        }
        Ok(writer)
    }

    /// Grows with every write.
    pub fn writes(&self) -> u64 {
        lock(&self.sets).writes
    }

    /// Leaves nothing that the file does not hold.
    pub fn flush(&self) -> Result<()> {
        self.write_held(&mut lock(&self.held))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.flush()?;
        self.file.sync_all()
    }
}

fn bitmap_size(map: PageMap) -> u64 {
    map.pages.div_ceil(8).next_multiple_of(PAGE_BYTES)
}

impl Device for Writable {
    fn read(&self, mut page: u64, mut buffer: &mut [u8]) -> Result<()> {
        let (held, sets) = (lock(&self.held), lock(&self.sets));
        while !buffer.is_empty() {
            let local = sets.written.contains(page);
            let same =
                (page..).take(buffer.len() / PAGE).take_while(|page| sets.written.contains(*page) == local);
            let count = same.count();
            let (run, rest) = buffer.split_at_mut(count * PAGE);
            match local {
                true => self.read_local(page, run)?,
                false => self.base.read(&self.store, page, run)?,
            }
            for (at, content) in (page..).zip(run.chunks_mut(PAGE)) {
                held.get(&at).into_iter().for_each(|newer| content.copy_from_slice(newer));
            }
            (page, buffer) = (page + count as u64, rest);
        }
        Ok(())
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn write(&self, page: u64, data: &[u8]) -> Result<()> {
        self.put(page..page + (data.len() / PAGE) as u64, Some(data))
    }

    fn zero(&self, page: u64, count: u64) -> Result<()> {
        self.put(page..page + count, None)
    }
}

/// Makes `pages` pages zeros, and frees their space where the file system can.
pub fn punch(file: &File, offset: u64, pages: u64) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match rustix::fs::fallocate(file, flags, offset, pages * PAGE_BYTES) {
        Err(Errno::OPNOTSUPP) => {
            (0..pages).try_for_each(|page| file.write_all_at(&ZEROS, offset + page * PAGE_BYTES))
        }
        punched => Ok(punched?),
    }
}

fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// The parts of a sparse file that are not holes.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut extents: Vec<Range<u64>> = Vec::new();
    while let Some(start) = next_data(file, extents.last().map_or(0, |last| last.end))? {
        extents.push(start..rustix::fs::seek(file, SeekFrom::Hole(start))?);
    }
    Ok(extents)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_writable_disk_agrees_with_a_model_when_saved_and_reopened() {
        const PAGES: usize = 400;
        let dir = tempfile::tempdir().unwrap();
        let batch = Store::open(dir.path()).unwrap().begin().unwrap();
        let mut writer = Writer::new(&batch, PageMap { pages: PAGES as u64, root: None });
        (0..PAGES as u64).for_each(|page| writer.set(page, &[1; PAGE]).unwrap());
        let (base, file) = (writer.finish().unwrap(), tempfile::tempfile().unwrap());
        let open = || Writable::open(&batch, base, file.try_clone().unwrap()).unwrap();

        let (mut disk, mut last, mut model) = (open(), Some(base), vec![1; PAGES * PAGE]);
        let (mut random, mut content) = (StdRng::seed_from_u64(2), model.clone());
        for step in 0..40 {
            let (first, count) = (random.random_range(0..PAGES - 70), random.random_range(0..70));
            let part = &mut model[first * PAGE..][..count * PAGE];
            part.fill(if step % 3 == 0 { 0 } else { step });
            match step % 3 {
                0 => disk.zero(first as u64, count as u64).unwrap(),
                _ => disk.write(first as u64, part).unwrap(),
            }
            if step % 7 == 0 {
                (disk, last) = (open(), None);
            }
            disk.read(0, &mut content).unwrap();
            assert!(content == model, "reading at step {step}");
            let saved = disk.save(&batch, last).unwrap().finish().unwrap();
            last.insert(saved).read(&batch, 0, &mut content).unwrap();
            assert!(content == model, "saving at step {step}");
        }
        assert_eq!(disk.write(PAGES as u64, &ZEROS).unwrap_err().code, Code::LimitExceeded);
    }
}
