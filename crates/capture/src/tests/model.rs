//! A tree in memory. It is strict: an edit that the protocol does not allow is a panic.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use marcot_protocol::edit::{Edit, Meta, Origin, Sink, Special, Time};

use crate::path::{join, split};
use crate::rules::Rules;
use crate::writer::subject;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Dir,
    File(Vec<u8>),
    Special(Special),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Inode {
    pub kind: Kind,
    pub meta: Meta,
    /// The same for hard links.
    pub id: u64,
}

impl Inode {
    fn new(kind: Kind, meta: Meta) -> Inode {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Inode { kind, meta, id: NEXT.fetch_add(1, Ordering::Relaxed) }
    }
}

#[derive(Clone, Default)]
pub struct Tree(pub BTreeMap<Vec<u8>, Inode>);

fn below<'a>(path: &'a [u8], top: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(top)?;
    if top.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
}

impl Tree {
    /// Reads a directory with none of the code under test.
    pub fn walk(root: &Path) -> Tree {
        Tree::walk_over(root, root)
    }

    /// With `userxattr`, an overlay gives hard links different inode numbers, so `upper` is asked first.
    pub fn walk_over(root: &Path, upper: &Path) -> Tree {
        let (mut tree, mut inodes, mut waiting) = (Tree::default(), HashMap::new(), vec![Vec::new()]);
        while let Some(path) = waiting.pop() {
            let full = root.join(OsStr::from_bytes(&path));
            let stat = fs::symlink_metadata(&full).unwrap();
            let (major, minor) = (rustix::fs::major(stat.rdev()), rustix::fs::minor(stat.rdev()));
            let kind = match stat.file_type() {
                kind if kind.is_dir() => {
                    let children = fs::read_dir(&full).unwrap();
                    waiting.extend(children.map(|child| join(&path, child.unwrap().file_name().as_bytes())));
                    Kind::Dir
                }
                kind if kind.is_file() => Kind::File(fs::read(&full).unwrap()),
                kind if kind.is_symlink() => Kind::Special(Special::Symlink(
                    fs::read_link(&full).unwrap().into_os_string().into_vec().into(),
                )),
                kind if kind.is_fifo() => Kind::Special(Special::Fifo),
                kind if kind.is_char_device() => Kind::Special(Special::Char { major, minor }),
                kind if kind.is_block_device() => Kind::Special(Special::Block { major, minor }),
                _ => continue,
            };
            let mut inode = Inode::new(kind, read_meta(&full, &stat));
            if !stat.is_dir() {
                let stat = fs::symlink_metadata(upper.join(OsStr::from_bytes(&path))).unwrap_or(stat);
                inode.id = *inodes.entry((stat.dev(), stat.ino())).or_insert(inode.id);
            }
            tree.0.insert(path, inode);
        }
        tree
    }

    pub fn without(&self, rules: &Rules) -> Tree {
        let mut tree = self.clone();
        tree.0.retain(|path, inode| {
            !rules.ignores_ancestor(path) && !rules.ignores(path, inode.kind == Kind::Dir)
        });
        tree
    }

    pub fn unlinked(mut self) -> Tree {
        self.0.values_mut().zip(0..).for_each(|(inode, id)| inode.id = id);
        self
    }

