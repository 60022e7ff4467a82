//! The second half of a capture: gives each suspect inode its names, and sends it if it has changed.

use std::collections::{BTreeMap, HashSet};
use std::io;

use marcot_protocol::edit::{Edit, Meta, Origin, Special, Time};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::content::{Digest, Discard};
use crate::path::{self, At};
use crate::shadow::{DirId, Entry, Name, Place, Sent, Suspicion, Target};
use crate::survey::Member;
use crate::sys::{self, Key, Node, Stat, present};
use crate::tracker::Pass;

/// Below the work directory.
const INDEX: &[u8] = b"index";

#[derive(Default)]
pub struct Job {
    pub why: Suspicion,
    /// Its new names, at which the host does not have it yet.
    pub fresh: Vec<Place>,
}

/// A file as it is now.
pub struct Seen {
    pub node: Node,
    pub stat: Stat,
    pub meta: Meta,
    pub special: Option<Special>,
}

impl Seen {
    /// `node` is open for reading if it is a regular file.
    pub fn new(node: Node, stat: Stat) -> Result<Seen, Errno> {
        Ok(Seen { meta: node.meta(&stat, node.xattr_names()?)?, special: node.special(&stat)?, node, stat })
    }
}

/// The paths of one file.
struct Names {
    /// Those that the host has come first.
    paths: Vec<Vec<u8>>,
    held: usize,
    /// One at the last capture.
    previous: Option<Vec<u8>>,
}

