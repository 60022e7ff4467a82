//! The host and its store.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Size;

/// Tries each thing that marcot needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Doctor {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// It works, within a limit.
    Warning,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Checks {
    pub checks: Vec<Check>,
}

/// Thins old history, evicts caches, and frees what nothing reaches. Sandboxes may be running.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gc {
    /// Evicts every cache that is not in use.
    #[serde(default)]
    pub caches: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    pub nodes: u64,
    /// Nodes that lost their machine state and kept their files.
    pub machines: u64,
    pub objects: u64,
    pub freed: Size,
}

/// Reads and checks every object.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fsck {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Damage {
    pub object: String,
    pub problem: String,
    /// The nodes that need it.
    pub nodes: Vec<String>,
    /// The images that need it.
    pub images: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Checked {
    pub objects: u64,
    pub nodes: u64,
    pub damage: Vec<Damage>,
}

/// Measures what marcot has on disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Df {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SandboxSpace {
    pub name: String,
    pub nodes: u64,
    /// What its nodes added to the store.
    pub history: Size,
    /// Its writable layer and its logs.
    pub layer: Size,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Space {
    pub total: Size,
    /// Images and history.
    pub store: Size,
    /// What can be made again from the store.
    pub caches: Size,
    pub kernels: Size,
    pub volumes: Size,
    pub models: Size,
    pub free: Size,
    pub images: u64,
    pub nodes: u64,
    pub sandboxes: Vec<SandboxSpace>,
}
