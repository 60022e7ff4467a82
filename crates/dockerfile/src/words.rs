//! Quotes, escapes and variables in an instruction's words.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use marcot::{Error, Result};

use crate::ignore::glob;

const MAX_NESTING: usize = 64;
const MAX_LENGTH: usize = 16 << 20;

/// Splits at spaces outside quotes. Each word stays as it was written.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let is_gap = |c: char| {
        match quote {
            _ if std::mem::take(&mut escaped) => {}
            Some(open) if c == open => quote = None,
            _ if c == escape && quote != Some('\'') => escaped = true,
            None if c == '"' || c == '\'' => quote = Some(c),
            None => return c.is_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

/// The variables that a word sees.
pub struct Scope {
    pub variables: BTreeMap<String, String>,
    pub escape: char,
}

impl Scope {
    pub fn word(&self, text: &str) -> Result<String> {
        Lexer { scope: self, chars: text.chars().peekable(), is_document: false, depth: 0 }
            .until("")
            .map(|it| it.0)
    }

    /// As a shell treats a here-document: quotes are plain text.
    pub fn document(&self, text: &str) -> Result<String> {
        Lexer { scope: self, chars: text.chars().peekable(), is_document: true, depth: 0 }
            .until("")
            .map(|it| it.0)
    }

    /// `NAME=VALUE…`, or in the old form `NAME VALUE`.
    pub fn pairs(&self, text: &str) -> Result<Vec<(String, String)>> {
        let words = split(text, self.escape);
        let pairs: Option<Vec<_>> = match words[..] {
            [name, _, ..] if !name.contains('=') => {
                Some(vec![(name, text.trim_start()[name.len()..].trim())])
            }
            _ => words.iter().map(|word| word.split_once('=').filter(|(name, _)| !name.is_empty())).collect(),
        };
        let wrong = || Error::invalid("expected NAME=VALUE").hint("put a value that has spaces in quotes");
        pairs
            .ok_or_else(wrong)?
            .into_iter()
            .map(|(name, value)| Ok((self.word(name)?, self.word(value)?)))
            .collect()
    }
}

struct Lexer<'a> {
    scope: &'a Scope,
    chars: Peekable<Chars<'a>>,
    is_document: bool,
    depth: usize,
}

fn unclosed(what: char) -> Error {
    Error::invalid(format!("a closing {what} is missing"))
}

impl Lexer<'_> {
    /// Expands up to one of `stops`, or with none to the end. It also gives the stop that it met.
    fn until(&mut self, stops: &str) -> Result<(String, char)> {
        let (mut out, mut is_quoted) = (String::new(), false);
        let escape = if self.is_document { '\\' } else { self.scope.escape };
        while let Some(c) = self.chars.next() {
            match c {
                _ if !is_quoted && stops.contains(c) => return Ok((out, c)),
                '$' => out += &self.variable()?,
                _ if c == escape => {
                    let is_special = |next: &char| match (self.is_document, is_quoted) {
                        (true, _) => ['$', escape].contains(next),
                        (_, true) => ['$', '"', escape].contains(next),
                        _ => true,
                    };
                    out.push(self.chars.next_if(is_special).unwrap_or(c));
                }
                '"' if !self.is_document => is_quoted = !is_quoted,
                '\'' if !self.is_document && !is_quoted => loop {
                    match self.chars.next().ok_or_else(|| unclosed('\''))? {
                        '\'' => break,
                        c => out.push(c),
                    }
                },
                _ => out.push(c),
            }
            if out.len() > MAX_LENGTH {
                return Err(Error::invalid("its variables make it longer than 16 MiB"));
            }
        }
        match (is_quoted, stops) {
            (true, _) => Err(unclosed('"')),
            (_, "") => Ok((out, '\n')),
            _ => Err(unclosed('}')),
        }
    }

    fn variable(&mut self) -> Result<String> {
        let is_braced = self.chars.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.chars.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        let value = self.scope.variables.get(&name).cloned();
        if !is_braced {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        self.depth += 1;
        let needs_text = self.chars.next_if_eq(&':').is_some();
        let operator = self.chars.next().ok_or_else(|| unclosed('}'))?;
        let is_known = "-+?".contains(operator) || (!needs_text && "}#%/".contains(operator));
        if name.is_empty() || !is_known || self.depth > MAX_NESTING {
            let colon = if needs_text { ":" } else { "" };
            return Err(Error::invalid(format!(
                "${{{name}{colon}{operator}… is no substitution that a Dockerfile has"
            ))
            .hint("there are ${V}, ${V:-W}, ${V:+W}, ${V:?W}, ${V#P}, ${V%P} and ${V/P/W}"));
        }
        let is_doubled = "#%/".contains(operator) && self.chars.next_if_eq(&operator).is_some();
        let (word, stop) = match operator {
            '}' => (String::new(), '}'),
            '/' => self.until("/}")?,
            _ => self.until("}")?,
        };
        let replacement = if stop == '/' { self.until("}")?.0 } else { String::new() };
        self.depth -= 1;
        let value = value.filter(|value| !needs_text || !value.is_empty());
        match operator {
            '}' | '-' => Ok(value.unwrap_or(word)),
            '+' => Ok(value.map(|_| word).unwrap_or_default()),
            '?' => value.ok_or_else(|| {
                Error::invalid(format!("{name}: {}", if word.is_empty() { "it is not set" } else { &word }))
                    .hint(format!("declare it with ARG, and give --build-arg {name}=VALUE"))
            }),
            _ => edit(&value.unwrap_or_default(), operator, is_doubled, &word, &replacement),
        }
    }
}

