//! Operations on the guest's files, which the agent does itself, so that an image needs no tools.

use serde::{Deserialize, Serialize};

use crate::edit::Time;
use crate::{ByteString, Outcome};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileRequest {
    /// Whose permissions apply, and who owns what is made; as in [`Spawn`](crate::job::Spawn).
    pub user: String,
    /// Absolute.
    pub path: ByteString,
    pub op: FileOp,
}

/// The agent answers each with data or [`FileOutput`] messages, of which `Done` is the last. An upload is
/// data from the host, closed by [`UploadEnd`]; a stream that ends without that is abandoned.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileOp {
    /// Sends the content as data.
    Read {
        offset: u64,
        length: Option<u64>,
    },
    /// Takes an upload, and replaces the file in one step. It keeps the old file's owner and mode, unless
    /// `mode` is given. Sends `Written`.
    Write {
        mode: Option<u32>,
        parents: bool,
        condition: Condition,
        size: Option<u64>,
    },
    /// Sends one `Entry`.
    Stat {
        follow: bool,
    },
    /// Sends an `Entry` for each child, by name, down to `depth` levels. It follows no link below `path`.
    List {
        depth: u32,
    },
    MakeDir {
        mode: Option<u32>,
        parents: bool,
    },
    Move {
        to: ByteString,
        replace: bool,
    },
    Remove {
        recursive: bool,
    },
    /// Sends an `Entry` for each file below `path` whose relative path matches, until there are `limit`.
    Glob {
        pattern: String,
        limit: u32,
    },
    /// Sends a `Match` for each line that matches, in the text files at or below `path`, until there are `limit`.
    Grep {
        pattern: String,
        literal: bool,
        ignore_case: bool,
        include: Option<String>,
        limit: u32,
    },
    /// Sends `Watching`, and then a `Change` for each one, until the host drops the stream.
    Watch {
        recursive: bool,
    },
    /// Sends a tar of `path` as data. Its top entry is called `name`.
    Pack {
        name: ByteString,
        follow: bool,
    },
    /// Takes an upload of a tar, and unpacks it into the directory `path`. Files belong to the user, or
    /// with `owners` to whom the tar says. A directory never replaces a file, nor the reverse.
    Unpack {
        owners: bool,
        size: Option<u64>,
    },
    /// Takes an upload, and writes it into the file in place.
    Patch(Patch),
    Set {
        follow: bool,
        new: Attributes,
    },
    Link {
        target: ByteString,
        hard: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Patch {
    /// Without it, the upload is appended.
    pub offset: Option<u64>,
    /// The mode to make a missing file with.
    pub create: Option<u32>,
    pub exclusive: bool,
    pub truncate: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub mtime: Option<Time>,
    pub atime: Option<Time>,
}

/// What the guest knows of a user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Login {
    pub uid: u32,
    pub gid: u32,
    pub name: Option<String>,
    pub home: String,
    pub shell: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    Always,
    Absent,
    Sha256([u8; 32]),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UploadEnd;

#[derive(Debug, Serialize, Deserialize)]
pub enum FileOutput {
    Entry(Entry),
    Match { path: ByteString, line: u64, text: ByteString },
    Written { size: u64, sha256: [u8; 32] },
    Watching,
    Change { path: ByteString, kind: ChangeKind },
    Done(Outcome<()>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Absolute.
    pub path: ByteString,
    /// `st_mode`, with the type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub mtime: Time,
    pub target: Option<ByteString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    Created,
    Modified,
    Removed,
    /// Changes were lost; the path is the one being watched.
    Overflow,
}
