//! Sandboxes that die with the program that made them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Sends `holding` with an id, and goes on until the caller leaves or dies. Then every sandbox that was made
/// with that id as its `hold` is removed, whatever its state.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hold {}

/// Lets a sandbox outlive the program that made it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Detach {
    pub sandbox: String,
}
