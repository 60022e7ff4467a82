//! Relays a WebSocket. What the guest sends passes as it is; what it gets is scrubbed, message by message.

use std::io::{self, Cursor};
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::scrub::{Patterns, Scrubber};

/// A longer frame is passed on in fragments.
const MAX_FRAME: usize = 256 << 10;
const MAX_CONTROL: usize = 125;

pub(crate) async fn relay(
    guest: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    patterns: Arc<Patterns>,
) -> io::Result<()> {
    let ((mut from_guest, to_guest), (from_server, mut to_server)) =
        (tokio::io::split(guest), tokio::io::split(server));
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        to_server.shutdown().await
    };
    tokio::try_join!(up, scrub_frames(from_server, to_guest, Scrubber::new(patterns))).map(drop)
}

async fn scrub_frames(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut scrubber: Scrubber,
) -> io::Result<()> {
    let mut input = BytesMut::new();
    let mut more = async |input: &mut BytesMut| {
        input.reserve(16 << 10);
        from.read_buf(input).await.map(|count| count > 0)
    };
    loop {
        let mut cursor = Cursor::new(&input[..]);
        let Some((mut header, mut left)) = FrameHeader::parse(&mut cursor).map_err(io::Error::other)? else {
            if more(&mut input).await? {
                continue;
            }
            return to.shutdown().await;
        };
        input.advance(usize::try_from(cursor.position()).map_err(io::Error::other)?);
        let is_control = matches!(header.opcode, OpCode::Control(_));
        let is_encoded = header.mask.is_some() || header.rsv1 || header.rsv2 || header.rsv3;
        if is_encoded || (is_control && left > MAX_CONTROL as u64) {
            return Err(io::Error::other("the server sent a frame that cannot be searched for secrets"));
        }
        let ends_message = header.is_final;
        loop {
            let length = usize::try_from(left).unwrap_or(MAX_FRAME).min(MAX_FRAME);
            while input.len() < length {
                if !more(&mut input).await? {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            left -= length as u64;
            header.is_final = ends_message && left == 0;
            let payload = match input.split_to(length) {
                piece if is_control => {
                    scrubber.patterns.scrub(&piece).into_iter().take(MAX_CONTROL).collect()
                }
                piece => scrubber.push(&piece, header.is_final),
            };
            let mut frame = Vec::with_capacity(payload.len() + 10);
            header.format(payload.len() as u64, &mut frame).map_err(io::Error::other)?;
            frame.extend(payload);
            to.write_all(&frame).await?;
            to.flush().await?;
            if left == 0 {
                break;
            }
            header.opcode = OpCode::Data(Data::Continue);
        }
    }
}
