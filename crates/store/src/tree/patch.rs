//! Showing a difference as git would.

use std::collections::BTreeSet;

use diffy::Line;
use marcot_api::Result;

use super::text::{is_comparable, lines};
use crate::{Difference, Entry, Kind, Special, Store};

/// One path's part of a unified diff. What git has no words for comes last, in lines that start with `#`, which
/// `git apply` and `patch` pass over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patch {
    pub bytes: Vec<u8>,
    /// `None` unless text was compared.
    pub insertions: Option<u64>,
    pub deletions: Option<u64>,
}

impl Store {
    pub fn patch(&self, difference: &Difference) -> Result<Patch> {
        let (path, old, new) = (&difference.path, difference.old.as_ref(), difference.new.as_ref());
        let mut patch = Patch::default();
        if old.zip(new).is_some_and(|(old, new)| type_of(old) != type_of(new)) {
            self.patch_one_type(&mut patch, path, old, None)?;
            self.patch_one_type(&mut patch, path, None, new)?;
        } else {
            self.patch_one_type(&mut patch, path, old, new)?;
        }
        Ok(patch)
    }

    fn patch_one_type(
        &self,
        patch: &mut Patch,
        path: &[u8],
        old: Option<&Entry>,
        new: Option<&Entry>,
    ) -> Result<()> {
        let Some(either) = new.or(old) else { return Ok(()) };
        let (a, b) = (quote("a/", path), quote("b/", path));
        let header_start = patch.bytes.len();
        patch.line(&format!("diff --git {a} {b}"));
        let header_end = patch.bytes.len();
        let tracked_by_git = matches!(either.kind, Kind::File(_) | Kind::Special(Special::Symlink(_)));
        if tracked_by_git {
            match (old.map(git_mode), new.map(git_mode)) {
                (None, Some(mode)) => patch.line(&format!("new file mode {mode:o}")),
                (Some(mode), None) => patch.line(&format!("deleted file mode {mode:o}")),
                (Some(old), Some(new)) if old != new => {
                    patch.line(&format!("old mode {old:o}\nnew mode {new:o}"))
                }
                _ => {}
            }
            if old.map(|old| &old.kind) != new.map(|new| &new.kind) {
                let (a, b) = (old.map_or("/dev/null", |_| &a), new.map_or("/dev/null", |_| &b));
                match (self.content(old)?, self.content(new)?) {
                    (Some(old), Some(new)) => patch.hunks([a, b], &old, &new),
                    _ => {
                        patch.line(&format!("Binary files {a} and {b} differ"));
                        patch.line(&format!("# size {} -> {}", size(old), size(new)));
                    }
                }
            }
        } else {
            match (old.map(describe), new.map(describe)) {
                (None, Some(new)) => patch.line(&format!("# new {new}")),
                (Some(old), None) => patch.line(&format!("# deleted {old}")),
                (Some(old), Some(new)) if old != new => patch.line(&format!("# {old} -> {new}")),
                _ => {}
            }
        }
        if let (Some(Entry { meta: old, .. }), Some(Entry { meta: new, .. })) = (old, new) {
            if (old.uid, old.gid) != (new.uid, new.gid) {
                patch.line(&format!("# owner {}:{} -> {}:{}", old.uid, old.gid, new.uid, new.gid));
            }
            for name in BTreeSet::from_iter(old.xattrs.keys().chain(new.xattrs.keys())) {
                let change = match (old.xattrs.get(name), new.xattrs.get(name)) {
                    (None, _) => "added",
                    (_, None) => "removed",
                    (old, new) if old != new => "changed",
                    _ => continue,
                };
                patch.line(&format!("# xattr {} {change}", quote("", name)));
            }
            if patch.bytes.len() == header_end {
                patch.line(if old.mtime == new.mtime { "# holes changed" } else { "# mtime changed" });
            }
        }
        // git would take the names in a header without a body for those of the next file.
        if patch.bytes[header_end..].starts_with(b"#") {
            patch.bytes.splice(header_start..header_start, *b"# ");
        }
        Ok(())
    }

