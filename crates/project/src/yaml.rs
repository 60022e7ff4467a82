//! Reads YAML as people save it, and says where a mistake is and what may have been meant.

use std::path::Path;

use marcot_api::{Error, Result};
use serde::de::DeserializeOwned;
use serde_saphyr::{Error as Mistake, UserMessageFormatter};

use crate::file::NOT_IN_A_FILE;

/// What Compose or the command line calls a key.
const OTHER_NAMES: [(&str, &str); 16] = [
    ("cmd", "command"),
    ("depends_on", "after"),
    ("environment", "env"),
    ("healthcheck", "ready"),
    ("install", "setup"),
    ("mem_limit", "memory"),
    ("pids_limit", "pids"),
    ("ports", "port"),
    ("publish", "ports"),
    ("repository", "repo"),
    ("run", "command"),
    ("ulimit", "rlimits"),
    ("ulimits", "rlimits"),
    ("volume", "mounts"),
    ("volumes", "mounts"),
    ("working_dir", "workdir"),
];

pub(crate) fn suggestion(word: &str, known: &[&str]) -> String {
    let word = word.to_lowercase().replace('-', "_");
    let other = OTHER_NAMES.iter().find(|(other, name)| *other == word && known.contains(name));
    let distance = |name: &&str| strsim::damerau_levenshtein(&word, name);
    let near =
        known.iter().copied().min_by_key(distance).filter(|name| distance(name) <= word.len().div_ceil(4));
    match other.map(|(_, name)| *name).or(near) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// What is likely to be wrong with a line that cannot be read.
fn remedy(line: &str) -> &'static str {
    match line.trim_start_matches(' ') {
        line if line.starts_with('\t') => "indent with spaces: YAML allows no tab there",
        line if line.contains('\u{a0}') => "the line has a no-break space; type a plain one",
        line if line.starts_with("```") => "remove the fence, which is Markdown",
        line if ["[@", " @", "[*", " *"].iter().any(|it| line.contains(it)) => {
            "text that starts with @ or * needs quotes"
        }
        _ => {
            "a list is `- item` lines or [a, b], and a map is `key: value` lines; `marcot init --schema` describes every key"
        }
    }
}

/// `more` are the keys that may stand beside those of the options.
pub(crate) fn parse<T: DeserializeOwned>(name: &Path, text: &str, more: &[&'static str]) -> Result<T> {
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(text.trim_start_matches('\u{feff}'), options).map_err(|mistake| {
        let line = mistake.location().map(|at| at.line());
        let error = match mistake.original_error() {
            Mistake::SerdeUnknownField { field, .. } if field == NOT_IN_A_FILE => {
                Error::invalid("a secret's value does not belong in a file")
                    .hint("name its source in `secrets`")
            }
            Mistake::SerdeUnknownField { field, .. } if field.contains(' ') => {
                Error::invalid("a `: ` makes this a key and a value").hint("put the whole of it in quotes")
            }
            Mistake::SerdeUnknownField { field, expected, .. } => {
                let more = if expected.contains(&"backend") { more } else { &[] };
                let known: Vec<_> =
                    more.iter().chain(expected).copied().filter(|it| *it != NOT_IN_A_FILE).collect();
                Error::invalid(format!("there is no key `{field}` here")).hint(suggestion(field, &known))
            }
            Mistake::SerdeUnknownVariant { variant, expected, .. } => {
                Error::invalid(format!("`{variant}` is no value for this key"))
                    .hint(suggestion(variant, expected))
            }
            other => {
                let message = other.render_with_formatter(&UserMessageFormatter);
                let message = message.rsplit_once(" at line ").map_or(&message[..], |(message, _)| message);
                let source =
                    line.and_then(|line| text.lines().nth(usize::try_from(line).ok()?.checked_sub(1)?));
                Error::invalid(message).hint(remedy(source.unwrap_or_default()))
            }
        };
        error.context(format!(
            "{}{}",
            name.display(),
            line.map(|line| format!(": line {line}")).unwrap_or_default()
        ))
    })
}
