//! Reads what a sandbox has reached, in whatever state it is.

use marcot_api::{Egress, EgressAllowlist, EgressEntry, EgressVerdict, Event, Result, Rules};

use super::logs::POLL;
use crate::io::{Events, Io};
use crate::link::{Session, connect};
use crate::logbook::Tail;
use crate::sandbox::Sandbox;
use crate::wire::{Order, typed};
use crate::{Engine, lifecycle};

/// What is logged, and then the connections that are still open.
async fn so_far(sandbox: &Sandbox, log: &mut Tail<EgressEntry>, events: &Events) -> Vec<EgressEntry> {
    let ask = async {
        let session = Session::start(
            &sandbox.name,
            connect(sandbox).await?,
            Order::OpenConnections,
            Io::step(events).input,
        );
        session.await.ok()?.finish(events).await.and_then(typed::<Vec<EgressEntry>>).ok()
    };
    let mut open = ask.await.unwrap_or_default();
    let mut entries = log.read();
    open.retain(|it| !entries.iter().rev().any(|logged| (logged.time, logged.kind) == (it.time, it.kind)));
    entries.extend(open);
    entries.sort_by_key(|entry| entry.time);
    entries
}

impl Engine {
    pub(super) async fn egress(&self, request: Egress, events: &Events) -> Result<()> {
        let sandbox = self.sandbox(&request.sandbox)?;
        let mut log = Tail::egress(&sandbox.dir);
        let (mut entries, mut tail) = (so_far(&sandbox, &mut log, events).await, request.tail);
        let mut is_live = request.follow;
        loop {
            entries.retain(|entry| !request.denied || entry.verdict == EgressVerdict::Denied);
            let skipped = tail.take().map_or(0, |tail| entries.len().saturating_sub(tail as usize));
            for entry in entries.into_iter().skip(skipped) {
                events.send(Event::Egress(entry)).await?;
            }
            if !is_live {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
            is_live = self.refresh(&sandbox)?.is_some_and(|it| lifecycle::is_live(it.record.state));
            entries = log.read();
        }
    }

    pub(super) async fn allowlist(&self, request: EgressAllowlist, events: &Events) -> Result<Rules> {
        let sandbox = self.sandbox(&request.sandbox)?;
        let entries = so_far(&sandbox, &mut Tail::egress(&sandbox.dir), events).await;
        Ok(Rules { rules: marcot_gateway::needed_rules(&entries, request.denied) })
    }
}
