//! The directory of one installed kernel.

use std::io::{self, Write};
use std::path::Path;

use marcot_api::{KernelInfo, Result, Size};
use marcot_protocol::MODULES_DIR;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::damaged;
use crate::source::Parts;

pub const ELF: &str = "vmlinux";
const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub id: String,
    pub release: String,
    source: String,
    elf: Hashed,
    /// In load order.
    pub modules: Vec<Module>,
    pub drivers: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Module {
    name: String,
    pub file: Hashed,
}

#[derive(Serialize, Deserialize)]
pub struct Hashed {
    /// Within the kernel's directory, and for a module within the initramfs too.
    pub path: String,
    size: u64,
    sha256: String,
}

impl Hashed {
    fn write(dir: &Path, path: String, bytes: &[u8]) -> Result<Hashed> {
        write_synced(&dir.join(&path), bytes)?;
        Ok(Hashed { path, size: bytes.len() as u64, sha256: hex::encode(Sha256::digest(bytes)) })
    }

    /// The contents, or what is wrong with them.
    pub fn read(&self, dir: &Path) -> Result<Vec<u8>, String> {
        let path = dir.join(&self.path);
        let bytes = fs_err::read(&path).map_err(|error| error.to_string())?;
        if hex::encode(Sha256::digest(&bytes)) != self.sha256 {
            return Err(format!("{} does not match its SHA-256", path.display()));
        }
        Ok(bytes)
    }
}

impl Manifest {
    pub fn read(dir: &Path) -> Result<Option<Manifest>> {
        let path = dir.join(MANIFEST);
        match fs_err::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => serde_json::from_slice(&bytes?)
                .map_err(|error| damaged(format!("{} cannot be read: {error}", path.display()))),
        }
    }

    pub fn require(dir: &Path) -> Result<Manifest> {
        Manifest::read(dir)?.ok_or_else(|| damaged(format!("{} is missing", dir.join(MANIFEST).display())))
    }

    pub fn info(&self, current: bool) -> KernelInfo {
        KernelInfo {
            id: self.id.clone(),
            release: self.release.clone(),
            source: self.source.clone(),
            modules: self.modules.iter().map(|module| module.name.clone()).collect(),
            size: Size(self.files().map(|file| file.size).sum()),
            current,
        }
    }

    fn files(&self) -> impl Iterator<Item = &Hashed> {
        std::iter::once(&self.elf).chain(self.modules.iter().map(|module| &module.file))
    }
}

/// What is wrong with the kernel in `dir`.
pub fn faults(dir: &Path) -> Vec<String> {
    match Manifest::require(dir) {
        Ok(manifest) => manifest.files().filter_map(|file| file.read(dir).err()).collect(),
        Err(_) => vec![format!("{} is missing or cannot be read", dir.join(MANIFEST).display())],
    }
}

/// Builds the kernel's directory in `scratch`, and moves it into `kernels` in one step.
pub fn write(parts: &Parts, scratch: &Path, kernels: &Path) -> Result<Manifest> {
    let staged = scratch.join("staged");
    fs_err::create_dir_all(staged.join(MODULES_DIR))?;
    let mut manifest = Manifest {
        id: String::new(),
        release: parts.release.clone(),
        source: parts.source.clone(),
        elf: Hashed::write(&staged, ELF.into(), &parts.elf)?,
        modules: Vec::new(),
        drivers: parts.selection.drivers.clone(),
    };
    for (index, (name, bytes)) in parts.selection.modules.iter().enumerate() {
        let file = Hashed::write(&staged, format!("{MODULES_DIR}/{index:02}-{name}.ko"), bytes)?;
        manifest.modules.push(Module { name: name.clone(), file });
    }
    let digest = manifest.files().fold(Sha256::new(), |digest, file| digest.chain_update(&file.sha256));
    manifest.id = hex::encode(&digest.finalize()[..8]);
    write_synced(&staged.join(MANIFEST), &serde_json::to_vec_pretty(&manifest).map_err(io::Error::from)?)?;
    for dir in [staged.join(MODULES_DIR), staged.clone()] {
        fs_err::File::open(dir)?.sync_all()?;
    }

    let target = kernels.join(&manifest.id);
    if !target.exists() {
        fs_err::rename(&staged, &target)?;
    } else if faults(&target).is_empty() {
        fs_err::rename(staged.join(MANIFEST), target.join(MANIFEST))?;
    } else {
        renameat_with(CWD, &staged, CWD, &target, RenameFlags::EXCHANGE).map_err(io::Error::from)?;
    }
    Ok(manifest)
}

fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs_err::File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}
