//! Passes a reply on to the guest as it comes, with no value in it.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use tokio::time::{Instant, timeout, timeout_at};

use crate::headers;
use crate::scrub::{Patterns, Scrubber};

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A reply of known length up to this size keeps a `Content-Length`, if it arrives without a pause.
const SMALL: u64 = 256 << 10;
/// How long a reader is kept waiting for bytes that have arrived.
pub(crate) const PAUSE: Duration = Duration::from_millis(200);

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

enum Decoder {
    Plain,
    Gzip(MultiGzDecoder<Vec<u8>>),
    Zlib(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    fn new(headers: &HeaderMap) -> io::Result<Decoder> {
        let mut codings =
            [CONTENT_ENCODING, TRANSFER_ENCODING].map(|name| headers::items(headers, name)).concat();
        codings
            .retain(|coding| !["identity", "chunked", "none", "utf-8", "aws-chunked"].contains(&&**coding));
        match &*codings.join(", ") {
            "" => Ok(Decoder::Plain),
            "gzip" | "x-gzip" => Ok(Decoder::Gzip(MultiGzDecoder::new(Vec::new()))),
            "deflate" => Ok(Decoder::Zlib(ZlibDecoder::new(Vec::new()))),
            _ => Err(io::Error::other("its reply has an encoding that cannot be searched for secrets")),
        }
    }

    /// Decodes a part of `input`. A write takes only as much as fills the decoder's own small buffer.
    fn step(&mut self, input: &mut Bytes) -> io::Result<Bytes> {
        let writer: &mut dyn Write = match self {
            Decoder::Plain => return Ok(std::mem::take(input)),
            Decoder::Gzip(decoder) => decoder,
            Decoder::Zlib(decoder) => decoder,
        };
        match writer.write(input)? {
            0 => return Err(io::Error::other("data follows the compressed reply")),
            taken => input.advance(taken),
        }
        writer.flush().map(|()| self.take())
    }

    fn take(&mut self) -> Bytes {
        match self {
            Decoder::Plain => Bytes::new(),
            Decoder::Gzip(decoder) => std::mem::take(decoder.get_mut()).into(),
            Decoder::Zlib(decoder) => std::mem::take(decoder.get_mut()).into(),
        }
    }

    fn finish(&mut self) -> io::Result<Bytes> {
        match self {
            Decoder::Plain => Ok(()),
            Decoder::Gzip(decoder) => decoder.try_finish(),
            Decoder::Zlib(decoder) => decoder.try_finish(),
        }
        .map(|()| self.take())
    }
}

struct Flow {
    body: Incoming,
    undecoded: Bytes,
    decoder: Decoder,
    scrubber: Scrubber,
    trailers: Option<HeaderMap>,
    has_begun: bool,
    has_ended: bool,
}

impl Flow {
    /// It can be cancelled without loss.
    async fn next(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        while !self.has_ended {
            let output = if self.undecoded.is_empty() {
                let frame = match self.scrubber.can_release() {
                    true => timeout(PAUSE, self.body.frame()).await,
                    false => Ok(self.body.frame().await),
                };
                match frame.map(Option::transpose) {
                    Err(_) => self.scrubber.release(),
                    Ok(frame) => match frame.map_err(io::Error::other)?.map(Frame::into_data) {
                        Some(Ok(data)) => {
                            self.has_begun |= !data.is_empty();
                            self.undecoded = data;
                            continue;
                        }
                        end => {
                            self.trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                            self.has_ended = true;
                            let rest = if self.has_begun { self.decoder.finish()? } else { Bytes::new() };
                            self.scrubber.push(&rest, true)
                        }
                    },
                }
            } else {
                tokio::task::consume_budget().await;
                self.scrubber.push(&self.decoder.step(&mut self.undecoded)?, false)
            };
            if !output.is_empty() {
                return Ok(Some(Frame::data(output.into())));
            }
        }
        self.trailers.iter_mut().for_each(|trailers| headers::scrub(trailers, &self.scrubber.patterns));
        Ok(self.trailers.take().map(Frame::trailers))
    }
}

/// The reply as the guest gets it, or why it cannot.
pub(crate) async fn pass_on(
    reply: Response<Incoming>,
    patterns: Arc<Patterns>,
) -> io::Result<Response<Body>> {
    let (mut head, body) = reply.into_parts();
    headers::scrub(&mut head.headers, &patterns);
    if let Some(reason) = head.extensions.remove::<ReasonPhrase>()
        && let Ok(reason) = ReasonPhrase::try_from(patterns.scrub(reason.as_bytes()))
    {
        head.extensions.insert(reason);
    }
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, whole("")));
    }
    let decoder = Decoder::new(&head.headers)?;
    if !matches!(decoder, Decoder::Plain) {
        head.headers.remove(CONTENT_ENCODING);
    }
    head.headers.remove(CONTENT_LENGTH);
    head.headers.remove(TRANSFER_ENCODING);
    let is_small = body.size_hint().exact().is_some_and(|length| length <= SMALL);
    let (undecoded, scrubber) = (Bytes::new(), Scrubber::new(patterns));
    let mut flow =
        Flow { body, undecoded, decoder, scrubber, trailers: None, has_begun: false, has_ended: false };

    let (mut start, mut trailers, deadline) = (Vec::new(), None, Instant::now() + PAUSE);
    while is_small && trailers.is_none() && start.len() as u64 <= 2 * SMALL {
        let Ok(frame) = timeout_at(deadline, flow.next()).await else { break };
        match frame?.map(Frame::into_data) {
            Some(Ok(data)) => start.extend_from_slice(&data),
            Some(Err(frame)) => trailers = Some(frame),
            None => return Ok(Response::from_parts(head, whole(start))),
        }
    }
    let start = (!start.is_empty()).then(|| Frame::data(start.into())).into_iter().chain(trailers).map(Ok);
    let rest =
        stream::try_unfold(flow, |mut flow| async { Ok(flow.next().await?.map(|frame| (frame, flow))) });
    Ok(Response::from_parts(head, StreamBody::new(stream::iter(start).chain(rest)).boxed_unsync()))
}
