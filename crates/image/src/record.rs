//! This crate's objects in the store: a tag that gives kind and version, and then a value in postcard's encoding.

use marcot_api::{Code, Error, Result};
use marcot_store::{Batch, Hash, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub type Tag = [u8; 6];

pub fn put(batch: &Batch, tag: Tag, refs: &[Hash], value: &impl Serialize) -> Result<Hash> {
    batch.put(refs, &postcard::to_extend(value, tag.to_vec()).map_err(Error::internal)?)
}

pub fn get<T: DeserializeOwned>(store: &Store, tag: Tag, hash: Hash) -> Result<T> {
    let object = store.get(hash)?;
    object.payload.strip_prefix(&tag).and_then(|value| postcard::from_bytes(value).ok()).ok_or_else(|| {
        Error::new(Code::Corrupt, format!("object {hash} is not of the kind {}", tag.escape_ascii()))
            .hint("if a newer marcot wrote it, upgrade; otherwise run `marcot fsck`")
    })
}
