//! `marcot fs`: the files of a running sandbox.

use std::ffi::OsString;

use clap::{Args, Subcommand};
use console::style;
use marcot::api::{self, Event, FileInfo, Place, Result, WatchKind, untwin};

use super::nothing;
use crate::args::{Located, octal};
use crate::session::{Session, forward_stdin, stdin_size};
use crate::show::{self, line};
use crate::{SUCCESS, Status};

const WRITE: &str = "\
Examples:
  echo hello | marcot fs write -p box:/srv/note
  marcot fs write --if-sha256 $(sha256sum < old | cut -c-64) box:/etc/app.conf < new";

#[derive(Args)]
pub struct At {
    /// A relative path starts at the sandbox's working directory
    #[arg(value_name = "SANDBOX:PATH", value_parser = Located::parser())]
    place: Located,
    /// Act as this user [default: the sandbox's]
    #[arg(short, long)]
    user: Option<String>,
}

impl From<At> for Place {
    fn from(at: At) -> Place {
        Place { sandbox: at.place.name, path: at.place.path, user: at.user }
    }
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Print a file, or a part of it
    Read {
        #[command(flatten)]
        at: At,
        /// Start at this byte
        #[arg(long, value_name = "N", default_value_t = 0)]
        offset: u64,
        /// Print at most this many bytes
        #[arg(long, value_name = "N")]
        length: Option<u64>,
    },
    /// Replace a file with stdin, in one step
    #[command(after_help = WRITE)]
    Write {
        #[command(flatten)]
        at: At,
        /// In octal [default: the old file's, or 644]
        #[arg(short, long, value_parser = octal)]
        mode: Option<u32>,
        /// Make missing directories
        #[arg(short, long)]
        parents: bool,
        /// Only if there is no such file
        #[arg(long)]
        if_absent: bool,
        /// Only if the file still has this hash
        #[arg(long, value_name = "HEX")]
        if_sha256: Option<String>,
    },
    /// Describe a file
    Stat {
        #[command(flatten)]
        at: At,
        /// Describe what a link points to
        #[arg(short = 'L', long)]
        dereference: bool,
    },
    /// List a directory
    Ls {
        #[command(flatten)]
        at: At,
        /// Go this many levels down [default: 1]
        #[arg(long, value_name = "N")]
        depth: Option<u32>,
    },
    /// Make a directory
    Mkdir {
        #[command(flatten)]
        at: At,
        /// In octal [default: 755]
        #[arg(short, long, value_parser = octal)]
        mode: Option<u32>,
        /// Make missing directories above it, and do not mind if it exists
        #[arg(short, long)]
        parents: bool,
    },
    /// Rename a file or a directory
    #[command(after_help = "Examples:\n  marcot fs mv box:/srv/draft /srv/final")]
    Mv {
        #[command(flatten)]
        at: At,
        /// The new path, in the same sandbox
        to: OsString,
        /// Only if the new path is free
        #[arg(long)]
        if_absent: bool,
    },
    /// Remove a file or a directory
    Rm {
        #[command(flatten)]
        at: At,
        /// With all that is in it
        #[arg(short, long)]
        recursive: bool,
    },
    /// Find the files below a directory whose relative path matches a pattern
    #[command(after_help = "Examples:\n  marcot fs glob box:/src '**/*.rs'")]
    Glob {
        #[command(flatten)]
        at: At,
        /// A glob, in which ** spans directories
        pattern: String,
        /// Find at most this many [default: 10000]
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Find lines in a file, or in the text files below a directory
    #[command(after_help = "Examples:\n  marcot fs grep box:/src 'fn \\w+' --include '*.rs'")]
    Grep {
        #[command(flatten)]
        at: At,
        /// A regular expression
        pattern: String,
        /// Take capitals and small letters as equal
        #[arg(short, long)]
        ignore_case: bool,
        /// Take the pattern as plain text
        #[arg(short = 'F', long)]
        fixed_strings: bool,
        /// Only files whose name or relative path matches this
        #[arg(long, value_name = "GLOB")]
        include: Option<String>,
        /// Find at most this many [default: 10000]
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Print changes as they happen, until interrupted
    Watch {
        #[command(flatten)]
        at: At,
        /// Also in the directories below
        #[arg(short, long)]
        recursive: bool,
    },
}

impl Verb {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        let out = session.out;
        let cut = |truncated: bool| {
            if truncated {
                out.warn("there are more than are shown");
            }
        };
        match self {
            Verb::Read { at, offset, length } => {
                session.content(api::ReadFile { at: at.into(), offset, length }).await
            }
            Verb::Write { at, mode, parents, if_absent, if_sha256 } => {
                let request =
                    api::WriteFile { at: at.into(), mode, parents, if_absent, if_sha256, size: stdin_size() };
                let mut call = session.client.call(request);
                let stdin = forward_stdin(call.input());
                let reply = async {
                    while let Some(event) = call.event().await {
                        out.report(event);
                    }
                    call.reply().await
                };
                tokio::select! {
                    written = reply => out.reply(&written?, nothing),
                    error = stdin => return Err(error),
                }
                Ok(SUCCESS)
            }
            Verb::Stat { at, dereference } => {
                session.print(api::StatFile { at: at.into(), follow: dereference }, describe).await
            }
            Verb::Ls { at, depth } => {
                let text = |list: &api::FileList| {
                    cut(list.truncated);
                    show::files(&list.entries)
                };
                session.print(api::ListFiles { at: at.into(), depth }, text).await
            }
            Verb::Mkdir { at, mode, parents } => {
                session.print(api::MakeDir { at: at.into(), mode, parents }, nothing).await
            }
            Verb::Mv { at, to, if_absent } => {
                let to = match Located::split(&to) {
                    Some(located) if located.name == at.place.name => located.path,
                    _ => to.into(),
                };
                session.print(api::MoveFile { at: at.into(), to, if_absent }, nothing).await
            }
            Verb::Rm { at, recursive } => {
                session.print(api::RemoveFile { at: at.into(), recursive }, nothing).await
            }
            Verb::Glob { at, pattern, limit } => {
                let text = |list: &api::FileList| {
                    cut(list.truncated);
                    list.entries.iter().map(|file| show::path(&file.path) + "\n").collect()
                };
                session.print(api::Glob { at: at.into(), pattern, limit }, text).await
            }
            Verb::Grep { at, pattern, ignore_case, fixed_strings, include, limit } => {
                let row = |found: &api::LineMatch| {
                    let text = show::lines(untwin(&found.text, found.text_base64.as_deref()));
                    let (path, number) =
                        (style(show::path(&found.path)).magenta(), style(found.line).green());
                    format!("{path}:{number}:{}\n", text.trim_end_matches('\n'))
                };
                let text = |reply: &api::Matches| {
                    cut(reply.truncated);
                    reply.matches.iter().map(row).collect()
                };
                let request =
                    api::Grep { at: at.into(), pattern, literal: fixed_strings, ignore_case, include, limit };
                session.print(request, text).await
            }
            Verb::Watch { at, recursive } => {
                let text = |event: &Event| {
                    let Event::FileChange(change) = event else {
                        out.notice("watching");
                        return Vec::new();
                    };
                    let kind = match change.kind {
                        WatchKind::Created => style("created").green(),
                        WatchKind::Modified => style("modified").yellow(),
                        WatchKind::Removed => style("removed").red(),
                        WatchKind::Overflow => style("overflow").bold(),
                    };
                    format!("{kind}\t{}\n", show::path(&change.path)).into()
                };
                session.entries(api::Watch { at: at.into(), recursive }, None, Some, text).await
            }
        }
    }
}

fn describe(file: &FileInfo) -> String {
    let target = file.target.as_ref().map(|target| line(untwin(target, file.target_base64.as_deref())));
    show::fields([
        ("Path", show::path(&file.path)),
        ("Kind", file.kind.to_string()),
        ("Target", target.unwrap_or_default()),
        ("Size", file.size.to_string()),
        ("Mode", format!("{:04o} {}", file.mode, show::mode(file.kind, file.mode))),
        ("Owner", format!("{}:{}", file.uid, file.gid)),
        ("Modified", show::time(file.modified)),
    ])
}
