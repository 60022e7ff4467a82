//! Reports changes as they happen, from inotify.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use marcot_protocol::Outcome;
use marcot_protocol::file::{ChangeKind, FileOutput};
use pollster::block_on;
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::Interest;

use super::staged::{SUCCESSOR, is_interim};
use super::walk::{Next, Reach, walk};
use super::{Reply, locate, open_dir, parent};
use crate::failure::Context;
use crate::paths::{self, shown};
use crate::tasks;

const EVENT_BUFFER: usize = 16 << 10;

struct Watcher<'a> {
    inotify: &'a OwnedFd,
    top: &'a [u8],
    recursive: bool,
    /// A file is watched through its directory, since an atomic write gives it a new inode.
    only: Option<&'a [u8]>,
    /// The path of each watch.
    dirs: BTreeMap<i32, Vec<u8>>,
    /// The last event was the first half of the rename with which a write replaces a file.
    replacing: bool,
}

pub fn watch(path: &[u8], recursive: bool, out: &mut Reply) -> Outcome<()> {
    let what = format!("watching {}", shown(path));
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context(&what)?;
    let inotify = tasks::watch(inotify, Interest::READABLE).context(&what)?;
    let mut watcher = Watcher {
        inotify: inotify.get_ref(),
        top: path,
        recursive,
        only: None,
        dirs: BTreeMap::new(),
        replacing: false,
    };
    if paths::file_type(&locate(path, true)?.1).is_dir() {
        watcher.add_tree(path, &open_dir(path)?, None)?;
    } else {
        let (dir, name) = parent(path, false).context(&what)?;
        watcher.only = Some(name);
        watcher.add(path.to_vec(), &dir).context(&what)?;
    }
    out.send(FileOutput::Watching)?;

    let mut buffer = vec![MaybeUninit::uninit(); EVENT_BUFFER];
    let mut events = inotify::Reader::new(inotify.get_ref(), &mut buffer);
    loop {
        let ready = block_on(async {
            tokio::select! {
                biased;
                () = out.0.closed() => None,
                ready = inotify.readable() => Some(ready),
            }
        });
        let Some(ready) = ready else { return Ok(()) };
        ready.context(&what)?.clear_ready();
        loop {
            let event = match events.next() {
                Err(Errno::AGAIN) => break,
                event => event.context(&what)?,
            };
            let name = event.file_name().map(|name| name.to_bytes());
            if watcher.report(event.wd(), event.events(), name, out)? == Next::Stop {
                return Ok(());
            }
        }
    }
}

fn change(path: &[u8], kind: ChangeKind) -> FileOutput {
    FileOutput::Change { path: path.to_vec().into(), kind }
}

impl Watcher<'_> {
    fn add(&mut self, path: Vec<u8>, dir: &OwnedFd) -> io::Result<()> {
        let flags = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::MOVE;
        let flags = flags | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF | WatchFlags::EXCL_UNLINK;
        match inotify::add_watch(self.inotify, paths::by_descriptor(dir), flags) {
            Err(Errno::NOSPC) => {
                Err(io::Error::other("there are more directories than fs.inotify.max_user_watches"))
            }
            watch => {
                self.dirs.insert(watch?, path);
                Ok(())
            }
        }
    }

    /// With `out`, what is found counts as created: it got there before the watch did.
    fn add_tree(&mut self, path: &[u8], dir: &OwnedFd, mut out: Option<&mut Reply>) -> Outcome<()> {
        self.add(path.to_vec(), dir).context(shown(path))?;
        if !self.recursive {
            return Ok(());
        }
        walk(path, dir, Reach::Searchable, &mut |found| {
            let path = paths::join(path, found.relative);
            if paths::file_type(&found.stat).is_dir()
                && let Ok((dir, _)) = found.open(OFlags::DIRECTORY)
            {
                self.add(path.clone(), &dir).context(shown(&path))?;
            }
            if let Some(out) = &mut out {
                out.send(change(&path, ChangeKind::Created))?;
            }
            Ok(Next::Descend)
        })
    }

    fn report(
        &mut self,
        watch: i32,
        flags: ReadFlags,
        name: Option<&[u8]>,
        out: &mut Reply,
    ) -> Outcome<Next> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            // Directories may have been made unseen.
            if self.only.is_none() {
                self.add_tree(self.top, &open_dir(self.top)?, None)?;
            }
            return out.send(change(self.top, ChangeKind::Overflow)).map(|()| Next::Skip);
        }
        let leaves = flags.contains(ReadFlags::MOVED_FROM)
            && name.is_some_and(|name| name.starts_with(SUCCESSOR.as_bytes()));
        let replaced = std::mem::replace(&mut self.replacing, leaves) && flags.contains(ReadFlags::MOVED_TO);
        let Some(dir) = self.dirs.get(&watch) else { return Ok(Next::Skip) };
        let path = match (name, self.only) {
            (Some(name), None) => paths::join(dir, name),
            (Some(name), Some(only)) if name == only => dir.clone(),
            (None, _)
                if dir == self.top && flags.intersects(ReadFlags::DELETE_SELF | ReadFlags::MOVE_SELF) =>
            {
                return out.send(change(self.top, ChangeKind::Removed)).map(|()| Next::Stop);
            }
            _ => {
                if flags.contains(ReadFlags::IGNORED) {
                    self.dirs.remove(&watch);
                }
                return Ok(Next::Skip);
            }
        };
        let kind = if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) && !replaced {
            ChangeKind::Created
        } else if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            ChangeKind::Removed
        } else {
            ChangeKind::Modified
        };
        // The kernel calls a file that has no name yet by `#` and its inode number.
        let is_unnamed = |name: &[u8]| {
            kind == ChangeKind::Modified && name.starts_with(b"#") && locate(&path, false).is_err()
        };
        if !name.is_some_and(|name| is_interim(name) || is_unnamed(name)) {
            out.send(change(&path, kind))?;
        }
        if self.recursive && self.only.is_none() && flags.contains(ReadFlags::ISDIR) {
            if flags.contains(ReadFlags::MOVED_FROM) {
                self.forget_tree(&path);
            } else if kind == ChangeKind::Created
                && let Ok(dir) = paths::open(&path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW)
            {
                self.add_tree(&path, &dir, Some(out))?;
            }
        }
        Ok(Next::Skip)
    }

    fn forget_tree(&mut self, path: &[u8]) {
        self.dirs.retain(|&watch, dir| {
            let inside = dir.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"));
            if inside {
                let _ = inotify::remove_watch(self.inotify, watch);
            }
            !inside
        });
    }
}
