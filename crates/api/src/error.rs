//! The one error that users see.

use std::{fmt, io};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of failure it was. Codes are stable; messages are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is malformed or contradicts itself.
    InvalidArgument,
    /// No such sandbox, node, image, job, user or file.
    NotFound,
    /// The name or file is taken.
    AlreadyExists,
    /// A prefix matches more than one id.
    Ambiguous,
    /// The sandbox's state does not allow it.
    InvalidState,
    /// A foreground command is running, or the thing is in use.
    Busy,
    /// A stated condition does not hold, a job id belongs to another command, or two changes collide.
    Conflict,
    /// The command's program does not exist.
    CommandNotFound,
    /// The command's program cannot be executed.
    NotExecutable,
    /// The system refused access.
    PermissionDenied,
    /// A registry refused the credentials, or wants some.
    Unauthorized,
    /// A server could not be reached, or failed.
    Network,
    /// Data is damaged, cut off, or does not match its digest.
    Corrupt,
    /// This host, backend or version cannot do it.
    Unsupported,
    /// A program or file that marcot needs is not installed.
    MissingDependency,
    /// A disk is full.
    NoSpace,
    /// The sandbox, or the one that made the node, is in quarantine.
    Quarantined,
    /// A cap or a stated limit would be passed.
    LimitExceeded,
    /// It took too long.
    Timeout,
    /// The guest did not boot, died, or broke the protocol.
    GuestFailed,
    /// The command was cut off, and its end is not known.
    Interrupted,
    /// Another failure of a system call; see `errno`.
    Io,
    /// A fault in marcot.
    Internal,
    /// A command of a build did not succeed.
    StepFailed,
}

/// Whether the command of a failed operation ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Started {
    Yes,
    No,
    Unknown,
}

/// A failure: its cause, and where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// What to do about it.
    pub hint: Option<String>,
    /// For operations that run a command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<Started>,
    /// Linux's number for the failure of a system call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
    /// The paths that conflict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Error {
        Error { code, message: message.into(), hint: None, started: None, errno: None, paths: Vec::new() }
    }

    pub fn invalid(message: impl Into<String>) -> Error {
        Error::new(Code::InvalidArgument, message)
    }

    /// A fault in marcot itself.
    pub fn internal(cause: impl fmt::Display) -> Error {
        Error::new(Code::Internal, cause.to_string()).hint("this is a fault in marcot; please report it")
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Error {
        self.hint = Some(hint.into());
        self
    }

    /// Says whether the command ran, unless that has been said.
    pub fn started(mut self, started: Started) -> Error {
        self.started.get_or_insert(started);
        self
    }

    /// Puts what was being done in front of the message.
    pub fn context(mut self, doing: impl fmt::Display) -> Error {
        self.message = format!("{doing}: {}", self.message);
        self
    }
}

impl Code {
    /// The code for the failure of a system call.
    pub fn of(kind: io::ErrorKind) -> Code {
        use io::ErrorKind::*;
        match kind {
            NotFound => Code::NotFound,
            AlreadyExists => Code::AlreadyExists,
            PermissionDenied | ReadOnlyFilesystem => Code::PermissionDenied,
            StorageFull | QuotaExceeded => Code::NoSpace,
            TimedOut => Code::Timeout,
            Unsupported => Code::Unsupported,
            ArgumentListTooLong => Code::LimitExceeded,
            _ => Code::Io,
        }
    }
}

/// An [`Error`] that travelled inside an `io::Error` comes out as it went in.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        error.downcast().unwrap_or_else(|error| {
            let converted = Error {
                errno: error.raw_os_error(),
                ..Error::new(Code::of(error.kind()), error.to_string())
            };
            match converted.code {
                Code::NoSpace => {
                    converted.hint("free some space; `marcot df` and `marcot gc` help with marcot's")
                }
                _ => converted,
            }
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        io::Error::other(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
