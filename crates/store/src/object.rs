//! Objects, and the records that hold them in packs and bundles.

use std::sync::Mutex;

use marcot_api::Result;
use zstd::bulk::{Compressor, Decompressor};

use crate::{Hash, exceeded, locked};

/// The most bytes in an object, references included.
pub const MAX_OBJECT: usize = 64 << 20;
/// The most bytes in a record.
pub(crate) const MAX_RECORD: usize = MAX_OBJECT + HEADER as usize;
pub(crate) const HEADER: u32 = 8;
/// Captures and imports wait for compression, and higher levels gain little on chunks this small.
const LEVEL: i32 = 1;
/// A zstd frame cannot win on less.
const SMALLEST_COMPRESSED: usize = 64;

/// Everything that the store holds. Collection, checking and bundles follow `refs` and know no more.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Object {
    pub refs: Vec<Hash>,
    pub payload: Vec<u8>,
}

impl Object {
    /// The name that an object with this content has.
    pub fn hash_of(refs: &[Hash], payload: &[u8]) -> Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&(refs.len() as u64).to_le_bytes());
        for hash in refs {
            hasher.update(hash.as_bytes());
        }
        Hash::from_bytes(hasher.update(payload).finalize().into())
    }

    pub fn hash(&self) -> Hash {
        Object::hash_of(&self.refs, &self.payload)
    }

    pub(crate) fn weight(&self) -> usize {
        self.refs.len() * size_of::<Hash>() + self.payload.len()
    }
}

/// Makes and reads records. It keeps zstd's contexts, which are dear to set up.
#[derive(Default)]
pub(crate) struct Records {
    compressors: Mutex<Vec<Compressor<'static>>>,
    decompressors: Mutex<Vec<Decompressor<'static>>>,
}

impl Records {
    pub fn encode(&self, refs: &[Hash], payload: &[u8]) -> Result<Vec<u8>> {
        let size = size_of_val(refs) + payload.len();
        let (Ok(count), Ok(length), ..=MAX_OBJECT) =
            (u32::try_from(refs.len()), u32::try_from(payload.len()), size)
        else {
            return Err(exceeded(format!("an object of {size} bytes is over the limit of {MAX_OBJECT}")));
        };
        let compressed = if payload.len() < SMALLEST_COMPRESSED {
            None
        } else {
            let idle = locked(&self.compressors).pop();
            let mut compressor = idle.map_or_else(|| Compressor::new(LEVEL), Ok)?;
            let compressed = compressor.compress(payload)?;
            locked(&self.compressors).push(compressor);
            Some(compressed).filter(|compressed| compressed.len() < payload.len())
        };
        let body = compressed.as_deref().unwrap_or(payload);
        let mut record = Vec::with_capacity(HEADER as usize + size_of_val(refs) + body.len());
        record.extend(count.to_le_bytes());
        record.extend(length.to_le_bytes());
        for hash in refs {
            record.extend_from_slice(hash.as_bytes());
        }
        record.extend_from_slice(body);
        Ok(record)
    }

    /// `None` if the record is malformed. The caller checks the hash.
    pub fn decode(&self, record: &[u8]) -> Option<Object> {
        let (count, rest) = record.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        let (refs, body) = rest.split_at_checked((u32::from_le_bytes(*count) as usize).checked_mul(32)?)?;
        if length > MAX_OBJECT.checked_sub(refs.len())? || body.len() > length {
            return None;
        }
        let payload = if body.len() == length {
            body.to_vec()
        } else {
            let idle = locked(&self.decompressors).pop();
            let mut decompressor = idle.or_else(|| Decompressor::new().ok())?;
            let payload = decompressor.decompress(body, length).ok()?;
            locked(&self.decompressors).push(decompressor);
            payload
        };
        let refs = refs.as_chunks().0.iter().copied().map(Hash::from_bytes).collect();
        (payload.len() == length).then_some(Object { refs, payload })
    }

    /// The length of the payload, if `header` starts the record of an object without references.
    pub fn leaf_length(header: &[u8]) -> Option<u64> {
        let length = header.strip_prefix(&[0; 4])?.first_chunk()?;
        Some(u32::from_le_bytes(*length).into())
    }

    pub fn trim(&self) {
        locked(&self.compressors).clear();
        locked(&self.decompressors).clear();
    }
}
