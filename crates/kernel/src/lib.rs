//! Installs guest kernels and builds their initramfs.
//!
//! An installed kernel is a directory, named for its contents, that holds the uncompressed ELF, the few
//! modules that a guest needs, and a manifest of their hashes. The link `current` names the one in use.

mod apt;
mod build;
mod compression;
mod config;
mod deb;
mod download;
mod elf;
mod initramfs;
mod installed;
mod modules;
mod source;

use std::fs::TryLockError;
use std::io;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Event, KernelInfo, KernelSource, Reporter, Result};

pub use crate::download::download;
use crate::installed::{ELF, Manifest};
use crate::source::{Fetcher, Host};

const CURRENT: &str = "current";
const LOCK: &str = ".lock";
/// Belongs to whoever holds the lock.
const SCRATCH: &str = ".scratch";
const REINSTALL: &str = "install it again with `marcot kernel install`";

/// The installed kernels.
#[derive(Clone)]
pub struct Kernels {
    dir: PathBuf,
    report: Reporter,
    host: Host,
}

/// An installed kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// Follows from the ELF and the modules, wherever they came from.
    pub id: String,
    pub release: String,
    /// The uncompressed ELF, for PVH.
    pub elf: PathBuf,
}

impl Kernels {
    pub fn new(dir: &Path, report: Reporter) -> Kernels {
        Kernels { dir: dir.to_owned(), report, host: Host::default() }
    }

    /// Installs a kernel and makes it the current one. Installing a damaged one again repairs it.
    pub fn install(&self, source: &KernelSource) -> Result<KernelInfo> {
        let _lock = self.lock()?;
        Ok(self.install_locked(source)?.info(true))
    }

    /// The kernel for new guests, which is installed first if there is none.
    pub fn current(&self) -> Result<Kernel> {
        if let Some(kernel) = self.installed()? {
            return Ok(kernel);
        }
        let _lock = self.lock()?;
        if let Some(kernel) = self.installed()? {
            return Ok(kernel);
        }
        self.notice("installing a guest kernel; this is needed only once");
        Ok(self.kernel(self.install_locked(&KernelSource::Auto)?))
    }

    /// The kernel for new guests, if there is one already.
    pub fn installed(&self) -> Result<Option<Kernel>> {
        let Some(manifest) = Manifest::read(&self.dir.join(CURRENT))? else { return Ok(None) };
        let kernel = self.kernel(manifest);
        fs_err::metadata(&kernel.elf).map_err(|error| damaged(error.to_string()))?;
        Ok(Some(kernel))
    }

    /// The current kernel comes first.
    pub fn list(&self) -> Result<Vec<KernelInfo>> {
        let current = std::fs::read_link(self.dir.join(CURRENT)).ok();
        let mut kernels = Vec::new();
        for dir in self.directories()? {
            let manifest = Manifest::require(&dir)?;
            kernels.push(manifest.info(current.as_deref() == Some(Path::new(&manifest.id))));
        }
        kernels.sort_by_key(|kernel| (!kernel.current, kernel.release.clone()));
        Ok(kernels)
    }

    /// Lists the kernels if every file matches its hash, and otherwise names those that do not.
    pub fn verify(&self) -> Result<Vec<KernelInfo>> {
        let faults: Vec<_> = self.directories()?.iter().flat_map(|dir| installed::faults(dir)).collect();
        if faults.is_empty() {
            return self.list();
        }
        Err(damaged(faults.join("; ")).hint(format!("{REINSTALL}, or delete its directory")))
    }

    fn kernel(&self, manifest: Manifest) -> Kernel {
        Kernel { elf: self.dir.join(&manifest.id).join(ELF), id: manifest.id, release: manifest.release }
    }

    fn directories(&self) -> Result<Vec<PathBuf>> {
        let entries = match fs_err::read_dir(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut found = Vec::new();
        for entry in entries {
            let entry = entry?;
            if entry.file_name() != SCRATCH && entry.file_type()?.is_dir() {
                found.push(entry.path());
            }
        }
        found.sort();
        Ok(found)
    }

    fn lock(&self) -> Result<std::fs::File> {
        fs_err::create_dir_all(&self.dir)?;
        let (file, _) = fs_err::File::create(self.dir.join(LOCK))?.into_parts();
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                self.notice("waiting for another marcot, which is installing a guest kernel");
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        Ok(file)
    }

    fn install_locked(&self, source: &KernelSource) -> Result<Manifest> {
        let scratch = std::path::absolute(self.dir.join(SCRATCH))?;
        if scratch.exists() {
            fs_err::remove_dir_all(&scratch)?;
        }
        fs_err::create_dir(&scratch)?;
        let fetcher = Fetcher { host: &self.host, scratch: &scratch, report: &self.report };
        let outcome = fetcher.fetch(source).and_then(|parts| {
            let manifest = installed::write(&parts, &scratch, &self.dir)?;
            fs_err::os::unix::fs::symlink(&manifest.id, scratch.join(CURRENT))?;
            fs_err::rename(scratch.join(CURRENT), self.dir.join(CURRENT))?;
            fs_err::File::open(&self.dir)?.sync_all()?;
            Ok(manifest)
        });
        // What cannot be removed now is removed by the next installation.
        let _ = fs_err::remove_dir_all(&scratch);
        outcome
    }

    fn notice(&self, message: &str) {
        (self.report)(Event::Notice { message: message.into() });
    }
}

impl Kernel {
    /// An uncompressed cpio archive with `agent` as its init, and this kernel's modules. The same agent and
    /// kernel always give the same bytes.
    pub fn initramfs(&self, agent: &[u8]) -> Result<Vec<u8>> {
        let dir = self.elf.parent().unwrap_or(&self.elf);
        let modules = Manifest::require(dir)?.modules;
        let files = modules.iter().map(|module| Ok((module.file.path.as_str(), module.file.read(dir)?)));
        Ok(initramfs::build(agent, &files.collect::<Result<Vec<_>, String>>().map_err(damaged)?))
    }

    /// Whether the driver is built in or among the modules. Only `virtiofs` may be missing.
    pub fn has_driver(&self, name: &str) -> Result<bool> {
        let manifest = Manifest::require(self.elf.parent().unwrap_or(&self.elf))?;
        Ok(manifest.drivers.iter().any(|driver| driver == name))
    }
}

fn damaged(fault: String) -> Error {
    Error::new(Code::Corrupt, format!("a guest kernel is damaged: {fault}")).hint(REINSTALL)
}

/// For input that is not what it should be.
fn corrupt(message: impl Into<String>) -> Error {
    Error::new(Code::Corrupt, message).hint("fetch the kernel again, or choose another")
}

#[cfg(test)]
mod tests;