    /// For each inode, all of its paths.
    fn groups(&self) -> HashMap<u64, Vec<&[u8]>> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        self.0.iter().for_each(|(path, inode)| groups.entry(inode.id).or_default().push(&path[..]));
        groups
    }

    /// One line for each path that differs.
    pub fn differences(&self, other: &Tree) -> Vec<String> {
        let groups = [self.groups(), other.groups()];
        let only_other = other.0.keys().filter(|path| !self.0.contains_key(*path));
        let differences = self.0.keys().chain(only_other).filter_map(|path| {
            let what = match (self.0.get(path), other.0.get(path)) {
                (Some(a), Some(b)) if a.kind != b.kind => {
                    format!("{:.80} and {:.80}", debug(&a.kind), debug(&b.kind))
                }
                (Some(a), Some(b)) if a.meta != b.meta => format!("{:?} and {:?}", a.meta, b.meta),
                (Some(a), Some(b)) if a.kind != Kind::Dir && groups[0][&a.id] != groups[1][&b.id] => {
                    "other hard links".into()
                }
                (Some(_), Some(_)) => return None,
                (Some(_), None) => "only in the first".into(),
                (None, _) => "only in the second".into(),
            };
            Some(format!("/{}: {what}", path.escape_ascii()))
        });
        differences.collect()
    }

    /// Sends the edits that turn `self` into `to`.
    pub fn send(&self, to: &Tree, sink: &mut dyn Sink) -> io::Result<()> {
        let (before, after) = (self.groups(), to.groups());
        let is_dir = |path: &[u8]| to.0.get(path).is_some_and(|inode| inode.kind == Kind::Dir);
        for path in self.0.keys().filter(|path| !to.0.contains_key(*path) && is_dir(split(path).0)) {
            sink.edit(Edit::Remove { path: path.clone().into() })?;
        }
        for (at, new) in &to.0 {
            let (path, meta, group) = (at.clone().into(), new.meta.clone(), &after[&new.id]);
            let old = self.0.get(at).filter(|old| old.kind == new.kind);
            let old = old.filter(|old| old.kind == Kind::Dir || before[&old.id] == *group);
            match &new.kind {
                _ if old.is_some_and(|old| old.meta == meta) => {}
                Kind::Dir => sink.edit(Edit::Dir { path, meta })?,
                _ if old.is_some() && group.len() == 1 => sink.edit(Edit::Touch { path, meta })?,
                _ if group[0] != at => sink.edit(Edit::Link { path, to: group[0].to_vec().into() })?,
                Kind::Special(special) => {
                    sink.edit(Edit::Special { path, special: special.clone(), meta })?
                }
                Kind::File(content) => {
                    sink.edit(Edit::File { path, meta })?;
                    for block in content.chunks(4096) {
                        match block == [0; 4096] {
                            true => sink.edit(Edit::Hole(4096))?,
                            false => sink.data(block)?,
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn put(&mut self, path: &[u8], inode: Option<Inode>) {
        let parent = self.0.get(split(path).0).map(|inode| &inode.kind);
        assert!(path.is_empty() || parent == Some(&Kind::Dir), "no parent for /{}", path.escape_ascii());
        if self.0.remove(path).is_some_and(|old| old.kind == Kind::Dir) {
            self.0.retain(|other, _| below(other, path).is_none());
        }
        self.0.extend(inode.map(|inode| (path.to_vec(), inode)));
    }

    fn change(&mut self, path: &[u8], change: impl Fn(&mut Inode)) {
        let id = self.0[path].id;
        self.0.values_mut().filter(|inode| inode.id == id).for_each(change);
    }
}

fn debug(value: &impl std::fmt::Debug) -> String {
    format!("{value:?}")
}

fn read_meta(path: &Path, stat: &fs::Metadata) -> Meta {
    let (mut names, mut value) = ([0; 1024], [0; 1024]);
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap();
    let names = names[..length].split(|&byte| byte == 0);
    let xattrs = names.filter(|name| !name.is_empty() && name != b"security.selinux").map(|name| {
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_vec().into(), value[..length].to_vec().into())
    });
    Meta {
        mode: (stat.mode() & 0o7777).try_into().unwrap(),
        uid: stat.uid(),
        gid: stat.gid(),
        mtime: Time { seconds: stat.mtime(), nanos: stat.mtime_nsec().try_into().unwrap() },
        xattrs: xattrs.collect(),
    }
}

/// What the host does with one capture.
pub struct Editor<'a> {
    lower: &'a Tree,
    previous: &'a Tree,
    tree: Tree,
    /// The edit that began the current file, and its content so far.
    file: Option<(Edit, Vec<u8>)>,
    report: Report,
}

#[derive(Debug, Default)]
pub struct Report {
    pub edits: Vec<Edit>,
    /// Of content, not counting holes.
    pub bytes: usize,
}

impl<'a> Editor<'a> {
    pub fn new(lower: &'a Tree, previous: &'a Tree) -> Editor<'a> {
        Editor { lower, previous, tree: previous.clone(), file: None, report: Report::default() }
    }

    pub fn finish(mut self) -> (Tree, Report) {
        self.close_file();
        (self.tree, self.report)
    }

    fn close_file(&mut self) {
        match self.file.take() {
            Some((Edit::File { path, meta }, content)) => {
                self.tree.put(&path, Some(Inode::new(Kind::File(content), meta)))
            }
            Some((Edit::Rewrite { path, meta }, content)) => self.tree.change(&path, |inode| {
                assert!(matches!(inode.kind, Kind::File(_)));
                (inode.kind, inode.meta) = (Kind::File(content.clone()), meta.clone());
            }),
            _ => {}
        }
    }
}

impl Sink for Editor<'_> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        if let Some(path) = subject(&edit) {
            let kind = debug(&edit);
            eprintln!("    {} /{}", kind.split(' ').next().unwrap(), path.escape_ascii());
        }
        self.report.edits.push(edit.clone());
        if !matches!(edit, Edit::Hole(_)) {
            self.close_file();
        }
        match edit {
            Edit::Hole(length) => {
                let content = &mut self.file.as_mut().unwrap().1;
                content.extend(vec![0; length.try_into().unwrap()]);
            }
            Edit::Remove { path } => self.tree.put(&path, None),
            Edit::Dir { path, meta } => match self.tree.0.get_mut(&path[..]) {
                Some(dir) if dir.kind == Kind::Dir => dir.meta = meta,
                _ => self.tree.put(&path, Some(Inode::new(Kind::Dir, meta))),
            },
            Edit::File { .. } | Edit::Rewrite { .. } => self.file = Some((edit, Vec::new())),
            Edit::Special { path, special, meta } => {
                self.tree.put(&path, Some(Inode::new(Kind::Special(special), meta)))
            }
            Edit::Touch { path, meta } => self.tree.change(&path, |inode| inode.meta = meta.clone()),
            Edit::Link { path, to } => {
                let inode = self.tree.0[&to[..]].clone();
                assert_ne!(inode.kind, Kind::Dir);
                self.tree.put(&path, Some(inode));
            }
            Edit::Graft { path, origin, source } => {
                let from = if origin == Origin::Lower { self.lower } else { self.previous };
                self.tree.put(&path, Some(from.0[&source[..]].clone()));
                for (other, inode) in &from.0 {
                    if let Some(rest) = below(other, &source).filter(|rest| !rest.is_empty()) {
                        self.tree.0.insert(join(&path, rest), inode.clone());
                    }
                }
            }
        }
        Ok(())
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.report.bytes += data.len();
        self.file.as_mut().unwrap().1.extend_from_slice(data);
        Ok(())
    }
}
