//! What a supervisor tells the program that takes its place, and how that one goes on from it.

use std::convert::Infallible;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use marcot_api::{Backend, Error, Input, LifecycleKind, Result};
use marcot_backend::handover::{Adoption, Fd};
use marcot_backend::{Machine, Start};
use marcot_gateway::Unplugged;
use marcot_protocol::mux::{Held, Mux};
use marcot_store::TreeId;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};

use super::clients::{Call, Client};
use super::follow::{Follower, Part};
use super::job::Reader;
use super::switch::{Switch, busy};
use super::timeline::{Note, Timeline};
use super::timers::Clocks;
use super::{SUPERVISE, Supervisor, handed_job, holdings, locked, network, secrets};
use crate::io::Io;
use crate::sandbox::Lock;
use crate::wire::{self, Connection};
use crate::{Engine, json, program};

/// It changes with any change to what is handed over that an older program would not have written.
pub(crate) const FORMAT: u32 = 1;

/// For a guest to answer, before its sandbox is served again.
const PATIENCE: Duration = Duration::from_secs(30);

/// An instant, as the time since then.
pub(super) mod elapsed {
    use std::time::{Duration, Instant};

    use serde::{Deserialize, Serialize};

    pub fn serialize<S: serde::Serializer>(instant: &Instant, to: S) -> Result<S::Ok, S::Error> {
        instant.elapsed().serialize(to)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Instant, D::Error> {
        Ok(Instant::now().checked_sub(Duration::deserialize(from)?).unwrap_or_else(Instant::now))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    lock: Fd,
    listener: Fd,
    #[serde(with = "elapsed")]
    started: Instant,
    clocks: Clocks,
    guest: marcot_backend::handover::Handover,
    channel: (Fd, Held),
    seen: TreeId,
    stale: bool,
    generation: u64,
    holdings: holdings::Handover,
    secrets: Option<secrets::Handover>,
    network: network::Handover,
    jobs: Vec<handed_job::Handover>,
    clients: Vec<(wire::Handover, Call<Place>)>,
}

/// A [`Follower`].
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    job: String,
    offset: u64,
    part: Part,
    unfed: Vec<Input>,
}

impl Supervisor {
    /// It does not wait, so nothing changes between the description and the `exec`.
    pub(super) fn exec_next(
        &self,
        switch: &Switch,
        machine: &dyn Machine,
        guest: marcot_backend::handover::Handover,
        timeline: &Timeline,
        link: &Option<Unplugged>,
    ) -> Result<Infallible> {
        let held = machine.agent().held().ok_or_else(|| busy("its guest is failing"))?;
        // SAFETY: the channel is held, so it has not been closed, and nothing runs that could close it.
        let channel = Fd::of(unsafe { BorrowedFd::borrow_raw(machine.channel()) })?;
        let client = |it: &Client| Ok((it.connection.hand_over()?, it.call.map(|it| self.place_of(it))?));
        let handover = Handover {
            lock: Fd::of(&locked(&self.lock).as_ref().ok_or_else(|| busy("it is ending"))?.0)?,
            listener: Fd::of(switch.listener)?,
            started: self.started,
            clocks: self.presence.clocks(),
            guest,
            seen: timeline.seen,
            stale: timeline.stale,
            generation: timeline.generation,
            holdings: locked(&self.holdings).hand_over()?,
            secrets: self.secrets.hand_over(),
            network: self.network.hand_over(link)?,
            jobs: self.jobs.all().iter().map(|job| job.hand_over(&held)).collect::<Result<_>>()?,
            clients: switch.parked.iter().map(client).collect::<Result<_>>()?,
            channel: (channel, held),
        };
        self.amend(|_| {})?;
        self.log.console(None);
        let letter = Fd::holding([&serde_json::to_vec(&handover).map_err(Error::internal)?[..]])?;
        let (sandbox, mut command) = (self.sandbox().clone(), Command::new(switch.program));
        command
            .args([SUPERVISE, &sandbox.record.backend.to_string(), &sandbox.id])
            .arg(&self.engine.home.root);
        command.arg(serde_json::to_string(&letter).map_err(Error::internal)?);
        let Err(error) = handover.guest.lend_power(true).and_then(|()| program::exec(command));
        handover.guest.lend_power(false)?;
        Err(error)
    }

