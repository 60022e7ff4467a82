//! The fields inside the store's own objects: numbers, byte strings and references.

use marcot_api::{Error, Result};

use crate::{Hash, Object, corrupt, to_usize};

#[derive(Default)]
pub(crate) struct Encoder(pub Object);

impl Encoder {
    /// Unsigned LEB128.
    pub fn number(&mut self, number: impl Into<u64>) {
        let mut rest = number.into();
        while rest >= 0x80 {
            self.0.payload.push(rest.to_le_bytes()[0] | 0x80);
            rest >>= 7;
        }
        self.0.payload.push(rest.to_le_bytes()[0]);
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.0.payload.extend_from_slice(bytes);
    }

    pub fn reference(&mut self, hash: Hash) {
        self.0.refs.push(hash);
    }
}

/// Reads what an [`Encoder`] wrote. The object may have come from anybody.
pub(crate) struct Decoder<'a> {
    hash: Hash,
    refs: &'a [Hash],
    payload: &'a [u8],
}

impl<'a> Decoder<'a> {
    pub fn new(hash: Hash, object: &'a Object) -> Decoder<'a> {
        Decoder { hash, refs: &object.refs, payload: &object.payload }
    }

    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let mut number = 0u128;
        for (index, byte) in self.payload.iter().take(10).enumerate() {
            number |= u128::from(byte & 0x7f) << (7 * index);
            if byte & 0x80 == 0 {
                self.payload = &self.payload[index + 1..];
                let number = u64::try_from(number).ok().and_then(|number| number.try_into().ok());
                return number.ok_or_else(|| self.malformed());
            }
        }
        Err(self.malformed())
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = to_usize(self.number()?);
        self.payload.split_off(..length).ok_or_else(|| self.malformed())
    }

    pub fn reference(&mut self) -> Result<Hash> {
        self.refs.split_off_first().copied().ok_or_else(|| self.malformed())
    }

    pub fn is_done(&self) -> bool {
        self.payload.is_empty()
    }

    pub fn require(&self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self.malformed()) }
    }

    pub fn finish(&self) -> Result<()> {
        self.require(self.payload.is_empty() && self.refs.is_empty())
    }

    pub fn malformed(&self) -> Error {
        malformed(self.hash)
    }
}

pub(crate) fn malformed(hash: Hash) -> Error {
    corrupt(format!("object {hash} is not what refers to it says it is"))
}
