//! A running operation's dealings with its caller.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use marcot_api::{Code, Error, Event, Input, Reporter, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// How many events or inputs may wait. Each may be a few hundred kilobytes.
const BACKLOG: usize = 4;

/// The operation's end.
pub struct Io {
    pub input: mpsc::Receiver<Input>,
    pub events: Events,
}

/// The caller's end.
pub struct Caller {
    pub input: mpsc::Sender<Input>,
    pub events: EventQueue,
}

type Queued = (Event, Option<OwnedSemaphorePermit>);

#[derive(Clone)]
pub struct Events {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
}

pub struct EventQueue {
    queue: mpsc::UnboundedReceiver<Queued>,
    /// Twenty forks have the same thing to say, and the caller hears it once.
    notices: HashSet<String>,
}

impl Io {
    pub fn pair() -> (Io, Caller) {
        let (input_sender, input) = mpsc::channel(BACKLOG);
        let (queue, events) = mpsc::unbounded_channel();
        let io = Io { input, events: Events { queue, room: Arc::new(Semaphore::new(BACKLOG)) } };
        (io, Caller { input: input_sender, events: EventQueue { queue: events, notices: HashSet::new() } })
    }

    /// For a step of a larger operation, which has no input.
    pub(crate) fn step(events: &Events) -> Io {
        Io { input: mpsc::channel(1).1, events: events.clone() }
    }
}

impl EventQueue {
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            match self.queue.recv().await?.0 {
                Event::Notice { message } if !self.notices.insert(message.clone()) => {}
                event => return Some(event),
            }
        }
    }

    /// Takes no more events; those that are queued can still be read.
    pub fn close(&mut self) {
        self.queue.close();
    }
}

pub(crate) fn caller_left() -> Error {
    Error::new(Code::Interrupted, "the caller went away")
}

impl Events {
    /// Waits while the caller is behind.
    pub async fn send(&self, event: Event) -> Result<()> {
        let place = self.room.clone().acquire_owned().await.ok();
        self.queue.send((event, place)).map_err(|_| caller_left())
    }

    pub(crate) fn notice(&self, message: impl Into<String>) {
        let _ = self.queue.send((Event::Notice { message: message.into() }, None));
    }

    pub fn reporter(&self) -> Reporter {
        let queue = self.queue.clone();
        Arc::new(move |event| drop(queue.send((event, None))))
    }

    pub(crate) async fn abandoned(&self) {
        self.queue.closed().await;
    }

    /// Turns a blocking thread's writes into `data` events.
    pub(crate) fn writer(&self) -> io::BufWriter<DataWriter> {
        io::BufWriter::with_capacity(marcot_protocol::mux::MAX_DATA, DataWriter(self.clone()))
    }
}

pub(crate) struct DataWriter(Events);

impl io::Write for DataWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(marcot_protocol::mux::MAX_DATA)];
        pollster::block_on(self.0.send(Event::Data { data: Bytes::copy_from_slice(data) }))?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
