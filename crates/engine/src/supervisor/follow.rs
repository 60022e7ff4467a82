//! Carries a job's output to a client, and its input to the job. It can stop at any moment and go on later.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use marcot_api::{Attach, Error, Event, Exec, Input, Result, Started};
use marcot_protocol::mux::MAX_DATA;
use serde::{Deserialize, Serialize};

use super::exec::Role;
use super::job::Reader;
use super::{Supervisor, locked};
use crate::io::Io;
use crate::json;
use crate::wire::{Connection, Message};

/// How a client came to a job.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Part {
    Starter,
    /// It sends its stdin again from the start, which the command must not read twice.
    Repeater,
    Attached,
}

pub(super) struct Follower {
    pub reader: Reader,
    pub part: Part,
    /// What has come from the client, in pieces that the job gets whole or not at all.
    pub unfed: VecDeque<Input>,
}

impl Follower {
    fn new(reader: Reader, part: Part) -> Follower {
        Follower { reader, part, unfed: VecDeque::new() }
    }

    pub fn greeting(&self, sandbox: String) -> Event {
        let job = &self.reader.job;
        Event::Started { sandbox, job: job.id.clone(), terminal: job.terminal, pid: job.pid.get().copied() }
    }
}

impl Supervisor {
    pub(super) async fn start_in_front(self: &Arc<Self>, request: &Exec, role: Role) -> Result<Follower> {
        let started = self.start_job(request, role, &Io::pair().0.events).await;
        let (reader, is_new) = started.map_err(|error| error.started(Started::No))?;
        Ok(Follower::new(reader, if is_new { Part::Starter } else { Part::Repeater }))
    }

    pub(super) fn attach(&self, request: &Attach) -> Result<Follower> {
        let job = self.jobs.require(&request.job)?;
        let written = job.progress.borrow().output.end();
        if request.offset > written {
            return Err(Error::invalid(format!("job {} has written only {written} bytes", job.id)));
        }
        Ok(Follower::new(Reader::new(job, request.offset), Part::Attached))
    }

    /// Goes on until the job has ended, and queues the reply; or fails when the client has gone.
    pub(super) async fn follow(
        &self,
        follower: &mut Follower,
        connection: &mut Connection,
    ) -> io::Result<()> {
        let (job, part) = (follower.reader.job.clone(), follower.part);
        let (_present, Connection { reader: client, writer }) = (self.presence.enter(), connection);
        let send = async {
            writer.flush().await?;
            while let Some(event) = follower.reader.next().await {
                writer.send(Message::Event(event)).await?;
            }
            Ok(job.outcome().await)
        };
        let receive = async {
            let unfed = &mut follower.unfed;
            loop {
                let input = match unfed.front() {
                    Some(input) => input.clone(),
                    None => match client.receive().await? {
                        Message::Input(Input::Data { .. } | Input::End) if part == Part::Repeater => continue,
                        Message::Input(Input::Data { data }) => {
                            let pieces = data.chunks(MAX_DATA).map(|piece| data.slice_ref(piece));
                            unfed.extend(pieces.map(|data| Input::Data { data }));
                            continue;
                        }
                        Message::Input(Input::End) => {
                            unfed.push_back(Input::End);
                            continue;
                        }
                        // It is on its way as soon as it is fed, and must not be sent twice.
                        Message::Input(input) => input,
                        _ => return Err(io::ErrorKind::InvalidData.into()),
                    },
                };
                tokio::select! {
                    biased;
                    // The job may have ended, or closed its stdin, at any moment.
                    _ = self.feed(&job, input) => drop(unfed.pop_front()),
                    gone = client.hung_up() => return Err(gone),
                }
            }
        };
        let followed: io::Result<_> = tokio::select! {
            sent = send => sent,
            failed = receive => failed,
        };
        if part == Part::Starter {
            job.foreground.store(false, Ordering::Relaxed);
        }
        let outcome = followed?;
        if part != Part::Attached {
            for message in locked(&self.network.contacts).denials_since(job.started).cloned() {
                writer.queue(Message::Event(Event::Notice { message }))?;
            }
            if !job.durable {
                self.jobs.forget(&job);
            }
        }
        writer.queue(Message::Reply(json(outcome)))
    }
}
