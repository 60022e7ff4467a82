//! Nodes that are remembered as the result of some work, so that it need not be done again.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Remembers a node's files under a key, until that has not been asked for in 14 days, or `gc --caches`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remember {
    /// Any text that says all on which the result depends. Only its hash is kept.
    pub key: String,
    pub reference: String,
}

/// Finds the node that was remembered under a key. It has the id that it had, but may have lost its parents
/// and its machine state.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Recall {
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recalled {
    pub node: Option<String>,
}
