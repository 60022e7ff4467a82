//! Frames to and from the guest.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{SendFlags, sockopt};
use tokio::io::unix::AsyncFd;
use tokio::time::{Sleep, sleep_until};

use crate::gateway::Shared;
use crate::packet::Packet;
use crate::{lock, register};

const LONGEST_FRAME: usize = (64 + 4) << 10;
/// `struct virtio_net_hdr`, and its flag for a checksum that was left to the device.
const VNET_HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
/// TCP adds no data to a backlog of the first size, and at the second all frames are dropped.
const BACKLOG: (usize, usize) = (256 << 10, 2 << 20);
/// After so many frames or bytes, the runtime's other tasks get a turn.
const BATCH: (usize, usize) = (64, 256 << 10);

pub enum Link {
    /// A TAP device with `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`, or a packet socket with `PACKET_VNET_HDR`.
    Tap(OwnedFd),
    /// QEMU's socket netdev: each frame follows its length, in four bytes, big-endian.
    Stream(UnixStream),
}

pub(crate) struct Wire {
    descriptor: Arc<AsyncFd<OwnedFd>>,
    /// What a stream has not yet taken. A TAP device takes or drops each frame at once.
    backlog: Option<BytesMut>,
    /// How many bytes the guest can send at once without loss.
    pub capacity: usize,
    /// The start of a frame from the guest, while no driver has it.
    unread: Arc<Mutex<Vec<u8>>>,
}

/// A link, with what a stream has given of its next frame, and what it has yet to take.
pub type Unplugged = (Link, Vec<u8>, Vec<u8>);

impl Wire {
    pub fn new(link: Link) -> io::Result<Wire> {
        let (descriptor, backlog, capacity) = match link {
            Link::Stream(stream) => (stream.into(), Some(BytesMut::new()), usize::MAX),
            Link::Tap(socket) if sockopt::set_socket_recv_buffer_size(&socket, 4 << 20).is_ok() => {
                let capacity = sockopt::socket_recv_buffer_size(&socket)? / 2;
                (socket, None, capacity)
            }
            Link::Tap(device) => {
                let offload = libc::c_ulong::from(libc::TUN_F_CSUM);
                // SAFETY: the descriptor is open, and this request takes no pointer.
                if unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offload) } != 0 {
                    return Err(io::Error::last_os_error());
                }
                (device, None, usize::MAX)
            }
        };
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        Ok(Wire { descriptor: Arc::new(register(descriptor)?), backlog, capacity, unread: Arc::default() })
    }

    pub fn replug((link, unread, unsent): Unplugged) -> io::Result<Wire> {
        let wire = Wire::new(link)?;
        let backlog = wire.backlog.as_ref().map(|_| unsent[..].into());
        Ok(Wire { backlog, unread: Arc::new(unread.into()), ..wire })
    }

    /// Its driver must have been dropped.
    pub fn unplug(self) -> Option<Unplugged> {
        let descriptor = Arc::into_inner(self.descriptor)?.into_inner();
        let unread = std::mem::take(&mut *lock(&self.unread));
        Some(match self.backlog {
            Some(unsent) => (Link::Stream(descriptor.into()), unread, unsent.into()),
            None => (Link::Tap(descriptor), unread, Vec::new()),
        })
    }

    pub fn is_full(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.len() >= BACKLOG.0)
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.is_empty())
    }

    /// As on any link, the frame may be lost.
    pub fn send(&mut self, mut packet: Packet) {
        match &mut self.backlog {
            Some(backlog) if backlog.len() >= BACKLOG.1 => {}
            Some(backlog) => {
                packet.complete_checksum();
                let length = (packet.head.len() + packet.payload.len()) as u64;
                for part in [&length.to_be_bytes()[4..], &packet.head, packet.payload] {
                    backlog.extend_from_slice(part);
                }
            }
            None => {
                let mut header = [0; VNET_HEADER];
                if let Some((start, offset)) = packet.unsummed {
                    header[0] = NEEDS_CHECKSUM;
                    header[6..8].copy_from_slice(&start.to_ne_bytes());
                    header[8..].copy_from_slice(&offset.to_ne_bytes());
                }
                let parts = [&header, &packet.head[..], packet.payload].map(IoSlice::new);
                let _ = rustix::io::writev(&*self.descriptor, &parts);
            }
        }
    }

    fn flush(&mut self, cx: &mut Context) -> io::Result<()> {
        while let Some(backlog) = self.backlog.as_mut().filter(|backlog| !backlog.is_empty())
            && let Poll::Ready(ready) = self.descriptor.poll_write_ready(cx)
        {
            if let Ok(count) = ready?.try_io(|it| Ok(rustix::net::send(it, backlog, SendFlags::NOSIGNAL)?)) {
                backlog.advance(count?);
            }
        }
        Ok(())
    }
}

