//! Finds files by name and lines by content.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use globset::{GlobBuilder, GlobMatcher};
use marcot_protocol::file::FileOutput;
use marcot_protocol::{Cause, Failure, Outcome};
use regex::bytes::{Regex, RegexBuilder};
use rustix::fs::{FileType, OFlags};

use super::walk::{Next, Reach, walk};
use super::{Reply, locate, not_regular, open_dir};
use crate::failure::Context;
use crate::paths::{self, shown};

/// Of a pattern's text. It also bounds how deeply a glob can nest.
const PATTERN_LIMIT: usize = 16 << 10;
const GLOB_LIMIT: usize = 1 << 10;
const GLOB_GROUPS: usize = 32;
/// A longer line is searched in pieces of this size.
const LINE_LIMIT: u64 = 4 << 20;
/// How much of a line is sent, and how much of that may come before the match.
const TEXT_LIMIT: usize = 4096;
const TEXT_LEAD: usize = 256;
/// A NUL within this much makes a file binary. A later one only ends the search.
const SNIFF: usize = 64 << 10;

fn invalid(pattern: &str, why: impl std::fmt::Display) -> Failure {
    Failure::new(Cause::Invalid, format!("bad pattern {pattern:.100}: {why}"))
}

struct Glob {
    matcher: GlobMatcher,
    /// The most names that a matching path can have.
    depth: usize,
}

impl Glob {
    fn new(pattern: &str) -> Outcome<Glob> {
        // The library panics at a glob whose expression it cannot compile.
        if pattern.len() > GLOB_LIMIT || pattern.matches('{').count() > GLOB_GROUPS {
            return Err(invalid(pattern, "it is too large"));
        }
        let glob = GlobBuilder::new(pattern.trim_start_matches("./"))
            .literal_separator(true)
            .empty_alternates(true)
            .build();
        Ok(Glob {
            matcher: glob.map_err(|error| invalid(pattern, error.kind()))?.compile_matcher(),
            depth: if pattern.contains("**") { usize::MAX } else { pattern.matches('/').count() + 1 },
        })
    }

    fn matches(&self, relative: &[u8]) -> bool {
        self.matcher.is_match(OsStr::from_bytes(relative))
    }

    /// As `grep --include`: without a slash, the pattern is for the last name.
    fn includes(&self, relative: &[u8]) -> bool {
        self.matches(paths::split(relative).filter(|_| self.depth == 1).map_or(relative, |(_, name)| name))
    }
}

pub fn glob(path: &[u8], pattern: &str, mut limit: u32, out: &mut Reply) -> Outcome<()> {
    let glob = Glob::new(pattern)?;
    walk(path, &open_dir(path)?, Reach::Searchable, &mut |found| {
        out.check_wanted()?;
        if limit > 0 && glob.matches(found.relative) {
            out.send(FileOutput::Entry(found.entry(path)))?;
            limit -= 1;
        }
        Ok(match limit {
            0 => Next::Stop,
            _ if (found.depth as usize) < glob.depth => Next::Descend,
            _ => Next::Skip,
        })
    })
}

pub struct Pattern(Regex);

impl Pattern {
    pub fn new(pattern: &str, literal: bool, ignore_case: bool) -> Outcome<Pattern> {
        if pattern.len() > PATTERN_LIMIT {
            return Err(invalid(pattern, "it is too large"));
        }
        let expression = if literal { regex::escape(pattern) } else { pattern.to_owned() };
        let regex = RegexBuilder::new(&expression).case_insensitive(ignore_case).build();
        regex.map(Pattern).map_err(|error| invalid(pattern, error))
    }

    /// Each matching line with its number. The search ends at what cannot be read, and at binary data.
    fn lines(&self, text: impl Read) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let mut text = BufReader::with_capacity(SNIFF, text);
        let is_text = text.fill_buf().is_ok_and(|start| !start.contains(&0));
        let (mut piece, mut next, mut reported) = (Vec::new(), 1, 0);
        std::iter::from_fn(move || {
            loop {
                piece.clear();
                if !is_text
                    || (&mut text).take(LINE_LIMIT).read_until(b'\n', &mut piece).ok()? == 0
                    || piece.contains(&0)
                {
                    return None;
                }
                let number = next;
                next += u64::from(piece.ends_with(b"\n"));
                let line = piece
                    .strip_suffix(b"\n")
                    .map_or(&piece[..], |line| line.strip_suffix(b"\r").unwrap_or(line));
                if number != reported
                    && let Some(found) = self.0.find(line)
                {
                    reported = number;
                    return Some((number, excerpt(line, found.start()).to_vec()));
                }
            }
        })
    }
}

