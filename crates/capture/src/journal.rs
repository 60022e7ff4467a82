//! The kernel's notifications, as one queue of events.
//!
//! No single watch sees every change on every kernel, so there are three:
//! - each upper directory, for its names and for metadata;
//! - the same directory in the overlay, for opens and writes. Before Linux 6.5 these are reported nowhere
//!   else, and our own reads, which go to the upper directory, are never reported here;
//! - each upper file, by inode. A hard link can be made, written to and removed before its directory is
//!   watched, and the only trace of that is the change of the inode's link count.

use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::epoll;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::Journal;
use crate::sys::{Node, last_errno};

const BUFFER: usize = 32 << 10;
/// No event is longer, so a read that leaves this much room has emptied the queue.
const MAX_EVENT: usize = 512;
/// The most reads in one drain. Events that come faster than this are as good as lost.
const MAX_READS: usize = 1024;
/// Every host allows this many watches for files, so the limit is read only beyond it.
const FEW_WATCHES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watch {
    Inotify(i32),
    /// The hash of a file handle, by which fanotify names an inode.
    Handle(u64),
}

pub enum Event<'a> {
    /// Any event may have been dropped.
    Lost,
    /// The name is empty if it concerns the watched inode itself.
    Seen { watch: Watch, name: &'a [u8], what: ReadFlags },
}

pub struct Queue {
    ready: OwnedFd,
    /// Missing if the user has no instance left. Then nothing is watched.
    inotify: Option<OwnedFd>,
    fanotify: Option<OwnedFd>,
    file_budget: Option<usize>,
    buffer: Vec<u8>,
}

impl Queue {
    pub fn new(journal: Journal, upper: impl AsFd) -> io::Result<Queue> {
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let inotify = match inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK) {
            Err(Errno::MFILE) => None,
            other => Some(other?),
        };
        let fanotify = (journal == Journal::Fanotify).then(|| mark_file_system(&Node::dir(upper, b"")?));
        let fanotify =
            fanotify.transpose().map_err(|error| io::Error::other(format!("fanotify: {error}")))?;
        for fd in inotify.iter().chain(&fanotify) {
            epoll::add(&ready, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Queue { ready, inotify, fanotify, file_budget: None, buffer: vec![0; BUFFER] })
    }

    pub fn watch_upper(&self, dir: &Node) -> Option<Watch> {
        self.add(dir, WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ATTRIB)
    }

    pub fn watch_merged(&self, dir: &Node) -> Option<Watch> {
        self.add(dir, WatchFlags::OPEN | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE)
    }

    pub fn watch_file(&self, file: &Node) -> Option<Watch> {
        match self.fanotify {
            Some(_) => handle_of(file),
            // A watched directory may have taken the place of the file, and must keep its events.
            None => self.add(file, WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE | WatchFlags::MASK_ADD),
        }
    }

    /// Whether another file may be watched. A quarter of the user's watches is left to directories and to
    /// other programs.
    pub fn has_room(&mut self, in_use: usize) -> bool {
        let budget = || {
            let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok();
            limit
                .and_then(|limit| limit.trim().parse().ok())
                .map_or(FEW_WATCHES, |limit: usize| limit / 4 * 3)
        };
        self.fanotify.is_some()
            || in_use < FEW_WATCHES
            || in_use < *self.file_budget.get_or_insert_with(budget)
    }

    fn add(&self, node: &Node, flags: WatchFlags) -> Option<Watch> {
        inotify::add_watch(self.inotify.as_ref()?, node.proc_path(), flags).ok().map(Watch::Inotify)
    }

