//! Models that try every order of a few processes' steps. `docs/guarantees.md` says what each covers.
//!
//! The decisions in them are the product's own functions. A model supplies what those act on, such as locks,
//! rows and deaths, and it is there that its tests put in the bugs that it must find. The model of jobs is
//! compiled inside `supervisor`, whose types it drives.

mod bootstrap;
mod collection;
mod lifecycle;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt::Debug;
use std::hash::Hash;
use std::ops::ControlFlow;
use std::path::Path;

use marcot_api::{Error, Result, Timestamp};
use marcot_store::{NodeId, TreeId};
use serde_json::json;
use stateright::{Checker, HasDiscoveries, Model};

use crate::sandbox::{Dir, Sandbox};

/// Asserts that what must always hold does in every state, and that what may happen does in some.
pub(crate) fn holds<M>(model: M)
where
    M: Model + Send + Sync + 'static,
    M::State: Clone + Debug + Hash + PartialEq + Send + Sync,
    M::Action: Clone + Debug + PartialEq,
{
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    // A failure ends the search, so it comes before what was not reached.
    let failures =
        checker.model().properties().into_iter().filter(|it| it.expectation.discovery_is_failure());
    for name in failures.map(|property| property.name) {
        assert_eq!(checker.discovery(name).map(|path| path.into_actions()), None, "not so that {name}");
    }
    checker.assert_properties();
}

/// Asserts that some order of steps breaks the property.
pub(crate) fn breaks<M>(model: M, property: &'static str)
where
    M: Model + Send + Sync + 'static,
    M::State: Clone + Debug + Hash + PartialEq + Send + Sync,
    M::Action: Clone + Debug + PartialEq,
{
    let checker = model.checker().finish_when(HasDiscoveries::AnyOf([property].into())).spawn_bfs().join();
    checker.assert_any_discovery(property);
}

/// Stands for all that is outside a function of the product, so that a model can run the function a step at a
/// time. It gives the answers that the function has had so far, and stops it with an error at its next call.
struct Tape<Call, Answer> {
    answers: RefCell<VecDeque<Answer>>,
    next: Cell<Option<Call>>,
}

impl<Call: Copy, Answer: Copy> Tape<Call, Answer> {
    /// What `function` returns after these answers, or else what it calls next.
    fn play<T>(answers: &[Answer], function: impl FnOnce(&Self) -> T) -> ControlFlow<T, Call> {
        let tape = Tape { answers: RefCell::new(answers.iter().copied().collect()), next: Cell::new(None) };
        let outcome = function(&tape);
        tape.next.get().map_or(ControlFlow::Break(outcome), ControlFlow::Continue)
    }

    fn ask(&self, call: Call) -> Result<Answer> {
        self.answers.borrow_mut().pop_front().ok_or_else(|| {
            self.next.set(self.next.get().or(Some(call)));
            Error::internal("the tape ends here")
        })
    }
}

/// A stopped sandbox that is in no catalog.
pub(crate) fn sandbox(dir: &Path) -> Sandbox {
    let (tree, time) = (TreeId(Default::default()), Timestamp::UNIX_EPOCH);
    let record = json!({
        "image": "", "image_tree": tree, "config": {}, "backend": "vm", "history": "machine", "options": {},
        "machine_id": "", "created": time, "state": "stopped", "since": time, "disposable": false, "layer": "none",
    });
    let (record, node) = (serde_json::from_value(record).unwrap(), NodeId::default());
    Sandbox { id: String::new(), name: "box".into(), base: node, head: node, record, dir: Dir(dir.into()) }
}
