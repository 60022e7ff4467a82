//! Stages a guest's mounts in the keeper's mount namespace.
//!
//! The guest's own namespace starts as a less privileged copy of that one, so the kernel locks their flags.

use std::ffi::CStr;
use std::fs::{File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use marcot_api::{Backend, Code, Error, Event, Result};
use marcot_protocol::attach::{self, Attachment};
use rustix::fs::{Mode, Stat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, unmount};
use rustix::thread::UnshareFlags;

use super::ids::Ids;
use super::lower::{Directories, FILES};
use super::{disk, patiently, userns};
use crate::Launch;
use crate::cache::Entry;
use crate::mounts::{self, Mounts, Source, Stage, VOLUME_FILES};

/// In the sandbox's directory, and as seen from the guest's root in the layer.
const STAGE: (&str, &CStr) = ("mounts", c"../../mounts");

/// What the agent has to put in place.
pub fn attachments(mounts: &Mounts) -> Vec<Attachment> {
    let numbered = mounts.list.iter().enumerate();
    numbered.map(|(number, mount)| mount.attachment(attach::Source::Staged(number), mounts.user)).collect()
}

/// Brings the stage, if there is one, to [`attach::STAGE`] below the current directory. It does not allocate.
pub fn bring_stage() -> Result<(), Errno> {
    if rustix::fs::stat(c"../../mounts/0").is_err() {
        return Ok(());
    }
    for dir in [c"run/marcot", c"run/marcot/mounts"] {
        rustix::fs::mkdir(dir, Mode::from_raw_mode(0o755))?;
    }
    mount_bind_recursive(STAGE.1, c"run/marcot/mounts")
}

/// Dropping it on the keeper's thread, after the guest, writes the volumes out.
#[derive(Default)]
pub struct Staged {
    at: Option<PathBuf>,
    /// Keeps the assets from being evicted.
    pub entries: Vec<Entry>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = self.at.as_ref().map(|at| unmount(at, UnmountFlags::DETACH));
    }
}

pub fn stage(directories: &Directories, launch: &Launch) -> Result<Staged> {
    let (Mounts { list, user }, ids, mut staged) = (&launch.mounts, directories.ids, Staged::default());
    if list.is_empty() {
        return Ok(staged);
    }
    let at = launch.dir.join(STAGE.0);
    fs_err::create_dir_all(&at)?;
    let stage = Stage::new(&at)?;
    staged.at = Some(at.clone());

    for (number, mount) in list.iter().enumerate() {
        let own = |dir: &Path| stage.bind(&mount.binds(number, &dir.canonicalize()?, &[])[0], |_| Ok(None));
        match &mount.source {
            Source::Host { dir, inner } => {
                if let Some(message) = caveat(ids, dir, user.0).filter(|_| !mount.read_only) {
                    (launch.report)(Event::Notice { message });
                }
                for bind in mount.binds(number, dir, inner) {
                    stage
                        .bind(&bind, |stat| ids.privileged.then(|| mapping(ids, stat, *user)).transpose())?;
                }
            }
            Source::Assets(tree) => {
                staged.entries = directories.over(*tree, *tree)?.entries;
                own(&staged.entries[0].path.join(FILES))?;
            }
            Source::Volume { dir, name, size } => {
                mounts::require_backend(dir, name, Backend::Namespace)?;
                let Some(size) = size else {
                    let files = dir.join(VOLUME_FILES);
                    if std::fs::create_dir(&files).is_ok() {
                        fs_err::set_permissions(&files, Permissions::from_mode(0o755))?;
                    }
                    give_to_guest(ids, &files)?;
                    own(&files)?;
                    continue;
                };
                if !ids.privileged {
                    let message =
                        format!("cannot enforce the size of volume {name}: only root can mount a disk");
                    return Err(Error::new(Code::Unsupported, message)
                        .hint("use --backend vm, or a volume without --size"));
                }
                let (disk, point) = (
                    mounts::volume_disk(dir, Backend::Namespace, *size, mount.read_only)?,
                    at.join(number.to_string()),
                );
                fs_err::create_dir(&point)?;
                attach_disk(ids, &disk, name, &point, mount.read_only)?;
            }
        }
    }
    Ok(staged)
}

