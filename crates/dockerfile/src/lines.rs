//! The text of a Dockerfile: its encoding, continued lines and here-documents.

use std::path::Path;

use marcot::{Error, Result};

use crate::words;

/// Reads a file that a person wrote, in UTF-8 or in UTF-16 as Windows saves it. Other bytes become U+FFFD.
pub fn read(path: &Path) -> Result<String> {
    let bytes = fs_err::read(path)?;
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>())
    };
    Ok(match bytes[..] {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    })
}

/// Without a byte order mark, and with every line ended by LF.
pub fn plain(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.contains('\n') { text + "\n" } else { text.replace('\r', "\n") + "\n" }
}

/// The line that `text` starts with, joined with those that continue it, and what follows.
pub fn logical(mut text: &str, escape: char) -> (String, &str) {
    let (mut joined, mut is_first) = (String::new(), true);
    while let Some((line, rest)) = text.split_once('\n') {
        text = rest;
        let is_comment = line.trim_start().starts_with('#') || line.trim().is_empty();
        if !std::mem::take(&mut is_first) && is_comment {
            continue;
        }
        let continued = line.trim_end().strip_suffix(escape);
        joined.push_str(continued.unwrap_or(line));
        if continued.is_none() {
            break;
        }
    }
    (joined.trim().into(), text)
}

#[derive(Clone, Debug, PartialEq)]
pub struct HereDoc {
    /// The word that opens it, such as `<<-"EOF"`.
    pub opener: String,
    pub name: String,
    /// Its name has no quotes.
    pub expands: bool,
    pub body: String,
}

/// Takes from the start of `rest` the here-documents that `line` opens.
pub fn here_docs(line: &str, rest: &mut &str) -> Result<Vec<HereDoc>> {
    let (words, mut docs) = (words::split(line, '\\'), Vec::new());
    for (index, opener) in words.iter().enumerate() {
        let Some(word) = opener.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else {
            continue;
        };
        let (strips_tabs, word) = word.strip_prefix('-').map_or((false, word), |word| (true, word));
        let is_spaced = word.is_empty();
        let word = if is_spaced { words.get(index + 1).map_or("", |next| next) } else { word };
        let name = word.replace(['\'', '"', '\\'], "");
        if name.is_empty() || name.contains('<') {
            continue;
        }
        let (mut body, mut text) = (String::new(), *rest);
        loop {
            let Some((line, after)) = text.split_once('\n') else {
                // It is a shift, as in `$((1 << 4))`.
                if is_spaced || !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
                    break;
                }
                return Err(Error::invalid(format!(
                    "the here-document has no end: a line that is only {name}"
                )));
            };
            let line = if strips_tabs { line.trim_start_matches('\t') } else { line };
            if line == name {
                *rest = after;
                docs.push(HereDoc { opener: opener.to_string(), expands: name == word, name, body });
                break;
            }
            body.extend([line, "\n"]);
            text = after;
        }
    }
    Ok(docs)
}
