//! The writable layer in a sandbox's directory: a file of blocks, and a record of what they lie on.
//!
//! A new guest starts while the old may still run, so each has a file of its own, and the record says whose counts.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Result};
use marcot_store::{Batch, Hash, Store};
use serde::{Deserialize, Serialize};

use super::disk::Disks;
use super::state::Root;
use crate::Remains;
use crate::cache::boot_id;

const RECORD: &str = "layer.json";
const BLOCKS: &str = "blocks-";
/// The pins for the disks, and for what only a running guest needs.
const DISK_PINS: &str = "vm.disks";
const GUEST_PINS: &str = "vm.guest";

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    blocks: String,
    root: Root,
    /// The boot of the host in which a guest last wrote, unless the layer was synced after that.
    open_in: Option<String>,
}

fn read(dir: &Path) -> Option<Record> {
    serde_json::from_slice(&std::fs::read(dir.join(RECORD)).ok()?).ok()
}

pub fn remains(dir: &Path) -> Remains {
    match read(dir).filter(|record| dir.join(&record.blocks).exists()) {
        Some(Record { open_in: None, .. }) => Remains::Whole,
        Some(Record { open_in, .. }) if open_in == boot_id().ok() => Remains::Behind,
        _ => Remains::Nothing,
    }
}

pub struct Layer {
    dir: PathBuf,
    owner: String,
    record: Record,
    /// Whether the directory's record has ever named it. If not, dropping it removes its file.
    recorded: bool,
}

impl Layer {
    /// An empty layer over `root`. Until [`Layer::adopt`], an earlier one is untouched.
    pub fn create(store: &Store, dir: &Path, owner: &str, root: Root) -> Result<(Layer, Disks)> {
        let made = tempfile::Builder::new().prefix(BLOCKS).tempfile_in(dir)?;
        let (file, path) = made.keep().map_err(io::Error::from)?;
        let blocks = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let record = Record { blocks, root, open_in: Some(boot_id()?) };
        let layer = Layer { dir: dir.into(), owner: owner.into(), record, recorded: false };
        Ok((layer, Disks::open(store, Some(root), file)?))
    }

    /// The layer that an earlier guest left.
    pub fn reopen(store: &Store, dir: &Path, owner: &str) -> Result<(Layer, Disks)> {
        let mut record = read(dir).filter(|_| remains(dir) != Remains::Nothing).ok_or_else(|| {
            Error::new(Code::InvalidState, format!("there is no writable layer in {}", dir.display()))
        })?;
        let file = fs_err::File::options().read(true).write(true).open(dir.join(&record.blocks))?;
        let disks = Disks::open(store, Some(record.root), file.into())?;
        record.open_in = Some(boot_id()?);
        Ok((Layer { dir: dir.into(), owner: owner.into(), record, recorded: true }, disks))
    }

    /// Comes before a guest may write to a reopened layer.
    pub fn mark_open(&self) -> Result<()> {
        if self.recorded { self.write(&self.record, true) } else { Ok(()) }
    }

    /// Makes it the sandbox's layer in place of any other, commits `batch`, and pins the disks and `guest`.
    pub fn adopt(&mut self, batch: &Batch, guest: &[Hash]) -> Result<()> {
        if !self.recorded {
            // No record may outlive its pins.
            self.forget()?;
        }
        batch.commit(|catalog| {
            catalog.pin(&self.owner, DISK_PINS, &Vec::from_iter(self.record.root.refs()))?;
            catalog.pin(&self.owner, GUEST_PINS, guest)
        })?;
        if !self.recorded {
            self.write(&self.record, false)?;
            self.recorded = true;
        }
        for entry in fs_err::read_dir(&self.dir)?.flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(BLOCKS) && name != self.record.blocks)
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// Replaces the pins for what the running guest needs beside its disks.
    pub fn pin(&self, store: &Store, guest: &[Hash]) -> Result<()> {
        if self.is_current() {
            store.write(|catalog| catalog.pin(&self.owner, GUEST_PINS, guest))
        } else {
            Ok(())
        }
    }

    /// Leaves it whole even after a loss of power. Its guest has ended cleanly.
    pub fn keep(&self, store: &Store, disks: &Disks) -> Result<()> {
        if !self.is_current() {
            return Ok(());
        }
        disks.writable.sync()?;
        store.write(|catalog| catalog.unpin(&self.owner, GUEST_PINS))?;
        store.sync()?;
        self.write(&Record { open_in: None, ..self.record.clone() }, true)
    }

    pub fn discard(&self, store: &Store) -> Result<()> {
        if !self.is_current() {
            return Ok(());
        }
        self.forget()?;
        fs_err::remove_file(self.dir.join(&self.record.blocks))?;
        store.write(|catalog| {
            catalog.unpin(&self.owner, DISK_PINS)?;
            catalog.unpin(&self.owner, GUEST_PINS)
        })
    }

    fn is_current(&self) -> bool {
        read(&self.dir).is_some_and(|record| record.blocks == self.record.blocks)
    }

    /// Removes the directory's record.
    fn forget(&self) -> Result<()> {
        let Some(record) = read(&self.dir) else { return Ok(()) };
        fs_err::remove_file(self.dir.join(RECORD))?;
        if record.open_in.is_none() {
            File::open(&self.dir)?.sync_all()?;
        }
        Ok(())
    }

    fn write(&self, record: &Record, durably: bool) -> Result<()> {
        let draft = self.dir.join("layer.new");
        let mut file = fs_err::File::create(&draft)?;
        file.write_all(&serde_json::to_vec(record).map_err(Error::internal)?)?;
        if durably {
            file.sync_all()?;
        }
        fs_err::rename(draft, self.dir.join(RECORD))?;
        if durably {
            File::open(&self.dir)?.sync_all()?;
        }
        Ok(())
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        if !self.recorded {
            let _ = std::fs::remove_file(self.dir.join(&self.record.blocks));
        }
    }
}
