//! What travels while an operation runs.

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{EgressEntry, FileChange, LifecycleEvent, LogEntry, Signal, Window, text};

/// From the caller to a running operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Input {
    /// A command's stdin, or an upload.
    Data {
        #[serde(rename = "data_base64", with = "text::binary")]
        #[schemars(with = "String")]
        data: Bytes,
    },
    /// The data is complete. A caller that merely goes away ends nothing, and its upload is abandoned.
    End,
    /// The terminal's new size.
    Resize(Window),
    /// For the command's process group. It waits behind unread data; the `signal` operation does not.
    Signal { signal: Signal },
}

/// From a running operation to its caller, before the reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Something that a person should know.
    Notice {
        message: String,
    },
    Progress(Progress),
    /// The command is running.
    Started {
        sandbox: String,
        job: String,
        terminal: bool,
        /// Of its first process, in the guest.
        #[serde(default)]
        pid: Option<u32>,
    },
    /// A command's output. `offset` counts stdout and stderr together.
    Output {
        stream: Stdio,
        offset: u64,
        #[serde(rename = "data_base64", with = "text::binary")]
        #[schemars(with = "String")]
        data: Bytes,
    },
    /// Output that is no longer held, or was cut by `max_output`.
    Gap {
        offset: u64,
        length: u64,
    },
    /// The next bytes of a file or an archive.
    Data {
        #[serde(rename = "data_base64", with = "text::binary")]
        #[schemars(with = "String")]
        data: Bytes,
    },
    /// The watch is in place.
    Watching,
    FileChange(FileChange),
    Log(LogEntry),
    Lifecycle(LifecycleEvent),
    Egress(EgressEntry),
    /// The guest's port has accepted the connection.
    Connected,
    /// No more data will come from it.
    Ended,
    /// The hold is in place.
    Holding {
        hold: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stdio {
    Stdout,
    Stderr,
}

/// How far one of the operation's tasks has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// Names the task, and tells it from others that run beside it.
    pub task: String,
    /// Bytes.
    pub done: u64,
    pub total: Option<u64>,
    pub finished: bool,
}

/// Takes notices and progress from work that has no other dealings with its caller. It never blocks.
#[doc(hidden)]
pub type Reporter = std::sync::Arc<dyn Fn(Event) + Send + Sync>;

/// The reply of an operation that has nothing to tell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Done {}
