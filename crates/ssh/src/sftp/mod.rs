//! The SFTP subsystem, version 3, over the file operations.

mod attributes;
mod handles;
mod requests;

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use marcot::api::{GroupChanges, Input, Operation, Recorded};
use marcot::{Call, Result};
use russh_sftp::protocol::{Packet, StatusCode};
use tokio::sync::mpsc;

use self::handles::Handles;
use crate::command::STDERR;
use crate::connection::Line;
use crate::login::Login;

const MAX_PACKET: usize = 256 << 10;
/// The most data that one packet reads or writes.
const MAX_DATA: usize = MAX_PACKET - 1024;
/// Types of packet.
const CLOSE: u8 = 4;
const WRITE: u8 = 6;
/// Changes go into one node, until there has been none for this long.
const QUIET: Duration = Duration::from_secs(2);

struct Sftp<'a> {
    login: &'a Login,
    handles: Handles,
    /// The group that is open, and when it last got a change.
    group: Option<(Call<Recorded>, Instant)>,
}

impl Sftp<'_> {
    /// Starts an operation that changes files.
    async fn begin<O: Operation>(&mut self, operation: O) -> Call<O::Reply> {
        if self.group.is_none() {
            let group = GroupChanges { sandbox: self.login.sandbox.clone(), label: "sftp".into() };
            let mut call = self.login.client.call(group);
            while let Some(event) = call.event().await {
                if event == marcot::api::Event::Watching {
                    break;
                }
            }
            self.group = Some((call, Instant::now()));
        }
        self.touch();
        self.login.client.call(operation)
    }

    fn touch(&mut self) {
        if let Some((_, last)) = &mut self.group {
            *last = Instant::now();
        }
    }

    async fn change(&mut self, operation: impl Operation<Reply = Recorded>) -> Result<()> {
        let call = self.begin(operation).await;
        _ = call.input().send(Input::End).await;
        let outcome = call.reply().await.map(drop);
        self.touch();
        outcome
    }

    /// Records what has been changed.
    async fn settle(&mut self) -> Result<()> {
        self.handles.flush().await;
        let Some((group, _)) = self.group.take() else { return Ok(()) };
        _ = group.input().send(Input::End).await;
        group.reply().await.map(drop)
    }
}

/// The next packet, or `None` at the end of input or of sense. It can be cancelled without loss.
async fn receive(buffer: &mut BytesMut, input: &mut mpsc::UnboundedReceiver<Input>) -> Option<Bytes> {
    loop {
        if let Some(length) = buffer.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) {
            if !(1..=MAX_PACKET).contains(&length) {
                return None;
            }
            if buffer.len() >= 4 + length {
                buffer.advance(4);
                return Some(buffer.split_to(length).freeze());
            }
        }
        let Input::Data { data } = input.recv().await? else { return None };
        buffer.extend_from_slice(&data);
    }
}

pub async fn run(line: Line) {
    let Line { login, out, mut input, client } = line;
    let (mut sftp, mut buffer) =
        (Sftp { login: &login, handles: Handles::default(), group: None }, BytesMut::new());
    let settle = async |sftp: &mut Sftp<'_>| {
        if let Err(error) = sftp.settle().await {
            let warning = format!("marcot: the changes are in no node yet: {error}\n");
            client.during(out.extended_data_bytes(STDERR, warning)).await;
        }
    };
    let mut told = None;
    loop {
        let quiet = sftp.group.as_ref().map(|(_, last)| *last + QUIET);
        let packet = tokio::select! {
            biased;
            () = tokio::time::sleep_until(quiet.unwrap_or_else(Instant::now).into()), if quiet.is_some() => {
                settle(&mut sftp).await;
                continue;
            }
            packet = receive(&mut buffer, &mut input) => packet,
        };
        let Some(packet) = packet else { break };
        let id = packet[1..].first_chunk().map_or(0, |id| u32::from_be_bytes(*id));
        let reply = match Packet::try_from(&mut packet.clone()) {
            Ok(request) => sftp.answer(id, request, &packet).await,
            Err(_) => Packet::error(id, StatusCode::BadMessage),
        };
        // OpenSSH shows only "Failure" of a status, which for a full disk leaves its user guessing.
        if let Packet::Status(it) = &reply
            && it.status_code == StatusCode::Failure
            && [CLOSE, WRITE].contains(&packet[0])
            && told.replace(it.error_message.clone()).as_ref() != Some(&it.error_message)
        {
            client.during(out.extended_data_bytes(STDERR, format!("marcot: {}\n", it.error_message))).await;
        }
        let Ok(reply) = Bytes::try_from(reply) else { break };
        if !matches!(client.during(out.data_bytes(reply)).await, Some(Ok(()))) {
            break;
        }
    }
    settle(&mut sftp).await;
    _ = (out.exit_status(0).await, out.eof().await, out.close().await);
}
