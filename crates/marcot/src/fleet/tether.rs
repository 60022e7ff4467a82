//! Ties a sandbox to this process, by a hold in its station. A marcot whose sandbox has gone ends by itself, so a
//! client that dies leaves nothing that it had not made to stay.

use std::time::Duration;

use futures_util::future::BoxFuture;
use marcot_api::{Code, Detach, Done, Hold, Inspect, Result, SandboxInfo};
use marcot_engine::Io;
use tokio::time::sleep;

use super::Fleet;
use super::note::Note;
use super::stations::Visit;
use crate::Call;

const POLL: Duration = Duration::from_millis(500);

pub(super) struct Tether {
    pub id: String,
    call: Call<Done>,
}

async fn take_up(visit: &Visit, id: Option<String>) -> Result<Tether> {
    let (call, id) = visit.client.take_hold(Hold { linger: true, id }).await?;
    Ok(Tether { id, call })
}

impl Fleet {
    pub(super) async fn tether(&self, visit: &Visit) -> Result<Tether> {
        take_up(visit, None).await
    }

    /// Makes a sandbox that was made on a tether stay: for good, or for as long as the caller's hold.
    pub(super) async fn keep(
        &self,
        visit: &mut Visit,
        info: SandboxInfo,
        tether: Tether,
    ) -> Result<SandboxInfo> {
        visit.note.life = Some(visit.station.life.clone());
        if visit.note.hold.is_none() {
            visit.client.send(Detach { sandbox: info.name.clone() }).await?;
        }
        let info = self.record(visit, info).await?;
        if let Some(hold) = visit.note.hold.clone() {
            self.memory(&visit.station, |it| it.holds = true);
            tokio::spawn(self.clone().hold_up(visit.clone(), hold, tether));
        }
        Ok(info)
    }

    pub(super) async fn detach(&self, name: &str, io: &Io) -> Result<()> {
        let mut visit = self.require(name, io).await?;
        visit.client.send(Detach { sandbox: name.into() }).await?;
        visit.note.hold = None;
        let info = visit.client.send(Inspect { sandbox: name.into() }).await?;
        self.record(&mut visit, info).await.map(drop)
    }

    /// Keeps a tether up while the caller's hold lasts, and then removes the station.
    fn hold_up(self, visit: Visit, hold: String, tether: Tether) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let ended = async {
                while self.engine.require_hold(&hold).is_ok() {
                    sleep(POLL).await;
                }
            };
            tokio::select! {
                () = self.mend(&visit, tether) => return,
                () = ended => {}
            }
            // It may have been detached, or replaced. If this fails, the station still ends with its tether.
            if let Ok(Some(station)) = self.find(&visit.station.name).await
                && station.id == visit.station.id
                && Note::of(&station).is_ok_and(|note| note.hold.is_some())
            {
                let remove = marcot_api::Remove { sandbox: station.name.clone(), force: true, purge: false };
                let _ = self.remove(station, remove, &Io::pair().0).await;
            }
        })
    }

    /// Takes a tether up again whenever it breaks. It returns when the sandbox is gone, or has another.
    async fn mend(&self, first: &Visit, mut tether: Tether) {
        let Visit { station, .. } = first;
        loop {
            while tether.call.event().await.is_some() {}
            sleep(POLL).await;
            self.forget(&station.name);
            // A sandbox that comes back here gets a new tether.
            let visit = match self.reach(&station.name, &Io::pair().0).await {
                Ok(Some(it)) if it.station.life == station.life && it.note.hold.is_some() => it,
                Err(error) if matches!(error.code, Code::Network | Code::Interrupted | Code::Timeout) => {
                    continue;
                }
                _ => return,
            };
            match take_up(&visit, Some(tether.id.clone())).await {
                Ok(again) => tether = again,
                Err(error) if error.code == Code::NotFound => return,
                Err(_) => {}
            }
        }
    }
}
