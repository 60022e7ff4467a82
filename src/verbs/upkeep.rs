//! Keeping sandboxes, and marcot itself, running.

use clap::Subcommand;
use marcot::api::{self, Result};

use crate::Status;
use crate::session::Session;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Restart a sandbox when it fails
    Supervise { sandbox: String },
    /// Switch to a newer release, keeping all that runs
    Upgrade,
}

impl Verb {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Verb::Supervise { sandbox } => session.print(api::Supervise { sandbox }, super::nothing).await,
            Verb::Upgrade => session.print(api::Upgrade {}, super::nothing).await,
        }
    }
}
