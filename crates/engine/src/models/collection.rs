//! Collection against capture: the store's sweep, a row at a time, beside writers that rely on its garbage.
//!
//! Here the catalog is a few sets. The last test runs the same steps on a real store, and compares the two.

use std::ops::ControlFlow;
use std::sync::LazyLock;
use std::time::Duration;

use marcot_api::Result;
use marcot_store::sweep::{Heap, Listed, sweep};
use marcot_store::{Batch, Hash, Object, Store};
use stateright::{Model, Property};

use super::{Tape, breaks, holds};

/// Of objects, each of which is a bit.
type Set = u8;

/// A file's content, and two trees that have that file.
const CHUNK: Set = 1;
const OLD: Set = 2;
const NEW: Set = 4;
const ALL: [Set; 3] = [CHUNK, OLD, NEW];

static HASHES: LazyLock<[Hash; 3]> = LazyLock::new(|| ALL.map(|it| Object::hash_of(&refs(it), &[it])));

fn refs(object: Set) -> Vec<Hash> {
    if object == CHUNK { Vec::new() } else { vec![Object::hash_of(&[], &[CHUNK])] }
}

fn hashes(set: Set) -> Vec<Hash> {
    ALL.iter().zip(*HASHES).filter(|(object, _)| set & *object != 0).map(|(_, hash)| hash).collect()
}

fn set_of(hashes: &[Hash]) -> Set {
    ALL.iter().zip(*HASHES).filter(|(_, hash)| hashes.contains(hash)).map(|(object, _)| object).sum()
}

fn reached(roots: Set) -> Set {
    if roots == 0 { 0 } else { roots | CHUNK }
}

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    NoLease,
    RootNotNoted,
    ReliesOnDoomed,
}

/// What a writer does under its lease.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Write {
    Begin,
    /// It reads the old tree's node, and gives up if that is gone.
    ReadHead,
    Put(Set),
    Commit(Set),
}

/// A capture that finds the old files again, and one that edits the old tree without reading its file.
const REPEAT: &[Write] = &[Write::Begin, Write::Put(CHUNK), Write::Put(OLD), Write::Commit(OLD)];
const EDIT: &[Write] = &[Write::Begin, Write::ReadHead, Write::Put(NEW), Write::Commit(NEW)];

struct Collection {
    bug: Option<Bug>,
    writers: &'static [&'static [Write]],
    /// How many sweeps there are. Each but the last may die or give up.
    sweeps: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Call {
    SetCollecting(bool),
    Survey,
    SetDoomed(Set, bool),
    NewEpoch,
    Wait,
    FreshRoots,
    Delete(Set),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
struct Tables {
    roots: Set,
    listed: Set,
    doomed: Set,
    fresh: Set,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
struct Writer {
    done: usize,
    pending: Set,
    /// It began before the collector's epoch.
    awaited: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct World {
    tables: Tables,
    collecting: bool,
    writers: [Writer; 2],
    /// The sweep under way. Each answer is the part of the tables that was asked for, or `None` for a refusal.
    answers: Vec<Option<Tables>>,
    call: Call,
    sweeps_left: u8,
    /// Rows are changed in the order of their hashes, which may be either.
    chunk_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Write(usize),
    /// Retention drops the old tree's node.
    Thin,
    Sweep,
    GiveUp,
    CollectorDies,
}

struct Catalog<'a> {
    tape: &'a Tape<Call, Option<Tables>>,
    chunk_first: bool,
}

impl Catalog<'_> {
    fn rows(&self, hashes: &[Hash], call: impl Fn(Set) -> Call) -> Result<()> {
        let (set, order) = (set_of(hashes), if self.chunk_first { ALL } else { [NEW, OLD, CHUNK] });
        order.into_iter().filter(|it| set & it != 0).try_for_each(|it| self.tape.ask(call(it)).map(drop))
    }
}

impl Heap for Catalog<'_> {
    fn set_collecting(&self, on: bool) -> Result<()> {
        self.tape.ask(Call::SetCollecting(on)).map(drop)
    }

    fn survey(&self) -> Result<(Vec<Hash>, Vec<Listed>)> {
        let Tables { roots, listed, doomed, .. } = self.tape.ask(Call::Survey)?.unwrap();
        let row = |hash| Listed { hash, leaf: hash == HASHES[0], doomed: doomed & set_of(&[hash]) != 0 };
        Ok((hashes(roots), hashes(listed).into_iter().map(row).collect()))
    }

    fn is_leaf(&self, hash: Hash) -> Result<bool> {
        Ok(hash == HASHES[0])
    }

    fn descend(&self, roots: Vec<Hash>, mut enter: impl FnMut(Hash) -> Result<bool>) -> Result<()> {
        roots.into_iter().try_for_each(|tree| if enter(tree)? { enter(HASHES[0]).map(drop) } else { Ok(()) })
    }

    fn set_doomed(&self, hashes: Vec<Hash>, doomed: bool) -> Result<()> {
        self.rows(&hashes, |object| Call::SetDoomed(object, doomed))
    }

    fn outwait(&self, _: Duration) -> Result<bool> {
        self.tape.ask(Call::NewEpoch)?;
        Ok(self.tape.ask(Call::Wait)?.is_some())
    }

    fn fresh_roots(&self) -> Result<Vec<Hash>> {
        Ok(hashes(self.tape.ask(Call::FreshRoots)?.unwrap().fresh))
    }

    fn delete_doomed(&self, hashes: Vec<Hash>) -> Result<u64> {
        self.rows(&hashes, Call::Delete).map(|()| 0)
    }
}