/// What this backend cannot do for a writable mount, and `vm` can.
fn caveat(ids: &Ids, dir: &Path, user: u32) -> Option<String> {
    let is_open = |dir: &Path| dir.metadata().is_ok_and(|it| it.mode() & 0o001 != 0);
    let is_roots = dir.metadata().is_ok_and(|it| it.uid() == 0);
    let shown = dir.display();
    match ids.privileged {
        true => (is_roots && dir.ancestors().all(is_open)).then(|| {
            format!("the guest can leave setuid programs of root in {shown}, which other users can enter")
        }),
        false => (user != 0)
            .then(|| format!("in the guest, {shown} belongs to root and not to the sandbox's user")),
    }
}

/// Lets the guest's root, which may be nobody on the host, walk from its layer to the stage.
pub fn open_the_way(launch: &Launch, layer: &Path) -> io::Result<()> {
    let way = [layer, &launch.dir].into_iter().filter(|_| !launch.mounts.list.is_empty());
    way.into_iter().try_for_each(|dir| fs_err::set_permissions(dir, Permissions::from_mode(0o755)))
}

/// Gives what the host's root has just made to the guest's root.
fn give_to_guest(ids: &Ids, path: &Path) -> io::Result<()> {
    match fs_err::metadata(path)?.uid() {
        0 if ids.privileged => chown(path, ids.uids.to_host(0), ids.gids.to_host(0)),
        _ => Ok(()),
    }
}

fn attach_disk(ids: &Ids, disk: &File, name: &str, at: &Path, read_only: bool) -> Result<()> {
    // A loop device holds this lock until the last guest's mount is gone.
    patiently(ErrorKind::ResourceBusy, || {
        match if read_only { disk.try_lock_shared() } else { disk.try_lock() } {
            Err(TryLockError::WouldBlock) => {
                Err(io::Error::new(ErrorKind::ResourceBusy, "it is still mounted"))
            }
            locked => Ok(locked?),
        }
    })
    .map_err(|error| Error::from(error).context(format_args!("volume {name}")))?;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    if read_only {
        mounts::require_clean(disk, name)?;
        flags |= MountFlags::RDONLY;
    }
    let mounted = disk::device(disk)
        .and_then(|device| Ok(mount(device.path(), at, "ext4", flags, c"discard,noinit_itable")?));
    mounted.map_err(|error| Error::from(error).context(format_args!("cannot mount volume {name}")))?;
    if !read_only {
        give_to_guest(ids, at)?;
    }
    Ok(())
}

/// A user namespace through which the owner of a file is this user of the guest, and nobody else is anybody.
fn mapping(ids: &Ids, file: &Stat, (user, group): (u32, u32)) -> Result<OwnedFd> {
    let (child, mut socket) = userns::fork(|socket| {
        userns::unshare(UnshareFlags::NEWUSER)?;
        socket.write_all(&[0]).and_then(|()| socket.read_exact(&mut [0])).map_err(|_| Errno::PIPE)
    })?;
    let made = socket.read_exact(&mut [0]).and_then(|()| {
        for (name, owner, map, id) in
            [("uid_map", file.st_uid, &ids.uids, user), ("gid_map", file.st_gid, &ids.gids, group)]
        {
            let seen = map.to_host(map.shown(id)).ok_or(ErrorKind::InvalidInput)?;
            std::fs::write(format!("/proc/{child}/{name}"), format!("{owner} {seen} 1"))?;
        }
        File::open(format!("/proc/{child}/ns/user"))
    });
    let _ = socket.shutdown(std::net::Shutdown::Both);
    let _ = userns::wait(child);
    Ok(made.map_err(|error| userns::refused("map the owner of a mount", error))?.into())
}