    /// What git would compare. `None` if that is binary, or too large.
    fn content(&self, entry: Option<&Entry>) -> Result<Option<Vec<u8>>> {
        match entry.map(|entry| &entry.kind) {
            Some(Kind::File(blob)) => self.text(*blob),
            _ => Ok(Some(entry.and_then(Entry::target).unwrap_or_default().to_vec())),
        }
    }
}

impl Patch {
    fn line(&mut self, line: &str) {
        self.bytes.extend_from_slice(line.as_bytes());
        self.bytes.push(b'\n');
    }

    fn hunks(&mut self, [a, b]: [&str; 2], old: &[u8], new: &[u8]) {
        self.insertions.get_or_insert(0);
        self.deletions.get_or_insert(0);
        if old == new {
            return;
        }
        // A tab tells `patch` where a name with spaces ends.
        let tab = |name: &str| if name.contains(' ') { "\t" } else { "" };
        self.line(&format!("--- {a}{}\n+++ {b}{}", tab(a), tab(b)));
        if old.is_empty() || new.is_empty() || !is_comparable(old, new) {
            let range = |text| match lines(text).count() {
                0 => "0,0".to_owned(),
                1 => "1".to_owned(),
                count => format!("1,{count}"),
            };
            self.line(&format!("@@ -{} +{} @@", range(old), range(new)));
            return lines(old)
                .map(Line::Delete)
                .chain(lines(new).map(Line::Insert))
                .for_each(|line| self.text(line));
        }
        for hunk in diffy::create_patch_bytes(old, new).hunks() {
            self.line(&format!("@@ -{} +{} @@", hunk.old_range(), hunk.new_range()));
            hunk.lines().iter().for_each(|&line| self.text(line));
        }
    }

    fn text(&mut self, line: Line<[u8]>) {
        let (sign, text, count) = match line {
            Line::Context(text) => (b' ', text, None),
            Line::Delete(text) => (b'-', text, self.deletions.as_mut()),
            Line::Insert(text) => (b'+', text, self.insertions.as_mut()),
        };
        count.into_iter().for_each(|count| *count += 1);
        self.bytes.push(sign);
        self.bytes.extend_from_slice(text);
        if !text.ends_with(b"\n") {
            self.line("\n\\ No newline at end of file");
        }
    }
}

fn type_of(entry: &Entry) -> &'static str {
    match entry.kind {
        Kind::Dir(_) => "directory",
        Kind::File(_) => "file",
        Kind::Special(Special::Symlink(_)) => "symbolic link",
        Kind::Special(Special::Char { .. }) => "character device",
        Kind::Special(Special::Block { .. }) => "block device",
        Kind::Special(Special::Fifo) => "fifo",
    }
}

fn describe(entry: &Entry) -> String {
    let device = match entry.kind {
        Kind::Special(Special::Char { major, minor } | Special::Block { major, minor }) => {
            format!(" {major}:{minor}")
        }
        _ => String::new(),
    };
    format!("{}{device} mode {:04o}", type_of(entry), entry.meta.mode)
}

fn git_mode(entry: &Entry) -> u32 {
    if entry.target().is_some() { libc::S_IFLNK } else { libc::S_IFREG | u32::from(entry.meta.mode) }
}

fn size(entry: Option<&Entry>) -> u64 {
    if let Some(Entry { kind: Kind::File(blob), .. }) = entry { blob.size } else { 0 }
}

/// As git does with `core.quotePath` off: in quotes, with C's escapes, if anything in it is not plain text.
fn quote(prefix: &str, path: &[u8]) -> String {
    let octal = |bytes: &[u8]| bytes.iter().map(|byte| format!("\\{byte:03o}")).collect::<String>();
    let mut escaped = String::new();
    for chunk in path.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\\' | '\t' | '\n' => escaped.extend(c.escape_default()),
                _ if c.is_control() => escaped += &octal(c.to_string().as_bytes()),
                _ => escaped.push(c),
            }
        }
        escaped += &octal(chunk.invalid());
    }
    if escaped.len() == path.len() { format!("{prefix}{escaped}") } else { format!("\"{prefix}{escaped}\"") }
}
