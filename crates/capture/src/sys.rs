//! System calls that are safe to make in a tree which a hostile guest is changing.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use marcot_protocol::ByteString;
use marcot_protocol::edit::{Meta, Special, Time};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, StatxFlags, StatxTimestamp};
use rustix::io::{Errno, Result};
use rustix::process::{DumpableBehavior, dumpable_behavior, set_dumpable_behavior};

/// The most names in one directory, and in one layer.
pub const MAX_ENTRIES: usize = 20_000_000;
/// The most bytes of attributes on one inode.
const MAX_XATTR_BYTES: usize = 1 << 20;
/// The kernel's limit for one attribute, and for the list of their names.
const XATTR_MAX: usize = 1 << 16;
const PATH_MAX: usize = 4096;
/// From `<fcntl.h>`; the same on every architecture that Rust supports.
const F_SETSIG: libc::c_int = 10;

/// Tells inodes apart. File systems reuse numbers and their clocks are coarse, so it can be wrong, and
/// nothing is taken to be unchanged because of it alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub ino: u64,
    pub born: Time,
    format: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub key: Key,
    pub kind: FileType,
    pub device: (u32, u32),
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub links: usize,
    pub size: u64,
    pub allocated: u64,
    pub mtime: Time,
    pub ctime: Time,
    rdev: (u32, u32),
}

impl Stat {
    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_regular(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    /// A whiteout, or a socket: it hides what is lower, and is not kept itself.
    pub fn is_void(&self) -> bool {
        self.kind == FileType::Socket || (self.kind == FileType::CharacterDevice && self.rdev == (0, 0))
    }
}

/// Of `name` in `dir`, or with an empty name of `dir` itself.
pub fn stat(dir: impl AsFd, name: &[u8]) -> Result<Stat> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
    let raw = fs::statx(dir, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let time = |time: StatxTimestamp| Time { seconds: time.tv_sec, nanos: time.tv_nsec };
    Ok(Stat {
        key: Key { ino: raw.stx_ino, born: time(raw.stx_btime), format: raw.stx_mode & 0o170_000 },
        kind: FileType::from_raw_mode(raw.stx_mode.into()),
        device: (raw.stx_dev_major, raw.stx_dev_minor),
        mode: raw.stx_mode & 0o7777,
        uid: raw.stx_uid,
        gid: raw.stx_gid,
        links: raw.stx_nlink as usize,
        size: raw.stx_size,
        allocated: raw.stx_blocks.saturating_mul(512),
        mtime: time(raw.stx_mtime),
        ctime: time(raw.stx_ctime),
        rdev: (raw.stx_rdev_major, raw.stx_rdev_minor),
    })
}

/// Turns the errors that mean "it is not there, or no longer what it was" into `None`.
pub fn present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::STALE | Errno::AGAIN) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Opens a path of any length below `root`, through no link and into no mount.
fn open_beneath(root: BorrowedFd, mut path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let open = |dir: &Option<OwnedFd>, path: &[u8], flags: OFlags| {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let dir = dir.as_ref().map_or(root, AsFd::as_fd);
        fs::openat2(dir, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), resolve)
    };
    let mut dir = None;
    while path.len() >= PATH_MAX {
        let slash = path[..PATH_MAX].iter().rposition(|&byte| byte == b'/').ok_or(Errno::NAMETOOLONG)?;
        dir = Some(open(&dir, &path[..slash], OFlags::PATH | OFlags::DIRECTORY)?);
        path = &path[slash + 1..];
    }
    open(&dir, if path.is_empty() { b"." } else { path }, flags)
}

/// Reading leaves the atime alone, unless the kernel reserves that for the owner.
fn without_atime(open: impl Fn(OFlags) -> Result<OwnedFd>) -> Result<OwnedFd> {
    match open(OFlags::NOATIME) {
        Err(Errno::PERM) => open(OFlags::empty()),
        other => other,
    }
}

/// An open inode.
pub struct Node {
    fd: OwnedFd,
    /// The descriptor is `O_PATH`, so most calls have to go by way of `/proc`.
    bare: bool,
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Node {
    /// Holds whatever is there without opening it, so that a fifo or a device does not notice.
    pub fn find(root: impl AsFd, path: &[u8]) -> Result<Node> {
        Ok(Node { fd: open_beneath(root.as_fd(), path, OFlags::PATH)?, bare: true })
    }

    pub fn dir(root: impl AsFd, path: &[u8]) -> Result<Node> {
        let fd = without_atime(|flags| open_beneath(root.as_fd(), path, flags | OFlags::DIRECTORY))?;
        Ok(Node { fd, bare: false })
    }

    pub fn create(dir: impl AsFd, name: &[u8]) -> Result<Node> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(Node { fd: fs::openat(dir, name, flags, Mode::RUSR | Mode::WUSR)?, bare: false })
    }

    /// Opens what is known to be a regular file.
    pub fn open(&self, access: OFlags) -> Result<Node> {
        let access = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let fd = without_atime(|flags| fs::open(self.proc_path(), flags | access, Mode::empty()))?;
        Ok(Node { fd, bare: false })
    }

    /// Leads to this very inode, and no further even if that is a link.
    pub fn proc_path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn stat(&self) -> Result<Stat> {
        stat(self, b"")
    }

