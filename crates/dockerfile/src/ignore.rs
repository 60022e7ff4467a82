//! Patterns, and `.dockerignore`.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};
use marcot::{Error, Result};

use crate::lines;

pub const WILDCARDS: [char; 4] = ['*', '?', '[', '\\'];

/// A pattern as Docker has them, in which braces are plain. In a path, `*` stops at a slash.
pub fn glob(pattern: &str, is_path: bool) -> Result<GlobMatcher> {
    let escaped = pattern.replace("\\{", "{").replace("\\}", "}").replace('{', "\\{").replace('}', "\\}");
    let glob = GlobBuilder::new(&escaped).literal_separator(is_path).backslash_escape(true).build();
    let wrong = |error: globset::Error| Error::invalid(format!("{pattern} is no pattern: {}", error.kind()));
    Ok(glob.map_err(wrong)?.compile_matcher())
}

/// The names of a path, without `.` and `..`. It cannot rise above its start.
pub fn names(path: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in path.split('/').filter(|name| !["", "."].contains(name)) {
        if name == ".." { _ = names.pop() } else { names.push(name) }
    }
    names
}

struct Rule {
    pattern: GlobMatcher,
    /// What comes before its first wildcard.
    start: String,
    is_exception: bool,
}

#[derive(Default)]
pub struct Ignore(Vec<Rule>);

impl Ignore {
    pub fn parse(text: &str) -> Result<Ignore> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(lines::plain(text).lines()).filter(|(_, line)| !line.starts_with('#'))
        {
            let (is_exception, line) =
                line.trim().strip_prefix('!').map_or((false, line), |rest| (true, rest));
            if line.contains(char::REPLACEMENT_CHARACTER) {
                let error = Error::invalid(format!("line {number}: it is not text in UTF-8"));
                return Err(error.hint("save the file as UTF-8"));
            }
            // `**.log` reaches any depth too.
            let widen = |name: &str| match name.strip_prefix("**").filter(|rest| !rest.is_empty()) {
                Some(rest) => format!("**/*{rest}"),
                None => name.into(),
            };
            let path = names(line.trim()).into_iter().map(widen).collect::<Vec<_>>().join("/");
            if !path.is_empty() {
                let pattern =
                    glob(&path, true).map_err(|error| error.context(format_args!("line {number}")))?;
                let start = path.split(WILDCARDS).next().unwrap_or_default().into();
                rules.push(Rule { pattern, start, is_exception });
            }
        }
        Ok(Ignore(rules))
    }

    /// The last rule that matches the path, or a directory above it, decides.
    pub fn hides(&self, path: &Path) -> bool {
        let matches =
            |rule: &&Rule| path.ancestors().any(|it| it != Path::new("") && rule.pattern.is_match(it));
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could match something below this directory.
    pub fn may_spare_below(&self, dir: &Path) -> bool {
        let dir = format!("{}/", dir.display());
        self.0.iter().any(|it| it.is_exception && (it.start.starts_with(&dir) || dir.starts_with(&it.start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_anchored_and_the_last_one_wins() {
        let rules = "\u{feff}# x\r\n /build/ \r\n*.md\r\n! README.md\r\n**/cache\r\n**.log\r\n./a/../{b}\r\nd/*\r\n!d/keep\r\n.";
        let ignore = Ignore::parse(rules).unwrap();
        for path in ["build", "build/x", "a.md", "cache", "s/t/cache/u", "s/a.log", "{b}", "d/x"] {
            assert!(ignore.hides(path.as_ref()), "{path}");
        }
        for path in ["# x", "s/build", "s/a.md", "README.md", "b", "d", "d/keep/x", ""] {
            assert!(!ignore.hides(path.as_ref()), "{path}");
        }
        assert!(ignore.may_spare_below("d".as_ref()) && !ignore.may_spare_below("build".as_ref()));
    }

    #[test]
    fn a_bad_pattern_is_named_with_its_line() {
        assert!(Ignore::parse("a\n[b").is_err_and(|error| error.message.starts_with("line 2: [b")));
        assert!(Ignore::parse("caf\u{fffd}").is_err_and(|error| error.message.contains("UTF-8")));
    }
}
