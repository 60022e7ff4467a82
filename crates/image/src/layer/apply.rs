//! Lays a layer over a tree.
//!
//! Every path is resolved inside the tree, as if it were the root, so no member can reach anything else.

use std::collections::HashMap;

use marcot_api::{Code, Error, Result};
use marcot_store::{
    Batch, Blob, ByteString, Editor, Entry, Kind, MAX_DEPTH, MAX_NAME, MAX_TARGET, Meta, Special, TreeId,
};
use rustix::io::Errno;

use super::Layer;
use crate::digest::Digest;
use crate::tar::{Member, Shape, join, names};

pub const WHITEOUT: &[u8] = b".wh.";
/// Names that start so are aufs's own, and are neither files nor whiteouts.
const RESERVED: &[u8] = b".wh..wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

const MAX_PATH: usize = 16 << 10;
/// All of one file's attributes. No single one on a root disk can be longer.
const MAX_XATTR_BYTES: usize = 65535;
const MAX_MAJOR: u32 = 0xfff;
const MAX_MINOR: u32 = 0xf_ffff;

/// What names that start with `.wh.` mean.
#[derive(Clone, Copy, PartialEq)]
pub enum Names {
    Whiteouts,
    Literal,
}

pub fn apply(batch: &Batch, layer: &Layer, lower: Option<TreeId>, names: Names) -> Result<TreeId> {
    let editor = Editor::new(batch, lower)?;
    let mut applier = Applier { editor, names, written: HashMap::new(), plain_dir: Vec::new() };
    let (mut tar, mut files) = layer.open(batch);
    while let Some(member) = tar.next()? {
        let blob = matches!(member.shape, Shape::File { .. }).then(|| files.next()).transpose()?;
        let shown = &member.path[..member.path.len().min(MAX_NAME)];
        applier.add(&member, blob).map_err(|error| error.context(shown.escape_ascii()))?;
    }
    applier.editor.finish()
}

struct Applier {
    editor: Editor,
    names: Names,
    /// What this layer has made or written into. Its whiteouts spare that, wherever in the tar they stand.
    /// Paths are hashed, so that long ones take no more memory.
    written: HashMap<Digest, Below>,
    /// The last directory written into whose path has no link in it. Members come in runs.
    plain_dir: Vec<u8>,
}

#[derive(PartialEq)]
enum Below {
    AnyLayer,
    ThisLayerOnly,
}

impl Applier {
    fn add(&mut self, member: &Member, blob: Option<Blob>) -> Result<()> {
        let parts = clean(&member.path)?;
        // As in Docker, no member changes the root itself.
        let Some((name, parents)) = parts.split_last() else { return Ok(()) };
        let hides = self.names == Names::Whiteouts;
        // overlayfs would read this device as a whiteout.
        let is_whiteout = member.shape == Shape::Special(Special::Char { major: 0, minor: 0 });
        if hides && parents.iter().any(|part| part.starts_with(WHITEOUT)) {
            return Ok(());
        }
        let hidden = name.strip_prefix(WHITEOUT).filter(|_| hides).or(is_whiteout.then_some(name));
        let dir = self.directory(parents.join(&b'/'))?;
        match hidden {
            Some(_) if *name == OPAQUE => return self.hide_below(dir),
            Some(hidden) if name.starts_with(RESERVED) || matches!(hidden, b"" | b"." | b"..") => {
                return Ok(());
            }
            Some(hidden) => return self.hide(join(&dir, hidden)),
            None => {}
        }

        let path = join(&dir, name);
        let mut meta = kept(member)?;
        match (&member.shape, blob) {
            (Shape::Link(target), _) => self.link(&path, target)?,
            (Shape::Special(special), _) => {
                check(special)?;
                if let Special::Symlink(_) = special {
                    meta.mode = 0o777;
                }
                self.editor.set(&path, Entry::special(meta, special.clone()))?;
            }
            (_, Some(blob)) => self.editor.set(&path, Entry::file(meta, blob))?,
            (_, None) => self.editor.dir(&path, meta)?,
        }
        self.written.entry(Digest::of(&path)).or_insert(Below::AnyLayer);
        Ok(())
    }

    /// Follows the links in a directory's path, and makes what is missing of it.
    fn directory(&mut self, path: Vec<u8>) -> Result<Vec<u8>> {
        if path == self.plain_dir {
            return Ok(path);
        }
        let dir = self.make(&path).or_else(|error| {
            if error.errno != Some(Errno::NOTDIR.raw_os_error()) {
                return Err(error);
            }
            // A file is in the way, and the layer has no member for the directory that replaces it.
            path.split(|&byte| byte == b'/').try_fold(Vec::new(), |dir, name| self.make(&join(&dir, name)))
        })?;
        self.plain_dir = if dir == path { path } else { Vec::new() };
        Ok(dir)
    }