    pub(super) fn place_of(&self, Follower { reader, part, unfed }: &Follower) -> Result<Place> {
        if !self.jobs.is_current(&reader.job) {
            return Err(busy("a client still reads the output of a job that has gone"));
        }
        let (job, unfed) = (reader.job.id.clone(), unfed.clone().into());
        Ok(Place { job, offset: reader.offset(), part: *part, unfed })
    }
}

impl Handover {
    /// It comes before any thread is started.
    pub fn read(argument: &str) -> Result<Handover> {
        let letter: Fd = serde_json::from_str(argument).map_err(Error::internal)?;
        let handover: Handover = serde_json::from_slice(&letter.content()?).map_err(Error::internal)?;
        handover.guest.lend_power(false)?;
        Ok(handover)
    }

    /// A failure ends the guest, and leaves the sandbox as crashed.
    pub async fn adopt(
        self,
        engine: Engine,
        id: &str,
    ) -> Result<(Arc<Supervisor>, UnixListener, Vec<Client>)> {
        let this = Supervisor::new(engine, id, Lock(self.lock.take()), false, self.started)?;
        let (mut timeline, sandbox) = (this.timeline.lock().await, this.sandbox().clone());
        // On `namespace` the journal was in the last program's memory.
        let is_new_journal = sandbox.record.backend == Backend::Namespace;
        (timeline.seen, timeline.stale) = (self.seen, self.stale || is_new_journal);
        timeline.generation = self.generation;

        let (socket, log) = (UnixStream::from_std(self.channel.0.take())?, this.log.clone());
        let (channel, (read, write)) = (socket.as_raw_fd(), socket.into_split());
        let (agent, mut streams) = Mux::adopt(self.channel.1, read, write)?;
        let adoption = Adoption {
            dir: sandbox.dir.guest(),
            owner: sandbox.id.clone(),
            track: sandbox.track(false)?,
            console: Arc::new(move |text| log.console(Some(text))),
            agent,
            channel,
        };
        let machine = self.guest.adopt(&this.host, adoption)?;
        this.keep_holdings(self.holdings.adopt());
        self.secrets.into_iter().for_each(|secrets| this.inherit_secrets(secrets));
        let link = this.network.adopt(self.network);
        this.configure_network(&sandbox)?;

        // No task runs before the readers are in their places, so no job's output is dropped.
        for job in self.jobs {
            this.adopt_job(job, &mut streams)?;
        }
        drop(streams);
        let follower = |place: &Place| {
            let reader = Reader::new(this.jobs.require(&place.job)?, place.offset);
            Ok(Follower { reader, part: place.part, unfed: place.unfed.clone().into() })
        };
        let mut clients = Vec::new();
        for (connection, call) in self.clients {
            let mut connection = Connection::adopt(connection)?;
            let call = match call.map(follower)? {
                Call::Switch(_) => Call::answer(json(Ok(true)), &mut connection.writer),
                call => call,
            };
            clients.push(Client { connection, call });
        }

        this.put_in_service(machine.clone(), true);
        this.let_go(&*machine).await?;
        let events = Io::pair().0.events;
        let given = tokio::time::timeout(PATIENCE, this.give_secrets(&*machine, Start::Layer, &events)).await;
        if let Err(error) =
            given.unwrap_or_else(|_| Err(Error::internal("the guest did not take its secrets")))
        {
            this.log.event(LifecycleKind::Warning, error.message);
        }
        link.map_or(Ok(()), |link| this.network.gateway.replug(link))?;
        this.network.gateway.admit(true);
        this.log.event(LifecycleKind::Updated, "its supervisor has switched to a new build");
        this.start_chores(self.clocks);
        drop(timeline);
        if is_new_journal && sandbox.record.is_automatic() {
            let this = this.clone();
            tokio::spawn(async move {
                this.record_or_warn(&mut *this.timeline.lock().await, Note::changes()).await
            });
        }
        Ok((this, UnixListener::from_std(self.listener.take())?, clients))
    }
}

impl<F> Call<F> {
    pub fn map<T>(&self, change: impl FnOnce(&F) -> Result<T>) -> Result<Call<T>> {
        Ok(match self {
            Call::Follow(follower) => Call::Follow(change(follower)?),
            Call::Switch(program) => Call::Switch(program.clone()),
            Call::Unread => Call::Unread,
            Call::Tether => Call::Tether,
            Call::Wait => Call::Wait,
            Call::Answered => Call::Answered,
        })
    }
}
