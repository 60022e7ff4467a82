//! Keeps the home's size bounded.

use std::time::{Duration, SystemTime};

use marcot_api::{Collected, Result, SandboxSpace, Size, Space, Timestamp};
use marcot_backend::namespace::tree_size;

use crate::Engine;

/// How often garbage is collected unasked.
const INTERVAL: Duration = Duration::from_secs(600);

impl Engine {
    pub(crate) fn free_space(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.home.root).map_err(std::io::Error::from)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub(crate) fn space(&self) -> Result<Space> {
        let store = self.store()?;
        let mut sandboxes = Vec::new();
        for sandbox in self.sandboxes()? {
            let (nodes, history) = store.read(|catalog| catalog.history_size(&sandbox.id))?;
            let layer = Size(tree_size(&sandbox.dir.0));
            sandboxes.push(SandboxSpace { name: sandbox.name, nodes, history: Size(history), layer });
        }
        let (images, nodes) =
            store.read(|catalog| Ok((catalog.images()?.len() as u64, catalog.node_count()?)))?;
        let (store, caches) = (Size(store.size()?), Size(self.home.cache().size()));
        let [kernels, volumes, models] =
            ["kernels", "volumes", "models"].map(|dir| Size(tree_size(&self.home.root.join(dir))));
        let parts = [store, caches, kernels, volumes, models].into_iter();
        let total = Size(parts.chain(sandboxes.iter().map(|it| it.layer)).map(|size| size.0).sum());
        let free = Size(self.free_space()?);
        Ok(Space { total, store, caches, kernels, volumes, models, free, images, nodes, sandboxes })
    }

    /// Frees all that can be freed. What needs no space to be freed goes first.
    pub(crate) fn collect(&self, all_caches: bool) -> Result<Collected> {
        let store = self.store()?;
        let limit = if all_caches { 0 } else { self.home.config()?.cache_limit.0 };
        let evicted = self.sweep()? + self.home.cache().evict(limit)?;
        marcot_backend::vm::release_templates(&self.host()?, false)?;
        store.forget((!all_caches).then(Timestamp::now))?;
        let collected = store.gc()?;
        Ok(Collected { freed: Size(collected.freed.0 + evicted), ..collected })
    }

    /// Removes what crashes have left: disposable sandboxes, and directories that belong to no sandbox.
    fn sweep(&self) -> Result<u64> {
        self.sandboxes()?;
        let mut freed = 0;
        for entry in fs_err::read_dir(self.home.sandboxes())? {
            let id = entry?.file_name().to_string_lossy().into_owned();
            let dir = self.dir(&id);
            if self.stored(&id)?.is_none()
                && let Some(lock) = dir.try_lock()?
                && self.stored(&id)?.is_none()
            {
                freed += tree_size(&dir.0);
                dir.remove(&lock)?;
            }
        }
        Ok(freed)
    }

    /// Collects, unless that was done a short while ago.
    pub(crate) fn collect_if_due(&self) -> Result<()> {
        let stamp =
            std::fs::File::options().append(true).create(true).open(self.home.root.join("collected"))?;
        if stamp.metadata()?.modified()?.elapsed().is_ok_and(|age| age < INTERVAL)
            || stamp.try_lock().is_err()
        {
            return Ok(());
        }
        stamp.set_modified(SystemTime::now())?;
        self.collect(false).map(drop)
    }

    /// What a supervisor does at a quiet moment.
    pub(crate) fn tend(&self, sandbox: &str) -> Result<()> {
        self.store()?.write(|catalog| catalog.thin(Some(sandbox), Timestamp::now()))?;
        self.home.cache().evict(self.home.config()?.cache_limit.0)?;
        self.collect_if_due()
    }

    /// Thins the history of a sandbox that has reached its limit, and says whether that made any room.
    pub(crate) fn make_room(&self, sandbox: &str, limit: Size) -> Result<bool> {
        let store = self.store()?;
        let size = || store.read(|catalog| Ok(catalog.history_size(sandbox)?.1));
        let before = size()?;
        store.thin_to(sandbox, limit.0 / 2)?;
        // What was thinned, and what the failed capture wrote, must not pile up on the disk.
        let _ = store.gc_within(Duration::from_secs(2));
        Ok(size()? < before)
    }
}
