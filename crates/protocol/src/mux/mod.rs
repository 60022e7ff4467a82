//! Many streams over one channel, each with its own flow control, so that a slow reader stalls nothing else.
//!
//! Only the host opens streams, and each holds at most one window of unread bytes, so a hostile guest
//! cannot make the host's memory grow.
//!
//! Before a VM is saved, [`Mux::hold`] empties the channel in both directions. The original goes on after
//! [`Mux::release`]. A restored copy gets a new [`Mux::connect`] instead, which opens a new epoch: every
//! stream that the agent still has from before then fails.

mod handover;
mod link;
mod stream;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

pub use self::handover::{Held, Mark};
use self::link::Link;
pub use self::stream::{Item, Receiver, Sender, Stream};
use crate::frame::{Frame, Kind};
use crate::{OLDEST_VERSION, Request, VERSION};

/// The longest message, such as a command with its arguments and environment.
pub const MAX_MESSAGE: usize = 8 << 20;
/// The largest piece of data that travels without being split.
pub const MAX_DATA: usize = crate::frame::MAX_PAYLOAD;

/// The host's end of the channel.
#[derive(Clone)]
pub struct Mux {
    link: Arc<Link>,
    version: u32,
}

impl Mux {
    /// Opens an epoch and waits for the agent's greeting. The channel is driven on the current runtime
    /// until it fails or [`Mux::close`] is called.
    pub async fn connect(
        read: impl AsyncRead + Send + Unpin + 'static,
        write: impl AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Mux> {
        let link = Link::new(None);
        link.control(Frame::bare(Kind::Hello, VERSION));
        tokio::spawn(link.clone().drive(read, write));
        let version = link.until(|status| status.version).await?;
        if !(OLDEST_VERSION..=VERSION).contains(&version) {
            link.close("the versions differ");
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("the agent speaks version {version}, and this marcot {OLDEST_VERSION} to {VERSION}"),
            ));
        }
        Ok(Mux { link, version })
    }

    /// The version that the agent announced.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Opens a stream that starts with `request`. The agent sees streams in the order of their opening.
    pub async fn open(&self, request: &Request) -> io::Result<Stream> {
        let mut stream = self.link.open()?;
        stream.tx.send(request).await?;
        Ok(stream)
    }

    /// Returns once no byte is under way in either direction. What is sent meanwhile waits for the release.
    pub async fn hold(&self) -> io::Result<()> {
        let turn = self.link.hold();
        self.link.until(|status| (status.holds >= turn).then_some(())).await
    }

    pub fn release(&self) {
        self.link.release();
    }

    /// Fails every stream with `reason`, and lets go of the channel.
    pub fn close(&self, reason: &str) {
        self.link.close(reason);
    }

    /// Waits for the channel's end, and tells why it ended.
    pub async fn closed(&self) -> io::Error {
        let Err(error) = self.link.until(|_| None::<std::convert::Infallible>).await;
        error
    }
}

/// The agent's end: the streams that the host opens, each starting with a [`Request`]. The queue ends with
/// the channel.
pub fn accept(
    read: impl AsyncRead + Send + Unpin + 'static,
    write: impl AsyncWrite + Send + Unpin + 'static,
) -> mpsc::UnboundedReceiver<Stream> {
    let (opened, streams) = mpsc::unbounded_channel();
    tokio::spawn(Link::new(Some(opened)).drive(read, write));
    streams
}
