//! Chooses the modules that a guest needs, and their order.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Result};

use crate::compression::{decompress, read_all, too_large};
use crate::corrupt;
use crate::elf::{self, Image};

pub const BUILTIN_LIST: &str = "modules.builtin";
/// Their file names in the initramfs start with two digits.
const MAX_MODULES: usize = 100;
const MAX_DEPTH: usize = 16;
const MAX_SPOOL: u64 = 4 << 30;

struct Driver {
    name: &'static str,
    /// A string that a kernel holds only if the driver is built in, for kernels that come with no list.
    mark: &'static str,
    required: bool,
}

const DRIVERS: [Driver; 8] = [
    Driver { name: "virtio_mmio", mark: "virtio-mmio\0", required: true },
    Driver { name: "virtio_blk", mark: "virtio_blk\0", required: true },
    Driver { name: "virtio_console", mark: "virtio-portsdev\0", required: true },
    Driver { name: "virtio_net", mark: "virtio_net\0", required: true },
    Driver { name: "erofs", mark: "erofs_inode\0", required: true },
    Driver { name: "overlay", mark: "ovl_inode\0", required: true },
    Driver { name: "ext4", mark: "ext4_inode_cache\0", required: true },
    Driver { name: "virtiofs", mark: "virtio-fs: ", required: false },
];

enum Place {
    File(PathBuf),
    Spool { offset: u64, length: usize },
}

/// The modules that came with a kernel, still compressed.
pub struct Available {
    places: HashMap<String, Place>,
    builtin: Option<HashSet<String>>,
    /// A package is read once, before it is known which modules are needed, so all of them wait here.
    spool: std::fs::File,
    spooled: u64,
}

#[derive(Default)]
pub struct Selection {
    /// Names and uncompressed contents, each after those that it needs.
    pub modules: Vec<(String, Vec<u8>)>,
    /// The drivers that the kernel has, in either form.
    pub drivers: Vec<String>,
}

/// The name of the module at `path`, if it is one.
pub fn module_name(path: &str) -> Option<String> {
    let file = path.rsplit('/').next()?;
    let stem = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"].iter().find_map(|suffix| file.strip_suffix(suffix))?;
    Some(stem.replace('-', "_"))
}

impl Available {
    pub fn new(scratch: &Path) -> Result<Available> {
        let spool = tempfile::tempfile_in(scratch)?;
        Ok(Available { places: HashMap::new(), builtin: None, spool, spooled: 0 })
    }

    pub fn add(&mut self, name: String, packed: &[u8]) -> Result<()> {
        if self.spooled > MAX_SPOOL {
            return Err(too_large(MAX_SPOOL));
        }
        self.spool.write_all(packed)?;
        self.places.insert(name, Place::Spool { offset: self.spooled, length: packed.len() });
        self.spooled += packed.len() as u64;
        Ok(())
    }

    pub fn add_builtin(&mut self, list: &[u8]) {
        self.builtin
            .get_or_insert_default()
            .extend(String::from_utf8_lossy(list).lines().filter_map(module_name));
    }

    /// Follows no link to a directory, such as `build`, which leads to the kernel's sources.
    pub fn add_directory(&mut self, top: &Path) -> Result<()> {
        let mut pending = vec![(top.to_owned(), 0)];
        while let Some((dir, depth)) = pending.pop() {
            for entry in fs_err::read_dir(dir)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    pending.extend((depth < MAX_DEPTH).then(|| (entry.path(), depth + 1)));
                } else if entry.file_name() == BUILTIN_LIST {
                    self.add_builtin(&read_all(fs_err::File::open(entry.path())?)?);
                } else if let Some(name) = module_name(&entry.file_name().to_string_lossy()) {
                    self.places.entry(name).or_insert_with(|| Place::File(entry.path()));
                }
            }
        }
        Ok(())
    }

    /// Fails with `MissingDependency` if more modules could help.
    pub fn select(&self, image: &Image) -> Result<Selection> {
        let mut walk = Walk { available: self, image, seen: HashSet::new(), chosen: Selection::default() };
        let mut lacking = Vec::new();
        for driver in &DRIVERS {
            let built_in = || match &self.builtin {
                Some(list) => list.contains(driver.name),
                None => memchr::memmem::find(&image.elf, driver.mark.as_bytes()).is_some(),
            };
            if self.places.contains_key(driver.name) {
                walk.visit(driver.name)?;
            } else if !built_in() {
                lacking.extend(driver.required.then_some(driver.name));
                continue;
            }
            walk.chosen.drivers.push(driver.name.into());
        }
        if !lacking.is_empty() {
            return Err(missing(format!("Linux {} has no driver for {}", image.release, lacking.join(", "))));
        }
        Ok(walk.chosen)
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        match &self.places[name] {
            Place::File(path) => decompress(&read_all(fs_err::File::open(path)?)?),
            &Place::Spool { offset, length } => {
                let mut packed = vec![0; length];
                self.spool.read_exact_at(&mut packed, offset)?;
                decompress(&packed)
            }
        }
    }

    /// A soft dependency may be an alias such as `crc32c`. Of the modules that answer to it, only the
    /// generic one is sure to load on every CPU.
    fn provider(&self, alias: &str) -> Option<String> {
        let name = alias.trim_start_matches("crypto-").replace('-', "_");
        [format!("{name}_generic"), name].into_iter().find(|name| self.places.contains_key(name))
    }
}

struct Walk<'a> {
    available: &'a Available,
    image: &'a Image,
    seen: HashSet<String>,
    chosen: Selection,
}

impl Walk<'_> {
    fn visit(&mut self, name: &str) -> Result<()> {
        if !self.seen.insert(name.into()) {
            return Ok(());
        }
        if self.seen.len() > MAX_MODULES {
            return Err(elf::unsupported(format!("its drivers need more than {MAX_MODULES} modules")));
        }
        let bytes = self.available.read(name).map_err(|error| error.context(format!("module {name}")))?;
        let info =
            elf::section(&bytes, ".modinfo").ok_or_else(|| corrupt(format!("module {name} is damaged")))?;
        let info = String::from_utf8_lossy(info).into_owned();
        let values = |key: &'static str| info.split('\0').filter_map(move |field| field.strip_prefix(key));

        let release = &self.image.release;
        if let Some(other) =
            values("vermagic=").filter_map(|magic| magic.split(' ').next()).find(|r| r != release)
        {
            return Err(Error::invalid(format!("module {name} is for Linux {other}, not {release}"))
                .hint("give the modules that were built with this kernel"));
        }
        for needed in values("depends=").flat_map(|list| list.split_terminator(',')) {
            let needed = needed.replace('-', "_");
            if !self.available.places.contains_key(&needed) {
                return Err(missing(format!("module {name} needs {needed}, which is missing")));
            }
            self.visit(&needed)?;
        }
        let (mut after, mut is_post) = (Vec::new(), false);
        for word in values("softdep=").flat_map(str::split_whitespace) {
            match (word, self.available.provider(word)) {
                ("pre:" | "post:", _) => is_post = word == "post:",
                (_, Some(module)) if is_post => after.push(module),
                (_, Some(module)) => self.visit(&module)?,
                (_, None) => {}
            }
        }
        self.chosen.modules.push((name.into(), bytes));
        after.iter().try_for_each(|module| self.visit(module))
    }
}

fn missing(message: String) -> Error {
    Error::new(Code::MissingDependency, message).hint(
        "give its modules with `--modules DIR`, or use the distribution's kernel: `marcot kernel install --package`",
    )
}
