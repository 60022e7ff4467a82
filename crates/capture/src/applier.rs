//! Makes edits in a tracked overlay, and brings the shadow up to date with them.
//!
//! The guest may be writing at the same time, and ignored files can keep an edit from having its full
//! effect. So nothing is assumed: at the end the layer is captured, and wherever the result is not exactly
//! what the edits said, the next capture sends the truth.

use std::collections::HashMap;
use std::io;

use marcot_protocol::edit::{Edit, Sink};
use rustix::io::Errno;

use crate::content::{Digest, Digester};
use crate::path::{self, At};
use crate::shadow::{DirId, Entry, Shadow};
use crate::sys::{Node, present};
use crate::writer::{check, subject};
use crate::{Tracker, Writer};

/// Edits between two looks at the kernel's queue, which our own work must not overflow.
const POLL_INTERVAL: usize = 256;

/// A [`Sink`] that writes through the overlay's mount, and leaves ignored and managed paths alone. If it is
/// dropped or fails before [`Applier::finish`] has succeeded, the next capture sends everything.
pub struct Applier<'a> {
    tracker: &'a mut Tracker,
    writer: Option<Writer>,
    was_lost: bool,
    changes: Option<u64>,
    edits: usize,
    promises: HashMap<Vec<u8>, Promise>,
    content: Content,
}

/// What the edits say of a path.
#[derive(Default)]
struct Promise {
    /// What was there before is gone, with all below it.
    cleared: bool,
    shape: Shape,
}

#[derive(Clone, Copy, Default)]
enum Shape {
    Nothing,
    Dir {
        meta: Digest,
    },
    File {
        meta: Digest,
        content: Digest,
    },
    /// The host's tree keeps a device that cannot be made here.
    Omitted,
    /// The edit builds on what was there, so we cannot tell what the host has now.
    #[default]
    Unknown,
}

/// Where data goes.
enum Content {
    Writer,
    Nowhere,
    File { path: Vec<u8>, meta: Digest, digester: Box<Digester> },
}

impl<'a> Applier<'a> {
    pub(crate) fn new(tracker: &'a mut Tracker) -> Applier<'a> {
        let was_lost = std::mem::replace(&mut tracker.lost, true);
        let (promises, content) = (HashMap::new(), Content::Writer);
        Applier { tracker, writer: None, was_lost, changes: None, edits: 0, promises, content }
    }

    /// After this, the next capture's edits are relative to the tree that was applied.
    pub fn finish(mut self) -> io::Result<()> {
        self.close_file();
        let (tracker, promises) = (self.tracker, &self.promises);
        if let Some(writer) = self.writer.take() {
            writer.finish()?;
        }
        if !self.was_lost {
            let mut audit = Audit { promises, dirs: Vec::new(), foreign: Vec::new(), in_place: Vec::new() };
            let first_new = tracker.shadow.next_id();
            tracker.run(false, &mut audit)?;
            audit.conclude(&mut tracker.shadow, first_new);
            tracker.lost = false;
        }
        let changes = tracker.poll()?;
        tracker.changes = self.changes.unwrap_or(changes);
        Ok(())
    }

    fn writer(&mut self) -> io::Result<&mut Writer> {
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => {
                self.changes = Some(self.tracker.poll()?);
                let root = self.tracker.layer.merged.try_clone()?;
                Writer::sparing(root, Some(self.tracker.rules.clone()))
            }
        };
        Ok(self.writer.insert(writer))
    }

    fn close_file(&mut self) {
        if let Content::File { path, meta, digester } = std::mem::replace(&mut self.content, Content::Writer)
        {
            self.promise(&path, true, Shape::File { meta, content: digester.finish() });
        }
    }

    fn promise(&mut self, path: &[u8], cleared: bool, shape: Shape) {
        let promise = self.promises.entry(path.to_vec()).or_default();
        *promise = Promise { cleared: promise.cleared || cleared, shape };
    }

    /// Whether it is certain that the tree of the last capture has no directory here that the edits keep.
    fn host_lacks_dir(&self, path: &[u8]) -> Result<bool, Errno> {
        let Tracker { layer, shadow, .. } = &*self.tracker;
        let find = |root| present(Node::find(root, path).and_then(|node| node.stat()));
        Ok(match shadow.entry_at(path) {
            _ if self.promises.get(path::split(path).0).is_some_and(|parent| parent.cleared) => true,
            Some(Entry::Void | Entry::File(_)) => true,
            Some(Entry::Dir(_) | Entry::Stale) => false,
            // In this order, a lower directory that the guest removes is found by its whiteout.
            None => !find(&layer.merged)?.is_some_and(|stat| stat.is_dir()) && find(&layer.upper)?.is_none(),
        })
    }

    /// Whether an edit would make or change something that is ignored.
    fn is_ignored(&self, edit: &Edit, path: &[u8]) -> io::Result<bool> {
        let rules = &self.tracker.rules;
        let (as_file, as_dir) = (rules.ignores(path, false), rules.ignores(path, true));
        Ok(rules.ignores_ancestor(path)
            || match edit {
                _ if as_file == as_dir => as_file,
                // The writer spares it if it has the ignored type.
                Edit::Remove { .. } => false,
                Edit::Touch { .. } => {
                    let there =
                        present(Node::find(&self.tracker.layer.merged, path).and_then(|node| node.stat()));
                    there.at(path)?.is_none_or(|stat| rules.ignores(path, stat.is_dir()))
                }
                Edit::Dir { .. } => as_dir,
                _ => as_file,
            })
    }
}

