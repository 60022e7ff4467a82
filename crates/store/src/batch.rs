//! Writing objects.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use marcot_api::{Result, Size};

use crate::lock::Lease;
use crate::pack::{Location, PACK_SIZE, PackWriter};
use crate::{Catalog, Hash, Object, Store, exceeded, locked};

/// Objects on their way into the store, and a lease: nothing that can be found in the store while it lives,
/// and nothing that it puts, is collected before it ends. [`Store::gc`] waits for it, so do not keep one
/// while idle.
///
/// Clones are the same batch, and may be used from several threads. What it has not committed is gone when
/// the last is dropped, so one batch must not refer to what another has yet to commit.
#[derive(Clone)]
pub struct Batch {
    store: Store,
    pending: Arc<Mutex<Pending>>,
}

pub(crate) struct Pending {
    pub objects: HashMap<Hash, Location>,
    /// The last one takes new records.
    packs: Vec<PackWriter>,
    added: u64,
    limit: u64,
    _lease: Lease,
}

impl Store {
    pub fn begin(&self) -> Result<Batch> {
        let pending = Arc::new(Mutex::new(Pending {
            objects: HashMap::new(),
            packs: Vec::new(),
            added: 0,
            limit: u64::MAX,
            _lease: Lease::take(&self.dir().join("leases"))?,
        }));
        let mut batches = locked(&self.0.batches);
        batches.retain(|batch| batch.strong_count() > 0);
        batches.push(Arc::downgrade(&pending));
        Ok(Batch { store: self.clone(), pending })
    }
}

impl Batch {
    /// Stores an object, unless it is there. Each of `refs` must be in the store or in this batch.
    pub fn put(&self, refs: &[Hash], payload: &[u8]) -> Result<Hash> {
        let hash = Object::hash_of(refs, payload);
        if !self.holds(hash)? {
            self.put_record(hash, &self.0.records.encode(refs, payload)?, refs.is_empty())?;
        }
        Ok(hash)
    }

    /// Whether its objects may refer to this one: it is committed, or in this very batch.
    pub fn holds(&self, hash: Hash) -> Result<bool> {
        let pending = locked(&self.pending).objects.contains_key(&hash);
        Ok(pending || self.peek(|catalog| catalog.holds(hash))?)
    }

    pub(crate) fn put_record(&self, hash: Hash, record: &[u8], leaf: bool) -> Result<()> {
        let mut pending = locked(&self.pending);
        if pending.objects.contains_key(&hash) {
            return Ok(());
        }
        let added = pending.added + record.len() as u64;
        if added > pending.limit {
            return Err(exceeded(format!("this would add more than {} to the store", Size(pending.limit)))
                .hint("raise --history-limit, remove large files, or leave them out with --ignore"));
        }
        let at = match pending.packs.last_mut().filter(|pack| pack.end < PACK_SIZE) {
            Some(pack) => pack.append(record, leaf)?,
            None => {
                self.fill_reserve()?;
                let mut pack = PackWriter::acquire(self)?;
                let at = pack.append(record, leaf)?;
                pending.packs.push(pack);
                at
            }
        };
        pending.objects.insert(hash, at);
        pending.added = added;
        Ok(())
    }

    /// The bytes that it has added to the store, after compression.
    pub fn added(&self) -> u64 {
        locked(&self.pending).added
    }

    /// Makes `put` fail with `LimitExceeded` where [`Batch::added`] would pass `bytes`.
    pub fn limit(&self, bytes: u64) {
        locked(&self.pending).limit = bytes;
    }

    /// Publishes what has been put, and the rows that `change` writes, in one transaction. When it returns,
    /// they survive the death of any process. After an error nothing is published, and the batch still
    /// holds its objects. It may be called again.
    pub fn commit<T>(&self, change: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        let (mut objects, ends): (Vec<_>, Vec<_>) = {
            let pending = locked(&self.pending);
            (
                pending.objects.iter().map(|(&hash, &at)| (hash, at)).collect(),
                pending.packs.iter().map(|pack| (pack.id, pack.end)).collect(),
            )
        };
        objects.sort_unstable();
        let value = self.transact(|catalog| {
            ends.iter().try_for_each(|&(pack, end)| catalog.grow_pack(pack, end))?;
            objects.iter().try_for_each(|&(hash, at)| catalog.add_object(hash, at))?;
            change(catalog)
        })?;
        let mut pending = locked(&self.pending);
        for (hash, _) in &objects {
            pending.objects.remove(hash);
        }
        pending.objects.shrink_to_fit();
        for (id, end) in ends {
            if let Some(pack) = pending.packs.iter_mut().find(|pack| pack.id == id) {
                pack.committed = pack.committed.max(end);
            }
        }
        pending.packs.retain(|pack| pack.committed < pack.end);
        Ok(value)
    }
}

impl Deref for Batch {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}
