//! Compiles a small kernel, with its drivers built in.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use marcot_api::{Code, Error, Event, Result};

use crate::apt::Apt;
use crate::compression::{decoder, read_all, unreadable};
use crate::config::Config;
use crate::deb;
use crate::elf::Image;
use crate::modules::{Available, BUILTIN_LIST};
use crate::source::{Fetcher, Parts};

const PROGRAMS: [&str; 5] = ["make", "gcc", "flex", "bison", "bc"];
const INSTALL_TOOLS: &str = "on Debian or Ubuntu: `sudo apt install make gcc flex bison bc libelf-dev`";
/// So that the same source and compiler give the same kernel, and it says nothing of who built it.
const STAMPS: [(&str, &str); 4] = [
    ("KBUILD_BUILD_TIMESTAMP", "Thu Jan  1 00:00:00 UTC 1970"),
    ("KBUILD_BUILD_USER", "marcot"),
    ("KBUILD_BUILD_HOST", "marcot"),
    ("KBUILD_BUILD_VERSION", "1"),
];
const LOG_LINES: usize = 12;

impl Fetcher<'_> {
    /// From a directory, archive or package at `path`, or else from the distribution's package.
    pub fn build(
        &self,
        package: Option<&str>,
        path: Option<&Path>,
        set: &BTreeMap<String, String>,
    ) -> Result<Parts> {
        let config = Config::new(set)?;
        if package.is_some() && path.is_some() {
            return Err(Error::invalid("a kernel is built from a package or from a path").hint("give one"));
        }
        require_tools()?;
        let (path, origin) = match path {
            Some(path) => (std::path::absolute(path)?, std::path::absolute(path)?.display().to_string()),
            None => Apt::new(self)?.download_source(package).map(|it| (it.path, it.name))?,
        };
        let tree = self.tree(&path).map_err(|error| error.context(&origin))?;
        let out = self.scratch.join("out");
        fs_err::create_dir(&out)?;
        fs_err::write(out.join("wanted.config"), config.fragment())?;
        make(&tree, &out, &["KCONFIG_ALLCONFIG=wanted.config", "allnoconfig"])?;
        let known = known_options(&tree)?;
        config.check(&fs_err::read_to_string(out.join(".config"))?, |name| known.contains(name))?;

        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let message = format!("compiling {origin} with {jobs} jobs; this takes some minutes");
        (self.report)(Event::Notice { message });
        make(&tree, &out, &[&format!("--jobs={jobs}"), "vmlinux"])?;

        let image = Image::parse(&read_all(fs_err::File::open(out.join("vmlinux"))?)?)?;
        let mut available = Available::new(self.scratch)?;
        available.add_builtin(&fs_err::read(out.join(BUILTIN_LIST))?);
        let (selection, source) = (available.select(&image)?, format!("built from {origin}"));
        Ok(Parts { selection, release: image.release, elf: image.elf, source })
    }

    /// The top of the source, which is unpacked if need be.
    fn tree(&self, path: &Path) -> Result<PathBuf> {
        let mut top = path.to_owned();
        if !fs_err::metadata(path)?.is_dir() {
            top = self.scratch.join("source");
            let unpack = |archive: &mut dyn BufRead| {
                tar::Archive::new(decoder(archive)?).unpack(&top).map_err(|error| match error.kind() {
                    std::io::ErrorKind::StorageFull => {
                        Error::new(Code::NoSpace, "the disk is full").hint("a build needs 2 GiB")
                    }
                    _ => unreadable(error),
                })
            };
            match deb::is_package(path)? {
                true => deb::read_source(path, unpack)?,
                false => unpack(&mut BufReader::new(fs_err::File::open(path)?))?,
            }
        }
        let below = fs_err::read_dir(&top)?.flatten().map(|entry| entry.path());
        let found = [top.clone()].into_iter().chain(below).find(|dir| dir.join("arch/x86/Kconfig").is_file());
        found.ok_or_else(|| {
            Error::invalid("it is not the source of Linux")
                .hint("give its directory, an archive such as linux-6.12.tar.xz, or a linux-source package")
        })
    }
}

/// Before anything large is fetched.
fn require_tools() -> Result<()> {
    let works = |program: &str, args: &[&str]| {
        Command::new(program).args(args).stdin(Stdio::null()).output().is_ok_and(|it| it.status.success())
    };
    let mut missing: Vec<_> = PROGRAMS.into_iter().filter(|name| !works(name, &["--version"])).collect();
    if !works("gcc", &["-E", "-xc", "-include", "gelf.h", "-"]) {
        missing.push("the headers of libelf");
    }
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("to build a kernel, this host lacks {}", missing.join(", "));
    Err(Error::new(Code::MissingDependency, message).hint(INSTALL_TOOLS))
}

fn make(tree: &Path, out: &Path, args: &[&str]) -> Result<()> {
    let mut command = Command::new("make");
    // The caller's own flags for make or the compiler would change the kernel.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).envs(STAMPS);
    command.current_dir(out).arg("--silent").arg("--file").arg(tree.join("Makefile"));
    let output = command.arg("ARCH=x86_64").args(args).stdin(Stdio::null()).output()?;
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = log.lines().collect();
    let last = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n  ");
    let code = if log.contains("No space left on device") { Code::NoSpace } else { Code::Unsupported };
    Err(Error::new(code, format!("the kernel's build failed:\n  {last}"))
        .hint("it needs 2 GiB of disk, a clean source, and paths without spaces or colons"))
}

/// Every option that the tree's Kconfig files define for x86.
fn known_options(tree: &Path) -> Result<HashSet<String>> {
    let (mut known, mut pending) = (HashSet::new(), vec![tree.to_owned()]);
    while let Some(dir) = pending.pop() {
        for entry in fs_err::read_dir(&dir)? {
            let (entry, in_arch) = (entry?, dir == tree.join("arch"));
            if entry.file_type()?.is_dir() {
                pending.extend((!in_arch || entry.file_name() == "x86").then(|| entry.path()));
            } else if entry.file_name().as_encoded_bytes().starts_with(b"Kconfig") {
                for line in String::from_utf8_lossy(&fs_err::read(entry.path())?).lines() {
                    if let Some(("config" | "menuconfig", name)) = line.trim().split_once(' ') {
                        known.insert(name.trim().to_owned());
                    }
                }
            }
        }
    }
    Ok(known)
}