    fn make(&mut self, path: &[u8]) -> Result<Vec<u8>> {
        let resolved = self.editor.resolve(path, true)?;
        // What leads to it was noted when it was written. Looking at each again costs the square of its depth.
        if self.written.contains_key(&Digest::of(&resolved)) && self.is_dir(&resolved)? {
            return Ok(resolved);
        }
        let mut dir = Vec::new();
        for name in resolved.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            dir = join(&dir, name);
            if !self.is_dir(&dir)? {
                self.editor.dir(&dir, Meta { mode: 0o755, ..Meta::default() })?;
            }
            self.written.entry(Digest::of(&dir)).or_insert(Below::AnyLayer);
        }
        Ok(dir)
    }

    fn is_dir(&mut self, path: &[u8]) -> Result<bool> {
        Ok(self.editor.get(path)?.is_some_and(|entry| entry.is_dir()))
    }

    fn link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let broken = || {
            let target = target.escape_ascii();
            Error::new(
                Code::Corrupt,
                format!("it is a hard link to {target}, which is missing or a directory"),
            )
        };
        let parts = clean(target)?;
        let (name, parents) = parts.split_last().ok_or_else(broken)?;
        let to = join(&self.editor.resolve(&parents.join(&b'/'), true)?, name);
        match self.editor.get(&to)? {
            None | Some(Entry { kind: Kind::Dir(_), .. }) => Err(broken()),
            Some(_) if to == path => Ok(()),
            Some(_) => self.editor.link(path, &to),
        }
    }

    /// Removes what lower layers have at and below `path`.
    fn hide(&mut self, path: Vec<u8>) -> Result<()> {
        if self.written.contains_key(&Digest::of(&path)) {
            self.hide_below(path)
        } else {
            self.editor.remove(&path)
        }
    }

    fn hide_below(&mut self, dir: Vec<u8>) -> Result<()> {
        let mut pending = vec![dir];
        while let Some(dir) = pending.pop() {
            let done =
                self.written.insert(Digest::of(&dir), Below::ThisLayerOnly) == Some(Below::ThisLayerOnly);
            if done || !self.is_dir(&dir)? {
                continue;
            }
            for (name, _) in self.editor.children(&dir)? {
                let path = join(&dir, &name);
                if self.written.contains_key(&Digest::of(&path)) {
                    pending.push(path);
                } else {
                    self.editor.remove(&path)?;
                }
            }
        }
        Ok(())
    }
}

/// Refuses a path that is deeper than any tree, so that neither the rest of its tar nor what leads up to it
/// has to be worked through. The deepest directory may still have an opaque mark in it.
pub fn check_depth(path: &[u8]) -> Result<()> {
    if path.len() <= 2 * MAX_DEPTH || names(path).len() <= MAX_DEPTH + 1 {
        return Ok(());
    }
    let start = path[..MAX_NAME].escape_ascii();
    Err(Error::new(Code::LimitExceeded, format!("{start}… is more than {MAX_DEPTH} directories deep")))
}

/// As [`names`], for a path that a file can have.
fn clean(path: &[u8]) -> Result<Vec<&[u8]>> {
    if path.len() > MAX_PATH {
        return Err(too_long("its path", MAX_PATH));
    }
    if path.contains(&0) {
        return Err(Error::new(Code::Corrupt, "its path has a NUL byte"));
    }
    Ok(names(path))
}

/// The metadata without the attributes that Linux could not hold, that would steer overlayfs, or that belong
/// to the host that built the image.
fn kept(member: &Member) -> Result<Meta> {
    let is_kept = |name: &ByteString| {
        let within = |prefix: &[u8]| name.len() > prefix.len() && name.starts_with(prefix);
        let is_acl = |kind: &[u8]| name.strip_prefix(b"system.posix_acl_") == Some(kind);
        let known = match &member.shape {
            Shape::Dir => within(b"user.") || is_acl(b"access") || is_acl(b"default"),
            Shape::File { .. } => within(b"user.") || is_acl(b"access"),
            Shape::Special(Special::Symlink(_)) | Shape::Link(_) => false,
            Shape::Special(_) => is_acl(b"access"),
        };
        (known || within(b"trusted.") || within(b"security."))
            && !(name.starts_with(b"trusted.overlay.") || name.starts_with(b"user.overlay."))
            && name.as_slice() != b"security.selinux"
            && name.len() <= MAX_NAME
            && !name.contains(&0)
    };
    let mut meta = member.meta.clone();
    meta.xattrs.retain(|name, _| is_kept(name));
    if meta.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_XATTR_BYTES {
        return Err(too_long("its set of extended attributes", MAX_XATTR_BYTES));
    }
    Ok(meta)
}

fn check(special: &Special) -> Result<()> {
    match special {
        Special::Symlink(target) if target.len() > MAX_TARGET => Err(too_long("its target", MAX_TARGET)),
        Special::Symlink(target) if target.is_empty() || target.contains(&0) => {
            Err(Error::new(Code::Corrupt, "its target is empty or has a NUL byte"))
        }
        Special::Char { major, minor } | Special::Block { major, minor }
            if *major > MAX_MAJOR || *minor > MAX_MINOR =>
        {
            Err(Error::new(Code::Corrupt, format!("Linux has no device {major}:{minor}")))
        }
        _ => Ok(()),
    }
}

fn too_long(what: &str, limit: usize) -> Error {
    Error::new(Code::LimitExceeded, format!("{what} is longer than {limit} bytes"))
}
