//! The upper directory as the host knows it, and the places where it may since have changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use marcot_protocol::edit::Time;

use crate::content::Digest;
use crate::journal::Watch;
use crate::path;
use crate::sys::Key;

/// With this many more suspect names than entries, a directory is cheaper to list.
const MAX_EXTRA_NAMES: usize = 4096;

pub type Name = Arc<[u8]>;
/// A name in a directory.
pub type Place = (DirId, Name);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DirId(u64);

pub const ROOT: DirId = DirId(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The host has nothing here, whatever the lower tree has.
    Void,
    /// The host may have anything here.
    Stale,
    Dir(DirId),
    File(Key),
}

#[derive(Default)]
pub struct Dir {
    pub key: Key,
    /// `None` for the root.
    pub place: Option<Place>,
    /// The directory of the lower tree that shows through this one.
    pub lower: Option<Vec<u8>>,
    pub meta: Option<Digest>,
    pub children: BTreeMap<Name, Entry>,
    /// On the upper directory, and on its view in the overlay.
    pub watches: [Option<Watch>; 2],
    /// What the host has here is unknown, so nothing can be built on it.
    pub doubted: bool,
}

/// Anything but a directory.
#[derive(Default)]
pub struct File {
    /// As of the last capture. The host has them as hard links of each other.
    pub places: Vec<Place>,
    /// Its name in overlayfs's index, which it has if it stands for several hard links of the lower tree.
    pub index: Option<Name>,
    /// `None` if the host does not have it.
    pub sent: Option<Sent>,
    pub watch: Option<Watch>,
}

#[derive(Clone, Copy)]
pub struct Sent {
    pub meta: Digest,
    /// Unknown for a regular file that was there when tracking began.
    pub content: Option<Digest>,
    pub size: u64,
    pub mtime: Time,
    /// Only if it was so long ago that any later change is sure to get another.
    pub ctime: Option<Time>,
}

/// Why a file is looked at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspicion {
    /// It may have a writer now.
    #[default]
    Opened,
    /// A name or the metadata changed.
    Touched,
    /// Events may have been missed.
    Unwatched,
    /// Only its content can tell.
    Written,
}

/// What to look at in a directory.
#[derive(Default)]
pub struct Marks {
    pub names: BTreeSet<Name>,
    /// Watch it anew, and look at every name.
    pub scan: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Upper(DirId),
    Merged(DirId),
    File(Key),
    Index,
}

pub struct Shadow {
    dirs: HashMap<DirId, Dir>,
    next: u64,
    pub dir_keys: HashMap<Key, DirId>,
    pub files: HashMap<Key, File>,
    pub watches: HashMap<Watch, Target>,
    /// The files that have a name in the index.
    pub indexed: BTreeMap<Name, Key>,
    /// The files that found no watch. They are looked at whenever a name has been made.
    pub unwatched: BTreeSet<Key>,
    /// The files that an apply made. The host may still take one for a hard link of a lower file that its
    /// tree no longer has, because that went to an ignored place.
    pub applied: BTreeSet<Key>,
    /// Names in all directories together.
    pub entries: usize,

    pub marks: BTreeMap<DirId, Marks>,
    pub suspects: BTreeMap<Key, Suspicion>,
    pub index_changed: bool,
    pub names_made: bool,
    /// Since the last capture, something may have been written under a name that the shadow does not know.
    pub stray_writes: bool,
    /// There is an ignored directory, in which that can happen at any time.
    pub blind_spot: bool,
}

impl Shadow {
    /// Of an empty layer, all of which is yet to be looked at.
    pub fn new() -> Shadow {
        Shadow {
            dirs: HashMap::from([(ROOT, Dir { lower: Some(Vec::new()), ..Dir::default() })]),
            next: 1,
            dir_keys: HashMap::new(),
            files: HashMap::new(),
            watches: HashMap::new(),
            indexed: BTreeMap::new(),
            unwatched: BTreeSet::new(),
            applied: BTreeSet::new(),
            entries: 0,
            marks: BTreeMap::from([(ROOT, Marks { scan: true, ..Marks::default() })]),
            suspects: BTreeMap::new(),
            index_changed: true,
            names_made: false,
            stray_writes: true,
            blind_spot: false,
        }
    }

