//! Reading one tree.

use marcot_api::Result;

use super::page::Place;
use super::path::{self, Found};
use crate::codec::{Decoder, Encoder};
use crate::{Batch, ByteString, DirRef, Entry, Kind, Store, Totals, TreeId};

const ROOT_TAG: u8 = b'T';

impl Entry {
    pub(super) fn found<D>(&self, dir: impl FnOnce(DirRef) -> D) -> Found<D> {
        match (&self.kind, self.target()) {
            (Kind::Dir(below), _) => Found::Dir(dir(*below)),
            (_, Some(target)) => Found::Link(target.to_vec()),
            _ => Found::File,
        }
    }
}

impl Batch {
    pub(super) fn put_root(&self, root: &Entry) -> Result<TreeId> {
        let mut out = Encoder::default();
        out.number(ROOT_TAG);
        root.encode(&mut out);
        self.put(&out.0.refs, &out.0.payload).map(TreeId)
    }
}

impl Store {
    /// The root directory.
    pub fn root(&self, tree: TreeId) -> Result<Entry> {
        let object = self.get(tree.0)?;
        let mut input = Decoder::new(tree.0, &object);
        let tag: u8 = input.number()?;
        input.require(tag == ROOT_TAG)?;
        let root = Entry::decode(&mut input)?;
        input.require(root.is_dir())?;
        input.finish().map(|()| root)
    }

    /// Of all that is below the root. It reads one object.
    pub fn totals(&self, tree: TreeId) -> Result<Totals> {
        Ok(self.root(tree)?.below().totals)
    }

    /// By the bytes of their names. Only a directory has any.
    pub fn children(&self, entry: &Entry) -> Result<Vec<(ByteString, Entry)>> {
        let mut children = self.list(&entry.below(), Place::TOP)?;
        children.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok(children)
    }

    /// Follows no link.
    pub fn lookup(&self, tree: TreeId, path: &[u8]) -> Result<Option<Entry>> {
        self.descend(self.root(tree)?, &path::split(path)?)
    }

    pub(super) fn descend(&self, mut entry: Entry, names: &[&[u8]]) -> Result<Option<Entry>> {
        for name in names {
            let Some(child) = self.child(&entry.below(), name)? else { return Ok(None) };
            entry = child;
        }
        Ok(Some(entry))
    }

    /// Turns any path into one without `.`, `..` or links, as the kernel would inside this root. Its end need not
    /// exist. A link at the very end is followed only with `follow_last`.
    pub fn resolve(&self, tree: TreeId, path: &[u8], follow_last: bool) -> Result<Vec<u8>> {
        path::resolve(&self.root(tree)?.below(), path, follow_last, |dir, name| {
            Ok(self.child(dir, name)?.map_or(Found::Nothing, |entry| entry.found(|dir| dir)))
        })
    }

    /// Visits `under` and all below it, with whole paths: a directory first, then its children by name.
    pub fn walk(
        &self,
        tree: TreeId,
        under: &[u8],
        mut visit: impl FnMut(&[u8], &Entry) -> Result<()>,
    ) -> Result<()> {
        let top = self.lookup(tree, under)?.ok_or_else(|| path::not_found(under))?;
        visit(under, &top)?;
        let mut path = under.to_vec();
        let mut stack = vec![(path.len(), self.children(&top)?.into_iter())];
        while let Some((length, children)) = stack.last_mut() {
            let Some((name, entry)) = children.next() else {
                stack.pop();
                continue;
            };
            path.truncate(*length);
            path::push(&mut path, &name);
            visit(&path, &entry)?;
            if entry.is_dir() {
                stack.push((path.len(), self.children(&entry)?.into_iter()));
            }
        }
        Ok(())
    }
}
