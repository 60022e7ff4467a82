//! The frame: a kind, a stream number and a length, little-endian, and then that many bytes.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

const HEADER: usize = 9;
/// The most that one frame carries.
pub(crate) const MAX_PAYLOAD: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Opens an epoch. The stream field holds the sender's version.
    Hello,
    /// The sender writes nothing more until the hold is over.
    Hold,
    Release,
    Open,
    /// The next part of a message that is longer than a frame.
    Part,
    Message,
    Data,
    Aside,
    /// The receiver has used up this many bytes (a `u32`).
    Credit,
    /// The sender has no more to say on this stream.
    End,
    /// The receiver wants no more on this stream.
    Stop,
}

impl Kind {
    pub fn from_byte(byte: u8) -> Option<Kind> {
        use Kind::*;
        [Hello, Hold, Release, Open, Part, Message, Data, Aside, Credit, End, Stop]
            .get(usize::from(byte))
            .copied()
    }
}

#[derive(Debug)]
pub(crate) struct Frame {
    pub kind: Kind,
    pub stream: u32,
    pub payload: Bytes,
}

pub(crate) fn violation(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer broke the protocol: {what}"))
}

impl Frame {
    pub fn bare(kind: Kind, stream: u32) -> Frame {
        Frame { kind, stream, payload: Bytes::new() }
    }

    pub fn put_header(&self, out: &mut BytesMut) {
        out.put_u8(self.kind as u8);
        out.put_u32_le(self.stream);
        out.put_u32_le(u32::try_from(self.payload.len()).expect("a payload is at most MAX_PAYLOAD"));
    }

    /// Reads one frame. A payload gets a buffer of its own, so that holding it holds nothing else.
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header).await?;
        let mut header = &header[..];
        let kind = Kind::from_byte(header.get_u8()).ok_or_else(|| violation("an unknown frame"))?;
        let stream = header.get_u32_le();
        let length = header.get_u32_le() as usize;
        if length > MAX_PAYLOAD {
            return Err(violation(format_args!("a frame of {length} bytes")));
        }
        let mut payload = Vec::with_capacity(length).limit(length);
        while payload.has_remaining_mut() {
            if from.read_buf(&mut payload).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Frame { kind, stream, payload: payload.into_inner().into() })
    }
}