impl World {
    fn end_sweep(&mut self) {
        (self.answers, self.call, self.sweeps_left) =
            (Vec::new(), Call::SetCollecting(true), self.sweeps_left - 1);
        self.writers.iter_mut().for_each(|writer| writer.awaited = false);
    }

    /// Lets the product's sweep go on to its next call.
    fn answer(&mut self, answer: Option<Tables>) {
        self.answers.push(answer);
        let chunk_first = self.chunk_first;
        match Tape::play(&self.answers, |tape| sweep(&Catalog { tape, chunk_first }, Duration::ZERO)) {
            ControlFlow::Continue(call) => self.call = call,
            ControlFlow::Break(_) => self.end_sweep(),
        }
    }
}

impl Collection {
    fn is_live(&self, world: &World, who: usize) -> bool {
        (1..self.writers[who].len()).contains(&world.writers[who].done)
    }

    fn sweep(&self, world: &mut World) -> Option<()> {
        let (tables, mut answer) = (&mut world.tables, Tables::default());
        match world.call {
            Call::SetCollecting(on) => (world.collecting, tables.fresh) = (on, 0),
            Call::Survey => answer = Tables { fresh: 0, ..*tables },
            Call::SetDoomed(object, true) => tables.doomed |= object & tables.listed,
            Call::SetDoomed(object, false) => tables.doomed &= !object,
            Call::NewEpoch => {
                for who in 0..self.writers.len() {
                    world.writers[who].awaited = self.is_live(world, who) && self.bug != Some(Bug::NoLease);
                }
            }
            Call::Wait if world.writers.iter().any(|writer| writer.awaited) => return None,
            Call::Wait => {}
            Call::FreshRoots => answer.fresh = tables.fresh,
            Call::Delete(object) => {
                tables.listed &= !(object & tables.doomed);
                tables.doomed &= !object;
            }
        }
        world.answer(Some(answer));
        Some(())
    }

    fn write(&self, world: &mut World, who: usize) -> Option<()> {
        let (steps, writer, tables) = (self.writers[who], &mut world.writers[who], &mut world.tables);
        let step = *steps.get(writer.done)?;
        writer.done += 1;
        match step {
            Write::ReadHead if tables.roots & OLD == 0 => writer.done = steps.len(),
            Write::Begin | Write::ReadHead => {}
            Write::Put(object) => {
                let doomed = if self.bug == Some(Bug::ReliesOnDoomed) { 0 } else { tables.doomed };
                writer.pending |= object & !(tables.listed & !doomed);
            }
            Write::Commit(root) => {
                tables.listed |= writer.pending;
                tables.doomed &= !writer.pending;
                tables.roots |= root;
                tables.fresh |=
                    if world.collecting && self.bug != Some(Bug::RootNotNoted) { root } else { 0 };
            }
        }
        if writer.done == steps.len() {
            (writer.pending, writer.awaited) = (0, false);
        }
        Some(())
    }
}

const WHOLE: &str = "every node has all of its objects";

impl Model for Collection {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let world = |chunk_first| World {
            tables: Tables { roots: OLD, listed: CHUNK | OLD, ..Tables::default() },
            collecting: false,
            writers: Default::default(),
            answers: Vec::new(),
            call: Call::SetCollecting(true),
            sweeps_left: self.sweeps,
            chunk_first,
        };
        vec![world(true), world(false)]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        actions.extend((0..self.writers.len()).map(Action::Write));
        actions.extend((world.tables.roots & OLD != 0).then_some(Action::Thin));
        actions.extend((world.sweeps_left > 0).then_some(Action::Sweep));
        if world.sweeps_left > 1 {
            actions.extend((world.call == Call::Wait).then_some(Action::GiveUp));
            actions.push(Action::CollectorDies);
        }
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Write(who) => self.write(&mut world, who)?,
            Action::Thin => world.tables.roots &= !OLD,
            Action::Sweep => self.sweep(&mut world)?,
            Action::GiveUp => world.answer(None),
            Action::CollectorDies => world.end_sweep(),
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(WHOLE, |_, World { tables, .. }| {
                reached(tables.roots) & !tables.listed == 0
            }),
            Property::<Self>::always("one more sweep leaves just what nodes need", |model, world| {
                if world.sweeps_left > 0 || (0..model.writers.len()).any(|who| model.is_live(world, who)) {
                    return true;
                }
                let mut world = World { sweeps_left: 1, ..world.clone() };
                while world.sweeps_left > 0 && model.sweep(&mut world).is_some() {}
                (world.tables.listed, world.tables.doomed) == (reached(world.tables.roots), 0)
            }),
            Property::<Self>::sometimes("a doomed object is rescued", |_, world| {
                world.call == Call::SetDoomed(CHUNK, false) && world.tables.fresh != 0
            }),
            Property::<Self>::sometimes("all is collected", |_, world| world.tables.listed == 0),
        ]
    }
}

