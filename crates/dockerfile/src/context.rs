//! The directory that COPY and ADD read. No path or link leads out of it.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use marcot::api::Code;
use marcot::{Error, Result};

use crate::ignore::{Ignore, WILDCARDS, names};
use crate::lines;

/// The kernel's limit on the links in one path.
const LINK_LIMIT: usize = 40;

pub struct Context {
    /// Without links.
    pub dir: PathBuf,
    ignore: Ignore,
}

/// Paths in the context.
#[derive(Default)]
pub struct Listing {
    pub paths: Vec<PathBuf>,
    /// Fifos, sockets and devices.
    pub skipped: Vec<PathBuf>,
}

impl Context {
    pub fn open(dir: &Path, dockerfile: Option<&Path>) -> Result<Context> {
        let Some(dir) = dir.canonicalize().ok().filter(|dir| dir.is_dir()) else {
            return Err(Error::new(Code::NotFound, format!("the context {} is no directory", dir.display())));
        };
        let own = dockerfile.map(|file| file.with_added_extension("dockerignore"));
        let mut files =
            own.into_iter().chain([".dockerignore", ".containerignore"].map(|name| dir.join(name)));
        let parse = |file: PathBuf| {
            Ignore::parse(&lines::read(&file)?).map_err(|error| error.context(file.display()))
        };
        let ignore = files.find(|file| file.exists()).map(parse).transpose()?.unwrap_or_default();
        Ok(Context { dir, ignore })
    }

    /// A path without links, as if the context were the root. Nothing, if it is missing or ignored.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let parts = |path: &Path| {
            path.components().rev().map(|it| OsString::from(it.as_os_str())).collect::<Vec<_>>()
        };
        let (mut left, mut real, mut links) = (parts(path), PathBuf::new(), 0);
        while let Some(part) = left.pop() {
            match Path::new(&part).components().next()? {
                Component::RootDir => real.clear(),
                Component::ParentDir => _ = real.pop(),
                Component::Normal(name) => real.push(name),
                _ => {}
            }
            let place = self.dir.join(&real);
            if self.ignore.hides(&real) && !(place.is_dir() && self.ignore.may_spare_below(&real)) {
                return None;
            }
            if place.symlink_metadata().ok()?.is_symlink() {
                links += 1;
                left.extend(parts(&place.read_link().ok().filter(|_| links <= LINK_LIMIT)?));
                real.pop();
            }
        }
        Some(real)
    }

    /// Fails if a source is missing. A pattern may match nothing.
    pub fn require(&self, source: &str) -> Result<()> {
        let path = names(source).join("/");
        if source.contains(WILDCARDS) || self.resolve(path.as_ref()).is_some() {
            return Ok(());
        }
        Err(Error::new(Code::NotFound, format!("there is no {source} in the context")).hint(
            match self.ignore.hides(path.as_ref()) {
                true => ".dockerignore leaves it out".into(),
                false => format!("paths and links start at {}, and cannot leave it", self.dir.display()),
            },
        ))
    }

    /// The names in a directory, sorted. Anything else has none.
    pub fn children(&self, dir: &Path) -> Result<Vec<OsString>> {
        self.resolve(dir)
            .filter(|real| self.dir.join(real).is_dir())
            .map_or(Ok(Vec::new()), |real| self.names(&real))
    }

    fn names(&self, real: &Path) -> Result<Vec<OsString>> {
        let names = fs_err::read_dir(self.dir.join(real))?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    /// Lists a source with all below it. Gives its path without links, if `.dockerignore` left anything of it.
    pub fn list(&self, source: &Path, listing: &mut Listing) -> Result<Option<PathBuf>> {
        let (Some(real), before) = (self.resolve(source), listing.paths.len()) else { return Ok(None) };
        self.walk(&real, listing)?;
        Ok((listing.paths.len() > before).then_some(real))
    }

    fn walk(&self, real: &Path, listing: &mut Listing) -> Result<()> {
        let is_hidden = self.ignore.hides(real);
        if is_hidden && !self.ignore.may_spare_below(real) {
            return Ok(());
        }
        let kind = fs_err::symlink_metadata(self.dir.join(real))?.file_type();
        if !is_hidden {
            let is_plain = kind.is_dir() || kind.is_file() || kind.is_symlink();
            if is_plain { &mut listing.paths } else { &mut listing.skipped }.push(real.into());
        }
        let names = if kind.is_dir() { self.names(real)? } else { Vec::new() };
        names.iter().try_for_each(|name| self.walk(&real.join(name), listing))
    }
}
