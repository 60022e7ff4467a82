//! Files in a running sandbox. None of this needs a tool in the image, and each change makes a node.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{GuestPath, Text};

/// A file in a sandbox, and who reaches for it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Place {
    pub sandbox: String,
    /// A relative path starts at the sandbox's working directory.
    pub path: Text,
    /// Default: the sandbox's user.
    pub user: Option<String>,
}

/// Sends a file's content as `data` events.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    pub at: Place,
    #[serde(default)]
    pub offset: u64,
    pub length: Option<u64>,
}

/// Replaces a file in one step with the `data` input, up to `end`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    pub at: Place,
    /// Default: the old file's, or 0644.
    pub mode: Option<u32>,
    /// Makes missing directories.
    #[serde(default)]
    pub parents: bool,
    #[serde(default)]
    pub if_absent: bool,
    /// Only if the file still has this SHA-256.
    pub if_sha256: Option<String>,
    /// Lets an upload that cannot fit be refused before it is sent.
    pub size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Written {
    pub size: u64,
    pub sha256: String,
    pub node: Option<String>,
}

/// Describes a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatFile {
    pub at: Place,
    /// Describes what a link points to.
    #[serde(default)]
    pub follow: bool,
}

/// Lists a directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListFiles {
    pub at: Place,
    /// Default: 1.
    pub depth: Option<u32>,
}

/// Makes a directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MakeDir {
    pub at: Place,
    pub mode: Option<u32>,
    #[serde(default)]
    pub parents: bool,
}

/// Renames a file or a directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveFile {
    pub at: Place,
    pub to: Text,
    /// Fails if `to` exists.
    #[serde(default)]
    pub if_absent: bool,
}

/// Removes a file or a directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveFile {
    pub at: Place,
    #[serde(default)]
    pub recursive: bool,
}

/// Finds the files below a directory whose relative path matches a pattern such as `**/*.rs`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Glob {
    pub at: Place,
    pub pattern: String,
    /// Default: 10,000.
    pub limit: Option<u32>,
}

/// Finds the lines that match a regular expression, in a file or in the text files below a directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grep {
    pub at: Place,
    pub pattern: String,
    #[serde(default)]
    pub literal: bool,
    #[serde(default)]
    pub ignore_case: bool,
    /// Only files whose name or relative path matches this glob.
    pub include: Option<String>,
    /// Default: 10,000.
    pub limit: Option<u32>,
}

/// Sends `watching`, and then a `file_change` event for each change, until the caller leaves.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Watch {
    pub at: Place,
    #[serde(default)]
    pub recursive: bool,
}

/// Sends a file or a directory as a tar in `data` events. The sandbox may be stopped.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Download {
    pub at: Place,
    /// What the top entry is called. Default: the path's last name.
    pub name: Option<Text>,
    /// Follows a link at the path itself.
    #[serde(default)]
    pub follow: bool,
}

/// Unpacks the tar in the `data` input, up to `end`, into a directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upload {
    pub at: Place,
    /// Keeps the owners that the tar names.
    #[serde(default)]
    pub owners: bool,
    /// Lets an upload that cannot fit be refused before it is sent.
    pub size: Option<u64>,
}

/// The node that a change made, if history is on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recorded {
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileInfo {
    #[serde(flatten)]
    pub path: GuestPath,
    pub kind: FileKind,
    /// Permission, setuid, setgid and sticky bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub modified: Timestamp,
    /// Of a link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_base64: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileList {
    pub entries: Vec<FileInfo>,
    /// There were more than the limit.
    pub truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LineMatch {
    #[serde(flatten)]
    pub path: GuestPath,
    /// The first is 1.
    pub line: u64,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text_base64: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Matches {
    pub matches: Vec<LineMatch>,
    /// There were more than the limit.
    pub truncated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WatchKind {
    Created,
    Modified,
    Removed,
    /// Changes were lost: look again.
    Overflow,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileChange {
    #[serde(flatten)]
    pub path: GuestPath,
    pub kind: WatchKind,
}
