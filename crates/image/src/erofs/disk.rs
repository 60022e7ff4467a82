//! Reads a disk's bytes out of the store, whose own small cache keeps the chunks in use.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;
use marcot_api::{Code, Error, Result};
use marcot_store::{Blob, Hash, Store};

use super::format::BLOCK;
use super::{DISK, EXTENTS, Extent, Header};
use crate::record;

const CACHED_PAGES: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// A disk that [`build`](super::build) made. Whoever opens it keeps its object from being collected.
pub struct Disk {
    store: Store,
    object: Hash,
    header: Header,
    pages: Mutex<LruCache<Hash, Arc<Vec<Extent>>>>,
}

impl Disk {
    /// Reads one small object.
    pub fn open(store: Store, object: Hash) -> Result<Disk> {
        let header = record::get(&store, DISK, object)?;
        Ok(Disk { store, object, header, pages: Mutex::new(LruCache::new(CACHED_PAGES)) })
    }

    /// In bytes.
    #[expect(clippy::len_without_is_empty, reason = "there is always a superblock")]
    pub fn len(&self) -> u64 {
        u64::from(self.header.blocks) * BLOCK
    }

    /// Fills all of `buffer`, with zeros past the end.
    pub fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        while !buffer.is_empty() && offset < self.len() {
            let (blob, within, end) = self.source(offset)?;
            let (part, rest) =
                buffer.split_at_mut(buffer.len().min((end - offset).try_into().unwrap_or(usize::MAX)));
            let read =
                if within < blob.size { self.store.blob_reader(blob).read_at(part, within)? } else { 0 };
            part[read..].fill(0);
            offset += part.len() as u64;
            buffer = rest;
        }
        buffer.fill(0);
        Ok(())
    }

    /// The blob that shows at `offset`, the place in it, and where on the disk the next one starts.
    fn source(&self, offset: u64) -> Result<(Blob, u64, u64)> {
        let Header { pages, metadata, blocks } = &self.header;
        let begun = |block: u32| u64::from(block) * BLOCK <= offset;
        let Some(page) = pages.partition_point(|page| begun(page.0)).checked_sub(1) else {
            let end = pages.first().map_or(*blocks, |page| page.0);
            return Ok((*metadata, offset, (u64::from(end) * BLOCK).max(offset + 1)));
        };
        let page = self.page(pages[page].1)?;
        let extent = page[..page.partition_point(|extent| begun(extent.start))].last();
        // A disk may have come in a bundle, so its table is not taken on trust.
        let extent = extent.filter(|extent| begun(extent.start) && offset < extent.end());
        let extent =
            extent.ok_or_else(|| Error::new(Code::Corrupt, format!("the disk {} has a gap", self.object)))?;
        Ok((
            extent.blob,
            extent.offset.saturating_add(offset - u64::from(extent.start) * BLOCK),
            extent.end(),
        ))
    }

    fn page(&self, hash: Hash) -> Result<Arc<Vec<Extent>>> {
        let mut pages = self.pages.lock().unwrap_or_else(PoisonError::into_inner);
        pages.try_get_or_insert(hash, || record::get(&self.store, EXTENTS, hash).map(Arc::new)).cloned()
    }
}
