//! Turns the errors of system calls into failures that name what failed.

use std::fmt::Display;
use std::io::{self, Write};

use marcot_protocol::{Failure, Outcome};

pub trait Context<T> {
    fn context(self, what: impl Display) -> Outcome<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Outcome<T> {
        self.map_err(|error| Failure::io(what, error))
    }
}

/// The result of a C function that returns -1 when it fails.
pub fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Prints to the console. Unlike `eprintln`, it does not panic if nobody listens.
pub fn log(message: impl Display) {
    let _ = io::stderr().write_all(format!("marcot-agent: {message}\n").as_bytes());
}

/// Logs a failure that the guest can live with.
pub fn tolerate<T>(outcome: Outcome<T>) {
    if let Err(failure) = outcome {
        log(failure);
    }
}
