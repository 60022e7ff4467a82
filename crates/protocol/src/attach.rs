//! What is mounted in a guest beside its root.

use serde::{Deserialize, Serialize};

/// Holds the host's directories by number, until the agent has moved them to their places. In a namespace the
/// backend mounts it. In a VM the agent does, from the virtio-fs device with the tag [`STAGE_TAG`].
pub const STAGE: &str = "/run/marcot/mounts";
pub const STAGE_TAG: &str = "marcot";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub path: String,
    pub source: Source,
    /// The host enforces it. This only lets the guest's programs know.
    pub read_only: bool,
    /// The user and group who get it if it is empty and root's, as a new volume is.
    pub owner: Option<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// This directory of [`STAGE`].
    Staged(usize),
    Disk {
        serial: String,
        /// The type of its file system.
        kind: String,
        /// Changes with the disk's bytes, which a restored guest may have cached.
        version: String,
    },
}
