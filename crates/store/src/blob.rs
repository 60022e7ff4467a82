//! The content of files: chunks and holes, under a tree of index pages.

use std::io;
use std::sync::Arc;

use fastcdc::v2020::{MASKS, cut};
use marcot_api::Result;
use serde::{Deserialize, Serialize};

use crate::codec::{Decoder, Encoder, malformed};
use crate::{Batch, Hash, Object, Store, exceeded, to_usize};

const MIN_CHUNK: usize = 16 << 10;
const CHUNK_BITS: usize = 16;
const AVERAGE_CHUNK: usize = 1 << CHUNK_BITS;
pub(crate) const MAX_CHUNK: usize = 256 << 10;
const MIN_SPANS: usize = 16;
const MAX_SPANS: usize = 512;
/// One span in this many ends an index page.
const SPAN_ODDS: u8 = 64;
/// With `MIN_SPANS` to a page, enough for a span for each byte of the largest file.
const MAX_HEIGHT: u8 = 17;
const MAX_SIZE: u64 = i64::MAX as u64;
/// A large file is stored this much at a time, by two threads.
const LARGE: usize = 4 << 20;
const INDEX_TAG: u8 = b'I';

/// The content of a file. The same bytes and holes give the same blob, however they were written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Blob {
    pub size: u64,
    /// The bytes that are not in a hole.
    pub data: u64,
    /// The levels of index pages. With none, the object is the content.
    height: u8,
    hash: Hash,
}

/// A run of data, or a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
    pub hole: bool,
}

impl Blob {
    /// The object that keeps all of the content alive.
    pub fn hash(&self) -> Hash {
        self.hash
    }

    fn hole(size: u64) -> Blob {
        Blob { size, data: 0, height: 0, hash: Hash::default() }
    }

    pub(crate) fn encode(&self, out: &mut Encoder) {
        out.number(self.size);
        out.number(self.size - self.data);
        out.number(self.height);
        out.reference(self.hash);
    }

    pub(crate) fn decode(input: &mut Decoder) -> Result<Blob> {
        let (size, holes, height): (u64, u64, u8) = (input.number()?, input.number()?, input.number()?);
        input.require(size <= MAX_SIZE && holes <= size && height <= MAX_HEIGHT)?;
        Ok(Blob { size, data: size - holes, height, hash: input.reference()? })
    }

    /// The parts that an index page lists. Those without data are holes, and have no object.
    pub(crate) fn spans(&self, store: &Store) -> Result<Vec<Blob>> {
        let object = store.get(self.hash)?;
        let mut input = Decoder::new(self.hash, &object);
        let tag: u8 = input.number()?;
        input.require(tag == INDEX_TAG && self.height > 0)?;
        let (mut spans, mut size_left, mut data_left) = (Vec::new(), self.size, self.data);
        while !input.is_done() {
            let (size, data): (u64, u64) = (input.number()?, input.number()?);
            input.require(0 < size && size <= size_left && data <= size.min(data_left))?;
            input.require(spans.len() < MAX_SPANS)?;
            (size_left, data_left) = (size_left - size, data_left - data);
            spans.push(match data {
                0 => Blob::hole(size),
                _ => Blob { size, data, height: self.height - 1, hash: input.reference()? },
            });
        }
        input.require(size_left == 0 && data_left == 0)?;
        input.finish().map(|()| spans)
    }

    pub(crate) fn is_chunk(&self) -> bool {
        self.height == 0
    }

    pub(crate) fn chunk(&self, store: &Store) -> Result<Arc<Object>> {
        let object = store.get(self.hash)?;
        let whole = object.payload.len() as u64 == self.size && self.data == self.size;
        if whole && object.refs.is_empty() { Ok(object) } else { Err(malformed(self.hash)) }
    }
}

/// Cuts what is written into chunks, at places that depend only on the content nearby.
pub struct BlobWriter {
    batch: Batch,
    buffer: Vec<u8>,
    /// A hole that may yet grow. The buffer is empty while there is one.
    hole: u64,
    size: u64,
    /// The spans of the unfinished index page on each level, lowest first.
    levels: Vec<Vec<Blob>>,
}

impl Batch {
    pub fn blob_writer(&self) -> BlobWriter {
        BlobWriter { batch: self.clone(), buffer: Vec::new(), hole: 0, size: 0, levels: Vec::new() }
    }

