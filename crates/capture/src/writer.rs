//! Makes edits in a directory.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use marcot_protocol::edit::{Edit, Meta, Sink, Special, Time};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::path::{self, At, invalid};
use crate::rules::Rules;
use crate::sys::{self, MAX_ENTRIES, Node, present};

const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// How often a name is cleared before giving up, if somebody else keeps taking it.
const ATTEMPTS: usize = 8;

/// A [`Sink`] that writes into a directory. It needs the capabilities of root, if only in a user namespace.
///
/// Devices and attributes that the kernel does not let this process make are left out, as are the
/// attributes of overlayfs itself.
pub struct Writer {
    root: OwnedFd,
    /// What these ignore is never removed.
    rules: Option<Arc<Rules>>,
    parent: Option<Arc<Parent>>,
    file: Option<Output>,
    /// What directories get at the end, when nothing more changes inside them.
    last: BTreeMap<Vec<u8>, Last>,
    omitted: HashSet<Vec<u8>>,

    /// The first directory that could not make way for a file. Nothing else is held up by it.
    obstacle: Option<Vec<u8>>,
}

/// The directory in which the last edit was made.
struct Parent {
    path: Vec<u8>,
    node: Node,
    /// New files in it are born with attributes.
    bequeaths: bool,
}

struct Output {
    path: Vec<u8>,
    node: Node,
    meta: Meta,
    may_have_xattrs: bool,
    length: u64,
    ends_in_hole: bool,
}

enum Last {
    Meta(Meta),
    /// No edit names it, so it keeps the mtime that it had.
    Mtime(Time),
}

impl Writer {
    pub fn new(root: OwnedFd) -> Writer {
        Writer::sparing(root, None)
    }

    pub(crate) fn sparing(root: OwnedFd, rules: Option<Arc<Rules>>) -> Writer {
        Writer {
            root,
            rules,
            parent: None,
            file: None,
            last: BTreeMap::new(),
            omitted: HashSet::new(),

            obstacle: None,
        }
    }

    /// Completes the last file, and gives the directories their metadata.
    pub fn finish(mut self) -> io::Result<()> {
        self.close_file()?;
        for (path, last) in self.last.iter().rev() {
            let Some(dir) = present(Node::dir(&self.root, path)).at(path)? else { continue };
            match last {
                Last::Meta(meta) => set_meta(&dir, meta, FileType::Directory, true).at(path)?,
                Last::Mtime(mtime) => dir.set_mtime(*mtime).at(path)?,
            }
        }
        let Some(path) = self.obstacle else { return Ok(()) };
        let why = "a file belongs here, but this directory holds ignored or mounted files; move them away";
        Err(io::Error::new(io::ErrorKind::DirectoryNotEmpty, why)).at(&path)
    }

    /// Whether nothing was made at `path` because the kernel does not allow it.
    pub(crate) fn omitted(&self, path: &[u8]) -> bool {
        self.omitted.contains(path)
    }

    pub(crate) fn close_file(&mut self) -> io::Result<()> {
        let Some(file) = self.file.take() else { return Ok(()) };
        if file.ends_in_hole {
            fs::ftruncate(&file.node, file.length).at(&file.path)?;
        }
        set_meta(&file.node, &file.meta, FileType::RegularFile, file.may_have_xattrs).at(&file.path)
    }

    /// Opens a directory in order to change its names.
    fn enter(&mut self, path: &[u8]) -> Result<Arc<Parent>, Errno> {
        if let Some(parent) = self.parent.as_ref().filter(|parent| parent.path == path) {
            return Ok(parent.clone());
        }
        let node = Node::dir(&self.root, path)?;
        if !self.last.contains_key(path) {
            self.last.insert(path.to_vec(), Last::Mtime(node.stat()?.mtime));
        }
        let bequeaths = node.xattr(DEFAULT_ACL)?.is_some();
        Ok(self.parent.insert(Arc::new(Parent { path: path.to_vec(), node, bequeaths })).clone())
    }

    /// Runs `make` with the parent and the name of `path`, clearing that if it is taken. Returns `None` if
    /// what is there has to stay.
    fn create<T>(
        &mut self,
        path: &[u8],
        make: impl Fn(&Parent, &[u8]) -> Result<T, Errno>,
    ) -> Result<Option<T>, Errno> {
        let (parent, name) = path::split(path);
        let parent = self.enter(parent)?;
        self.omitted.remove(path);
        for _ in 0..ATTEMPTS {
            match make(&parent, name) {
                Err(Errno::EXIST) => self.remove(path)?,
                other => return other.map(Some),
            }
        }
        self.obstacle.get_or_insert_with(|| path.to_vec());
        Ok(None)
    }

