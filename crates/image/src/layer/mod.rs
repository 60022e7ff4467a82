//! A layer in the store: the blobs of its files, and a skeleton that has every other byte of its tar.
//!
//! That is enough to lay it over any tree, and to write the very same tar again.

mod apply;
mod import;
mod pipe;

use std::io::{self, BufReader, Write};

use marcot_api::{Code, Error, Result};
use marcot_store::{Batch, Blob, BlobReader, Hash, Store};
use serde::{Deserialize, Serialize};

pub use apply::{Names, WHITEOUT, apply};
pub use import::{Ending, import};
pub use pipe::Feed;

use crate::content::copy_range;
use crate::digest::{Digest, Hashing};
use crate::record::{self, Tag};
use crate::tar::Shape;
use crate::tar::read::Reader;

const LAYER: Tag = *b"layer1";
const FILES: Tag = *b"files1";
const FILES_PER_PAGE: usize = 4096;

#[derive(Clone)]
pub struct Layer {
    pub object: Hash,
    /// Of the uncompressed tar.
    pub diff_id: Digest,
    pub size: u64,
    skeleton: Blob,
    /// Lists of blobs, one for each regular file, in the tar's order.
    pages: Vec<Hash>,
}

#[derive(Serialize, Deserialize)]
struct Payload {
    diff_id: Digest,
    size: u64,
    skeleton: Blob,
    pages: Vec<Hash>,
}

impl Layer {
    fn put(batch: &Batch, diff_id: Digest, size: u64, skeleton: Blob, files: &[Blob]) -> Result<Layer> {
        let page =
            |files: &[Blob]| record::put(batch, FILES, &Vec::from_iter(files.iter().map(Blob::hash)), &files);
        let pages = files.chunks(FILES_PER_PAGE).map(page).collect::<Result<Vec<_>>>()?;
        let refs = [vec![skeleton.hash()], pages.clone()].concat();
        let object =
            record::put(batch, LAYER, &refs, &Payload { diff_id, size, skeleton, pages: pages.clone() })?;
        Ok(Layer { object, diff_id, size, skeleton, pages })
    }

    pub fn load(store: &Store, object: Hash) -> Result<Layer> {
        let Payload { diff_id, size, skeleton, pages } = record::get(store, LAYER, object)?;
        Ok(Layer { object, diff_id, size, skeleton, pages })
    }

    /// The layer with this digest, if it was ever remembered and is still there.
    pub fn known(batch: &Batch, diff_id: Digest) -> Result<Option<Layer>> {
        batch.memo(&format!("layer1:{diff_id}"))?.map(|object| Layer::load(batch, object)).transpose()
    }

    /// Commits it, so that it is known even if the image that it came with fails.
    pub fn remember(&self, batch: &Batch) -> Result<()> {
        batch.commit(|catalog| catalog.set_memo(&format!("layer1:{}", self.diff_id), self.object))
    }

    /// Writes the tar that it was made from.
    pub fn write(&self, store: &Store, out: impl Write) -> Result<()> {
        let mut out = Hashing::new(out);
        let (mut tar, mut files) = self.open(store);
        while let Some(member) = tar.next()? {
            out.write_all(&tar.raw)?;
            if let Shape::File { data, .. } = member.shape {
                let mut content = store.blob_reader(files.next()?);
                data.into_iter().try_for_each(|range| copy_range(&mut content, range, &mut out))?;
            }
        }
        out.write_all(&tar.raw)?;
        io::copy(&mut tar.input, &mut out)?;
        if out.result() != (self.diff_id, self.size) {
            return Err(self.damaged());
        }
        Ok(())
    }

    fn open<'a>(&'a self, store: &'a Store) -> (Reader<BufReader<BlobReader>>, Files<'a>) {
        let files = Files { store, layer: self, pages: self.pages.iter(), page: Vec::new().into_iter() };
        (Reader::new(BufReader::new(store.blob_reader(self.skeleton))), files)
    }

    fn damaged(&self) -> Error {
        Error::new(Code::Corrupt, format!("the stored layer {} is damaged", self.diff_id.short()))
            .hint("run `marcot fsck`")
    }
}

struct Files<'a> {
    store: &'a Store,
    layer: &'a Layer,
    pages: std::slice::Iter<'a, Hash>,
    page: std::vec::IntoIter<Blob>,
}

impl Files<'_> {
    fn next(&mut self) -> Result<Blob> {
        if self.page.as_slice().is_empty()
            && let Some(&page) = self.pages.next()
        {
            self.page = record::get::<Vec<Blob>>(self.store, FILES, page)?.into_iter();
        }
        self.page.next().ok_or_else(|| self.layer.damaged())
    }
}
