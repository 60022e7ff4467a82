//! Finds the other names of a hard-linked file of the lower tree that was copied up.
//!
//! With `index=on` they show the upper file, yet never appear in the upper layer, and overlayfs does not
//! record them. So they are searched for in the overlay: beside a known name first, and then everywhere.

use std::collections::HashSet;
use std::io;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::files::Seen;
use crate::path::{self, At, MAX_DEPTH};
use crate::shadow::Entry;
use crate::sys::{self, MAX_ENTRIES, Node, Stat, present};
use crate::tracker::Pass;

/// A file that the overlay shows and the shadow does not have.
#[derive(Clone)]
pub struct Found {
    path: Vec<u8>,
    stat: Stat,
}

pub enum Member {
    At(Vec<u8>),
    None,
    /// The tree has changed since the directories were captured.
    Unsure,
}

impl Pass<'_> {
    /// One more name of the file that has `paths` in the upper layer.
    pub fn lower_member(&mut self, seen: &Seen, paths: &[Vec<u8>]) -> io::Result<Member> {
        let view = present(Node::find(&self.layer.merged, &paths[0]).and_then(|node| node.stat()));
        let Some(view) = view.at(&paths[0])?.filter(|view| view.key.born == seen.stat.key.born) else {
            return Ok(Member::Unsure);
        };
        if view.links <= paths.len() {
            return Ok(Member::None);
        }
        let same = |found: &Found| (found.stat.device, found.stat.key) == (view.device, view.key);
        let mut members: Vec<_> =
            self.survey(path::split(&paths[0]).0, false)?.into_iter().filter(same).collect();
        if members.is_empty() {
            members = self.lower_files()?.iter().filter(|found| same(found)).cloned().collect();
        }
        for member in &members {
            if self.host_has(&member.path).at(&member.path)? {
                return Ok(Member::At(member.path.clone()));
            }
        }
        Ok(if members.is_empty() { Member::None } else { Member::Unsure })
    }

    /// Sends a file that has no name in the upper layer. The overlay then gives it no identity that we could
    /// compare, so everything born in the same instant is sent, each as the overlay shows it.
    pub fn send_nameless(&mut self, seen: &Seen) -> io::Result<bool> {
        let Stat { key, kind, ctime, .. } = seen.stat;
        // Without a time of birth, the ctime narrows it down.
        let alike = |stat: &Stat| {
            stat.kind == kind
                && stat.key.born == key.born
                && (key.born != <_>::default() || stat.ctime >= ctime)
        };
        let alike: Vec<_> = self.lower_files()?.iter().filter(|found| alike(&found.stat)).cloned().collect();
        let mut complete = true;
        let mut sent = HashSet::new();
        for Found { path, stat } in alike {
            if sent.contains(&(stat.device, stat.key)) {
                continue;
            }
            match self.open_lower(&path, &stat).at(&path)? {
                Some(seen) => {
                    self.put(&seen, &path, true)?;
                    sent.insert((stat.device, stat.key));
                }
                None => complete = false,
            }
        }
        Ok(complete)
    }

    fn open_lower(&self, path: &[u8], expected: &Stat) -> Result<Option<Seen>, Errno> {
        let Some(node) = present(Node::find(&self.layer.merged, path))? else { return Ok(None) };
        let stat = node.stat()?;
        if stat.key != expected.key || !self.host_has(path)? {
            return Ok(None);
        }
        let node = if stat.is_regular() { present(node.open(OFlags::RDONLY))? } else { Some(node) };
        node.map(|node| Seen::new(node, stat)).transpose()
    }

    /// Whether what the overlay shows at `path` comes from the lower tree, by the same way as in the shadow.
    fn host_has(&self, path: &[u8]) -> Result<bool, Errno> {
        let (id, rest) = self.shadow.descend(path);
        let Some(dir) = present(Node::find(&self.layer.upper, &self.shadow.dir_path(id)))? else {
            return Ok(false);
        };
        Ok(self.shadow.entry(id, rest[0]).is_none()
            && dir.stat()?.key == self.shadow.dir(id).key
            && present(sys::stat(&dir, rest[0]))?.is_none())
    }

    fn lower_files(&mut self) -> io::Result<&[Found]> {
        let all = match self.lower_files.take() {
            Some(all) => all,
            None => self.survey(b"", true)?,
        };
        Ok(self.lower_files.insert(all))
    }

    fn survey(&self, start: &[u8], recursive: bool) -> io::Result<Vec<Found>> {
        let mut found = Vec::new();
        let mut waiting = vec![start.to_vec()];
        let mut room = MAX_ENTRIES;
        while let Some(path) = waiting.pop() {
            let Some(dir) = present(Node::dir(&self.layer.merged, &path)).at(&path)? else { continue };
            let known = if let Some(Entry::Dir(id)) = self.shadow.entry_at(&path) { Some(id) } else { None };
            let descend = recursive && path::names(&path).count() < MAX_DEPTH;
            let names = dir.list().at(&path)?;
            room = room.checked_sub(names.len()).ok_or(Errno::TOOBIG).at(&path)?;
            for name in names {
                if known.is_some_and(|id| matches!(self.shadow.entry(id, &name), Some(Entry::File(_)))) {
                    continue;
                }
                let path = path::join(&path, &name);
                match present(sys::stat(&dir, &name)).at(&path)? {
                    Some(stat) if self.rules.ignores(&path, stat.is_dir()) || stat.is_void() => {}
                    Some(stat) if !stat.is_dir() => found.push(Found { path, stat }),
                    Some(_) if descend => waiting.push(path),
                    _ => {}
                }
            }
        }
        Ok(found)
    }
}
