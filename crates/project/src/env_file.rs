//! Environment variables from `--env-file` and `-e`.
//!
//! A file holds `NAME=VALUE` lines as Compose and dotenv libraries write them. Nothing is ever expanded.

use std::collections::BTreeMap;
use std::env::VarError;
use std::io::Read;
use std::path::{Path, PathBuf};

use marcot_api::{Error, Result};
use marcot_secrets::dotenv::{self, Setting};

/// Far more than a command's environment can hold.
const MAX_FILE: u64 = 16 << 20;

/// The files in order, and then the options: the last setting of a name wins.
pub fn environment(files: &[PathBuf], options: &[String]) -> Result<BTreeMap<String, String>> {
    let mut settings = Vec::new();
    for file in files {
        settings.extend(read(file)?);
    }
    settings.extend(options.iter().map(|option| match option.split_once('=') {
        Some((name, value)) => (name.into(), Some(value.into())),
        None => (option.clone(), None),
    }));
    let mut environment = BTreeMap::new();
    for (name, value) in settings {
        match value.map_or_else(|| std::env::var(&name), Ok) {
            Ok(value) => _ = environment.insert(name, value),
            Err(VarError::NotPresent) => {}
            Err(VarError::NotUnicode(_)) => {
                return Err(Error::invalid(format!("the value of ${name} is not UTF-8")));
            }
        }
    }
    Ok(environment)
}

fn read(file: &Path) -> Result<Vec<Setting>> {
    dotenv::settings(&read_small(file)?).map_err(|error| error.context(file.display()))
}

/// A file of settings as text, however it was saved.
pub(crate) fn read_text(file: &Path) -> Result<String> {
    dotenv::decode(&read_small(file)?).map_err(|error| error.context(file.display()))
}

fn read_small(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs_err::File::open(file)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(Error::invalid(format!("{} is too large to be settings", file.display())));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_win_over_files_and_a_bare_name_is_the_callers() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs_err::write(file.path(), "A=file\nB=file\nMARCOT_SURELY_UNSET\n").unwrap();
        let found = environment(&[file.path().into()], &["A= \"x\" ".into(), "PATH".into()]).unwrap();
        let path = std::env::var("PATH").unwrap();
        assert_eq!(found.values().collect::<Vec<_>>(), [" \"x\" ", "file", &path]);
    }
}
