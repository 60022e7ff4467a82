//! The states of a sandbox, and the ways between them.

use marcot_api::{Code, Error, Result, State};

/// Something that is asked of a sandbox, or happens to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Start,
    /// The guest is ready.
    Booted,
    /// A command, a file operation or a move of the head needs the guest.
    Use,
    Pause,
    Resume,
    Suspend,
    Stop,
    /// The guest is gone, as it was meant to be.
    Halted,
    /// The guest or its supervisor is gone, and nobody asked for that.
    Died,
}

/// Whether a supervisor holds the sandbox in this state.
pub(crate) fn is_live(state: State) -> bool {
    matches!(state, State::Starting | State::Running | State::Paused | State::Stopping)
}

/// The state that follows, which is the same one if there is nothing to do; or `None` if it is not allowed.
pub(crate) fn next(state: State, trigger: Trigger) -> Option<State> {
    use State::*;
    use Trigger::*;
    Some(match (state, trigger) {
        (Stopped | Crashed, Start) | (Suspended, Start | Resume | Use) => Starting,
        (Starting, Booted) | (Paused, Resume) => Running,
        (Running, Start | Resume | Use) | (Starting, Start | Use) => state,
        (Running | Paused, Pause) => Paused,
        (Running | Paused | Suspended, Suspend) => Suspended,
        (Starting | Running | Paused | Stopping, Stop) => Stopping,
        (Stopping, Halted) | (Stopped | Suspended, Stop) => Stopped,
        (Crashed, Stop) => Crashed,
        (_, Died) if is_live(state) => Crashed,
        _ => return None,
    })
}

/// As [`next`], with the error for a user.
pub(crate) fn allow(name: &str, state: State, trigger: Trigger) -> Result<State> {
    next(state, trigger).ok_or_else(|| refusal(name, state))
}

pub(crate) fn refusal(name: &str, state: State) -> Error {
    let hint = match state {
        State::Paused | State::Suspended => format!("`marcot resume {name}` lets it go on"),
        State::Stopped => format!("`marcot start {name}` starts it"),
        State::Crashed => {
            format!("`marcot logs {name}` may show why, and `marcot start {name}` goes on from its head")
        }
        _ => "try again in a moment".into(),
    };
    let is = if state == State::Crashed { "has" } else { "is" };
    Error::new(Code::InvalidState, format!("sandbox {name} {is} {state}")).hint(hint)
}

#[cfg(test)]
mod tests {
    use State::*;
    use Trigger::*;

    use super::*;

    const STATES: [State; 7] = [Starting, Running, Paused, Stopping, Stopped, Suspended, Crashed];

    fn follow(from: State, triggers: &[Trigger]) -> State {
        triggers.iter().fold(from, |state, trigger| next(state, *trigger).unwrap_or(state))
    }

    #[test]
    fn no_state_is_stuck() {
        for state in STATES {
            assert!(!is_live(follow(state, &[Stop, Halted])), "{state}");
            assert_eq!(follow(state, &[Stop, Halted, Start, Booted]), Running, "{state}");
        }
    }

    #[test]
    fn only_a_live_sandbox_can_crash() {
        for state in STATES {
            assert_eq!(next(state, Died).is_some(), is_live(state), "{state}");
        }
    }

    #[test]
    fn use_wakes_only_a_suspended_sandbox() {
        assert_eq!(next(Suspended, Use), Some(Starting));
        assert_eq!([Paused, Stopping, Stopped, Crashed].map(|state| next(state, Use)), [None; 4]);
    }
}
