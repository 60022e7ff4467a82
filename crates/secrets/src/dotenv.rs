//! `NAME=VALUE` lines, as Compose and dotenv libraries write them. Nothing is ever expanded.

use marcot_api::{Error, Result};

/// A name, with its value if it has an `=`.
pub type Setting = (String, Option<String>);

/// In the file's order. No error quotes a value.
pub fn settings(file: &[u8]) -> Result<Vec<Setting>> {
    parse(&decode(file)?)
}

/// UTF-8 or UTF-16, with any kind of line end, to text with `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let unreadable = |before: &str| {
        Error::invalid(format!(
            "line {} is neither UTF-8 nor UTF-16",
            unix_lines(before).matches('\n').count() + 1
        ))
        .hint("save the file as UTF-8")
    };
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let mut text = String::new();
        for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
            text.push(decoded.map_err(|_| unreadable(&text))?);
        }
        if odd.is_empty() { Ok(text) } else { Err(unreadable(&text)) }
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes)?,
        _ => str::from_utf8(bytes)
            .map_err(|error| unreadable(&String::from_utf8_lossy(&bytes[..error.valid_up_to()])))?
            .into(),
    };
    // DOS ended files with Ctrl-Z.
    Ok(unix_lines(text.trim_end_matches('\x1a')))
}

fn unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn parse(text: &str) -> Result<Vec<Setting>> {
    let (mut settings, mut rest) = (Vec::new(), text);
    loop {
        // Files that were joined have byte-order marks in the middle.
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let start = text.len() - rest.len();
        if rest.is_empty() {
            return Ok(settings);
        } else if rest.starts_with('#') {
            rest = split_line(rest).1;
        } else {
            // The line itself is never quoted, since it may hold a secret.
            let located =
                |error: Error| error.context(format!("line {}", text[..start].matches('\n').count() + 1));
            settings.push(setting(&mut rest).map_err(located)?);
        }
    }
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// Takes one setting off the front of `rest`.
fn setting(rest: &mut &str) -> Result<Setting> {
    let (line, next_line) = split_line(rest);
    let equals = uncommented(line).find('=');
    let name = equals.map_or(uncommented(line), |at| &line[..at]).trim();
    let name =
        name.strip_prefix("export").filter(|name| name.starts_with([' ', '\t'])).unwrap_or(name).trim();
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c)) {
        return Err(Error::invalid("this is not a variable's name")
            .hint("write NAME=VALUE, or start a comment with #"));
    }
    let Some(equals) = equals else {
        *rest = next_line;
        return Ok((name.into(), None));
    };
    let after = rest[equals + 1..].trim_start_matches([' ', '\t']);
    let value = match after.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, after) = quoted(&after[1..], quote)?;
            let (trailing, next_line) = split_line(after);
            if !trailing.trim().is_empty() && !trailing.trim_start().starts_with('#') {
                return Err(Error::invalid(format!("text follows the closing {quote} of {name}"))
                    .hint("put the whole value in double quotes, and write \\\" for one inside it"));
            }
            *rest = next_line;
            value
        }
        _ => {
            *rest = next_line;
            uncommented(&line[equals + 1..]).trim().into()
        }
    };
    Ok((name.into(), Some(value)))
}

/// A `#` starts a comment only after a blank, so that `COLOUR=#fff` keeps its value.
fn uncommented(text: &str) -> &str {
    let comment = text.match_indices('#').find(|(at, _)| text[..*at].ends_with([' ', '\t']));
    comment.map_or(text, |(at, _)| &text[..at])
}

/// The value up to the closing quote, which may be on a later line, and what follows that.
fn quoted(text: &str, quote: char) -> Result<(String, &str)> {
    let (mut value, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        match c {
            _ if c == quote => return Ok((value, chars.as_str())),
            '\\' if quote == '"' => match chars.next() {
                Some('n') => value.push('\n'),
                Some('r') => value.push('\r'),
                Some('t') => value.push('\t'),
                Some(c @ ('"' | '\\' | '$')) => value.push(c),
                other => value.extend(['\\'].into_iter().chain(other)),
            },
            _ => value.push(c),
        }
    }
    Err(Error::invalid(format!("the {quote} is never closed")).hint(format!("end the value with {quote}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(bytes: impl AsRef<[u8]>) -> Result<Vec<String>> {
        let show = |(name, value): Setting| value.map_or(name.clone(), |value| format!("{name}={value}"));
        Ok(super::settings(bytes.as_ref())?.into_iter().map(show).collect())
    }

    #[test]
    fn every_encoding_and_line_end_reads_the_same() {
        for end in ["\n", "\r\n", "\r"] {
            for mark in ["", "\u{feff}"] {
                let text = format!("{mark}A=1{end}{end}B=\"é{end}😀\"{end}");
                let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
                for bytes in [text.as_bytes(), &little, &big] {
                    assert_eq!(settings(bytes).unwrap(), ["A=1", "B=é\n😀"], "{bytes:?}");
                }
            }
        }
    }

    #[test]
    fn quotes_comments_and_export_are_understood() {
        for (line, setting) in [
            ("  export A = b c  ", "A=b c"),
            ("export=1", "export=1"),
            ("exported=1", "exported=1"),
            ("A=", "A="),
            ("A= # nothing", "A="),
            ("A=#fff # white", "A=#fff"),
            ("A=x=y", "A=x=y"),
            ("A=it's", "A=it's"),
            (r#"A={"k": "v"}"#, r#"A={"k": "v"}"#),
            (r"A=C:\new\$HOME", r"A=C:\new\$HOME"),
            (r"A=' \n $B # ' # why", r"A= \n $B # "),
            (r#"A="\"x\"\n\d\\""#, "A=\"x\"\n\\d\\"),
            ("A # a=b", "A"),
        ] {
            assert_eq!(settings(format!("# first\n{line}")).unwrap(), [setting], "{line}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_not_the_value() {
        for bad in [&b"A: secret"[..], b"=secret", b"A=\"secret", b"A='secret'x", b"A=secret\xe9"] {
            let error = settings([b"M='1\r\n2'\r\n", bad].concat()).unwrap_err();
            assert!(error.message.starts_with("line 3") && !error.message.contains("secret"), "{error}");
        }
    }
}
