//! Making a tree from another, at the cost of what changes.

use std::collections::{BTreeMap, HashMap};
use std::io;

use marcot_api::{Error, Result};
use marcot_protocol::edit::{Edit, Origin, Sink};

use super::page::Place;
use super::path::{self, Found, brief};
use super::{MAX_DEPTH, MAX_ENTRIES};
use crate::id::short_hash;
use crate::{Batch, BlobWriter, ByteString, DirRef, Entry, Kind, LinkId, Meta, Totals, TreeId, exceeded};

/// Changes are written out when they take this much memory.
const MAX_UNWRITTEN: usize = 16 << 20;
/// The most memory for inodes whose other names have yet to be changed.
const MAX_CHANGED_INODES: usize = 128 << 20;
const MAX_EDITS: u64 = 4 * MAX_ENTRIES;
/// Grafts move what is there. This is how much they may copy besides.
const GRAFT_SLACK: Totals = Totals { entries: 1 << 16, bytes: 1 << 30 };

/// Takes edits, also from a hostile guest, and gives the tree that they lead to. The same edits give the same
/// tree, and edits that change nothing give the base.
///
/// Paths follow no link, and a path's parent must be a directory by the time it is named. A file that is being
/// written appears with the next edit or call.
pub struct Editor {
    batch: Batch,
    base: Option<TreeId>,
    lower: Option<TreeId>,
    /// The directories with unwritten changes. The root is first, and each comes after its parent.
    open: Vec<OpenDir>,
    unwritten: usize,
    /// What has become of inodes that may have other names. Directories keep the old entry until the end, when
    /// one search finds all of those names.
    inodes: HashMap<Entry, Entry>,
    inodes_weight: usize,
    file: Option<Box<OpenFile>>,
    /// What has been put into the tree other than by grafts.
    supplied: Totals,
    links_made: u64,
    edits: u64,
}

struct OpenDir {
    meta: Meta,
    written: DirRef,
    changes: BTreeMap<ByteString, Slot>,
}

#[derive(Clone)]
enum Slot {
    Empty,
    Entry(Box<Entry>),
    Open(usize),
}

struct OpenFile {
    path: ByteString,
    meta: Meta,
    rewrite: bool,
    content: BlobWriter,
}

impl From<Option<Entry>> for Slot {
    fn from(entry: Option<Entry>) -> Slot {
        entry.map_or(Slot::Empty, |entry| Slot::Entry(Box::new(entry)))
    }
}

impl From<Entry> for OpenDir {
    fn from(entry: Entry) -> OpenDir {
        OpenDir { written: entry.below(), meta: entry.meta, changes: BTreeMap::new() }
    }
}

/// Stands for the children of a directory that has unwritten changes.
fn unwritten() -> DirRef {
    DirRef { children: u64::MAX, ..DirRef::default() }
}

impl Editor {
    /// Without a base it starts from an empty root of mode 755.
    pub fn new(batch: &Batch, base: Option<TreeId>) -> Result<Editor> {
        let empty = || Ok(Entry::dir(Meta { mode: 0o755, ..Meta::default() }));
        let root = base.map_or_else(empty, |base| batch.root(base))?;
        Ok(Editor {
            batch: batch.clone(),
            base,
            lower: None,
            open: vec![root.into()],
            unwritten: 0,
            inodes: HashMap::new(),
            inodes_weight: 0,
            file: None,
            supplied: Totals::default(),
            links_made: 0,
            edits: 0,
        })
    }

    /// Sets the tree that [`Origin::Lower`] means.
    pub fn with_lower(mut self, lower: TreeId) -> Editor {
        self.lower = Some(lower);
        self
    }

    /// What is at `path` now. The `DirRef` of a directory that has been changed inside is a stand-in, which can
    /// only be `set` back at the same path; [`Editor::children`] lists such a directory.
    pub fn get(&mut self, path: &[u8]) -> Result<Option<Entry>> {
        self.end_file()?;
        Ok(self.entry(self.find(path)?))
    }