/// The line, or of a long one the part around `position`, cut between characters.
fn excerpt(line: &[u8], position: usize) -> &[u8] {
    if line.len() <= TEXT_LIMIT {
        return line;
    }
    let boundary = |at: usize| {
        let starts_character = |&at: &usize| line.get(at).is_none_or(|byte| byte & 0xc0 != 0x80);
        (at.saturating_sub(3)..=at).rev().find(starts_character).unwrap_or(at)
    };
    let start = boundary(position.saturating_sub(TEXT_LEAD));
    &line[start..boundary(line.len().min(start + TEXT_LIMIT))]
}

pub fn grep(
    path: &[u8],
    pattern: &Pattern,
    include: Option<&str>,
    limit: u32,
    out: &mut Reply,
) -> Outcome<()> {
    let include = include.map(Glob::new).transpose()?;
    let mut left = limit as usize;
    let mut search = |file: OwnedFd, path: &[u8], out: &mut Reply| {
        for (line, text) in pattern.lines(File::from(file)).take(left) {
            out.send(FileOutput::Match { path: path.to_vec().into(), line, text: text.into() })?;
            left -= 1;
        }
        Ok(if left == 0 { Next::Stop } else { Next::Descend })
    };
    let (_, stat) = locate(path, true)?;
    match paths::file_type(&stat) {
        FileType::RegularFile => {
            search(paths::open(path, OFlags::RDONLY).context(shown(path))?, path, out).map(drop)
        }
        FileType::Directory => walk(path, &open_dir(path)?, Reach::Searchable, &mut |found| {
            out.check_wanted()?;
            if paths::file_type(&found.stat).is_file()
                && include.as_ref().is_none_or(|include| include.includes(found.relative))
                && let Ok((file, stat)) = found.open(OFlags::empty())
                && paths::file_type(&stat).is_file()
            {
                return search(file, &paths::join(path, found.relative), out);
            }
            Ok(Next::Descend)
        }),
        _ => Err(not_regular(path, &stat)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(pattern: &Pattern, text: &[u8]) -> Vec<(u64, String)> {
        pattern.lines(text).map(|(number, line)| (number, String::from_utf8(line).unwrap())).collect()
    }

    #[test]
    fn a_star_stays_within_a_name() {
        let (shallow, deep) = (Glob::new("*.{rs,md}").unwrap(), Glob::new("./src/**/*.rs").unwrap());
        assert!(
            shallow.matches(b"\xff.rs") && !shallow.matches(b"src/a.rs") && shallow.includes(b"src/a.rs")
        );
        assert!(deep.matches(b"src/a.rs") && deep.matches(b"src/b/c/a.rs") && !deep.includes(b"a.rs"));
    }

    #[test]
    fn bad_and_huge_patterns_are_refused() {
        let nested = format!("{}a{}", "{a,".repeat(200), "}".repeat(200));
        for failure in
            [Glob::new("[a").err(), Glob::new(&nested).err(), Pattern::new("(", false, false).err()]
        {
            assert_eq!(failure.unwrap().cause, Cause::Invalid);
        }
        Glob::new(&format!("{}a{}", "{a*,".repeat(GLOB_GROUPS), "}".repeat(GLOB_GROUPS))).unwrap();
    }

    #[test]
    fn lines_are_numbered_from_one_and_lose_their_ends() {
        let text = "a.c\r\nabc\n\nÄ.C".as_bytes();
        let find = |pattern, literal, ignore_case| {
            lines(&Pattern::new(pattern, literal, ignore_case).unwrap(), text)
        };
        assert_eq!(find(r"^\w.c$", false, false), [(1, "a.c".into()), (2, "abc".into())]);
        assert_eq!(find("ä.c", true, true), [(4, "Ä.C".into())]);
    }

    #[test]
    fn a_binary_file_has_no_lines() {
        assert_eq!(lines(&Pattern::new("a", true, false).unwrap(), b"a\n\0"), []);
    }

    #[test]
    fn a_huge_line_is_one_line_and_is_cut_around_its_match() {
        let filler = "é".repeat(usize::try_from(LINE_LIMIT).unwrap() / 2);
        let text = format!("{filler}{}xneedle{filler}needle\nneedle", &filler[..10_000]);
        let found = lines(&Pattern::new("needle", true, false).unwrap(), text.as_bytes());
        assert_eq!(found.iter().map(|(number, _)| *number).collect::<Vec<_>>(), [1, 2]);
        assert!(found[0].1.contains("xneedle") && found[0].1.len() <= TEXT_LIMIT);
    }
}
