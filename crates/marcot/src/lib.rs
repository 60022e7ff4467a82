//! Sandboxes for AI agents, with undo.
//!
//! ```no_run
//! # async fn example() -> marcot::Result<()> {
//! let sandbox = marcot::Client::from_env()?.create("python:3.12").await?;
//! let before = sandbox.sh("pip install flask").await?.node.expect("history is on");
//! sandbox.exec(["rm", "-rf", "/usr"]).await?;
//! sandbox.checkout(before).await?;
//! let children = sandbox.fork(8).await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`Sandbox`] has a method for what is done most. [`Client::send`] and [`Client::call`] perform any
//! operation of [`api`].
//!
//! Each sandbox is run by a process of the `marcot` program: the one that `MARCOT_BIN` or [`use_program`]
//! names, this very program if its `main` calls [`run_internal`], or else the one on the `PATH`.

mod client;
mod copy;
#[cfg(feature = "cloud")]
mod fleet;
#[doc(hidden)]
pub mod link;
mod on;
mod remote;
#[warn(missing_docs)]
mod sandbox;

pub use client::{Call, Client};
pub use copy::{Copied, CopyFiles, Endpoint};
pub use marcot_api as api;
pub use marcot_api::{Error, Result};
pub use marcot_engine::{Grant, run_internal, use_program};
#[doc(hidden)]
pub use marcot_engine::{default_home, preferred_backend};
pub use on::On;
#[doc(hidden)]
pub use remote::message;
pub use sandbox::{Builder, Feed, Holder, Job, Output, Sandbox};
