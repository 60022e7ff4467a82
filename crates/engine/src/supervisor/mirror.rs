//! Pushes the head to the sandbox's remote whenever it moves.

use std::sync::Arc;
use std::time::Duration;

use marcot_api::{LifecycleKind, Push, Result};

use super::Supervisor;

const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// How long the last push may hold up the end of a sandbox.
const LAST_PUSH: Duration = Duration::from_secs(60);

impl Supervisor {
    async fn push_head(&self) -> Result<()> {
        let mut pushed = self.pushed.lock().await;
        let (name, head, remote) = {
            let sandbox = self.sandbox();
            (sandbox.name.clone(), sandbox.head, sandbox.record.options.remote.clone())
        };
        let Some(remote) = remote.filter(|remote| pushed.as_ref() != Some(&(remote.clone(), head))) else {
            return Ok(());
        };
        let request = Push { remote: remote.clone(), references: vec![name], ..Push::default() };
        let sent = self.engine.blocking(move |engine| engine.push(&request, Arc::new(|_| {}))).await;
        sent.map_err(|error| error.context(format_args!("the history did not reach {remote}")))?;
        *pushed = Some((remote, head));
        Ok(())
    }

    pub(super) async fn mirror(self: Arc<Self>) {
        let mut pause = RETRY.0;
        loop {
            match self.push_head().await {
                Ok(()) => {
                    pause = RETRY.0;
                    self.unpushed.notified().await;
                }
                Err(error) => {
                    self.log.event(LifecycleKind::Warning, error.message);
                    tokio::time::sleep(pause).await;
                    pause = (pause * 2).min(RETRY.1);
                }
            }
        }
    }

    pub(super) async fn push_last(&self) -> Result<()> {
        let late = |_| {
            marcot_api::Error::new(marcot_api::Code::Timeout, "the last nodes have not reached the remote")
        };
        tokio::time::timeout(LAST_PUSH, self.push_head()).await.map_err(late)?
    }
}
