//! Checking and following paths.

use marcot_api::{Code, Error, Result};

use super::{MAX_DEPTH, MAX_NAME};
use crate::exceeded;

/// As in Linux.
const MAX_LINKS_FOLLOWED: usize = 40;

pub(super) fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME {
        Err(exceeded(format!("a name is longer than {MAX_NAME} bytes")))
    } else if matches!(name, b"" | b"." | b"..") || name.contains(&0) || name.contains(&b'/') {
        Err(Error::invalid("a name is empty, `.` or `..`, or has a NUL"))
    } else {
        Ok(())
    }
}

/// The names in a path, checked.
pub(super) fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    if path.is_empty() {
        return Ok(Vec::new());
    }
    let names: Vec<_> = path.split(|&byte| byte == b'/').take(MAX_DEPTH + 1).collect();
    if names.len() > MAX_DEPTH {
        return Err(exceeded(format!("{} is more than {MAX_DEPTH} directories deep", brief(path))));
    }
    names.iter().try_for_each(|name| check_name(name)).map_err(|error| error.context(brief(path)))?;
    Ok(names)
}

pub(super) fn push(path: &mut Vec<u8>, name: &[u8]) {
    if !path.is_empty() {
        path.push(b'/');
    }
    path.extend_from_slice(name);
}

pub(super) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    let mut path = dir.to_vec();
    push(&mut path, name);
    path
}

/// The directories that lead to a path, from the top, without the root.
pub(super) fn parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (0..path.len()).filter(|&end| path[end] == b'/').map(|end| &path[..end])
}

/// Whether `path` is `dir` or below it.
pub(super) fn is_within(path: &[u8], dir: &[u8]) -> bool {
    dir.is_empty() || path.strip_prefix(dir).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
}

/// A path for a message: absolute, short, and without control characters.
pub(super) fn brief(path: &[u8]) -> String {
    const SHOWN: usize = 300;
    let text = String::from_utf8_lossy(&path[..path.len().min(SHOWN)]).replace(char::is_control, "?");
    format!("/{text}{}", if path.len() > SHOWN { "…" } else { "" })
}

pub(super) fn not_found(path: &[u8]) -> Error {
    failure(Code::NotFound, libc::ENOENT, format!("{} does not exist", brief(path)))
}

pub(super) fn not_a_directory(path: &[u8]) -> Error {
    failure(Code::InvalidArgument, libc::ENOTDIR, format!("{} is not a directory", brief(path)))
}

fn failure(code: Code, errno: i32, message: String) -> Error {
    let mut error = Error::new(code, message);
    error.errno = Some(errno);
    error
}

/// What following a path finds under a name.
pub(super) enum Found<D> {
    Dir(D),
    Link(Vec<u8>),
    File,
    Nothing,
}

/// Follows `path` as the kernel would inside `root`, except that what is missing is taken for a directory.
pub(super) fn resolve<D>(
    root: &D,
    path: &[u8],
    follow_last: bool,
    find: impl Fn(&D, &[u8]) -> Result<Found<D>>,
) -> Result<Vec<u8>> {
    let reversed = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
    let (mut ahead, mut followed) = (reversed(path), 0);
    let mut behind = Vec::<(Vec<u8>, Option<D>)>::new();
    let joined = |behind: &[(Vec<u8>, Option<D>)]| {
        behind.iter().map(|(name, _)| name.as_slice()).collect::<Vec<_>>().join(&b'/')
    };
    while let Some(name) = ahead.pop() {
        match &name[..] {
            b"" | b"." => continue,
            b".." => {
                behind.pop();
                continue;
            }
            name => check_name(name).map_err(|error| error.context(brief(path)))?,
        }
        if behind.len() == MAX_DEPTH {
            return Err(exceeded(format!("{} is more than {MAX_DEPTH} directories deep", brief(path))));
        }
        let dir = behind.last().map_or(Some(root), |(_, dir)| dir.as_ref());
        match dir.map_or(Ok(Found::Nothing), |dir| find(dir, &name))? {
            Found::Dir(dir) => behind.push((name, Some(dir))),
            Found::Link(target) if follow_last || !ahead.is_empty() => {
                followed += 1;
                if followed > MAX_LINKS_FOLLOWED {
                    let path = brief(path.strip_prefix(b"/").unwrap_or(path));
                    let message = format!("{path}: too many levels of symbolic links");
                    return Err(failure(Code::InvalidArgument, libc::ELOOP, message));
                }
                if target.starts_with(b"/") {
                    behind.clear();
                }
                ahead.extend(reversed(&target));
            }
            Found::File if !ahead.is_empty() => return Err(not_a_directory(&join(&joined(&behind), &name))),
            _ => behind.push((name, None)),
        }
    }
    Ok(joined(&behind))
}
