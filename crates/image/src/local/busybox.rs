//! `builtin:busybox`: a small root around the host's own static busybox.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use marcot_api::{Code, Error, Result};
use marcot_store::Special;

use crate::Env;
use crate::tar::writer::Writer;
use crate::tar::{Member, Shape};

const REMEDY: &str = "install the package busybox-static (on Fedora and Arch: busybox), or set MARCOT_BUSYBOX to a static busybox";
const NAMES: [&str; 3] = ["busybox", "busybox.static", "busybox-static"];
const PLACES: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"];

const DIRECTORIES: [(&str, u16); 20] = [
    ("bin", 0o755),
    ("dev", 0o755),
    ("etc", 0o755),
    ("home", 0o755),
    ("lib", 0o755),
    ("mnt", 0o755),
    ("proc", 0o555),
    ("root", 0o700),
    ("run", 0o755),
    ("sbin", 0o755),
    ("sys", 0o555),
    ("tmp", 0o1777),
    ("usr", 0o755),
    ("usr/bin", 0o755),
    ("usr/lib", 0o755),
    ("usr/sbin", 0o755),
    ("var", 0o755),
    ("var/lib", 0o755),
    ("var/log", 0o755),
    ("var/tmp", 0o1777),
];
const FILES: [(&str, &str); 4] = [
    ("etc/group", "root:x:0:\nnobody:x:65534:\n"),
    ("etc/os-release", "NAME=BusyBox\nID=busybox\n"),
    ("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n"),
    ("usr/lib/os-release", "NAME=BusyBox\nID=busybox\n"),
];

/// The first static busybox in the system's directories or on the PATH.
pub fn find(env: &Env) -> Result<PathBuf> {
    let path = env("PATH").unwrap_or_default();
    let dirs =
        PLACES.iter().map(PathBuf::from).chain(std::env::split_paths(&path).filter(|dir| dir.is_absolute()));
    let candidates: Vec<PathBuf> = match env("MARCOT_BUSYBOX") {
        Some(chosen) => vec![std::path::absolute(chosen)?],
        None => dirs.flat_map(|dir| NAMES.map(|name| dir.join(name))).collect(),
    };
    let mut why = String::from("no busybox is installed");
    for candidate in candidates {
        let Ok(file) = File::open(&candidate) else { continue };
        if is_static(&file) == Some(true) {
            return Ok(candidate);
        }
        why = format!("{} is not statically linked", candidate.display());
    }
    Err(Error::new(Code::MissingDependency, why).hint(REMEDY))
}

/// Whether it is an ELF program that asks for no interpreter.
fn is_static(file: &File) -> Option<bool> {
    const PT_INTERP: u64 = 3;
    let mut header = [0; 64];
    file.read_exact_at(&mut header, 0).ok()?;
    let &[0x7f, b'E', b'L', b'F', class, order, ..] = &header else { return None };
    let number = |bytes: &[u8]| {
        let push = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        if order == 1 { bytes.iter().rev().fold(0, push) } else { bytes.iter().fold(0, push) }
    };
    let (table, sizes) = if class == 1 { (28..32, 42) } else { (32..40, 54) };
    let size =
        usize::try_from(number(&header[sizes..sizes + 2])).ok().filter(|size| (4..=64).contains(size))?;
    let mut segments = vec![0; size * usize::try_from(number(&header[sizes + 2..sizes + 4])).ok()?];
    file.read_exact_at(&mut segments, number(&header[table])).ok()?;
    Some(segments.chunks(size).all(|segment| number(&segment[..4]) != PT_INTERP))
}

pub fn write(program: &Path, out: impl Write) -> Result<()> {
    let unusable = |why: String| {
        Error::new(Code::MissingDependency, format!("{} does not list its applets: {why}", program.display()))
            .hint(REMEDY)
    };
    let listed = Command::new(program).arg0("busybox").arg("--list-full").stdin(Stdio::null()).output();
    let listed = listed.map_err(|error| unusable(error.to_string()))?;
    let listed = String::from_utf8_lossy(&listed.stdout);
    // All are in /bin, as in Docker's image, and also where scripts expect them.
    let mut applets = BTreeSet::new();
    for (dir, name) in listed.lines().filter_map(|line| line.rsplit_once('/')) {
        applets.extend([format!("bin/{name}"), format!("{dir}/{name}")]);
    }
    applets.remove("bin/busybox");
    if !applets.contains("bin/sh") {
        return Err(unusable("`sh` is not among them".into()));
    }

    let mut tar = Writer::new(out, u64::MAX);
    for (path, mode) in DIRECTORIES {
        tar.add(&Member::plain(path, mode, Shape::Dir))?;
    }
    let binary = fs_err::read(program)?;
    let texts = FILES.map(|(path, text)| (path, 0o644, text.as_bytes()));
    for (path, mode, content) in texts.into_iter().chain([("bin/busybox", 0o755, binary.as_slice())]) {
        tar.add_with(&Member::plain(path, mode, Shape::file(content.len() as u64)), |_, out| {
            out.write_all(content)
        })?;
    }
    for path in applets {
        let up = if path.starts_with("bin/") {
            String::new()
        } else {
            "../".repeat(path.matches('/').count()) + "bin/"
        };
        tar.add(&Member::plain(
            &path,
            0o777,
            Shape::Special(Special::Symlink(format!("{up}busybox").into_bytes().into())),
        ))?;
    }
    Ok(tar.finish()?)
}
