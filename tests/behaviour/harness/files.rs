//! File operations, through `marcot fs` or on plain Linux. Paths are relative to the working directory.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::io::Errno;
use serde::de::DeserializeOwned;

use super::{Cmd, FileInfo, FileKind, FileList, Matches, Mode, Recorded, Sandbox, Written};

type Outcome<T> = Result<T, Errno>;

#[derive(Debug, PartialEq)]
pub struct Stat {
    pub kind: FileKind,
    pub mode: u32,
    pub size: u64,
    pub modified: i64,
    pub target: Option<String>,
}

fn errno<T>(outcome: io::Result<T>) -> Outcome<T> {
    outcome.map_err(|error| Errno::from_io_error(&error).unwrap())
}

#[track_caller]
fn reply<T: DeserializeOwned>(command: Cmd) -> Outcome<T> {
    let output = command.json().run();
    match output.reply::<T>() {
        Ok(data) => Ok(data),
        Err(error) => {
            Err(Errno::from_raw_os_error(error.errno.unwrap_or_else(|| panic!("no errno: {output:?}"))))
        }
    }
}

fn relative(path: &str) -> &str {
    path.trim_start_matches("/work/")
}

fn sorted<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut lines: Vec<_> = lines.map(String::from).collect();
    lines.sort();
    lines
}

impl Sandbox<'_> {
    /// `marcot fs WORDS NAME:/work/PATH`.
    #[track_caller]
    pub fn fs(&self, words: &str, path: &str) -> Cmd {
        self.step("fs").args(words).arg(self.at(path))
    }

    /// How `cp` and `fs` name a path.
    pub fn at(&self, path: &str) -> String {
        self.on_host(path).map_or_else(|| format!("{self}:/work/{path}"), |path| path.display().to_string())
    }

    fn on_host(&self, path: &str) -> Option<PathBuf> {
        (self.world.mode == Mode::Plain).then(|| self.world.dir.join(&self.name).join(path))
    }

    pub fn cp(&self, from: &str, to: &str) -> Cmd {
        match self.world.mode {
            Mode::Plain => self.world.host("cp", ["-a", from, to]),
            _ => self.step(["cp", from, to]),
        }
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> Outcome<Vec<u8>> {
        self.read_range(path, 0, None)
    }

    #[track_caller]
    pub fn read_range(&self, path: &str, offset: u64, length: Option<u64>) -> Outcome<Vec<u8>> {
        if let Some(path) = self.on_host(path) {
            let (mut file, mut bytes) = (errno(fs::File::open(path))?, Vec::new());
            errno(file.seek(SeekFrom::Start(offset)))?;
            return errno(file.take(length.unwrap_or(u64::MAX)).read_to_end(&mut bytes)).map(|_| bytes);
        }
        let length = length.map(|length| format!("--length {length}")).unwrap_or_default();
        let words = format!("read --offset {offset} {length}");
        match self.fs(&words, path).run() {
            output if output.status == 0 => Ok(output.stdout),
            _ => Err(reply::<serde_json::Value>(self.fs(&words, path)).unwrap_err()),
        }
    }

    #[track_caller]
    pub fn write(&self, path: &str, bytes: &[u8]) -> Outcome<()> {
        match self.on_host(path) {
            Some(path) => errno(fs::write(path, bytes)),
            None => reply::<Written>(self.fs("write", path).input(bytes)).map(drop),
        }
    }

    #[track_caller]
    pub fn stat(&self, path: &str, follow: bool) -> Outcome<Stat> {
        let Some(path) = self.on_host(path) else {
            let FileInfo { kind, mode, size, modified, target, .. } =
                reply(self.fs(if follow { "stat -L" } else { "stat" }, path))?;
            return Ok(Stat { kind, mode, size, modified: modified.as_second(), target });
        };
        let found = errno(if follow { path.metadata() } else { path.symlink_metadata() })?;
        let kind = match found.mode() & libc::S_IFMT {
            libc::S_IFDIR => FileKind::Directory,
            libc::S_IFLNK => FileKind::Symlink,
            libc::S_IFIFO => FileKind::Fifo,
            _ => FileKind::File,
        };
        let target = found.is_symlink().then(|| path.read_link().unwrap().display().to_string());
        Ok(Stat { kind, mode: found.mode() & 0o7777, size: found.len(), modified: found.mtime(), target })
    }

    #[track_caller]
    pub fn list(&self, path: &str, depth: u32) -> Outcome<Vec<String>> {
        if let Some(dir) = self.on_host(path) {
            errno(fs::read_dir(dir))?;
            return Ok(sorted(self.sh(&format!("find {path} -mindepth 1 -maxdepth {depth}")).lines()));
        }
        let list: FileList = reply(self.fs(&format!("ls --depth {depth}"), path))?;
        Ok(sorted(list.entries.iter().map(|entry| relative(&entry.path.path))))
    }

    #[track_caller]
    pub fn mkdir(&self, path: &str, parents: bool) -> Outcome<()> {
        match self.on_host(path) {
            Some(path) => errno(fs::DirBuilder::new().recursive(parents).create(path)),
            None => reply::<Recorded>(self.fs(if parents { "mkdir -p" } else { "mkdir" }, path)).map(drop),
        }
    }

    #[track_caller]
    pub fn rename(&self, from: &str, to: &str) -> Outcome<()> {
        match self.on_host(from).zip(self.on_host(to)) {
            Some((from, to)) => errno(fs::rename(from, to)),
            None => reply::<Recorded>(self.fs("mv", from).arg(format!("/work/{to}"))).map(drop),
        }
    }

    #[track_caller]
    pub fn remove(&self, path: &str, recursive: bool) -> Outcome<()> {
        let Some(path) = self.on_host(path) else {
            return reply::<Recorded>(self.fs(if recursive { "rm -r" } else { "rm" }, path)).map(drop);
        };
        errno(match (errno(path.symlink_metadata())?.is_dir(), recursive) {
            (true, true) => fs::remove_dir_all(path),
            (true, false) => fs::remove_dir(path),
            (false, _) => fs::remove_file(path),
        })
    }

    #[track_caller]
    pub fn glob(&self, dir: &str, pattern: &str) -> Vec<String> {
        if self.world.mode == Mode::Plain {
            let script = format!("shopt -s globstar nullglob; for f in {dir}/{pattern}; do echo $f; done");
            return sorted(self.world.host("bash", ["-c", &script]).within(&self.name).ok().lines());
        }
        let list: FileList = self.fs("glob", dir).arg(pattern).data();
        sorted(list.entries.iter().map(|entry| relative(&entry.path.path)))
    }

    /// Each match as `PATH:LINE:TEXT`.
    #[track_caller]
    pub fn grep(&self, flags: &str, path: &str, pattern: &str) -> Vec<String> {
        if self.world.mode == Mode::Plain {
            let syntax = if flags.contains("-F") { "" } else { "-E" };
            let grep = self.world.host("grep", format!("-rnHI {syntax} {flags}")).args([pattern, path]);
            return sorted(grep.within(&self.name).run().text().lines());
        }
        let found: Matches = self.fs(&format!("grep {flags}"), path).arg(pattern).data();
        let lines =
            found.matches.iter().map(|it| format!("{}:{}:{}", relative(&it.path.path), it.line, it.text));
        sorted(lines.collect::<Vec<_>>().iter().map(String::as_str))
    }
}
