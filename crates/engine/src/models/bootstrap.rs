//! One-shot bootstrap: three calls of the hook at once, two of them with one token, and callers at any moment.

use stateright::{Model, Property};

use super::{breaks, holds};
use crate::bootstrap::{Admission, Bootstrap, Offer};

/// What each call of the hook brings.
const TOKENS: [&str; 3] = ["one", "one", "other"];

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    LastTokenWins,
    OpensBeforeRenewal,
}

struct Hooks(Option<Bug>);

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Hook {
    Unsent,
    Offered,
    Renewed,
    Accepted,
    Conflict,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct World {
    server: Bootstrap,
    hooks: [Hook; 3],
    first: Option<&'static str>,
    /// The server has an identity of its own.
    renewed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Step(usize),
    /// Renewing the identity fails, and the platform sends the hook again.
    Fail(usize),
}

impl World {
    fn admits(&self, token: &str) -> bool {
        self.server.admit(Some(token.as_bytes())) == Admission::Admitted
    }

    fn tokens_of(&self, wanted: Hook) -> impl Iterator<Item = &'static str> {
        TOKENS.into_iter().zip(self.hooks).filter(move |(_, hook)| *hook == wanted).map(|(token, _)| token)
    }
}

const FIRST_WINS: &str = "no token but the first is accepted or admitted";
const NOT_YET: &str = "every caller is told to wait until the identity is new";

impl Model for Hooks {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![World { server: Bootstrap::default(), hooks: [Hook::Unsent; 3], first: None, renewed: false }]
    }

    fn actions(&self, _: &World, actions: &mut Vec<Action>) {
        actions.extend((0..TOKENS.len()).flat_map(|hook| [Action::Step(hook), Action::Fail(hook)]));
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let (Action::Step(at) | Action::Fail(at)) = action;
        let mut world = world.clone();
        world.hooks[at] = match (action, world.hooks[at]) {
            (Action::Step(_), Hook::Unsent) => {
                if self.0 == Some(Bug::LastTokenWins) {
                    world.server = Bootstrap::default();
                }
                world.first.get_or_insert(TOKENS[at]);
                let offer = world.server.offer(TOKENS[at].as_bytes());
                if self.0 == Some(Bug::OpensBeforeRenewal) {
                    world.server.open();
                }
                if offer == Offer::Other { Hook::Conflict } else { Hook::Offered }
            }
            (Action::Fail(_), Hook::Offered) => Hook::Unsent,
            (Action::Step(_), Hook::Offered) => {
                world.renewed = true;
                Hook::Renewed
            }
            (Action::Step(_), Hook::Renewed) => {
                world.server.open();
                Hook::Accepted
            }
            _ => return None,
        };
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(FIRST_WINS, |_, world| {
                let admitted = ["one", "other", "on", ""].into_iter().filter(|token| world.admits(token));
                admitted.chain(world.tokens_of(Hook::Accepted)).all(|token| Some(token) == world.first)
                    && world.server.admit(None) != Admission::Admitted
            }),
            Property::<Self>::always(NOT_YET, |_, world| {
                let callers = [None, Some(&b"one"[..]), Some(b"other")];
                world.renewed
                    || callers.into_iter().all(|token| world.server.admit(token) == Admission::NotYet)
            }),
            Property::<Self>::always("a token that was accepted is admitted from then on", |_, world| {
                world.tokens_of(Hook::Accepted).all(|token| world.admits(token))
            }),
            Property::<Self>::always("the first token never gets a conflict", |_, world| {
                world.tokens_of(Hook::Conflict).all(|token| Some(token) != world.first)
            }),
            Property::<Self>::sometimes("a repeat is accepted and a rival is not", |_, world| {
                world.hooks == [Hook::Accepted, Hook::Accepted, Hook::Conflict]
            }),
        ]
    }
}

#[test]
fn the_first_token_wins_in_every_order() {
    holds(Hooks(None));
}

#[test]
fn it_finds_a_token_that_is_replaced_and_a_server_that_opens_early() {
    breaks(Hooks(Some(Bug::LastTokenWins)), FIRST_WINS);
    breaks(Hooks(Some(Bug::OpensBeforeRenewal)), NOT_YET);
}