/// Takes a match off the start (`#`) or the end (`%`), or replaces it (`/`). Doubled, it is the longest, or all.
fn edit(value: &str, operator: char, is_doubled: bool, pattern: &str, replacement: &str) -> Result<String> {
    let pattern = glob(pattern, false)?;
    let cuts: Vec<_> = (0..=value.len()).filter(|at| value.is_char_boundary(*at)).collect();
    let mut starts = cuts.iter().copied().filter(|at| pattern.is_match(&value[..*at]));
    let mut ends = cuts.iter().copied().filter(|at| pattern.is_match(&value[*at..]));
    Ok(match operator {
        '#' => value[if is_doubled { starts.next_back() } else { starts.next() }.unwrap_or(0)..].into(),
        '%' => value[..if is_doubled { ends.next() } else { ends.next_back() }.unwrap_or(value.len())].into(),
        _ => {
            let (mut out, mut done) = (String::new(), 0);
            for &start in &cuts {
                let mut longest = cuts.iter().rev().take_while(|end| **end > start && start >= done);
                if let Some(&end) = longest.find(|end| pattern.is_match(&value[start..**end])) {
                    out.extend([&value[done..start], replacement]);
                    done = end;
                    if !is_doubled {
                        break;
                    }
                }
            }
            out + &value[done..]
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const VARIABLES: [(&str, &str); 3] = [("A", "a.b.tar.gz"), ("EMPTY", ""), ("S", "x  y")];

    fn scope() -> Scope {
        Scope { variables: VARIABLES.map(|(name, value)| (name.into(), value.into())).into(), escape: '\\' }
    }

    #[test]
    fn words_expand_as_in_bash() {
        let words = r#"$A ${A}s $As "$S" '$A' \$A "\$A\n\"" a\ b $ "it's" ${NO:-d} ${EMPTY:-d} ${EMPTY-d} ${A:+p}
            ${EMPTY:+p} ${EMPTY+p} ${NO+p} ${NO:-${NO:-$A}} "${NO:-"q"} r" ${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#z}
            ${A/./_} ${A//./_} ${A/.*r} ${A//?/é} ${A:?no}"#;
        for word in split(words, '\\') {
            let script = format!("V={word}; printf %s \"$V\"");
            let bash =
                std::process::Command::new("bash").args(["-c", &script]).envs(VARIABLES).output().unwrap();
            assert_eq!(scope().word(word).unwrap().as_bytes(), bash.stdout, "{word}");
        }
    }

    #[test]
    fn what_is_unfinished_or_unknown_is_an_error() {
        let deep = "${A:-".repeat(100_000);
        for word in ["'a", "\"a", "${A", "${A:-b", "${}", "${A:1}", "${A^}", "${NO?}", "${EMPTY:?}", &deep] {
            assert!(scope().word(word).is_err(), "{word:.20}");
        }
    }

    #[test]
    fn pairs_have_two_forms() {
        let pairs = |text| scope().pairs(text).map(|pairs| format!("{pairs:?}"));
        assert_eq!(pairs(r#"B="1 2" "C.d"=$S E="#).unwrap(), r#"[("B", "1 2"), ("C.d", "x  y"), ("E", "")]"#);
        assert_eq!(pairs("B  1 = $EMPTY'2'").unwrap(), r#"[("B", "1 = 2")]"#);
        assert!(["B", "B=1 2", "=1"].into_iter().all(|text| pairs(text).is_err()));
    }

    #[test]
    fn a_document_keeps_quotes_and_most_backslashes() {
        assert_eq!(scope().document(r#"'$A' "\$A" \n \\"#).unwrap(), r#"'a.b.tar.gz' "$A" \n \"#);
    }
}
