//! Finds values in a stream, however they are spelt, and puts their placeholders back.

use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};

/// A shorter encoding of a value would turn up by chance.
const MIN_ENCODED: usize = 7;
/// So many bytes may look like the start of a value by chance.
const BY_CHANCE: usize = 4;

/// The ways to write each byte in URLs, JSON, string literals and HTML. Their case does not matter.
static ESCAPES: LazyLock<Vec<Vec<String>>> = LazyLock::new(|| {
    let escapes = |byte: u8| {
        let named = match byte {
            b'&' => Some("&amp;"),
            b'<' => Some("&lt;"),
            b'>' => Some("&gt;"),
            b'"' => Some("&quot;"),
            b'\'' => Some("&apos;"),
            b' ' => Some("+"),
            _ => None,
        };
        let mut all = ["%", "%25", "\\u00", "\\x"].map(|mark| format!("{mark}{byte:02x}")).to_vec();
        all.extend([format!("&#{byte};"), format!("&#{byte:03};"), format!("&#x{byte:x};")]);
        all.extend(byte.is_ascii_punctuation().then(|| format!("\\{}", byte as char)));
        all.extend(named.map(String::from));
        all
    };
    (0..=u8::MAX).map(escapes).collect()
});

struct Pattern {
    /// Each place may hold either of two bytes.
    places: Vec<[u8; 2]>,
    replacement: Vec<u8>,
}

/// What is at the start of some input.
#[derive(Default)]
struct Found {
    /// The length of the longest match.
    length: Option<usize>,
    /// More input could make a match, or a longer one.
    is_open: bool,
}

impl Pattern {
    /// `scratch` only spares allocations.
    fn find(&self, input: &[u8], scratch: &mut [Vec<usize>; 2]) -> Found {
        let ([ends, next], mut is_open) = (scratch, false);
        ends.clear();
        ends.push(0);
        for place in &self.places {
            next.clear();
            for &at in ends.iter() {
                let rest = &input[at..];
                match rest.first() {
                    None => is_open = true,
                    Some(byte) if place.contains(byte) => next.push(at + 1),
                    _ => {}
                }
                if !matches!(rest.first(), Some(b'%' | b'\\' | b'&' | b'+')) {
                    continue;
                }
                let bytes = if place[0] == place[1] { &place[..1] } else { place };
                for escape in bytes.iter().flat_map(|byte| &ESCAPES[usize::from(*byte)]) {
                    let shared = escape.len().min(rest.len());
                    if rest[..shared].eq_ignore_ascii_case(&escape.as_bytes()[..shared]) {
                        is_open |= shared < escape.len();
                        next.extend((shared == escape.len()).then_some(at + shared));
                    }
                }
            }
            next.sort_unstable();
            next.dedup();
            std::mem::swap(ends, next);
            if ends.is_empty() {
                break;
            }
        }
        Found { length: ends.last().copied(), is_open }
    }
}

#[derive(Clone)]
pub(crate) struct Patterns {
    all: Vec<Arc<Pattern>>,
    /// A bit for each two bytes that a match may start with, which rules out nearly every place at once.
    starts: Box<[[u64; 4]; 256]>,
}

/// The part of the base64 of `bytes` that is the same whatever surrounds them, if `offset` bytes come before.
fn base64_core(bytes: &[u8], offset: usize) -> Vec<u8> {
    let text = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], bytes].concat());
    text.as_bytes().get((offset * 8).div_ceil(6)..(offset + bytes.len()) * 8 / 6).unwrap_or_default().into()
}

fn url_safe(byte: u8) -> u8 {
    match byte {
        b'+' => b'-',
        b'/' => b'_',
        other => other,
    }
}

