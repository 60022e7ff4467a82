//! Sandboxes that die with the program that made them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Sends `holding` with an id, and goes on until the input `end`, or until the caller leaves or dies. Then
/// every sandbox that was made with that id as its `hold` is removed, whatever its state.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hold {
    /// For a caller across a network: the hold outlasts a lost call by a few seconds, and a server that is
    /// stopped or killed until that is back.
    #[serde(default)]
    pub linger: bool,
    /// Takes up a lingering hold again.
    pub id: Option<String>,
}

/// Lets a sandbox outlive the program that made it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Detach {
    pub sandbox: String,
}
