//! Language models that run on the host.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Size;

/// Whether [`Options::model`](crate::Options::model) names a file of the host, and not a model of the hub.
#[doc(hidden)]
pub fn is_model_file(model: &str) -> bool {
    model.starts_with(['/', '.']) || (!model.contains('/') && model.ends_with(".gguf"))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ModelInfo {
    /// `OWNER/REPOSITORY/FILE.gguf`.
    pub name: String,
    /// Of its file, or of the first of its parts.
    pub sha256: String,
    pub size: Size,
    pub pulled: Timestamp,
    /// The sandboxes that name it, in any state.
    pub sandboxes: Vec<String>,
    /// A server runs it now.
    pub serving: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Models {
    pub models: Vec<ModelInfo>,
}

/// Downloads a GGUF file from Hugging Face, or from the hub at `HF_ENDPOINT`. A pull that was cut off goes on.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelPull {
    /// `OWNER/REPOSITORY`, `OWNER/REPOSITORY:QUANTIZATION` or `OWNER/REPOSITORY/FILE.gguf`.
    pub model: String,
}

/// Lists the models that were pulled.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelList {}

/// Erases a model that no sandbox names.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelRemove {
    pub model: String,
}

/// Erases what unfinished pulls have left.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelPrune {
    /// Also every model that no sandbox names.
    #[serde(default)]
    pub all: bool,
}