    pub fn unwatch(&self, watch: Watch) {
        if let (Some(inotify), Watch::Inotify(watch)) = (&self.inotify, watch) {
            // It fails if the inode is gone, and the watch with it.
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    pub fn drain(&mut self, mut each: impl FnMut(Event)) -> io::Result<()> {
        type Parse = for<'a> fn(&'a [u8]) -> Option<(Event<'a>, usize)>;
        for (fd, parse) in [(&self.inotify, parse_inotify as Parse), (&self.fanotify, parse_fanotify)] {
            let Some(fd) = fd else { continue };
            for reads in 1.. {
                let length = match rustix::io::read(fd, &mut self.buffer[..]) {
                    Err(Errno::AGAIN) => 0,
                    other => other?,
                };
                let mut rest = &self.buffer[..length];
                while !rest.is_empty() {
                    let (event, size) = parse(rest).unwrap_or((Event::Lost, rest.len()));
                    each(event);
                    rest = &rest[size..];
                }
                if length + MAX_EVENT <= BUFFER {
                    break;
                } else if reads == MAX_READS {
                    each(Event::Lost);
                    break;
                }
            }
        }
        Ok(())
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Drop for Queue {
    /// Closing a notification group waits for a grace period of the kernel's, so a thread does it.
    fn drop(&mut self) {
        let groups = (self.inotify.take(), self.fanotify.take());
        // If there is no thread to be had, they are closed here.
        let _ = std::thread::Builder::new().name("unwatch".into()).spawn(move || drop(groups));
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..at + N)?.try_into().ok()
}

/// A `struct inotify_event`, and its size.
fn parse_inotify(bytes: &[u8]) -> Option<(Event<'_>, usize)> {
    let watch = Watch::Inotify(i32::from_ne_bytes(field(bytes, 0)?));
    let what = ReadFlags::from_bits_retain(u32::from_ne_bytes(field(bytes, 4)?));
    let size = 16 + u32::from_ne_bytes(field(bytes, 12)?) as usize;
    let name = bytes.get(16..size)?.split(|&byte| byte == 0).next()?;
    let lost = what.contains(ReadFlags::QUEUE_OVERFLOW);
    Some((if lost { Event::Lost } else { Event::Seen { watch, name, what } }, size))
}

/// A `struct fanotify_event_metadata` with its `fanotify_event_info_fid`, and their size. An overflow has
/// no such record. The bits of the mask are those of inotify.
fn parse_fanotify(bytes: &[u8]) -> Option<(Event<'_>, usize)> {
    const HANDLE: usize =
        size_of::<libc::fanotify_event_metadata>() + size_of::<libc::fanotify_event_info_fid>();
    let event = bytes.get(..u32::from_ne_bytes(field(bytes, 0)?) as usize)?;
    let what = ReadFlags::from_bits_retain(u64::from_ne_bytes(field(event, 8)?).try_into().ok()?);
    Some((Event::Seen { watch: hash_handle(event.get(HANDLE..)?)?, name: b"", what }, event.len()))
}

/// Of the `struct file_handle` at the start of `bytes`.
fn hash_handle(bytes: &[u8]) -> Option<Watch> {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes.get(..8 + u32::from_ne_bytes(field(bytes, 0)?) as usize)?);
    Some(Watch::Handle(hasher.finish()))
}

fn handle_of(file: &Node) -> Option<Watch> {
    let mut handle = [0; 8 + libc::MAX_HANDLE_SZ as usize];
    handle[..4].copy_from_slice(&libc::MAX_HANDLE_SZ.to_ne_bytes());
    let (fd, mut mount) = (file.as_fd().as_raw_fd(), 0_i32);
    // SAFETY: the path ends in a zero, and the handle has as much room as its first field says.
    let result = unsafe {
        let (path, handle) = (c"".as_ptr(), handle.as_mut_ptr());
        libc::syscall(libc::SYS_name_to_handle_at, fd, path, handle, &raw mut mount, libc::AT_EMPTY_PATH)
    };
    if result == 0 { hash_handle(&handle) } else { None }
}

fn mark_file_system(dir: &Node) -> Result<OwnedFd, Errno> {
    // The queue holds about one event for each inode, so it needs no limit of its own.
    let flags = libc::FAN_REPORT_FID | libc::FAN_UNLIMITED_QUEUE | libc::FAN_NONBLOCK | libc::FAN_CLOEXEC;
    // SAFETY: it takes integers, and returns a descriptor that nothing else owns.
    let group = match unsafe { libc::fanotify_init(flags, 0) } {
        -1 => return Err(last_errno()),
        // SAFETY: as above.
        fd => unsafe { OwnedFd::from_raw_fd(fd) },
    };
    let (how, mask) =
        (libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM, libc::FAN_ATTRIB | libc::FAN_CLOSE_WRITE);
    // SAFETY: both descriptors are open, and the path may be null.
    match unsafe {
        libc::fanotify_mark(group.as_raw_fd(), how, mask, dir.as_fd().as_raw_fd(), std::ptr::null())
    } {
        0 => Ok(group),
        _ => Err(last_errno()),
    }
}
