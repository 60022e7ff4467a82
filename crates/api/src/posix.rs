//! What a file server needs beyond whole files: writes in place, attributes, links and accounts.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Place, Text};

/// Writes the `data` input, up to `end`, into a file in place. What has been written stays, even after a failure.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PatchFile {
    pub at: Place,
    /// Default: the file's end.
    pub offset: Option<u64>,
    /// Makes a missing file, with this mode less the umask of 022.
    pub create: Option<u32>,
    /// With `create`: fails if it exists.
    #[serde(default)]
    pub if_absent: bool,
    /// Empties it first.
    #[serde(default)]
    pub truncate: bool,
}

/// Changes a file's attributes. What is left out stays.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetAttributes {
    pub at: Place,
    /// Changes what a link points to.
    #[serde(default)]
    pub follow: bool,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub modified: Option<Timestamp>,
    pub accessed: Option<Timestamp>,
}

/// Makes a symbolic or a hard link.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MakeLink {
    pub at: Place,
    pub target: Text,
    #[serde(default)]
    pub hard: bool,
}

/// Sends `watching`. From then until the input `end`, or until the caller leaves, the sandbox's file operations
/// make no nodes of their own. One node then holds them all, so that one `undo` takes them back.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupChanges {
    pub sandbox: String,
    /// What the node gives as its command.
    pub label: String,
}

/// Looks up a user in a running sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FindAccount {
    pub sandbox: String,
    /// A name or a number, and optionally `:GROUP`. Default: the sandbox's user.
    pub user: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    /// Null if `/etc/passwd` does not list it.
    pub name: Option<String>,
    pub home: String,
    pub shell: Option<String>,
}