impl Patterns {
    /// For values with their placeholders. Of two that match equally, the later wins.
    pub fn of<'a>(pairs: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Patterns {
        let mut patterns = Patterns { all: Vec::new(), starts: Box::new([[0; 4]; 256]) };
        for (value, placeholder) in pairs {
            patterns.add(value, |byte| byte, placeholder.into());
            let mut encoded = |encode: &dyn Fn(&[u8]) -> Vec<u8>, other: fn(u8) -> u8| {
                let text = encode(value);
                if text.len() >= MIN_ENCODED {
                    patterns.add(&text, other, encode(placeholder));
                }
            };
            (0..3).for_each(|offset| encoded(&|bytes| base64_core(bytes, offset), url_safe));
            encoded(&|bytes| BASE64_STANDARD.encode(bytes).into(), url_safe);
            encoded(&|bytes| hex::encode(bytes).into(), |byte| byte.to_ascii_uppercase());
        }
        patterns
    }

    /// `other` gives what may stand for each byte of `text`.
    pub fn add(&mut self, text: &[u8], other: fn(u8) -> u8, replacement: Vec<u8>) {
        let places: Vec<_> = text.iter().map(|&byte| [byte, other(byte)]).collect();
        let spellings = |place: &[u8; 2]| {
            let escapes = place.iter().flat_map(|byte| &ESCAPES[usize::from(*byte)]);
            let cases = escapes.flat_map(|escape| [escape.to_ascii_lowercase(), escape.to_ascii_uppercase()]);
            cases.map(String::into_bytes).chain(place.map(|byte| vec![byte])).collect::<Vec<_>>()
        };
        let Some(first) = places.first() else { return };
        let seconds: Vec<_> = match places.get(1) {
            Some(place) => spellings(place).iter().map(|spelling| spelling[0]).collect(),
            None => (0..=u8::MAX).collect(),
        };
        for spelling in spellings(first) {
            for second in spelling.get(1..2).unwrap_or(&seconds) {
                self.starts[usize::from(spelling[0])][usize::from(second / 64)] |= 1 << (second % 64);
            }
        }
        self.all.push(Arc::new(Pattern { places, replacement }));
    }

    /// The first place from `at` on where a match may start.
    fn next_start(&self, input: &[u8], mut at: usize) -> usize {
        while at + 1 < input.len() {
            let second = input[at + 1];
            if self.starts[input[at] as usize][second as usize / 64] >> (second % 64) & 1 == 1 {
                break;
            }
            at += 1;
        }
        at
    }

    /// Scrubs `input` into `output`, but for its first `skip` bytes, which are only context. Returns where an
    /// end begins that cannot be judged yet; with `is_all` there is none.
    fn scrub_into(&self, input: &[u8], skip: usize, is_all: bool, output: &mut Vec<u8>) -> usize {
        let (mut at, mut copied, mut scratch) = (0, skip, Default::default());
        loop {
            at = self.next_start(input, at);
            if at == input.len() {
                break;
            }
            let (mut best, mut is_open) = (None, false);
            for pattern in &self.all {
                let found = pattern.find(&input[at..], &mut scratch);
                is_open |= found.is_open;
                if let Some(length) = found.length.filter(|new| best.is_none_or(|(old, _)| *new >= old)) {
                    best = Some((length, &pattern.replacement));
                }
            }
            match best {
                _ if is_open && !is_all => break,
                Some((length, replacement)) => {
                    output.extend_from_slice(&input[copied.min(at)..at]);
                    output.extend_from_slice(replacement);
                    at += length;
                    copied = copied.max(at);
                }
                None => at += 1,
            }
        }
        output.extend_from_slice(&input[copied.min(at)..at]);
        at
    }

    pub fn scrub(&self, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        self.scrub_into(input, 0, true, &mut output);
        output
    }
}

/// Scrubs a stream. It holds back only an end that may be the start of a value.
pub(crate) struct Scrubber {
    pub patterns: Arc<Patterns>,
    held: Vec<u8>,
    /// How much of `held` has been passed on all the same.
    released: usize,
}

impl Scrubber {
    pub fn new(patterns: Arc<Patterns>) -> Scrubber {
        Scrubber { patterns, held: Vec::new(), released: 0 }
    }

    pub fn push(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let mut output = Vec::with_capacity(self.held.len() + piece.len());
        let joined = (!self.held.is_empty()).then(|| [&self.held, piece].concat());
        let input = joined.as_deref().unwrap_or(piece);
        let judged = self.patterns.scrub_into(input, self.released, is_last, &mut output);
        (self.held, self.released) = (input[judged..].into(), self.released.saturating_sub(judged));
        output
    }

    /// Whether it holds so little that it is most likely chance, and a reader may be waiting for it.
    pub fn can_release(&self) -> bool {
        self.released < self.held.len() && self.held.len() <= BY_CHANCE
    }

