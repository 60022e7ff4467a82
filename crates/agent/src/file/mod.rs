//! File operations. Each runs on a thread of its own, with the credentials of the user who asks.

mod inode;
mod pack;
mod search;
mod staged;
#[cfg(test)]
mod tests;
mod tree;
mod unpack;
mod upload;
mod walk;
mod watch;
mod write;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use marcot_protocol::edit::Time;
use marcot_protocol::file::{Entry, FileOp, FileOutput, FileRequest};
use marcot_protocol::mux::{MAX_DATA, Sender, Stream};
use marcot_protocol::{ByteString, Cause, Failure, Outcome};
use pollster::block_on;
use rustix::buffer::spare_capacity;
use rustix::fs::{CWD, FileType, OFlags, SeekFrom, Stat};
use rustix::io::Errno;

use self::upload::Upload;
use self::walk::{Next, Reach};
use crate::failure::Context;
use crate::paths::{self, shown};
use crate::tasks::as_user;

pub async fn answer(request: FileRequest, stream: Stream) {
    // Shared, so that there is still a way to say that no thread could be started.
    let shared = Arc::new(Mutex::new(stream));
    let stream = shared.clone();
    let outcome = as_user(request.user, move || {
        perform(&request.path, request.op, &mut stream.lock().unwrap_or_else(PoisonError::into_inner))
    });
    let outcome = outcome.await;
    if let Some(Ok(mut stream)) = Arc::into_inner(shared).map(Mutex::into_inner) {
        let _ = stream.tx.send(&FileOutput::Done(outcome)).await;
    }
}

fn perform(path: &[u8], op: FileOp, stream: &mut Stream) -> Outcome<()> {
    check_absolute(path)?;
    let (out, upload) = (&mut Reply(&mut stream.tx), &mut Upload::new(&mut stream.rx));
    match op {
        FileOp::Read { offset, length } => read(path, offset, length, out),
        FileOp::Write { mode, parents, condition, size } => {
            out.send(write::write(path, &write::Options { mode, parents, condition, size }, upload)?)
        }
        FileOp::Stat { follow } => {
            let (file, stat) = locate(path, follow)?;
            out.send(FileOutput::Entry(entry(path.to_vec(), &stat, file, b"")))
        }
        FileOp::List { depth } => walk::walk(path, &open_dir(path)?, Reach::Readable, &mut |found| {
            out.send(FileOutput::Entry(found.entry(path)))?;
            Ok(if found.depth < depth { Next::Descend } else { Next::Skip })
        }),
        FileOp::MakeDir { mode, parents } => tree::make_dir(path, mode, parents).context(shown(path)),
        FileOp::Move { to, replace } => {
            check_absolute(&to)?;
            tree::rename(path, &to, replace).context(format_args!("moving {} to {}", shown(path), shown(&to)))
        }
        FileOp::Remove { recursive } => tree::remove(path, recursive),
        FileOp::Glob { pattern, limit } => search::glob(path, &pattern, limit, out),
        FileOp::Grep { pattern, literal, ignore_case, include, limit } => {
            let pattern = search::Pattern::new(&pattern, literal, ignore_case)?;
            search::grep(path, &pattern, include.as_deref(), limit, out)
        }
        FileOp::Watch { recursive } => watch::watch(path, recursive, out),
        FileOp::Pack { name, follow } => pack::pack(path, &name, follow, &mut |data| out.data(data)),
        FileOp::Unpack { owners, size } => unpack::unpack(path, owners, size, upload),
        FileOp::Patch(how) => inode::patch(path, &how, upload),
        FileOp::Set { follow, new } => inode::set(path, follow, &new),
        FileOp::Link { target, hard } => inode::link(path, &target, hard).context(shown(path)),
    }
}

fn check_absolute(path: &[u8]) -> Outcome<()> {
    if path.starts_with(b"/") && !path.contains(&0) {
        return Ok(());
    }
    Err(Failure::new(Cause::Invalid, format!("{:?} is not an absolute path", shown(path))))
}

