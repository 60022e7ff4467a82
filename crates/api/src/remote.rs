//! Remotes, which share history between hosts. A `remote` is `s3://BUCKET[/PREFIX]` or a directory.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Sends nodes with their ancestors and tags to a remote. The reply counts what was new there.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Push {
    pub remote: String,
    /// The head of a sandbox that is named here can be fetched by that name.
    pub references: Vec<String>,
    /// With memory and processes.
    #[serde(default)]
    pub machine: bool,
    /// Moves tags that name other nodes there.
    #[serde(default)]
    pub force: bool,
}

/// Takes nodes with their ancestors from a remote: all, or nothing. The reply counts what was new here.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    pub remote: String,
    /// Each is a tag, which is then set here too, the name of a sandbox that was pushed, or a prefix of a
    /// node's id. What no tag or sandbox reaches is kept for 24 hours.
    pub references: Vec<String>,
    /// Leaves out the ancestors.
    #[serde(default)]
    pub shallow: bool,
    /// Takes their machine state too, which QEMU will parse and run.
    #[serde(default)]
    pub trust_machine: bool,
    /// Moves tags that name other nodes here.
    #[serde(default)]
    pub force: bool,
}
