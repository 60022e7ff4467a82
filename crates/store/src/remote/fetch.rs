//! Takes what is missing here from a remote, which is trusted with nothing.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use marcot_api::{Code, Error, Fetch, Result};

use super::{Places, Remote, at_once};
use crate::bundle::{BundledNode, Loaded, MAX_OBJECTS, Manifest, check_ratio};
use crate::object::MAX_RECORD;
use crate::{Batch, Hash, MAX_DEPTH, NodeId, Store, check_name, exceeded, to_usize};

/// Records this near to each other are read by one request, up to the second size.
const NEAR: u64 = 4 << 10;
const MAX_READ: u64 = 8 << 20;
/// The longest chain of references, each of which costs a request. The largest tree has room for four pages in
/// each directory of its deepest path.
const MAX_LEVELS: usize = 5 * MAX_DEPTH;

/// What has been read of a remote's deliveries.
#[derive(Default)]
struct Survey {
    nodes: HashMap<NodeId, BundledNode>,
    read: HashSet<Hash>,
    /// Deliveries that may hold objects, nearest first.
    basis: VecDeque<Hash>,
    /// Those whose indexes are not yet in `places`.
    packs: Vec<Hash>,
    indexed: HashSet<Hash>,
    places: Places,
}

impl Survey {
    fn read(&mut self, remote: &Remote, name: Hash) -> Result<()> {
        if self.read.insert(name) {
            let delivery = remote.delivery(name)?;
            for node in delivery.nodes {
                if self.nodes.get(&node.id).is_none_or(|known| known.machine.is_none()) {
                    self.nodes.insert(node.id, node);
                }
            }
            self.packs.extend(delivery.packs.into_iter().filter(|pack| self.indexed.insert(*pack)));
            self.basis.extend(delivery.basis);
        }
        Ok(())
    }

    /// Looks no further back than it has to.
    fn locate(&mut self, remote: &Remote, object: Hash) -> Result<(Hash, Range<u64>)> {
        loop {
            match self.places.get(&object) {
                Some((_, range)) if range.end - range.start > MAX_RECORD as u64 => {
                    return Err(remote.damaged(format_args!("object {object} is too long")));
                }
                Some(place) => return Ok(place.clone()),
                None if !self.packs.is_empty() => {
                    remote.read_indexes(std::mem::take(&mut self.packs), &mut self.places)?
                }
                None => {
                    let lacks = || remote.damaged(format_args!("it lacks object {object}"));
                    let next = self.basis.pop_front().ok_or_else(lacks)?;
                    self.read(remote, next)?;
                }
            }
        }
    }
}

impl Remote {
    fn blame(&self, error: Error) -> Error {
        if error.code == Code::Corrupt { self.damaged(error) } else { error }
    }

    /// The node, and whether `reference` is a tag.
    fn resolve(&self, reference: &str) -> Result<(NodeId, bool)> {
        check_name(reference).map_err(|error| {
            error.hint("fetch a tag, a pushed sandbox's name or the start of a node's id")
        })?;
        for dir in ["tags", "sandboxes"] {
            if let Some(node) = self.pointer(&format!("{dir}/{reference}"))? {
                return Ok((node, dir == "tags"));
            }
        }
        let found = self.shelf.list("nodes", &reference.to_ascii_lowercase())?;
        match found.iter().filter_map(|name| name.parse().ok()).collect::<Vec<_>>()[..] {
            [node] => Ok((node, false)),
            [] => {
                let names = [self.shelf.list("tags", "")?, self.shelf.list("sandboxes", "")?].concat();
                let hint = match &names[..names.len().min(20)] {
                    [] => "push it first".into(),
                    names => format!("among its names are: {}", names.join(", ")),
                };
                Err(Error::new(
                    Code::NotFound,
                    format!("{} has no tag, sandbox or node `{reference}`", self.name),
                )
                .hint(hint))
            }
            _ => {
                Err(Error::new(Code::Ambiguous, format!("more than one node's id starts with `{reference}`"))
                    .hint("give more of it"))
            }
        }
    }
}

impl Store {
    pub fn fetch_from(&self, remote: &Remote, request: &Fetch) -> Result<Loaded> {
        if request.references.is_empty() {
            return Err(Error::invalid("there is no node to fetch").hint("name a tag, a sandbox or a node"));
        }
        if !remote.is_made()? {
            return Err(Error::new(Code::NotFound, format!("nothing was ever pushed to {}", remote.name))
                .hint("check its name; `marcot push` makes a remote"));
        }
        let (batch, mut survey) = (self.begin()?, Survey::default());
        let mut manifest = Manifest { heads: Vec::new(), tags: Vec::new(), requires: Vec::new() };
        for reference in &request.references {
            let (node, is_tag) = remote.resolve(reference)?;
            manifest.heads.push(node);
            manifest.tags.extend(is_tag.then(|| (reference.clone(), node)));
        }
        let mut nodes = self.wanted(remote, &mut survey, &manifest.heads, request.shallow)?;
        let new = self.read(|catalog| {
            nodes.iter().map(|node| Ok(usize::from(!catalog.has_node(node.id)?))).sum::<Result<usize>>()
        })?;
        let untrusted = nodes.iter_mut().filter_map(|node| node.machine.take_if(|_| !request.trust_machine));
        let untrusted_machines = untrusted.count() as u64;
        let size = batch.take_objects(remote, &mut survey, &nodes)?;
        batch.verify(&nodes).map_err(|error| remote.blame(error))?;
        let info = manifest.info(new, size);
        batch.commit(|catalog| catalog.publish(&manifest, nodes, request.force))?;
        self.sync()?;
        Ok(Loaded { info, untrusted_machines })
    }

