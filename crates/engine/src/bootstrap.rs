//! One-shot bootstrap: how a server that was started without a token gets one.
//!
//! On a Lambda MicroVM the token comes in the platform's `run` hook. Hooks and callers both come from loopback,
//! so only their order tells them apart: the platform lets nobody in before that hook has been answered.

/// The first token wins, and nobody is admitted until the server has been made ready for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bootstrap {
    /// Hashes compare in constant time.
    winner: Option<blake3::Hash>,
    open: bool,
}

/// What a token that is offered turns out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offer {
    /// It is the server's from now on.
    First,
    /// The first one again, which gets the same answer.
    Same,
    /// It comes too late, and changes nothing: 409.
    Other,
}

/// The answer to a caller of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Admission {
    /// 503.
    NotYet,
    /// 401.
    Refused,
    Admitted,
}

impl Bootstrap {
    pub fn offer(&mut self, token: &[u8]) -> Offer {
        let offered = blake3::hash(token);
        match self.winner {
            None => {
                self.winner = Some(offered);
                Offer::First
            }
            Some(winner) if winner == offered => Offer::Same,
            Some(_) => Offer::Other,
        }
    }

    /// The server has an identity of its own, and is ready. Before a token has won, this does nothing.
    pub fn open(&mut self) {
        self.open = self.winner.is_some();
    }

    pub fn admit(&self, token: Option<&[u8]>) -> Admission {
        match self.winner.filter(|_| self.open) {
            None => Admission::NotYet,
            Some(winner) if token.is_some_and(|token| winner == blake3::hash(token)) => Admission::Admitted,
            Some(_) => Admission::Refused,
        }
    }
}
