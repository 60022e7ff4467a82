//! Objects, trees and the graph of nodes. `docs/formats.md` specifies what is on disk.
//!
//! Everything here blocks. Any number of threads and processes may use one store at once.
//!
//! Writing takes a [`Batch`]: objects go into a pack, and [`Batch::commit`] publishes them in one
//! transaction with the [`Catalog`] rows that keep them alive.

mod batch;
mod blob;
mod bundle;
mod cache;
mod catalog;
mod check;
mod codec;
mod collect;
mod id;
mod lock;
mod object;
mod pack;
mod remote;
mod retain;
mod store;
pub mod sweep;
#[cfg(test)]
mod tests;
mod tree;

pub use batch::Batch;
pub use blob::{Blob, BlobReader, BlobWriter, Extent};
pub use bundle::{BUNDLE_VERSION, Loaded};
pub use catalog::{Catalog, ImageRow, NewNode, Node, SandboxRow, check_name};
pub use id::{Hash, NodeId, TreeId};
pub use marcot_protocol::ByteString;
pub use marcot_protocol::edit::{Meta, Special, Time};
pub use object::{MAX_OBJECT, Object};
pub use remote::{Directory, Remote, Shelf};
pub use store::{FORMAT_VERSION, Store};
pub use tree::*;

use marcot_api::{Code, Error};

fn corrupt(message: impl Into<String>) -> Error {
    Error::new(Code::Corrupt, message).hint("`marcot fsck` says what is damaged, and which nodes need it")
}

fn exceeded(message: impl Into<String>) -> Error {
    Error::new(Code::LimitExceeded, message)
}

/// A length in memory. One that does not fit fails whatever bound it is then held against.
fn to_usize(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}

/// Nothing that the store keeps under a mutex is left half changed by a panic.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
