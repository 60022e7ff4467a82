//! Replaces a file in one step.

use std::io::{self, BufRead};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use marcot_protocol::file::{Condition, FileOutput};
use marcot_protocol::{Cause, Failure, Outcome};
use pollster::block_on;
use rustix::fs::{Access, AtFlags, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::staged::Staged;
use super::upload::Room;
use super::{not_regular, parent, read_piece};
use crate::failure::Context;
use crate::paths::{self, shown};
use crate::workloads::thawed;

/// The kernel's limit on a chain of links.
const LINK_LIMIT: usize = 40;

/// Held from the check of a condition to the replacement, so that of two racing writes only one can win.
static REPLACING: Mutex<()> = Mutex::new(());

pub struct Options {
    pub mode: Option<u32>,
    pub parents: bool,
    pub condition: Condition,
    pub size: Option<u64>,
}

pub fn write(path: &[u8], options: &Options, upload: &mut dyn BufRead) -> Outcome<FileOutput> {
    let what = shown(path);
    let (dir, name) = destination(path, options.parents).context(&what)?;
    let target = Target { path, dir: &dir, name: &name, condition: &options.condition };
    // What is bound to fail does so before the upload.
    let is_new = target.examine()?.is_none();
    let mut room = Room::default();
    room.check(&dir, options.size.unwrap_or(0), path)?;

    let mut file =
        Staged::new(&dir, if is_new && options.mode.is_none() { 0o666 } else { 0o600 }).context(&what)?;
    let (mut hasher, mut size) = (Sha256::new(), 0);
    loop {
        let piece = upload.fill_buf().context(&what)?;
        let length = piece.len();
        if length == 0 {
            break;
        }
        room.take(&dir, length as u64, path)?;
        file.write(piece).context(&what)?;
        hasher.update(piece);
        size += length as u64;
        upload.consume(length);
    }

    let _replacing = REPLACING.lock().unwrap_or_else(PoisonError::into_inner);
    let old = target.examine()?;
    target.compare()?;
    let inherited = old.map(|old| target.hand_down(&old, &file)).or((!is_new).then_some(0o644));
    if let Some(mode) = options.mode.or(inherited) {
        rustix::fs::fchmod(&file, Mode::from_raw_mode(mode)).context(&what)?;
    }
    match file.publish(&name, options.condition != Condition::Absent) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(target.exists()),
        result => {
            result.context(&what).map(|()| FileOutput::Written { size, sha256: hasher.finalize().into() })
        }
    }
}

/// Where the content goes: a final link is followed, even if nothing is at its end yet.
fn destination(path: &[u8], parents: bool) -> io::Result<(OwnedFd, Vec<u8>)> {
    // The kernel judges whether this user may follow the links at all.
    match paths::open(path, OFlags::PATH) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ if path.ends_with(b"/") || paths::split(path).is_none() => return Err(Errno::ISDIR.into()),
        _ => {}
    }
    let _thawed = block_on(thawed());
    let (mut dir, mut name) = parent(path, parents).map(|(dir, name)| (dir, name.to_vec()))?;
    for _ in 0..LINK_LIMIT {
        let target = match rustix::fs::readlinkat(&dir, &name[..], Vec::new()) {
            Err(Errno::INVAL | Errno::NOENT) => return Ok((dir, name)),
            target => target?,
        };
        let (next, last) = paths::split(target.to_bytes()).ok_or(Errno::ISDIR)?;
        (dir, name) = (paths::open_at(&dir, next, OFlags::PATH | OFlags::DIRECTORY)?.0, last.to_vec());
    }
    Err(Errno::LOOP.into())
}

struct Target<'a> {
    path: &'a [u8],
    dir: &'a OwnedFd,
    name: &'a [u8],
    condition: &'a Condition,
}

impl Target<'_> {
    /// The file that is to be replaced, if the user may write to it and the condition allows for it.
    fn examine(&self) -> Outcome<Option<Stat>> {
        let stat = match (rustix::fs::statat(self.dir, self.name, AtFlags::SYMLINK_NOFOLLOW), self.condition)
        {
            (Err(Errno::NOENT), Condition::Sha256(_)) => {
                return Err(self.unmet("does not exist", Some(libc::ENOENT)));
            }
            (Err(Errno::NOENT), _) => return Ok(None),
            (Ok(_), Condition::Absent) => return Err(self.exists()),
            (stat, _) => stat.context(shown(self.path))?,
        };
        if !paths::file_type(&stat).is_file() {
            return Err(not_regular(self.path, &stat));
        }
        // A rename asks only for the right to change the directory.
        rustix::fs::accessat(self.dir, self.name, Access::WRITE_OK, AtFlags::empty())
            .context(shown(self.path))?;
        Ok(Some(stat))
    }

    fn open(&self) -> io::Result<OwnedFd> {
        Ok(paths::open_at(self.dir, self.name, OFlags::RDONLY | OFlags::NOFOLLOW)?.0)
    }

    fn compare(&self) -> Outcome<()> {
        let Condition::Sha256(expected) = self.condition else { return Ok(()) };
        let (file, mut hasher) = (self.open().context(shown(self.path))?, Sha256::new());
        loop {
            match read_piece(&file, u64::MAX).context(shown(self.path))? {
                piece if piece.is_empty() => break,
                piece => hasher.update(piece),
            }
        }
        if hasher.finalize()[..] == *expected {
            Ok(())
        } else {
            Err(self.unmet("has changed: its SHA-256 differs", None))
        }
    }

    /// Gives `new` what it can of the old file's owner and attributes, and returns the mode for it.
    fn hand_down(&self, old: &Stat, new: &Staged) -> u32 {
        if let Ok(old) = self.open() {
            // As with any write, the privileges of the old content do not pass to the new.
            let _ = paths::copy_xattrs(old, new, |name| name != b"security.capability");
        }
        let (uid, gid) = (Uid::from_raw(old.st_uid), Gid::from_raw(old.st_gid));
        if rustix::fs::fchown(new, Some(uid), Some(gid)).is_ok() {
            return old.st_mode;
        }
        // Only root can give a file away.
        let _ = rustix::fs::fchown(new, None, Some(gid));
        old.st_mode & 0o777
    }

    fn exists(&self) -> Failure {
        self.unmet("exists already", Some(libc::EEXIST))
    }

    fn unmet(&self, why: &str, errno: Option<i32>) -> Failure {
        Failure { cause: Cause::Condition, errno, message: format!("{} {why}", shown(self.path)) }
    }
}
