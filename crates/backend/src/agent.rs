//! The agent as the host sees it: its program, and plain calls to it.

use std::io;

use marcot_api::{Code, Error, Result};
use marcot_protocol::mux::Mux;
use marcot_protocol::{Cause, Failure, Outcome, Request};
use serde::de::DeserializeOwned;

/// The static program that is PID 1 in every guest.
pub static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// The most of a guest's message that is shown.
const MESSAGE_LIMIT: usize = 4096;

/// Sends a request whose answer is one message.
pub async fn call<T: DeserializeOwned>(agent: &Mux, request: &Request) -> Result<T> {
    let mut stream = agent.open(request).await.map_err(lost)?;
    stream.rx.message::<Outcome<T>>().await.map_err(lost)?.map_err(refused)
}

/// The error for a failure of the channel.
pub fn lost(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::InvalidData => {
            Error::new(Code::GuestFailed, format!("lost the guest: {error}"))
                .hint("`marcot logs` shows its last words")
        }
        _ => error.into(),
    }
}

/// The error for what the agent could not do.
pub fn refused(failure: Failure) -> Error {
    let (code, hint) = match failure.cause {
        Cause::System => {
            match failure.errno.map(|errno| Code::of(io::Error::from_raw_os_error(errno).kind())) {
                Some(Code::NoSpace) => {
                    (Code::NoSpace, Some("remove files in the sandbox, or give it a larger --disk"))
                }
                code => (code.unwrap_or(Code::Io), None),
            }
        }
        Cause::Invalid => (Code::InvalidArgument, None),
        Cause::NoSuchProgram => (Code::CommandNotFound, Some("for a line of shell, use: sh -c '…'")),
        Cause::NoInterpreter => (Code::CommandNotFound, Some("install it, or undo what removed it")),
        Cause::NotExecutable => (Code::NotExecutable, None),
        Cause::NoSuchDirectory => (Code::NotFound, Some("make it first, or choose another with -w")),
        Cause::NoSuchUser => (Code::NotFound, Some("name an account of the image, or give a number")),
        Cause::NoSuchJob => (Code::NotFound, Some("`marcot jobs` lists them")),
        Cause::Condition => (Code::Conflict, None),
    };
    let mut error = Error::new(code, failure.message.chars().take(MESSAGE_LIMIT).collect::<String>());
    (error.errno, error.hint) = (failure.errno, hint.map(String::from));
    error
}