    /// The names in a directory.
    pub fn list(&self) -> Result<Vec<Vec<u8>>> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut entries = RawDir::new(self, &mut buffer);
        let mut names = Vec::new();
        while let Some(entry) = entries.next() {
            let Some(entry) = present(entry)? else { break };
            match entry.file_name().to_bytes() {
                b"." | b".." => {}
                _ if names.len() == MAX_ENTRIES => return Err(Errno::TOOBIG),
                name => names.push(name.to_vec()),
            }
        }
        Ok(names)
    }

    pub fn xattr_names(&self) -> Result<Vec<Vec<u8>>> {
        let list = sized(|buffer| match self.bare {
            true => fs::listxattr(self.proc_path(), buffer),
            false => fs::flistxattr(self, buffer),
        })?;
        let list = list.unwrap_or_default();
        Ok(list.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(<[u8]>::to_vec).collect())
    }

    pub fn xattr(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        sized(|buffer| match self.bare {
            true => fs::getxattr(self.proc_path(), name, buffer),
            false => fs::fgetxattr(self, name, buffer),
        })
    }

    /// Without a value, removes it.
    pub fn set_xattr(&self, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        match (value, self.bare) {
            (Some(value), true) => fs::setxattr(self.proc_path(), name, value, fs::XattrFlags::empty()),
            (Some(value), false) => fs::fsetxattr(self, name, value, fs::XattrFlags::empty()),
            (None, true) => fs::removexattr(self.proc_path(), name),
            (None, false) => fs::fremovexattr(self, name),
        }
    }

    pub fn set_mode(&self, mode: u16) -> Result<()> {
        let mode = Mode::from_raw_mode(mode.into());
        if self.bare { fs::chmod(self.proc_path(), mode) } else { fs::fchmod(self, mode) }
    }

    pub fn set_mtime(&self, mtime: Time) -> Result<()> {
        let times = fs::Timestamps {
            last_access: fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            last_modification: fs::Timespec { tv_sec: mtime.seconds, tv_nsec: mtime.nanos.into() },
        };
        fs::utimensat(self, "", &times, AtFlags::EMPTY_PATH)
    }

    /// `names` are those of its attributes.
    pub fn meta(&self, stat: &Stat, names: Vec<Vec<u8>>) -> Result<Meta> {
        let mut xattrs = BTreeMap::new();
        let mut room = MAX_XATTR_BYTES;
        for name in names.into_iter().filter(|name| is_kept(name)) {
            if let Some(value) = self.xattr(&name)? {
                room = room.checked_sub(value.len()).ok_or(Errno::TOOBIG)?;
                xattrs.insert(ByteString::from(name), ByteString::from(value));
            }
        }
        Ok(Meta { mode: stat.mode, uid: stat.uid, gid: stat.gid, mtime: stat.mtime, xattrs })
    }

    pub fn special(&self, stat: &Stat) -> Result<Option<Special>> {
        let (major, minor) = stat.rdev;
        Ok(match stat.kind {
            FileType::Symlink => Some(Special::Symlink(fs::readlinkat(self, "", [])?.into_bytes().into())),
            FileType::CharacterDevice => Some(Special::Char { major, minor }),
            FileType::BlockDevice => Some(Special::Block { major, minor }),
            FileType::Fifo => Some(Special::Fifo),
            _ => None,
        })
    }

    /// Whether the file may be open for writing or mapped writable: the kernel grants a read lease only if
    /// it is not. The lease is given back at once, as it holds up whoever opens the file for writing.
    pub fn may_have_writer(&self, owner: u32) -> bool {
        // SAFETY: these commands take an integer, and the descriptor is open.
        let control =
            |command, value: libc::c_int| match unsafe { libc::fcntl(self.fd.as_raw_fd(), command, value) } {
                0 => Ok(()),
                _ => Err(last_errno()),
            };
        let lease = || {
            control(libc::F_SETLEASE, libc::F_RDLCK).and_then(|()| control(libc::F_SETLEASE, libc::F_UNLCK))
        };
        // A broken lease is signalled, by default with SIGIO, which kills. SIGURG is ignored.
        let leased = control(F_SETSIG, libc::SIGURG).and_then(|()| match lease() {
            Err(Errno::ACCESS) => as_user(owner, lease),
            other => other,
        });
        leased.is_err()
    }
}

/// `CAP_LEASE` counts for nothing in a user namespace, but this thread can pass for the file's owner.
fn as_user<T>(uid: u32, work: impl FnOnce() -> T) -> T {
    let dumpable = dumpable_behavior() == Ok(DumpableBehavior::Dumpable);
    // SAFETY: it takes an integer, and changes only the calling thread.
    let before = unsafe { libc::setfsuid(uid) };
    let result = work();
    // SAFETY: as above.
    unsafe { libc::setfsuid(before.cast_unsigned()) };
    if dumpable {
        // The kernel clears this with every change of ids. Setting a valid value cannot fail.
        let _ = set_dumpable_behavior(DumpableBehavior::Dumpable);
    }
    result
}

pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Attributes that belong to overlayfs or to the host's security policy are neither read nor written.
pub fn is_kept(xattr: &[u8]) -> bool {
    !(xattr.starts_with(b"trusted.overlay.")
        || xattr.starts_with(b"user.overlay.")
        || xattr == b"security.selinux")
}

/// Reads attribute data with a small buffer first, since the kernel allocates as much as it is offered.
fn sized(read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Option<Vec<u8>>> {
    let attempt = |buffer: &mut [u8]| read(buffer).map(|length| buffer[..length].to_vec());
    let result = match attempt(&mut [0; 256]) {
        Err(Errno::RANGE) => attempt(&mut vec![0; XATTR_MAX]),
        other => other,
    };
    match result {
        Ok(bytes) => Ok(Some(bytes)),
        // EOVERFLOW: file capabilities that belong to another user namespace.
        Err(Errno::NODATA | Errno::OPNOTSUPP | Errno::OVERFLOW) => Ok(None),
        Err(error) => Err(error),
    }
}
