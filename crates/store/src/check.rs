//! Finding damage, and recovering from power loss.

use std::collections::{BTreeMap, HashMap, HashSet};

use marcot_api::{Checked, Code, Damage, Error, Result};

use crate::catalog::ObjectRow;
use crate::collect::in_pack;
use crate::{Catalog, Hash, NodeId, Store, locked};

/// For each reachable object, those that refer to it.
struct Referrers(HashMap<Hash, Vec<Hash>>);

impl Referrers {
    /// It does not look past an object that cannot be read.
    fn find(store: &Store, roots: Vec<Hash>, objects: &HashMap<Hash, ObjectRow>) -> Result<Referrers> {
        let mut referrers: HashMap<_, _> = roots.iter().map(|&root| (root, Vec::new())).collect();
        let mut stack = roots;
        while let Some(hash) = stack.pop() {
            let Some(row) = objects.get(&hash).filter(|row| !row.at.leaf) else { continue };
            for child in store.read_sound(row)?.into_iter().flatten() {
                let referrers = referrers.entry(child).or_insert_with(|| {
                    stack.push(child);
                    Vec::new()
                });
                if referrers.last() != Some(&hash) {
                    referrers.push(hash);
                }
            }
        }
        Ok(Referrers(referrers))
    }

    /// These objects, and all that need them.
    fn needing(&self, mut stack: Vec<Hash>) -> HashSet<Hash> {
        let mut found = HashSet::new();
        while let Some(hash) = stack.pop() {
            if found.insert(hash) {
                stack.extend(self.0.get(&hash).into_iter().flatten());
            }
        }
        found
    }
}

/// A node's id, tree, image and machine state.
type NodeRoots = (NodeId, Hash, Hash, Option<Hash>);

impl Catalog {
    /// Newest first.
    fn node_roots(&self) -> Result<Vec<NodeRoots>> {
        self.rows("SELECT id, tree, image, machine FROM nodes ORDER BY seq DESC", (), |row| row.try_into())
    }

    /// Deletes a node whose files are lost. A sandbox that is at it goes back to its parent.
    fn forget_node(&self, id: NodeId) -> Result<()> {
        if let Some(&parent) = self.node(id)?.parents.first() {
            self.run("UPDATE sandboxes SET head = ? WHERE head = ?", (parent, id))?;
            self.run("UPDATE sandboxes SET base = ? WHERE base = ?", (parent, id))?;
        }
        for sandbox in self.values::<String>("SELECT id FROM sandboxes WHERE head = ?", [id])? {
            self.remove_sandbox(&sandbox, false)?;
        }
        self.run("UPDATE sandboxes SET base = head WHERE base = ?", [id])?;
        self.run("DELETE FROM tags WHERE node = ?", [id])?;
        self.delete_node(id)
    }
}

impl Store {
    /// Reads and verifies every object, and looks for those that are needed and not there. It deletes nothing.
    /// Afterwards, putting the content of a damaged object replaces it.
    pub fn fsck(&self) -> Result<Checked> {
        let _collector = self.exclude_collectors()?;
        locked(&self.0.packs).clear();
        let (roots, objects, nodes, images) = self.read(|catalog| {
            catalog.check_itself()?;
            Ok((catalog.roots()?, catalog.objects()?, catalog.node_roots()?, catalog.images()?))
        })?;
        let (mut problems, mut misjudged) = (BTreeMap::new(), Vec::new());
        for row in &objects {
            let sound = self.read_sound(row)?.is_some();
            if !sound {
                problems.insert(
                    row.hash,
                    format!("it is damaged, at byte {} of pack {}", row.at.offset, row.at.pack),
                );
            }
            if sound == row.damaged {
                misjudged.push(row.hash);
            }
        }
        let objects: HashMap<_, _> = objects.into_iter().map(|row| (row.hash, row)).collect();
        let referrers = Referrers::find(self, roots, &objects)?;
        let absent = referrers.0.keys().filter(|hash| !objects.contains_key(hash));
        problems.extend(absent.map(|&hash| (hash, "it is missing".to_owned())));

        if !misjudged.is_empty() || !problems.is_empty() {
            self.write(|catalog| {
                for hash in &misjudged {
                    let (row, sql) =
                        (objects[hash], "UPDATE objects SET damaged = ? WHERE hash = ? AND damaged = ?");
                    catalog.run(sql, (!row.damaged, hash, row.damaged))?;
                }
                // A memo would spare the very work that puts the content again.
                catalog.run("DELETE FROM memos WHERE ?", [!problems.is_empty()])
            })?;
        }
        let damage = problems.into_iter().map(|(hash, problem)| {
            let needing = referrers.needing(vec![hash]);
            let nodes = nodes.iter().filter(|(_, tree, image, machine)| {
                [tree, image].into_iter().chain(machine).any(|root| needing.contains(root))
            });
            let images = images.iter().filter(|image| needing.contains(&image.object));
            Damage {
                object: hash.to_string(),
                problem,
                nodes: nodes.map(|(id, ..)| id.to_string()).collect(),
                images: images.map(|image| image.names.first().unwrap_or(&image.id).clone()).collect(),
            }
        });
        Ok(Checked { objects: objects.len() as u64, nodes: nodes.len() as u64, damage: damage.collect() })
    }

