//! Loading a bundle, which may have come from anybody.

use std::collections::HashSet;
use std::io::Read;

use marcot_api::{BundleLoad, Code, Error, Result, Timestamp};
use serde::de::DeserializeOwned;

use super::frames::{FrameReader, MACHINE_OBJECT, MANIFEST, NODE, OBJECT, damaged};
use super::{BundledNode, Loaded, Manifest};
use crate::catalog::GRACE_SECONDS;
use crate::{Batch, Catalog, NewNode, NodeId, Store, exceeded};

/// The most bytes in the records of a bundle's nodes, which are held in memory.
pub(crate) const MAX_NODE_BYTES: usize = 256 << 20;
pub(crate) const MAX_OBJECTS: usize = 1 << 24;
/// Objects may unpack to this many times their packed size, and `SLACK` more. Chunks of zeros come near.
const MAX_RATIO: u64 = 8192;
const SLACK: u64 = 256 << 20;

/// Refuses a decompression bomb.
pub(crate) fn check_ratio(what: &str, packed: u64, unpacked: u64) -> Result<()> {
    if unpacked <= packed.saturating_mul(MAX_RATIO).saturating_add(SLACK) {
        return Ok(());
    }
    Err(exceeded(format!("{what} unpacks to more than {MAX_RATIO} times its size"))
        .hint("nothing was taken from it; marcot writes no such thing, so ask where it came from"))
}

impl Store {
    /// Loads all of `request.file`, or nothing, and syncs.
    pub fn bundle_load(&self, request: &BundleLoad) -> Result<Loaded> {
        self.read_bundle(request, fs_err::File::open(&request.file)?)
    }

    /// As [`Store::bundle_load`], from `input` in place of `request.file`.
    pub fn read_bundle(&self, request: &BundleLoad, input: impl Read) -> Result<Loaded> {
        let (mut frames, batch) = (FrameReader::new(input)?, self.begin()?);
        let manifest: Manifest = match frames.next()? {
            Some((MANIFEST, body)) => parse(&body)?,
            _ => return Err(damaged("it has no manifest")),
        };
        let (mut nodes, mut node_bytes) = (Vec::<BundledNode>::new(), 0);
        let (mut objects, mut unpacked) = (0, 0);
        while let Some((tag, body)) = frames.next()? {
            match tag {
                NODE => {
                    node_bytes += body.len();
                    nodes.push(parse(&body)?);
                }
                MACHINE_OBJECT if !request.trust_machine => {}
                OBJECT | MACHINE_OBJECT => {
                    let object = self
                        .0
                        .records
                        .decode(&body)
                        .ok_or_else(|| damaged("an object cannot be unpacked"))?;
                    (objects, unpacked) = (objects + 1, unpacked + object.weight() as u64);
                    let hash = object.hash();
                    if !batch.holds(hash)? {
                        batch.put_record(hash, &body, object.refs.is_empty())?;
                    }
                }
                _ => return Err(damaged("it has a frame of an unknown kind")),
            }
            if node_bytes > MAX_NODE_BYTES || objects > MAX_OBJECTS {
                return Err(
                    exceeded("the bundle has too many nodes or objects").hint("split it, with --have")
                );
            }
            check_ratio("the bundle", frames.position(), unpacked)?;
        }
        let untrusted = nodes.iter_mut().filter_map(|node| node.machine.take_if(|_| !request.trust_machine));
        let untrusted_machines = untrusted.count() as u64;

        self.read(|catalog| catalog.require(&manifest.requires))?;
        batch.verify(&nodes).map_err(|error| match error.code {
            Code::Corrupt => damaged(error),
            _ => error,
        })?;
        let info = manifest.info(nodes.len(), frames.position());
        batch.commit(|catalog| catalog.publish(&manifest, nodes, request.force))?;
        self.sync()?;
        Ok(Loaded { info, untrusted_machines })
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(damaged)
}

impl Batch {
    pub(crate) fn verify(&self, nodes: &[BundledNode]) -> Result<()> {
        let mut seen = HashSet::new();
        let roots = nodes.iter().flat_map(|node| [node.tree.0, node.image].into_iter().chain(node.machine));
        self.follow(roots, |hash| {
            if !seen.insert(hash) {
                Ok(false)
            } else if self.holds(hash)? {
                Ok(!self.location(hash)?.leaf)
            } else {
                Err(Error::new(Code::Corrupt, format!("it lacks object {hash}")))
            }
        })?;
        self.verify_trees(nodes.iter().map(|node| node.tree))
    }
}

impl Catalog {
    fn present(&self, nodes: &[NodeId]) -> Result<Vec<NodeId>> {
        nodes.iter().filter_map(|&id| self.has_node(id).map(|has| has.then_some(id)).transpose()).collect()
    }

    fn require(&self, nodes: &[NodeId]) -> Result<()> {
        let present = HashSet::<_>::from_iter(self.present(nodes)?);
        let absent: Vec<_> =
            nodes.iter().filter(|id| !present.contains(id)).take(100).map(NodeId::to_string).collect();
        if absent.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            Code::NotFound,
            format!("the bundle builds on nodes that are not here: {}", absent.join(", ")),
        )
        .hint("first load a bundle that has them, or make this one again without --have"))
    }

    pub(crate) fn publish(&self, manifest: &Manifest, nodes: Vec<BundledNode>, force: bool) -> Result<()> {
        let expires = Timestamp::now().as_second() + GRACE_SECONDS;
        for BundledNode { id, parents, tree, image, machine, facts } in nodes {
            let parents = self.present(&parents)?;
            if !self.has_node(id)? {
                self.insert_node(
                    id,
                    NewNode { parents, tree, image, machine, sandbox: String::new(), facts },
                )?;
                self.run("UPDATE nodes SET expires = ? WHERE id = ?", (expires, id))?;
                continue;
            }
            let ours = self.node(id)?;
            if (ours.tree, ours.image) != (tree, image) {
                return Err(Error::new(
                    Code::Conflict,
                    format!("node {id} comes with other files than it has here"),
                ));
            }
            if ours.machine.is_none() && machine.is_some() {
                self.set_machine(id, machine)?;
            }
            self.attach(id, parents)?;
            self.run(
                "UPDATE nodes SET expires = max(expires, ?) WHERE id = ? AND expires NOT NULL",
                (expires, id),
            )?;
        }
        self.require(&manifest.heads)?;
        manifest.tags.iter().try_for_each(|(name, node)| self.set_tag(name, *node, force))
    }
}
