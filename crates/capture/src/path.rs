//! Paths below the root, as bytes.

use std::io;

/// The most names in one path.
pub const MAX_DEPTH: usize = 2048;
const NAME_MAX: usize = 255;
/// How much of a path an error message shows.
const MAX_SHOWN: usize = 300;

pub fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, b"/", name].concat() }
}

/// The parent and the last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

pub fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// Refuses what is not a [`TreePath`](marcot_protocol::edit::TreePath), or is too deep.
pub fn check(path: &[u8]) -> io::Result<()> {
    let bad = |name: &[u8]| matches!(name, b"" | b"." | b"..") || name.len() > NAME_MAX || name.contains(&0);
    if !path.is_empty() && path.split(|&byte| byte == b'/').any(bad) {
        return Err(invalid("not a plain path below the root"));
    }
    if names(path).count() > MAX_DEPTH {
        return Err(invalid(format!("nested more than {MAX_DEPTH} deep; remove or ignore it")));
    }
    Ok(())
}

pub fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.into())
}

/// Names the path in an error.
pub trait At<T> {
    fn at(self, path: &[u8]) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &[u8]) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let shown = String::from_utf8_lossy(&path[..path.len().min(MAX_SHOWN)]);
            let more = if path.len() > MAX_SHOWN { "…" } else { "" };
            io::Error::new(error.kind(), format!("/{}{more}: {error}", shown.escape_debug()))
        })
    }
}