    /// The heads, and their ancestors back to those that are here with their own parents. Parents come first.
    fn wanted(
        &self,
        remote: &Remote,
        survey: &mut Survey,
        heads: &[NodeId],
        shallow: bool,
    ) -> Result<Vec<BundledNode>> {
        let (mut nodes, mut seen) = (Vec::new(), HashSet::new());
        let mut stack: Vec<(NodeId, Option<BundledNode>)> = heads.iter().map(|head| (*head, None)).collect();
        while let Some((id, entered)) = stack.pop() {
            if entered.is_some() || !seen.insert(id) {
                nodes.extend(entered);
                continue;
            }
            let is_head = heads.contains(&id);
            let is_whole =
                self.read(|catalog| Ok(catalog.has_node(id)? && !catalog.node(id)?.parents.is_empty()))?;
            if is_whole && !is_head {
                continue;
            }
            if (is_head || !survey.nodes.contains_key(&id))
                && let Some(name) = remote.delivery_of(id)?
            {
                survey.read(remote, name)?;
            }
            // A push that was cut off may not have said where each of its nodes is.
            while !survey.nodes.contains_key(&id) {
                let next = survey.basis.pop_front();
                survey
                    .read(remote, next.ok_or_else(|| remote.damaged(format_args!("it lacks node {id}")))?)?;
            }
            let node = survey.nodes.remove(&id).expect("it was just found");
            let parents = if shallow { Vec::new() } else { node.parents.clone() };
            stack.push((id, Some(node)));
            stack.extend(parents.into_iter().map(|parent| (parent, None)));
        }
        Ok(nodes)
    }
}

impl Batch {
    /// Takes the objects of `nodes` that are not here, a level at a time. Returns the bytes that it read.
    fn take_objects(&self, remote: &Remote, survey: &mut Survey, nodes: &[BundledNode]) -> Result<u64> {
        let roots = nodes.iter().flat_map(|node| [node.tree.0, node.image].into_iter().chain(node.machine));
        let (mut level, mut depth, mut seen) = (Vec::from_iter(roots), 0, HashSet::new());
        let [read, packed, unpacked] = [0; 3].map(AtomicU64::new);
        let add =
            |total: &AtomicU64, more: usize| total.fetch_add(more as u64, Ordering::Relaxed) + more as u64;
        while !level.is_empty() {
            depth += 1;
            if depth > MAX_LEVELS {
                return Err(exceeded(format!("{} has objects more than {MAX_LEVELS} deep", remote.name))
                    .hint("nothing was taken from it; no tree is that deep, so ask where it came from"));
            }
            let mut wanted = Vec::new();
            for object in level {
                if seen.insert(object) && !self.holds(object)? {
                    let (pack, range) = survey.locate(remote, object)?;
                    wanted.push((pack, range, object));
                }
            }
            if seen.len() > MAX_OBJECTS {
                return Err(exceeded("the nodes have too many objects").hint("fetch an earlier node first"));
            }
            wanted.sort_unstable_by_key(|(pack, range, _)| (*pack, range.start));
            let runs = wanted.chunk_by(|(pack, this, _), (other, next, _)| {
                pack == other
                    && next.start <= this.end + NEAR
                    && this.start / MAX_READ == next.start / MAX_READ
            });
            let refs = at_once(runs.collect(), |run| {
                let (pack, start, end) = (run[0].0, run[0].1.start, run[run.len() - 1].1.end);
                let bytes = remote.shelf.get(&format!("packs/{pack}"), Some(start..end))?.unwrap_or_default();
                remote.progress("Fetching from", add(&read, bytes.len()), None, false);
                let mut refs = Vec::new();
                for (_, range, hash) in run {
                    let record = bytes
                        .get(to_usize(range.start - start)..to_usize(range.end - start))
                        .unwrap_or_default();
                    let object = self.0.records.decode(record).filter(|object| object.hash() == *hash);
                    let object = object.ok_or_else(|| {
                        remote.damaged(format_args!("packs/{pack} is missing or has changed"))
                    })?;
                    check_ratio(&remote.name, add(&packed, record.len()), add(&unpacked, object.weight()))?;
                    self.put_record(*hash, record, object.refs.is_empty())?;
                    refs.extend(object.refs);
                }
                Ok(refs)
            })?;
            level = refs.concat();
            // A root says how large and how deep its tree is.
            for node in nodes.iter().take_while(|_| depth == 1) {
                self.root(node.tree).map_err(|error| remote.blame(error))?;
            }
        }
        let read = read.into_inner();
        remote.progress("Fetching from", read, Some(read), true);
        Ok(read)
    }
}
