//! The mount plan that both backends carry out, and the part of that work which they share.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use marcot_api::{Backend, Code, Error, Result};
use marcot_protocol::attach::{self, Attachment};
use marcot_store::TreeId;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};
use serde::{Deserialize, Serialize};

use crate::vm;

/// The directory of a volume that has no size.
pub(crate) const VOLUME_FILES: &str = "files";

#[derive(Clone, Debug, Default)]
pub struct Mounts {
    pub list: Vec<Mount>,
    /// The guest's user and group that stand for the owner of the host's files.
    pub user: (u32, u32),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub target: String,
    pub read_only: bool,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A directory, with what is mounted in it, parents first. Those mounts are made on the host, so no guest
    /// gets underneath them.
    Host {
        dir: PathBuf,
        inner: Vec<Bind>,
    },
    /// The volume's directory, in which the backend keeps what it likes. The caller holds its lock.
    Volume {
        dir: PathBuf,
        name: String,
        size: Option<u64>,
    },
    Assets(TreeId),
}

/// A file or directory of the host, at a relative path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub at: PathBuf,
    pub read_only: bool,
}

impl Mount {
    /// What shows `dir` and `inner` as this number of the stage.
    pub(crate) fn binds(&self, number: usize, dir: &Path, inner: &[Bind]) -> Vec<Bind> {
        let top = Bind { source: dir.into(), at: number.to_string().into(), read_only: self.read_only };
        let inner = inner.iter().map(|bind| Bind { at: top.at.join(&bind.at), ..bind.clone() });
        [top.clone()].into_iter().chain(inner).collect()
    }

    pub(crate) fn attachment(&self, source: attach::Source, user: (u32, u32)) -> Attachment {
        let owner = (matches!(self.source, Source::Volume { .. }) && !self.read_only).then_some(user);
        Attachment { path: self.target.clone(), source, read_only: self.read_only, owner }
    }
}

/// Opens a path of the host in which no name is a link. A guest may have had a hand in it since it was checked.
pub fn open_source(path: &Path, flags: OFlags) -> Result<(OwnedFd, Stat)> {
    let opened =
        rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    opened.and_then(|fd| rustix::fs::fstat(&fd).map(|stat| (fd, stat))).map_err(|errno| {
        let shown = path.display();
        match errno {
            Errno::LOOP => {
                let error = Error::invalid(format!("{shown} is a symbolic link, or lies behind one"));
                match path.canonicalize() {
                    Ok(real) => error.hint(format!("name {} itself, if you mean it", real.display())),
                    Err(_) => error,
                }
            }
            Errno::NOENT => Error::new(Code::NotFound, format!("{shown} does not exist"))
                .hint("marcot makes no source for you; check the path, or make it first"),
            errno => Error::from(io::Error::from(errno)).context(shown),
        }
    })
}

/// A tmpfs that holds what a guest is given, in a mount namespace that the calling thread has to itself.
pub(crate) struct Stage(OwnedFd);

impl Stage {
    pub fn new(at: &Path) -> io::Result<Stage> {
        rustix::mount::mount(
            "tmpfs",
            at,
            "tmpfs",
            MountFlags::NOSUID | MountFlags::NODEV,
            c"mode=755,size=1m",
        )?;
        Ok(Stage(fs_err::File::open(at)?.into()))
    }

