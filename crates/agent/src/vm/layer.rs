//! The writable layer's journal: captures, restores, and the count of changes.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use marcot_capture::{Journal, Tracker};
use marcot_protocol::edit::{self, StreamSink};
use marcot_protocol::mux::{Receiver, Sender};
use marcot_protocol::{Cause, Failure, Outcome, Track};
use tokio::io::Interest;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;

use super::Root;
use crate::failure::{Context, tolerate};
use crate::tasks::{self, blocking};

/// How long events gather before they are drained.
const GATHER: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Layer {
    tracked: Arc<Mutex<Option<Tracked>>>,
    /// It never goes down, also when a new tracker starts to count.
    changes: watch::Sender<u64>,
    drainer: Cell<Option<JoinHandle<()>>>,
}

struct Tracked {
    tracker: Tracker,
    /// The count of changes when it started.
    base: u64,
    changes: watch::Sender<u64>,
}

impl Tracked {
    fn drain(&mut self) -> io::Result<()> {
        let count = self.base + self.tracker.poll()?;
        self.changes.send_if_modified(|old| std::mem::replace(old, count) != count);
        Ok(())
    }
}

fn untracked() -> Failure {
    Failure::new(Cause::Invalid, "this sandbox keeps no change journal")
}

impl Layer {
    pub async fn track(&'static self, root: &Root, track: Track) -> Outcome<()> {
        marcot_capture::check_patterns(&track.ignore).map_err(|fault| Failure::new(Cause::Invalid, fault))?;
        let what = "starting the change journal";
        let share = |fd: &OwnedFd| fd.try_clone().context(what);
        let layer = marcot_capture::Layer {
            merged: share(&root.merged)?,
            upper: share(&root.upper)?,
            work: share(&root.work)?,
            user_xattr: false,
            journal: Journal::Fanotify,
        };
        let mut tracked = self.tracked.lock().await;
        if let Some(drainer) = self.drainer.take() {
            drainer.abort();
        }
        *tracked = None;
        let tracker = blocking(move || Tracker::start(layer, &track).context(what)).await?;
        let events = tracker.as_fd().try_clone_to_owned().context(what)?;
        self.drainer
            .set(Some(tokio::task::spawn_local(async { tolerate(self.keep_draining(events).await) })));
        *tracked = Some(Tracked { tracker, base: *self.changes.borrow(), changes: self.changes.clone() });
        Ok(())
    }

    /// Keeps the kernel's queue from overflowing. Without events it does not wake.
    async fn keep_draining(&self, mut events: OwnedFd) -> Outcome<()> {
        let what = "reading the change journal";
        loop {
            // It is watched only up to the first event, or each of them would wake the agent.
            let watched = tasks::watch(events, Interest::READABLE).context(what)?;
            drop(watched.readable().await.context(what)?);
            events = watched.into_inner();
            tokio::time::sleep(GATHER).await;
            tolerate(self.with(move |tracked| tracked.drain().context(what)).await);
        }
    }

    async fn with(&self, work: impl FnOnce(&mut Tracked) -> Outcome<()> + Send + 'static) -> Outcome<()> {
        let mut tracked = self.tracked.clone().lock_owned().await;
        blocking(move || work(tracked.as_mut().ok_or_else(untracked)?)).await
    }

    /// Sends the edits and their end. If `ready` is a failure, that is all that it sends.
    pub async fn capture(&self, ready: Outcome<()>, everything: bool, mut to: Sender) {
        let mut tracked = self.tracked.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || {
            let mut sink = StreamSink(&mut to);
            let outcome = ready.and_then(|()| {
                let tracked = tracked.as_mut().ok_or_else(untracked)?;
                let captured = tracked.tracker.capture(everything, &mut sink);
                // The capture has taken events from the queue, which nothing else would count.
                captured.and(tracked.drain()).context("capturing the files")
            });
            let _ = sink.finish(outcome);
        });
    }

    pub async fn apply(&self, mut from: Receiver) -> Outcome<()> {
        self.with(move |tracked| {
            let what = "restoring the files";
            let mut applier = tracked.tracker.applier();
            edit::receive(&mut from, &mut applier).context(what)??;
            applier.finish().and_then(|()| tracked.drain()).context(what)
        })
        .await
    }

    /// Answers once the count of changes is above `after`, unless the host loses interest first.
    pub async fn activity(&self, after: u64, mut to: Sender) {
        let mut changes = self.changes.subscribe();
        let count = tokio::select! {
            count = changes.wait_for(|&count| count > after) => count.map(|count| *count).map_err(|_| untracked()),
            () = to.closed() => return,
        };
        let _ = to.send(&count).await;
    }
}
