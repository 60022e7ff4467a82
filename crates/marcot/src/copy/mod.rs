//! Copies files by the rules of `docker cp`.
//!
//! A source, which is a walk of the host or a guest's tar, hands checked [`Item`]s to a [`Sink`], which is a
//! directory of the host or a tar for a guest. All of it runs on one blocking thread.

mod archive;
mod extract;
mod guest;
mod rules;
#[cfg(test)]
mod tests;
mod walk;

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use marcot_api::{Code, Error, Event, Place, Result, Text};
use serde::Serialize;

use self::guest::Copier;
use self::rules::Source;
use crate::Client;
use crate::link::{Link, in_background};

/// One side of a copy.
pub enum Endpoint<Tar> {
    Host(PathBuf),
    /// As in Docker, a relative path starts at the root.
    Sandbox {
        name: String,
        path: Text,
    },
    Tar(Tar),
}

/// What [`Client::copy`] is to do. At least one side is a sandbox, which may be stopped.
pub struct CopyFiles {
    pub from: Endpoint<Box<dyn Read + Send>>,
    pub to: Endpoint<Box<dyn Write + Send>>,
    /// Copies what a link at `from` points to, and not the link.
    pub follow: bool,
    /// Keeps owners. Otherwise the copies belong to the sandbox's user, or on the host to the caller.
    pub owners: bool,
    /// Who writes in the sandbox. Default: its user, or with `owners` root. Reading is always root's.
    pub user: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Copied {
    /// Of the files' content, or of the tar if one side is a tar.
    pub size: u64,
    /// The node that copying in made, if history is on.
    pub node: Option<String>,
}

impl Client {
    /// Copies a file or a directory, and tells `report` of notices and progress.
    ///
    /// | `from` | `to` is missing | `to` is a file | `to` is a directory |
    /// |---|---|---|---|
    /// | a file | it is made, unless it ends in `/` | it is replaced | the file goes into it |
    /// | a directory | it is made | an error | the directory goes into it, or after `/.` its content |
    ///
    /// Copying out writes nothing beyond `to`, follows no link at or below it, makes no device, and drops
    /// setuid and setgid bits. Each file appears whole or not at all. Dropping the future stops the copy.
    pub async fn copy(&self, copy: CopyFiles, report: impl FnMut(Event)) -> Result<Copied> {
        in_background(self, report, move |link| copy.perform(link)).await
    }
}

impl CopyFiles {
    fn perform(self, link: &Link) -> Result<Copied> {
        let copier = Copier::new(link.clone());
        let root = || Some("0:0".to_string());
        let place = |sandbox, path: Text, user| {
            let path = if path.0.starts_with(b"/") { path } else { Text([b"/", &*path.0].concat()) };
            Place { sandbox, path, user }
        };
        let (follow, owners) = (self.follow, self.owners);
        let writer = self.user.or_else(|| root().filter(|_| owners));
        let notice = |message: String| link.notice(message);
        let node = match (self.from, self.to) {
            (Endpoint::Host(from), Endpoint::Sandbox { name, path }) => {
                let source = Source::of(from.as_os_str().as_bytes());
                copier.expect(walk::size(&from, follow)?);
                let mut upload = copier.uploader(place(name, path, writer), &source, owners)?;
                walk::read(&from, follow, &mut copier.metered(&mut upload), &notice)?;
                upload.finish()?
            }
            (Endpoint::Sandbox { name, path }, Endpoint::Host(to)) => {
                let from = place(name, path, root());
                let source = Source::of(&from.path.0);
                let mut extractor = extract::Extractor::new(&to, &source, owners, &notice)?;
                archive::read(
                    copier.download(from, &source, follow),
                    source.top(),
                    &mut copier.metered(&mut extractor),
                )?;
                extractor.finish()?;
                None
            }
            (Endpoint::Sandbox { name, path }, Endpoint::Sandbox { name: other, path: to }) => {
                let (from, to) = (place(name, path, root()), place(other, to, writer));
                if from.sandbox == to.sandbox && rules::is_below(&to.path.0, &from.path.0) {
                    return Err(Error::invalid(format!("cannot copy {} into itself", from.path)));
                }
                let source = Source::of(&from.path.0);
                let mut upload = copier.uploader(to, &source, owners)?;
                archive::read(
                    copier.download(from, &source, follow),
                    source.top(),
                    &mut copier.metered(&mut upload),
                )?;
                upload.finish()?
            }
            (Endpoint::Sandbox { name, path }, Endpoint::Tar(mut tar)) => {
                let from = place(name, path, root());
                let source = Source::of(&from.path.0);
                pour(&mut copier.counted(copier.download(from, &source, follow)), &mut tar)?;
                tar.flush()?;
                None
            }
            (Endpoint::Tar(tar), Endpoint::Sandbox { name, path }) => {
                let mut upload = copier.upload(place(name, path, writer), owners);
                pour(&mut copier.counted(tar), &mut upload)?;
                upload.finish()?
            }
            _ => {
                return Err(Error::invalid("neither side of the copy is in a sandbox")
                    .hint("write one as SANDBOX:PATH"));
            }
        };
        Ok(Copied { size: copier.finish(), node })
    }
}

/// The deepest directory. Each level holds a descriptor open.
const MAX_DEPTH: usize = 512;

/// How much is read or sent at a time.
const CHUNK: usize = 256 << 10;

/// Names from the top of the copy down. None is empty, `.` or `..`, or has a slash; the top itself has none.
type Names = Vec<Vec<u8>>;

/// A file of any kind. Items come top first, and each directory is followed at once by all that is below it.
#[derive(Debug)]
struct Item {
    names: Names,
    kind: Kind,
    mode: u32,
    uid: u32,
    gid: u32,
    mtime: u64,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Directory,
    /// The content holds the ranges `data`, one after the other. The rest is holes.
    File {
        size: u64,
        data: Vec<Range<u64>>,
    },
    Symlink {
        target: Vec<u8>,
    },
    HardLink {
        to: Names,
    },
    Fifo,
    Device {
        block: bool,
        major: u32,
        minor: u32,
    },
}

trait Sink {
    /// Takes from `content` exactly what a file's ranges hold.
    fn put(&mut self, item: &Item, content: &mut dyn Read) -> Result<()>;
}

/// Like `io::copy`, in large pieces.
fn pour(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<u64> {
    pour_through(&mut vec![0; CHUNK], from, to)
}

fn pour_through(buffer: &mut [u8], from: &mut dyn Read, to: &mut dyn Write) -> io::Result<u64> {
    let mut total = 0;
    loop {
        match from.read(buffer) {
            Ok(0) => return Ok(total),
            Ok(length) => {
                to.write_all(&buffer[..length])?;
                total += length as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Pours `size` bytes, all of which must be there.
fn pour_exactly(size: u64, buffer: &mut [u8], from: &mut dyn Read, to: &mut dyn Write) -> Result<()> {
    if pour_through(buffer, &mut from.take(size), to)? < size {
        return Err(Error::new(Code::Corrupt, "the content ended early").hint("copy it again"));
    }
    Ok(())
}

fn shown(path: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(path)
}
