//! Items to the host's files.
//!
//! Every system call names one component below an open directory, and none follows a link. Nothing that is
//! there is written into: a new file is made beside it and takes its name.

use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use marcot_api::{Code, Error, Result};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::rules::{Found, Source, Target, without_end_slashes};
use super::{CHUNK, Item, Kind, Sink, pour_exactly, shown};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub(super) struct Extractor<'a> {
    target: Target,
    /// The target's directory, and then those that are being filled.
    open: Vec<Directory>,
    /// The last file, which is whole only if what follows it arrives.
    last: Option<Draft>,
    draft_name: String,
    owners: bool,
    notice: &'a dyn Fn(String),
    buffer: Vec<u8>,
}

struct Directory {
    fd: Rc<OwnedFd>,
    /// Set when it is full, since its mode may forbid filling it. None for one that is not ours to change.
    attributes: Option<Attributes>,
}

#[derive(Clone, Copy)]
struct Attributes {
    mode: Mode,
    owner: (Uid, Gid),
    time: Timespec,
}

/// A file under a passing name.
struct Draft {
    directory: Rc<OwnedFd>,
    passing: String,
    name: Vec<u8>,
    path: String,
}

impl Draft {
    fn publish(self) -> Result<()> {
        let renamed = fs::renameat(&*self.directory, &self.passing, &*self.directory, &*self.name);
        renamed.map_err(|errno| match errno {
            Errno::ISDIR => Error::new(
                Code::AlreadyExists,
                format!("cannot replace the directory {} with a file", self.path),
            ),
            _ => failed(&self.path, errno),
        })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Also after a rename, which does nothing if both names are links to one file.
        _ = fs::unlinkat(&*self.directory, &self.passing, AtFlags::empty());
    }
}

fn failed(path: &str, error: impl Into<io::Error>) -> Error {
    Error::from(error.into()).context(format!("cannot write {path}"))
}

impl<'a> Extractor<'a> {
    pub(super) fn new(
        to: &Path,
        source: &Source,
        owners: bool,
        notice: &'a dyn Fn(String),
    ) -> Result<Extractor<'a>> {
        let (path, name) = (to.as_os_str().as_bytes(), to.display().to_string());
        let bare = Path::new(OsStr::from_bytes(without_end_slashes(path)));
        let found = match to.symlink_metadata().or_else(|_| bare.symlink_metadata()) {
            Ok(there) if there.is_dir() => Found::Directory,
            Ok(there) if there.is_file() => Found::Other,
            // An earlier copy may have planted it.
            Ok(there) if there.is_symlink() => {
                return Err(Error::invalid(format!(
                    "{name} is a link, which a copy from a sandbox does not follow"
                ))
                .hint("name what it points to, or if that is a directory end the name with /"));
            }
            Ok(_) => return Err(Error::invalid(format!("{name} is neither a file nor a directory"))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Found::Nothing,
            Err(error) => return Err(failed(&name, error)),
        };
        let target = Target::new(source, path, found);
        let fd = match fs::open(
            &*target.directory,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            Err(Errno::NOENT) => return Err(target.no_directory(&target.directory)),
            opened => opened.map_err(|errno| failed(&name, errno))?,
        };
        let draft_name = format!(".marcot-{:016x}", RandomState::new().hash_one(()));
        let open = vec![Directory { fd: Rc::new(fd), attributes: None }];
        Ok(Extractor { target, open, last: None, draft_name, owners, notice, buffer: vec![0; CHUNK] })
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.settle(1)
    }

    /// Publishes the last file, and closes directories until `depth` are open.
    fn settle(&mut self, depth: usize) -> Result<()> {
        self.last.take().map_or(Ok(()), Draft::publish)?;
        for directory in self.open.split_off(depth).into_iter().rev() {
            if let Some(attributes) = directory.attributes {
                self.describe(&directory.fd, attributes)
                    .map_err(|errno| failed(&shown(&self.target.directory), errno))?;
            }
        }
        Ok(())
    }

    fn describe(&mut self, fd: &OwnedFd, attributes: Attributes) -> Result<(), Errno> {
        self.give_away(|(uid, gid)| fs::fchown(fd, Some(uid), Some(gid)), attributes)?;
        fs::fchmod(fd, attributes.mode)?;
        fs::futimens(fd, &attributes.times())
    }

    fn give_away(
        &mut self,
        chown: impl FnOnce((Uid, Gid)) -> Result<(), Errno>,
        attributes: Attributes,
    ) -> Result<(), Errno> {
        match self.owners.then(|| chown(attributes.owner)) {
            Some(Err(Errno::PERM | Errno::INVAL)) => {
                (self.notice)("owners are not kept, since you may not give files away".into());
                self.owners = false;
                Ok(())
            }
            result => result.unwrap_or(Ok(())),
        }
    }

