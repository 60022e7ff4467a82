//! Makes a tree of the caller's files, and takes only the content that the store lacks.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::{Buf, Bytes};
use marcot_api::{Error, FileKind, Import, ImportEntry, Imported, Input, Result};
use marcot_store::{Batch, Blob, Editor, Entry, Kind, Meta, Special, Time, TreeId};
use tokio::sync::mpsc;

use crate::Engine;
use crate::io::{Io, caller_left};

const KIND: &str = "import";
/// Smaller files go to the workers in parcels of this size. Larger ones are stored as they arrive.
const PARCEL: u64 = 1 << 20;
const MAX_WORKERS: usize = 6;

/// Stands for a file's path and stamp. An import is remembered as its tree and these.
type Mark = [u8; 16];
type Parcel = Vec<(u32, Vec<u8>)>;

fn mark(entry: &ImportEntry) -> Option<Mark> {
    let hash = blake3::hash(&[&entry.path.0, &b"\0"[..], entry.stamp.as_ref()?.as_bytes()].concat());
    hash.as_bytes().first_chunk().copied()
}

struct Upload {
    input: mpsc::Receiver<Input>,
    rest: Bytes,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            self.rest = match self.input.blocking_recv() {
                Some(Input::Data { data }) => data,
                Some(_) => return Err(Error::invalid("the data ended before the last file").into()),
                None => return Err(caller_left().into()),
            };
        }
        let length = buffer.len().min(self.rest.len());
        self.rest.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// The content of the entries that are as they were at the last import.
fn unchanged(batch: &Batch, request: &Import, marks: &[Option<Mark>]) -> Result<HashMap<u32, Blob>> {
    let mut blobs = HashMap::new();
    let Some(last) = batch.recall(KIND, &request.source)? else { return Ok(blobs) };
    let known: HashSet<&Mark> = last.payload.as_chunks().0.iter().collect();
    let places: HashMap<&[u8], u32> = ((0..).zip(&request.entries).zip(marks))
        .filter(|(_, mark)| mark.as_ref().is_some_and(|mark| known.contains(mark)))
        .map(|((index, entry), _)| (&entry.path.0[..], index))
        .collect();
    for &tree in &last.refs {
        batch.walk(TreeId(tree), b"", |path, entry| {
            if let (Some(&index), &Kind::File(blob)) = (places.get(path), &entry.kind) {
                blobs.insert(index, blob);
            }
            Ok(())
        })?;
    }
    Ok(blobs)
}

fn receive(batch: &Batch, sending: &[u32], upload: Upload) -> Result<Vec<(u32, Blob)>> {
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
    let (parcels, queue) = sync_channel(count);
    let queue = Mutex::new(queue);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(|| store(batch, &queue))).collect();
        let mut blobs = split(batch, sending, upload, parcels)?;
        for worker in workers {
            blobs.extend(worker.join().map_err(|_| Error::internal("storing files panicked"))??);
        }
        Ok(blobs)
    })
}

fn split(
    batch: &Batch,
    sending: &[u32],
    mut upload: Upload,
    to: SyncSender<Parcel>,
) -> Result<Vec<(u32, Blob)>> {
    let (mut blobs, mut parcel, mut weight) = (Vec::new(), Parcel::new(), 0);
    for &index in sending {
        let mut length = [0; 8];
        upload.read_exact(&mut length)?;
        let length = u64::from_be_bytes(length);
        match usize::try_from(length) {
            Ok(size) if length < PARCEL => {
                let mut content = vec![0; size];
                upload.read_exact(&mut content)?;
                parcel.push((index, content));
                weight += length + 1024;
            }
            _ => {
                let mut blob = io::BufWriter::with_capacity(256 << 10, batch.blob_writer());
                io::copy(&mut (&mut upload).take(length), &mut blob)?;
                blobs.push((index, blob.into_inner().map_err(io::Error::from)?.finish()?));
            }
        }
        if weight >= PARCEL {
            to.send(std::mem::take(&mut parcel)).map_err(Error::internal)?;
            weight = 0;
        }
    }
    to.send(parcel).map_err(Error::internal).map(|()| blobs)
}

/// After a failure it goes on taking parcels, so that their sender is not left waiting.
fn store(batch: &Batch, queue: &Mutex<Receiver<Parcel>>) -> Result<Vec<(u32, Blob)>> {
    let mut files = std::iter::from_fn(|| queue.lock().ok()?.recv().ok()).flatten();
    let stored = files.by_ref().map(|(index, content)| Ok((index, batch.put_blob(&content)?))).collect();
    files.for_each(drop);
    stored
}

impl Engine {
    pub(super) fn import(&self, request: &Import, Io { input, .. }: Io) -> Result<Imported> {
        let batch = self.store()?.begin()?;
        let marks: Vec<_> = request.entries.iter().map(mark).collect();
        let mut blobs = unchanged(&batch, request, &marks)?;
        let sending: HashSet<_> = request.sending.iter().collect();
        let wanted: Vec<_> = ((0..).zip(&request.entries))
            .filter(|(at, it)| it.kind == FileKind::File && !blobs.contains_key(at) && !sending.contains(at))
            .map(|(index, _)| index)
            .collect();
        if !wanted.is_empty() {
            return Ok(Imported::Wanted { entries: wanted });
        }
        if !sending.is_empty() {
            blobs.extend(receive(&batch, &request.sending, Upload { input, rest: Bytes::new() })?);
        }

        let (mut editor, mut digest) = (Editor::new(&batch, None)?, blake3::Hasher::new());
        for (index, ImportEntry { path, kind, mode, modified, target, .. }) in (0..).zip(&request.entries) {
            let nanos = modified.subsec_nanosecond().try_into().unwrap_or(0);
            let mtime = Time { seconds: modified.as_second(), nanos };
            let meta = Meta { mode: (mode & 0o7777) as u16, mtime, ..Meta::default() };
            digest.update(&path.0).update(&[0, *kind as u8]).update(&meta.mode.to_le_bytes());
            match (kind, blobs.get(&index), target) {
                (FileKind::Directory, ..) => editor.dir(&path.0, meta)?,
                (FileKind::File, Some(&blob), _) => {
                    digest.update(blob.hash().as_bytes());
                    editor.set(&path.0, Entry::file(meta, blob))?;
                }
                (FileKind::Symlink, _, Some(target)) => {
                    digest.update(&target.0).update(b"\0");
                    editor.set(&path.0, Entry::special(meta, Special::Symlink(target.0.clone().into())))?;
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "{path} is no file, directory or link with a target"
                    )));
                }
            }
        }
        let tree = editor.finish()?;
        let marks: Vec<u8> = marks.into_iter().flatten().flatten().collect();
        batch.remember(KIND, &request.source, batch.put(&[tree.0], &marks)?)?;
        Ok(Imported::Stored { tree: tree.to_string(), digest: digest.finalize().to_string() })
    }
}
