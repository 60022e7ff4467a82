//! A task that ends with its handle.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use tokio::task::AbortHandle;

use crate::lock;

/// Dropping it closes its sockets there and then, so a port is free at once.
pub(crate) struct Task(AbortHandle, Arc<Mutex<Option<Work>>>);

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Task {
        let slot = Arc::new(Mutex::new(Some(Box::pin(work) as Work)));
        let own = slot.clone();
        let poll = poll_fn(move |cx| lock(&own).as_mut().map_or(Poll::Ready(()), |it| it.as_mut().poll(cx)));
        Task(tokio::spawn(poll).abort_handle(), slot)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
        drop(self.1.try_lock().map(|mut work| work.take()));
    }
}
