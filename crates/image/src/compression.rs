//! Undoes whatever compression a stream has. Its first bytes decide, since media types and file names lie.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use flate2::bufread::MultiGzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};
use marcot_api::{Code, Error, Result};

/// Twice what `xz -9` needs. zstd's default limit is the same.
const MAX_XZ_MEMORY: u64 = 128 << 20;
/// A stream may unpack to this many times what has been read of it, and `SLACK` more. Real layers reach about
/// ten, and zeros 1,000 with gzip.
const MAX_RATIO: u64 = 256;
const SLACK: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    /// How many bytes [`Compression::of`] needs.
    pub const MAGIC: u64 = 10;

    pub fn of(start: &[u8]) -> Result<Compression> {
        Ok(match start {
            [0x1f, 0x8b, 8, ..] => Compression::Gzip,
            // The second is a skippable frame, which parallel compressors put first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => {
                return Err(Error::new(Code::Unsupported, "it is compressed with bzip2")
                    .hint("decompress it with `bunzip2`; gzip, zstd and xz need no such step"));
            }
            _ => Compression::None,
        })
    }
}

/// The plain bytes of `input`. Damage shows as [`Code::Corrupt`], and a failure of `input` as itself.
pub fn decompress<'a>(mut input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    input.by_ref().take(Compression::MAGIC).read_to_end(&mut start)?;
    let compression = Compression::of(&start)?;
    let allowance = Rc::new(Cell::new(SLACK));
    let input = Earning(io::Cursor::new(start).chain(input), allowance.clone());
    let input = BufReader::with_capacity(1 << 16, Marked(input, Error::from));
    let decoder: Box<dyn Read> = match compression {
        Compression::None => return Ok(Box::new(input)),
        Compression::Gzip => Box::new(MultiGzDecoder::new(input)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        Compression::Xz => {
            let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED).map_err(Error::internal)?;
            Box::new(XzDecoder::new_stream(input, stream))
        }
    };
    Ok(Box::new(Marked(Spending(decoder, allowance), |error| {
        error.downcast().unwrap_or_else(|error| {
            let how = if error.kind() == io::ErrorKind::UnexpectedEof { "cut off" } else { "damaged" };
            Error::new(Code::Corrupt, format!("the compressed data is {how} ({error})"))
        })
    })))
}

/// Packed bytes, which add to how much may be unpacked.
struct Earning<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Earning<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(into)?;
        self.1.update(|allowance| allowance.saturating_add(length as u64 * MAX_RATIO));
        Ok(length)
    }
}

/// Plain bytes, which use that up.
struct Spending<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Spending<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(into)?;
        self.1.set(self.1.get().checked_sub(length as u64).ok_or_else(|| {
            Error::new(Code::LimitExceeded, format!("it unpacks to more than {MAX_RATIO} times its size")).hint(
                "if you trust it, give it uncompressed; `skopeo copy --dest-decompress` unpacks an image's layers",
            )
        })?);
        Ok(length)
    }
}

/// Turns a reader's errors into ours, which pass through a decoder unchanged.
struct Marked<R>(R, fn(io::Error) -> Error);

impl<R: Read> Read for Marked<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(into) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                other => return other.map_err(|error| self.1(error).into()),
            }
        }
    }
}