    /// The object's references, if its record is sound.
    fn read_sound(&self, row: &ObjectRow) -> Result<Option<Vec<Hash>>> {
        Ok(self.read_verified(row.hash, row.at)?.map(|(object, _)| object.refs))
    }

    /// Runs once after each boot. The catalog may have reached the disk ahead of the packs, so this verifies the
    /// records that were not synced, and takes back every row that needs one that was lost.
    pub(crate) fn recover(&self) -> Result<()> {
        let mut packs = self.read(Catalog::packs)?;
        packs.retain(|pack| pack.durable < pack.size);
        if packs.is_empty() {
            return Ok(());
        }
        let (roots, objects) = self.read(|catalog| Ok((catalog.roots()?, catalog.objects()?)))?;
        let mut lost = Vec::new();
        for pack in packs {
            for row in
                in_pack(&objects, pack.id).iter().filter(|row| u64::from(row.at.offset) >= pack.durable)
            {
                if self.read_sound(row)?.is_none() {
                    lost.push(row.hash);
                }
            }
        }
        if !lost.is_empty() {
            let objects = objects.into_iter().map(|row| (row.hash, row)).collect();
            let broken = Referrers::find(self, roots, &objects)?.needing(lost.clone());
            self.write(|catalog| catalog.forget(&lost, &broken))?;
        }
        self.sync()
    }
}

impl Catalog {
    fn check_itself(&self) -> Result<()> {
        match self.value::<String>("PRAGMA integrity_check(1)", ())? {
            Some(problem) if problem != "ok" => Err(Error::new(
                Code::Corrupt,
                format!("the store's catalog is damaged: {problem}"),
            )
            .hint(
                "restore MARCOT_HOME from a backup, or bundle what can be read and load it into a new one",
            )),
            _ => Ok(()),
        }
    }

    fn forget(&self, lost: &[Hash], broken: &HashSet<Hash>) -> Result<()> {
        for hash in lost {
            self.run("DELETE FROM objects WHERE hash = ?", [hash])?;
        }
        for (id, tree, image, machine) in self.node_roots()? {
            if broken.contains(&tree) || broken.contains(&image) {
                self.forget_node(id)?;
            } else if machine.is_some_and(|machine| broken.contains(&machine)) {
                self.set_machine(id, None)?;
            }
        }
        for image in self.images()?.iter().filter(|image| broken.contains(&image.object)) {
            self.remove_image(&image.id)?;
        }
        let pins: Vec<(String, String, Hash)> =
            self.rows("SELECT owner, key, hash FROM pins", (), |row| row.try_into())?;
        for (owner, key, _) in pins.iter().filter(|(.., hash)| broken.contains(hash)) {
            self.unpin(owner, key)?;
        }
        self.run("DELETE FROM memos", ()).map(drop)
    }
}