impl Sink for Applier<'_> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        let Some(path) = subject(&edit).map(<[u8]>::to_vec) else {
            match (&mut self.content, &edit) {
                (Content::Nowhere, _) => return Ok(()),
                (Content::File { digester, .. }, Edit::Hole(length)) => digester.hole(*length),
                _ => {}
            }
            return self.writer()?.edit(edit);
        };
        self.close_file();
        check(&edit)?;
        if self.is_ignored(&edit, &path)? {
            self.content = Content::Nowhere;
            // The host has put something that is ignored in the place of something that is not.
            if !self.tracker.rules.ignores_ancestor(&path) && !self.tracker.rules.always_ignores(&path) {
                self.writer()?.edit(Edit::Remove { path: path.into() })?;
            }
            return Ok(());
        }
        match &edit {
            Edit::Remove { .. } => self.promise(&path, true, Shape::Nothing),
            Edit::Dir { meta, .. } => {
                let is_new = self.host_lacks_dir(&path).at(&path)?;
                self.promise(&path, is_new, Shape::Dir { meta: Digest::of(meta) });
            }
            Edit::File { meta, .. } => {
                let digester = Box::new(Digester::new());
                self.content = Content::File { path: path.clone(), meta: Digest::of(meta), digester };
            }
            Edit::Special { special, meta, .. } => {
                self.promise(
                    &path,
                    true,
                    Shape::File { meta: Digest::of(meta), content: Digest::of(special) },
                );
            }
            Edit::Link { to, .. } => {
                self.promise(&path, true, Shape::Unknown);
                self.promise(to, false, Shape::Unknown);
            }
            _ => self.promise(&path, false, Shape::Unknown),
        }
        self.writer()?.edit(edit)?;
        if self.writer()?.omitted(&path) {
            self.promise(&path, true, Shape::Omitted);
        }
        self.edits += 1;
        if self.edits.is_multiple_of(POLL_INTERVAL) {
            self.tracker.poll()?;
        }
        Ok(())
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        match &mut self.content {
            Content::Nowhere => return Ok(()),
            Content::File { digester, .. } => digester.data(data),
            Content::Writer => {}
        }
        self.writer()?.data(data)
    }
}

/// Takes the capture that follows an apply, and notes what the edits do not account for.
struct Audit<'a> {
    promises: &'a HashMap<Vec<u8>, Promise>,
    dirs: Vec<Vec<u8>>,
    foreign: Vec<Vec<u8>>,
    /// Files that changed under all of their names. These paths may be of the lower tree alone.
    in_place: Vec<Vec<u8>>,
}

impl Sink for Audit<'_> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        let Some(path) = subject(&edit) else { return Ok(()) };
        let promise = self.promises.get(path);
        match edit {
            Edit::Dir { .. } if promise.is_none() => self.dirs.push(path.to_vec()),
            Edit::Dir { .. } => {}
            Edit::Rewrite { .. } | Edit::Touch { .. } => self.in_place.push(path.to_vec()),
            Edit::Remove { .. } if promise.is_some_and(|promise| promise.cleared) => {}
            Edit::File { .. } | Edit::Special { .. } if promise.is_some() => {}
            _ => self.foreign.push(path.to_vec()),
        }
        Ok(())
    }

    fn data(&mut self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

impl Audit<'_> {
    fn conclude(self, shadow: &mut Shadow, first_new: DirId) {
        if !self.in_place.is_empty() {
            shadow.doubt_indexed();
        }
        for path in &self.in_place {
            if let Some(Entry::File(key)) = shadow.entry_at(path) {
                shadow.doubt_file(key);
            }
        }
        for path in &self.foreign {
            shadow.doubt(path);
        }
        for path in &self.dirs {
            match shadow.entry_at(path) {
                // The guest made it, so the host does not have it.
                Some(Entry::Dir(id)) if id >= first_new && shadow.dir(id).lower.is_none() => {
                    shadow.doubt(path)
                }
                _ => doubt_meta(shadow, path),
            }
        }
        for (path, promise) in self.promises {
            let kept = match (promise.shape, shadow.entry_at(path)) {
                (Shape::Nothing, None | Some(Entry::Void)) | (Shape::Omitted, _) => true,
                (Shape::File { meta, content }, Some(Entry::File(key))) => {
                    shadow.applied.insert(key);
                    let file = shadow.file_mut(key);
                    file.places.len() == 1
                        && file.sent.is_some_and(|sent| (sent.meta, sent.content) == (meta, Some(content)))
                }
                (Shape::Dir { meta }, Some(Entry::Dir(id))) => {
                    if shadow.dir(id).meta != Some(meta) {
                        doubt_meta(shadow, path);
                    }
                    !promise.cleared || (id >= first_new && shadow.dir(id).lower.is_none())
                }
                _ => false,
            };
            if !kept {
                shadow.doubt(path);
            }
        }
    }
}

fn doubt_meta(shadow: &mut Shadow, path: &[u8]) {
    if let Some(Entry::Dir(id)) = shadow.entry_at(path) {
        shadow.dir_mut(id).meta = None;
        shadow.mark(id, b"");
    }
}
