//! The state that the streams of one channel share, and the task that moves their frames.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, Semaphore, mpsc, watch};

use super::handover::{Held, HeldStream};
use super::stream::{Address, Stream};
use crate::VERSION;
use crate::frame::{Frame, Kind, violation};

/// How much a stream may have sent that its reader has not yet taken.
pub(super) const WINDOW: usize = 1 << 20;
/// Payloads up to this size are copied together into one write.
const SMALL: usize = 16 << 10;

/// What a frame takes from the window. Empty frames are not free, so their number is bounded too.
pub(super) fn cost(payload: usize) -> u32 {
    u32::try_from(payload + 64).expect("a payload is at most MAX_PAYLOAD")
}

#[derive(Default)]
pub(super) struct Status {
    pub version: Option<u32>,
    /// How many holds the peer has answered.
    pub holds: u64,
    closed: Option<String>,
}

struct Slot {
    inbox: Option<mpsc::UnboundedSender<Frame>>,
    unread: usize,
    credit: Arc<Semaphore>,
    /// The local halves that are still alive.
    halves: u8,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.credit.close();
    }
}

#[derive(Default)]
struct State {
    epoch: u64,
    last_stream: u32,
    holds: u64,
    slots: HashMap<u32, Slot>,
    queue: Vec<Frame>,
    /// During a hold, what is to be sent after it.
    parked: Option<Vec<Frame>>,
    /// Where the agent's end delivers new streams; the host's has none.
    opened: Option<mpsc::UnboundedSender<Stream>>,
}

pub(super) struct Link {
    state: Mutex<State>,
    queued: Notify,
    status: watch::Sender<Status>,
}

