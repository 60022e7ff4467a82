//! A user's project in a sandbox: repositories, synced directories, marcot.yaml and agent profiles.
//!
//! All of it works through a [`marcot::Client`], so the files are the caller's even if the sandbox is on another host.

mod agent;
mod apply;
pub mod env_file;
mod file;
mod git;
mod host;
mod ignores;
mod import;
mod init;
mod project;
mod repo;
mod setup;
mod sync;
mod yaml;

pub use agent::{Agent, Outcome, Ready, agent, outcome};
pub use apply::{Applied, AppliedChange, Apply, apply};
pub use file::schema;
pub use import::{Stored, import};
pub use init::{Provider, init};
pub use project::{Prepared, Project, create, prepare};
pub use setup::Step;
pub use sync::{SyncDir, sync, watch};
