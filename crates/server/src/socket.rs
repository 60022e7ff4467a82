//! Sessions as lines of JSON, on a Unix socket that only its owner can open.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use marcot::api::{Code, Error, Result};
use marcot::message::Message;
use marcot_engine::Fd;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

use crate::door::Door;
use crate::service::Service;
use crate::session::Session;

/// How soon a client is missed whose end cannot be read.
const PROBE: Duration = Duration::from_millis(250);
/// The longest path that fits in a socket's address.
const MAX_ADDRESS: usize = 107;

/// It removes its file when it is dropped.
pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
    /// Of its file, unless that is another process's to remove.
    inode: Option<u64>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Listener> {
        Listener::open(&std::path::absolute(path)?)
            .map_err(|error| error.context(format_args!("cannot listen on {}", path.display())))
    }

    fn open(path: &Path) -> Result<Listener> {
        let dir = std::fs::File::open(path.parent().unwrap_or(path))?;
        let address = match path.file_name().filter(|_| path.as_os_str().len() > MAX_ADDRESS) {
            Some(name) => Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name),
            None => path.into(),
        };
        if let Ok(old) = path.symlink_metadata() {
            let taken = |message| Err(Error::new(Code::AlreadyExists, message).hint("choose another path"));
            match std::os::unix::net::UnixStream::connect(&address) {
                _ if !old.file_type().is_socket() => return taken("it is a file that is no socket"),
                // A server that was killed left it.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => std::fs::remove_file(path)?,
                _ => return taken("another program listens there"),
            }
        }
        let socket = UnixSocket::new_stream()?;
        // The file takes its mode from the socket, and so is never open to others.
        rustix::fs::fchmod(&socket, 0o600.into()).map_err(io::Error::from)?;
        socket.bind(address)?;
        Ok(Listener {
            listener: socket.listen(1024)?,
            path: path.into(),
            inode: Some(path.metadata()?.ino()),
        })
    }

    pub fn inherit(socket: Fd, path: &Path, owns_file: bool) -> Result<Listener> {
        let inode = path.metadata().ok().filter(|_| owns_file).map(|it| it.ino());
        Ok(Listener { listener: UnixListener::from_std(socket.take())?, path: path.into(), inode })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(_) => tokio::time::sleep(PROBE).await,
            }
        }
    }

    pub async fn run(self, service: Arc<Service>, door: Door) {
        loop {
            let ((stream, ticket), service) = (door.admit(|| self.accept()).await, service.clone());
            tokio::spawn(async move {
                converse(stream, service).await;
                drop(ticket);
            });
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.path.metadata().is_ok_and(|now| Some(now.ino()) == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Cuts a stream into lines of at most `limit` bytes.
pub fn lines(limit: usize) -> AnyDelimiterCodec {
    AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), limit)
}

/// A client that only closes its writing side still gets its replies.
async fn converse(stream: UnixStream, service: Arc<Service>) {
    let limits = service.limits;
    let ((read, mut write), (mut session, mut outgoing)) = (stream.into_split(), Session::new(service));
    let receive = async {
        let mut lines = FramedRead::new(read, lines(limits.request_bytes()));
        while let Some(line) = lines.next().await {
            match line {
                Ok(line) if line.trim_ascii().is_empty() => {}
                Ok(line) => session.take(serde_json::from_slice(&line), false).await,
                Err(AnyDelimiterCodecError::MaxChunkLengthExceeded) => {
                    session.complain(limits.request_too_large()).await;
                    // The reader pauses once after an error, and then goes on behind that line.
                    lines.next().await;
                }
                Err(AnyDelimiterCodecError::Io(_)) => return,
            }
        }
        session.finish().await;
        std::future::pending().await
    };
    let send = async {
        loop {
            match tokio::time::timeout(PROBE, outgoing.recv()).await {
                Ok(Some((down, _))) if write.write_all(&down.line()).await.is_ok() => {}
                Err(_) if !has_hung_up(write.as_ref()) => {}
                _ => return,
            }
        }
    };
    tokio::select! {
        () = receive => {}
        () = send => {}
    }
}

fn has_hung_up(stream: &UnixStream) -> bool {
    let asked = &mut [PollFd::new(stream, PollFlags::empty())];
    rustix::event::poll(asked, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
