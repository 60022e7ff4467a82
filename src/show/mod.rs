//! Replies as text for people.
//!
//! Whatever a guest or an image could have chosen passes through [`line`] or [`lines`] before it is styled.

mod graph;
pub mod history;
pub mod network;
pub mod patch;
pub mod sandbox;

use std::fmt::{Display, Write};

use console::{measure_text_width, style};
use marcot::api::{FileInfo, FileKind, GuestPath, Timestamp, shell_words, untwin};

/// Text that is safe on one line of a terminal: controls and bytes that are not UTF-8 become escapes.
pub fn line(text: impl AsRef<[u8]>) -> String {
    escape(text.as_ref(), &[])
}

/// As [`line`], but line ends and tabs stay.
pub fn lines(text: impl AsRef<[u8]>) -> String {
    escape(text.as_ref(), &['\n', '\t'])
}

fn escape(bytes: &[u8], kept: &[char]) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        let mut chars = chunk.valid().chars().peekable();
        while let Some(c) = chars.next() {
            match c {
                '\r' if kept.contains(&'\n') && chars.peek() == Some(&'\n') => {}
                _ if kept.contains(&c) => safe.push(c),
                _ if c.is_ascii_control() => _ = write!(safe, "{}", [c as u8].escape_ascii()),
                _ if c.is_control() || reorders(c) => safe.extend(c.escape_unicode()),
                _ => safe.push(c),
            }
        }
        _ = write!(safe, "{}", chunk.invalid().escape_ascii());
    }
    safe
}

/// [`lines`] for text that comes in pieces, which may end inside a character or a line end.
#[derive(Default)]
pub struct Screen(Vec<u8>);

impl Screen {
    pub fn next(&mut self, piece: &[u8]) -> String {
        self.0.extend_from_slice(piece);
        let unfinished = self.0.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let held = self.0.split_off(self.0.len() - unfinished - usize::from(self.0.ends_with(b"\r")));
        lines(std::mem::replace(&mut self.0, held))
    }

    pub fn end(self) -> String {
        lines(self.0)
    }
}

pub fn path(path: &GuestPath) -> String {
    line(path.bytes())
}

pub fn command(words: &[String]) -> String {
    line(shell_words(words))
}

/// Cuts unstyled text that would take over a line.
pub fn brief(text: &str) -> String {
    const WIDTH: usize = 100;
    console::truncate_str(text, WIDTH, "…").into()
}

/// The start of an id or a digest.
pub fn short(id: &str) -> String {
    line(id.strip_prefix("sha256:").unwrap_or(id).chars().take(12).collect::<String>())
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn ago(time: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(time).as_secs();
    [(86400, "day"), (3600, "hour"), (60, "minute"), (1, "second")]
        .into_iter()
        .find(|(length, _)| seconds >= *length)
        .map_or("just now".into(), |(length, unit)| format!("{} ago", count(seconds / length, unit)))
}

/// In the caller's time zone.
pub fn time(time: Timestamp) -> String {
    time.to_zoned(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
}

pub fn time_and_age(moment: Timestamp) -> String {
    format!("{} ({})", time(moment), ago(moment))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Aligned columns under a header.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns(std::iter::once(header.map(|title| style(title).bold().to_string())).chain(rows))
}

pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in rows {
        let last = row.iter().rposition(|cell| !cell.is_empty()).unwrap_or(0);
        for (cell, width) in row[..last].iter().zip(widths) {
            text += cell;
            text += &" ".repeat(width + 2 - measure_text_width(cell));
        }
        text += &row[last];
        text.push('\n');
    }
    text
}

/// One `Name: value` a line, leaving out what is empty.
pub fn fields(fields: impl IntoIterator<Item = (impl Display, String)>) -> String {
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    columns(given.map(|(name, value)| [style(format!("{name}:")).bold().to_string(), value]))
}

/// As `ls -l` does.
pub fn files(files: &[FileInfo]) -> String {
    let size_width = files.iter().map(|file| file.size.to_string().len()).max().unwrap_or(0);
    columns(files.iter().map(|file| {
        let name = match (&file.target, file.kind) {
            (Some(target), _) => {
                let target = line(untwin(target, file.target_base64.as_deref()));
                format!("{} -> {target}", style(path(&file.path)).cyan())
            }
            (None, FileKind::Directory) => style(path(&file.path)).blue().bold().to_string(),
            (None, _) => path(&file.path),
        };
        let size = format!("{:>size_width$}", file.size);
        [mode(file.kind, file.mode), format!("{}:{}", file.uid, file.gid), size, time(file.modified), name]
    }))
}

pub fn mode(kind: FileKind, mode: u32) -> String {
    let mut text = String::from(match kind {
        FileKind::File => '-',
        FileKind::Directory => 'd',
        FileKind::Symlink => 'l',
        FileKind::Fifo => 'p',
        FileKind::Socket => 's',
        FileKind::CharDevice => 'c',
        FileKind::BlockDevice => 'b',
    });
    for (shift, special, letter) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let has = |bit: u32| mode >> shift & bit != 0;
        text.push(if has(4) { 'r' } else { '-' });
        text.push(if has(2) { 'w' } else { '-' });
        text.push(match (mode & special != 0, has(1)) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_reaches_the_terminal() {
        let hostile = b"\x1b]0;t\x07 \xc2\x9b2J \x9b \xe2\x80\xae \x7f\r\n\t\xc3\xa9\r";
        assert_eq!(line(hostile), r"\x1b]0;t\x07 \u{9b}2J \x9b \u{202e} \x7f\r\n\té\r");
        assert!(lines(hostile).ends_with("\\x7f\n\té\\r"));
    }

    #[test]
    fn text_in_pieces_reads_as_it_does_whole() {
        let text = b"a\r\n\xf0\x9f\x98\x80\xc2\x9b\xff\r\xc3";
        let mut screen = Screen::default();
        let shown: String = text.iter().map(|byte| screen.next(&[*byte])).collect();
        assert_eq!(shown + &screen.end(), lines(text));
    }

    #[test]
    fn columns_align_by_width_on_screen() {
        let rows = [["日本", "x", ""], ["a", "y", "z"]].map(|row| row.map(String::from));
        assert_eq!(columns(rows), "日本  x\na     y  z\n");
    }

    #[test]
    fn modes_read_as_in_ls() {
        assert_eq!(mode(FileKind::Directory, 0o1777), "drwxrwxrwt");
        assert_eq!(mode(FileKind::File, 0o6740), "-rwsr-S---");
    }
}
