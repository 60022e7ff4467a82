//! Opening a store, and reading its objects.

use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use lru::LruCache;
use marcot_api::{Code, Error, Result};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::batch::Pending;
use crate::lock::{Exclusive, open_or_create};
use crate::object::Records;
use crate::pack::Location;
use crate::tree::Page;
use crate::{Catalog, Hash, Object, corrupt, locked};

/// The version of the store's layout, catalog, objects and trees.
pub const FORMAT_VERSION: u32 = 1;
const FORMAT_PREFIX: &str = "marcot store ";
/// Disk space that is held back, so that removing things works on a full disk.
const RESERVE: u64 = 4 << 20;
const OBJECT_CACHE: usize = 1 << 20;
const PAGE_CACHE: usize = 2 << 20;
const OPEN_PACKS: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// A directory of objects with its catalog. Clones share caches and connections.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    dir: PathBuf,
    pub connections: Mutex<Vec<Catalog>>,
    pub packs: Mutex<LruCache<u32, Arc<File>>>,
    pub batches: Mutex<Vec<Weak<Mutex<Pending>>>>,
    pub records: Records,
    objects: Cache<Object>,
    pub pages: Cache<Page>,
    /// When [`Store::rest_after`] is due.
    rests_at: Mutex<Option<Instant>>,
}

