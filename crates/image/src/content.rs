//! Parts of files in the store.

use std::io::{self, Read, Write};
use std::ops::Range;

use marcot_api::{Code, Error, Result};
use marcot_store::{Blob, BlobReader, Store};

/// Where a blob has no hole. This reads none of its content.
pub fn data_ranges(store: &Store, blob: Blob) -> Result<Vec<Range<u64>>> {
    let extents = store.blob_reader(blob).extents()?.into_iter().filter(|extent| !extent.hole);
    Ok(extents.map(|extent| extent.offset..extent.offset + extent.length).collect())
}

pub fn copy_range(blob: &mut BlobReader, range: Range<u64>, out: &mut impl Write) -> Result<()> {
    blob.seek_to(range.start);
    let mut rest = blob.take(range.end - range.start);
    io::copy(&mut rest, out)?;
    match rest.limit() {
        0 => Ok(()),
        _ => Err(Error::new(Code::Corrupt, "a stored file is shorter than its layer says")
            .hint("run `marcot fsck`")),
    }
}
