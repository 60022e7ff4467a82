//! Retention: which nodes stay, and what a sandbox's history costs.

use std::collections::HashSet;

use marcot_api::{Collected, Result, Timestamp};

use crate::catalog::GRACE_SECONDS;
use crate::{Catalog, Hash, NodeId, Store};

/// Keeps all that is recent, and of the rest a fixed number for each doubling of age.
struct Schedule {
    recent_nodes: u64,
    recent_seconds: i64,
    /// Just past the recent nodes, one in 2 to this power is kept.
    first_step: u32,
}

const FILES: Schedule = Schedule { recent_nodes: 100, recent_seconds: 60 * 60, first_step: 3 };
const MACHINES: Schedule = Schedule { recent_nodes: 32, recent_seconds: 15 * 60, first_step: 4 };
/// Thinning to a size stops trying after this many nodes did not fit.
const MAX_MISSES: u32 = 16;

impl Schedule {
    /// It goes by a node's own number and not by its neighbours, so thinning often leaves what thinning once does.
    fn keeps(&self, node: &Owned, now: Timestamp) -> bool {
        node.age < self.recent_nodes
            || now.as_second() - node.created < self.recent_seconds
            || node.ordinal.trailing_zeros() >= self.first_step + (node.age / self.recent_nodes).ilog2()
    }
}

/// A sandbox's node, as retention sees it.
struct Owned {
    seq: u64,
    id: NodeId,
    ordinal: u64,
    /// How many nodes the sandbox has made since.
    age: u64,
    created: i64,
    tree: Hash,
    machine: Option<Hash>,
    /// It is a base, a snapshot, a head, a tag, a redo entry, or where history forks or was merged from.
    protected: bool,
}

impl Catalog {
    /// Thins out the old automatic nodes of one sandbox, or of all. With all, it also deletes what removed
    /// sandboxes and bundles left, once its time is up. It reads no object.
    pub fn thin(&self, sandbox: Option<&str>, now: Timestamp) -> Result<Collected> {
        let mut thinned = Collected::default();
        let sandboxes = match sandbox {
            Some(id) => vec![id.to_owned()],
            None => {
                thinned.nodes = self.expire_orphans(now)?;
                self.values("SELECT id FROM sandboxes", ())?
            }
        };
        let before = now.as_second() - MACHINES.recent_seconds;
        for sandbox in sandboxes {
            for node in self.owned(&sandbox, before)?.iter().filter(|node| !node.protected) {
                self.reduce(node, FILES.keeps(node, now), MACHINES.keeps(node, now), &mut thinned)?;
            }
        }
        Ok(thinned)
    }

    pub(crate) fn expire_orphans(&self, now: Timestamp) -> Result<u64> {
        self.run(
            "UPDATE nodes SET expires = ? WHERE expires IS NULL AND sandbox NOT IN (SELECT id FROM sandboxes)",
            [now.as_second() + GRACE_SECONDS],
        )?;
        self.run("DELETE FROM usage WHERE sandbox NOT IN (SELECT id FROM sandboxes)", ())?;
        self.expire(self.values("SELECT seq FROM nodes WHERE expires <= ?", [now.as_second()])?, now)
    }

    fn reduce(
        &self,
        node: &Owned,
        keep_files: bool,
        keep_machine: bool,
        thinned: &mut Collected,
    ) -> Result<()> {
        if !keep_files {
            self.unlink_node(node.seq)?;
            thinned.nodes += 1;
        } else if node.machine.is_some() && !keep_machine {
            self.set_machine(node.id, None)?;
            thinned.machines += 1;
        }
        Ok(())
    }

    /// The nodes that were made up to the second `before`, newest first.
    fn owned(&self, sandbox: &str, before: i64) -> Result<Vec<Owned>> {
        let sql = "
            SELECT seq, id, n.ordinal, max(usage.ordinal - n.ordinal, 0), created, tree, machine,
                NOT automatic
                OR id IN (SELECT head FROM sandboxes UNION SELECT base FROM sandboxes UNION SELECT node FROM redo)
                OR EXISTS (SELECT 1 FROM tags WHERE node = n.id)
                OR (SELECT count(*) > 1 OR total(position > 0 OR c.sandbox != n.sandbox) > 0
                    FROM edges JOIN nodes c ON c.seq = child WHERE parent = n.seq)
            FROM nodes n JOIN usage USING (sandbox) WHERE sandbox = ? AND created <= ? ORDER BY seq DESC";
        self.rows(sql, (sandbox, before), |row| {
            let (seq, id, ordinal, age, created, tree, machine, protected) = row.try_into()?;
            Ok(Owned { seq, id, ordinal, age, created, tree, machine, protected })
        })
    }