    /// Passes on what is held. Should the rest of a value follow, that is still replaced.
    pub fn release(&mut self) -> Vec<u8> {
        self.held[std::mem::replace(&mut self.released, self.held.len())..].into()
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_URL_SAFE;
    use rand::{Rng, SeedableRng};

    use super::*;

    const VALUE: &str = r#"sk-a/b+c=&"d\%25 ~~~???e"#;

    fn patterns() -> Arc<Patterns> {
        Arc::new(Patterns::of([(VALUE.as_bytes(), &b"PLACE"[..]), (b"sk-a/b", b"SHORT")]))
    }

    fn scrub(text: &str) -> String {
        String::from_utf8(patterns().scrub(text.as_bytes())).unwrap()
    }

    fn spellings() -> Vec<String> {
        let url =
            percent_encoding::utf8_percent_encode(VALUE, percent_encoding::NON_ALPHANUMERIC).to_string();
        let json = serde_json::to_string(VALUE).unwrap()[1..].strip_suffix('"').unwrap().to_owned();
        vec![
            VALUE.into(),
            url.to_lowercase(),
            url.replace('%', "%25"),
            url.replace("%20", "+").replace("%2D", "-"),
            json.replace('/', "\\/").replace('+', "\\u002B").replace('&', "\\u0026"),
            VALUE.replace('&', "&amp;").replace('"', "&#34;").replace('/', "&#x2F;"),
            url,
            json,
        ]
    }

    #[test]
    fn every_spelling_is_found_at_every_split() {
        for spelling in spellings() {
            let text = format!("s<{spelling}{spelling}>sk");
            for split in 0..=text.len() {
                let (mut scrubber, (head, tail)) =
                    (Scrubber::new(patterns()), text.as_bytes().split_at(split));
                let output = [scrubber.push(head, false), scrubber.push(tail, true)].concat();
                assert_eq!(String::from_utf8_lossy(&output), "s<PLACEPLACE>sk", "{text} at {split}");
            }
        }
    }

    #[test]
    fn base64_and_hex_hide_nothing() {
        assert_eq!(scrub(&BASE64_STANDARD.encode(VALUE)), BASE64_STANDARD.encode("PLACE"));
        assert_eq!(scrub(&hex::encode_upper(VALUE)), hex::encode("PLACE"));
        for (offset, before) in ["", "a", "ab"].into_iter().enumerate() {
            for engine in [BASE64_STANDARD, BASE64_URL_SAFE] {
                let scrubbed = scrub(&engine.encode(format!("{before}{VALUE}!")));
                assert!(
                    scrubbed.contains(str::from_utf8(&base64_core(b"PLACE", offset)).unwrap()),
                    "{scrubbed}"
                );
                assert!(scrubbed.len() < 16, "{scrubbed}");
            }
        }
    }

    #[test]
    fn the_longest_value_wins_and_a_part_of_one_stays() {
        assert_eq!(scrub("sk-a/b+c sk-a/"), "SHORT+c sk-a/");
    }

    #[test]
    fn only_what_may_start_a_value_waits() {
        let mut scrubber = Scrubber::new(patterns());
        assert_eq!(scrubber.push(b"data: sk\n\n", false), b"data: sk\n\n");
        assert_eq!(scrubber.push(b"task", false), b"ta");
        assert!(scrubber.can_release());
        assert_eq!(scrubber.release(), b"sk");
        assert_eq!(scrubber.push(b"-a/", false), b"");
        assert!(!scrubber.can_release());
        assert_eq!(scrubber.push(b"b.", false), b"SHORT.");
    }

    #[test]
    fn how_a_stream_is_cut_changes_nothing() {
        let (mut random, patterns) = (rand::rngs::SmallRng::seed_from_u64(6), patterns());
        let words =
            [spellings(), ["s", "sk-", "%", "%7", "\\", "&#", "c2", "\n"].map(Into::into).into()].concat();
        for round in 0..300 {
            let choice = if round % 2 == 0 { &words[..] } else { &words[words.len() - 8..] };
            let text: String = (0..12).map(|_| &*choice[random.random_range(0..choice.len())]).collect();
            let (mut scrubber, mut output) = (Scrubber::new(patterns.clone()), Vec::new());
            for piece in text.as_bytes().chunks(random.random_range(1..20)) {
                output.extend(scrubber.push(piece, false));
                // With no value in the text, releasing early changes nothing either.
                if round % 2 == 1 && scrubber.can_release() {
                    output.extend(scrubber.release());
                }
            }
            output.extend(scrubber.push(b"", true));
            assert_eq!(output, patterns.scrub(text.as_bytes()), "{text}");
        }
    }
}
