//! The lifecycle: two clients ask anything of one sandbox, and one process may die at any step.

use std::hash::{Hash, Hasher};
use std::ops::ControlFlow;

use marcot_api::{Result, State, Timestamp};
use stateright::{Model, Property};

use super::{Tape, breaks, holds};
use crate::finding::{self, Attempt, Registry};
use crate::lifecycle::{self, Trigger};
use crate::sandbox::{Found, Sandbox};

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    /// A change of state leaves `since` as it was.
    NoNewTime,
    /// Reading a record again gives what the first reading did.
    CachedRecord,
    PauseDuringStop,
}

struct Clients {
    bug: Option<Bug>,
    template: Sandbox,
}

/// What matters here of a record.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Row {
    state: State,
    since: i64,
    disposable: bool,
}

impl Hash for Row {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.state as u8, self.since, self.disposable).hash(hasher);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Call {
    Read,
    IsLocked,
    TryLock,
    Erase,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Answer {
    Row(Option<Row>),
    Is(bool),
}

#[derive(Clone, Debug, PartialEq, Hash)]
enum Client {
    /// It is inside [`Clients::claim`].
    Finding(Vec<Answer>, Call),
    /// It has found the sandbox live, and may yet reach its supervisor.
    Calling,
    Holding(Row),
    /// It has recorded a start, and has yet to hand the lock on.
    Spawning,
    Done,
}

const NEW: Client = Client::Finding(Vec::new(), Call::Read);

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Phase {
    Booting,
    Serving,
    /// With what it will record; or nothing, if it will erase the sandbox.
    Ending(Option<Row>),
    /// It has only the lock left to let go of.
    Settled,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Supervisor {
    phase: Phase,
    /// It has asked the guest to freeze.
    pausing: bool,
    frozen: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct World {
    row: Option<Row>,
    /// The client that has the lock. A supervisor has it for as long as it is there.
    holder: Option<usize>,
    supervisor: Option<Supervisor>,
    clients: [Client; 2],
    died: bool,
    /// Some client has found the sandbox crashed.
    crash_seen: bool,
    /// A sandbox that was not disposable was erased on the way to something else.
    lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Step(usize),
    Ask(usize, Trigger),
    Remove(usize),
    /// The supervisor takes its next step.
    Go,
    BootFails,
    Freezes,
    /// The maker of a disposable sandbox keeps it.
    Keep,
    ClientDies(usize),
    SupervisorDies,
}

struct Shared<'a>(&'a Clients, &'a Tape<Call, Answer>);

impl Registry for Shared<'_> {
    type Lock = ();

    fn reread(&self, _: &Sandbox) -> Result<Option<Sandbox>> {
        let Answer::Row(row) = self.1.ask(Call::Read)? else { unreachable!() };
        Ok(row.map(|Row { state, since, disposable }| {
            let mut sandbox = self.0.template.clone();
            (sandbox.record.state, sandbox.record.disposable) = (state, disposable);
            sandbox.record.since = Timestamp::from_second(since).unwrap();
            sandbox
        }))
    }

    fn is_abandoned(&self, _: &Sandbox) -> bool {
        false
    }

    fn is_locked(&self, _: &Sandbox) -> Result<bool> {
        Ok(self.1.ask(Call::IsLocked)? == Answer::Is(true))
    }

    fn try_lock(&self, _: &Sandbox) -> Result<Option<()>> {
        Ok((self.1.ask(Call::TryLock)? == Answer::Is(true)).then_some(()))
    }

    fn discard(&self, _: &Sandbox, (): ()) -> Result<()> {
        self.1.ask(Call::Erase).map(drop)
    }

    fn tidy(&self, _: &Sandbox, (): ()) -> Result<()> {
        Ok(())
    }
}

impl Clients {
    fn new(bug: Option<Bug>) -> Clients {
        Clients { bug, template: super::sandbox("".as_ref()) }
    }

    /// One round of `Engine::claim`, up to the call that comes after these answers. Also says whether the
    /// sandbox was seen to have crashed.
    fn claim(&self, answers: Vec<Answer>) -> (Client, bool) {
        let mut crashed = false;
        let played = Tape::play(&answers, |tape| {
            let shared = Shared(self, tape);
            let Some(stored) = shared.reread(&self.template)? else { return Ok(Attempt::Gone) };
            let Some(seen) = finding::observe(&shared, stored)? else { return Ok(Attempt::Gone) };
            crashed = seen.record.state == State::Crashed;
            finding::attempt(&shared, seen)
        });
        let client = match played.map_break(Result::unwrap) {
            ControlFlow::Continue(call) => Client::Finding(answers, call),
            ControlFlow::Break(Attempt::Busy) => NEW,
            ControlFlow::Break(Attempt::Gone) => Client::Done,
            ControlFlow::Break(Attempt::Found(Found::Live(_))) => Client::Calling,
            ControlFlow::Break(Attempt::Found(Found::Held(Sandbox { record, .. }, ()))) => {
                Client::Holding(Row {
                    state: record.state,
                    since: record.since.as_second(),
                    disposable: record.disposable,
                })
            }
        };
        (client, crashed)
    }

    fn find(&self, world: &mut World, who: usize, mut answers: Vec<Answer>, call: Call) -> Client {
        let is_locked = world.holder.is_some() || world.supervisor.is_some();
        answers.push(match call {
            Call::Read if self.bug == Some(Bug::CachedRecord) && !answers.is_empty() => answers[0],
            Call::Read => Answer::Row(world.row),
            Call::IsLocked => Answer::Is(is_locked),
            Call::TryLock => {
                world.holder = if is_locked { world.holder } else { Some(who) };
                Answer::Is(!is_locked)
            }
            Call::Erase => {
                world.lost |= world.row.take().is_some_and(|row| !row.disposable);
                Answer::Is(true)
            }
        });
        let (client, crashed) = self.claim(answers);
        world.crash_seen |= crashed;
        client
    }

    /// The row that follows, if the product allows the trigger.
    fn after(&self, row: Row, trigger: Trigger) -> Option<Row> {
        let state = lifecycle::next(row.state, trigger)?;
        let is_new = state != row.state && self.bug != Some(Bug::NoNewTime);
        Some(Row { state, since: row.since + i64::from(is_new), ..row })
    }

    /// A client acts on a sandbox at rest.
    fn act(&self, world: &mut World, row: Row, trigger: Trigger) -> Client {
        let Some(next) = self.after(row, trigger).filter(|next| *next != row) else { return Client::Done };
        world.row = Some(next);
        if next.state == State::Starting { Client::Spawning } else { Client::Done }
    }

    /// A supervisor takes a client's request, or without a trigger, one to remove the sandbox.
    fn serve(&self, world: &mut World, trigger: Option<Trigger>) -> Option<()> {
        let (row, supervisor) = (world.row?, world.supervisor.as_mut()?);
        // Pauses and endings take turns.
        let is_free = !supervisor.pausing || self.bug == Some(Bug::PauseDuringStop);
        (supervisor.phase == Phase::Serving && is_free).then_some(())?;
        let next = self.after(row, trigger.unwrap_or(Trigger::Stop)).filter(|next| *next != row)?;
        match trigger {
            Some(Trigger::Pause) => supervisor.pausing = true,
            Some(Trigger::Suspend) if row.disposable => return None,
            Some(Trigger::Suspend) => {
                (supervisor.phase, supervisor.frozen) = (Phase::Ending(Some(next)), false);
                world.row = Some(Row { state: State::Stopping, ..row });
            }
            Some(Trigger::Stop) | None => {
                let rest = self.after(next, Trigger::Halted).filter(|_| trigger.is_some() && !row.disposable);
                (supervisor.phase, supervisor.frozen, world.row) = (Phase::Ending(rest), false, Some(next));
            }
            Some(_) => (supervisor.frozen, world.row) = (false, Some(next)),
        }
        Some(())
    }

    fn client(&self, world: &mut World, who: usize, action: Action) -> Option<Client> {
        Some(match (world.clients[who].clone(), action) {
            (Client::Finding(answers, call), Action::Step(_)) => self.find(world, who, answers, call),
            (Client::Calling, Action::Step(_)) if world.supervisor.is_none() => NEW,
            (Client::Calling, Action::Ask(_, trigger)) => {
                self.serve(world, Some(trigger)).map(|()| Client::Done)?
            }
            (Client::Calling, Action::Remove(_)) => self.serve(world, None).map(|()| Client::Done)?,
            // At rest, a pause and a suspension change nothing.
            (Client::Holding(row), Action::Ask(_, trigger)) => self.act(world, row, trigger),
            (Client::Holding(_), Action::Remove(_)) => {
                world.row = None;
                Client::Done
            }
            (Client::Spawning, Action::Step(_)) => {
                world.supervisor = Some(Supervisor { phase: Phase::Booting, pausing: false, frozen: false });
                Client::Done
            }
            (Client::Spawning, Action::ClientDies(_)) if !world.died => {
                world.died = true;
                Client::Done
            }
            _ => return None,
        })
    }

    fn supervise(&self, world: &mut World, action: Action) -> Option<()> {
        let supervisor = world.supervisor.as_mut()?;
        match (supervisor.phase, action) {
            (Phase::Settled, Action::Go) => world.supervisor = None,
            (Phase::Settled, _) => return None,
            (Phase::Ending(rest), Action::Go) => (supervisor.phase, world.row) = (Phase::Settled, rest),
            (Phase::Booting, Action::Go) => {
                (supervisor.phase, world.row) =
                    (Phase::Serving, Some(self.after(world.row?, Trigger::Booted)?));
            }
            (Phase::Booting, Action::BootFails) => {
                supervisor.phase =
                    Phase::Ending(self.after(self.after(world.row?, Trigger::Stop)?, Trigger::Halted));
            }
            (_, Action::Freezes) if supervisor.pausing => {
                (supervisor.pausing, supervisor.frozen) = (false, true);
                world.row = self.after(world.row?, Trigger::Pause).or(world.row);
            }
            (Phase::Serving, Action::Keep) => {
                world.row.as_mut().filter(|row| row.disposable)?.disposable = false
            }
            (_, Action::SupervisorDies) if !world.died => (world.supervisor, world.died) = (None, true),
            _ => return None,
        }
        Some(())
    }

    /// Whether a client that comes alone finds that the sandbox is gone, or can start it.
    fn can_be_taken(&self, world: &World) -> bool {
        let (mut world, mut client) = (world.clone(), NEW);
        for _ in 0..8 {
            client = match client {
                Client::Finding(answers, call) => self.find(&mut world, 0, answers, call),
                Client::Holding(row) => return self.act(&mut world, row, Trigger::Start) == Client::Spawning,
                other => return other == Client::Done && world.row.is_none(),
            };
        }
        false
    }
}

const TRUE_CRASH: &str = "a sandbox is seen to have crashed only after a death";
const CURRENT: &str = "who holds the lock knows the latest record";
const FROZEN: &str = "a guest is frozen just while its record says paused";

impl Model for Clients {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let world = |(state, disposable)| World {
            row: Some(Row { state, since: 0, disposable }),
            holder: None,
            supervisor: lifecycle::is_live(state).then_some(Supervisor {
                phase: match self.after(Row { state, since: 0, disposable }, Trigger::Halted) {
                    None => Phase::Serving,
                    rest => Phase::Ending(rest),
                },
                pausing: false,
                frozen: state == State::Paused,
            }),
            clients: [NEW; 2],
            died: false,
            crash_seen: false,
            lost: false,
        };
        let kept = [State::Running, State::Paused, State::Stopping, State::Stopped, State::Suspended]
            .map(|state| (state, false));
        kept.into_iter().chain([(State::Running, true)]).map(world).collect()
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        use Trigger::*;
        for (who, client) in world.clients.iter().enumerate() {
            actions.push(Action::Step(who));
            match client {
                Client::Calling | Client::Holding(_) => {
                    actions.extend([Start, Use, Pause, Resume, Suspend, Stop].map(|it| Action::Ask(who, it)));
                    actions.push(Action::Remove(who));
                }
                Client::Spawning => actions.push(Action::ClientDies(who)),
                Client::Finding(..) | Client::Done => {}
            }
        }
        if world.supervisor.is_some() {
            actions.extend([
                Action::Go,
                Action::BootFails,
                Action::Freezes,
                Action::Keep,
                Action::SupervisorDies,
            ]);
        }
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Step(who) | Action::Ask(who, _) | Action::Remove(who) | Action::ClientDies(who) => {
                world.clients[who] = self.client(&mut world, who, action)?;
                world.holder.take_if(|holder| *holder == who && world.clients[who] == Client::Done);
            }
            _ => self.supervise(&mut world, action)?,
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(TRUE_CRASH, |_, world| world.died || !world.crash_seen),
            Property::<Self>::always(CURRENT, |_, world| {
                world.clients.iter().all(|client| match client {
                    Client::Holding(known) => world.row.is_some_and(|row| row.since == known.since),
                    _ => true,
                })
            }),
            Property::<Self>::always("one process at a time runs or changes a sandbox", |_, world| {
                let owners =
                    world.clients.iter().filter(|it| matches!(it, Client::Holding(_) | Client::Spawning));
                owners.count() + usize::from(world.supervisor.is_some()) <= 1
            }),
            Property::<Self>::always("a sandbox with a guest is recorded as live", |_, world| {
                world.supervisor.is_none_or(|it| it.phase == Phase::Settled)
                    || world.row.is_some_and(|row| lifecycle::is_live(row.state))
            }),
            Property::<Self>::always(FROZEN, |_, world| {
                world
                    .supervisor
                    .zip(world.row)
                    .is_none_or(|(it, row)| it.frozen == (row.state == State::Paused))
            }),
            Property::<Self>::always("only a disposable sandbox is erased unasked", |_, world| !world.lost),
            Property::<Self>::always("what is left can be started again", |model, world| {
                let is_busy =
                    world.supervisor.is_some() || world.clients.iter().any(|it| *it != Client::Done);
                is_busy || model.can_be_taken(world)
            }),
            Property::<Self>::sometimes("a crashed sandbox runs again", |_, world| {
                world.crash_seen && world.supervisor.is_some_and(|it| it.phase == Phase::Serving)
            }),
            Property::<Self>::sometimes("a client clears away a dead disposable sandbox", |_, world| {
                world.clients.iter().any(|client| matches!(client, Client::Finding(_, Call::Erase)))
            }),
        ]
    }
}

#[test]
fn clients_agree_on_a_sandbox_in_every_order() {
    holds(Clients::new(None));
}

#[test]
fn it_finds_a_false_crash_a_stale_record_and_a_guest_that_is_frozen_while_it_stops() {
    breaks(Clients::new(Some(Bug::NoNewTime)), TRUE_CRASH);
    breaks(Clients::new(Some(Bug::CachedRecord)), CURRENT);
    breaks(Clients::new(Some(Bug::PauseDuringStop)), FROZEN);
}
