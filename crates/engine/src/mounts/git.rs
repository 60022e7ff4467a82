//! The parts of a writable directory that tell the host's git what to run.
//!
//! All of `.git` is among them: besides hooks and configuration, `commondir` names another repository to take
//! both from, and the index names submodules, which `git status` enters. No git is run to find them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use marcot_api::{Code, Error, Result};
use marcot_backend::mounts::open_source;
use rustix::fs::{FileType, OFlags};

const MAX_MODULES_FILE: u64 = 1 << 20;
const MAX_GUARDS: usize = 2000;

/// Paths in `dir` that must be mounted on themselves, and whether read-only. The others are the directories on the
/// way to those, which as mount points cannot be renamed and replaced.
pub fn guards(dir: &Path) -> Result<BTreeMap<PathBuf, bool>> {
    let (mut guards, mut checkouts) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(checkout) = checkouts.pop() {
        let is_top = checkout.as_os_str().is_empty();
        let guard = match exists(&dir.join(&checkout).join(".git"))? {
            true => checkout.join(".git"),
            // A submodule that is not checked out, where git would take a new `.git` for its own.
            false if !is_top && exists(&dir.join(&checkout))? => checkout.clone(),
            false => continue,
        };
        for way in guard.ancestors().skip(1).filter(|way| !way.as_os_str().is_empty()) {
            guards.entry(way.to_owned()).or_insert(false);
        }
        let is_new = guards.insert(guard.clone(), true) != Some(true);
        if guards.len() > MAX_GUARDS {
            let message = format!("{} has too many submodules to protect", dir.display());
            return Err(Error::new(Code::LimitExceeded, message).hint("mount it with :ro, or use --repo"));
        }
        let modules = checkout.join(".gitmodules");
        if is_new && guard != checkout && exists(&dir.join(&modules))? {
            checkouts.extend(submodules(&read(&dir.join(&modules))?).map(|path| checkout.join(path)));
            // Or the next start would not know them.
            guards.insert(modules, true);
        }
    }
    Ok(guards)
}

fn exists(path: &Path) -> Result<bool> {
    match open_source(path, OFlags::PATH) {
        Err(error) if error.code == Code::NotFound || error.errno == Some(libc::ENOTDIR) => Ok(false),
        Err(error) => Err(error
            .context("cannot keep the guest from git's files")
            .hint("mount it with :ro, or use --repo")),
        Ok(_) => Ok(true),
    }
}

fn read(path: &Path) -> Result<String> {
    let ((file, stat), mut text) = (open_source(path, OFlags::RDONLY | OFlags::NONBLOCK)?, Vec::new());
    if FileType::from_raw_mode(stat.st_mode).is_file() {
        File::from(file).take(MAX_MODULES_FILE + 1).read_to_end(&mut text)?;
    }
    if text.len() as u64 > MAX_MODULES_FILE {
        let message = format!("{} is too large, so its submodules cannot be protected", path.display());
        return Err(Error::new(Code::LimitExceeded, message).hint("mount it with :ro, or use --repo"));
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// The `path` values of a `.gitmodules` that stay within its directory.
fn submodules(text: &str) -> impl Iterator<Item = PathBuf> {
    let paths = text.lines().filter_map(|line| {
        let line = line.trim_start_matches('\u{feff}').trim_start();
        let setting = if line.starts_with('[') { line.split_once("\"]")?.1 } else { line };
        let (_, value) =
            setting.split_once('=').filter(|(key, _)| key.trim().eq_ignore_ascii_case("path"))?;
        let (mut path, mut quoted, mut letters) = (String::new(), false, value.trim().chars());
        while let Some(letter) = letters.next() {
            match letter {
                '"' => quoted = !quoted,
                '\\' => path.extend(letters.next()),
                '#' | ';' if !quoted => return Some(path.trim_end().into()),
                letter => path.push(letter),
            }
        }
        Some(PathBuf::from(path))
    });
    paths.filter(|path| {
        path.file_name().is_some() && path.components().all(|it| matches!(it, Component::Normal(_)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submodules_read_as_git_reads_them() {
        let text = "\u{feff}[submodule \"a\"]\r\n\tpath = libs/a b\r\n\turl = x\r\n[submodule \"b\"] Path=b ; note\n\
                    path = \"c#\\\"d\"\n# path = no\npath = ../out\npath = /abs\npath =\n";
        assert_eq!(Vec::from_iter(submodules(text)), ["libs/a b", "b", "c#\"d"].map(PathBuf::from));
    }
}
