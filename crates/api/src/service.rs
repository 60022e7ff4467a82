//! Programs that run for as long as their sandbox does.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Span, Text};

/// It is started with the sandbox, and again after an undo that ended it. Both wait until it is ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// It must stay in the foreground.
    pub command: CommandLine,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// It is ready once this TCP port of the guest takes connections.
    pub port: Option<u16>,
    /// It is ready once this exits with 0.
    pub ready: Option<CommandLine>,
    /// How long it may take to be ready. Default: 1 minute.
    pub timeout: Option<Span>,
    /// Services that must be ready before it starts.
    #[serde(default)]
    pub after: Vec<String>,
}

/// A line for `/bin/sh`, which stops at the first failure, or a list of a program and its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum CommandLine {
    Shell(String),
    Words(Vec<String>),
}

impl CommandLine {
    pub fn argv(&self) -> Vec<Text> {
        match self {
            CommandLine::Shell(line) => ["/bin/sh", "-ec", line].map(Text::from).into(),
            CommandLine::Words(words) => words.iter().map(|word| word.as_str().into()).collect(),
        }
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CommandLine::Shell(line) => f.write_str(line.trim()),
            CommandLine::Words(words) => f.write_str(&crate::shell_words(words)),
        }
    }
}

/// Unlike the derived form, this asks for each word as text, which in YAML `[sleep, 5]` needs.
impl<'de> Deserialize<'de> for CommandLine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = CommandLine;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a command, in quotes if it has `: ` or is a bare value, or a list of its words")
            }

            fn visit_str<E: Error>(self, line: &str) -> Result<CommandLine, E> {
                Ok(CommandLine::Shell(line.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut words: A) -> Result<CommandLine, A::Error> {
                let words = std::iter::from_fn(|| words.next_element().transpose());
                words.collect::<Result<_, _>>().map(CommandLine::Words)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
