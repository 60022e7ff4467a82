//! Puts tmpfs, host directories, volumes and assets in their places.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use marcot_protocol::attach::{Attachment, STAGE, STAGE_TAG, Source};
use marcot_protocol::{Cause, Failure, Outcome, Setup, Tmpfs};
use rustix::fs::{AtFlags, Gid, OFlags, Uid};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, mount_remount, unmount};

use crate::failure::{Context, tolerate};
use crate::guest::guest;
use crate::{paths, vm};

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

#[derive(Clone, PartialEq)]
enum Wanted {
    Tmpfs(Tmpfs),
    Attachment(Attachment),
}

impl Wanted {
    fn path(&self) -> &str {
        match self {
            Wanted::Tmpfs(Tmpfs { path, .. }) | Wanted::Attachment(Attachment { path, .. }) => path,
        }
    }
}

/// What earlier calls have mounted.
#[derive(Default)]
pub struct Mounts {
    mounted: RefCell<Vec<Wanted>>,
    /// The roots of the disks that can be written.
    writable: RefCell<Vec<OwnedFd>>,
}

impl Mounts {
    pub fn apply(&self, setup: &Setup) -> Outcome<()> {
        let mut mounted = self.mounted.borrow_mut();
        // Saved memory may hold disks that this sandbox has not been given, or that have changed since.
        for index in (0..mounted.len()).rev() {
            if let Wanted::Attachment(old) = &mounted[index]
                && !setup.mounts.contains(old)
            {
                let _ = unmount(&old.path, UnmountFlags::empty());
                require_unused(old)?;
                mounted.remove(index);
            }
        }

        let tmpfs = setup.tmpfs.iter().cloned().map(Wanted::Tmpfs);
        let mut wanted: Vec<_> = tmpfs.chain(setup.mounts.iter().cloned().map(Wanted::Attachment)).collect();
        wanted.retain(|new| mounted.iter().all(|old| old.path() != new.path()));
        // Parents first, or they would cover what is below them.
        wanted.sort_by_key(|it| it.path().len());
        let is_staged =
            |it: &Wanted| matches!(it, Wanted::Attachment(Attachment { source: Source::Staged(_), .. }));
        let staged = wanted.iter().any(is_staged);
        if staged && !guest().confined {
            fs::create_dir_all(STAGE).context(STAGE)?;
            mount(STAGE_TAG, STAGE, "virtiofs", INERT, c"").context("mounting the host's directories")?;
        }
        for new in wanted {
            match &new {
                Wanted::Tmpfs(tmpfs) => mount_tmpfs(tmpfs)?,
                Wanted::Attachment(attachment) => self.attach(attachment)?,
            }
            mounted.push(new);
        }
        if staged {
            unmount(STAGE, UnmountFlags::DETACH).context(STAGE)?;
            tolerate(fs::remove_dir(STAGE).context(STAGE));
        }
        Ok(())
    }

    fn attach(&self, Attachment { path, source, read_only, owner }: &Attachment) -> Outcome<()> {
        let what = format!("mounting {path}");
        let point = mount_point(path, &what)?;
        let point = paths::by_descriptor(&point);
        let flags = if *read_only { INERT | MountFlags::RDONLY } else { INERT };
        match source {
            Source::Staged(number) => {
                mount_bind_recursive(format!("{STAGE}/{number}"), point).context(&what)?;
                if *read_only && !guest().confined {
                    mount_remount(path, flags | MountFlags::BIND, c"").context(&what)?;
                }
            }
            Source::Disk { serial, kind, .. } => {
                let options = match (&**kind, read_only) {
                    ("ext4", true) => c"noload",
                    ("ext4", false) => c"noinit_itable,discard",
                    _ => c"",
                };
                let disks = vm::Disks::find();
                mount(disks.fresh(serial)?, point, kind, flags | MountFlags::NOATIME, options)
                    .context(&what)?;
            }
        }
        let Some((user, group)) = *owner else { return Ok(()) };
        let root = paths::open(path.as_bytes(), OFlags::RDONLY | OFlags::DIRECTORY).context(&what)?;
        // Databases want an empty directory. This one is needed only by fsck, which makes it again.
        let _ = rustix::fs::unlinkat(&root, "lost+found", AtFlags::REMOVEDIR);
        if rustix::fs::fstat(&root).context(&what)?.st_uid == 0
            && paths::names(&root).context(&what)?.is_empty()
        {
            let given = rustix::fs::fchown(&root, Some(Uid::from_raw(user)), Some(Gid::from_raw(group)));
            tolerate(given.context(&what));
        }
        self.writable.borrow_mut().extend(matches!(source, Source::Disk { .. }).then_some(root));
        Ok(())
    }

    /// Seals every disk, even after one has failed.
    pub fn seal(&self) -> Outcome<()> {
        let sealed: Vec<_> = self.writable.borrow().iter().map(vm::seal).collect();
        sealed.into_iter().collect::<std::io::Result<()>>().context("syncing a volume")
    }
}

/// A file system keeps its device to itself for as long as anything holds it.
fn require_unused(Attachment { path, source, .. }: &Attachment) -> Outcome<()> {
    let Source::Disk { serial, .. } = source else { return Ok(()) };
    let alone = File::options().read(true).custom_flags(libc::O_EXCL).open(vm::Disks::find().device(serial)?);
    alone.map(drop).map_err(|_| {
        let message = format!(
            "the saved processes use {path}, which this sandbox lacks or which has changed since; \
             --files restores the files without them"
        );
        Failure::new(Cause::Condition, message)
    })
}

/// Opens a directory to mount on, and makes it if it is missing.
fn mount_point(path: &str, what: &str) -> Outcome<OwnedFd> {
    let target = paths::make_dirs(path.as_bytes()).context(what)?;
    let (stat, root) = (rustix::fs::fstat(&target).context(what)?, rustix::fs::stat("/").context(what)?);
    if stat.st_dev == guest().proc_device || (stat.st_dev, stat.st_ino) == (root.st_dev, root.st_ino) {
        return Err(Failure::new(
            Cause::Invalid,
            format!("{what}: it would cover the root or a part of /proc"),
        ));
    }
    Ok(target)
}

fn mount_tmpfs(tmpfs: &Tmpfs) -> Outcome<()> {
    let what = format!("mounting a tmpfs on {}", tmpfs.path);
    let target = mount_point(&tmpfs.path, &what)?;
    let size = tmpfs.size.map(|size| format!(",size={size}")).unwrap_or_default();
    let options = std::ffi::CString::new(format!("mode=1777{size}")).context(&what)?;
    mount("tmpfs", paths::by_descriptor(&target), "tmpfs", INERT, &*options).context(&what)
}