impl Store {
    /// Opens the store in `dir`, and makes it if there is none.
    pub fn open(dir: &Path) -> Result<Store> {
        let store = Store(Arc::new(Shared {
            dir: std::path::absolute(dir)?,
            connections: Mutex::default(),
            packs: Mutex::new(LruCache::new(OPEN_PACKS)),
            batches: Mutex::default(),
            records: Records::default(),
            objects: Cache::new(OBJECT_CACHE),
            pages: Cache::new(PAGE_CACHE),
            rests_at: Mutex::default(),
        }));
        let boot = fs_err::read("/proc/sys/kernel/random/boot_id")?;
        let same_boot = || fs_err::read(dir.join("boot")).is_ok_and(|seen| seen == boot);
        if store.exists()? && same_boot() {
            return Ok(store);
        }
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir.join("packs"))
            .map_err(|error| Error::from(error).context(format!("making {}", dir.display())))?;
        let lock = Exclusive::wait(&dir.join("boot"))?;
        if !store.exists()? {
            store.create()?;
        } else if !same_boot() {
            store.recover()?;
        }
        lock.0.write_all_at(&boot, 0)?;
        lock.0.set_len(boot.len() as u64)?;
        Ok(store)
    }

    /// Whether there is a store here. It fails for one that this build cannot read.
    fn exists(&self) -> Result<bool> {
        let path = self.dir().join("format");
        let text = match fs_err::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            text => text?,
        };
        match text.trim_end().strip_prefix(FORMAT_PREFIX).and_then(|version| version.parse().ok()) {
            Some(FORMAT_VERSION) => Ok(true),
            Some(version) => Err(Error::new(
                Code::Unsupported,
                format!(
                    "the store in {} has format version {version}, and this marcot reads version {FORMAT_VERSION}",
                    self.dir().display()
                ),
            )
            .hint("upgrade marcot, or set MARCOT_HOME to another directory")),
            None => Err(Error::new(Code::Corrupt, format!("{} names no format version", path.display()))
                .hint("check that MARCOT_HOME is marcot's directory")),
        }
    }

    /// The format file comes last, so a store that has one is whole.
    fn create(&self) -> Result<()> {
        self.fill_reserve()?;
        for name in ["leases", "collector", "catalog"] {
            if !self.dir().join(name).exists() {
                open_or_create(&self.dir().join(name))?;
            }
        }
        self.create_catalog()?;
        let draft = open_or_create(&self.dir().join("format.new"))?;
        draft.write_all_at(format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n").as_bytes(), 0)?;
        draft.sync_data()?;
        Ok(fs_err::rename(draft.path(), self.dir().join("format"))?)
    }

    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// Reads and verifies an object. It also finds what this store's live batches have not yet committed.
    pub fn get(&self, hash: Hash) -> Result<Arc<Object>> {
        self.0.objects.get_or_load(hash, || self.fetch(hash).map(|object| (object.weight(), object)))
    }

    /// As [`Store::get`], past the cache.
    pub(crate) fn fetch(&self, hash: Hash) -> Result<Object> {
        Ok(self.fetch_record(hash)?.0)
    }

    pub(crate) fn fetch_record(&self, hash: Hash) -> Result<(Object, Vec<u8>)> {
        let mut failed = None;
        loop {
            let at = self.location(hash)?;
            if let Some(found) = self.read_verified(hash, at)? {
                return Ok(found);
            }
            // The collector may have moved it since it was looked up.
            locked(&self.0.packs).pop(&at.pack);
            if failed.replace(at) == Some(at) {
                return Err(corrupt(format!("object {hash} in pack {} is damaged", at.pack)));
            }
        }
    }

    pub(crate) fn read_verified(&self, hash: Hash, at: Location) -> Result<Option<(Object, Vec<u8>)>> {
        let found = self.read_record(at)?.and_then(|record| Some((self.0.records.decode(&record)?, record)));
        Ok(found.filter(|(object, _)| object.hash() == hash))
    }

    /// Goes through what `roots` lead to. `enter` is asked about every reference, and says whether to read the
    /// object for more.
    pub(crate) fn follow(
        &self,
        roots: impl IntoIterator<Item = Hash>,
        mut enter: impl FnMut(Hash) -> Result<bool>,
    ) -> Result<()> {
        let mut stack = Vec::from_iter(roots);
        while let Some(hash) = stack.pop() {
            if enter(hash)? {
                stack.extend(self.fetch(hash)?.refs.into_iter().rev());
            }
        }
        Ok(())
    }

    pub(crate) fn location(&self, hash: Hash) -> Result<Location> {
        self.locate(hash)?.ok_or_else(|| missing(hash))
    }

    fn locate(&self, hash: Hash) -> Result<Option<Location>> {
        match self.locate_pending(hash) {
            Some(at) => Ok(Some(at)),
            None => self.peek(|catalog| catalog.locate(hash)),
        }
    }

    fn locate_pending(&self, hash: Hash) -> Option<Location> {
        let batches: Vec<_> = locked(&self.0.batches).iter().filter_map(Weak::upgrade).collect();
        batches.iter().find_map(|pending| locked(pending).objects.get(&hash).copied())
    }

    /// Whether the object is there, and not about to be collected.
    pub fn has(&self, hash: Hash) -> Result<bool> {
        Ok(self.locate_pending(hash).is_some() || self.peek(|catalog| catalog.holds(hash))?)
    }

    /// What [`Catalog::set_memo`] noted. A memo is gone once its object is collected, so read it under a batch.
    pub fn memo(&self, key: &str) -> Result<Option<Hash>> {
        self.peek(|catalog| catalog.memo(key))
    }

    /// What [`Catalog::pin`] pinned, in order.
    pub fn pinned(&self, owner: &str, key: &str) -> Result<Vec<Hash>> {
        self.peek(|catalog| catalog.pinned(owner, key))
    }

    /// Makes everything that has been committed survive power loss.
    pub fn sync(&self) -> Result<()> {
        let packs = self.peek(|catalog| catalog.packs())?;
        let behind: Vec<_> = packs.into_iter().filter(|pack| pack.durable < pack.size).collect();
        for pack in &behind {
            match File::open(self.pack_path(pack.id)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => file?.sync_data()?,
            }
        }
        if behind.iter().any(|pack| pack.durable == 0) {
            File::open(self.dir().join("packs"))?.sync_all()?;
            File::open(self.dir())?.sync_all()?;
        }
        self.shorten_log(crate::catalog::TIDY_LOG);
        if !behind.is_empty() {
            self.write(|catalog| behind.iter().try_for_each(|pack| catalog.set_durable(pack.id, pack.size)))?;
        }
        self.sync_catalog()
    }

    /// Gives back the memory of caches and spare connections.
    pub fn trim(&self) {
        self.0.objects.clear();
        self.0.pages.clear();
        self.0.records.trim();
        locked(&self.0.packs).clear();
        let mut connections = locked(&self.0.connections);
        connections.truncate(1);
        connections.iter().for_each(Catalog::trim);
        #[cfg(target_env = "gnu")]
        // SAFETY: it only returns to the kernel pages that are free, which glibc would otherwise keep.
        unsafe {
            libc::malloc_trim(0);
        }
    }

    /// Gives back all descriptors and caches after `quiet`, unless it is called again before. SQLite keeps the
    /// descriptor of a closed connection for as long as the process has another, so none is spared.
    pub fn rest_after(&self, quiet: Duration) {
        if locked(&self.0.rests_at).replace(Instant::now() + quiet).is_some() {
            return;
        }
        let store = self.clone();
        let waiter = std::thread::Builder::new().spawn(move || {
            loop {
                let mut due = locked(&store.0.rests_at);
                let Some(left) = due.and_then(|due| due.checked_duration_since(Instant::now())) else {
                    *due = None;
                    break;
                };
                drop(due);
                std::thread::sleep(left);
            }
            locked(&store.0.connections).clear();
            store.trim();
        });
        if waiter.is_err() {
            *locked(&self.0.rests_at) = None;
        }
    }

    /// The disk space that packs and catalog take.
    pub fn size(&self) -> Result<u64> {
        let mut paths = vec![self.dir().join("catalog"), self.dir().join("catalog-wal")];
        for entry in fs_err::read_dir(self.dir().join("packs"))? {
            paths.push(entry?.path());
        }
        Ok(paths.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.blocks() * 512).sum())
    }

    /// Takes the reserve back, if it was given up. Nothing new is stored without it.
    pub(crate) fn fill_reserve(&self) -> Result<()> {
        let path = self.dir().join("reserve");
        if path.metadata().is_ok_and(|metadata| metadata.len() >= RESERVE) {
            return Ok(());
        }
        let file = open_or_create(&path)?;
        match rustix::fs::fallocate(file.file(), FallocateFlags::empty(), 0, RESERVE) {
            Err(Errno::OPNOTSUPP) => {
                // Noise, since a file system that compresses would hold nothing back for zeros.
                let mut noise = io::Read::take(blake3::Hasher::new().finalize_xof(), RESERVE);
                io::copy(&mut noise, &mut &file).map(drop)
            }
            outcome => outcome.map_err(io::Error::from),
        }
        .map_err(|error| Error::from(error).context(format!("writing to {}", self.dir().display())))
    }

    /// Gives up half of what is left of the reserve if the disk is all but full, and says whether it did. Whoever
    /// is filling the disk may get that first, and then the next attempt still has some.
    pub(crate) fn make_room(&self) -> bool {
        let free = rustix::fs::statvfs(self.dir()).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        let path = self.dir().join("reserve");
        let left = path.metadata().map_or(0, |metadata| metadata.len());
        free.is_ok_and(|free| free < RESERVE / 2)
            && left > 0
            && open_or_create(&path).and_then(|file| file.set_len(left / 2)).is_ok()
    }

    /// Takes back as much of the reserve as there is room for, before whoever is filling the disk gets it.
    pub(crate) fn take_room_back(&self) {
        const STEP: u64 = RESERVE / 16;
        self.shorten_log(0);
        let Ok(file) = open_or_create(&self.dir().join("reserve")) else { return };
        let _ = (0..RESERVE / STEP).try_for_each(|step| {
            rustix::fs::fallocate(file.file(), FallocateFlags::empty(), step * STEP, STEP)
        });
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.dir()).finish()
    }
}

