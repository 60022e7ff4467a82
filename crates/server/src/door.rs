//! Whether a server takes new connections, and whether it still has any.

use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Door {
    is_shut: watch::Sender<bool>,
    inside: watch::Sender<()>,
}

/// A connection counts for as long as it keeps this.
pub type Ticket = watch::Receiver<()>;

impl Door {
    /// While it is shut, connections are left to another process with the same sockets.
    pub fn shut(&self, shut: bool) {
        self.is_shut.send_if_modified(|now| std::mem::replace(now, shut) != shut);
    }

    pub fn is_shut(&self) -> bool {
        *self.is_shut.borrow()
    }

    pub async fn until_shut(&self, shut: bool) {
        let _ = self.is_shut.subscribe().wait_for(|now| *now == shut).await;
    }

    /// Waits for `accept` at the times when the door is open.
    pub async fn admit<F: Future>(&self, accept: impl Fn() -> F) -> (F::Output, Ticket) {
        loop {
            self.until_shut(false).await;
            let ticket = self.inside.subscribe();
            tokio::select! {
                biased;
                () = self.until_shut(true) => {}
                connection = accept() => return (connection, ticket),
            }
        }
    }

    /// Waits until the door is shut, and the last connection has ended.
    pub async fn emptied(&self) {
        self.inside.closed().await;
    }
}
