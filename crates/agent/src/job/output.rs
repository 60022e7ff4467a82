//! Carries a job's output, and then its exit, to the host.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use marcot_protocol::Outcome;
use marcot_protocol::job::{Exit, JobOutput};
use marcot_protocol::mux::{MAX_DATA, Sender};
use rustix::buffer::spare_capacity;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use super::stdio::{BUSY_PIPE, PLAIN_PIPE};
use super::tail::{Lane, Tail};
use crate::workloads::thawed;

/// More than a terminal can hold. Unlike a pipe, it does not tell how much that is at the moment.
const TERMINAL_BACKLOG: usize = 256 << 10;

pub struct Source {
    fd: Rc<AsyncFd<OwnedFd>>,
    lane: Lane,
    /// While this is open, a terminal does not hang up just because the job has closed its own descriptors.
    slave: Option<OwnedFd>,
    read_size: usize,
    /// After the exit, how much of what was written before it may be left.
    backlog: usize,
}

impl Source {
    pub fn new(fd: Rc<AsyncFd<OwnedFd>>, lane: Lane, slave: Option<OwnedFd>) -> Source {
        Source { fd, lane, slave, read_size: PLAIN_PIPE, backlog: 0 }
    }

    fn read(&self, limit: usize) -> io::Result<Bytes> {
        let mut data = Vec::with_capacity(limit);
        rustix::io::read(&*self.fd, spare_capacity(&mut data))?;
        // The tail may hold it for long.
        data.shrink_to_fit();
        Ok(data.into())
    }

    /// The next piece, or `None` when no writer is left.
    fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Bytes>> {
        loop {
            let Ok(mut ready) = ready!(self.fd.poll_read_ready(cx)) else { return Poll::Ready(None) };
            let hung_up = ready.ready().is_read_closed();
            match ready.try_io(|_| self.read(self.read_size)) {
                Ok(Ok(data)) if !data.is_empty() => {
                    if data.len() >= PLAIN_PIPE / 2 && self.read_size < MAX_DATA {
                        let _ = rustix::pipe::fcntl_setpipe_size(&*self.fd, BUSY_PIPE);
                        self.read_size = MAX_DATA;
                    }
                    return Poll::Ready(Some(data));
                }
                // After a hang-up tokio never waits again, even if somebody has opened the other end anew.
                Err(_) if !hung_up => {}
                _ => return Poll::Ready(None),
            }
        }
    }

    /// Descendants may write on for ever, so the job's output ends with what is there now.
    fn mark_end(&mut self) {
        self.backlog = match self.slave.take() {
            Some(_) => TERMINAL_BACKLOG,
            None => rustix::io::ioctl_fionread(&*self.fd).map_or(0, |count| count.try_into().unwrap_or(0)),
        };
    }

    fn next_of_backlog(&mut self) -> Option<Bytes> {
        let data = (self.backlog > 0).then(|| self.read(self.backlog.min(self.read_size)));
        let data = data.and_then(Result::ok).filter(|data| !data.is_empty());
        self.backlog = data.as_ref().map_or(0, |data| self.backlog.saturating_sub(data.len()));
        data
    }
}

pub struct Output {
    sources: Vec<Source>,
    tail: Tail,
    exited: oneshot::Receiver<Exit>,
    exit: Option<Exit>,
}

impl Output {
    pub fn new(sources: Vec<Source>, exited: oneshot::Receiver<Exit>) -> Output {
        Output { sources, tail: Tail::default(), exited, exit: None }
    }

    /// Answers an attach, up to the exit. If it fails or is cancelled, the next call makes up for it.
    pub async fn deliver(&mut self, pid: u32, mut to: Sender) -> io::Result<()> {
        to.send(&Outcome::Ok(pid)).await?;
        to.send(&JobOutput::From(self.tail.start())).await?;
        for (lane, data) in self.tail.pieces() {
            send(&mut to, lane, data).await?;
        }
        loop {
            let next = poll_fn(|cx| self.poll_next(cx)).await;
            if let Ok((lane, data)) = &next {
                self.tail.push(*lane, data.clone());
            }
            drop(thawed().await);
            match next {
                Ok((lane, data)) => send(&mut to, lane, data).await?,
                Err(exit) => return to.send(&JobOutput::Exited(exit)).await,
            }
        }
    }

    /// The next piece of output, or after the last one the exit.
    fn poll_next(&mut self, cx: &mut Context) -> Poll<Result<(Lane, Bytes), Exit>> {
        if self.exit.is_none()
            && let Poll::Ready(exit) = Pin::new(&mut self.exited).poll(cx)
        {
            self.exit = Some(exit.expect("a job's record outlives its task"));
            self.sources.iter_mut().for_each(Source::mark_end);
        }
        match self.exit {
            Some(exit) => {
                let piece =
                    self.sources.iter_mut().find_map(|source| Some((source.lane, source.next_of_backlog()?)));
                Poll::Ready(piece.ok_or(exit))
            }
            None => match self.poll_sources(cx) {
                Poll::Ready(Some(piece)) => Poll::Ready(Ok(piece)),
                _ => Poll::Pending,
            },
        }
    }

    fn poll_sources(&mut self, cx: &mut Context) -> Poll<Option<(Lane, Bytes)>> {
        let mut index = 0;
        while let Some(source) = self.sources.get_mut(index) {
            match source.poll_next(cx) {
                Poll::Ready(Some(data)) => {
                    let lane = source.lane;
                    // They take turns, so that a flood on one does not hold up the other.
                    self.sources.rotate_left(index + 1);
                    return Poll::Ready(Some((lane, data)));
                }
                Poll::Ready(None) => drop(self.sources.remove(index)),
                Poll::Pending => index += 1,
            }
        }
        if self.sources.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    /// Throws away what descendants write, for as long as any can. Closing instead would kill them with SIGPIPE.
    pub async fn discard(mut self) {
        self.tail = Tail::default();
        while poll_fn(|cx| self.poll_sources(cx)).await.is_some() {}
    }
}

async fn send(to: &mut Sender, lane: Lane, data: Bytes) -> io::Result<()> {
    match lane {
        Lane::Stdout => to.data(data).await,
        Lane::Stderr => to.aside(data).await,
    }
}
