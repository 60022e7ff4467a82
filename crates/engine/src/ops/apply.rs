//! What a sandbox has changed since its caller last took its work.
//!
//! That state is a tree which the sandbox pins. It pins it under the id of the node that was applied too, so that
//! a later fork goes on from there.

use std::io::{self, Write};

use marcot_api::{
    Code, Error, FileVersions, GitMode, ListUnapplied, MarkApplied, ReadTree, Result, Unapplied, WORKSPACE,
};
use marcot_store::{Editor, Entry, Kind, Meta, Node, NodeId, TreeId};

use super::describe::{guest_path, tree_path};
use crate::Engine;
use crate::graft::{named_tree, parents};
use crate::io::Events;
use crate::sandbox::Sandbox;

const APPLIED: &str = "applied";
/// The pin on a tree that stands for a live workspace.
const OFFERED: &str = "offered";
const MAX_FILES: usize = 2_000_000;

fn mode(entry: &Entry) -> Option<GitMode> {
    match entry.kind {
        Kind::File(_) if entry.meta.mode & 0o100 != 0 => Some(GitMode::Executable),
        Kind::File(_) => Some(GitMode::File),
        _ => entry.target().map(|_| GitMode::Symlink),
    }
}

impl Engine {
    /// What was last applied, or with `all` or if nothing was, the files of the first node.
    fn applied(&self, sandbox: &Sandbox, head: NodeId, all: bool) -> Result<TreeId> {
        self.store()?.read(|catalog| {
            let mark = |owner: &str, key: &str| {
                catalog.pinned(owner, key).map(|pins| pins.first().copied().filter(|_| !all))
            };
            let (mut found, mut node) = (mark(&sandbox.id, APPLIED)?, catalog.node(head)?);
            while found.is_none()
                && let Some(&parent) = node.parents.first()
            {
                found = mark(&node.sandbox, &format!("{APPLIED} {}", node.id))?;
                node = catalog.node(parent)?;
            }
            Ok(found.map_or(node.tree, TreeId))
        })
    }

    pub(super) async fn unapplied(&self, request: ListUnapplied, events: &Events) -> Result<Unapplied> {
        let sandbox = self.sandbox(&request.sandbox)?;
        let head = self.parent(&sandbox.name, false, events).await?.node;
        self.blocking(move |engine| engine.compare(&sandbox, &head, &request)).await
    }

    fn compare(&self, sandbox: &Sandbox, head: &Node, request: &ListUnapplied) -> Result<Unapplied> {
        let (batch, workspace) = (self.store()?.begin()?, tree_path(WORKSPACE.as_bytes()));
        let old = match &request.from {
            Some(reference) => self.node(reference)?.tree,
            None => self.applied(sandbox, head.id, request.all)?,
        };
        let mut new = head.tree;
        if let Some(tree) = &request.workspace {
            let mut editor = Editor::new(&batch, Some(new))?;
            editor.set(&workspace, batch.root(named_tree(&batch, tree)?)?)?;
            new = editor.finish()?;
            batch.commit(|catalog| catalog.pin(&sandbox.id, OFFERED, &[new.0]))?;
        }
        for (tree, whose) in [(new, &sandbox.name), (old, request.from.as_ref().unwrap_or(&sandbox.name))] {
            if !batch.lookup(tree, &workspace)?.is_some_and(|entry| entry.is_dir()) {
                return Err(Error::new(Code::NotFound, format!("{whose} has no directory {WORKSPACE}"))
                    .hint("--repo puts a repository there; if a command removed it, `marcot undo` brings it back"));
            }
        }
        let mut paths: Vec<_> = request.paths.iter().map(|path| tree_path(&path.0)).collect();
        paths.extend(paths.is_empty().then_some(workspace));
        let mut files = Vec::new();
        batch.diff_paths(old, new, &paths, |it| {
            let [old, new] =
                [&it.old, &it.new].map(|entry| entry.as_ref().and_then(|it| Some((mode(it)?, &it.kind))));
            if old != new {
                let [old, new] = [old, new].map(|version| version.map(|(mode, _)| mode));
                files.push(FileVersions { path: guest_path(&it.path), old, new });
            }
            if files.len() <= MAX_FILES {
                return Ok(());
            }
            Err(Error::new(Code::LimitExceeded, format!("over {MAX_FILES} files have changed"))
                .hint("name paths after `--`"))
        })?;
        Ok(Unapplied { node: head.id.to_string(), old: old.to_string(), new: new.to_string(), files })
    }

    pub(super) fn read_tree(&self, request: &ReadTree, events: &Events) -> Result<()> {
        let store = self.store()?;
        let (tree, mut out) = (named_tree(store, &request.tree)?, events.writer());
        for path in &request.paths {
            let entry = store.lookup(tree, &tree_path(&path.0))?;
            if let Some(Entry { kind: Kind::File(blob), .. }) = entry {
                out.write_all(&blob.size.to_be_bytes())?;
                io::copy(&mut store.blob_reader(blob), &mut out)?;
            } else if let Some(target) = entry.as_ref().and_then(Entry::target) {
                out.write_all(&[&(target.len() as u64).to_be_bytes(), target].concat())?;
            } else {
                return Err(Error::new(Code::NotFound, format!("the tree has no file {path}")));
            }
        }
        Ok(out.flush()?)
    }

    pub(super) fn mark_applied(&self, request: &MarkApplied) -> Result<()> {
        let (sandbox, batch) = (self.sandbox(&request.sandbox)?, self.store()?.begin()?);
        let (node, new) = (self.node(&request.node)?.id, named_tree(&batch, &request.tree)?);
        let mut editor = Editor::new(&batch, Some(self.applied(&sandbox, node, false)?))?;
        for path in request.paths.iter().map(|path| tree_path(&path.0)) {
            let Some(entry) = batch.lookup(new, &path)?.filter(|entry| !entry.is_dir()) else {
                editor.remove(&path)?;
                continue;
            };
            for parent in parents(&path) {
                editor.dir(parent, Meta::default())?;
            }
            editor.set(&path, entry)?;
        }
        let pins = [editor.finish()?.0];
        batch.commit(|catalog| {
            catalog.pin(&sandbox.id, APPLIED, &pins)?;
            catalog.pin(&sandbox.id, &format!("{APPLIED} {node}"), &pins)
        })
    }
}