    fn enter(&mut self, parent: &OwnedFd, name: &[u8], attributes: Attributes) -> Result<(), Errno> {
        let existed = match fs::mkdirat(parent, name, Mode::RWXU) {
            Err(Errno::EXIST) => true,
            made => made.map(|()| false)?,
        };
        let fd = fs::openat(parent, name, DIRECTORY, Mode::empty())?;
        // An earlier copy may have left it read-only. If this is refused, it is somebody else's.
        let ours =
            !existed || fs::fchmod(&fd, Mode::from_raw_mode(fs::fstat(&fd)?.st_mode) | Mode::RWXU).is_ok();
        self.open.push(Directory { fd: Rc::new(fd), attributes: ours.then_some(attributes) });
        Ok(())
    }

    /// Makes anything but a directory, under the draft's passing name.
    fn make(&mut self, draft: &Draft, item: &Item, content: &mut dyn Read) -> io::Result<()> {
        let (directory, name, attributes) = (&*draft.directory, &draft.passing, Attributes::of(item));
        match &item.kind {
            Kind::File { size, data } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?);
                for range in data {
                    if range.start > 0 {
                        file.seek(SeekFrom::Start(range.start))?;
                    }
                    pour_exactly(range.end - range.start, &mut self.buffer, content, &mut file)?;
                }
                if data.last().map_or(0, |range| range.end) < *size {
                    file.set_len(*size)?;
                }
                return Ok(self.describe(&file.into(), attributes)?);
            }
            Kind::HardLink { to } => {
                let mut names = self.target.name.iter().chain(to);
                let (old, mut at) = (names.next_back().ok_or(Errno::PERM)?, self.open[0].fd.clone());
                for name in names {
                    at = Rc::new(fs::openat(&*at, &**name, DIRECTORY | OFlags::PATH, Mode::empty())?);
                }
                return Ok(fs::linkat(&*at, &**old, directory, name, AtFlags::empty())?);
            }
            Kind::Symlink { target } => fs::symlinkat(&**target, directory, name)?,
            _ => fs::mknodat(directory, name, FileType::Fifo, attributes.mode, 0)?,
        }
        let itself = AtFlags::SYMLINK_NOFOLLOW;
        self.give_away(|(uid, gid)| fs::chownat(directory, name, Some(uid), Some(gid), itself), attributes)?;
        Ok(fs::utimensat(directory, name, &attributes.times(), itself)?)
    }
}

impl Sink for Extractor<'_> {
    fn put(&mut self, item: &Item, content: &mut dyn Read) -> Result<()> {
        if item.names.is_empty() {
            self.target.admit(item)?;
        }
        let Some(name) = item.names.last().or(self.target.name.as_ref()).cloned() else { return Ok(()) };
        let depth = item.names.len() + usize::from(self.target.name.is_some());
        self.settle(depth)?;
        let directory = self.open[depth - 1].fd.clone();
        let relative = self.target.relative(&item.names);
        let path = Path::new(&*shown(&self.target.directory)).join(&*shown(&relative)).display().to_string();
        match item.kind {
            Kind::Device { .. } if item.names.is_empty() => {
                Err(Error::invalid(format!("cannot write {path}: devices are not copied out")))
            }
            Kind::Device { .. } => {
                (self.notice)(format!("skipped {path}, which is a device"));
                Ok(())
            }
            Kind::Directory => {
                self.enter(&directory, &name, Attributes::of(item)).map_err(|errno| match errno {
                    Errno::NOTDIR | Errno::LOOP => {
                        Error::new(Code::AlreadyExists, format!("cannot replace {path} with a directory"))
                            .hint("remove it first")
                    }
                    _ => failed(&path, errno),
                })
            }
            _ => {
                let draft = Draft { directory, passing: self.draft_name.clone(), name, path };
                self.make(&draft, item, content).map_err(|error| failed(&draft.path, error))?;
                self.last = Some(draft);
                Ok(())
            }
        }
    }
}

impl Attributes {
    fn of(item: &Item) -> Attributes {
        Attributes {
            mode: Mode::from_raw_mode(item.mode) - Mode::SUID - Mode::SGID,
            owner: (Uid::from_raw(item.uid), Gid::from_raw(item.gid)),
            time: Timespec { tv_sec: item.mtime.try_into().unwrap_or(0), tv_nsec: 0 },
        }
    }

    fn times(&self) -> Timestamps {
        Timestamps { last_access: self.time, last_modification: self.time }
    }
}
