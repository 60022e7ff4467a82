//! The `vm` backend: a confined QEMU microvm, whose disks this process serves. See `docs/vm.md`.
//!
//! Everything below [`machine`] blocks, and runs on tokio's blocking threads.

mod arguments;
mod attached;
#[doc(hidden)]
pub mod baseline;
mod checks;
mod disk;
mod file_server;
mod flat;
mod guest;
mod jail;
mod layer;
mod machine;
mod mkfs;
mod nbd;
mod pages;
mod platform;
mod qemu;
mod ram;
mod share;
mod start;
mod state;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use marcot_api::Result;

pub use self::arguments::SPARE_DISKS;
pub(crate) use self::attached::format_disk;
pub(crate) use self::checks::checks;
pub use self::file_server::serve_files;
pub(crate) use self::guest::Handover;
pub(crate) use self::layer::remains;
pub(crate) use self::platform::Platform;
pub use self::share::SERVE_FILES;
pub use self::start::release_templates;
pub use self::state::{DEFAULT_DISK, DEFAULT_MEMORY, DISK_SIZE, MIN_DISK};
use crate::{Console, Host, Launch, Machine, blocking, lock};

/// How long a guest or QEMU may take over what it does in a moment on an idle host.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) async fn launch(host: &Host, launch: Launch) -> Result<Arc<dyn Machine>> {
    let host = host.clone();
    Ok(Arc::new(blocking(move || start::launch(&host, &launch)).await?))
}
