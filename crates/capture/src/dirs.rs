//! The first half of a capture: walks down to the marked directories, and sends what became of their names.

use std::io;

use marcot_protocol::edit::{Edit, Origin};
use rustix::io::Errno;

use crate::content::Digest;
use crate::path::{self, At};
use crate::shadow::{Dir, DirId, Entry, Place, ROOT, Suspicion, Target};
use crate::sys::{self, Key, MAX_ENTRIES, Node, Stat, present};
use crate::tracker::Pass;

/// How an upper directory relates to the lower tree.
struct Lineage {
    lower: Option<Vec<u8>>,
    /// It shows whatever the lower tree has under its own name.
    in_place: bool,
}

impl Pass<'_> {
    pub fn directories(&mut self) -> io::Result<()> {
        self.shadow.mark_ancestors();
        let mut waiting = Vec::new();
        if self.shadow.marks.contains_key(&ROOT) {
            let root = Node::dir(&self.layer.upper, b"").at(b"")?;
            let (stat, xattrs) = (root.stat().at(b"")?, root.xattr_names().at(b"")?);
            self.shadow.dir_mut(ROOT).key = stat.key;
            self.visit(ROOT, b"", &root, stat, xattrs, &mut waiting)?;
        }
        while let Some((place, key)) = waiting.pop() {
            let path = self.shadow.path(&place);
            path::check(&path).at(&path)?;
            let found = present(Node::dir(&self.layer.upper, &path).and_then(|dir| Ok((dir.stat()?, dir))));
            let Some((stat, dir)) = found.at(&path)?.filter(|(stat, _)| stat.key == key) else {
                self.shadow.mark(place.0, &place.1);
                continue;
            };
            let xattrs = dir.xattr_names().at(&path)?;
            let lineage = self.lineage(&place, &dir, &xattrs).at(&path)?;
            let id = self.place_dir(&place, &path, key, lineage)?;
            self.visit(id, &path, &dir, stat, xattrs, &mut waiting)?;
        }
        Ok(())
    }

    fn lineage(&self, (parent, name): &Place, dir: &Node, xattrs: &[Vec<u8>]) -> Result<Lineage, Errno> {
        let prefix: &[u8] = if self.layer.user_xattr { b"user.overlay." } else { b"trusted.overlay." };
        let find = |what: &[u8]| xattrs.iter().find(|name| name.strip_prefix(prefix) == Some(what));
        let read = |what| find(what).map_or(Ok(None), |name| dir.xattr(name));
        if read(b"opaque")?.as_deref() == Some(b"y") {
            return Ok(Lineage { lower: None, in_place: false });
        }
        let beside = |name: &[u8]| Some(path::join(self.shadow.dir(*parent).lower.as_ref()?, name));
        Ok(match read(b"redirect")?.filter(|_| !self.layer.user_xattr) {
            Some(redirect) => {
                let lower = redirect.strip_prefix(b"/").map(<[u8]>::to_vec).or_else(|| beside(&redirect));
                Lineage { lower, in_place: false }
            }
            // A directory has an origin if it was copied up. The others have nothing below them.
            None => Lineage { lower: find(b"origin").and_then(|_| beside(name)), in_place: true },
        })
    }

    /// Gives the host the right directory at `place`: the one that is there, one that has moved, or a new one.
    fn place_dir(&mut self, place: &Place, path: &[u8], key: Key, lineage: Lineage) -> io::Result<DirId> {
        let old = self.shadow.entry(place.0, &place.1);
        let fits = |id: &DirId| {
            let dir = self.shadow.dir(*id);
            dir.key == key && dir.lower == lineage.lower && !dir.doubted && !self.placed.contains(id)
        };
        if let Some(Entry::Dir(id)) = old
            && fits(&id)
        {
            return Ok(id);
        }

        if let Some(id) = self.shadow.dir_keys.get(&key).copied().filter(fits)
            && let Some(from) = self.shadow.dir(id).place.clone()
            && let source = self.shadow.path_before(&from, &self.moved)
            && !self.rules.reach_into(&source)
            && !self.rules.reach_into(path)
        {
            self.sink.edit(Edit::Graft {
                path: path.to_vec().into(),
                origin: Origin::Previous,
                source: source.into(),
            })?;
            if !self.displaced.remove(&id) {
                self.shadow.set_entry(&from, Some(Entry::Stale));
                self.shadow.mark(from.0, &from.1);
            }
            self.moved.insert(id, from);
            self.shadow.dir_mut(id).place = Some(place.clone());
            self.replace(place, Some(Entry::Dir(id)));
            return Ok(id);
        }

        match &lineage.lower {
            _ if lineage.in_place && old.is_none() => {}
            Some(lower) => {
                let source = lower.clone().into();
                self.sink.edit(Edit::Graft { path: path.to_vec().into(), origin: Origin::Lower, source })?;
                // That may have brought back the old state of a hard link that has changed since.
                let mut doubted: Vec<_> = self.shadow.indexed.values().copied().collect();
                if self.shadow.blind_spot {
                    doubted.extend(std::mem::take(&mut self.shadow.applied));
                }
                for key in doubted {
                    self.shadow.file_mut(key).sent = None;
                    self.want(key, Suspicion::Written);
                }
            }
            None => self.sink.edit(Edit::Remove { path: path.to_vec().into() })?,
        }
        let id = self.shadow.add_dir(Dir {
            key,
            place: Some(place.clone()),
            lower: lineage.lower,
            ..Dir::default()
        });
        self.shadow.marks.entry(id).or_default().scan = true;
        self.replace(place, Some(Entry::Dir(id)));
        Ok(id)
    }

    /// Sends a directory's metadata, and looks at its marked names. Directories among them go to `waiting`.
    fn visit(
        &mut self,
        id: DirId,
        path: &[u8],
        dir: &Node,
        mut stat: Stat,
        mut xattrs: Vec<Vec<u8>>,
        waiting: &mut Vec<(Place, Key)>,
    ) -> io::Result<()> {
        self.placed.insert(id);
        let mut marks = self.shadow.marks.remove(&id).unwrap_or_default();
        if marks.scan {
            // Only what is read after the watches are in place can be relied on.
            stat = self.watch_dir(id, path, dir).at(path)?;
            xattrs = dir.xattr_names().at(path)?;
            marks.names.extend(self.shadow.dir(id).children.keys().cloned());
            marks.names.extend(dir.list().at(path)?.into_iter().map(Into::into));
        }
        let meta = dir.meta(&stat, xattrs).at(path)?;
        let digest = Some(Digest::of(&meta));
        if std::mem::replace(&mut self.shadow.dir_mut(id).meta, digest) != digest {
            self.sink.edit(Edit::Dir { path: path.to_vec().into(), meta })?;
        }
        let why = if marks.scan { Suspicion::Unwatched } else { Suspicion::Touched };
        for name in marks.names {
            let child = path::join(path, &name);
            let stat = present(sys::stat(dir, &name)).at(&child)?;
            self.look_at((id, name), child, stat, why, waiting)?;
        }
        if self.shadow.entries + waiting.len() > MAX_ENTRIES {
            return Err(path::invalid(format!("more than {MAX_ENTRIES} files have changed"))).at(path);
        }
        Ok(())
    }

    /// If either watch cannot be had, the directory stays marked for a scan.
    fn watch_dir(&mut self, id: DirId, path: &[u8], dir: &Node) -> Result<Stat, Errno> {
        let upper = self.queue.watch_upper(dir);
        let view = present(Node::find(&self.layer.merged, path))?;
        let stat = dir.stat()?;
        // A rename reaches the overlay a moment after the upper directory.
        let same =
            |view: &Node| view.stat().is_ok_and(|seen| seen.is_dir() && seen.key.born == stat.key.born);
        let merged = view.filter(same).and_then(|view| self.queue.watch_merged(&view));
        let old = std::mem::replace(&mut self.shadow.dir_mut(id).watches, [upper, merged]);
        for ((old, new), target) in
            old.into_iter().zip([upper, merged]).zip([Target::Upper(id), Target::Merged(id)])
        {
            self.shadow.release(old, target);
            match new {
                Some(watch) => self.shadow.claim(watch, target),
                None => self.shadow.mark_scan(id),
            }
        }
        if old != [upper, merged] {
            self.watched.push(id);
        }
        Ok(stat)
    }

    fn look_at(
        &mut self,
        place: Place,
        path: Vec<u8>,
        stat: Option<Stat>,
        why: Suspicion,
        waiting: &mut Vec<(Place, Key)>,
    ) -> io::Result<()> {
        let old = self.shadow.entry(place.0, &place.1);
        let is_dir = stat.is_some_and(|stat| stat.is_dir());
        let ignored = self.rules.ignores(&path, is_dir);
        self.shadow.blind_spot |= ignored && is_dir;
        let new = match stat {
            _ if ignored && self.rules.always_ignores(&path) => return Ok(()),
            // Where no whiteout is needed, the lower tree has nothing.
            None => None,
            Some(_) if ignored && is_dir && old.is_none() && self.is_in_place(&place, &path).at(&path)? => {
                None
            }
            // What is ignored because of its type hides what was there with another.
            Some(stat) if ignored || stat.is_void() => Some(Entry::Void),
            Some(stat) if is_dir => {
                waiting.push((place, stat.key));
                return Ok(());
            }
            Some(stat) => {
                path::check(&path).at(&path)?;
                self.want(stat.key, why);
                if old != Some(Entry::File(stat.key)) {
                    self.replace(&place, Some(Entry::File(stat.key)));
                    self.jobs.entry(stat.key).or_default().fresh.push(place);
                    self.shadow.index_changed |= stat.links > 1;
                }
                return Ok(());
            }
        };
        if old != new {
            self.replace(&place, new);
            if old != Some(Entry::Void) {
                self.sink.edit(Edit::Remove { path: path.into() })?;
            }
        }
        Ok(())
    }

    fn is_in_place(&self, place: &Place, path: &[u8]) -> Result<bool, Errno> {
        let Some(dir) = present(Node::dir(&self.layer.upper, path))? else { return Ok(true) };
        Ok(self.lineage(place, &dir, &dir.xattr_names()?)?.in_place)
    }

    /// Changes an entry, and sees to what it held before.
    fn replace(&mut self, place: &Place, entry: Option<Entry>) {
        match self.shadow.set_entry(place, entry) {
            Some(Entry::Dir(id)) => drop(self.displaced.insert(id)),
            Some(Entry::File(key)) => self.want(key, Suspicion::Touched),
            _ => {}
        }
    }

    pub fn want(&mut self, key: Key, why: Suspicion) {
        let job = self.jobs.entry(key).or_default();
        job.why = job.why.max(why);
    }
}
