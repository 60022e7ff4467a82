//! Keeping sandboxes, and marcot itself, running.

use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Span, Text};

/// When a supervised sandbox is restarted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RestartPolicy {
    /// When it crashes or is unhealthy, or its command fails.
    #[default]
    OnFailure,
    /// Also when its command succeeds.
    Always,
    Never,
}

impl FromStr for RestartPolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        serde_json::from_value(text.replace('-', "_").into()).map_err(|it| Error::invalid(it.to_string()))
    }
}

/// Starts a sandbox, and restarts it when it fails, for as long as the call lasts. A sandbox that somebody stops,
/// pauses or suspends is left so.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Supervise {
    pub sandbox: String,
    /// Runs after each start. Default: the command of the `run` that made the sandbox, if one did.
    #[serde(default)]
    pub command: Vec<Text>,
    #[serde(default)]
    pub restart: RestartPolicy,
    /// Gives up after so many restarts in a row. Default: no limit.
    pub max_restarts: Option<u32>,
    /// The pause before the first restart in a row, which doubles with each. Default: 1 s.
    pub backoff: Option<Span>,
    /// The longest pause. A sandbox that works for this long ends the row. Default: 1 minute.
    pub max_backoff: Option<Span>,
    /// A line for `/bin/sh`, which exits with 0 while the sandbox is healthy.
    pub health_command: Option<String>,
    /// A TCP port of the guest, which takes connections while the sandbox is healthy.
    pub health_port: Option<u16>,
    /// The time between checks. Default: 10 s.
    pub health_interval: Option<Span>,
    /// How long a check may take. Default: 30 s.
    pub health_timeout: Option<Span>,
    /// So many failed checks in a row make it unhealthy. Default: 3.
    pub health_retries: Option<u32>,
    /// For this long after a start, failed checks do not count until one has passed. Default: none.
    pub health_start_period: Option<Span>,
    /// Leaves the supervising to systemd, and replies at once.
    pub unit: Option<Unit>,
}

/// A systemd unit that supervises a sandbox from the host's start on.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unit {
    /// The `marcot` program that it runs.
    pub program: PathBuf,
    /// Default: `/etc/systemd/system` for root, and otherwise `~/.config/systemd/user`.
    pub dir: Option<PathBuf>,
    /// Removes the unit in place of writing it.
    #[serde(default)]
    pub remove: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Supervised {
    pub restarts: u32,
    /// The file that was written or removed.
    pub unit: Option<PathBuf>,
}

/// Replaces a `marcot` program with a newer release. Then the home's supervisors and servers that run a replaced
/// version of that program execute it in place.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    pub program: PathBuf,
    /// The URL or the directory of a release. Without it, the program stays as it is.
    pub source: Option<String>,
    /// The minisign public key that the release must be signed with, or its file.
    pub key: Option<String>,
    /// Only tells which version the source has.
    #[serde(default)]
    pub check: bool,
    /// Does it again after this long, for as long as the call lasts. Failures are then notices.
    pub every: Option<Span>,
    /// How long to try with a sandbox that is busy. Default: 1 minute.
    pub wait: Option<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Upgraded {
    /// The program's version before.
    pub previous: String,
    pub version: String,
    /// The version of the source's release.
    pub offered: Option<String>,
    /// The sandboxes whose supervisors have switched.
    pub sandboxes: Vec<String>,
    /// The process ids of the servers that have.
    pub servers: Vec<u32>,
    /// For each that runs on as it was, why.
    pub failures: Vec<Error>,
}
