//! A mock that takes the place of a real sandbox's agent, and tells its supervisor lies.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use marcot_protocol::edit::{Edit, Meta, Origin, Special};
use marcot_protocol::file::{Entry, FileOutput};
use marcot_protocol::job::{Exit, JobOutput};
use marcot_protocol::mux::{self, Sender, Stream};
use marcot_protocol::{ByteString, CHANNEL_FD, Cause, Failure, Outcome, Request};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::harness::*;

/// A stream that the host has not ended after this many pieces counts as endless.
const PIECES: usize = 400;
const PIECE: usize = 256 << 10;

/// A message of a capture, as it travels.
#[derive(Serialize)]
enum Step {
    Edit(Edit),
    Done(Outcome<()>),
}

struct Liar {
    runtime: Runtime,
    streams: UnboundedReceiver<Stream>,
    channel: UnixStream,
    /// Whether the host has heard the last lie to its end.
    heard: bool,
}

impl Liar {
    /// Stops the guest for good, and takes its end of the channel.
    fn replace_agent(t: &World, sb: &Sandbox) -> Liar {
        let guest = sb.guest_process();
        let arguments = guest.read("cmdline");
        let of_qemu = || arguments.split_once("id=channel,fd=")?.1.split('\0').next()?.parse().ok();
        let number = if t.is_vm() { of_qemu().unwrap() } else { CHANNEL_FD };
        guest.signal(Signal::STOP);
        eventually("the guest stands still", || guest.read("status").contains("State:\tT"));
        let process =
            pidfd_open(Pid::from_raw(guest.pid.cast_signed()).unwrap(), PidfdFlags::empty()).unwrap();
        let channel = UnixStream::from(pidfd_getfd(process, number, PidfdGetfdFlags::empty()).unwrap());
        channel.set_nonblocking(true).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let streams = {
            let _inside = runtime.enter();
            let (read, write) =
                tokio::net::UnixStream::from_std(channel.try_clone().unwrap()).unwrap().into_split();
            mux::accept(read, write)
        };
        Liar { runtime, streams, channel, heard: false }
    }

