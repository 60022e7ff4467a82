//! How a client finds out what state a sandbox is really in, and takes it over, while others do the same.

use marcot_api::Result;

use crate::lifecycle::{self, Trigger};
use crate::sandbox::{Found, Sandbox};

/// The records and locks that all processes share. Each call is one step, and others may act between any two.
pub(crate) trait Registry {
    type Lock;

    /// The record as it is stored now.
    fn reread(&self, sandbox: &Sandbox) -> Result<Option<Sandbox>>;
    fn is_abandoned(&self, sandbox: &Sandbox) -> bool;
    fn is_locked(&self, sandbox: &Sandbox) -> Result<bool>;
    fn try_lock(&self, sandbox: &Sandbox) -> Result<Option<Self::Lock>>;
    /// Removes the record and the directory.
    fn discard(&self, sandbox: &Sandbox, lock: Self::Lock) -> Result<()>;
    /// Removes the directory that locking has made again.
    fn tidy(&self, sandbox: &Sandbox, lock: Self::Lock) -> Result<()>;
}

#[allow(clippy::large_enum_variant, reason = "there is one for each call")]
pub(crate) enum Attempt<Lock> {
    Found(Found<Lock>),
    Gone,
    /// Another process is working on it.
    Busy,
}

/// Takes note that no supervisor is there.
fn orphan(mut sandbox: Sandbox) -> Sandbox {
    if let Some(state) = lifecycle::next(sandbox.record.state, Trigger::Died) {
        (sandbox.record.state, sandbox.record.pid) = (state, None);
        sandbox.record.reason = Some("its supervisor died".into());
    }
    sandbox
}

/// The sandbox as it really is. A disposable one whose supervisor has died is removed on the way.
pub(crate) fn observe(registry: &impl Registry, mut sandbox: Sandbox) -> Result<Option<Sandbox>> {
    let is_disposable = |sandbox: &Sandbox| sandbox.record.disposable || registry.is_abandoned(sandbox);
    let wants_supervisor =
        |sandbox: &Sandbox| lifecycle::is_live(sandbox.record.state) || is_disposable(sandbox);
    while wants_supervisor(&sandbox) && !registry.is_locked(&sandbox)? {
        // Its supervisor may have ended in good order since the record was read.
        let Some(again) = registry.reread(&sandbox)? else { return Ok(None) };
        if again.record.since != sandbox.record.since {
            sandbox = again;
        } else if is_disposable(&again) {
            if let Some(lock) = registry.try_lock(&again)? {
                registry.discard(&again, lock)?;
            }
            return Ok(None);
        } else {
            return Ok(Some(orphan(again)));
        }
    }
    Ok(Some(sandbox))
}

/// Tries to take the lock of a sandbox that has been observed, unless it is live.
pub(crate) fn attempt<R: Registry>(registry: &R, sandbox: Sandbox) -> Result<Attempt<R::Lock>> {
    if lifecycle::is_live(sandbox.record.state) {
        return Ok(Attempt::Found(Found::Live(sandbox)));
    }
    let Some(lock) = registry.try_lock(&sandbox)? else { return Ok(Attempt::Busy) };
    match registry.reread(&sandbox)? {
        Some(sandbox) => Ok(Attempt::Found(Found::Held(orphan(sandbox), lock))),
        None => registry.tidy(&sandbox, lock).map(|()| Attempt::Gone),
    }
}
