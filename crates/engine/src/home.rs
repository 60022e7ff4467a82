//! The state directory, and the host's settings in it.

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use marcot_api::{Backend, Error, Result, Size};
use marcot_backend::cache::Cache;
use serde::Deserialize;

/// `MARCOT_HOME`, or else `marcot` in the XDG data directory.
pub fn default_home() -> Result<PathBuf> {
    let var = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = || var("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    var("MARCOT_HOME")
        .or_else(|| Some(data()?.join("marcot")))
        .ok_or_else(|| Error::invalid("this user has no home directory").hint("set MARCOT_HOME"))
}

/// `MARCOT_BACKEND`.
pub fn preferred_backend() -> Result<Option<Backend>> {
    let parse = |word: std::ffi::OsString| {
        word.to_string_lossy().parse().map_err(|_| {
            Error::invalid(format!("MARCOT_BACKEND is `{}`, which is no backend", word.display()))
                .hint("set it to vm or namespace")
        })
    };
    std::env::var_os("MARCOT_BACKEND").filter(|word| !word.is_empty()).map(parse).transpose()
}

pub(crate) struct Home {
    pub root: PathBuf,
}

/// `config.toml`.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    /// The most sandboxes that may be live at once.
    pub max_sandboxes: Option<usize>,
    /// The most memory that the live sandboxes may be given together.
    pub max_memory: Option<Size>,
    pub cache_limit: Size,
    /// For sandboxes that have none of their own.
    pub history_limit: Size,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            max_sandboxes: None,
            max_memory: None,
            cache_limit: Size(10 << 30),
            history_limit: Size(32 << 30),
        }
    }
}

impl Config {
    fn parse(bytes: &[u8]) -> Result<Config, String> {
        let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
        toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())
    }
}

impl Home {
    pub fn new(root: &Path) -> Result<Home> {
        Ok(Home { root: std::path::absolute(root)? })
    }

    /// Makes the home, and keeps other users out of it: guests' setuid files lie in there.
    pub fn make(&self) -> Result<()> {
        let make = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(self.sandboxes())?;
            if std::fs::metadata(&self.root)?.mode() & 0o077 != 0 {
                std::fs::set_permissions(&self.root, PermissionsExt::from_mode(0o700))?;
            }
            Ok::<_, io::Error>(())
        };
        make().map_err(|error| {
            let mut error = Error::from(error).context(format_args!("cannot use {}", self.root.display()));
            error.hint.get_or_insert_with(|| "set MARCOT_HOME to a directory of your own".into());
            error
        })
    }

    pub fn store(&self) -> PathBuf {
        self.root.join("store")
    }

    pub fn kernels(&self) -> PathBuf {
        self.root.join("kernels")
    }

    pub fn cache(&self) -> Cache {
        Cache::new(self.root.join("cache"))
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.root.join("sandboxes")
    }

    pub fn config(&self) -> Result<Config> {
        let path = self.root.join("config.toml");
        match fs_err::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Config::default()),
            bytes => Config::parse(&bytes?).map_err(|problem| {
                Error::invalid(format!("{}: {problem}", path.display()))
                    .hint("each line is KEY = VALUE, with sizes in quotes: max_memory = \"8G\"")
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_reads_as_windows_saves_it() {
        let config = Config::parse("\u{feff}# caps\r\nmax_sandboxes = 3\r\nmax_memory = '2g'\r\n".as_bytes());
        let expected =
            Config { max_sandboxes: Some(3), max_memory: Some(Size(2 << 30)), ..Config::default() };
        assert_eq!(config, Ok(expected));
    }

    #[test]
    fn a_misspelt_cap_is_an_error_that_names_its_line() {
        let problem = Config::parse(b"\nmax_sandbox = 3").unwrap_err();
        assert!(problem.contains("line 2") && problem.contains("max_sandboxes"), "{problem}");
    }
}
