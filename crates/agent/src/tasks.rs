//! Ways to wait without holding up the thread that runs the channel.

use std::io;
use std::os::fd::OwnedFd;

use marcot_protocol::Outcome;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::failure::Context;
use crate::users::Account;

/// Room for a walk of the deepest tree. Only what is used takes memory.
const USER_STACK: usize = 16 << 20;

pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Runs `work` on a thread of the pool. It must leave that thread's credentials alone.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Outcome<T> + Send + 'static) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await.context("a thread of the agent")?
}

/// Runs `work` on a thread of its own, which has no more power than a process of `user`.
pub async fn as_user<T: Send + 'static>(
    user: String,
    work: impl FnOnce() -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    let (done, outcome) = oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    let thread = move || {
        let _runtime = runtime.enter();
        let assumed =
            Account::find(&user).and_then(|account| account.assume().map_err(|errno| account.refusal(errno)));
        let _ = done.send(assumed.and_then(|()| work()));
    };
    std::thread::Builder::new()
        .stack_size(USER_STACK)
        .spawn(thread)
        .context("starting a thread in the agent")?;
    outcome.await.map_err(io::Error::other).context("a thread of the agent")?
}
