//! What git's ignore files say of a path, without git.

use std::collections::HashMap;
use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::host::{Dir, as_path, join, parents};

pub(crate) const MAX_IGNORE_FILE: u64 = 1 << 20;

/// Like git, it passes over a pattern that is not valid.
pub(crate) fn patterns(text: &[u8]) -> Gitignore {
    // With this root, paths are matched as they are given.
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
        _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

#[derive(Clone)]
pub(crate) struct Ignores {
    top: Dir,
    /// Each directory's patterns, and whether it is the top of a repository, where those from above end.
    dirs: HashMap<Vec<u8>, (Gitignore, bool)>,
    /// The repository's `info/exclude`, and the user's file.
    general: [Gitignore; 2],
}

impl Ignores {
    pub fn new(top: &Dir, exclude: &Path) -> Ignores {
        let general = [
            patterns(&std::fs::read(exclude).unwrap_or_default()),
            GitignoreBuilder::new(".").build_global().0,
        ];
        Ignores { top: top.clone(), dirs: HashMap::new(), general }
    }

    fn of(&mut self, dir: &[u8]) -> &mut (Gitignore, bool) {
        self.dirs.entry(dir.into()).or_insert_with(|| {
            let text = self.top.read(&join(dir, b".gitignore"), MAX_IGNORE_FILE).unwrap_or_default();
            (patterns(&text), !dir.is_empty() && self.top.has(&join(dir, b".git")))
        })
    }

    /// Takes this for the directory's `.gitignore`.
    pub fn replace(&mut self, dir: &[u8], text: &[u8]) {
        self.of(dir).0 = patterns(text);
    }

    /// Whether a path is ignored, given that its parent is not.
    pub fn ignores(&mut self, path: &[u8], is_dir: bool) -> bool {
        for dir in parents(path).rev().chain([&b""[..]]) {
            let (patterns, is_top) = self.of(dir);
            let verdict =
                patterns.matched(as_path(&path[dir.len() + usize::from(!dir.is_empty())..]), is_dir);
            if !verdict.is_none() {
                return verdict.is_ignore();
            } else if *is_top {
                break;
            }
        }
        let mut verdicts = self.general.iter().map(|patterns| patterns.matched(as_path(path), is_dir));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }

    /// Whether a file, or a directory above it, is ignored.
    pub fn hides(&mut self, path: &[u8]) -> bool {
        parents(path).any(|dir| self.ignores(dir, true)) || self.ignores(path, false)
    }
}
