//! The byte stream to the host: a socket, or a virtio-serial port.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::tasks::watch;

/// How often a port without a host is looked at. It has no way to wait for one.
const RECONNECT: Duration = Duration::from_millis(2);
const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub struct Channel {
    fd: AsyncFd<OwnedFd>,
    /// A port reads as ended while no host is connected, which passes.
    is_port: bool,
}

impl Channel {
    pub fn new(fd: OwnedFd, is_port: bool) -> io::Result<Channel> {
        rustix::fs::fcntl_setfl(&fd, rustix::fs::OFlags::NONBLOCK)?;
        Ok(Channel { fd: watch(fd, BOTH)?, is_port })
    }
}

impl AsyncRead for Channel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.fd.poll_read_ready(cx))?;
            let hung_up = self.is_port && ready.ready().is_read_closed();
            // SAFETY: `read` only ever writes initialised bytes to the buffer.
            let space = unsafe { buf.unfilled_mut() };
            match ready.try_io(|fd| Ok(rustix::io::read(fd, space)?.0.len())) {
                Ok(Ok(0)) if self.is_port => {}
                Err(_) if hung_up => {}
                Err(_) => continue,
                Ok(count) => {
                    let count = count?;
                    // SAFETY: `read` has filled this many.
                    unsafe { buf.assume_init(count) };
                    buf.advance(count);
                    return Poll::Ready(Ok(()));
                }
            }
            // Tokio takes a hang-up to be for ever, so it is given the port anew.
            std::thread::sleep(RECONNECT);
            self.fd = watch(self.fd.get_ref().try_clone()?, BOTH)?;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
    }
}

impl AsyncWrite for Channel {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.fd.poll_write_ready(cx))?;
            let hung_up = ready.ready().is_write_closed();
            match ready.try_io(|fd| Ok(rustix::io::writev(fd, parts)?)) {
                Ok(written) => return Poll::Ready(written),
                // The reader, which is polled by the same task, deals with it.
                Err(_) if hung_up => {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Err(_) => {}
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
