//! The guest's `marcot` command: a client, and the agent's relay between it and the host.
//!
//! The client sends its arguments, each followed by a NUL, and shuts its side down. It gets the exit status, the
//! length of stderr as a little-endian `u32`, stderr, and then stdout.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use marcot_protocol::mux::Stream;
use marcot_protocol::{ByteString, GuestCall, GuestReply, Outcome};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::failure::Context;
use crate::guest::guest;
use crate::paths;
use crate::tasks::as_user;

const SOCKET: &str = "/run/marcot/socket";
/// For all arguments together.
const CALL_LIMIT: usize = 64 << 10;
/// Clients that are served at once; more wait in the socket's queue.
const CLIENT_LIMIT: usize = 16;
/// How long a client may take to say its call, or to take the reply.
const CLIENT_PATIENCE: Duration = Duration::from_secs(30);
/// The pause after the kernel could not hand over a client, as for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Waiting = (GuestCall, oneshot::Sender<GuestReply>);

/// Passes calls to the host, one at a time, for as long as `stream` lives.
pub async fn relay(mut stream: Stream) {
    let installed = as_user(String::new(), || install().context("installing /run/marcot")).await;
    let listener = match installed.and_then(|listener| UnixListener::from_std(listener).context(SOCKET)) {
        Ok(listener) => listener,
        Err(failure) => return drop(stream.tx.send(&Outcome::<()>::Err(failure)).await),
    };
    let (calls, mut waiting) = mpsc::unbounded_channel();
    tokio::select! {
        () = accept(listener, calls) => {}
        _ = ask_host(&mut stream, &mut waiting) => {}
    }
}

async fn ask_host(stream: &mut Stream, waiting: &mut mpsc::UnboundedReceiver<Waiting>) -> io::Result<()> {
    stream.tx.send(&Outcome::Ok(())).await?;
    loop {
        let (call, client) = tokio::select! {
            Some(next) = waiting.recv() => next,
            () = stream.tx.closed() => return Ok(()),
        };
        stream.tx.send(&call).await?;
        let _ = client.send(stream.rx.message().await?);
    }
}

async fn accept(listener: UnixListener, calls: mpsc::UnboundedSender<Waiting>) {
    let (places, mut clients) = (Arc::new(Semaphore::new(CLIENT_LIMIT)), JoinSet::new());
    while let Ok(place) = places.clone().acquire_owned().await {
        while clients.try_join_next().is_some() {}
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let calls = calls.clone();
        clients.spawn(async move {
            serve(client, calls).await;
            drop(place);
        });
    }
}

async fn serve(mut client: UnixStream, calls: mpsc::UnboundedSender<Waiting>) -> Option<()> {
    let mut said = Vec::new();
    let mut bounded = (&mut client).take(CALL_LIMIT as u64 + 1);
    timeout(CLIENT_PATIENCE, bounded.read_to_end(&mut said)).await.ok()?.ok()?;
    let reply = match decode_call(&said) {
        Ok(call) => {
            let (answer, reply) = oneshot::channel();
            calls.send((call, answer)).ok()?;
            reply.await.ok()?
        }
        Err(fault) => {
            GuestReply { status: 2, stdout: ByteString::new(), stderr: format!("marcot: {fault}\n") }
        }
    };
    timeout(CLIENT_PATIENCE, client.write_all(&encode_reply(&reply)?)).await.ok()?.ok()
}

fn decode_call(said: &[u8]) -> Result<GuestCall, &'static str> {
    if said.len() > CALL_LIMIT {
        return Err("the arguments are too long");
    }
    let text = str::from_utf8(said).map_err(|_| "the arguments are not UTF-8")?;
    Ok(GuestCall { args: text.split_terminator('\0').map(String::from).collect() })
}

fn encode_reply(reply: &GuestReply) -> Option<Vec<u8>> {
    let length = u32::try_from(reply.stderr.len()).ok()?.to_le_bytes();
    Some([&[reply.status][..], &length, reply.stderr.as_bytes(), &reply.stdout].concat())
}

