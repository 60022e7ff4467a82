//! Keeps a VM in which nothing of the user's runs off the CPU.

use std::sync::Arc;
use std::time::Duration;

use marcot_api::State;
use marcot_backend::Machine;
use tokio::time::{sleep, timeout};

use super::Supervisor;

/// How long the sandbox must have been left alone.
const SETTLE: Duration = Duration::from_secs(4);
/// Before Linux 6.10, a guest's clock goes wrong after some minutes without a tick.
const LONGEST: Duration = Duration::from_secs(300);

impl Supervisor {
    pub(super) async fn doze_when_idle(self: Arc<Self>, guest: Arc<dyn Machine>) {
        loop {
            let used = self.presence.clocks().used;
            sleep(SETTLE).await;
            let doze = async {
                drop(self.timeline.lock().await);
                if self.is_unattended() { guest.doze().await } else { std::future::pending().await }
            };
            tokio::select! {
                biased;
                () = self.presence.until_used_after(used) => {}
                _ = timeout(LONGEST, doze) => {}
            }
        }
    }

    /// Whether nobody waits for the guest, and nothing but its agent's channel can reach it.
    fn is_unattended(&self) -> bool {
        let is_closed = {
            let options = &self.sandbox().record.options;
            options.ports.is_empty() && options.network.as_deref().is_none_or(|it| it == crate::network::NONE)
        };
        is_closed
            && self.state() == State::Running
            && !(self.presence.has_clients() || self.presence.is_ending() || *self.parking.borrow())
            && self.jobs.running().is_empty()
            && self.network.gateway.open_connections().is_empty()
    }
}
