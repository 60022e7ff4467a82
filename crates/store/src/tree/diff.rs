//! Comparing two trees, at the cost of what differs.

use marcot_api::{ChangeKind, Result};

use super::page::Place;
use super::path;
use crate::{ByteString, Entry, Kind, Meta, Store, Totals, TreeId};

/// A path that was added, removed or modified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

impl Difference {
    pub fn kind(&self) -> ChangeKind {
        match (&self.old, &self.new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Removed,
            _ => ChangeKind::Modified,
        }
    }
}

/// How a comparison goes on after a path.
pub(super) enum Next {
    Descend,
    Skip,
    Stop,
}

pub(super) fn same_but_mtime(a: &Meta, b: &Meta) -> bool {
    (a.mode, a.uid, a.gid, &a.xattrs) == (b.mode, b.uid, b.gid, &b.xattrs)
}

/// Whether users are told that the path itself changed.
fn is_change(old: Option<&Entry>, new: Option<&Entry>) -> bool {
    match (old, new) {
        (Some(old), Some(new)) if old.is_dir() && new.is_dir() => !same_but_mtime(&old.meta, &new.meta),
        (Some(old), Some(new)) => old.kind != new.kind || old.meta != new.meta,
        _ => true,
    }
}

impl Store {
    /// Visits each path, from the root on, whose entries differ in any way: a directory first, then its children
    /// by name. Says whether it got to the end.
    pub(super) fn compare(
        &self,
        old: Option<Entry>,
        new: Option<Entry>,
        mut visit: impl FnMut(&[u8], Option<&Entry>, Option<&Entry>) -> Result<Next>,
    ) -> Result<bool> {
        let mut path = Vec::new();
        let mut stack = vec![(0, Vec::from_iter((old != new).then(|| (ByteString::new(), old, new))))];
        while let Some((length, changed)) = stack.last_mut() {
            let Some((name, old, new)) = changed.pop() else {
                stack.pop();
                continue;
            };
            path.truncate(*length);
            path::push(&mut path, &name);
            match visit(&path, old.as_ref(), new.as_ref())? {
                Next::Descend => {
                    let [old, new] =
                        [old, new].map(|entry| entry.map(|entry| entry.below()).unwrap_or_default());
                    let mut changed = Vec::new();
                    self.changed(&old, &new, Place::TOP, &mut changed)?;
                    changed.sort_unstable_by(|a, b| b.0.cmp(&a.0));
                    stack.push((path.len(), changed));
                }
                Next::Skip => {}
                Next::Stop => return Ok(false),
            }
        }
        Ok(true)
    }

    pub(super) fn compare_trees(
        &self,
        from: TreeId,
        to: TreeId,
        visit: impl FnMut(&[u8], Option<&Entry>, Option<&Entry>) -> Result<Next>,
    ) -> Result<bool> {
        if from == to {
            return Ok(true);
        }
        self.compare(Some(self.root(from)?), Some(self.root(to)?), visit)
    }

    /// Visits every path that differs, a directory before its children. A directory's mtime and a file's link id
    /// make no difference.
    pub fn diff(&self, from: TreeId, to: TreeId, visit: impl FnMut(Difference) -> Result<()>) -> Result<()> {
        self.diff_paths(from, to, &[b""], visit)
    }

    /// As [`Store::diff`], at or below `paths`, without reading other subtrees. No paths means all.
    pub fn diff_paths(
        &self,
        from: TreeId,
        to: TreeId,
        paths: &[impl AsRef<[u8]>],
        mut visit: impl FnMut(Difference) -> Result<()>,
    ) -> Result<()> {
        self.compare_trees(from, to, |path, old, new| {
            let mut filters = paths.iter().map(AsRef::as_ref);
            if !paths.is_empty() && !filters.clone().any(|filter| path::is_within(path, filter)) {
                let leads_there = filters.any(|filter| path::is_within(filter, path));
                return Ok(if leads_there { Next::Descend } else { Next::Skip });
            }
            if is_change(old, new) {
                visit(Difference { path: path.to_vec(), old: old.cloned(), new: new.cloned() })?;
            }
            Ok(Next::Descend)
        })
        .map(drop)
    }

    /// Whether [`Store::diff`] would find anything.
    pub fn differs(&self, from: TreeId, to: TreeId) -> Result<bool> {
        let same = self.compare_trees(from, to, |_, old, new| {
            Ok(if is_change(old, new) { Next::Stop } else { Next::Descend })
        })?;
        Ok(!same)
    }

    /// The number of paths that [`Store::diff`] would find, and the bytes that would have to be written. It does
    /// not look into a directory that only one tree has.
    pub fn distance(&self, from: TreeId, to: TreeId) -> Result<Totals> {
        let mut distance = Totals::default();
        self.compare_trees(from, to, |_, old, new| {
            distance.entries += u64::from(is_change(old, new));
            if old.is_some_and(Entry::is_dir) && new.is_some_and(Entry::is_dir) {
                return Ok(Next::Descend);
            }
            distance.entries += old.map_or(0, |old| old.below().totals.entries);
            match new.map(|new| &new.kind).filter(|&new| old.is_none_or(|old| old.kind != *new)) {
                Some(Kind::Dir(dir)) => distance += dir.totals,
                Some(Kind::File(blob)) => distance.bytes += blob.data,
                _ => {}
            }
            Ok(Next::Skip)
        })?;
        Ok(distance)
    }
}
