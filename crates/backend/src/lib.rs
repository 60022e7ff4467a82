//! Runs a guest, in a microVM or in namespaces, behind one trait.

pub mod agent;
pub mod cache;
pub mod handover;
pub mod mounts;
pub mod namespace;
pub mod vm;

use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use marcot_api::{Backend, Check, Error, Reporter, Result};
use marcot_protocol::mux::Mux;
use marcot_protocol::{Setup, Track, Usage};
use marcot_store::{Batch, Hash, Store, TreeId};

use crate::cache::Cache;

/// What all guests under one home share.
#[derive(Clone)]
pub struct Host {
    pub store: Store,
    pub cache: Cache,
    /// Where guest kernels are installed.
    pub kernels: PathBuf,
}

/// `None` is the backend's default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub cpus: Option<f64>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    pub pids: Option<u32>,
}

/// What a guest starts from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// [`Launch::tree`], under an empty writable layer. An earlier layer is discarded.
    Fresh,
    /// The writable layer that an earlier guest left in [`Launch::dir`], over what it lay on then.
    Layer,
    /// Saved machine state, whose files are [`Launch::tree`]. An earlier guest of this sandbox may still be
    /// running, and is then dropped once this one is up.
    Machine(Hash),
}

/// Takes what the guest's kernel and agent print.
pub type Console = Arc<dyn Fn(&[u8]) + Send + Sync>;

pub struct Launch {
    /// This sandbox's own directory for the backend, which outlives the guest.
    pub dir: PathBuf,
    /// Owns the pins that keep what the guest and its layer need in the store.
    pub owner: String,
    /// The image's tree, which many guests share.
    pub image: TreeId,
    pub tree: TreeId,
    pub start: Start,
    pub limits: Limits,
    pub mounts: mounts::Mounts,
    /// `None` keeps no change journal.
    pub track: Option<Track>,
    /// The backend fills in the clock, the entropy, `restored` and `mounts`.
    pub setup: Setup,
    pub console: Console,
    pub report: Reporter,
}

/// How a capture is taken.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// The tree that the last capture or apply ended with, or that the guest started with.
    pub previous: TreeId,
    /// `previous` cannot be built on, since the last capture was lost.
    pub everything: bool,
    /// Freezes the workloads first, and leaves them frozen.
    pub freeze: bool,
}

/// What is left of a writable layer when no guest runs on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remains {
    /// Every write that the guest made.
    Whole,
    /// It can be mounted, but lacks what the guest had not yet written out.
    Behind,
    Nothing,
}

/// The host's end of the guest's network device.
pub enum Link {
    /// Each read or write is one frame, behind a virtio-net header.
    Frames(std::os::fd::OwnedFd),
    /// Each frame has its length before it, in four bytes.
    Stream(std::os::unix::net::UnixStream),
}

/// A running guest. Dropping it kills the guest, and so does the death of this process.
#[async_trait]
pub trait Machine: Send + Sync {
    /// The channel to the agent.
    fn agent(&self) -> &Mux;

    /// The socket that [`Machine::agent`] is driven on. It is open until that is closed.
    fn channel(&self) -> RawFd;

    /// Waits for the next link to the guest's network: one at its start, and another whenever it has moved to
    /// a new QEMU.
    async fn link(&self) -> Result<Link>;

    /// Puts the guest's files into the store.
    async fn capture(&self, batch: &Batch, how: Capture) -> Result<TreeId>;

    /// Changes the guest's files from `from`, which was just captured, to `to`.
    async fn apply(&self, from: TreeId, to: TreeId) -> Result<()>;

    /// Waits until the journal's count of changes is above `after`, and returns it. It can be cancelled.
    async fn activity(&self, after: u64) -> Result<u64>;

    /// Saves memory, devices and disk. The workloads are frozen, and stay so. `batch` may never be committed.
    async fn checkpoint(&self, batch: &Batch) -> Result<Hash>;

    /// Uses a quiet moment, just after a checkpoint was committed, to keep later ones cheap. Streams live on.
    async fn tidy(&self) -> Result<()>;

    /// Stops the guest from running at all. The agent may not answer until [`Machine::resume`].
    async fn pause(&self) -> Result<()>;

    async fn resume(&self) -> Result<()>;

    /// Keeps the guest off the CPU if it has no workload, while its clock runs on. That ends when this is cancelled,
    /// or with the next call that needs the guest. No long call may be under way.
    async fn doze(&self) {
        std::future::pending().await
    }

    async fn usage(&self) -> Result<Usage>;

    /// The private memory of the host's processes that run the guest, apart from this one.
    fn overhead(&self) -> u64;

    /// Waits until the guest has died, and tells how, with its last words. It can be cancelled.
    async fn died(&self) -> String;

    /// Describes the guest for the next program, and changes nothing. Its channel is held, and a VM is paused.
    async fn hand_over(&self) -> Result<handover::Handover>;

    /// Ends the guest, within a bounded time. With `keep`, its writable layer is left whole and synced for
    /// [`Start::Layer`]; otherwise it is discarded.
    async fn shut_down(&self, keep: bool) -> Result<()>;
}

/// Readies a process to run guests of this backend. It must not have started a thread or opened the store.
pub fn prepare_process(backend: Backend) -> Result<()> {
    match backend {
        Backend::Vm => Ok(()),
        Backend::Namespace => namespace::prepare_process(),
    }
}

/// Starts a guest, and returns once it is ready for commands. A limit that cannot be enforced is refused.
pub async fn launch(backend: Backend, host: &Host, launch: Launch) -> Result<Arc<dyn Machine>> {
    match backend {
        Backend::Vm => vm::launch(host, launch).await,
        Backend::Namespace => namespace::launch(host, launch).await,
    }
}

/// What is left in a [`Launch::dir`].
pub fn remains(backend: Backend, dir: &Path) -> Remains {
    match backend {
        Backend::Vm => vm::remains(dir),
        Backend::Namespace => namespace::remains(dir),
    }
}

/// Tries each thing that this backend needs from the host, short of starting a guest.
pub fn checks(backend: Backend, host: &Host) -> Vec<Check> {
    match backend {
        Backend::Vm => vm::checks(host),
        Backend::Namespace => namespace::checks(host),
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