    pub fn put_blob(&self, content: &[u8]) -> Result<Blob> {
        let mut writer = self.blob_writer();
        writer.data(content)?;
        writer.finish()
    }

    fn put_chunk(&self, chunk: &[u8]) -> Result<Blob> {
        let size = chunk.len() as u64;
        Ok(Blob { size, data: size, height: 0, hash: self.put(&[], chunk)? })
    }

    fn put_index(&self, spans: &[Blob], height: u8) -> Result<Blob> {
        let mut out = Encoder::default();
        out.number(INDEX_TAG);
        for span in spans {
            out.number(span.size);
            out.number(span.data);
            if span.data > 0 {
                out.reference(span.hash);
            }
        }
        Ok(Blob {
            size: spans.iter().map(|span| span.size).sum(),
            data: spans.iter().map(|span| span.data).sum(),
            height,
            hash: self.put(&out.0.refs, &out.0.payload)?,
        })
    }
}

impl BlobWriter {
    /// Adds a hole, which reads as zeros.
    pub fn hole(&mut self, length: u64) -> Result<()> {
        if length > 0 {
            self.grow(length)?;
            self.drain(1)?;
            self.hole += length;
        }
        Ok(())
    }

    pub(crate) fn data(&mut self, data: &[u8]) -> Result<()> {
        self.grow(data.len() as u64)?;
        for piece in data.chunks(MAX_CHUNK) {
            self.end_hole()?;
            self.buffer.extend_from_slice(piece);
            let enough = if self.size > LARGE as u64 * 4 { LARGE } else { 2 * MAX_CHUNK };
            if self.buffer.len() >= enough {
                self.drain(MAX_CHUNK)?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Blob> {
        self.drain(1)?;
        self.end_hole()?;
        if self.levels.is_empty() {
            return self.batch.put_chunk(&[]);
        }
        let mut level = 0;
        loop {
            let top = usize::from(level) + 1 == self.levels.len();
            match self.levels[usize::from(level)][..] {
                [only] if top && (only.data > 0 || level > 0) => return Ok(only),
                [] => {}
                _ => self.end_page(level)?,
            }
            level += 1;
        }
    }

    fn grow(&mut self, length: u64) -> Result<()> {
        let size = self.size.checked_add(length).filter(|&size| size <= MAX_SIZE);
        self.size = size.ok_or_else(|| exceeded("a file is larger than any file system allows"))?;
        Ok(())
    }

    /// Stores chunks for as long as the buffer has `least` bytes.
    fn drain(&mut self, least: usize) -> Result<()> {
        let (strict, loose) = (MASKS[CHUNK_BITS + 1], MASKS[CHUNK_BITS - 1]);
        let (mut start, mut chunks) = (0, Vec::new());
        while self.buffer.len() - start >= least {
            let rest = &self.buffer[start..];
            let length = match rest.len() {
                ..=AVERAGE_CHUNK => rest.len(),
                _ => cut(rest, MIN_CHUNK, AVERAGE_CHUNK, MAX_CHUNK, strict, loose, strict << 1, loose << 1).1,
            };
            chunks.push(&rest[..length]);
            start += length;
        }
        let put = |chunks: &[&[u8]]| {
            chunks.iter().map(|chunk| self.batch.put_chunk(chunk)).collect::<Result<Vec<_>>>()
        };
        let spans = match chunks.split_at(chunks.len() / 2) {
            _ if start < LARGE / 2 => put(&chunks)?,
            (first, second) => std::thread::scope(|scope| -> Result<_> {
                let helper = std::thread::Builder::new().spawn_scoped(scope, || put(second))?;
                let first = put(first)?;
                Ok([first, helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?].concat())
            })?,
        };
        spans.into_iter().try_for_each(|span| self.push(0, span))?;
        self.buffer.drain(..start);
        Ok(())
    }

    fn end_hole(&mut self) -> Result<()> {
        match std::mem::take(&mut self.hole) {
            0 => Ok(()),
            length => self.push(0, Blob::hole(length)),
        }
    }

    fn push(&mut self, level: u8, span: Blob) -> Result<()> {
        if self.levels.len() == usize::from(level) {
            self.levels.push(Vec::new());
        }
        let spans = &mut self.levels[usize::from(level)];
        spans.push(span);
        let boundary = span.data > 0 && span.hash.as_bytes()[0].is_multiple_of(SPAN_ODDS);
        if spans.len() == MAX_SPANS || (spans.len() >= MIN_SPANS && boundary) {
            self.end_page(level)?;
        }
        Ok(())
    }

    fn end_page(&mut self, level: u8) -> Result<()> {
        let spans = std::mem::take(&mut self.levels[usize::from(level)]);
        let page = self.batch.put_index(&spans, level + 1)?;
        self.push(level + 1, page)
    }
}

impl io::Write for BlobWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.data(data)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a blob, in order or anywhere. Holes read as zeros.
#[derive(Clone)]
pub struct BlobReader {
    store: Store,
    blob: Blob,
    position: u64,
    /// The chunk that `read` is in, and where it starts.
    current: Option<(u64, Arc<Object>)>,
}

impl Store {
    pub fn blob_reader(&self, blob: Blob) -> BlobReader {
        BlobReader { store: self.clone(), blob, position: 0, current: None }
    }

    /// All of a blob. The caller has checked that its size is fit for memory.
    pub fn read_blob(&self, blob: Blob) -> Result<Vec<u8>> {
        let mut content = vec![0; to_usize(blob.size)];
        self.blob_reader(blob).read_at(&mut content, 0)?;
        Ok(content)
    }

    /// Visits, in order, the chunks and holes that end after `from`, with their offsets, while `visit` returns
    /// true.
    pub(crate) fn visit_spans(
        &self,
        blob: Blob,
        from: u64,
        mut visit: impl FnMut(u64, Blob) -> Result<bool>,
    ) -> Result<()> {
        let (mut stack, mut offset) = (vec![blob], 0);
        while let Some(span) = stack.pop() {
            if offset + span.size > from {
                if !span.is_chunk() {
                    stack.extend(span.spans(self)?.into_iter().rev());
                    continue;
                }
                if !visit(offset, span)? {
                    break;
                }
            }
            offset += span.size;
        }
        Ok(())
    }
}

impl BlobReader {
    /// Fills `buffer` as far as the blob reaches, and says how far that is.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut done = 0;
        self.store.visit_spans(self.blob, offset, |start, span| {
            let skip = offset.saturating_sub(start);
            let length = (buffer.len() - done).min(to_usize(span.size - skip));
            let part = &mut buffer[done..done + length];
            match span.data {
                0 => part.fill(0),
                _ => part.copy_from_slice(&span.chunk(&self.store)?.payload[to_usize(skip)..][..length]),
            }
            done += length;
            Ok(done < buffer.len())
        })?;
        Ok(done)
    }

    /// Runs of data and holes, in turn, which together cover the blob.
    pub fn extents(&self) -> Result<Vec<Extent>> {
        if self.blob.data == self.blob.size {
            let all = Extent { offset: 0, length: self.blob.size, hole: false };
            return Ok(Vec::from_iter((all.length > 0).then_some(all)));
        }
        let mut extents = Vec::<Extent>::new();
        self.store.visit_spans(self.blob, 0, |offset, span| {
            let hole = span.data == 0;
            match extents.last_mut() {
                Some(last) if last.hole == hole => last.length += span.size,
                _ => extents.push(Extent { offset, length: span.size, hole }),
            }
            Ok(true)
        })?;
        Ok(extents)
    }

    /// Makes `read` go on from `offset`.
    pub fn seek_to(&mut self, offset: u64) {
        (self.position, self.current) = (offset, None);
    }
}

impl io::Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut length = 0;
        self.current.take_if(|(start, chunk)| *start + chunk.payload.len() as u64 <= self.position);
        if self.current.is_none() {
            self.store.visit_spans(self.blob, self.position, |start, span| {
                if span.data > 0 {
                    self.current = Some((start, span.chunk(&self.store)?));
                } else {
                    length = buffer.len().min(to_usize(start + span.size - self.position));
                    buffer[..length].fill(0);
                }
                Ok(false)
            })?;
        }
        if let Some((start, chunk)) = &self.current {
            length = (&chunk.payload[to_usize(self.position - start)..]).read(buffer)?;
        }
        self.position += length as u64;
        Ok(length)
    }
}
