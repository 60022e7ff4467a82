//! Data from the host, and the room that it may take on a disk.

use std::io::{self, BufRead, Read};
use std::os::fd::AsFd;

use bytes::{Buf, Bytes};
use marcot_protocol::file::UploadEnd;
use marcot_protocol::mux::{Item, Receiver};
use marcot_protocol::{Cause, Failure, Outcome};
use pollster::block_on;

use crate::failure::Context;
use crate::paths::shown;

/// What an upload leaves free, so that commands still run: this much, or a share of a small disk.
const MARGIN: u64 = 16 << 20;
const MARGIN_SHARE: u64 = 20;
/// The most that is written between two looks at the disk, which others fill too.
const CHECK_INTERVAL: u64 = 4 << 20;

/// Reads up to [`UploadEnd`]. A stream that ends without it is an error.
pub struct Upload<'a> {
    from: &'a mut Receiver,
    piece: Bytes,
    ended: bool,
}

impl Upload<'_> {
    pub fn new(from: &mut Receiver) -> Upload<'_> {
        Upload { from, piece: Bytes::new(), ended: false }
    }
}

impl BufRead for Upload<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.piece.is_empty() && !self.ended {
            match block_on(self.from.next())? {
                Some(Item::Data(data)) => self.piece = data,
                Some(Item::Message(UploadEnd)) => self.ended = true,
                Some(Item::Aside(_)) | None => return Err(io::Error::other("the upload was abandoned")),
            }
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, amount: usize) {
        self.piece.advance(amount);
    }
}

impl Read for Upload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Keeps an upload from eating the last of a disk.
#[derive(Default)]
pub struct Room {
    unchecked: u64,
}

impl Room {
    /// Fails unless `size` more bytes fit beside `file`, which is called `path`.
    pub fn check(&mut self, file: impl AsFd, size: u64, path: &[u8]) -> Outcome<()> {
        let disk = rustix::fs::fstatvfs(file).context(shown(path))?;
        let (total, free) = (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
        let margin = MARGIN.min(total / MARGIN_SHARE);
        // A file system without a size has no limit.
        let room = if total == 0 { u64::MAX } else { free.saturating_sub(margin) };
        self.unchecked = room.min(CHECK_INTERVAL);
        if size <= room {
            return Ok(());
        }
        let message = format!(
            "{}: no space left for {size} more bytes: {free} are free, and an upload leaves the last {margin}",
            shown(path)
        );
        Err(Failure { cause: Cause::System, errno: Some(libc::ENOSPC), message })
    }

    /// Accounts for `size` bytes that are about to be written.
    pub fn take(&mut self, file: impl AsFd, size: u64, path: &[u8]) -> Outcome<()> {
        if size > self.unchecked {
            self.check(file, size, path)?;
        }
        self.unchecked = self.unchecked.saturating_sub(size);
        Ok(())
    }
}