pub(crate) fn missing(hash: Hash) -> Error {
    corrupt(format!("object {hash} is missing from the store"))
}

/// Recently used values, up to a number of bytes.
pub(crate) struct Cache<T> {
    capacity: usize,
    state: Mutex<Cached<T>>,
}

struct Cached<T> {
    weight: usize,
    values: LruCache<Hash, (usize, Arc<T>)>,
}

impl<T> Cache<T> {
    /// What the cache itself spends on a value.
    const OVERHEAD: usize = 200;

    fn new(capacity: usize) -> Cache<T> {
        Cache { capacity, state: Mutex::new(Cached { weight: 0, values: LruCache::unbounded() }) }
    }

    /// `load` gives a value with its weight.
    pub fn get_or_load(&self, hash: Hash, load: impl FnOnce() -> Result<(usize, T)>) -> Result<Arc<T>> {
        if let Some((_, value)) = locked(&self.state).values.get(&hash) {
            return Ok(value.clone());
        }
        let (weight, value) = load()?;
        let (weight, value) = (weight + Self::OVERHEAD, Arc::new(value));
        let mut state = locked(&self.state);
        if weight <= self.capacity / 2 && state.values.put(hash, (weight, value.clone())).is_none() {
            state.weight += weight;
            while state.weight > self.capacity
                && let Some((_, (weight, _))) = state.values.pop_lru()
            {
                state.weight -= weight;
            }
        }
        Ok(value)
    }

    fn clear(&self) {
        *locked(&self.state) = Cached { weight: 0, values: LruCache::unbounded() };
    }
}
