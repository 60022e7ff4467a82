//! A running guest on its way to the next program.

use std::fs::File;
use std::io::{self, PipeReader};
use std::sync::{Arc, Weak};

use marcot_api::{Error, Result};
use marcot_protocol::Track;
use marcot_store::TreeId;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use super::cgroup::Cgroups;
use super::guest::{Guest, Life};
use super::history::Files;
use super::ids::Ids;
use super::layer::Overlay;
use super::process::Init;
use super::userns;
use crate::Host;
use crate::handover::{Adoption, Fd};

/// What the guest's thread holds until the guest is gone.
pub struct Kept {
    pub console: Weak<PipeReader>,
    /// Of the cache's entries that the guest has mounted.
    pub locks: Vec<Weak<File>>,
}

#[derive(Serialize, Deserialize)]
pub struct Handover {
    ids: Ids,
    pid: i32,
    pidfd: Fd,
    console: Fd,
    locks: Vec<Fd>,
    /// The merged, the upper and the work directory. They keep the overlay, whose mount namespace ends.
    overlay: [Fd; 3],
    lower: TreeId,
    cgroups: Value,
    bounded: bool,
}

impl Handover {
    pub(super) fn new(life: &Life, files: &Files, cgroups: &Cgroups, bounded: bool) -> Result<Handover> {
        let Overlay { merged, upper, work } = &files.overlay;
        Ok(Handover {
            ids: Ids::get()?.clone(),
            pid: life.init.pid.as_raw_nonzero().get(),
            pidfd: Fd::of(&life.init)?,
            console: Fd::of_thread(&life.kept.console)?,
            locks: life.kept.locks.iter().map(Fd::of_thread).collect::<Result<_>>()?,
            overlay: [Fd::of(merged)?, Fd::of(upper)?, Fd::of(work)?],
            lower: files.lower,
            cgroups: serde_json::to_value(cgroups).map_err(Error::internal)?,
            bounded,
        })
    }

    pub(crate) fn lend_power(&self, lend: bool) -> Result<()> {
        match self.ids.privileged {
            true => Ok(()),
            false => userns::lend_power(lend).map_err(|errno| userns::refused("keep capabilities", errno)),
        }
    }

    pub(crate) fn adopt(self, host: &Host, adoption: Adoption) -> Result<Guest> {
        let ids = Ids::inherit(self.ids)?;
        let pid = Pid::from_raw(self.pid).ok_or_else(|| io::Error::from(io::ErrorKind::InvalidData))?;
        let init = Init::new(pid, self.pidfd.0);
        let [merged, upper, work] = self.overlay.map(|fd| fd.0);
        let track = adoption.track.clone().map(|track| Track { captured: false, ..track });
        let files =
            Files::new(host.store.clone(), ids, Overlay { merged, upper, work }, self.lower, track.as_ref())?;
        let cgroups = Cgroups::inherit(&adoption.dir, self.cgroups)?;

        let pipe = Arc::new(self.console.take::<PipeReader>());
        let locks: Vec<Arc<File>> = self.locks.into_iter().map(|lock| Arc::new(lock.take())).collect();
        let kept = Kept { console: Arc::downgrade(&pipe), locks: locks.iter().map(Arc::downgrade).collect() };
        let ((end, ended), followed, console) =
            (watch::channel(None), init.clone(), adoption.console.clone());
        std::thread::Builder::new().name("guest".into()).spawn(move || {
            let words = followed.follow(&pipe, &*console);
            drop(locks);
            end.send_replace(Some(words));
        })?;
        Guest::adopt(host, Life { init, ended, kept }, files, cgroups, self.bounded, adoption)
    }
}
