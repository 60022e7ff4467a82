//! The thread that starts a guest and stays with it until it is gone.
//!
//! It has a mount namespace of its own, so the overlay is in nobody else's way and is unmounted on nobody
//! else's time.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use marcot_api::Result;
use rustix::fs::CWD;
use tokio::sync::{oneshot, watch};

use super::cgroup::{self, Cgroups};
use super::files::open_dir;
use super::handover::Kept;
use super::history::Files;
use super::ids::Ids;
use super::layer::Layer;
use super::lower::Directories;
use super::mounts::{self, Staged};
use super::process::{Child, Init};
use super::userns::refused;
use super::{disk, own_mounts};
use crate::cache::Entry;
use crate::{Host, Launch, Start};

/// The key of the pin that keeps the trees under the layer.
pub const PIN: &str = "layer";

/// A guest whose agent is running.
pub struct Parts {
    pub init: Init,
    pub channel: UnixStream,
    pub files: Files,
    pub cgroups: Cgroups,
    pub kept: Kept,
}

/// Sends the guest to `started`, its network to `plugged`, and in the end how it died to `ended`.
pub fn keep(
    host: &Host,
    ids: &'static Ids,
    launch: &Launch,
    started: oneshot::Sender<Result<Parts>>,
    plugged: oneshot::Sender<Result<OwnedFd>>,
    ended: &watch::Sender<Option<String>>,
) {
    match start(host, ids, launch) {
        Ok((parts, child, layer)) => {
            let init = parts.init.clone();
            let unwanted = started.send(Ok(parts)).err();
            if unwanted.is_some() {
                init.kill();
            } else {
                super::empty_trash_later(&launch.dir);
                // The agent is being greeted meanwhile.
                let _ = plugged.send(super::link::plug(&init));
            }
            let words = child.follow(&*launch.console);
            drop(layer);
            ended.send_replace(Some(words));
        }
        Err(error) => drop(started.send(Err(error))),
    }
}

fn start(host: &Host, ids: &'static Ids, launch: &Launch) -> Result<(Parts, Child, (Layer, Staged))> {
    fs_err::create_dir_all(&launch.dir)?;
    cgroup::release(&launch.dir)?;
    // A limit is refused before an earlier layer is discarded.
    if launch.limits.disk.is_some() {
        disk::require(ids)?;
    }
    let cgroups = Cgroups::new(&launch.dir, &launch.limits)?;
    own_mounts().map_err(|errno| refused("make a mount namespace", errno))?;

    // The lease covers the time until the lower trees are pinned.
    let _lease = host.store.begin()?;
    let directories = Directories { host, ids, report: &launch.report };
    let staged = mounts::stage(&directories, launch)?;
    let layer = match launch.start {
        Start::Fresh => Layer::create(&directories, launch)?,
        _ => Layer::reopen(&directories, launch)?,
    };
    match run(&directories, launch, &layer, &staged, cgroups) {
        Ok((parts, child)) => Ok((parts, child, (layer, staged))),
        Err(error) => {
            layer.abandon();
            Err(error)
        }
    }
}

/// The child makes its namespaces and mounts meanwhile, so each step here overlaps one of its own.
fn run(
    directories: &Directories,
    launch: &Launch,
    layer: &Layer,
    staged: &Staged,
    cgroups: Cgroups,
) -> Result<(Parts, Child)> {
    let (store, ids, lower) = (&directories.host.store, Ids::get()?, &layer.lower);
    let place = open_dir(CWD, &layer.path).map_err(std::io::Error::from)?;
    let (mut child, channel) = Child::spawn(ids, launch.limits.memory, place.as_fd())?;
    cgroups.admit(child.init.pid)?;
    let overlay = layer.mount(directories)?;
    mounts::open_the_way(launch, &layer.path)?;
    child.enter_root();
    if launch.start == Start::Fresh {
        store.write(|catalog| catalog.pin(&launch.owner, PIN, &[lower.base.0, lower.tree.0]))?;
    }
    let files = Files::new(store.clone(), ids, overlay, lower.tree, launch.track.as_ref())?;
    child.started()?;
    let locks = lower.entries.iter().chain(&staged.entries).map(Entry::lock).collect();
    let kept = Kept { console: Arc::downgrade(&child.console), locks };
    Ok((Parts { init: child.init.clone(), channel, files, cgroups, kept }, child))
}
