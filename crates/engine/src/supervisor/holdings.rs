//! What a live sandbox holds of the things that sandboxes share. Each is a lock, so no crash leaks one.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use marcot_api::Result;
use marcot_backend::handover::Fd;
use marcot_gateway::{Endpoint, Service};
use marcot_model::Lease;
use serde::{Deserialize, Serialize};

use super::{Supervisor, locked};
use crate::io::Events;

#[derive(Default)]
pub(super) struct Holdings {
    volumes: Vec<File>,
    model: Option<Lease>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    volumes: Vec<Fd>,
    model: Option<(PathBuf, Fd)>,
}

impl Holdings {
    pub fn hand_over(&self) -> io::Result<Handover> {
        let model =
            self.model.as_ref().map(|lease| Fd::of(&lease.lock).map(|lock| (lease.socket.clone(), lock)));
        Ok(Handover {
            volumes: self.volumes.iter().map(Fd::of).collect::<Result<_, _>>()?,
            model: model.transpose()?,
        })
    }
}

impl Handover {
    pub fn adopt(self) -> Holdings {
        let model = self.model.map(|(socket, lock)| Lease { socket, lock: lock.take() });
        Holdings { volumes: self.volumes.into_iter().map(Fd::take).collect(), model }
    }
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
            let volumes = engine.lock_volumes(&sandbox)?;
            Ok(Holdings { volumes, model: model.map(|model| models.serve(&model)).transpose()? })
        });
        self.keep_holdings(holdings.await?);
        Ok(())
    }

    pub(super) fn keep_holdings(&self, holdings: Holdings) {
        locked(&self.network.services).extend(holdings.model.iter().map(|lease| Service {
            name: marcot_model::HOST.into(),
            port: 80,
            endpoint: Endpoint::Unix(lease.socket.clone()),
        }));
        *locked(&self.holdings) = holdings;
    }
}
