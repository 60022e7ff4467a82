//! Commands. Every command is a job, which outlives the client that started it.

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Create, Error, Signal, Size, Span, Text};

/// What to run, and how.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Command {
    /// The program and its arguments. No shell is involved.
    pub argv: Vec<Text>,
    /// With no `argv`: the guest's bash, or else its sh.
    pub shell: bool,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<Text>,
    pub rlimits: Vec<Rlimit>,
    /// Then the command and all its descendants are killed. Zero is no limit.
    pub timeout: Option<Span>,
    /// Keeps stdin open for `data` input, up to `end`.
    pub stdin: bool,
    /// Runs it on a terminal of this size.
    pub terminal: Option<Window>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// A limit as for `ulimit`. It reads as `NAME=SOFT[:HARD]`, with `unlimited` or `-1` for none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rlimit {
    /// Such as `nofile` or `cpu`.
    pub name: String,
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

impl FromStr for Rlimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Rlimit, Error> {
        let value = |text: &str| match text {
            "unlimited" | "-1" => Some(None),
            _ => text.parse().ok().map(Some),
        };
        let parse = || {
            let (name, values) = text.split_once('=')?;
            let (soft, hard) = values.split_once(':').unwrap_or((values, values));
            Some(Rlimit { name: name.to_ascii_lowercase(), soft: value(soft)?, hard: value(hard)? })
        };
        parse().ok_or_else(|| Error::invalid(format!("`{text}` is not a limit, such as nofile=1024:4096")))
    }
}

/// How output reaches the caller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Delivery {
    /// In the reply, and not as `output` events.
    pub collect: bool,
    /// Keeps only the head and the tail of each stream, this much together. Default with `collect`: 16 MiB.
    pub max_output: Option<Size>,
}

/// Runs a command in a sandbox, and records a node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub sandbox: String,
    pub command: Command,
    /// Names the job. The same id never runs twice: a repeated request gets the first one's result.
    pub id: Option<String>,
    /// Replies as soon as it has started.
    #[serde(default)]
    pub detach: bool,
    #[serde(default)]
    pub output: Delivery,
}

/// Makes a sandbox and runs the image's entrypoint in it, with `command.argv` in place of its CMD.
/// Unless it is named or detached, the sandbox is removed afterwards, even if the caller dies.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub create: Create,
    #[serde(default)]
    pub command: Command,
    #[serde(default)]
    pub detach: bool,
    /// Removes it when the command ends, even if it is named or detached.
    #[serde(default)]
    pub remove: bool,
    #[serde(default)]
    pub output: Delivery,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecResult {
    pub sandbox: String,
    pub job: String,
    /// 128+N after signal N, and 124 after a timeout. Null while a detached command runs.
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub timed_out: bool,
    pub out_of_memory: bool,
    pub duration: Span,
    pub stdout: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    pub stderr: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    /// Whether output is missing, and how many bytes.
    pub truncated: bool,
    pub lost_bytes: u64,
    /// The node that it made. Null if history is off or manual, or the capture failed.
    pub node: Option<String>,
    pub capture_error: Option<Error>,
    /// How long it took to record the node.
    pub capture_time: Span,
}

/// Sends a job's output from `offset` on, takes its input, and replies when it has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    pub sandbox: String,
    pub job: String,
    #[serde(default)]
    pub offset: u64,
    #[serde(default)]
    pub output: Delivery,
}

/// Signals a job's process group. KILL reaches every descendant.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    pub sandbox: String,
    pub job: String,
    pub signal: Signal,
}

/// Gives a running job input, without attaching to it. It waits while the job's stdin is full.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    pub sandbox: String,
    pub job: String,
    /// For its stdin.
    #[serde(default)]
    pub data: Text,
    /// Closes its stdin after that.
    #[serde(default)]
    pub end: bool,
    /// Its terminal's new size.
    pub resize: Option<Window>,
}

/// Lets go of an ended job's output, which is otherwise kept for an hour. Its id stays taken.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acknowledge {
    pub sandbox: String,
    pub job: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    Running,
    Exited,
    /// Cut off by a crash or a restore, with no exit status.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobInfo {
    pub id: String,
    pub command: Vec<String>,
    /// Of its first process, in the guest, while it runs.
    #[serde(default)]
    pub pid: Option<u32>,
    pub state: JobState,
    pub started: Timestamp,
    pub exit_code: Option<u8>,
    pub timed_out: bool,
    pub node: Option<String>,
    /// How much it has written.
    pub output_bytes: u64,
    pub terminal: bool,
    pub stdin: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobList {
    pub jobs: Vec<JobInfo>,
}
