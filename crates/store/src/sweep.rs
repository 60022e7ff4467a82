//! The collector's steps, beside readers and writers that never wait for it.
//!
//! A writer relies on any object that it finds, reachable or not. So what is unreachable is first only doomed,
//! which makes new batches write it again. Once the batches that may have seen it undoomed have ended, and what
//! they published has been rescued, it can go.
//!
//! It is public so that a model can run these steps against every order of the writers'.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use marcot_api::{Code, Error, Result};

use crate::Hash;

/// An object in the index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listed {
    pub hash: Hash,
    pub leaf: bool,
    pub doomed: bool,
}

/// What the collector needs of a store. Writers may act between any two calls, and between the rows of one.
pub trait Heap {
    /// While it is on, commits note the roots that they add. Either way, the notes so far are dropped.
    fn set_collecting(&self, on: bool) -> Result<()>;
    /// The roots and all objects, at one moment.
    fn survey(&self) -> Result<(Vec<Hash>, Vec<Listed>)>;
    fn is_leaf(&self, hash: Hash) -> Result<bool>;
    /// Goes through what `roots` lead to. `enter` says of each object whether to read it for more.
    fn descend(&self, roots: Vec<Hash>, enter: impl FnMut(Hash) -> Result<bool>) -> Result<()>;
    fn set_doomed(&self, hashes: Vec<Hash>, doomed: bool) -> Result<()>;
    /// Says whether the batches that are live now have ended within `patience`.
    fn outwait(&self, patience: Duration) -> Result<bool>;
    fn fresh_roots(&self) -> Result<Vec<Hash>>;
    /// Takes those that are still doomed out of the index, and counts them.
    fn delete_doomed(&self, hashes: Vec<Hash>) -> Result<u64>;
}

/// Takes unreachable objects out of the index, and counts them. One caller at a time.
pub fn sweep(heap: &impl Heap, patience: Duration) -> Result<u64> {
    heap.set_collecting(true)?;
    let swept = doom_and_delete(heap, patience);
    heap.set_collecting(false)?;
    swept.map_err(|error| error.context("no object was collected"))
}

fn doom_and_delete(heap: &impl Heap, patience: Duration) -> Result<u64> {
    let (roots, objects) = heap.survey()?;
    let mut unreached: HashMap<_, _> = objects.iter().map(|object| (object.hash, object.leaf)).collect();
    let mut reached = HashSet::new();
    heap.descend(roots, |hash| {
        reached.insert(hash);
        Ok(unreached.remove(&hash) == Some(false))
    })?;
    let pardoned = objects.into_iter().filter(|object| object.doomed && reached.contains(&object.hash));
    heap.set_doomed(pardoned.map(|object| object.hash).collect(), false)?;
    if unreached.is_empty() {
        return Ok(0);
    }

    heap.set_doomed(unreached.keys().copied().collect(), true)?;
    if !heap.outwait(patience)? {
        return Err(Error::new(Code::Busy, "a long write to the store is under way")
            .hint("run `marcot gc` again when the pull, load or capture has ended"));
    }
    let mut rescued = Vec::new();
    heap.descend(heap.fresh_roots()?, |hash| {
        rescued.extend(unreached.remove(&hash).map(|_| hash));
        Ok(reached.insert(hash) && !heap.is_leaf(hash)?)
    })?;
    heap.set_doomed(rescued, false)?;
    heap.delete_doomed(unreached.into_keys().collect())
}
