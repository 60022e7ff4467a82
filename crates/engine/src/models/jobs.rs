//! A command with an id: two clients start it, lose their connections, come back and acknowledge it, while the
//! guest may refuse it and the supervisor may die.
//!
//! The table of jobs and its ledger are real. They are a file, so a state holds what was done to them, and they
//! are made again from that.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use marcot_api::{Code, Error, Event, ExecResult, JobState, Started, Stdio, Timestamp};
use stateright::{Model, Property};

use crate::models::{breaks, holds, sandbox};
use crate::supervisor::job::{Job, Jobs};
use crate::supervisor::output::Output;

const ID: &str = "id";
const DIGEST: &str = "the command";
/// Two of these are more than is held for a reader who is away.
static PIECE: [u8; 3 << 20] = [0; 3 << 20];
const TOTAL: u64 = 3 * PIECE.len() as u64;

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    NotedAfterSpawn,
    AcknowledgementFreesId,
    /// An id that is only in the ledger counts as lost, even while its job is starting.
    StartingLooksLost,
    AttachesAtStart,
}

/// What a supervisor does to its jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Deed {
    Note,
    Refused,
    Insert,
    End,
    Acknowledge,
    Reload,
}

/// What they then say of the id.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Known {
    Nothing,
    /// With its output.
    Held,
    /// Its result alone.
    Exited,
    Lost,
}