    /// By name. Only a directory has any.
    pub fn children(&mut self, path: &[u8]) -> Result<Vec<(ByteString, Entry)>> {
        self.end_file()?;
        let (written, changes) = match self.find(path)? {
            Slot::Empty => return Ok(Vec::new()),
            Slot::Entry(entry) => (entry.below(), BTreeMap::new()),
            Slot::Open(index) => (self.open[index].written, self.open[index].changes.clone()),
        };
        let written = self.batch.list(&written, Place::TOP)?.into_iter();
        let mut slots: BTreeMap<_, Slot> = written.map(|(name, entry)| (name, Some(entry).into())).collect();
        slots.extend(changes);
        Ok(slots.into_iter().filter_map(|(name, slot)| Some((name, self.entry(slot)?))).collect())
    }

    /// As [`Store::resolve`](crate::Store::resolve), in the tree as it is now.
    pub fn resolve(&mut self, path: &[u8], follow_last: bool) -> Result<Vec<u8>> {
        self.end_file()?;
        path::resolve(&Slot::Open(0), path, follow_last, |dir, name| {
            Ok(match self.step(dir, name)? {
                Slot::Empty => Found::Nothing,
                Slot::Entry(entry) => entry.found(|_| Slot::Entry(entry.clone())),
                open => Found::Dir(open),
            })
        })
    }

    /// Puts `entry`, with all below it, in place of whatever is there.
    pub fn set(&mut self, path: &[u8], entry: Entry) -> Result<()> {
        self.end_file()?;
        if entry.kind == Kind::Dir(unwritten()) {
            return self.dir(path, entry.meta);
        }
        self.supplied += entry.totals();
        self.place(path, Some(entry))
    }

    /// Makes a directory in place of anything else. One that is there keeps its children.
    pub fn dir(&mut self, path: &[u8], meta: Meta) -> Result<()> {
        self.end_file()?;
        let mut entry = Entry::dir(meta);
        match self.find(path)? {
            Slot::Open(index) => {
                entry.check().map_err(|error| error.context(brief(path)))?;
                self.unwritten += entry.weight();
                self.open[index].meta = entry.meta;
                return self.bound_memory();
            }
            Slot::Entry(old) if old.is_dir() => entry.kind = old.kind,
            _ => self.supplied += entry.totals(),
        }
        self.place(path, Some(entry))
    }

    /// Removes whatever is there, with all below it.
    pub fn remove(&mut self, path: &[u8]) -> Result<()> {
        self.end_file()?;
        match self.find(path)? {
            Slot::Empty => Ok(()),
            _ => self.place(path, None),
        }
    }

    /// Puts a hard link to `to` in place of whatever is there.
    pub fn link(&mut self, path: &[u8], to: &[u8]) -> Result<()> {
        self.end_file()?;
        let mut entry = match self.find(to)? {
            Slot::Empty => return Err(path::not_found(to).context(format!("linking {}", brief(path)))),
            Slot::Entry(entry) if !entry.is_dir() => *entry,
            _ => return Err(Error::invalid(format!("{} is a hard link to a directory", brief(path)))),
        };
        if entry.link.is_none() && path != to {
            // No other editor that led to the base had this base, so the id is new to the tree.
            let base = self.base.map(|base| base.0).unwrap_or_default();
            self.links_made += 1;
            entry.link =
                Some(LinkId(short_hash(&[base.as_bytes(), &self.links_made.to_le_bytes()[..], to].concat())));
            self.place(to, Some(entry.clone()))?;
        }
        self.set(path, entry)
    }

    pub fn finish(mut self) -> Result<TreeId> {
        self.end_file()?;
        let mut root = self.write()?;
        let mut allowed = self.supplied;
        allowed += GRAFT_SLACK;
        for tree in self.base.into_iter().chain(self.lower) {
            allowed += self.batch.totals(tree)?;
        }
        let totals = root.below().totals;
        if totals.entries > allowed.entries || totals.bytes > allowed.bytes {
            return Err(exceeded("the guest reports more moved files than it had"));
        }
        let inodes = std::mem::take(&mut self.inodes);
        if !inodes.is_empty() {
            let names = self.batch.names_of(&root, inodes.keys())?;
            for (path, old) in
                names.iter().flat_map(|(&old, paths)| paths.iter().map(move |path| (path, old)))
            {
                self.place(path, Some(inodes[old].clone()))?;
            }
            root = self.write()?;
        }
        match self.base {
            Some(base) if self.batch.same_but_link_ids(&self.batch.root(base)?, &root)? => Ok(base),
            _ => self.batch.put_root(&root),
        }
    }

