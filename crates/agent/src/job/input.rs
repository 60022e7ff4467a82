//! Carries the host's data to a job's stdin.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use bytes::{Buf, Bytes};
use marcot_protocol::job::JobInput;
use marcot_protocol::mux::{Item, Receiver};
use rustix::termios::{LocalModes, SpecialCodeIndex};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::stdio::{BUSY_PIPE, PLAIN_PIPE};

pub struct Input {
    /// Without it, input is thrown away.
    stdin: Option<Rc<AsyncFd<OwnedFd>>>,
    terminal: bool,
    unwritten: Bytes,
    in_line: bool,
    grown: bool,
}

impl Input {
    pub fn new(stdin: Option<Rc<AsyncFd<OwnedFd>>>, terminal: bool) -> Input {
        Input { stdin, terminal, unwritten: Bytes::new(), in_line: false, grown: terminal }
    }

    /// Runs until the stream ends, which leaves stdin open for the next. It can be cancelled without loss.
    pub async fn feed(&mut self, mut from: Receiver) {
        loop {
            if self.flush().await.is_err() {
                self.stdin = None;
            }
            match from.next().await {
                Ok(Some(Item::Data(data))) => {
                    self.in_line = data.last().map_or(self.in_line, |last| !b"\r\n".contains(last));
                    self.unwritten = data;
                }
                Ok(Some(Item::Message(JobInput::End))) if self.terminal => {
                    self.unwritten = self.end_of_file()
                }
                Ok(Some(Item::Message(JobInput::End))) => self.stdin = None,
                Ok(Some(Item::Aside(_)) | None) | Err(_) => return,
            }
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        let Some(stdin) = &self.stdin else { return Ok(()) };
        if self.unwritten.len() >= PLAIN_PIPE && !std::mem::replace(&mut self.grown, true) {
            let _ = rustix::pipe::fcntl_setpipe_size(&**stdin, BUSY_PIPE);
        }
        while !self.unwritten.is_empty() {
            let write = |fd: &OwnedFd| Ok(rustix::io::write(fd, &self.unwritten)?);
            let written = stdin.async_io(Interest::WRITABLE, write).await?;
            self.unwritten.advance(written);
        }
        Ok(())
    }

    /// What a person would type. Within a line, the first press only hands that line over.
    fn end_of_file(&mut self) -> Bytes {
        let Some(modes) =
            self.stdin.as_ref().and_then(|terminal| rustix::termios::tcgetattr(&**terminal).ok())
        else {
            return Bytes::new();
        };
        let twice = std::mem::take(&mut self.in_line) && modes.local_modes.contains(LocalModes::ICANON);
        vec![modes.special_codes[SpecialCodeIndex::VEOF]; 1 + usize::from(twice)].into()
    }
}
