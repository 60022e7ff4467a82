//! Volumes: named file systems that outlive sandboxes.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Backend, Size};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VolumeInfo {
    pub name: String,
    pub created: Timestamp,
    /// The most that it can hold.
    pub size: Option<Size>,
    /// What it takes of the host's disk.
    pub used: Size,
    /// The backend that mounted it first, and alone can.
    pub backend: Option<Backend>,
    /// The sandboxes that have it among their mounts, in any state.
    pub sandboxes: Vec<String>,
    /// The running sandbox that can write to it.
    pub writer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Volumes {
    pub volumes: Vec<VolumeInfo>,
}

/// Makes an empty volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeCreate {
    pub name: String,
    /// The most that it can hold. Default: 16 GiB on `vm`, no limit on `namespace`.
    pub size: Option<Size>,
}

/// Lists volumes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeList {}

/// Describes a volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeInspect {
    pub name: String,
}

/// Erases a volume that no sandbox has among its mounts.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRemove {
    pub name: String,
}
