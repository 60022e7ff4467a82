//! How work that blocks, on a thread of its own, calls operations and tells its caller.
//!
//! It is public for marcot's own crates, and no part of the SDK.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use marcot_api::{Code, Done, Error, Event, Operation, Result};
use tokio::sync::mpsc;

use crate::{Call, Client};

#[derive(Clone)]
pub struct Link {
    pub client: Client,
    events: mpsc::UnboundedSender<Event>,
}

/// Dropping the future interrupts the work at its next call.
pub async fn in_background<T: Send + 'static>(
    client: &Client,
    mut report: impl FnMut(Event),
    work: impl FnOnce(&Link) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (events, mut reported) = mpsc::unbounded_channel();
    let link = Link { client: client.clone(), events };
    let work = tokio::task::spawn_blocking(move || work(&link));
    while let Some(event) = reported.recv().await {
        report(event);
    }
    work.await.map_err(Error::internal)?
}

impl Link {
    /// Blocks for `work`, unless the caller leaves.
    pub fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        pollster::block_on(async {
            tokio::select! {
                biased;
                () = self.events.closed() => Err(Error::new(Code::Interrupted, "interrupted")),
                result = work => result,
            }
        })
    }

    pub fn report(&self, event: Event) {
        _ = self.events.send(event);
    }

    pub fn notice(&self, message: impl Into<String>) {
        self.report(Event::Notice { message: message.into() });
    }

    /// Makes a call, and passes on its notices and progress.
    pub fn ask<O: Operation>(&self, request: O) -> Result<O::Reply> {
        self.follow(request, drop)
    }

    /// As [`Link::ask`], with its other events going to `take`.
    pub fn follow<O: Operation>(&self, request: O, mut take: impl FnMut(Event)) -> Result<O::Reply> {
        let mut call = self.client.call(request);
        self.wait(async {
            while let Some(event) = call.event().await {
                match event {
                    Event::Notice { .. } | Event::Progress(_) => self.report(event),
                    other => take(other),
                }
            }
            call.reply().await
        })
    }

    /// The `data` events of a call. They end only after a good reply.
    pub fn download(&self, request: impl Operation<Reply = Done>) -> impl Read + '_ {
        Download { link: self, call: Some(self.client.call(request)), rest: Bytes::new() }
    }
}

struct Download<'a> {
    link: &'a Link,
    call: Option<Call<Done>>,
    rest: Bytes,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty()
            && let Some(mut call) = self.call.take()
        {
            match self.link.wait(async { Ok(call.event().await) })? {
                Some(Event::Data { data }) => self.rest = data,
                Some(event) => self.link.report(event),
                None => return Ok(self.link.wait(call.reply()).map(|_| 0)?),
            }
            self.call = Some(call);
        }
        let length = buffer.len().min(self.rest.len());
        self.rest.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