/// The answer to the host. Its calls block, and fail once the host has left.
struct Reply<'a>(&'a mut Sender);

impl Reply<'_> {
    fn send(&mut self, output: FileOutput) -> Outcome<()> {
        block_on(self.0.send(&output)).context("answering")
    }

    fn data(&mut self, data: Vec<u8>) -> Outcome<()> {
        block_on(self.0.data(data.into())).context("answering")
    }

    /// For long work that may have nothing to send.
    fn check_wanted(&self) -> Outcome<()> {
        if self.0.is_closed() { Err(Errno::PIPE).context("answering") } else { Ok(()) }
    }
}

/// Finds a file without opening it.
fn locate(path: &[u8], follow: bool) -> Outcome<(OwnedFd, Stat)> {
    let flags = if follow { OFlags::PATH } else { OFlags::PATH | OFlags::NOFOLLOW };
    paths::open_at(CWD, path, flags).context(shown(path))
}

fn open_dir(path: &[u8]) -> Outcome<OwnedFd> {
    paths::open(path, OFlags::RDONLY | OFlags::DIRECTORY).context(shown(path))
}

/// The directory that holds `path`, and the name in it.
fn parent(path: &[u8], make: bool) -> io::Result<(OwnedFd, &[u8])> {
    let (dir, name) = paths::split(path).ok_or(Errno::INVAL)?;
    let dir = if make { paths::make_dirs(dir) } else { paths::open(dir, OFlags::PATH | OFlags::DIRECTORY) };
    Ok((dir?, name))
}

/// Describes the file `name` in `dir`, or with an empty name `dir` itself.
fn entry(path: Vec<u8>, stat: &Stat, dir: impl AsFd, name: &[u8]) -> Entry {
    let target = paths::file_type(stat).is_symlink().then(|| rustix::fs::readlinkat(dir, name, Vec::new()));
    Entry {
        path: path.into(),
        mode: stat.st_mode,
        uid: stat.st_uid,
        gid: stat.st_gid,
        size: stat.st_size.unsigned_abs(),
        mtime: Time { seconds: stat.st_mtime, nanos: stat.st_mtime_nsec.try_into().unwrap_or_default() },
        target: target.and_then(Result::ok).map(|target| ByteString::from(target.into_bytes())),
    }
}

/// Up to `limit` bytes, and no more than one frame holds.
fn read_piece(file: impl AsFd, limit: u64) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(usize::try_from(limit).map_or(MAX_DATA, |limit| limit.min(MAX_DATA)));
    rustix::io::read(file, spare_capacity(&mut piece))?;
    Ok(piece)
}

fn not_regular(path: &[u8], stat: &Stat) -> Failure {
    match paths::file_type(stat) {
        FileType::Directory => Failure::io(shown(path), Errno::ISDIR),
        _ => Failure {
            cause: Cause::Invalid,
            errno: Some(libc::EINVAL),
            message: format!("{} is not a regular file", shown(path)),
        },
    }
}

fn read(path: &[u8], offset: u64, length: Option<u64>, out: &mut Reply) -> Outcome<()> {
    // Merely opening a fifo would disturb whoever waits to write to it. A device may have no end of its own.
    let (_, stat) = locate(path, true)?;
    match paths::file_type(&stat) {
        FileType::RegularFile => {}
        FileType::CharacterDevice | FileType::BlockDevice if length.is_some() => {}
        _ => return Err(not_regular(path, &stat)),
    }
    let file = paths::open(path, OFlags::RDONLY).context(shown(path))?;
    if offset > 0 {
        match rustix::fs::seek(&file, SeekFrom::Start(offset)) {
            // Beyond the largest file that there can be.
            Err(Errno::INVAL) => return Ok(()),
            result => result.context(shown(path))?,
        };
    }
    let mut left = length.unwrap_or(u64::MAX);
    while left > 0 {
        let piece = read_piece(&file, left).context(shown(path))?;
        if piece.is_empty() {
            break;
        }
        left -= piece.len() as u64;
        out.data(piece)?;
    }
    Ok(())
}
