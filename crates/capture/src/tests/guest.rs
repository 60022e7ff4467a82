//! Random file operations. Many of them fail, as the tree happens not to suit them.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rand::prelude::*;
use rustix::fs::{CWD, FileType, Mode, RenameFlags, XattrFlags, makedev, mknodat};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

const NAMES: [&[u8]; 8] = [b"a", b"b", b"c", b"etc", b"hosts", b"x.o", b"\xff\n ", b"#1"];

/// The first byte of a file, mapped writable. It holds no descriptor.
pub struct Mapping(*mut u8);

impl Mapping {
    pub fn new(file: &File) -> Mapping {
        // SAFETY: the kernel chooses the address.
        let address = unsafe {
            mmap(std::ptr::null_mut(), 1, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)
        };
        Mapping(address.unwrap().cast())
    }

    pub fn change(&self) {
        // SAFETY: it is mapped, and no test empties a file that it has mapped.
        unsafe { self.0.write_volatile(self.0.read_volatile().wrapping_add(1)) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing else points into it.
        unsafe { munmap(self.0.cast(), 1) }.unwrap();
    }
}

pub fn open_rw(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

pub struct Guest {
    pub rng: StdRng,
    root: PathBuf,
    files: Vec<File>,
    mappings: Vec<Mapping>,
}

impl Guest {
    pub fn new(root: &Path, seed: u64) -> Guest {
        Guest {
            rng: StdRng::seed_from_u64(seed),
            root: root.to_owned(),
            files: Vec::new(),
            mappings: Vec::new(),
        }
    }

    pub fn close_all(&mut self) {
        self.files.clear();
        self.mappings.clear();
    }

    pub fn act(&mut self, steps: usize) {
        for _ in 0..steps {
            let (operation, old, new) = (self.rng.random_range(0..34), self.existing(), self.fresh());
            if self.step(operation, &old, &new).is_ok() {
                let shown = |path: &Path| path.strip_prefix(&self.root).unwrap().to_owned();
                eprintln!("  operation {operation} on {:?}, {:?}", shown(&old), shown(&new));
            }
        }
    }

    fn name(&mut self) -> &'static OsStr {
        OsStr::from_bytes(NAMES.choose(&mut self.rng).unwrap())
    }

    fn existing(&mut self) -> PathBuf {
        let mut path = self.root.clone();
        while path == self.root || self.rng.random_bool(0.7) {
            let mut children: Vec<_> =
                fs::read_dir(&path).into_iter().flatten().flatten().map(|child| child.path()).collect();
            children.sort();
            match children.choose(&mut self.rng) {
                Some(child) => path.clone_from(child),
                None if path == self.root => return path.join("a"),
                None => break,
            }
        }
        path
    }

    fn fresh(&mut self) -> PathBuf {
        let mut path = self.existing();
        if !path.is_dir() || self.rng.random_bool(0.3) {
            path.pop();
        }
        path.join(self.name())
    }

    /// Files are never empty, so that a mapping is always backed.
    fn scribble(&mut self, file: &File) -> io::Result<()> {
        let before = file.metadata()?;
        if before.len() > 0 && self.rng.random() {
            file.write_all_at(&[self.rng.random()], 0)?;
            return file.set_times(FileTimes::new().set_modified(before.modified()?));
        }
        let offset = if self.rng.random_bool(0.2) { self.rng.random_range(0..40_000) } else { 0 };
        file.write_all_at(&self.rng.random::<[u8; 9]>(), offset)
    }

    fn step(&mut self, operation: u32, old: &Path, new: &Path) -> io::Result<()> {
        let regular = |path: &Path| match fs::symlink_metadata(path)?.is_file() {
            true => open_rw(path),
            false => Err(io::ErrorKind::InvalidInput.into()),
        };
        match operation {
            0..=3 => self.scribble(&File::create_new(new)?)?,
            4..=7 => fs::create_dir(new)?,
            8 | 9 => self.scribble(&regular(old)?)?,
            // When ext4 refuses this, it changes the parent's mtime and tells nobody.
            10..=13 if fs::read_dir(new).is_ok_and(|mut children| children.next().is_some()) => {
                return Err(io::ErrorKind::DirectoryNotEmpty.into());
            }
            10..=13 => fs::rename(old, new)?,
            14 => rustix::fs::renameat_with(CWD, old, CWD, self.existing(), RenameFlags::EXCHANGE)?,
            15..=17 => fs::hard_link(old, new)?,
            18 | 19 => fs::remove_file(old)?,
            20 => {
                fs::remove_dir_all(old).or_else(|_| fs::remove_file(old))?;
                if self.rng.random() { fs::create_dir(old)? } else { self.scribble(&File::create_new(old)?)? }
            }
            21 => symlink(format!("nowhere{}", self.rng.random::<u8>()), new)?,
            22 => {
                let kinds = [FileType::Fifo, FileType::Socket, FileType::CharacterDevice];
                mknodat(CWD, new, *kinds.choose(&mut self.rng).unwrap(), Mode::RUSR, makedev(1, 3))?;
            }
            23 => fs::set_permissions(old, fs::Permissions::from_mode(self.rng.random_range(0..0o10000)))?,
            24 => lchown(old, Some(self.rng.random_range(0..3)), Some(self.rng.random_range(0..3)))?,
            25 => rustix::fs::lsetxattr(old, "user.test", &[self.rng.random()], XattrFlags::empty())?,
            26 => rustix::fs::lremovexattr(old, "user.test")?,
            27 => regular(old)?.set_len(self.rng.random_range(1..30_000))?,
            28 => self.files.push(regular(old)?),
            29 => self.mappings.push(Mapping::new(&regular(old)?)),
            30 => self.mappings.iter().for_each(Mapping::change),
            31 => {
                let file = self.files.choose(&mut self.rng).ok_or(io::ErrorKind::NotFound)?.try_clone()?;
                self.scribble(&file)?;
            }
            32 if self.rng.random() => drop((self.files.pop(), self.mappings.pop())),
            _ => {
                // A write by way of a link that is gone again, in a directory that is gone as well.
                regular(old)?;
                fs::create_dir(new)?;
                fs::hard_link(old, new.join("a"))?;
                self.scribble(&regular(&new.join("a"))?)?;
                fs::remove_dir_all(new)?;
            }
        }
        Ok(())
    }
}
