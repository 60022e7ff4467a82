//! Finds what changed in an overlay's writable layer, and writes changes back.
//!
//! A [`Tracker`] keeps a shadow of the upper directory as the last capture saw it. The host's tree is always
//! exactly that shadow laid over the lower tree. The journal only says where to look: a capture compares
//! those places with the shadow, and sends the difference. So an event too many costs time, a lost queue
//! costs a scan, and whatever changes during a capture is left for the next.
//!
//! Everything here blocks, follows no link, and needs `/proc/self/fd`.

mod applier;
mod content;
mod dirs;
mod files;
mod journal;
mod path;
mod rules;
mod shadow;
mod survey;
mod sys;
#[cfg(test)]
mod tests;
mod tracker;
mod writer;

use std::os::fd::OwnedFd;

pub use applier::Applier;
pub use rules::{Rules, check_patterns};
pub use tracker::Tracker;
pub use writer::Writer;

/// A mounted overlay. The descriptors may be `O_PATH`.
#[derive(Debug)]
pub struct Layer {
    /// The root of the overlay's mount. Nothing that is mounted on it is entered.
    pub merged: OwnedFd,
    pub upper: OwnedFd,
    pub work: OwnedFd,
    /// It is mounted with `userxattr`.
    pub user_xattr: bool,
    pub journal: Journal,
}

/// How files are followed by inode. Directories are watched with inotify in both cases, at two watches for
/// each directory of the upper layer, so a VM should raise `fs.inotify.max_user_watches`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Journal {
    /// One mark on the file system that holds the upper directory. It needs `CAP_SYS_ADMIN`, and suits a
    /// file system that holds nothing else.
    Fanotify,
    /// One watch for each file of the upper layer.
    Inotify,
}
