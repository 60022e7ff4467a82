//! Takes the host's end of a held channel to another program. The agent notices nothing.

use std::collections::HashMap;
use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::link::Link;
use super::{Mux, Stream};
use crate::{ByteString, OLDEST_VERSION, VERSION};

/// All there is to a held channel whose streams have been read to their ends.
#[derive(Serialize, Deserialize)]
pub struct Held {
    pub(super) version: u32,
    pub(super) last_stream: u32,
    pub(super) streams: Vec<HeldStream>,
    /// The kind, stream and payload of each frame that waits for the release.
    pub(super) parked: Vec<(u8, u32, ByteString)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct HeldStream {
    pub id: u32,
    /// `None` if the agent wants no more.
    pub credit: Option<u32>,
    /// What has been read, and not yet given back as credit.
    pub taken: u32,
    /// The agent has no more to say.
    pub ended: bool,
}

impl Held {
    /// Whether more may come on this stream.
    pub fn is_open(&self, id: u32) -> bool {
        self.streams.iter().any(|stream| stream.id == id && !stream.ended)
    }
}

/// A place in every open stream.
pub struct Mark(Bytes);

impl Mark {
    /// Whether each reader has come back for more after all that was before it.
    pub fn is_passed(&self) -> bool {
        self.0.is_unique()
    }
}

impl Mux {
    pub fn mark(&self) -> Mark {
        let mark = Bytes::from(vec![0]);
        self.link.mark(&mark);
        Mark(mark)
    }

    /// Describes the channel, if it is held. A mark from after the hold must have been passed, and no sender may be
    /// waiting for credit.
    pub fn held(&self) -> Option<Held> {
        self.link.held(self.version)
    }

    /// Goes on with a channel, which is held until [`Mux::release`]. Returns its streams too, by their ids.
    pub fn adopt(
        held: Held,
        read: impl AsyncRead + Send + Unpin + 'static,
        write: impl AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<(Mux, HashMap<u32, Stream>)> {
        let (link, version) = (Link::new(None), held.version);
        if !(OLDEST_VERSION..=VERSION).contains(&version) {
            return Err(io::Error::other(format!("this build cannot drive an agent of version {version}")));
        }
        let streams = link.adopt(held)?;
        tokio::spawn(link.clone().drive(read, write));
        Ok((Mux { link, version }, streams))
    }
}