    /// Removes all that it may at and below `top`. A directory that keeps something stays.
    fn remove(&mut self, top: &[u8]) -> Result<(), Errno> {
        let mut waiting = vec![(top.to_vec(), false)];
        let mut room = MAX_ENTRIES;
        while let Some((path, emptied)) = waiting.pop() {
            let (parent, name) = path::split(&path);
            let Some(parent) = present(self.enter(parent))? else { continue };
            let spared = |is_dir| self.rules.as_ref().is_some_and(|rules| rules.ignores(&path, is_dir));
            let result = match (emptied, spared(false)) {
                (true, _) => fs::unlinkat(&parent.node, name, AtFlags::REMOVEDIR),
                (false, true) => Err(Errno::ISDIR),
                (false, false) => fs::unlinkat(&parent.node, name, AtFlags::empty()),
            };
            match result {
                Ok(()) => drop(self.last.remove(&path)),
                Err(Errno::ISDIR) if !spared(true) => {
                    let Some(dir) = present(Node::dir(&parent.node, name))? else { continue };
                    let names = dir.list()?;
                    room = room.checked_sub(names.len()).ok_or(Errno::TOOBIG)?;
                    waiting.push((path.clone(), true));
                    waiting.extend(names.iter().map(|name| (path::join(&path, name), false)));
                }
                Err(Errno::ISDIR | Errno::NOENT | Errno::NOTDIR | Errno::NOTEMPTY | Errno::BUSY) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn make_dir(&mut self, path: &[u8], meta: Meta) -> Result<(), Errno> {
        if !path.is_empty() {
            self.create(path, |parent, name| match fs::mkdirat(&parent.node, name, Mode::RWXU) {
                Err(Errno::EXIST) if sys::stat(&parent.node, name).is_ok_and(|stat| stat.is_dir()) => Ok(()),
                other => other,
            })?;
        }
        self.last.insert(path.to_vec(), Last::Meta(meta));
        Ok(())
    }

    fn make_file(&mut self, path: &[u8], meta: Meta) -> Result<(), Errno> {
        let made =
            self.create(path, |parent, name| Ok((Node::create(&parent.node, name)?, parent.bequeaths)))?;
        self.file = made.map(|(node, may_have_xattrs)| Output::new(path, node, meta, may_have_xattrs));
        Ok(())
    }

    fn rewrite(&mut self, path: &[u8], meta: Meta) -> Result<(), Errno> {
        let node = Node::find(&self.root, path)?;
        let stat = node.stat()?;
        if !stat.is_regular() || stat.links == 1 {
            return self.make_file(path, meta);
        }
        self.file = Some(Output::new(path, node.open(OFlags::WRONLY | OFlags::TRUNC)?, meta, true));
        Ok(())
    }

    fn make_special(&mut self, path: &[u8], special: &Special, meta: &Meta) -> Result<(), Errno> {
        let (kind, device) = match *special {
            Special::Symlink(_) => (FileType::Symlink, 0),
            Special::Char { major, minor } => (FileType::CharacterDevice, fs::makedev(major, minor)),
            Special::Block { major, minor } => (FileType::BlockDevice, fs::makedev(major, minor)),
            Special::Fifo => (FileType::Fifo, 0),
        };
        let made = self.create(path, |parent, name| {
            match special {
                Special::Symlink(target) => fs::symlinkat(&target[..], &parent.node, name)?,
                _ => fs::mknodat(&parent.node, name, kind, Mode::empty(), device)?,
            }
            let node = Node::find(&parent.node, name)?;
            set_meta(&node, meta, node.stat()?.kind, parent.bequeaths)
        });
        match (made, special) {
            (Err(Errno::PERM), Special::Char { .. } | Special::Block { .. }) => self.omit(path),
            (made, _) => made.map(drop),
        }
    }

    fn omit(&mut self, path: &[u8]) -> Result<(), Errno> {
        self.omitted.insert(path.to_vec());
        self.remove(path)
    }

    fn touch(&mut self, path: &[u8], meta: Meta) -> Result<(), Errno> {
        if self.omitted(path) {
            return Ok(());
        }
        let node = Node::find(&self.root, path)?;
        match node.stat()?.kind {
            FileType::Directory => drop(self.last.insert(path.to_vec(), Last::Meta(meta))),
            kind => set_meta(&node, &meta, kind, true)?,
        }
        Ok(())
    }

    fn link(&mut self, path: &[u8], to: &[u8]) -> Result<(), Errno> {
        if self.omitted(to) {
            return self.omit(path);
        }
        let (dir, source) = path::split(to);
        let dir = Node::find(&self.root, dir)?;
        if path != to {
            self.create(path, |parent, name| fs::linkat(&dir, source, &parent.node, name, AtFlags::empty()))?;
        }
        Ok(())
    }

    /// Content is dropped if its file met an obstacle.
    fn output(&mut self) -> io::Result<Option<&mut Output>> {
        if self.file.is_none() && self.obstacle.is_none() {
            return Err(invalid("content outside a file"));
        }
        Ok(self.file.as_mut())
    }
}

impl Output {
    fn new(path: &[u8], node: Node, meta: Meta, may_have_xattrs: bool) -> Output {
        Output { path: path.to_vec(), node, meta, may_have_xattrs, length: 0, ends_in_hole: false }
    }
}

impl Sink for Writer {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        if let Edit::Hole(length) = edit {
            let Some(file) = self.output()? else { return Ok(()) };
            file.length = file.length.checked_add(length).ok_or(Errno::FBIG).at(&file.path)?;
            file.ends_in_hole = true;
            return Ok(());
        }
        self.close_file()?;
        check(&edit)?;

        match edit {
            Edit::Remove { path } => self.remove(&path).at(&path),
            Edit::Dir { path, meta } => self.make_dir(&path, meta).at(&path),
            Edit::File { path, meta } => self.make_file(&path, meta).at(&path),
            Edit::Rewrite { path, meta } => self.rewrite(&path, meta).at(&path),
            Edit::Special { path, special, meta } => self.make_special(&path, &special, &meta).at(&path),
            Edit::Touch { path, meta } => self.touch(&path, meta).at(&path),
            Edit::Link { path, to } => self.link(&path, &to).at(&path),
            Edit::Hole(_) | Edit::Graft { .. } => Err(invalid("a graft cannot be made in a directory")),
        }
    }

    fn data(&mut self, mut data: &[u8]) -> io::Result<()> {
        let Some(file) = self.output()? else { return Ok(()) };
        while !data.is_empty() {
            let written = rustix::io::pwrite(&file.node, data, file.length).at(&file.path)?;
            (file.length, file.ends_in_hole) = (file.length + written as u64, false);
            data = &data[written..];
        }
        Ok(())
    }
}

/// The path that an edit changes.
pub fn subject(edit: &Edit) -> Option<&[u8]> {
    match edit {
        Edit::Hole(_) => None,
        Edit::Remove { path }
        | Edit::Dir { path, .. }
        | Edit::File { path, .. }
        | Edit::Rewrite { path, .. }
        | Edit::Special { path, .. }
        | Edit::Touch { path, .. }
        | Edit::Link { path, .. }
        | Edit::Graft { path, .. } => Some(path),
    }
}

pub fn check(edit: &Edit) -> io::Result<()> {
    let Some(path) = subject(edit) else { return Ok(()) };
    path::check(path).at(path)?;
    match edit {
        Edit::Dir { .. } | Edit::Touch { .. } => Ok(()),
        _ if path.is_empty() => Err(invalid("the root cannot be replaced")),
        Edit::Link { to, .. } => path::check(to).at(to),
        _ => Ok(()),
    }
}

/// A change of owner clears setuid bits and capabilities, and an ACL changes the mode: hence the order.
fn set_meta(node: &Node, meta: &Meta, kind: FileType, may_have_xattrs: bool) -> Result<(), Errno> {
    if meta.uid == u32::MAX || meta.gid == u32::MAX {
        return Err(Errno::INVAL);
    }
    let (uid, gid) = (Uid::from_raw(meta.uid), Gid::from_raw(meta.gid));
    fs::chownat(node, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
    let had = if may_have_xattrs { node.xattr_names()? } else { Vec::new() };
    let unwanted = had.iter().filter(|name| !meta.xattrs.keys().any(|wanted| wanted[..] == name[..]));
    let wanted = meta.xattrs.iter().map(|(name, value)| (&name[..], Some(&value[..])));
    for (name, value) in
        unwanted.map(|name| (&name[..], None)).chain(wanted).filter(|(name, _)| sys::is_kept(name))
    {
        match node.set_xattr(name, value) {
            // EINVAL: it names an id that this user namespace lacks.
            Ok(()) | Err(Errno::PERM | Errno::OPNOTSUPP | Errno::INVAL | Errno::NODATA) => {}
            Err(error) => return Err(error),
        }
    }
    if kind != FileType::Symlink {
        node.set_mode(meta.mode)?;
    }
    node.set_mtime(meta.mtime)
}
