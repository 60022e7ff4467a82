//! An SSH server on the host's side, for guests with no sshd.
//!
//! It speaks on one stream, which `ssh` starts as its ProxyCommand, and listens on no port. Whoever can start it
//! can already drive the sandbox, so it asks for no password or key.

mod backlog;
mod command;
mod connection;
mod forward;
mod identity;
mod login;
mod sftp;

pub use connection::serve;
pub use identity::Identity;
pub use login::SANDBOX_USER;