struct Driver {
    shared: Arc<Shared>,
    descriptor: Arc<AsyncFd<OwnedFd>>,
    is_stream: bool,
    buffer: Vec<u8>,
    sleep: Option<Pin<Box<Sleep>>>,
    unread: Arc<Mutex<Vec<u8>>>,
}

impl Drop for Driver {
    fn drop(&mut self) {
        *lock(&self.unread) = std::mem::take(&mut self.buffer);
    }
}

/// Reads the wire, flushes it and keeps the stack's alarm, until the other side closes.
pub(crate) fn drive(shared: Arc<Shared>, wire: &Wire) -> impl Future<Output = ()> + use<> {
    let (descriptor, is_stream) = (wire.descriptor.clone(), wire.backlog.is_some());
    let mut buffer = Vec::with_capacity(LONGEST_FRAME * if is_stream { 3 } else { 1 });
    buffer.append(&mut lock(&wire.unread));
    let mut driver =
        Driver { shared, descriptor, is_stream, buffer, sleep: None, unread: wire.unread.clone() };
    async move {
        while std::future::poll_fn(|cx| driver.turn(cx)).await.is_ok() {
            tokio::task::yield_now().await;
        }
        lock(&driver.shared.stack).wire = None;
    }
}

impl Driver {
    /// Ready when there is more to do at once.
    fn turn(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let has_more = self.read(cx)?.is_ready();
        let mut stack = lock(&self.shared.stack);
        stack.driver = None;
        stack.run_queue();
        loop {
            let Some(alarm) = stack.alarm.map(Into::into) else { break self.sleep = None };
            let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(alarm)));
            if sleep.deadline() != alarm {
                sleep.as_mut().reset(alarm);
            }
            match sleep.as_mut().poll(cx) {
                Poll::Ready(()) => stack.ring_alarm(),
                Poll::Pending => break,
            }
        }
        let wire = stack.wire.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        wire.flush(cx)?;
        if has_more || (!wire.is_full() && stack.has_queue()) {
            return Poll::Ready(Ok(()));
        }
        stack.driver = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Ready when it has read a whole batch.
    fn read(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let (mut frames, mut bytes) = (0, 0);
        while frames < BATCH.0 && bytes < BATCH.1 {
            let mut guard = ready!(self.descriptor.poll_read_ready(cx))?;
            match rustix::io::read(guard.get_inner(), spare_capacity(&mut self.buffer)) {
                Err(Errno::AGAIN) => guard.clear_ready(),
                Err(Errno::NETDOWN | Errno::INTR) => frames += 1,
                Err(error) => return Poll::Ready(Err(error.into())),
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => (frames, bytes) = (frames + self.deliver()?, bytes + count),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Acts on the whole frames in the buffer, and counts them.
    fn deliver(&mut self) -> io::Result<usize> {
        if !self.is_stream {
            match self.buffer.split_at_checked(VNET_HEADER) {
                Some((header, frame)) => self.shared.receive(frame, header[0] & NEEDS_CHECKSUM == 0),
                None => self.shared.count_malformed(),
            }
            self.buffer.clear();
            return Ok(1);
        }
        let (mut rest, mut frames) = (&self.buffer[..], 0);
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_be_bytes(*length) as usize;
            if length > LONGEST_FRAME {
                self.shared.count_malformed();
                return Err(io::ErrorKind::InvalidData.into());
            }
            let Some((frame, after)) = after.split_at_checked(length) else { break };
            self.shared.receive(frame, true);
            (rest, frames) = (after, frames + 1);
        }
        self.buffer.drain(..self.buffer.len() - rest.len());
        Ok(frames)
    }
}
