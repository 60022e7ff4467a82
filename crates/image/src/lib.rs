//! OCI images to trees and back, and trees to root disks. `docs/images.md` says what users can expect.
//!
//! Everything here blocks. Nothing needs root or a mount, and no layer is unpacked on the host.

pub mod build;
mod catalog;
mod commit;
mod compression;
mod config;
mod content;
mod digest;
pub mod erofs;
mod fetch;
mod image;
mod images;
mod layer;
mod local;
mod oci;
mod output;
mod progress;
mod record;
mod reference;
mod registry;
mod staged;
pub mod tar;
#[cfg(test)]
mod tests;

pub use digest::Digest;
pub use image::Image;
pub use images::Images;
pub use local::HostImage;
pub use registry::fence::Fence;

/// Looks up an environment variable. One that is empty counts as unset.
type Env = std::sync::Arc<dyn Fn(&str) -> Option<std::ffi::OsString> + Send + Sync>;

/// A thread's result, or its panic.
fn joined<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
