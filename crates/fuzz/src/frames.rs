//! What a guest writes on its channel, to a host that has asked for a job, a listing, a capture and its jobs.

use std::io;

use marcot_protocol::edit::{self, Edit, Origin, Special};
use marcot_protocol::file::{ChangeKind, FileOutput};
use marcot_protocol::job::{Exit, JobOutput, JobSummary};
use marcot_protocol::mux::{Mux, Receiver};
use marcot_protocol::{ByteString, Cause, Failure, Outcome, Request, VERSION};
use marcot_store::Editor;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;

use crate::scratch::{accepted, meta, read_tree, sample, with_store};
use crate::{length, runtime};

const HELLO: u8 = 0;
const PART: u8 = 4;
const MESSAGE: u8 = 5;
const DATA: u8 = 6;
const ASIDE: u8 = 7;
const CREDIT: u8 = 8;
const END: u8 = 9;

fn frame(kind: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &stream.to_le_bytes(), &length(payload), payload].concat()
}

fn message(stream: u32, message: impl Serialize) -> Vec<u8> {
    frame(MESSAGE, stream, &postcard::to_stdvec(&message).unwrap())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let path = |text: &str| ByteString::from(text);
    let job = JobSummary { id: "id".into(), argv: vec![path("sh")], terminal: false, stdin: true };
    let talk = [
        message(1, JobOutput::From(7)),
        frame(DATA, 1, b"out"),
        frame(ASIDE, 1, b"err"),
        frame(CREDIT, 1, &1_u32.to_le_bytes()),
        frame(PART, 1, b""),
        message(1, JobOutput::Exited(Exit::Signal(9))),
        frame(END, 1, b""),
        message(2, FileOutput::Change { path: path("/a"), kind: ChangeKind::Created }),
        message(2, FileOutput::Done(Err(Failure::new(Cause::Invalid, "no")))),
        message(4, Outcome::Ok(vec![job])),
    ];
    // On the wire an edit is the first variant of a step, and their end is the second.
    let (edit, done) = (|edit: Edit| message(3, (0_u8, edit)), message(3, (1_u8, Outcome::Ok(()))));
    let edits = [
        edit(Edit::Dir { path: path("new"), meta: meta() }),
        edit(Edit::File { path: path("new/file"), meta: meta() }),
        frame(DATA, 3, b"content"),
        edit(Edit::Hole(5000)),
        edit(Edit::Link { path: path("new/link"), to: path("new/file") }),
        edit(Edit::Rewrite { path: path("link"), meta: meta() }),
        edit(Edit::Special { path: path("fifo"), special: Special::Fifo, meta: meta() }),
        edit(Edit::Graft { path: path("new/dir"), origin: Origin::Lower, source: path("dir") }),
        edit(Edit::Touch { path: path("dir"), meta: Default::default() }),
        edit(Edit::Remove { path: path("sparse") }),
    ];
    vec![[talk.concat(), done.clone()].concat(), [edits.concat(), done].concat()]
}

async fn drain<M: DeserializeOwned>(mut stream: Receiver) {
    while let Ok(Some(_)) = stream.next::<M>().await {}
}

/// Returns the capture's stream, once the channel has ended.
async fn converse(input: &[u8]) -> io::Result<Receiver> {
    let (mut guest, host) = tokio::io::duplex(input.len() + 64);
    guest.write_all(&frame(HELLO, VERSION, b"")).await?;
    let mux = Mux::connect(host, tokio::io::sink()).await?;
    let open = async || mux.open(&Request::Jobs).await;
    let (job, files, capture, jobs) = (open().await?, open().await?, open().await?, open().await?);
    guest.write_all(input).await?;
    drop(guest);
    drain::<JobOutput>(job.rx).await;
    drain::<FileOutput>(files.rx).await;
    drain::<Outcome<Vec<JobSummary>>>(jobs.rx).await;
    mux.closed().await;
    Ok(capture.rx)
}

pub fn run(input: &[u8]) -> bool {
    let mut capture = runtime().block_on(converse(input)).unwrap();
    with_store(|store| {
        let batch = store.begin().unwrap();
        let base = sample(&batch, 0);
        let mut editor = Editor::new(&batch, Some(base)).unwrap().with_lower(base);
        edit::receive(&mut capture, &mut editor).ok()?.ok()?;
        let tree = accepted(editor.finish())?;
        Some(tree == base || read_tree(&batch, tree).unwrap())
    })
    .is_some()
}
