//! A sandbox's whole network: Ethernet frames in, policy-checked host sockets out.
//!
//! The [`Gateway`] ends the guest's TCP, UDP and DNS, asks the [`Policy`], and opens ordinary sockets of the
//! host. It needs no privilege. It runs as tasks of the caller's tokio runtime, and an idle one has no timer.

mod address;
mod config;
mod dns;
mod flow;
mod gateway;
mod inbound;
pub mod inspect;
mod intercept;
mod link;
pub mod members;
mod outbound;
mod packet;
mod policy;
mod proxy;
mod relay;
mod resolver;
mod route;
mod rule;
mod stack;
mod stream;
mod task;
mod tcp;
#[cfg(test)]
mod tests;
mod udp;
mod upstream;

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::is_public;
pub use config::{Config, Endpoint, MAX_CONNECTIONS, PortSpec, Service, parse_dns};
pub use gateway::{Connections, Gateway};
pub use intercept::{Duplex, Intercepted, Interceptor, RequestLog};
pub use link::{Link, Unplugged};
pub use members::Membership;
pub use policy::{Claim, Policy, needed_rules, opens_host_network};
pub use proxy::Proxy;
use tokio::io::unix::AsyncFd;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn register<T: AsRawFd + Into<OwnedFd>>(owner: T) -> std::io::Result<AsyncFd<T>> {
    // SAFETY: it owns its descriptor, which stays open for as long as it lives.
    Ok(unsafe { AsyncFd::register(owner) }?)
}
