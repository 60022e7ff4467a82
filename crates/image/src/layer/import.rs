//! Takes a tar apart into the store: one thread produces and hashes it, one parses it, and several store files.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::sync::{Mutex, OnceLock};
use std::thread;

use marcot_api::{Code, Error, Result};
use marcot_store::{Batch, Blob};

use super::Layer;
use super::apply::check_depth;
use super::pipe::{Drain, Feed, Slice, pipe};
use crate::joined;
use crate::tar::Shape;
use crate::tar::read::{Reader, cut_off};

/// More than these only wait for the producer.
const MAX_WORKERS: usize = 6;
const QUEUED_FILES: usize = 2048;
/// Each takes some memory until the layer is in.
const MAX_MEMBERS: u64 = 1 << 23;

enum Piece {
    Data(Slice),
    Hole(u64),
}

/// The content of the file with this number.
type Job = (usize, Receiver<Piece>);

/// What vouches that a tar is whole.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The caller knows its digest, or wrote it.
    Any,
    /// Only the mark at its end.
    Marked,
}

/// Stores the uncompressed tar that `produce` writes.
pub fn import(
    batch: &Batch,
    ending: Ending,
    produce: impl FnOnce(&mut Feed) -> Result<()> + Send,
) -> Result<Layer> {
    let (mut feed, drain) = pipe();
    let (jobs, queue) = sync_channel(QUEUED_FILES);
    let queue = Mutex::new(queue);
    // One failure makes the other threads fail too; the first is the cause.
    let failure = OnceLock::new();
    let fail = |error| drop(failure.set(error));
    let (produced, skeleton, mut files) = thread::scope(|scope| {
        let producer = scope.spawn(|| {
            produce(&mut feed).map_err(fail).ok()?;
            feed.finish().map_err(|error| fail(error.into())).ok()
        });
        let count = thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(|| work(batch, &queue, &failure))).collect();
        let mut tar = Reader::new(drain);
        let skeleton = split(batch, &mut tar, ending, &jobs, &failure).map_err(fail).ok();
        drop((tar, jobs));
        let files: Vec<_> = workers.into_iter().flat_map(joined).collect();
        (joined(producer), skeleton, files)
    });
    match (failure.into_inner(), produced, skeleton) {
        (Some(error), ..) => Err(error),
        (None, Some((diff_id, size)), Some(skeleton)) => {
            files.sort_unstable_by_key(|file| file.0);
            let files: Vec<Blob> = files.into_iter().map(|file| file.1).collect();
            Layer::put(batch, diff_id, size, skeleton, &files)
        }
        _ => Err(Error::internal("an import ended without a result")),
    }
}

/// Hands the files' contents to the workers, and stores all the other bytes.
fn split(
    batch: &Batch,
    tar: &mut Reader<Drain>,
    ending: Ending,
    jobs: &SyncSender<Job>,
    failure: &OnceLock<Error>,
) -> Result<Blob> {
    let mut skeleton = batch.blob_writer();
    let (mut members, mut files) = (0, 0);
    while let Some(member) = tar.next()? {
        check_depth(&member.path)?;
        skeleton.write_all(&tar.raw)?;
        members += 1;
        if members > MAX_MEMBERS {
            return Err(Error::new(Code::LimitExceeded, format!("the tar has over {MAX_MEMBERS} members")));
        }
        let Shape::File { size, data } = member.shape else { continue };
        let (pieces, content) = channel();
        jobs.send((files, content)).map_err(Error::internal)?;
        files += 1;
        let send = |piece| match failure.get() {
            Some(error) => Err(error.clone()),
            None => pieces.send(piece).map_err(Error::internal),
        };
        let mut at = 0;
        for range in data.into_iter().chain(std::iter::once(size..size)) {
            if range.start > at {
                send(Piece::Hole(range.start - at))?;
            }
            at = range.start;
            while at < range.end {
                let slice = tar.input.slice(range.end - at).ok_or_else(cut_off)?;
                at += slice.bytes().len() as u64;
                send(Piece::Data(slice))?;
            }
        }
    }
    if ending == Ending::Marked && !tar.terminated {
        return Err(cut_off());
    }
    skeleton.write_all(&tar.raw)?;
    io::copy(&mut tar.input, &mut skeleton)?;
    skeleton.finish()
}

/// After a failure it goes on taking jobs, only to let their buffers go.
fn work(batch: &Batch, queue: &Mutex<Receiver<Job>>, failure: &OnceLock<Error>) -> Vec<(usize, Blob)> {
    let mut files = Vec::new();
    while let Some((number, pieces)) = queue.lock().ok().and_then(|queue| queue.recv().ok()) {
        if failure.get().is_none() {
            match store(batch, &pieces) {
                Ok(blob) => files.push((number, blob)),
                Err(error) => drop(failure.set(error)),
            }
        }
    }
    files
}

fn store(batch: &Batch, pieces: &Receiver<Piece>) -> Result<Blob> {
    let mut blob = batch.blob_writer();
    for piece in pieces {
        match piece {
            Piece::Data(slice) => blob.write_all(slice.bytes())?,
            Piece::Hole(length) => blob.hole(length)?,
        }
    }
    blob.finish()
}
