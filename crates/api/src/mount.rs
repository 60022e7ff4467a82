//! Host directories and volumes in a guest.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::{Error, Result};

/// Where a guest finds its assets.
#[doc(hidden)]
pub const ASSETS_DIR: &str = "/run/marcot/assets";

/// One of [`Options::mounts`](crate::Options::mounts). It reads and prints as `SOURCE:GUEST_DIR[:ro]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    pub source: MountSource,
    /// Absolute, with no `.`, `..` or doubled slash.
    pub target: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountSource {
    /// A directory of the host. It is `.` or `..`, or has a slash.
    Host(PathBuf),
    Volume(String),
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Mount> {
        let wrong = |problem: &str| {
            Error::invalid(format!("-v {text}: {problem}"))
                .hint("write HOST_DIR:GUEST_DIR[:ro] or VOLUME:GUEST_DIR[:ro], such as ./src:/src:ro")
        };
        let (source, target, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
            ["", ..] | [_] => return Err(wrong("it needs a source and a directory in the guest")),
            [source, target] | [source, target, "rw"] => (source, target, false),
            [source, target, "ro"] => (source, target, true),
            [_, target, mode] if target.starts_with('/') && !mode.contains('/') => {
                return Err(wrong(&format!("`{mode}` is neither ro nor rw")));
            }
            _ => return Err(wrong("it is ambiguous, since a path has a colon")),
        };
        let names: Vec<_> = target.split('/').filter(|name| !["", "."].contains(name)).collect();
        if !target.starts_with('/') || names.contains(&"..") || text.contains('\0') {
            return Err(wrong("the directory in the guest must be an absolute path without `..`"));
        }
        if names.is_empty() {
            return Err(wrong("nothing can be mounted on the guest's root"));
        }
        let source = match source.contains('/') || [".", ".."].contains(&source) {
            true => MountSource::Host(source.into()),
            false => MountSource::Volume(source.into()),
        };
        Ok(Mount { source, target: format!("/{}", names.join("/")), read_only })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            MountSource::Host(dir) => dir.display().fmt(f)?,
            MountSource::Volume(name) => name.fmt(f)?,
        }
        write!(f, ":{}{}", self.target, if self.read_only { ":ro" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_prints_in_one_spelling() {
        for (text, plain, host) in [
            ("./a b://x/./y/:rw", "./a b:/x/y", true),
            (".:/src:ro", ".:/src:ro", true),
            ("a/b:/x", "a/b:/x", true),
            ("cache:/x", "cache:/x", false),
        ] {
            let mount: Mount = text.parse().unwrap();
            assert_eq!((&*mount.to_string(), matches!(mount.source, MountSource::Host(_))), (plain, host));
        }
    }

    #[test]
    fn a_wrong_mount_says_what_is_wrong() {
        for (text, problem) in [
            ("/data", "needs a source"),
            (":/data", "needs a source"),
            ("/a:b", "absolute"),
            ("/a:/b/../c", "absolute"),
            ("/a://.", "root"),
            ("/a:/b:z", "neither ro nor rw"),
            ("/a:b:/c", "ambiguous"),
            ("/a:/b:/c:ro", "ambiguous"),
        ] {
            let error = text.parse::<Mount>().unwrap_err();
            assert!(error.message.contains(problem), "{text}: {error}");
        }
    }
}
