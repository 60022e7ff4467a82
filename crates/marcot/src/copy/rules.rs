//! Where a copy goes, given how its paths are spelled and what is there.

use marcot_api::{Code, Error, Result};

use super::{Item, Kind, shown};

/// What a source's spelling says.
#[derive(Clone)]
pub(super) struct Source {
    path: Vec<u8>,
    /// None after `/.`, `/..` and for the root, of which only the content is meant.
    name: Option<Vec<u8>>,
}

impl Source {
    pub(super) fn of(path: &[u8]) -> Source {
        Source { path: path.into(), name: split(path).1.map(Vec::from) }
    }

    /// What the top entry of its tar is called.
    pub(super) fn top(&self) -> &[u8] {
        self.name.as_deref().unwrap_or(b".")
    }

    pub(super) fn must_be_directory(&self) -> bool {
        self.name.is_none() || self.path.ends_with(b"/")
    }
}

/// What is at a destination.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Found {
    Nothing,
    Directory,
    Other,
}

pub(super) struct Target {
    /// It must exist.
    pub(super) directory: Vec<u8>,
    /// What the top is called in it. None if the top stands for the directory itself.
    pub(super) name: Option<Vec<u8>>,
    source: Source,
    path: Vec<u8>,
    found: Found,
}

impl Target {
    pub(super) fn new(source: &Source, path: &[u8], found: Found) -> Target {
        let (directory, name) = match (found, split(path)) {
            (Found::Directory, _) | (_, (_, None)) => (path, source.name.as_deref()),
            (_, (parent, name)) => (parent, name),
        };
        Target {
            directory: directory.into(),
            name: name.map(Vec::from),
            source: source.clone(),
            path: path.into(),
            found,
        }
    }

    /// Checks the rules that depend on what the source turns out to be.
    pub(super) fn admit(&self, top: &Item) -> Result<()> {
        let (from, to) = (shown(&self.source.path), shown(&self.path));
        match (top.kind == Kind::Directory, self.found) {
            (true, Found::Other) => Err(Error::new(
                Code::AlreadyExists,
                format!("cannot copy the directory {from} onto the file {to}"),
            )),
            (true, _) => Ok(()),
            (false, _) if self.source.must_be_directory() => {
                Err(Error::invalid(format!("{from} is not a directory")))
            }
            (false, Found::Nothing | Found::Other) if to.ends_with('/') => Err(self.no_directory(&self.path)),
            (false, _) => Ok(()),
        }
    }

    pub(super) fn no_directory(&self, directory: &[u8]) -> Error {
        Error::new(Code::NotFound, format!("there is no directory {}", shown(directory)))
            .hint("make it first")
    }

    /// The path of an item in the directory, which is empty for the directory itself.
    pub(super) fn relative(&self, names: &[Vec<u8>]) -> Vec<u8> {
        self.name.iter().chain(names).map(Vec::as_slice).collect::<Vec<_>>().join(&b'/')
    }
}

pub(super) fn without_end_slashes(mut path: &[u8]) -> &[u8] {
    while let [rest @ .., b'/'] = path
        && !rest.is_empty()
    {
        path = rest;
    }
    path
}

/// A path's directory, and its last name if that is a real one.
pub(super) fn split(path: &[u8]) -> (&[u8], Option<&[u8]>) {
    let path = without_end_slashes(path);
    let (parent, name) = match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
        None => (&b"."[..], path),
    };
    (parent, Some(name).filter(|name| !matches!(*name, b"" | b"." | b"..")))
}

/// The names in a path, without those that lead nowhere.
pub(super) fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Whether `path` is spelled as `directory` or as something in it.
pub(super) fn is_below(path: &[u8], directory: &[u8]) -> bool {
    let mut path = names(path);
    names(directory).all(|name| path.next() == Some(name)) && path.all(|name| name != b"..")
}
