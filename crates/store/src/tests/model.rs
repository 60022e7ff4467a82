//! A plain file system in memory, against which trees are checked.

use std::collections::{BTreeMap, HashMap};
use std::io;

use marcot_protocol::edit::{Edit, Origin, Sink};
use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::*;

type Path = Vec<u8>;

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Dir,
    /// `None` is a byte of a hole.
    File(Vec<Option<u8>>),
    Special(Special),
}

/// Each path with its metadata, its content, and the first name of its inode.
pub type View = BTreeMap<Path, (Meta, Content, Path)>;

#[derive(Clone)]
pub struct Model {
    names: BTreeMap<Path, usize>,
    inodes: Vec<(Meta, Content)>,
    writing: usize,
}

pub enum Step {
    Edit(Edit),
    Data(Vec<u8>),
}

impl Step {
    pub fn apply(&self, sink: &mut dyn Sink) {
        match self {
            Step::Edit(edit) => sink.edit(edit.clone()).unwrap(),
            Step::Data(data) => sink.data(data).unwrap(),
        }
    }
}

pub fn within(path: &[u8], dir: &[u8]) -> bool {
    dir.is_empty() || path == dir || path.starts_with(&[dir, b"/"].concat())
}

pub fn view(store: &Store, tree: TreeId) -> View {
    let (mut view, mut first_names) = (View::new(), HashMap::<Entry, Path>::new());
    let mut entries = BTreeMap::new();
    let note = |path: &[u8], entry: &Entry| {
        assert_eq!(entries.insert(path.to_vec(), entry.clone()), None);
        Ok(())
    };
    store.walk(tree, b"", note).unwrap();
    for (path, entry) in entries {
        let content = match &entry.kind {
            Kind::Dir(_) => Content::Dir,
            Kind::Special(special) => Content::Special(special.clone()),
            Kind::File(blob) => {
                let mut bytes = store.read_blob(*blob).unwrap().into_iter();
                let extents = store.blob_reader(*blob).extents().unwrap();
                let holes = extents.iter().flat_map(|extent| (0..extent.length).map(|_| extent.hole));
                Content::File(holes.map(|hole| bytes.next().filter(|_| !hole)).collect())
            }
        };
        let first =
            entry.link.map_or(&path, |_| first_names.entry(entry.clone()).or_insert(path.clone())).clone();
        view.insert(path, (entry.meta, content, first));
    }
    view
}

impl Model {
    pub fn new() -> Model {
        Model { names: [(Vec::new(), 0)].into(), inodes: vec![(meta(0o755), Content::Dir)], writing: 0 }
    }

    pub fn view(&self) -> View {
        let mut first_names = HashMap::new();
        let entries = self.names.iter().map(|(path, &inode)| {
            let (meta, content) = self.inodes[inode].clone();
            (path.clone(), (meta, content, first_names.entry(inode).or_insert(path).to_vec()))
        });
        entries.collect()
    }

    fn put(&mut self, path: &[u8], meta: Meta, content: Content) {
        self.inodes.push((meta, content));
        self.writing = self.inodes.len() - 1;
        self.name(path, self.writing);
    }

