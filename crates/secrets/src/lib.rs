//! Secrets that stay on the host: their sources, and the proxy that puts them into requests.
//!
//! Whoever starts a sandbox calls [`resolve`], and sends the values to its supervisor. There a [`Keyring`] holds
//! and rotates them, and a [`Proxy`] carries the guest's TLS connections to their hosts.

mod authority;
pub mod dotenv;
mod headers;
mod keyring;
mod proxy;
mod reply;
mod scrub;
mod source;
#[cfg(test)]
mod tests;
mod trust;
mod vault;
mod websocket;

use std::sync::{Mutex, MutexGuard, PoisonError};

use marcot_api::{Error, Result};

pub use crate::authority::{Authority, Seed};
pub use crate::keyring::Keyring;
pub use crate::proxy::Proxy;
pub use crate::source::{Resolved, resolve};
pub use crate::trust::{Trust, host_authorities};

/// What the guest has in place of the secret `name`. Saved processes and files hold it, so it depends on nothing
/// else and must never change. It grants nothing, and none is a part of another.
pub fn placeholder(name: &str) -> String {
    format!("marcot_secret_{name}_{:.8}", blake3::hash(name.as_bytes()).to_hex().as_str())
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}
