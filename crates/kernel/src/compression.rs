//! The compressions of kernels, modules and packages, told apart by their first bytes.

use std::io::{BufRead, Read};

use marcot_api::{Code, Error, Result, Size};

use crate::corrupt;

/// The most that one kernel or module may hold, packed or not. A kernel with debug symbols fits.
pub const MAX_FILE: u64 = 1 << 30;

const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const LEGACY_LZ4: &[u8] = b"\x02\x21\x4c\x18";
const LEGACY_LZ4_BLOCK: usize = 8 << 20;

/// Reads one compressed stream and ignores what follows it. Anything else passes through unchanged.
pub fn decoder<'a>(mut input: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let head = input.fill_buf()?;
    Ok(if head.starts_with(GZIP) {
        Box::new(flate2::bufread::GzDecoder::new(input))
    } else if head.starts_with(XZ) {
        Box::new(liblzma::bufread::XzDecoder::new(input))
    } else if head.starts_with(ZSTD) {
        Box::new(zstd::Decoder::with_buffer(input)?.single_frame())
    } else {
        Box::new(input)
    })
}

pub fn decompress(packed: &[u8]) -> Result<Vec<u8>> {
    match packed.strip_prefix(LEGACY_LZ4) {
        Some(blocks) => legacy_lz4(blocks).ok_or_else(|| corrupt("its LZ4 data is damaged or cut off")),
        None => read_all(decoder(packed)?),
    }
}

/// Reads up to [`MAX_FILE`] bytes from an archive or decoder, whose failures mean bad data.
pub fn read_all(input: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(MAX_FILE + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(too_large(MAX_FILE));
    }
    Ok(bytes)
}

pub fn unreadable(error: std::io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => error.into(),
        None => corrupt(format!("it is damaged or cut off ({error})")),
    }
}

pub fn too_large(limit: u64) -> Error {
    Error::new(Code::LimitExceeded, format!("it holds more than {}", Size(limit)))
        .hint("give a kernel image or package without debug symbols")
}

/// Blocks with their lengths in front. A kernel's build appends the total size, which looks like a length
/// with no block after it.
fn legacy_lz4(mut blocks: &[u8]) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    let mut buffer = vec![0; LEGACY_LZ4_BLOCK];
    while blocks.len() > 4 {
        let (length, rest) = blocks.split_first_chunk()?;
        let (block, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let size = lz4_flex::block::decompress_into(block, &mut buffer).ok()?;
        out.extend_from_slice(&buffer[..size]);
        if out.len() as u64 > MAX_FILE {
            return None;
        }
        blocks = rest;
    }
    Some(out)
}