    /// Makes the directory for a mount at the top.
    pub fn make(&self, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::mkdirat(&self.0, name, Mode::from_raw_mode(0o755))?)
    }

    /// `ids` may give a user namespace through which the source's owner is seen.
    pub fn bind(&self, bind: &Bind, ids: impl FnOnce(&Stat) -> Result<Option<OwnedFd>>) -> Result<()> {
        let (source, stat) = open_source(&bind.source, OFlags::PATH)?;
        let ids = ids(&stat)?;
        let failed = |error: io::Error| {
            Error::from(error).context(format_args!("cannot mount {}", bind.source.display()))
        };
        let tree =
            copy_tree(&source, bind.read_only, ids.as_ref()).map_err(|error| match error.raw_os_error() {
                Some(libc::EINVAL) if ids.is_some() => Error::new(
                    Code::Unsupported,
                    format!(
                        "cannot mount {}: its file system has no id-mapped mounts",
                        bind.source.display()
                    ),
                )
                .hint(
                    "root needs them on namespace; use --backend vm, or run marcot as the directory's owner",
                ),
                _ => failed(error),
            })?;
        if bind.at.components().count() == 1 {
            self.make(&bind.at)?;
        }
        let (flags, resolve) =
            (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        rustix::fs::openat2(&self.0, &bind.at, flags, Mode::empty(), resolve)
            .and_then(|point| rustix::mount::move_mount(&tree, c"", &point, c"", by_descriptors))
            .map_err(|errno| failed(errno.into()))
    }
}

/// A detached copy of the mounts at `source`, in which devices and setuid bits do nothing.
pub(crate) fn copy_tree(source: impl AsFd, read_only: bool, ids: Option<&OwnedFd>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = rustix::mount::open_tree(
        source,
        c"",
        flags | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH,
    )?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NOSUID
            | libc::MOUNT_ATTR_NODEV
            | if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 }
            | ids.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: ids.map_or(0, |ids| ids.as_raw_fd().unsigned_abs().into()),
    };
    let (fd, at, size) =
        (tree.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: the path and the attributes outlive the call, which only reads them.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at, &raw const attributes, size) }
    {
        0 => Ok(tree),
        _ => Err(io::Error::last_os_error()),
    }
}

fn disk_of(dir: &Path, backend: Backend) -> PathBuf {
    dir.join(format!("{backend}.ext4"))
}

/// The backend that has put something in a volume's directory.
pub fn volume_backend(dir: &Path) -> Option<Backend> {
    let has_disk =
        [Backend::Vm, Backend::Namespace].into_iter().find(|backend| disk_of(dir, *backend).exists());
    has_disk.or(dir.join(VOLUME_FILES).exists().then_some(Backend::Namespace))
}

/// The host's kernel must never parse a disk that a VM could write.
pub(crate) fn require_backend(dir: &Path, name: &str, backend: Backend) -> Result<()> {
    match volume_backend(dir).filter(|first| *first != backend) {
        Some(first) => {
            Err(Error::new(Code::Unsupported, format!("volume {name} belongs to the {first} backend"))
                .hint(format!("use --backend {first}, or another volume")))
        }
        None => Ok(()),
    }
}

/// Opens a volume's ext4 disk, which is formatted at its first use.
pub(crate) fn volume_disk(dir: &Path, backend: Backend, size: u64, read_only: bool) -> Result<File> {
    let path = disk_of(dir, backend);
    if !path.exists() {
        let draft = tempfile::NamedTempFile::new_in(dir)?;
        vm::format_disk(draft.as_file(), size)?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(&path) {
            // Another reader was quicker.
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => {}
            persisted => drop(persisted.map_err(io::Error::from)?),
        }
        fs_err::File::open(dir)?.sync_all()?;
    }
    Ok(fs_err::File::options().read(true).write(!read_only).open(path)?.into())
}

/// A reader cannot replay the journal that a crash has left.
pub(crate) fn require_clean(disk: &File, name: &str) -> Result<()> {
    const INCOMPATIBLE_FEATURES: u64 = 1024 + 0x60;
    const NEEDS_RECOVERY: u8 = 4;
    let mut features = [0];
    disk.read_exact_at(&mut features, INCOMPATIBLE_FEATURES)?;
    if features[0] & NEEDS_RECOVERY == 0 {
        return Ok(());
    }
    Err(Error::new(Code::InvalidState, format!("the last sandbox that wrote to volume {name} crashed"))
        .hint("mount it once without :ro, which repairs it"))
}
