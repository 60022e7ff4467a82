//! Volumes. Each is a directory with a record, whose lock a writer holds alone and readers together.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use marcot_api::{
    Backend, Code, Error, MountSource, Result, Size, Timestamp, VolumeCreate, VolumeInfo, Volumes,
};
use marcot_backend::mounts::{Source, volume_backend};
use marcot_backend::namespace::{remove_tree, tree_size};
use marcot_backend::vm::{DEFAULT_DISK, DISK_SIZE, MIN_DISK};
use marcot_store::check_name;
use serde::{Deserialize, Serialize};

use crate::sandbox::Sandbox;
use crate::{Engine, lifecycle, random_hex};

const RECORD: &str = "volume.json";
/// No volume's name starts so.
const TRASH: &str = ".trash-";

#[derive(Serialize, Deserialize)]
struct Record {
    created: Timestamp,
    size: Option<Size>,
}

pub(crate) struct Volume {
    name: String,
    dir: PathBuf,
    record: Record,
    file: File,
}

fn no_such_volume(name: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no volume named {name}"))
        .hint(format!("`marcot volume ls` lists them, and `marcot volume create {name}` makes it"))
}

impl Volume {
    pub fn source(self) -> Source {
        Source::Volume { dir: self.dir, name: self.name, size: self.record.size.map(|size| size.0) }
    }

    /// Whether the lock was free. It is held until the file is closed.
    fn try_lock(&self, shared: bool) -> Result<bool> {
        match if shared { self.file.try_lock_shared() } else { self.file.try_lock() } {
            Err(TryLockError::WouldBlock) => return Ok(false),
            locked => locked.map_err(io::Error::from)?,
        }
        // Whoever held it before may have removed the volume.
        let (held, named) = (self.file.metadata()?, std::fs::metadata(self.dir.join(RECORD)));
        if named.is_ok_and(|named| named.ino() == held.ino()) {
            Ok(true)
        } else {
            Err(no_such_volume(&self.name))
        }
    }

    /// The sandboxes that mount it, and whether read-only.
    fn users<'a>(&self, all: &'a [Sandbox]) -> Vec<(&'a Sandbox, bool)> {
        let own = MountSource::Volume(self.name.clone());
        let mount = |sandbox: &Sandbox| super::of(&sandbox.record.options).find(|mount| mount.source == own);
        all.iter().filter_map(|sandbox| Some((sandbox, mount(sandbox)?.read_only))).collect()
    }

    fn info(self, all: &[Sandbox]) -> VolumeInfo {
        let (users, backend) = (self.users(all), volume_backend(&self.dir));
        let writer = users.iter().find(|(it, read_only)| !read_only && lifecycle::is_live(it.record.state));
        VolumeInfo {
            created: self.record.created,
            size: self.record.size.or((backend == Some(Backend::Vm)).then_some(Size(DEFAULT_DISK))),
            used: Size(tree_size(&self.dir)),
            backend,
            sandboxes: users.iter().map(|(it, _)| it.name.clone()).collect(),
            writer: writer.map(|(it, _)| it.name.clone()),
            name: self.name,
        }
    }
}

impl Engine {
    pub(crate) fn volumes_dir(&self) -> PathBuf {
        self.home.root.join("volumes")
    }

    pub(super) fn volume(&self, name: &str) -> Result<Volume> {
        check_name(name)?;
        let dir = self.volumes_dir().join(name);
        let file = match fs_err::File::open(dir.join(RECORD)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(no_such_volume(name)),
            file => File::from(file?),
        };
        let record = serde_json::from_reader(io::BufReader::new(&file)).map_err(|error| {
            Error::new(Code::Corrupt, format!("cannot read {}: {error}", dir.join(RECORD).display()))
        })?;
        Ok(Volume { name: name.into(), dir, record, file })
    }