    pub fn dir(&self, id: DirId) -> &Dir {
        &self.dirs[&id]
    }

    pub fn dir_mut(&mut self, id: DirId) -> &mut Dir {
        self.dirs.get_mut(&id).expect("a directory outlives the references to it")
    }

    pub fn file_mut(&mut self, key: Key) -> &mut File {
        self.files.entry(key).or_default()
    }

    /// Ids rise, and none is used twice.
    pub fn next_id(&self) -> DirId {
        DirId(self.next)
    }

    pub fn add_dir(&mut self, dir: Dir) -> DirId {
        let id = self.next_id();
        self.next += 1;
        self.dir_keys.insert(dir.key, id);
        self.dirs.insert(id, dir);
        id
    }

    /// Returns the watches that it had.
    pub fn remove_dir(&mut self, id: DirId) -> Vec<Watch> {
        let Some(dir) = self.dirs.remove(&id) else { return Vec::new() };
        self.entries -= dir.children.len();
        self.marks.remove(&id);
        if self.dir_keys.get(&dir.key) == Some(&id) {
            self.dir_keys.remove(&dir.key);
        }
        let watches = dir.watches.into_iter().zip([Target::Upper(id), Target::Merged(id)]);
        watches.filter_map(|(watch, target)| self.release(watch, target)).collect()
    }

    /// Returns the watch that it had.
    pub fn remove_file(&mut self, key: Key) -> Option<Watch> {
        self.unwatched.remove(&key);
        self.applied.remove(&key);
        self.suspects.remove(&key);
        let file = self.files.remove(&key)?;
        self.release(file.watch, Target::File(key))
    }

    /// Returns the watch, unless it has passed to another target.
    pub fn release(&mut self, watch: Option<Watch>, target: Target) -> Option<Watch> {
        let watch = watch.filter(|watch| self.watches.get(watch) == Some(&target))?;
        self.watches.remove(&watch);
        Some(watch)
    }

    /// A directory that moves during a capture can be met twice. The one that loses its watch is scanned.
    pub fn claim(&mut self, watch: Watch, target: Target) {
        match self.watches.insert(watch, target) {
            Some(loser @ (Target::Upper(id) | Target::Merged(id))) if loser != target => self.mark_scan(id),
            _ => {}
        }
    }

    pub fn entry(&self, dir: DirId, name: &[u8]) -> Option<Entry> {
        self.dir(dir).children.get(name).copied()
    }

    /// Returns what was there.
    pub fn set_entry(&mut self, (dir, name): &Place, entry: Option<Entry>) -> Option<Entry> {
        let children = &mut self.dir_mut(*dir).children;
        let old = match entry {
            Some(entry) => children.insert(name.clone(), entry),
            None => children.remove(name),
        };
        self.entries = self.entries + usize::from(entry.is_some()) - usize::from(old.is_some());
        old
    }