#[test]
fn a_sweep_spares_what_two_captures_need_in_every_order() {
    holds(Collection { bug: None, writers: &[REPEAT, EDIT], sweeps: 1 });
}

#[test]
fn a_sweep_that_dies_or_gives_up_misleads_neither_a_capture_nor_the_next_sweep() {
    holds(Collection { bug: None, writers: &[REPEAT], sweeps: 2 });
    holds(Collection { bug: None, writers: &[EDIT], sweeps: 2 });
}

#[test]
fn it_finds_a_writer_that_has_no_lease_hides_its_root_or_relies_on_what_is_doomed() {
    for bug in [Bug::NoLease, Bug::RootNotNoted, Bug::ReliesOnDoomed] {
        breaks(Collection { bug: Some(bug), writers: &[REPEAT], sweeps: 1 }, WHOLE);
    }
}

fn put(batch: &Batch, object: Set) {
    batch.put(&refs(object), &[object]).unwrap();
}

fn commit(batch: &Batch, root: Set) {
    batch.commit(|catalog| catalog.pin("model", &root.to_string(), &hashes(root))).unwrap();
}

/// Does to a real store what `action` does to `world`.
fn mirror(model: &Collection, world: &World, action: Action, store: &Store, batches: &mut [Option<Batch>]) {
    match (action, world.call) {
        (Action::Write(who), _) => match (model.writers[who][world.writers[who].done], &mut batches[who]) {
            (Write::Begin, batch) => *batch = Some(store.begin().unwrap()),
            (Write::ReadHead, batch) => drop(batch.take_if(|_| world.tables.roots & OLD == 0)),
            (Write::Put(object), batch) => put(batch.as_ref().unwrap(), object),
            (Write::Commit(root), batch) => commit(&batch.take().unwrap(), root),
        },
        (Action::Thin, _) => store.write(|catalog| catalog.unpin("model", &OLD.to_string())).unwrap(),
        (Action::Sweep, Call::SetCollecting(on)) => store.set_collecting(on).unwrap(),
        (Action::Sweep, Call::SetDoomed(object, doomed)) => store.set_doomed(hashes(object), doomed).unwrap(),
        (Action::Sweep, Call::NewEpoch) => {
            assert_eq!(store.outwait(Duration::ZERO).unwrap(), batches.iter().all(Option::is_none));
        }
        (Action::Sweep, Call::Delete(object)) => drop(store.delete_doomed(hashes(object)).unwrap()),
        _ => {}
    }
}

#[test]
fn its_tables_change_as_those_of_a_real_store_do() {
    let model = Collection { bug: None, writers: &[REPEAT, EDIT], sweeps: 3 };
    let dir = tempfile::tempdir().unwrap();
    let (store, mut seen) = (Store::open(dir.path()).unwrap(), Vec::new());
    for seed in 0..100_u8 {
        store.write(|catalog| catalog.unpin_all("model")).unwrap();
        sweep(&store, Duration::ZERO).unwrap();
        let mut batches = [Some(store.begin().unwrap()), None];
        [CHUNK, OLD].into_iter().for_each(|object| put(batches[0].as_ref().unwrap(), object));
        commit(&batches[0].take().unwrap(), OLD);

        let mut world = model.init_states().remove(usize::from(seed % 2));
        let mut dice = [0; 200];
        blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut dice);
        for die in dice {
            // A sweep has many more steps than a writer.
            let mut steps = model.next_steps(&world);
            let sweeping =
                steps.iter().position(|(action, _)| *action == Action::Sweep).filter(|_| die < 170);
            let Some(at) = sweeping.or(usize::from(die).checked_rem(steps.len())) else { break };
            let (action, next) = steps.swap_remove(at);
            mirror(&model, &world, action, &store, &mut batches);
            seen.push(world.call);
            world = next;
            let (roots, rows) = store.survey().unwrap();
            let listed = |all: bool| {
                set_of(&Vec::from_iter(rows.iter().filter(|it| all || it.doomed).map(|it| it.hash)))
            };
            let fresh = set_of(&store.fresh_roots().unwrap());
            let real = Tables { roots: set_of(&roots), listed: listed(true), doomed: listed(false), fresh };
            assert_eq!(real, world.tables, "seed {seed}, after {action:?}");
        }
    }
    assert!(seen.contains(&Call::SetDoomed(CHUNK, false)) && seen.contains(&Call::Delete(CHUNK)));
}