    fn apply(&mut self, edit: Edit) -> Result<()> {
        self.edits += 1;
        if self.edits > MAX_EDITS {
            return Err(exceeded(format!("more than {MAX_EDITS} changes at once")));
        }
        match edit {
            Edit::Remove { path } => self.remove(&path),
            Edit::Dir { path, meta } => self.dir(&path, meta),
            Edit::File { path, meta } => self.begin_file(path, meta, false),
            Edit::Rewrite { path, meta } => self.begin_file(path, meta, true),
            Edit::Hole(length) => self.content()?.hole(length),
            Edit::Special { path, special, meta } => self.set(&path, Entry::special(meta, special)),
            Edit::Touch { path, meta } => match self.get(&path)? {
                None => Err(path::not_found(&path)),
                Some(entry) if entry.is_dir() => self.dir(&path, meta),
                Some(entry) => self.change_inode(&path, Entry { meta, ..entry }),
            },
            Edit::Link { path, to } => self.link(&path, &to),
            Edit::Graft { path, origin, source } => {
                self.end_file()?;
                let tree = match origin {
                    Origin::Lower => self.lower,
                    Origin::Previous => self.base,
                };
                let entry = tree.map_or(Ok(None), |tree| self.batch.lookup(tree, &source))?;
                let missing = || path::not_found(&source).context(format!("moving to {}", brief(&path)));
                self.place(&path, Some(entry.ok_or_else(missing)?))
            }
        }
    }

    fn begin_file(&mut self, path: ByteString, meta: Meta, rewrite: bool) -> Result<()> {
        self.end_file()?;
        path::split(&path)?;
        self.file = Some(Box::new(OpenFile { path, meta, rewrite, content: self.batch.blob_writer() }));
        Ok(())
    }

    fn content(&mut self) -> Result<&mut BlobWriter> {
        self.file
            .as_mut()
            .map(|file| &mut file.content)
            .ok_or_else(|| Error::invalid("content that is in no file"))
    }

    fn end_file(&mut self) -> Result<()> {
        let Some(file) = self.file.take() else { return Ok(()) };
        let entry = Entry::file(file.meta, file.content.finish()?);
        if file.rewrite
            && let Some(Entry { kind: Kind::File(_), link, .. }) = self.get(&file.path)?
        {
            self.supplied += entry.totals();
            return self.change_inode(&file.path, Entry { link, ..entry });
        }
        self.set(&file.path, entry)
    }

    /// Changes what is at `path` under all of its names.
    fn change_inode(&mut self, path: &[u8], new: Entry) -> Result<()> {
        let old = match self.find(path)? {
            Slot::Entry(old) if old.link.is_some() => *old,
            _ => return self.place(path, Some(new)),
        };
        new.check().map_err(|error| error.context(brief(path)))?;
        if old == new {
            self.inodes.remove(&old);
            return Ok(());
        }
        self.inodes_weight += old.weight() + new.weight();
        if self.inodes_weight > MAX_CHANGED_INODES {
            return Err(exceeded("too many files with hard links changed at once"));
        }
        self.inodes.insert(old, new);
        Ok(())
    }

    fn entry(&self, slot: Slot) -> Option<Entry> {
        match slot {
            Slot::Empty => None,
            Slot::Entry(entry) => {
                Some(entry.link.and_then(|_| self.inodes.get(&entry).cloned()).unwrap_or(*entry))
            }
            Slot::Open(index) => {
                let OpenDir { meta, written, changes } = &self.open[index];
                let below = if changes.is_empty() { *written } else { unwritten() };
                Some(Entry { meta: meta.clone(), kind: Kind::Dir(below), link: None })
            }
        }
    }

