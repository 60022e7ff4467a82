//! A bundle's outer form: a line with its version, frames, and a checksum of all that.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use marcot_api::{Code, Error, Result};
use serde::Serialize;

use super::BUNDLE_VERSION;
use crate::object::MAX_RECORD;

const MAGIC: &str = "marcot bundle ";
const BUFFER: usize = 128 << 10;

pub(super) const MANIFEST: u8 = b'M';
pub(super) const NODE: u8 = b'N';
pub(super) const OBJECT: u8 = b'O';
/// An object that only machine state needs.
pub(super) const MACHINE_OBJECT: u8 = b'S';
const END: u8 = b'E';

pub(super) fn damaged(problem: impl std::fmt::Display) -> Error {
    Error::new(Code::Corrupt, format!("the bundle is damaged: {problem}"))
        .hint("nothing was loaded; copy it again, or make it again with `marcot bundle create`")
}

pub(super) struct FrameWriter<W: Write> {
    output: BufWriter<W>,
    checksum: blake3::Hasher,
}

impl<W: Write> FrameWriter<W> {
    pub fn new(output: W) -> Result<FrameWriter<W>> {
        let mut writer =
            FrameWriter { output: BufWriter::with_capacity(BUFFER, output), checksum: Default::default() };
        writer.bytes(format!("{MAGIC}{BUNDLE_VERSION}\n").as_bytes())?;
        Ok(writer)
    }

    fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.output.write_all(bytes)
    }

    pub fn frame(&mut self, tag: u8, body: &[u8]) -> Result<()> {
        self.bytes(&[tag])?;
        self.bytes(&u32::try_from(body.len()).map_err(Error::internal)?.to_le_bytes())?;
        Ok(self.bytes(body)?)
    }

    pub fn json(&mut self, tag: u8, value: &impl Serialize) -> Result<()> {
        self.frame(tag, &serde_json::to_vec(value).map_err(Error::internal)?)
    }

    /// Returns the bundle's size.
    pub fn finish(mut self) -> Result<u64> {
        self.frame(END, self.checksum.finalize().as_bytes())?;
        self.output.flush()?;
        Ok(self.checksum.count())
    }
}

pub(super) struct FrameReader<R> {
    input: BufReader<R>,
    checksum: blake3::Hasher,
}

impl<R: Read> FrameReader<R> {
    pub fn new(input: R) -> Result<FrameReader<R>> {
        let (mut input, mut line) = (BufReader::with_capacity(BUFFER, input), Vec::new());
        input.by_ref().take(32).read_until(b'\n', &mut line)?;
        let version =
            str::from_utf8(&line).ok().and_then(|line| line.strip_prefix(MAGIC)?.strip_suffix('\n'));
        match version.and_then(|version| version.parse().ok()) {
            Some(BUNDLE_VERSION) => {}
            Some(version) => {
                let message = format!(
                    "the bundle has version {version}, and this marcot reads version {BUNDLE_VERSION}"
                );
                return Err(Error::new(Code::Unsupported, message).hint("upgrade marcot"));
            }
            None => {
                return Err(Error::new(
                    Code::Corrupt,
                    "this is not a marcot bundle, or its start is damaged",
                )
                .hint("`marcot bundle create` makes bundles; `marcot image load` reads image archives"));
            }
        }
        let mut checksum = blake3::Hasher::new();
        checksum.update(&line);
        Ok(FrameReader { input, checksum })
    }

    /// How much has been read.
    pub fn position(&self) -> u64 {
        self.checksum.count()
    }

    /// A tag with its body, or `None` once the whole stream has proved sound.
    pub fn next(&mut self) -> Result<Option<(u8, Vec<u8>)>> {
        let checksum = self.checksum.clone();
        let header = self.bytes(5)?;
        let length = u32::from_le_bytes([header[1], header[2], header[3], header[4]]) as usize;
        if length > MAX_RECORD {
            return Err(damaged("a frame is too long"));
        }
        let body = self.bytes(length)?;
        match header[0] {
            END if checksum.finalize() != body[..] => Err(damaged("its checksum is wrong")),
            END if !self.input.fill_buf()?.is_empty() => Err(damaged("something follows its end")),
            END => Ok(None),
            tag => Ok(Some((tag, body))),
        }
    }

    fn bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length.min(BUFFER));
        if self.input.by_ref().take(length as u64).read_to_end(&mut bytes)? < length {
            return Err(damaged("it is cut off"));
        }
        self.checksum.update(&bytes);
        Ok(bytes)
    }
}
