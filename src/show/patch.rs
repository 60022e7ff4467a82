//! Changes to files: as patches, as names, or as counts.

use console::{StyledObject, style};
use marcot::api::{Change, ChangeKind, untwin};

use super::{columns, count, lines, path};

pub fn letter(kind: ChangeKind) -> StyledObject<char> {
    match kind {
        ChangeKind::Added => style('A').green(),
        ChangeKind::Modified => style('M').yellow(),
        ChangeKind::Removed => style('D').red(),
    }
}

pub fn name_status(changes: &[Change]) -> String {
    changes.iter().map(|change| format!("{}\t{}\n", letter(change.kind), path(&change.path))).collect()
}

pub fn stat(changes: &[Change]) -> String {
    const BAR: u64 = 40;
    if changes.is_empty() {
        return String::new();
    }
    let counts = |change: &Change| (change.insertions.unwrap_or(0), change.deletions.unwrap_or(0));
    let most = changes.iter().map(counts).map(|(added, removed)| added + removed).fold(0, u64::max);
    let bar =
        |sign: &str, lines: u64| sign.repeat((lines * BAR).div_ceil(most.max(BAR)).try_into().unwrap_or(0));
    let rows = changes.iter().map(|change| {
        let summary = match counts(change) {
            (0, 0) => format!("| {}", change.kind),
            (added, removed) => format!(
                "| {:>width$} {}{}",
                added + removed,
                style(bar("+", added)).green(),
                style(bar("-", removed)).red(),
                width = most.to_string().len()
            ),
        };
        [format!(" {}", path(&change.path)), summary]
    });
    let (added, removed) =
        changes.iter().map(counts).fold((0, 0), |sum, next| (sum.0 + next.0, sum.1 + next.1));
    let (files, added, removed) =
        (count(changes.len(), "file"), count(added, "insertion"), count(removed, "deletion"));
    format!("{} {files} changed, {added}(+), {removed}(-)\n", columns(rows))
}

/// The exact bytes, which `git apply` takes, unless they are for a terminal.
pub fn unified(changes: &[Change], terminal: bool) -> Vec<u8> {
    let one = |change: &Change| {
        let patch = untwin(change.patch.as_deref().unwrap_or_default(), change.patch_base64.as_deref());
        match terminal {
            false => patch,
            true if patch.is_empty() => {
                format!("{}\n", style(format!("{} {}", change.kind, path(&change.path))).bold()).into()
            }
            true => coloured(&lines(patch)).into(),
        }
    };
    changes.iter().flat_map(one).collect()
}

fn coloured(patch: &str) -> String {
    let mut in_hunks = false;
    let paint = |line: &str| {
        in_hunks = line.starts_with("@@") || (in_hunks && !line.starts_with("diff "));
        let styled = match line.as_bytes().first() {
            _ if !in_hunks => style(line).bold(),
            Some(b'@') => style(line).cyan(),
            Some(b'+') => style(line).green(),
            Some(b'-') => style(line).red(),
            _ => style(line),
        };
        format!("{styled}\n")
    };
    patch.lines().map(paint).collect()
}