impl Link {
    pub fn new(opened: Option<mpsc::UnboundedSender<Stream>>) -> Arc<Link> {
        let state = Mutex::new(State { opened, ..State::default() });
        Arc::new(Link { state, queued: Notify::new(), status: watch::Sender::default() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, state: &mut State, frame: Frame) {
        state.parked.as_mut().unwrap_or(&mut state.queue).push(frame);
        self.queued.notify_one();
    }

    pub fn control(&self, frame: Frame) {
        self.push(&mut self.lock(), frame);
    }

    /// Why a stream can go no further.
    pub fn broken(&self) -> io::Error {
        let reason = self.status.borrow().closed.clone();
        io::Error::new(io::ErrorKind::BrokenPipe, reason.unwrap_or_else(|| "the peer left the stream".into()))
    }

    pub async fn until<T>(&self, found: impl Fn(&Status) -> Option<T>) -> io::Result<T> {
        let mut changes = self.status.subscribe();
        let status = changes.wait_for(|status| found(status).is_some() || status.closed.is_some()).await;
        status.ok().and_then(|status| found(&status)).ok_or_else(|| self.broken())
    }

    pub fn open(self: &Arc<Self>) -> io::Result<Stream> {
        let mut state = self.lock();
        if self.status.borrow().closed.is_some() {
            return Err(self.broken());
        }
        let mut id = state.last_stream.wrapping_add(1);
        while state.slots.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        state.last_stream = id;
        self.push(&mut state, Frame::bare(Kind::Open, id));
        Ok(self.add_stream(&mut state, id, WINDOW, 0))
    }

    fn add_stream(self: &Arc<Self>, state: &mut State, id: u32, credit: usize, taken: u32) -> Stream {
        let (inbox, frames) = mpsc::unbounded_channel();
        let credit = Arc::new(Semaphore::new(credit));
        state.slots.insert(
            id,
            Slot { inbox: Some(inbox), unread: taken as usize, credit: credit.clone(), halves: 2 },
        );
        Stream::new(Address { link: self.clone(), epoch: state.epoch, id }, credit, frames, taken)
    }

    /// Queues a stream's frame, unless its epoch is over.
    pub fn send(&self, epoch: u64, frame: Frame) {
        let mut state = self.lock();
        let current = state.epoch == epoch;
        let Some(slot) = state.slots.get_mut(&frame.stream).filter(|_| current) else { return };
        match frame.kind {
            Kind::Credit => slot.unread -= frame.payload.clone().get_u32_le() as usize,
            Kind::End | Kind::Stop if slot.halves == 1 => drop(state.slots.remove(&frame.stream)),
            Kind::End | Kind::Stop => slot.halves -= 1,
            _ => {}
        }
        self.push(&mut state, frame);
    }

    /// Sends `Hold`, parks all that comes after it, and returns how many holds there have been.
    pub fn hold(&self) -> u64 {
        let mut state = self.lock();
        if state.parked.is_none() {
            self.push(&mut state, Frame::bare(Kind::Hold, 0));
            state.parked = Some(Vec::new());
            state.holds += 1;
        }
        state.holds
    }

    pub fn release(&self) {
        let mut state = self.lock();
        let Some(parked) = state.parked.take() else { return };
        if state.opened.is_none() {
            state.queue.push(Frame::bare(Kind::Release, 0));
        }
        state.queue.extend(parked);
        self.queued.notify_one();
    }

    pub fn mark(&self, mark: &Bytes) {
        for inbox in self.lock().slots.values().filter_map(|slot| slot.inbox.as_ref()) {
            let _ = inbox.send(Frame { kind: Kind::Hold, stream: 0, payload: mark.clone() });
        }
    }

    pub fn held(&self, version: u32) -> Option<Held> {
        let state = self.lock();
        let stream = |(&id, slot): (&u32, &Slot)| {
            let credit =
                u32::try_from(slot.credit.available_permits()).ok().filter(|_| !slot.credit.is_closed());
            Some(HeldStream { id, credit, taken: slot.unread.try_into().ok()?, ended: slot.inbox.is_none() })
        };
        let frame = |frame: &Frame| (frame.kind as u8, frame.stream, frame.payload.to_vec().into());
        Some(Held {
            version,
            last_stream: state.last_stream,
            streams: state.slots.iter().map(stream).collect::<Option<_>>()?,
            parked: state.parked.as_ref()?.iter().map(frame).collect(),
        })
    }

    pub fn adopt(self: &Arc<Self>, held: Held) -> io::Result<HashMap<u32, Stream>> {
        let frames = held.parked.into_iter().map(|(kind, stream, payload)| {
            Some(Frame { kind: Kind::from_byte(kind)?, stream, payload: payload.into_vec().into() })
        });
        let mut state = self.lock();
        state.parked = Some(frames.collect::<Option<_>>().ok_or(io::ErrorKind::InvalidData)?);
        state.last_stream = held.last_stream;
        let mut streams = HashMap::new();
        for HeldStream { id, credit, taken, .. } in held.streams {
            streams.insert(id, self.add_stream(&mut state, id, credit.unwrap_or(0) as usize, taken));
            if credit.is_none() {
                state.slots[&id].credit.close();
            }
        }
        Ok(streams)
    }

    pub fn close(&self, reason: &str) {
        let mut state = self.lock();
        self.status.send_modify(|status| {
            status.closed.get_or_insert_with(|| reason.to_owned());
        });
        *state = State::default();
    }

    pub async fn drive(self: Arc<Self>, read: impl AsyncRead + Unpin, write: impl AsyncWrite + Unpin) {
        let Err(error) = tokio::select! {
            biased;
            failed = self.read_frames(read) => failed,
            failed = self.write_frames(write) => failed,
            closed = self.until(|_| None) => closed,
        };
        match error.kind() {
            io::ErrorKind::InvalidData => self.close(&error.to_string()),
            _ => self.close("the guest's channel closed"),
        }
    }

    async fn write_frames(&self, mut write: impl AsyncWrite + Unpin) -> io::Result<std::convert::Infallible> {
        let mut batch = BytesMut::new();
        loop {
            self.queued.notified().await;
            let frames = std::mem::take(&mut self.lock().queue);
            for frame in frames {
                frame.put_header(&mut batch);
                if frame.payload.len() <= SMALL && batch.len() <= SMALL {
                    batch.extend_from_slice(&frame.payload);
                } else {
                    write.write_all_buf(&mut (&mut batch).chain(frame.payload)).await?;
                }
            }
            write.write_all_buf(&mut batch).await?;
        }
    }

    async fn read_frames(
        self: &Arc<Self>,
        read: impl AsyncRead + Unpin,
    ) -> io::Result<std::convert::Infallible> {
        let mut read = BufReader::with_capacity(SMALL, read);
        let is_agent = self.lock().opened.is_some();
        loop {
            let frame = Frame::read(&mut read).await?;
            match (frame.kind, is_agent) {
                (Kind::Hello, true) => self.new_epoch(),
                (Kind::Hello, false) => self.status.send_modify(|status| status.version = Some(frame.stream)),
                (Kind::Hold, true) => drop(self.hold()),
                (Kind::Hold, false) => self.status.send_modify(|status| status.holds += 1),
                (Kind::Release, true) => self.release(),
                (Kind::Open, true) => self.accept(frame.stream),
                (Kind::Release | Kind::Open, false) => return Err(violation("a frame that is the host's")),
                _ => self.deliver(frame)?,
            }
        }
    }

    fn new_epoch(&self) {
        let mut state = self.lock();
        *state = State { epoch: state.epoch + 1, opened: state.opened.take(), ..State::default() };
        self.push(&mut state, Frame::bare(Kind::Hello, VERSION));
    }

    fn accept(self: &Arc<Self>, id: u32) {
        let mut state = self.lock();
        let (stream, opened) = (self.add_stream(&mut state, id, WINDOW, 0), state.opened.clone());
        drop(state);
        if let Some(opened) = opened {
            let _ = opened.send(stream);
        }
    }

    fn deliver(&self, mut frame: Frame) -> io::Result<()> {
        let mut state = self.lock();
        // Frames may still arrive for a stream that this side has left.
        let Some(slot) = state.slots.get_mut(&frame.stream) else { return Ok(()) };
        match frame.kind {
            Kind::Stop => slot.credit.close(),
            Kind::Credit => {
                let amount = frame.payload.try_get_u32_le().map_err(violation)? as usize;
                if amount > WINDOW - slot.credit.available_permits() {
                    return Err(violation("credit for more than was sent"));
                }
                slot.credit.add_permits(amount);
            }
            Kind::End => drop(slot.inbox.take().map(|inbox| inbox.send(frame))),
            _ => {
                slot.unread += cost(frame.payload.len()) as usize;
                if slot.unread > WINDOW {
                    return Err(violation("more data than its window allows"));
                }
                drop(slot.inbox.as_ref().map(|inbox| inbox.send(frame)));
            }
        }
        Ok(())
    }
}
