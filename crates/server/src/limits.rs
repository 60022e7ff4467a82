//! How much callers may ask for. Past a limit they are refused, and never queued.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use marcot::api::{Code, Error, Result, Size};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone, Copy)]
pub struct Limits {
    /// Of one request or message.
    pub request: Size,
    /// Of all the data that one call takes in.
    pub upload: Size,
    /// How many calls may run at once.
    pub calls: u32,
    /// How many may start in a second.
    pub rate: u32,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { request: Size(64 << 20), upload: Size(64 << 30), calls: 1024, rate: 5000 }
    }
}

pub fn exceeded(message: String, remedy: &str, option: &str) -> Error {
    Error::new(Code::LimitExceeded, message).hint(format!("{remedy}, or raise `marcot serve {option}`"))
}

impl Limits {
    pub(crate) fn request_bytes(&self) -> usize {
        self.request.0.try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn request_too_large(&self) -> Error {
        let message = format!("the request is larger than this server's limit of {}", self.request);
        exceeded(message, "send data as input, in pieces", "--max-request")
    }

    pub(crate) fn upload_too_large(&self) -> Error {
        let message = format!("the data is larger than this server's limit of {}", self.upload);
        exceeded(message, "send less", "--max-upload")
    }
}

/// Admits calls.
pub struct Gate {
    limits: Limits,
    places: Arc<Semaphore>,
    /// How many calls could start at that moment. It fills at the rate, up to one second's worth.
    allowance: Mutex<(f64, Instant)>,
}

pub type Place = OwnedSemaphorePermit;

impl Gate {
    pub fn new(limits: Limits) -> Gate {
        let allowance = Mutex::new((limits.rate.into(), Instant::now()));
        Gate { limits, places: Semaphore::new(limits.calls as usize).into(), allowance }
    }

    pub fn admit(&self) -> Result<Place> {
        self.admit_at(Instant::now())
    }

    fn admit_at(&self, now: Instant) -> Result<Place> {
        let Limits { calls, rate, .. } = self.limits;
        let place = self.places.clone().try_acquire_owned().map_err(|_| {
            let message = format!("this server runs at most {calls} calls at once");
            exceeded(message, "try again when one has ended", "--max-calls")
        })?;
        let (left, then) = &mut *self.allowance.lock().expect("nothing panics with it");
        let gained = now.saturating_duration_since(*then).as_secs_f64() * f64::from(rate);
        (*left, *then) = ((*left + gained).min(rate.into()), now.max(*then));
        if *left < 1.0 {
            let message = format!("this server starts at most {rate} calls a second");
            return Err(exceeded(message, "try again in a second", "--max-rate"));
        }
        *left -= 1.0;
        Ok(place)
    }

    pub fn running(&self) -> usize {
        self.limits.calls as usize - self.places.available_permits()
    }

    /// Admits no more, and waits until no call runs.
    pub async fn drained(&self) {
        drop(self.places.acquire_many(self.limits.calls).await);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_rate_allows_one_seconds_burst_however_long_it_was_idle() {
        let gate = Gate::new(Limits { rate: 4, ..Limits::default() });
        let start = Instant::now();
        let admitted = |millis| {
            let now = start + Duration::from_millis(millis);
            std::iter::from_fn(|| gate.admit_at(now).ok()).count()
        };
        assert_eq!([0, 0, 600, 60_000].map(admitted), [4, 0, 2, 4]);
    }
}
