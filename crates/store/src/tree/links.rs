//! Finding the names of an inode.

use std::collections::{HashMap, HashSet};

use marcot_api::Result;

use super::diff::Next;
use super::page::Place;
use super::path;
use crate::{DirRef, Entry, Store, exceeded};

/// Moving a directory of hard links far down makes all their paths long at no cost to a guest.
const MAX_PATH_MEMORY: usize = 256 << 20;

/// Counts the paths of hard links that are held in memory.
#[derive(Default)]
pub(super) struct PathBudget(usize);

impl PathBudget {
    pub fn spend(&mut self, path: &[u8]) -> Result<()> {
        self.0 += path.len() + 64;
        if self.0 > MAX_PATH_MEMORY {
            return Err(exceeded("too many hard links changed at once")
                .hint("remove some of them, or leave them out with --ignore"));
        }
        Ok(())
    }
}

impl Store {
    /// Visits, in no order, the entries below `dir` that have a link id. It leaves out the pages whose filter of
    /// link ids is not `wanted`.
    pub(super) fn visit_linked(
        &self,
        dir: DirRef,
        wanted: impl Fn(u128) -> bool,
        mut visit: impl FnMut(&[u8], &Entry) -> Result<()>,
    ) -> Result<()> {
        let wanted = |dir: &DirRef| dir.links != 0 && wanted(dir.links);
        let (mut path, mut stack) = (Vec::new(), vec![(0, Vec::new(), dir)]);
        while let Some((length, name, dir)) = stack.pop() {
            path.truncate(length);
            path::push(&mut path, &name);
            let (length, mut outcome) = (path.len(), Ok(()));
            self.scan(&dir, Place::TOP, &wanted, &mut |name, entry| {
                if entry.link.is_some() && outcome.is_ok() {
                    path.truncate(length);
                    path::push(&mut path, name);
                    outcome = visit(&path, entry);
                } else if wanted(&entry.below()) {
                    stack.push((length, name.to_vec(), entry.below()));
                }
            })?;
            outcome?;
        }
        Ok(())
    }

    /// The paths, in order, of each of these inodes that is below `root`.
    pub(super) fn names_of<'a>(
        &self,
        root: &Entry,
        inodes: impl IntoIterator<Item = &'a Entry>,
    ) -> Result<HashMap<&'a Entry, Vec<Vec<u8>>>> {
        let inodes: HashSet<&Entry> = inodes.into_iter().collect();
        let bits: HashSet<u128> = inodes.iter().filter_map(|inode| Some(inode.link?.bits())).collect();
        let (mut names, mut budget) = (HashMap::<_, Vec<_>>::new(), PathBudget::default());
        self.visit_linked(
            root.below(),
            |filter| bits.iter().any(|bits| bits & !filter == 0),
            |path, entry| {
                if let Some(&inode) = inodes.get(entry) {
                    budget.spend(path)?;
                    names.entry(inode).or_default().push(path.to_vec());
                }
                Ok(())
            },
        )?;
        names.values_mut().for_each(|paths| paths.sort_unstable());
        Ok(names)
    }

    /// Whether two roots are the same files with the same hard links, whatever ids those have.
    pub(super) fn same_but_link_ids(&self, a: &Entry, b: &Entry) -> Result<bool> {
        let (mut relabelled, mut budget) = (Vec::new(), PathBudget::default());
        let same = self.compare(Some(a.clone()), Some(b.clone()), |path, old, new| {
            Ok(match (old, new) {
                (Some(old), Some(new)) if old.meta != new.meta => Next::Stop,
                (Some(old), Some(new)) if old.is_dir() && new.is_dir() => Next::Descend,
                (Some(old), Some(new)) if old.kind == new.kind => {
                    budget.spend(path)?;
                    relabelled.push((path.to_vec(), old.clone(), new.clone()));
                    Next::Skip
                }
                _ => Next::Stop,
            })
        })?;
        if !same {
            return Ok(false);
        }
        let before = self.names_of(a, relabelled.iter().map(|(_, old, _)| old))?;
        let after = self.names_of(b, relabelled.iter().map(|(_, _, new)| new))?;
        let mut checked = HashSet::new();
        Ok(relabelled.iter().all(|(path, old, new)| {
            let alone = std::slice::from_ref(path);
            !checked.insert((old, new))
                || before.get(old).map_or(alone, Vec::as_slice) == after.get(new).map_or(alone, Vec::as_slice)
        }))
    }
}