    /// The deepest directory above `path` that the shadow has, and the names that lead on from it.
    pub fn descend<'a>(&self, path: &'a [u8]) -> (DirId, Vec<&'a [u8]>) {
        let names: Vec<_> = path::names(path).collect();
        let (mut dir, mut depth) = (ROOT, 0);
        while depth + 1 < names.len()
            && let Some(Entry::Dir(child)) = self.entry(dir, names[depth])
        {
            (dir, depth) = (child, depth + 1);
        }
        (dir, names[depth..].to_vec())
    }

    pub fn entry_at(&self, path: &[u8]) -> Option<Entry> {
        match self.descend(path) {
            (_, rest) if rest.is_empty() => Some(Entry::Dir(ROOT)),
            (dir, rest) if rest.len() == 1 => self.entry(dir, rest[0]),
            _ => None,
        }
    }

    pub fn dir_path(&self, id: DirId) -> Vec<u8> {
        self.dir(id).place.as_ref().map_or(Vec::new(), |place| self.path(place))
    }

    pub fn path(&self, place: &Place) -> Vec<u8> {
        self.path_before(place, &HashMap::new())
    }

    /// The path as it was when the `moved` directories had the places given for them.
    pub fn path_before(&self, place: &Place, moved: &HashMap<DirId, Place>) -> Vec<u8> {
        let up = |(dir, _): &&Place| moved.get(dir).or(self.dir(*dir).place.as_ref());
        let mut names: Vec<&[u8]> = std::iter::successors(Some(place), up).map(|(_, name)| &**name).collect();
        names.reverse();
        names.join(&b'/')
    }

    /// `id` and all directories below it.
    pub fn subtree(&self, id: DirId) -> Vec<DirId> {
        let mut found = vec![id];
        let mut done = 0;
        while let Some(&dir) = found.get(done) {
            found.extend(self.dir(dir).children.values().filter_map(|entry| match entry {
                Entry::Dir(child) => Some(*child),
                _ => None,
            }));
            done += 1;
        }
        found
    }

    pub fn files_in(&self, id: DirId) -> Vec<Key> {
        let key = |entry: &Entry| if let Entry::File(key) = entry { Some(*key) } else { None };
        self.dir(id).children.values().filter_map(key).collect()
    }

    pub fn mark(&mut self, dir: DirId, name: &[u8]) {
        let limit = self.dir(dir).children.len() + MAX_EXTRA_NAMES;
        let marks = self.marks.entry(dir).or_default();
        if marks.names.len() >= limit {
            self.mark_scan(dir);
        } else if !name.is_empty() && !marks.names.contains(name) {
            marks.names.insert(name.into());
        }
    }

    pub fn mark_scan(&mut self, dir: DirId) {
        self.marks.entry(dir).or_default().scan = true;
        (self.stray_writes, self.names_made, self.index_changed) = (true, true, true);
    }

    /// For when events were lost.
    pub fn mark_all(&mut self) {
        for dir in self.subtree(ROOT) {
            self.mark_scan(dir);
        }
        for key in self.indexed.values().copied().collect::<Vec<_>>() {
            self.suspect(key, Suspicion::Unwatched);
        }
    }

    /// Marks the way from the root to every marked directory.
    pub fn mark_ancestors(&mut self) {
        for mut dir in self.marks.keys().copied().collect::<Vec<_>>() {
            while let Some((parent, name)) = self.dir(dir).place.clone() {
                let known = self.marks.contains_key(&parent);
                self.marks.entry(parent).or_default().names.insert(name);
                if known {
                    break;
                }
                dir = parent;
            }
        }
    }

    pub fn suspect(&mut self, key: Key, why: Suspicion) {
        let suspicion = self.suspects.entry(key).or_default();
        *suspicion = why.max(*suspicion);
    }

    /// Has the next capture send a file as if it were new.
    pub fn doubt_file(&mut self, key: Key) {
        self.file_mut(key).sent = None;
        self.suspect(key, Suspicion::Written);
    }

    pub fn doubt_indexed(&mut self) {
        for key in self.indexed.values().copied().collect::<Vec<_>>() {
            self.doubt_file(key);
        }
    }

    /// Has the next capture send whatever is at `path`, with all below it. The upper layer must have
    /// changed there: where it has nothing, the lower tree is taken to have nothing either.
    pub fn doubt(&mut self, path: &[u8]) {
        let (dir, rest) = self.descend(path);
        let [name] = rest[..] else { return };
        self.mark(dir, name);
        match self.entry(dir, name) {
            Some(Entry::File(key)) => self.doubt_file(key),
            Some(Entry::Dir(id)) if self.dir(id).doubted => {}
            Some(Entry::Dir(id)) => {
                for id in self.subtree(id) {
                    self.dir_mut(id).doubted = true;
                    self.files_in(id).into_iter().for_each(|key| self.doubt_file(key));
                }
            }
            _ => drop(self.set_entry(&(dir, name.into()), Some(Entry::Stale))),
        }
    }
}
