//! The root of the command tree, the values that verbs share, and wrong usage.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use clap::builder::styling::{AnsiColor, Styles};
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use marcot::api::{Error, Started, Text};
use serde_json::json;

use crate::output::Output;
use crate::verbs::Verb;
use crate::{SUCCESS, Status, USAGE, job};

const STYLES: Styles = Styles::styled()
    .header(AnsiColor::Green.on_default().bold())
    .usage(AnsiColor::Green.on_default().bold())
    .literal(AnsiColor::Cyan.on_default().bold())
    .placeholder(AnsiColor::Cyan.on_default());

const EXAMPLES: &str = "\
Examples:
  marcot create --name box builtin:busybox
  marcot exec box -- sh -c 'echo hi > /note && rm -rf /bin'
  marcot log box
  marcot undo box

Use `marcot help COMMAND` for more about a command.";

#[derive(Parser)]
#[command(name = "marcot", bin_name = "marcot", version = crate::VERSION, about, styles = STYLES, max_term_width = 110)]
#[command(after_help = EXAMPLES)]
pub struct Cli {
    /// Print one JSON object; with --follow, one a line
    #[arg(long, global = true, overrides_with = "json", help_heading = "Global options")]
    pub json: bool,
    /// Drive the marcot that serves this URL, with $MARCOT_TOKEN [default: $MARCOT_HOST]
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    pub host: Option<String>,
    /// Launch a marcot there for each sandbox [default: $MARCOT_ON]
    #[arg(long, global = true, value_name = "PLACE", help_heading = "Global options")]
    #[arg(value_parser = one_of::<marcot::On>(&["kubernetes", "lambda"]))]
    pub on: Option<marcot::On>,
    #[command(subcommand)]
    pub verb: Verb,
}

/// The whole tree, with the parts that parsing builds only on demand.
pub fn tree() -> clap::Command {
    let mut tree = Cli::command();
    tree.build();
    tree
}

/// What can be told from a command line that does not parse.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Manner {
    json: bool,
    runs_command: bool,
}

impl Manner {
    pub fn of(words: &[OsString]) -> Manner {
        let words = words.get(1..).unwrap_or_default();
        let dashes = words.iter().position(|word| word == "--");
        let mut ours = &words[..dashes.unwrap_or(words.len())];
        let is_value = |at: usize| at > 0 && (ours[at - 1] == "--host" || ours[at - 1] == "--on");
        let is_verb = |at: &usize| !is_option(&ours[*at]) && !is_value(*at);
        let Some(at) = (0..ours.len()).find(is_verb) else {
            return Manner { json: ours.iter().any(|word| word == "--json"), runs_command: false };
        };
        if let Some(verb) = tree().find_subcommand(&ours[at])
            && verb.get_positionals().any(|arg| arg.is_trailing_var_arg_set())
        {
            ours = &ours[..=at + before_command(verb, &ours[at + 1..], dashes.is_some())];
        }
        Manner {
            json: ours.iter().any(|word| word == "--json"),
            runs_command: ["run", "exec", "shell", "attach", "ssh", "agent"]
                .iter()
                .any(|verb| ours[at] == *verb),
        }
    }
}

fn is_option(word: &OsStr) -> bool {
    word.len() > 1 && word.as_bytes().starts_with(b"-")
}

/// How many of `words` come before the guest's command, which is the second operand.
fn before_command(verb: &clap::Command, words: &[OsString], dashes_follow: bool) -> usize {
    let (mut operands, mut is_value) = (0, false);
    for (index, word) in words.iter().enumerate() {
        if is_option(word) {
            match wants_value(verb, &word.to_string_lossy()) {
                // Nobody can tell whether an unknown option has a value, so `--` is the better guide.
                None if dashes_follow => break,
                wanted => is_value = wanted.unwrap_or(false),
            }
        } else if !std::mem::take(&mut is_value) {
            operands += 1;
            if operands == 2 {
                return index;
            }
        }
    }
    words.len()
}

/// Whether the next word is this option's value, or `None` if there is no such option.
fn wants_value(verb: &clap::Command, option: &str) -> Option<bool> {
    if let Some(long) = option.strip_prefix("--") {
        let name = long.split('=').next();
        let arg = verb.get_arguments().find(|arg| arg.get_long() == name)?;
        return Some(arg.get_action().takes_values() && !long.contains('='));
    }
    let mut letters = option.chars().skip(1);
    while let Some(letter) = letters.next() {
        if verb.get_arguments().find(|arg| arg.get_short() == Some(letter))?.get_action().takes_values() {
            return Some(letters.next().is_none());
        }
    }
    Some(false)
}