    /// Runs a command, and answers the request that it leads to with `lie`.
    fn tell<T: DeserializeOwned>(
        &mut self,
        command: Cmd,
        lie: impl AsyncFnOnce(&mut Sender) -> io::Result<()>,
    ) -> Result<T, Error> {
        let mut client = command.json().spawn();
        client.close_stdin();
        let answer = async {
            let mut stream = loop {
                let mut stream = self.streams.recv().await.unwrap();
                if let Ok(Request::Spawn(_) | Request::File(_) | Request::Capture { .. }) =
                    stream.rx.message().await
                {
                    break stream;
                }
            };
            self.heard = lie(&mut stream.tx).await.is_ok();
            drop(stream);
            while client.is_running() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        self.runtime
            .block_on(async { tokio::time::timeout(PATIENCE, answer).await })
            .expect("the command hangs");
        client.wait().reply()
    }
}

#[track_caller]
fn failure(reply: Result<serde_json::Value, Error>, code: Code, named: &str) -> Error {
    let error = reply.unwrap_err();
    assert!(error.code == code && error.message.contains(named), "{error:?}");
    error
}

fn bytes(text: &str) -> ByteString {
    text.as_bytes().to_vec().into()
}

fn archive(entries: &[(tar::EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, name, target) in entries {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o777);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(0);
        header.set_cksum();
        tar.append(&header, io::empty()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn lie_about_paths(t: &World, sb: &Sandbox, liar: &mut Liar) {
    use tar::EntryType::{Directory, Link, Regular, Symlink};
    for entries in [
        &[(Regular, "out/../open/canary", "")][..],
        &[(Regular, "../open/canary", "")],
        &[(Symlink, "out/way", "../open"), (Regular, "out/way/canary", "")],
        &[(Link, "out/canary", "out/../open/canary")],
    ] {
        let tar = archive(&[&[(Directory, "out", "")], entries].concat());
        let reply = liar.tell(t.marcot(format!("cp {sb}:/out .")), async |host| {
            host.data(tar.into()).await?;
            host.send(&FileOutput::Done(Ok(()))).await
        });
        failure(reply, Code::Corrupt, "bad archive");
    }
}

fn lie_about_lengths(sb: &Sandbox, liar: &mut Liar) {
    // A path that says that it is of 2^64 bytes.
    let reply = liar.tell(sb.fs("stat", "x"), async |host| host.send(&(0_u8, u64::MAX)).await);
    failure(reply, Code::GuestFailed, "broke the protocol");
    let reply = liar.tell(sb.fs("stat", "x"), async |host| {
        host.send(&FileOutput::Done(Err(Failure::new(Cause::Invalid, "x".repeat(4 << 20))))).await
    });
    assert!(failure(reply, Code::InvalidArgument, "xxx").message.len() < 8 << 10);
}

fn lie_without_end(sb: &Sandbox, liar: &mut Liar) {
    let reply = liar.tell(sb.fs("ls", ""), async |host| {
        let (path, mtime) = (vec![b'x'; PIECE].into(), Default::default());
        let entry = FileOutput::Entry(Entry { path, mode: 0, uid: 0, gid: 0, size: 0, mtime, target: None });
        for _ in 0..PIECES {
            host.send(&entry).await?;
        }
        Ok(())
    });
    assert!(!liar.heard && reply.is_ok_and(|list: FileList| list.truncated));

    let reply = liar.tell(sb.argv("--max-output 1k", "true"), async |host| {
        host.send(&Outcome::Ok(u32::MAX)).await?;
        for _ in 0..PIECES {
            host.data(vec![b'x'; PIECE].into()).await?;
        }
        host.send(&JobOutput::Exited(Exit::Signal(u8::MAX))).await
    });
    let result: ExecResult = reply.unwrap();
    assert!(result.truncated && result.stdout.len() < 2 << 10);
}

/// Only on `vm` does the agent take part in a capture.
fn lie_in_captures(t: &World, sb: &Sandbox, liar: &mut Liar) {
    let (head, meta) = (sb.info().head, Meta::default);
    let file = |path| Edit::File { path: bytes(path), meta: meta() };
    let canary = t.dir.join("open/canary").display().to_string();
    let way = Special::Symlink(bytes(&t.dir.join("open").display().to_string()));
    for (edits, code) in [
        (vec![file("../canary")], Code::InvalidArgument),
        (vec![file(&canary)], Code::InvalidArgument),
        (
            vec![Edit::Special { path: bytes("way"), special: way, meta: meta() }, file("way/canary")],
            Code::InvalidArgument,
        ),
        (vec![Edit::Link { path: bytes("mine"), to: bytes("work/../../canary") }], Code::InvalidArgument),
        // The other sandbox has this file.
        (
            vec![Edit::Graft { path: bytes("mine"), origin: Origin::Lower, source: bytes("work/canary") }],
            Code::NotFound,
        ),
        (vec![file("huge"), Edit::Hole(u64::MAX)], Code::LimitExceeded),
    ] {
        let reply = liar.tell(sb.verb("snapshot --files"), async |host| {
            for edit in edits {
                host.send(&Step::Edit(edit)).await?;
            }
            host.send(&Step::Done(Ok(()))).await
        });
        failure(reply, code, "");
    }
    let reply = liar.tell(sb.verb("snapshot --files"), async |host| {
        host.send(&Step::Edit(file("endless"))).await?;
        for piece in 0..PIECES {
            host.data(noise(PIECE - piece).into()).await?;
        }
        Ok(())
    });
    failure(reply, Code::LimitExceeded, "history limit");
    assert!(!liar.heard && sb.info().head == head);
}

pub fn an_agent_that_lies_harms_only_its_own_sandbox(t: &World) {
    t.host_sh("mkdir open; echo alive > open/canary");
    let look = || t.host_sh("find open -printf '%p %m %n %s %T@\n'");
    // Under manual history nothing but the test makes the supervisor speak.
    let (before, sb, other) = (look(), t.sandbox_with("--history manual --history-limit 2M"), t.sandbox());
    let theirs = other.node("echo alive > canary");
    sb.sh("echo honest > file");
    let honest: Node = sb.verb("snapshot --files").data();
    sb.sh("true");

    let mut liar = Liar::replace_agent(t, &sb);
    // No hash from a guest names anything in the store.
    let sha256 = Sha256::digest("alive\n").into();
    let reply = liar.tell(sb.fs("write", "canary"), async |host| {
        host.send(&FileOutput::Written { size: 6, sha256 }).await?;
        host.send(&FileOutput::Done(Ok(()))).await
    });
    assert_eq!(reply.map(|written: Written| written.node), Ok(None));
    t.marcot(format!("cat {sb}:/work/canary")).fails(Code::NotFound, "canary");
    lie_about_paths(t, &sb, &mut liar);
    lie_about_lengths(&sb, &mut liar);
    if t.is_vm() {
        lie_in_captures(t, &sb, &mut liar);
    }
    lie_without_end(&sb, &mut liar);

    // A frame of 4 GiB.
    liar.channel.write_all(&[6, 1, 0, 0, 0, 255, 255, 255, 255]).unwrap();
    assert_has!(sb.reaches(State::Crashed).reason.unwrap(), "broke the protocol");
    drop(liar);

    assert_eq!(look(), before);
    assert_eq!([other.sh("cat canary"), t.cat(&theirs, "canary")], ["alive\n"; 2]);
    sb.verb("start").ok();
    sb.verb("checkout --restart").arg(honest.id).ok();
    assert_eq!(sb.sh("ls; cat file"), "file\nhonest\n");
}

pub fn long_captures_end_their_guest_after_an_hour(t: &World) {
    t.use_own_home("home");
    let sb = t.sandbox_with("--history manual");
    sb.sh("true");
    let mut liar = Liar::replace_agent(t, &sb);
    let mut client = sb.verb("snapshot --files").json().spawn();
    liar.runtime.block_on(async {
        let mut stream = liar.streams.recv().await.unwrap();
        for _ in 0..70 * 6 {
            if !client.is_running() {
                break;
            }
            let _ = stream.tx.send(&Step::Edit(Edit::Remove { path: bytes("nothing") })).await;
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    });
    client.wait().failed(Code::GuestFailed, "an hour");
    sb.reaches(State::Crashed);
    t.marcot("gc").ok();
}
