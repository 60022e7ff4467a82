//! Making a bundle.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::Path;

use marcot_api::{BundleCreate, BundleInfo, Error, Result};

use super::frames::{FrameWriter, MACHINE_OBJECT, MANIFEST, NODE, OBJECT};
use super::{BundledNode, Manifest};
use crate::{Catalog, Hash, Node, NodeId, Store};

struct Selection {
    manifest: Manifest,
    /// Parents first.
    nodes: Vec<Node>,
    /// What the other side has.
    known: Vec<Hash>,
}

impl Store {
    /// Writes a bundle to `request.file`, which appears whole or not at all.
    pub fn bundle_create(&self, request: &BundleCreate) -> Result<BundleInfo> {
        let path = &request.file;
        let failed =
            |error: std::io::Error| Error::from(error).context(format!("writing {}", path.display()));
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return self.write_bundle(request, fs_err::OpenOptions::new().write(true).open(path)?);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(failed)?;
        let dir = path.parent().unwrap_or(Path::new("/"));
        let mut draft =
            tempfile::Builder::new().prefix(".marcot-bundle-").tempfile_in(dir).map_err(failed)?;
        let info = self.write_bundle(request, &mut draft)?;
        draft.as_file().sync_data().map_err(failed)?;
        draft.persist(&path).map_err(|error| failed(error.error))?;
        Ok(info)
    }

    /// As [`Store::bundle_create`], to `output` in place of `request.file`.
    pub fn write_bundle(&self, request: &BundleCreate, output: impl Write) -> Result<BundleInfo> {
        let _lease = self.begin()?;
        let Selection { manifest, nodes, known } = self.read(|catalog| catalog.select(request))?;
        let mut frames = FrameWriter::new(output)?;
        frames.json(MANIFEST, &manifest)?;
        let (count, mut files, mut machines) = (nodes.len(), Vec::new(), Vec::new());
        for Node { id, parents, tree, image, machine, facts, .. } in nodes {
            let machine = machine.filter(|_| request.machine);
            files.extend([tree.0, image]);
            machines.extend(machine);
            frames.json(NODE, &BundledNode { id, parents, tree, image, machine, facts })?;
        }
        let mut seen = HashSet::new();
        self.follow(known, |hash| Ok(seen.insert(hash) && !self.location(hash)?.leaf))?;
        for (tag, mut stack) in [(OBJECT, files), (MACHINE_OBJECT, machines)] {
            while let Some(hash) = stack.pop() {
                if seen.insert(hash) {
                    let (object, record) = self.fetch_record(hash)?;
                    frames.frame(tag, &record)?;
                    stack.extend(object.refs.into_iter().rev());
                }
            }
        }
        Ok(manifest.info(count, frames.finish()?))
    }
}

impl Catalog {
    fn select(&self, request: &BundleCreate) -> Result<Selection> {
        let resolve = |references: &[String]| -> Result<Vec<NodeId>> {
            references.iter().map(|reference| self.resolve(reference)).collect()
        };
        let (mut heads, have) = (resolve(&request.references)?, resolve(&request.have)?);
        if request.all {
            heads.extend(self.values::<NodeId>(
                "SELECT id FROM nodes WHERE expires IS NOT 0 AND seq NOT IN (SELECT parent FROM edges)
                 OR id IN (SELECT head FROM sandboxes UNION SELECT node FROM tags) ORDER BY seq DESC",
                (),
            )?);
        }
        let mut chosen = HashSet::new();
        heads.retain(|&head| chosen.insert(head));
        if heads.is_empty() {
            return Err(Error::invalid("there is no node to bundle").hint("name a sandbox, a tag or a node"));
        }
        let mut nodes = match request.shallow {
            true => heads.iter().map(|&head| self.node(head)).collect::<Result<_>>()?,
            false => self.ancestors(&heads, None)?,
        };
        let theirs: HashSet<_> = self.ancestors(&have, None)?.into_iter().map(|node| node.id).collect();
        nodes.retain(|node| !theirs.contains(&node.id));
        nodes.sort_unstable_by_key(|node| node.seq);
        chosen.extend(nodes.iter().map(|node| node.id));

        let tags = self.tags()?.into_iter().filter(|(_, node)| chosen.contains(node)).collect();
        let requires = BTreeSet::from_iter(
            have.iter().chain(heads.iter().filter(|head| theirs.contains(head))).copied(),
        );
        let mut known = Vec::new();
        for id in have {
            let node = self.node(id)?;
            known.extend([node.tree.0, node.image]);
        }
        Ok(Selection {
            manifest: Manifest { heads, tags, requires: requires.into_iter().collect() },
            nodes,
            known,
        })
    }
}