struct Commands {
    bug: Option<Bug>,
    known: Mutex<HashMap<Vec<Deed>, Known>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Guest {
    Idle,
    /// The supervisor is starting the job for this client, and no other start can come between.
    Noted(usize),
    Spawned(usize),
    Running,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Client {
    /// With how far it has got in the output.
    Away(u64),
    Starting,
    /// `fresh` until its first event on this connection.
    Following {
        at: u64,
        fresh: bool,
    },
    Exited,
    Lost,
}

/// The output, and each client's reader of it.
#[derive(Clone, Default)]
struct Stream(Output, [u64; 2]);

impl Stream {
    /// With the clients' places, this is all that there is to it.
    fn essence(&self) -> (u64, usize) {
        (self.0.end(), self.0.held())
    }
}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.essence().hash(hasher);
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Stream) -> bool {
        self.essence() == other.essence()
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.essence().fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct World {
    deeds: Vec<Deed>,
    known: Known,
    guest: Guest,
    stream: Stream,
    clients: [Client; 2],
    runs: u8,
    /// A client got a byte twice, or missed one that it was not told of, or missed one while it was attached.
    garbled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Exec(usize),
    Attach(usize),
    Read(usize),
    Disconnect(usize),
    /// The start, or the command, takes its next step.
    Go,
    Refuse,
    Acknowledge,
    /// And the sandbox is started again.
    SupervisorDies,
}

fn replay(deeds: &[Deed]) -> Known {
    let dir = tempfile::tempdir().unwrap();
    let sandbox = sandbox(dir.path());
    let new = || Arc::new(Job { digest: Some(DIGEST.into()), ..Job::new(ID.into(), Vec::new()) });
    let (mut jobs, mut job) = (Jobs::load(&sandbox), new());
    for deed in deeds {
        match deed {
            Deed::Note => jobs.note_start(&job).unwrap(),
            Deed::Refused => jobs.note_failure(&job, &Error::invalid("no such program").started(Started::No)),
            Deed::Insert => jobs.insert(job.clone()),
            Deed::End => {
                let ended = Some((Timestamp::now(), Ok(ExecResult::default())));
                job.progress.send_modify(|progress| progress.ended = ended);
                jobs.note_end(&job);
            }
            Deed::Acknowledge => drop(jobs.acknowledge(ID)),
            Deed::Reload => (jobs, job) = (Jobs::load(&sandbox), new()),
        }
    }
    let found = jobs.earlier(ID, Some(DIGEST)).unwrap();
    let refusal = jobs.earlier(ID, Some("another command")).err().map(|error| error.code);
    assert_eq!(refusal, found.as_ref().map(|_| Code::Conflict), "after {deeds:?}");
    match found {
        None => Known::Nothing,
        Some(found) if Arc::ptr_eq(&found, &job) => Known::Held,
        Some(found) if found.info().state == JobState::Exited => Known::Exited,
        Some(_) => Known::Lost,
    }
}

impl World {
    fn has(&self, deed: Deed) -> bool {
        self.deeds.contains(&deed)
    }

    fn follow(&mut self, who: usize, offset: u64, at: u64) {
        self.stream.1[who] = self.stream.0.add_reader(offset);
        self.clients[who] = Client::Following { at, fresh: true };
    }

    /// A client asks for a job that is there.
    fn join(&mut self, who: usize, offset: u64, at: u64) -> Option<()> {
        match self.known {
            Known::Nothing => return None,
            Known::Held => self.follow(who, offset, at),
            Known::Exited => self.clients[who] = Client::Exited,
            Known::Lost => self.clients[who] = Client::Lost,
        }
        Some(())
    }

    fn read(&mut self, who: usize, at: u64, fresh: bool) -> Option<()> {
        let (offset, length, is_allowed) = match self.stream.0.take(self.stream.1[who]) {
            Some(Event::Output { offset, data, .. }) => (offset, data.len() as u64, true),
            Some(Event::Gap { offset, length }) => (offset, length, fresh),
            _ if self.guest != Guest::Ended => return None,
            _ => {
                self.garbled |= at != TOTAL;
                self.leave(who, Client::Exited);
                return Some(());
            }
        };
        self.garbled |= offset != at || !is_allowed;
        self.clients[who] = Client::Following { at: offset + length, fresh: false };
        Some(())
    }

    fn leave(&mut self, who: usize, then: Client) {
        self.stream.0.remove_reader(self.stream.1[who]);
        self.clients[who] = then;
    }
}

impl Commands {
    fn new(bug: Option<Bug>) -> Commands {
        Commands { bug, known: Mutex::default() }
    }

    fn commit(&self, world: &mut World, deed: Deed) {
        world.deeds.push(deed);
        let mut deeds = world.deeds.clone();
        match (self.bug, deed) {
            (Some(Bug::StartingLooksLost), Deed::Note) => deeds.push(Deed::Reload),
            (Some(Bug::AcknowledgementFreesId), Deed::Acknowledge) => deeds.clear(),
            _ => {}
        }
        world.known = *self.known.lock().unwrap().entry(deeds).or_insert_with_key(|deeds| replay(deeds));
    }

    fn client(&self, world: &mut World, who: usize, action: Action) -> Option<()> {
        match (world.clients[who], action) {
            (Client::Away(_), Action::Exec(_)) => match (world.guest, world.known) {
                (Guest::Noted(_) | Guest::Spawned(_), _) => return None,
                (_, Known::Nothing) => {
                    (world.guest, world.clients[who]) = (Guest::Noted(who), Client::Starting);
                    if self.bug != Some(Bug::NotedAfterSpawn) {
                        self.commit(world, Deed::Note);
                    }
                }
                // A repeated `exec` gives the output from its start.
                _ => world.join(who, 0, 0)?,
            },
            (Client::Away(at), Action::Attach(_)) => {
                world.join(who, if self.bug == Some(Bug::AttachesAtStart) { 0 } else { at }, at)?;
            }
            (Client::Following { at, fresh }, Action::Read(_)) => world.read(who, at, fresh)?,
            (Client::Following { at, .. }, Action::Disconnect(_)) => world.leave(who, Client::Away(at)),
            (Client::Starting, Action::Disconnect(_)) => world.clients[who] = Client::Away(0),
            _ => return None,
        }
        Some(())
    }

    fn supervise(&self, world: &mut World, action: Action) -> Option<()> {
        match (world.guest, action) {
            (Guest::Noted(who), Action::Go) => {
                (world.guest, world.runs) = (Guest::Spawned(who), world.runs + 1)
            }
            (Guest::Noted(who), Action::Refuse) if !world.has(Deed::Refused) => {
                self.commit(world, Deed::Refused);
                (world.guest, world.clients[who]) = (Guest::Idle, Client::Away(0));
            }
            (Guest::Spawned(who), Action::Go) => {
                if self.bug == Some(Bug::NotedAfterSpawn) {
                    self.commit(world, Deed::Note);
                }
                self.commit(world, Deed::Insert);
                world.guest = Guest::Running;
                if world.clients[who] == Client::Starting {
                    world.follow(who, 0, 0);
                }
            }
            (Guest::Running, Action::Go) if world.stream.0.is_full() => return None,
            (Guest::Running, Action::Go) if world.stream.0.end() < TOTAL => {
                world.stream.0.push(Stdio::Stdout, Bytes::from_static(&PIECE));
            }
            (Guest::Running, Action::Go) => {
                self.commit(world, Deed::End);
                world.guest = Guest::Ended;
            }
            (_, Action::Acknowledge) if !world.has(Deed::Acknowledge) && world.known != Known::Nothing => {
                self.commit(world, Deed::Acknowledge);
            }
            (_, Action::SupervisorDies) if !world.has(Deed::Reload) => {
                self.commit(world, Deed::Reload);
                (world.guest, world.stream) = (Guest::Idle, Stream::default());
                for client in
                    world.clients.iter_mut().filter(|it| !matches!(it, Client::Exited | Client::Lost))
                {
                    *client = Client::Away(0);
                }
            }
            _ => return None,
        }
        Some(())
    }
}

const ONCE: &str = "a command runs at most once for its id";
const TRUE_LOSS: &str = "a job counts as lost only if its supervisor died before its end";
const IN_ORDER: &str = "output comes once and in order, with a gap only for a client who was away";

impl Model for Commands {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let (deeds, stream, clients) = (Vec::new(), Stream::default(), [Client::Away(0); 2]);
        vec![World {
            deeds,
            known: Known::Nothing,
            guest: Guest::Idle,
            stream,
            clients,
            runs: 0,
            garbled: false,
        }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        for (who, client) in world.clients.iter().enumerate() {
            match client {
                Client::Away(_) => actions.extend([Action::Exec(who), Action::Attach(who)]),
                Client::Starting | Client::Following { .. } => {
                    actions.extend([Action::Read(who), Action::Disconnect(who)])
                }
                Client::Exited | Client::Lost => {}
            }
        }
        actions.extend([Action::Go, Action::Refuse, Action::Acknowledge, Action::SupervisorDies]);
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Exec(who) | Action::Attach(who) | Action::Read(who) | Action::Disconnect(who) => {
                self.client(&mut world, who, action)?;
            }
            _ => self.supervise(&mut world, action)?,
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(ONCE, |_, world| world.runs <= 1),
            Property::<Self>::always(TRUE_LOSS, |_, world| {
                let is_lost = world.known == Known::Lost || world.clients.contains(&Client::Lost);
                !is_lost || (world.has(Deed::Reload) && !world.has(Deed::End))
            }),
            Property::<Self>::always(IN_ORDER, |_, world| !world.garbled),
            Property::<Self>::always("there is a result just from the command's end on", |_, world| {
                match world.has(Deed::End) {
                    true => matches!(world.known, Known::Held | Known::Exited),
                    false => world.known != Known::Exited && !world.clients.contains(&Client::Exited),
                }
            }),
            Property::<Self>::always("a running job cannot be acknowledged away", |_, world| {
                world.guest != Guest::Running || world.known == Known::Held
            }),
            Property::<Self>::always("a command that was refused leaves its id free", |_, world| {
                world.deeds.iter().rfind(|deed| **deed != Deed::Reload) != Some(&Deed::Refused)
                    || world.known == Known::Nothing
            }),
            Property::<Self>::sometimes("a slow client holds the job up", |_, world| {
                world.stream.0.is_full()
            }),
            Property::<Self>::sometimes("a result outlasts its acknowledgement and a crash", |_, world| {
                world.deeds.ends_with(&[Deed::End, Deed::Acknowledge, Deed::Reload])
                    && world.clients == [Client::Exited; 2]
            }),
        ]
    }
}

#[test]
fn a_command_runs_once_and_its_clients_hear_the_truth_in_every_order() {
    holds(Commands::new(None));
}

#[test]
fn it_finds_a_second_run_a_false_loss_and_repeated_output() {
    breaks(Commands::new(Some(Bug::NotedAfterSpawn)), ONCE);
    breaks(Commands::new(Some(Bug::AcknowledgementFreesId)), ONCE);
    breaks(Commands::new(Some(Bug::StartingLooksLost)), TRUE_LOSS);
    breaks(Commands::new(Some(Bug::AttachesAtStart)), IN_ORDER);
}