    pub(crate) fn create_volume(&self, VolumeCreate { name, size }: VolumeCreate) -> Result<VolumeInfo> {
        check_name(&name)?;
        if let Some(size) = size.filter(|size| !(MIN_DISK..=DISK_SIZE).contains(&size.0)) {
            return Err(Error::invalid(format!("a volume cannot have --size {size}")).hint(format!(
                "give it between {} and {}",
                Size(MIN_DISK),
                Size(DISK_SIZE)
            )));
        }
        self.home.make()?;
        let dir = self.volumes_dir().join(&name);
        fs_err::create_dir_all(&dir)?;
        let mut draft = tempfile::NamedTempFile::new_in(&dir)?;
        draft.write_all(
            &serde_json::to_vec(&Record { created: Timestamp::now(), size }).map_err(Error::internal)?,
        )?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(dir.join(RECORD)).map_err(|failure| match failure.error.kind() {
            io::ErrorKind::AlreadyExists => {
                Error::new(Code::AlreadyExists, format!("there already is a volume named {name}"))
                    .hint(format!("choose another name, or `marcot volume rm {name}` first"))
            }
            _ => failure.error.into(),
        })?;
        dir.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all())?;
        Ok(self.volume(&name)?.info(&[]))
    }

    /// The names in the directory of all volumes, sorted.
    fn volume_entries(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.volumes_dir()).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
        names.sort();
        names
    }

    pub(crate) fn list_volumes(&self) -> Result<Volumes> {
        let (all, names) = (self.sandboxes()?, self.volume_entries());
        let found = names.iter().filter(|name| !name.starts_with(TRASH)).map(|name| self.volume(name));
        let whole = found.filter(|it| !it.as_ref().is_err_and(|error| error.code == Code::NotFound));
        Ok(Volumes { volumes: whole.map(|volume| Ok(volume?.info(&all))).collect::<Result<_>>()? })
    }

    pub(crate) fn inspect_volume(&self, name: &str) -> Result<VolumeInfo> {
        Ok(self.volume(name)?.info(&self.sandboxes()?))
    }

    pub(crate) fn remove_volume(&self, name: &str) -> Result<()> {
        let (volume, all) = (self.volume(name)?, self.sandboxes()?);
        let users: Vec<_> = volume.users(&all).into_iter().map(|(it, _)| &*it.name).collect();
        if !users.is_empty() || !volume.try_lock(false)? {
            let users = if users.is_empty() { "a sandbox that is starting".into() } else { users.join(", ") };
            return Err(Error::new(Code::Busy, format!("volume {name} is in use by {users}"))
                .hint("`marcot rm` the sandboxes first; stopping them is not enough"));
        }
        fs_err::rename(&volume.dir, self.volumes_dir().join(format!("{TRASH}{}", random_hex::<8>())))?;
        // With it goes what an earlier removal was cut off from.
        let mut trash = self.volume_entries().into_iter().filter(|name| name.starts_with(TRASH));
        trash.try_for_each(|name| remove_tree(&self.volumes_dir().join(name)))
    }

    /// Takes the locks of a sandbox's volumes, which last until the files are closed.
    pub(crate) fn lock_volumes(&self, sandbox: &Sandbox) -> Result<Vec<File>> {
        let mut locks = Vec::new();
        for mount in super::of(&sandbox.record.options) {
            let MountSource::Volume(name) = &mount.source else { continue };
            let volume = self.volume(name)?;
            if !volume.try_lock(mount.read_only)? {
                let all = self.sandboxes()?;
                let others = volume
                    .users(&all)
                    .into_iter()
                    .filter(|(it, _)| it.id != sandbox.id && it.dir.is_locked());
                let others: Vec<_> = others.map(|(it, _)| &*it.name).collect();
                let others = if others.is_empty() { "another sandbox".into() } else { others.join(", ") };
                return Err(Error::new(Code::Busy, format!("volume {name} is in use by {others}"))
                    .hint("a volume has one writer or any number of readers (:ro); stop the other sandbox"));
            }
            locks.push(volume.file);
        }
        Ok(locks)
    }
}