    fn name(&mut self, path: &[u8], inode: usize) {
        let parent = &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)];
        assert_eq!(self.inodes[self.names[parent]].1, Content::Dir);
        self.names.retain(|other, _| !within(other, path));
        self.names.insert(path.to_vec(), inode);
    }

    fn pick(&self, rng: &mut StdRng, wanted: impl Fn(&Content) -> bool) -> Option<Path> {
        self.names
            .iter()
            .filter(|(_, inode)| wanted(&self.inodes[**inode].1))
            .choose(rng)
            .map(|(path, _)| path.clone())
    }

    /// Makes random changes, and returns them as a capture would send them. Few values are in use, so that
    /// different inodes often look alike.
    pub fn change(&mut self, rng: &mut StdRng, count: usize) -> Vec<Step> {
        let mut steps = Vec::new();
        for round in 0..count {
            let dir = self.pick(rng, |content| *content == Content::Dir).unwrap();
            let name = *[&b"a"[..], b"b", b"a b", b"a.", b"\xff\\"].choose(rng).unwrap();
            let fresh = if dir.is_empty() { name.to_vec() } else { [&dir[..], name].join(&b'/') };
            let path = ByteString::from(fresh.clone());
            let mut meta = meta(*[0o644, 0o4755].choose(rng).unwrap());
            if rng.random_ratio(1, 4) {
                meta =
                    Meta { uid: 70_000, mtime: Time { seconds: rng.random_range(-2..2), nanos: 5 }, ..meta };
                meta.xattrs.insert(ByteString::from("user.x"), ByteString::from([rng.random_range(0..2)]));
            }
            let any = self.pick(rng, |_| true).unwrap();
            let file = self.pick(rng, |content| matches!(content, Content::File(_)));
            let linkable = self.pick(rng, |content| *content != Content::Dir);
            let edit = match (rng.random_range(0..12), file, linkable) {
                (0..=2, ..)
                    if round == 0 && !any.is_empty() && !within(&fresh, &any) && !within(&any, &fresh) =>
                {
                    let moved: Vec<_> =
                        self.names.clone().into_iter().filter(|(old, _)| within(old, &any)).collect();
                    self.names.retain(|old, _| !within(old, &any));
                    moved
                        .iter()
                        .for_each(|(old, inode)| self.name(&[&fresh, &old[any.len()..]].concat(), *inode));
                    steps.push(Step::Edit(Edit::Remove { path: any.clone().into() }));
                    steps.push(Step::Edit(Edit::Graft {
                        path,
                        origin: Origin::Previous,
                        source: any.into(),
                    }));
                    continue;
                }
                (3, ..) => Edit::Remove { path },
                (4, ..) => Edit::Touch { path: any.into(), meta },
                (5, Some(file), _) => Edit::Rewrite { path: file.into(), meta },
                (6 | 7, _, Some(to)) if !within(&to, &fresh) => Edit::Link { path, to: to.into() },
                (8, ..) => {
                    let specials = [
                        Special::Fifo,
                        Special::Symlink(ByteString::from("a")),
                        Special::Block { major: 1, minor: 2 },
                    ];
                    Edit::Special { path, special: specials.choose(rng).unwrap().clone(), meta }
                }
                (9 | 10, ..) => Edit::File { path, meta },
                _ => Edit::Dir { path, meta },
            };
            let pieces = if matches!(edit, Edit::File { .. } | Edit::Rewrite { .. }) {
                rng.random_range(0..3)
            } else {
                0
            };
            let content = (0..pieces).map(|_| match rng.random_range(0..3) {
                0 => Step::Edit(Edit::Hole(3)),
                byte => Step::Data(vec![byte; 2]),
            });
            for step in [Step::Edit(edit)].into_iter().chain(content) {
                step.apply(self);
                steps.push(step);
            }
        }
        steps
    }

    fn extend(&mut self, bytes: impl Iterator<Item = Option<u8>>) {
        let Content::File(content) = &mut self.inodes[self.writing].1 else {
            panic!("content outside a file")
        };
        content.extend(bytes);
    }
}

impl Sink for Model {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        match edit {
            Edit::Remove { path } => self.names.retain(|other, _| !within(other, &path)),
            Edit::Dir { path, meta } => match self.names.get(&path[..]) {
                Some(&inode) if self.inodes[inode].1 == Content::Dir => self.inodes[inode].0 = meta,
                _ => self.put(&path, meta, Content::Dir),
            },
            Edit::File { path, meta } => self.put(&path, meta, Content::File(Vec::new())),
            Edit::Rewrite { path, meta } => {
                self.writing = self.names[&path[..]];
                self.inodes[self.writing] = (meta, Content::File(Vec::new()));
            }
            Edit::Hole(length) => self.extend((0..length).map(|_| None)),
            Edit::Special { path, special, meta } => self.put(&path, meta, Content::Special(special)),
            Edit::Touch { path, meta } => self.inodes[self.names[&path[..]]].0 = meta,
            Edit::Link { path, to } => self.name(&path, self.names[&to[..]]),
            Edit::Graft { .. } => panic!("only capture sends grafts"),
        }
        Ok(())
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.extend(data.iter().copied().map(Some));
        Ok(())
    }
}

pub fn apply(batch: &Batch, base: Option<TreeId>, steps: &[Step]) -> TreeId {
    let mut editor = Editor::new(batch, base).unwrap();
    steps.iter().for_each(|step| step.apply(&mut editor));
    editor.finish().unwrap()
}

/// A line of random states, each as a tree and as a model.
pub fn history(batch: &Batch, seed: u64) -> Vec<(TreeId, Model)> {
    let (mut rng, mut model, mut tree) = (StdRng::seed_from_u64(seed), Model::new(), None);
    let states = (0..10).map(|_| {
        let count = rng.random_range(1..16);
        let next = apply(batch, tree, &model.change(&mut rng, count));
        tree = Some(next);
        (next, model.clone())
    });
    states.collect()
}
