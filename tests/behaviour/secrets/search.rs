//! Looks for a text wherever a secret must not be.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use marcot_store::{Hash, Store};

use crate::harness::process::Process;

fn holds(bytes: &[u8], text: &str) -> bool {
    // SAFETY: both pointers are valid for their lengths. A loop would be far too slow in a debug build.
    !unsafe { libc::memmem(bytes.as_ptr().cast(), bytes.len(), text.as_ptr().cast(), text.len()) }.is_null()
}

fn holds_within(file: &File, (start, end): (u64, u64), text: &str) -> bool {
    const STEP: usize = 1 << 20;
    let mut buffer = vec![0; STEP + text.len()];
    (start..end)
        .step_by(STEP)
        .any(|at| file.read_at(&mut buffer, at).is_ok_and(|read| holds(&buffer[..read], text)))
}

/// The files below `dir` that hold it.
pub fn in_files(dir: &Path, text: &str) -> Vec<String> {
    let search = |entry: fs::DirEntry| match (entry.path(), entry.metadata()) {
        (path, Ok(found)) if found.is_dir() => in_files(&path, text),
        (path, Ok(found)) if found.is_file() => {
            let is_there = File::open(&path).is_ok_and(|file| holds_within(&file, (0, found.len()), text));
            Vec::from_iter(is_there.then(|| path.display().to_string()))
        }
        _ => Vec::new(),
    };
    fs::read_dir(dir).into_iter().flatten().flatten().flat_map(search).collect()
}

/// Whether an object holds it, once it is decompressed.
pub fn in_store(home: &Path, text: &str) -> bool {
    let store = Store::open(&home.join("store")).unwrap();
    let catalog = rusqlite::Connection::open(home.join("store/catalog")).unwrap();
    let mut all = catalog.prepare("SELECT hash FROM objects").unwrap();
    let hashes: Vec<[u8; 32]> = all.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    hashes.into_iter().any(|hash| holds(&store.get(Hash::from_bytes(hash)).unwrap().payload, text))
}

/// Whether the memory that a process can write holds it. That of QEMU includes all of its guest's.
pub fn in_memory(process: &Process, text: &str) -> bool {
    let Ok(memory) = File::open(format!("/proc/{}/mem", process.pid)) else { return false };
    let range = |line: &str| {
        let (start, end) = line.split_once(" rw")?.0.split_once('-')?;
        Some((u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?))
    };
    process.read("maps").lines().filter_map(range).any(|range| holds_within(&memory, range, text))
}