    /// What a sandbox is not charged for: where it started, its images, and what is pinned for all to use.
    fn free_roots(&self, sandbox: &str) -> Result<Vec<Hash>> {
        self.values(
            "WITH start AS (SELECT nodes.* FROM nodes JOIN sandboxes s ON nodes.id = s.base WHERE s.id = ?1)
             SELECT tree FROM start UNION SELECT machine FROM start WHERE machine NOT NULL
             UNION SELECT image FROM nodes WHERE sandbox = ?1
             UNION SELECT hash FROM pins WHERE owner NOT IN (SELECT id FROM sandboxes)",
            [sandbox],
        )
    }
}

/// Adds up the stored size of objects, counting each once.
struct Meter<'a> {
    store: &'a Store,
    seen: HashSet<Hash>,
    bytes: u64,
}

impl Meter<'_> {
    /// Counts all that `roots` lead to, or nothing if the sum would pass `limit`. Says which.
    fn add(&mut self, roots: impl IntoIterator<Item = Hash>, limit: u64) -> Result<bool> {
        let (mut new, mut bytes) = (HashSet::new(), self.bytes);
        self.store.follow(roots, |hash| {
            if (bytes > limit && !new.is_empty()) || self.seen.contains(&hash) || !new.insert(hash) {
                return Ok(false);
            }
            let at = self.store.location(hash)?;
            bytes += u64::from(at.length);
            Ok(!at.leaf)
        })?;
        let fits = bytes <= limit || new.is_empty();
        if fits {
            self.bytes = bytes;
            self.seen.extend(new);
        }
        Ok(fits)
    }
}

impl Store {
    /// Measures what a sandbox's nodes really use, and thins them, recent ones too, until
    /// [`Catalog::history_size`] is at most `target` or only protected nodes are left. Machine state goes first.
    /// It reads the directories of all those nodes. [`Store::gc`] then frees the disk.
    pub fn thin_to(&self, sandbox: &str, target: u64) -> Result<Collected> {
        let _lease = self.begin()?;
        let mut thinned = Collected::default();
        loop {
            let before = (thinned.nodes, thinned.machines);
            // When a side branch has gone, the node where it forked is no longer protected.
            if self.thin_once(sandbox, target, &mut thinned)? <= target
                || before == (thinned.nodes, thinned.machines)
            {
                return Ok(thinned);
            }
        }
    }

    /// Returns the measured size of what it kept.
    fn thin_once(&self, sandbox: &str, target: u64, thinned: &mut Collected) -> Result<u64> {
        let (nodes, free, (_, charged)) = self.read(|catalog| {
            Ok((
                catalog.owned(sandbox, i64::MAX)?,
                catalog.free_roots(sandbox)?,
                catalog.history_size(sandbox)?,
            ))
        })?;
        let mut meter = Meter { store: self, seen: HashSet::new(), bytes: 0 };
        meter.add(free, u64::MAX)?;
        meter.bytes = 0;
        let (protected, mut others): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| node.protected);
        meter.add(protected.iter().flat_map(|node| node.machine.into_iter().chain([node.tree])), u64::MAX)?;

        // First a node or two for each doubling of age, so that what is left still spans the history.
        others.sort_by_key(|node| node.age.max(1).ilog2().saturating_sub(node.ordinal.trailing_zeros()));
        let mut fitting = |roots: Vec<(NodeId, Hash)>| {
            let (mut kept, mut misses) = (HashSet::new(), 0);
            for (id, root) in roots {
                if meter.add([root], if misses < MAX_MISSES { target } else { 0 })? {
                    kept.insert(id);
                } else {
                    misses += 1;
                }
            }
            Result::<_>::Ok(kept)
        };
        let files = fitting(others.iter().map(|node| (node.id, node.tree)).collect())?;
        let machines = others.iter().filter(|_| files.len() == others.len());
        let machines = fitting(machines.filter_map(|node| Some((node.id, node.machine?))).collect())?;

        let judged: HashSet<_> = others.iter().map(|node| node.id).collect();
        self.write(|catalog| {
            let mut stale = false;
            for node in catalog.owned(sandbox, i64::MAX)?.iter().filter(|node| judged.contains(&node.id)) {
                match node.protected {
                    true => stale = true,
                    false => catalog.reduce(
                        node,
                        files.contains(&node.id),
                        machines.contains(&node.id),
                        thinned,
                    )?,
                }
            }
            // What was charged meanwhile stays. A node that became protected meanwhile is measured next time.
            let sql = "UPDATE usage SET bytes = ? + max(bytes - ?, 0), stale = ? WHERE sandbox = ?";
            catalog.run(sql, (meter.bytes, charged, stale, sandbox))
        })?;
        Ok(meter.bytes)
    }
}
