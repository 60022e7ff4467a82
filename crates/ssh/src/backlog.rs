//! Slows down a client that sends faster than the guest reads.
//!
//! russh opens a channel's window again as soon as data arrives, and has one task for the whole connection. To
//! wait in that task for the guest would hold up the output too, for which the guest may itself be waiting, as
//! `cat` does. So data is always queued, and past a limit the windows become so small that it only trickles in.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;

pub const WINDOW: u32 = 2 << 20;
const LIMIT: usize = 8 << 20;
const TRICKLE: u32 = 1 << 10;
const PAUSE: Duration = Duration::from_millis(50);

/// How many bytes the client has sent that the guest has not yet taken.
#[derive(Clone, Default)]
pub struct Backlog(watch::Sender<usize>);

struct Counted(Vec<u8>, Backlog);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.0.send_modify(|total| *total -= self.0.len());
    }
}

impl Backlog {
    /// A copy of `data`, which counts for as long as it lives.
    pub async fn admit(&self, data: &[u8]) -> Bytes {
        if data.len() <= TRICKLE as usize {
            let mut total = self.0.subscribe();
            _ = tokio::time::timeout(PAUSE, total.wait_for(|total| *total <= LIMIT)).await;
        }
        self.0.send_modify(|total| *total += data.len());
        Bytes::from_owner(Counted(data.into(), self.clone()))
    }

    pub fn window(&self) -> u32 {
        if *self.0.borrow() > LIMIT { TRICKLE } else { WINDOW }
    }
}
