//! When to try a request again.

use std::time::Duration;

use marcot_api::{Error, Result};

const RETRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 2 } else { 250 });
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// An error, and if it may pass, the least time to wait.
pub struct Failure {
    pub error: Error,
    pub wait: Option<Duration>,
}

impl Failure {
    pub fn passing(error: Error) -> Failure {
        Failure { error, wait: Some(Duration::ZERO) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure { error, wait: None }
    }
}

/// Counts failures in a row, and waits twice as long after each.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Returns when it is time to try again, or with the error if that is pointless.
    pub fn after(&mut self, failure: Failure) -> Result<()> {
        let wait =
            failure.wait.filter(|&wait| wait <= LONGEST_PAUSE && self.0 < RETRIES).ok_or(failure.error)?;
        std::thread::sleep(wait.max(FIRST_PAUSE * (1 << self.0)));
        self.0 += 1;
        Ok(())
    }
}

pub fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt() {
            Ok(done) => return Ok(done),
            Err(failure) => backoff.after(failure)?,
        }
    }
}