    fn find(&self, path: &[u8]) -> Result<Slot> {
        path::split(path)?.into_iter().try_fold(Slot::Open(0), |dir, name| self.step(&dir, name))
    }

    fn step(&self, dir: &Slot, name: &[u8]) -> Result<Slot> {
        let written = match dir {
            Slot::Empty => return Ok(Slot::Empty),
            Slot::Entry(entry) => entry.below(),
            Slot::Open(index) => match self.open[*index].changes.get(serde_bytes::Bytes::new(name)) {
                Some(slot) => return Ok(slot.clone()),
                None => self.open[*index].written,
            },
        };
        Ok(self.batch.child(&written, name)?.into())
    }

    fn place(&mut self, path: &[u8], entry: Option<Entry>) -> Result<()> {
        let names = path::split(path)?;
        if let Some(entry) = &entry {
            entry.check().map_err(|error| error.context(brief(path)))?;
            if names.len() + entry.below().height > MAX_DEPTH {
                return Err(exceeded(format!("{} has paths more than {MAX_DEPTH} deep", brief(path))));
            }
        }
        let Some((name, parents)) = names.split_last() else {
            let root =
                entry.filter(Entry::is_dir).ok_or_else(|| Error::invalid("the root must be a directory"))?;
            self.open = vec![root.into()];
            return Ok(());
        };
        let mut dir = 0;
        for (depth, name) in parents.iter().enumerate() {
            dir = match self.step(&Slot::Open(dir), name)? {
                Slot::Open(index) => index,
                Slot::Entry(entry) if entry.is_dir() => {
                    let index = self.open.len();
                    self.change(dir, name, Slot::Open(index), entry.weight());
                    self.open.push((*entry).into());
                    index
                }
                Slot::Entry(_) => return Err(path::not_a_directory(&parents[..=depth].join(&b'/'))),
                Slot::Empty => return Err(path::not_found(&parents[..=depth].join(&b'/'))),
            };
        }
        let weight = entry.as_ref().map_or(0, Entry::weight);
        self.change(dir, name, entry.into(), weight);
        self.bound_memory()
    }

    fn change(&mut self, dir: usize, name: &[u8], slot: Slot, weight: usize) {
        let changes = &mut self.open[dir].changes;
        // A map takes room for several at once.
        self.unwritten += weight + name.len() + if changes.is_empty() { 512 } else { 96 };
        changes.insert(ByteString::from(name), slot);
    }

    fn bound_memory(&mut self) -> Result<()> {
        if self.unwritten > MAX_UNWRITTEN {
            self.write()?;
        }
        Ok(())
    }

    /// Stores the changed directories, children first, and returns the root.
    fn write(&mut self) -> Result<Entry> {
        let mut attached = vec![false; self.open.len()];
        attached[0] = true;
        for (index, dir) in self.open.iter().enumerate() {
            for slot in dir.changes.values() {
                if let Slot::Open(child) = slot {
                    attached[*child] = attached[index];
                }
            }
        }
        let as_entry =
            |dir: &OpenDir| Entry { meta: dir.meta.clone(), kind: Kind::Dir(dir.written), link: None };
        for index in (0..self.open.len()).rev().filter(|&index| attached[index]) {
            let changes = self.open[index].changes.iter().map(|(name, slot)| match slot {
                Slot::Empty => (name.clone(), None),
                Slot::Entry(entry) => (name.clone(), Some((**entry).clone())),
                Slot::Open(child) => (name.clone(), Some(as_entry(&self.open[*child]))),
            });
            self.open[index].written =
                self.batch.update(&self.open[index].written, Place::TOP, changes.collect())?;
            self.open[index].changes.clear();
        }
        self.open.truncate(1);
        self.unwritten = 0;
        Ok(as_entry(&self.open[0]))
    }
}

impl Sink for Editor {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        Ok(self.apply(edit)?)
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        Ok(self.content()?.data(data)?)
    }
}
