//! A supervisor's two parts in a quarantine: ending a live sandbox, and capturing a stopped one's evidence.

use std::sync::Arc;
use std::time::Duration;

use marcot_api::{LifecycleKind, NodeKind, Result};
use marcot_protocol::Request;
use tokio::time::timeout;

use super::Supervisor;
use super::ending::Ending;
use super::timeline::{Depth, Note};
use crate::io::Events;

/// A guest that does not stand still or give up its state in this time is killed without.
const PATIENCE: Duration = Duration::from_secs(30);

impl Supervisor {
    pub(super) async fn quarantine(self: &Arc<Self>, reason: String, events: &Events) -> Result<()> {
        let marked = self.amend(|record| record.mark_quarantine(reason.clone()));
        // Nothing may get out while the disk or a hostile guest is waited for.
        self.network.gateway.cut();
        self.secrets.cut();
        self.log.event(LifecycleKind::Quarantined, reason);
        let (synced, _) = tokio::join!(
            self.engine.blocking(|engine| engine.store()?.sync()),
            timeout(PATIENCE, self.freeze_for_good())
        );
        self.end_for(Ending::Kill, events).await?;
        marked.and(synced)
    }

    /// Where memory is kept, it goes into a node, which can be forked for a closer look after the release.
    async fn freeze_for_good(&self) -> Result<()> {
        if self.state() == marcot_api::State::Paused {
            self.resume().await?;
        }
        self.ask::<()>(&Request::Freeze).await?;
        if self.keeps_machine() {
            let message = Some("quarantined".into());
            let note = Note { depth: Depth::Last, message, ..Note::of(NodeKind::Snapshot) };
            self.record(&mut *self.timeline.lock().await, note).await?;
        }
        Ok(())
    }

    /// In a visit, in which nothing but the agent runs.
    pub(super) async fn capture_evidence(&self) -> Result<()> {
        let message = self.sandbox().record.quarantine.as_ref().map(|it| it.reason.clone());
        let note = Note { depth: Depth::Files, message, ..Note::of(NodeKind::Evidence) };
        self.record(&mut *self.timeline.lock().await, note).await.map(drop)
    }
}
