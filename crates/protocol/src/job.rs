//! Commands in the guest.

use serde::{Deserialize, Serialize};

use crate::ByteString;

/// Chosen by the host, and never used twice in a guest.
pub type JobId = String;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spawn {
    pub id: JobId,
    /// The first is looked up in the `PATH` of `env`.
    pub argv: Vec<ByteString>,
    /// The whole environment, but that the agent adds `HOME` from the user's account if it is missing.
    pub env: Vec<(String, ByteString)>,
    /// `name`, `uid`, or either with `:group` or `:gid`. Empty means root.
    pub user: String,
    pub dir: ByteString,
    /// Without it, and without a terminal, the command reads end of input.
    pub stdin: bool,
    /// Gives the command a terminal, whose output all counts as stdout.
    pub terminal: Option<Window>,
    pub rlimits: Vec<Rlimit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rlimit {
    /// As in `RLIMIT_NOFILE`, in lower case and without the prefix.
    pub name: String,
    /// `None` is no limit.
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobInput {
    /// Closes stdin, after all that was sent before.
    End,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum JobOutput {
    /// The offset, over stdout and stderr together, of the output that follows.
    From(u64),
    /// The first process has ended, and all that was written before then has been sent.
    Exited(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    /// Killed by the kernel for want of memory.
    OutOfMemory,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSummary {
    pub id: JobId,
    pub argv: Vec<ByteString>,
    pub terminal: bool,
    pub stdin: bool,
}
