//! Sandboxes for AI agents, with undo.
//!
//! ```no_run
//! # async fn example() -> marcot::Result<()> {
//! use marcot::api::{Command, Create, Delivery, Exec, Undo};
//!
//! let client = marcot::Client::from_env()?;
//! let image = Some("builtin:busybox".into());
//! let sandbox = client.send(Create { image, ..Default::default() }).await?.name;
//! let command = Command { argv: vec!["rm".into(), "-rf".into(), "/bin".into()], ..Default::default() };
//! let output = Delivery { collect: true, ..Default::default() };
//! client.send(Exec { sandbox: sandbox.clone(), command, output, ..Default::default() }).await?;
//! client.send(Undo { sandbox, ..Default::default() }).await?;
//! # Ok(())
//! # }
//! ```
//!
//! Each sandbox is run by a process of the `marcot` program: the one that `MARCOT_BIN` names, this very
//! program if its `main` calls [`run_internal`], or else the one on the `PATH`.

mod client;
mod copy;
mod remote;

pub use client::{Call, Client};
pub use copy::{Copied, CopyFiles, Endpoint};
pub use marcot_api as api;
pub use marcot_api::{Error, Result};
#[doc(hidden)]
pub use marcot_engine::default_home;
pub use marcot_engine::{Grant, run_internal, use_program};
#[doc(hidden)]
pub use remote::message;