impl Pass<'_> {
    pub fn files(&mut self) -> io::Result<()> {
        let gone: HashSet<_> = self.displaced.iter().flat_map(|&id| self.shadow.subtree(id)).collect();
        for &id in &gone {
            self.shadow.files_in(id).into_iter().for_each(|key| self.want(key, Suspicion::Touched));
        }
        if std::mem::take(&mut self.shadow.index_changed) {
            self.read_index().map_err(|error| io::Error::other(format!("overlayfs's index: {error}")))?;
        }
        for (key, job) in std::mem::take(&mut self.jobs) {
            self.settle(key, job, &gone)?;
        }
        for id in gone {
            self.shadow.remove_dir(id).into_iter().for_each(|watch| self.queue.unwatch(watch));
        }
        Ok(())
    }

    fn read_index(&mut self) -> Result<(), Errno> {
        let Some(index) = present(Node::dir(&self.layer.work, INDEX))? else { return Ok(()) };
        match self.queue.watch_upper(&index) {
            Some(watch) => self.shadow.claim(watch, Target::Index),
            None => self.shadow.index_changed = true,
        }
        let mut now = BTreeMap::<Name, Key>::new();
        for name in index.list()?.into_iter().filter(|name| !name.starts_with(b"#")) {
            let stat = present(sys::stat(&index, &name))?.filter(|stat| !stat.is_dir() && !stat.is_void());
            now.extend(stat.map(|stat| (name.into(), stat.key)));
        }
        let before = std::mem::replace(&mut self.shadow.indexed, now.clone());
        let left =
            before.iter().filter(|&(name, key)| now.get(name) != Some(key)).map(|(_, key)| (None, key));
        let came = now.iter().filter(|&(name, key)| before.get(name) != Some(key));
        for (name, &key) in left.chain(came.map(|(name, key)| (Some(name.clone()), key))) {
            let file = self.shadow.file_mut(key);
            (file.index, file.sent) = (name, None);
            self.want(key, Suspicion::Touched);
        }
        Ok(())
    }

    fn settle(&mut self, key: Key, job: Job, gone: &HashSet<DirId>) -> io::Result<()> {
        let mut places = std::mem::take(&mut self.shadow.file_mut(key).places);
        let previous = places.first().map(|place| self.shadow.path_before(place, &self.moved));
        places.retain(|(dir, name)| {
            !gone.contains(dir) && self.shadow.entry(*dir, name) == Some(Entry::File(key))
        });
        let held = places.len();
        places.extend(job.fresh);
        let names =
            Names { paths: places.iter().map(|place| self.shadow.path(place)).collect(), held, previous };

        if !self.send(key, job.why, &names)? {
            // It is changing under our hands, so the next capture takes it.
            for place in places.split_off(held) {
                self.shadow.set_entry(&place, Some(Entry::Stale));
                self.shadow.mark(place.0, &place.1);
            }
            self.shadow.suspect(key, Suspicion::Written);
        }
        let file = self.shadow.file_mut(key);
        file.places = places;
        if file.places.is_empty()
            && file.index.is_none()
            && let Some(watch) = self.shadow.remove_file(key)
        {
            self.queue.unwatch(watch);
        }
        Ok(())
    }

    /// Returns false, with nothing sent, if the file is not to be found where the shadow has it.
    fn send(&mut self, key: Key, why: Suspicion, names: &Names) -> io::Result<bool> {
        let (index, sent) = (self.shadow.file_mut(key).index.clone(), self.shadow.file_mut(key).sent);
        let (root, path) = match (&index, names.paths.first()) {
            (Some(name), _) => (&self.layer.work, path::join(INDEX, name)),
            (None, Some(path)) => (&self.layer.upper, path.clone()),
            (None, None) => return Ok(true),
        };
        let Some(node) = present(Node::find(root, &path)).at(&path)? else { return Ok(false) };
        let Some((node, stat, writer)) = self.open(key, why, node).at(&path)? else { return Ok(false) };
        if writer {
            self.shadow.suspect(key, Suspicion::Written);
        } else if why == Suspicion::Opened {
            return Ok(true);
        }
        if stat.links > names.paths.len() + usize::from(index.is_some()) {
            // It has a name in an ignored place, where nobody sees it being opened.
            self.shadow.suspect(key, Suspicion::Unwatched);
        }

        let seen = Seen::new(node, stat).at(&path)?;
        let why = if writer { Suspicion::Written } else { why };
        let meta = Digest::of(&seen.meta);
        let content = match sent {
            _ if self.adopt => seen.special.as_ref().map(Digest::of),
            Some(sent) if self.is_unchanged(&seen, &sent, why, &path)? => {
                let touched = sent.meta != meta;
                if !self.send_names(&seen, names, touched)? {
                    return Ok(false);
                }
                sent.content
            }
            _ => match self.send_whole(&seen, names, index.is_some(), sent.is_some())? {
                Some(digest) => Some(digest),
                None => return Ok(false),
            },
        };
        // Whole seconds suggest a file system that keeps no more than that.
        let slack = if stat.ctime.nanos == 0 { 2 } else { 0 };
        let settled = Time { seconds: stat.ctime.seconds.saturating_add(slack), ..stat.ctime } < self.began;
        let ctime = Some(stat.ctime).filter(|_| settled && self.ctime_tells);
        self.shadow.file_mut(key).sent =
            Some(Sent { meta, content, size: stat.size, mtime: stat.mtime, ctime });
        Ok(true)
    }

    /// Watches a file, opens it if it is regular, and finds out whether it may have a writer. In this order,
    /// every write that comes after is either announced by an event or expected.
    fn open(&mut self, key: Key, why: Suspicion, node: Node) -> Result<Option<(Node, Stat, bool)>, Errno> {
        let old = self.shadow.file_mut(key).watch;
        let wanted =
            why > Suspicion::Opened && (old.is_some() || self.queue.has_room(self.shadow.watches.len()));
        let watch = if wanted { self.queue.watch_file(&node) } else { old };
        let stat = node.stat()?;
        if stat.key != key {
            return Ok(None);
        }
        self.shadow.release(old, Target::File(key));
        self.shadow.file_mut(key).watch = watch;
        match watch {
            Some(watch) => {
                self.shadow.claim(watch, Target::File(key));
                self.shadow.unwatched.remove(&key);
            }
            None => drop(self.shadow.unwatched.insert(key)),
        }
        if !stat.is_regular() {
            return Ok(Some((node, stat, false)));
        }
        let file = match node.open(OFlags::RDONLY) {
            Err(Errno::AGAIN) => return Ok(None),
            other => other?,
        };
        let writer = file.may_have_writer(stat.uid);
        Ok(Some((file, stat, writer)))
    }

    /// Whether the content is what the host has.
    fn is_unchanged(&mut self, seen: &Seen, sent: &Sent, why: Suspicion, path: &[u8]) -> io::Result<bool> {
        let stat = &seen.stat;
        if let Some(special) = &seen.special {
            return Ok(sent.content == Some(Digest::of(special)));
        }
        if stat.size != sent.size {
            return Ok(false);
        }
        let same_stamp =
            why < Suspicion::Written && sent.ctime == Some(stat.ctime) && sent.mtime == stat.mtime;
        let not_written = why <= Suspicion::Touched && self.writes_known && sent.mtime == stat.mtime;
        if same_stamp || not_written {
            return Ok(true);
        }
        let Some(digest) = sent.content else { return Ok(false) };
        Ok(self.reader.send(&seen.node, stat, path, &mut Discard)? == digest)
    }

    /// Sends the new names and metadata of a file whose content the host has.
    fn send_names(&mut self, seen: &Seen, names: &Names, touched: bool) -> io::Result<bool> {
        let Some(first) = names.paths.first() else {
            return if touched { self.send_nameless(seen) } else { Ok(true) };
        };
        match &names.previous {
            _ if names.held > 0 => {}
            Some(source) => {
                let (path, source) = (first.clone().into(), source.clone().into());
                self.sink.edit(Edit::Graft { path, origin: Origin::Previous, source })?;
            }
            // The host has it only under names of the lower tree.
            None => return Ok(self.send_whole(seen, names, true, false)?.is_some()),
        }
        self.link(&names.paths[names.held.max(1)..], first)?;
        if touched {
            self.sink.edit(Edit::Touch { path: first.clone().into(), meta: seen.meta.clone() })?;
        }
        Ok(true)
    }

    /// Sends a file with its content. An `indexed` one may have more names in the lower tree, which change
    /// with it. If it is `known`, the host already has those linked to the names that it had before.
    fn send_whole(
        &mut self,
        seen: &Seen,
        names: &Names,
        indexed: bool,
        known: bool,
    ) -> io::Result<Option<Digest>> {
        let Some(first) = names.paths.first() else {
            if !self.send_nameless(seen)? {
                return Ok(None);
            }
            // What was sent was read by way of the overlay. No digest equals this one, so any doubt resends it.
            return Ok(Some(Digest::of(&())));
        };
        if indexed && known && names.held > 0 {
            self.link(&names.paths[names.held..], first)?;
            return self.put(seen, first, true).map(Some);
        }
        let member = if indexed { self.lower_member(seen, &names.paths)? } else { Member::None };
        let (path, in_place, others) = match &member {
            Member::Unsure => return Ok(None),
            Member::At(path) => (path, true, &names.paths[..]),
            Member::None => (first, false, &names.paths[1..]),
        };
        let digest = self.put(seen, path, in_place)?;
        self.link(others, path)?;
        Ok(Some(digest))
    }

    /// With `in_place`, every hard link of what the host has at `path` changes.
    pub fn put(&mut self, seen: &Seen, path: &[u8], in_place: bool) -> io::Result<Digest> {
        let (at, meta) = (path.to_vec().into(), seen.meta.clone());
        self.sink.edit(match (seen.special.clone(), in_place) {
            (None, false) => Edit::File { path: at, meta },
            (None, true) => Edit::Rewrite { path: at, meta },
            (Some(special), false) => Edit::Special { path: at, special, meta },
            (Some(_), true) => Edit::Touch { path: at, meta },
        })?;
        match &seen.special {
            Some(special) => Ok(Digest::of(special)),
            None => self.reader.send(&seen.node, &seen.stat, path, self.sink),
        }
    }

    fn link(&mut self, paths: &[Vec<u8>], to: &[u8]) -> io::Result<()> {
        paths.iter().try_for_each(|path| {
            self.sink.edit(Edit::Link { path: path.clone().into(), to: to.to_vec().into() })
        })
    }
}
