//! The `namespace` backend: a guest on the host's kernel, in namespaces of its own, on an overlay.

mod cgroup;
mod checks;
mod disk;
mod files;
mod guest;
mod handover;
mod history;
mod ids;
mod index;
mod init;
mod keeper;
mod layer;
mod link;
mod lower;
mod mounts;
mod near;
mod parcel;
mod process;
mod program;
mod seccomp;
#[cfg(test)]
mod tests;
mod translate;
mod unpack;
mod userns;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use marcot_api::{Code, Error, Result};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::UnshareFlags;

pub(crate) use self::checks::checks;
pub use self::files::{remove_tree, tree_size};
pub(crate) use self::handover::Handover;
use self::ids::Ids;
pub(crate) use self::layer::remains;
pub use self::near::near;
use crate::{Host, Launch, Machine, Start};

/// How long the kernel gets to finish with what a dead guest held.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn prepare_process() -> Result<()> {
    let ids = Ids::get()?;
    if !userns::has_power(ids) {
        userns::enter(ids)?;
    }
    program::copy_ahead();
    Ok(())
}

pub(crate) async fn launch(host: &Host, launch: Launch) -> Result<Arc<dyn Machine>> {
    if let Start::Machine(_) = launch.start {
        return Err(files_only());
    }
    let ids = Ids::get()?;
    if !userns::has_power(ids) {
        return Err(Error::internal("this process was not prepared for the namespace backend"));
    }
    Ok(Arc::new(guest::Guest::launch(host, ids, launch).await?))
}

/// Frees what a supervisor that is gone may have left of a [`Launch::dir`], other than its layer: cgroups, and
/// layers that it had begun to discard.
pub fn release(dir: &Path) -> Result<()> {
    cgroup::release(dir)?;
    layer::empty_trash(dir)
}

fn files_only() -> Error {
    Error::new(Code::Unsupported, "namespace keeps files only, not memory or processes")
        .hint("use --files, or --backend vm")
}

/// What this leaves when the process ends goes with [`release`] or the next launch.
fn empty_trash_later(dir: &Path) {
    if layer::has_trash(dir) {
        let dir = dir.to_owned();
        std::thread::spawn(move || layer::empty_trash(&dir));
    }
}

/// Gives the calling thread a mount namespace from which nothing reaches the host's. It does not allocate.
fn own_mounts() -> Result<(), Errno> {
    userns::unshare(UnshareFlags::NEWNS)?;
    mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
}

/// The outcome of a C call that returns -1 on failure.
fn checked(status: impl Into<i64>) -> Result<(), Errno> {
    match status.into() {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(()),
    }
}

/// Tries again while `attempt` fails with `passing`, for a bounded time.
fn patiently<T>(passing: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == passing && start.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 8);
            }
            outcome => return outcome,
        }
    }
}

fn unique() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}
