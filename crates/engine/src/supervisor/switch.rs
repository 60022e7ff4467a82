//! Brings everything to rest, so that the supervisor can execute a new build in its own place. If that fails at any
//! point, all goes on as before.

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use marcot_api::{Backend, Code, Error, Result};
use marcot_backend::Machine;
use marcot_backend::agent::lost;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Supervisor;
use super::clients::{Call, Client};
use super::handover::FORMAT;
use super::timeline::Timeline;
use crate::program;

/// How long each thing that is under way gets to finish. New clients wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);

/// Where a switch is going, and what it takes along.
pub(super) struct Switch<'a> {
    pub program: &'a Path,
    pub listener: &'a UnixListener,
    pub parked: Vec<Client>,
}

pub(super) fn busy(why: &str) -> Error {
    Error::new(Code::Busy, why).hint("run `marcot upgrade` again when that has ended, or restart the sandbox")
}

async fn soon<T>(why: &str, work: impl Future<Output = T>) -> Result<T> {
    timeout(PATIENCE, work).await.map_err(|_| busy(why))
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(POLL).await;
    }
}

impl Supervisor {
    pub(super) async fn check_successor(&self, program: &Path) -> Result<()> {
        self.may_switch()?;
        let backend = self.sandbox().record.backend.to_string();
        let words = [
            program::ADOPTS.into(),
            FORMAT.to_string(),
            self.machine()?.agent().version().to_string(),
            backend,
        ];
        let asked = program::ask(
            program,
            words.map(OsString::from).into_iter().chain([self.engine.home.root.clone().into()]),
        )
        .await;
        asked.map(drop).map_err(|error| error.hint("restart the sandbox"))
    }

    fn may_switch(&self) -> Result<()> {
        self.usable()?;
        if self.presence.is_ending() { Err(busy("it is ending")) } else { Ok(()) }
    }

    /// Returns only if it has failed, which it tells the first of the parked clients.
    pub(super) async fn switch(
        self: &Arc<Self>,
        mut switch: Switch<'_>,
        clients: &mut JoinSet<Option<Client>>,
    ) {
        self.parking.send_replace(true);
        self.network.gateway.admit(false);
        let Err(error) = self.quieten(&mut switch, clients).await;
        self.network.gateway.admit(true);
        self.parking.send_replace(false);
        let asker = &mut switch.parked[0];
        asker.call = Call::answer(Err(error), &mut asker.connection.writer);
        for client in switch.parked {
            clients.spawn(self.clone().serve(client));
        }
    }

    async fn quieten(
        &self,
        switch: &mut Switch<'_>,
        clients: &mut JoinSet<Option<Client>>,
    ) -> Result<Infallible> {
        let park = async {
            while let Some(client) = clients.join_next().await {
                switch.parked.extend(client.ok().flatten());
            }
        };
        soon("a copy, a watch, a tunnel or another call is under way", park).await?;
        // Connections that last longer are cut.
        let _ = timeout(PATIENCE, until(|| !self.network.gateway.has_callers())).await;
        let timeline = soon("a capture is under way", self.timeline.lock()).await?;
        self.may_switch()?;
        let machine = self.machine()?;
        let Err(error) = self.hold_still(switch, &*machine, &timeline).await;
        self.jobs.running().iter().for_each(|job| job.let_overflow(false));
        self.let_go(&*machine).await?;
        Err(error)
    }

    async fn hold_still(
        &self,
        switch: &Switch<'_>,
        machine: &dyn Machine,
        timeline: &Timeline,
    ) -> Result<Infallible> {
        soon("its guest does not answer", machine.agent().hold()).await?.map_err(lost)?;
        // No more than a window can still come, and it must leave the channel.
        self.jobs.running().iter().for_each(|job| job.let_overflow(true));
        let mark = machine.agent().mark();
        soon("a call of its guest is under way", until(|| mark.is_passed())).await?;
        if self.sandbox().record.backend == Backend::Vm {
            machine.pause().await?;
        }
        let guest = machine.hand_over().await?;
        // What can be refused is refused before the guest's connections are cut.
        self.may_switch()?;
        switch.parked.iter().try_for_each(|client| client.call.map(|it| self.place_of(it)).map(drop))?;
        self.amend(|_| {})?;
        let link = self.network.gateway.unplug();
        // The connections that were cut enter the log.
        sleep(POLL).await;
        let Err(error) =
            self.may_switch().and_then(|()| self.exec_next(switch, machine, guest, timeline, &link));
        link.map_or(Ok(()), |link| self.network.gateway.replug(link))?;
        Err(error)
    }

    /// Lets a guest that was held for a switch go on.
    pub(super) async fn let_go(&self, machine: &dyn Machine) -> Result<()> {
        machine.agent().release();
        let is_vm = self.sandbox().record.backend == Backend::Vm;
        if is_vm { machine.resume().await } else { Ok(()) }
    }
}