/// The status, stdout and stderr.
fn decode_reply(reply: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (status, rest) = reply.split_first()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (stderr, stdout) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    Some((*status, stdout, stderr))
}

/// Puts the client in place, unless it is there, and a new socket. Root in the guest may have put anything here.
fn install() -> io::Result<net::UnixListener> {
    let make_dir = |parent, name: &str| {
        let _ = rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755));
        paths::resolve(parent, name.as_bytes(), OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS)
    };
    let (dir, _) = make_dir(CWD, "/run/marcot")?;
    let (bin, _) = make_dir(dir.as_fd(), "bin")?;
    if rustix::fs::statat(&bin, "marcot", AtFlags::SYMLINK_NOFOLLOW).is_err() {
        let program =
            rustix::fs::openat(&guest().proc, "self/exe", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let copy = rustix::fs::openat(&bin, "marcot", flags, Mode::from_raw_mode(0o755))?;
        io::copy(&mut File::from(program), &mut File::from(copy))
            .inspect_err(|_| _ = rustix::fs::unlinkat(&bin, "marcot", AtFlags::empty()))?;
    }

    let _ = rustix::fs::unlinkat(&dir, "socket", AtFlags::empty());
    let listener = net::UnixListener::bind(format!("{}/socket", paths::by_descriptor(&dir)))?;
    listener.set_nonblocking(true)?;
    let (socket, stat) = paths::open_at(&dir, b"socket", OFlags::PATH | OFlags::NOFOLLOW)?;
    if paths::file_type(&stat) == FileType::Socket {
        paths::set_mode(socket, 0o666)?;
    }
    Ok(listener)
}

/// Passes this program's arguments on, and prints the reply.
pub fn client() -> ExitCode {
    let (status, stdout, stderr) = match call() {
        Ok(reply) => match decode_reply(&reply) {
            Some((status, stdout, stderr)) => (status, stdout.to_vec(), stderr.to_vec()),
            None => (
                1,
                Vec::new(),
                b"marcot: no reply came; the sandbox may have been restored meanwhile\n".to_vec(),
            ),
        },
        Err(error) => {
            let hint = "hint: a sandbox reaches its own history only if it was created with --guest-history";
            (1, Vec::new(), format!("marcot: {SOCKET}: {error}\n{hint}\n").into_bytes())
        }
    };
    let _ = io::stdout().write_all(&stdout).and_then(|()| io::stdout().flush());
    let _ = io::stderr().write_all(&stderr);
    ExitCode::from(status)
}

fn call() -> io::Result<Vec<u8>> {
    let mut said: Vec<u8> =
        std::env::args_os().skip(1).flat_map(|arg| [arg.as_bytes(), b"\0"].concat()).collect();
    // The agent reads no more than this before it refuses.
    said.truncate(CALL_LIMIT + 1);
    let mut agent = net::UnixStream::connect(SOCKET)?;
    agent.write_all(&said)?;
    agent.shutdown(std::net::Shutdown::Write)?;
    let mut reply = Vec::new();
    agent.read_to_end(&mut reply)?;
    Ok(reply)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_keeps_empty_arguments_and_is_bounded() {
        assert_eq!(decode_call(b"diff\0\0a b\0").unwrap().args, ["diff", "", "a b"]);
        assert!(decode_call(b"").unwrap().args.is_empty());
        assert!(decode_call(b"\xff\0").is_err());
        assert!(decode_call(&vec![b'x'; CALL_LIMIT + 1]).is_err());
    }

    #[test]
    fn a_reply_arrives_whole_or_not_at_all() {
        let reply = GuestReply { status: 3, stdout: ByteString::from(*b"\xffout"), stderr: "err".into() };
        let encoded = encode_reply(&reply).unwrap();
        assert_eq!(decode_reply(&encoded), Some((3, &b"\xffout"[..], &b"err"[..])));
        assert_eq!(decode_reply(&encoded[..6]), None);
    }
}
