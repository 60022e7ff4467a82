//! The options of a kernel that marcot builds.

use std::collections::BTreeMap;

use marcot_api::{Error, Result};

const OURS: &str = include_str!("guest.config");
const PREFIX: &str = "CONFIG_";

/// Ours, and over them the user's. Names have no prefix.
pub struct Config {
    wanted: BTreeMap<String, String>,
    users: Vec<String>,
}

fn options(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.strip_prefix(PREFIX)?.split_once('='))
}

impl Config {
    pub fn new(set: &BTreeMap<String, String>) -> Result<Config> {
        let wanted = options(OURS).map(|(name, value)| (name.into(), value.into())).collect();
        let mut config = Config { wanted, users: Vec::new() };
        let is_word = |text: &str| {
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        for (name, value) in set {
            let name = name.strip_prefix(PREFIX).unwrap_or(name);
            let is_number = is_word(value) && value.starts_with(|first: char| first.is_ascii_digit());
            if !is_word(name) || !(is_number || value == "y" || value == "n") {
                return Err(Error::invalid(format!("`{name}={value}` is not an option that can be set"))
                    .hint("give y, n or a number, as in SQUASHFS=y; the kernel has no modules"));
            }
            config.wanted.insert(name.into(), value.clone());
            config.users.push(name.into());
        }
        Ok(config)
    }

    /// What Kconfig starts from.
    pub fn fragment(&self) -> String {
        self.wanted.iter().map(|(name, value)| format!("{PREFIX}{name}={value}\n")).collect()
    }

    /// Kconfig drops an option in silence if what it depends on is off. `exists` tells whether this version of
    /// Linux has an option at all.
    pub fn check(&self, made: &str, exists: impl Fn(&str) -> bool) -> Result<()> {
        let made: BTreeMap<_, _> = options(made).collect();
        let lost = self.wanted.iter().filter(|(name, value)| {
            made.get(name.as_str()).unwrap_or(&"n") != value && (self.users.contains(name) || exists(name))
        });
        let lost: Vec<_> = lost.map(|(name, value)| format!("{name}={value}")).collect();
        if lost.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!("these options did not take effect: {}", lost.join(", ")))
            .hint("check their names, and set what they depend on too"))
    }
}
