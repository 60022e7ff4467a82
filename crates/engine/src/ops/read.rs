//! Reads history. None of it starts a guest.

use std::io::{self, Write};

use marcot_api::{
    Cat, Changes, Code, Diff, Error, Export, FileInfo, FileKind, FileList, Log, Nodes, Result, Show, Shown,
    Text, Tree, twin,
};
use marcot_store::{Entry, Kind, Node, Special};

use super::describe::{MAX_ENTRIES, changes, guest_path, parent_tree, timestamp, tree_path};
use crate::Engine;
use crate::graft::below;
use crate::io::Events;

fn file_info(path: &[u8], entry: &Entry) -> FileInfo {
    let (kind, size) = match &entry.kind {
        Kind::Dir(_) => (FileKind::Directory, 0),
        Kind::File(blob) => (FileKind::File, blob.size),
        Kind::Special(Special::Symlink(target)) => (FileKind::Symlink, target.len() as u64),
        Kind::Special(Special::Char { .. }) => (FileKind::CharDevice, 0),
        Kind::Special(Special::Block { .. }) => (FileKind::BlockDevice, 0),
        Kind::Special(Special::Fifo) => (FileKind::Fifo, 0),
    };
    let (target, target_base64) = entry.target().map(|target| twin(target.to_vec())).unzip();
    let (meta, target_base64) = (&entry.meta, target_base64.flatten());
    let (mode, uid, gid, modified) = (meta.mode.into(), meta.uid, meta.gid, timestamp(meta.mtime));
    FileInfo { path: guest_path(path), kind, mode, uid, gid, size, modified, target, target_base64 }
}

impl Engine {
    pub(crate) fn node(&self, reference: &str) -> Result<Node> {
        self.store()?.read(|catalog| catalog.node(catalog.resolve(reference)?))
    }

    pub(crate) fn describe(&self, node: &Node) -> Result<marcot_api::Node> {
        self.store()?.read(|catalog| catalog.describe(node))
    }

    pub(super) fn log(&self, request: &Log) -> Result<Nodes> {
        let limit = request.limit.map(|limit| limit as usize);
        self.store()?.read(|catalog| {
            let nodes = match (request.reference.as_deref(), request.removed) {
                (name, true) => catalog.removed(name)?,
                (None, false) if request.all => catalog.all_nodes()?,
                (None, false) => {
                    return Err(
                        Error::invalid("name a sandbox, a tag or a node").hint("or use --all or --removed")
                    );
                }
                (Some(reference), false) if request.all => catalog.family(catalog.resolve(reference)?)?,
                (Some(reference), false) => catalog.ancestors(&[catalog.resolve(reference)?], limit)?,
            };
            let nodes = nodes.iter().take(limit.unwrap_or(usize::MAX)).map(|node| catalog.describe(node));
            Ok(Nodes { nodes: nodes.collect::<Result<_>>()? })
        })
    }

    pub(super) fn show(&self, request: &Show) -> Result<Shown> {
        let (store, node) = (self.store()?, self.node(&request.reference)?);
        let changes = changes(store, parent_tree(store, &node)?, node.tree, &[], request.patch)?;
        Ok(Shown { node: self.describe(&node)?, changes })
    }

    pub(super) fn diff(&self, request: &Diff) -> Result<Changes> {
        let (store, first) = (self.store()?, self.node(&request.from)?);
        let (from, to) = match &request.to {
            Some(second) => (first.tree, self.node(second)?.tree),
            None => (parent_tree(store, &first)?, first.tree),
        };
        // `/bin/ls` means `/usr/bin/ls` where `/bin` is a link.
        let through_links = |path: &Text| store.resolve(to, &path.0, false).ok();
        let paths: Vec<_> = request
            .paths
            .iter()
            .flat_map(|path| through_links(path).into_iter().chain([tree_path(&path.0)]))
            .collect();
        Ok(Changes { changes: changes(store, from, to, &paths, request.patch)? })
    }

    /// What a path leads to in a node, and its path without links.
    fn find(&self, reference: &str, path: &Text) -> Result<(Vec<u8>, Entry)> {
        let (store, tree) = (self.store()?, self.node(reference)?.tree);
        let real = store.resolve(tree, &path.0, true)?;
        let entry = store.lookup(tree, &real)?.ok_or_else(|| {
            Error::new(Code::NotFound, format!("there is no {path} in {reference}"))
                .hint(format!("`marcot tree {reference}:/DIR` lists a directory"))
        })?;
        Ok((real, entry))
    }

    pub(super) fn cat(&self, request: &Cat, events: &Events) -> Result<()> {
        let Cat { reference, path } = request;
        let Kind::File(blob) = self.find(reference, path)?.1.kind else {
            return Err(Error::invalid(format!("{path} is not a regular file in {reference}"))
                .hint(format!("`marcot tree {reference}:{path}` shows what it is")));
        };
        let mut out = events.writer();
        io::copy(&mut self.store()?.blob_reader(blob), &mut out)?;
        Ok(out.flush()?)
    }

    pub(super) fn tree(&self, request: &Tree) -> Result<FileList> {
        let (top, entry) = self.find(&request.reference, &request.path)?;
        let (mut entries, first) = (Vec::new(), u32::from(entry.is_dir()));
        let mut pending = vec![(top, entry, 0)];
        while let Some((path, entry, depth)) = pending.pop() {
            if entries.len() >= MAX_ENTRIES as usize {
                return Ok(FileList { entries, truncated: true });
            }
            entries.extend((depth >= first).then(|| file_info(&path, &entry)));
            if depth < request.depth.unwrap_or(1) {
                let children = self.store()?.children(&entry)?.into_iter().rev();
                pending.extend(children.map(|(name, child)| (below(&path, &name), child, depth + 1)));
            }
        }
        Ok(FileList { entries, truncated: false })
    }

    pub(super) fn export(&self, request: &Export, events: &Events) -> Result<()> {
        let mut out = events.writer();
        marcot_image::tar::export(self.store()?, self.node(&request.reference)?.tree, &mut out)?;
        Ok(out.flush()?)
    }
}