/// Prints help, the version, or what is wrong with the command line.
pub fn explain(error: &clap::Error, manner: Manner) -> Status {
    let out = Output::new(manner.json);
    match error.kind() {
        // Where the text cannot be written, nothing else can be said either.
        _ if !manner.json => drop(error.print()),
        ErrorKind::DisplayHelp => out.data(&json!({ "help": error.to_string() })),
        ErrorKind::DisplayVersion => out.data(&json!({ "version": crate::VERSION })),
        _ if manner.runs_command => out.error(&usage_error(error).started(Started::No)),
        _ => out.error(&usage_error(error)),
    }
    match (error.use_stderr(), manner.runs_command) {
        (false, _) => SUCCESS,
        (true, true) => job::FAILED,
        (true, false) => USAGE,
    }
}

/// Clap's first paragraph is the message, and its tips and the usage are the hint.
fn usage_error(error: &clap::Error) -> Error {
    let text = error.to_string();
    let mut paragraphs = text.split("\n\n").map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    let first = paragraphs.next().unwrap_or_default();
    let message = first.strip_prefix("error: ").unwrap_or("a command is missing");
    let hint = paragraphs.find(|part| part.starts_with("tip: ") || part.starts_with("Usage: "));
    Error::invalid(message).hint(hint.as_deref().unwrap_or("see --help").trim_start_matches("tip: "))
}

/// Parses one of a few words, which help and completion then list.
pub fn one_of<T>(words: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = Error> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(words).try_map(|word| word.parse::<T>())
}

pub fn octal(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8).map_err(|_| "expected an octal mode, such as 644")
}

/// `NAME:PATH`: a path in a sandbox or in a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Located {
    pub name: String,
    pub path: Text,
}

impl Located {
    /// As in Docker, a colon after a slash, or in a word that starts with a dot, is part of a local path.
    pub fn split(word: &OsStr) -> Option<Located> {
        let bytes = word.as_bytes();
        let colon = bytes.iter().position(|&byte| byte == b':')?;
        let name = str::from_utf8(&bytes[..colon]).ok()?;
        (!name.is_empty() && !name.starts_with('.') && !name.contains('/'))
            .then(|| Located { name: name.into(), path: Text(bytes[colon + 1..].into()) })
    }

    pub fn parser() -> impl TypedValueParser<Value = Located> {
        OsStringValueParser::new().try_map(|word| {
            Located::split(&word).ok_or("expected a name, a colon and a path, such as box:/etc")
        })
    }

    /// A name alone means its root.
    pub fn parser_with_root() -> impl TypedValueParser<Value = Located> {
        OsStringValueParser::new().map(|word| {
            Located::split(&word).unwrap_or(Located { name: word.to_string_lossy().into(), path: "/".into() })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manner(line: &str) -> (bool, bool) {
        let manner = Manner::of(&line.split(' ').map(OsString::from).collect::<Vec<_>>());
        (manner.json, manner.runs_command)
    }

    #[test]
    fn the_tree_is_consistent() {
        tree().debug_assert();
    }

    #[test]
    fn json_is_found_in_a_line_that_does_not_parse() {
        for line in
            ["marcot --json", "marcot nonsense --json", "marcot --json ls -x", "marcot rm a b --json -x"]
        {
            assert_eq!(manner(line), (true, false), "{line}");
        }
        for line in [
            "marcot --json exec",
            "marcot exec --json",
            "marcot --host http://localhost exec --json",
            "marcot --on kubernetes exec --json",
            "marcot exec --timeout soon box --json ls",
            "marcot exec -iu root box --timeout=soon --json ls",
            "marcot run --bogus 1 image --json -- ls",
        ] {
            assert_eq!(manner(line), (true, true), "{line}");
        }
    }

    #[test]
    fn json_among_the_commands_arguments_is_the_commands() {
        for line in [
            "marcot exec --timeout soon box -- tool --json",
            "marcot exec --timeout soon box tool --json",
            "marcot exec -uroot --timeout=soon box tool --json -- file",
            "marcot run --bogus image tool --json",
        ] {
            assert_eq!(manner(line), (false, true), "{line}");
        }
    }

    #[test]
    fn a_usage_error_keeps_its_cause_and_its_tip() {
        let error = usage_error(&Cli::try_parse_from(["marcot", "undoo", "box"]).err().unwrap());
        assert_eq!(error.message, "unrecognized subcommand 'undoo'");
        assert!(error.hint.unwrap().contains("'undo'"));
    }

    #[test]
    fn a_colon_in_a_local_path_names_no_sandbox() {
        let located = Located::split("box:/a:b".as_ref()).unwrap();
        assert_eq!((located.name.as_str(), located.path), ("box", "/a:b".into()));
        for word in ["./a:b", "/tmp/a:b", "dir/a:b", ".a:b", ":b", "plain"] {
            assert_eq!(Located::split(word.as_ref()), None, "{word}");
        }
    }
}
