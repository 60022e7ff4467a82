//! Keeping sandboxes, and marcot itself, running.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Supervise {
    pub sandbox: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Supervised {}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Upgrade {}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Upgraded {}
