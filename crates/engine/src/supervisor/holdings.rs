//! What a live sandbox holds of the things that sandboxes share. Each is a lock, so no crash leaks one.

use std::fs::File;

use marcot_api::Result;
use marcot_gateway::{Endpoint, Service};
use marcot_model::Lease;

use super::{Supervisor, locked};
use crate::io::Events;

#[derive(Default)]
pub(super) struct Holdings {
    _volumes: Vec<File>,
    model: Option<Lease>,
}

impl Supervisor {
    /// Takes the sandbox's volumes, and has its model served. They are let go when the sandbox ends.
    pub(super) async fn take_holdings(&self, events: &Events) -> Result<()> {
        let (sandbox, models) = (self.sandbox().clone(), self.engine.models(events));
        let model = sandbox.record.options.model.clone().filter(|_| !self.visiting);
        if sandbox.record.options.mounts.is_empty() && model.is_none() {
            return Ok(());
        }
        let holdings = self.engine.blocking(move |engine| {
            let _volumes = engine.lock_volumes(&sandbox)?;
            Ok(Holdings { _volumes, model: model.map(|model| models.serve(&model)).transpose()? })
        });
        let holdings = holdings.await?;
        locked(&self.network.services).extend(holdings.model.iter().map(|lease| Service {
            name: marcot_model::HOST.into(),
            port: 80,
            endpoint: Endpoint::Unix(lease.socket.clone()),
        }));
        *locked(&self.holdings) = holdings;
        Ok(())
    }
}
