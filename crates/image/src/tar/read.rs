//! Reads the headers of a tar: ustar, GNU and PAX, with their forms of sparse file.
//!
//! The `tar` crate decodes single headers for us. Its reader will not do, since it hides the raw bytes,
//! holds extensions of any length in memory, and knows no PAX sparse file.

use std::io::Read;
use std::ops::Range;

use marcot_api::{Code, Error, Result};
use marcot_store::{Meta, Special, Time};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{BLOCK, Member, Shape, padding};

/// Everything before one member's content: long names, attributes and a sparse map.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_FILE_SIZE: u64 = 1 << 62;

pub struct Reader<R> {
    /// The caller takes or skips each file's content here, before it asks for the next member.
    pub input: R,
    /// What the last call of [`Reader::next`] consumed.
    pub raw: Vec<u8>,
    /// Whether the end was marked, and not just the end of the input.
    pub terminated: bool,
    padding: u64,
}

/// What extension headers say about the member after them.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    records: Vec<(Vec<u8>, Vec<u8>)>,
}

pub fn damaged(what: impl std::fmt::Display) -> Error {
    Error::new(Code::Corrupt, format!("the tar is damaged: {what}"))
}

pub fn cut_off() -> Error {
    Error::new(Code::Corrupt, "the tar is cut off")
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Reader<R> {
        Reader { input, raw: Vec::new(), terminated: false, padding: 0 }
    }

    #[allow(clippy::should_implement_trait, reason = "the caller reads `input` between calls")]
    pub fn next(&mut self) -> Result<Option<Member>> {
        self.raw.clear();
        // Some builders end a layer right after its last file's content.
        let padding = std::mem::take(&mut self.padding);
        self.read_up_to(padding)?;
        let mut extensions = Extensions::default();
        loop {
            let block = self.read_up_to(BLOCK)?;
            if block.is_empty() || block == [0; 512] {
                self.terminated = !block.is_empty();
                return Ok(None);
            }
            if (block.len() as u64) < BLOCK {
                return Err(cut_off());
            }
            let header = Header::from_byte_slice(block).clone();
            check_sum(&header)?;
            let size = unsigned(&header.as_old().size)?;
            match header.as_old().linkflag[0] {
                b'x' | b'X' => extensions.records.extend(records(self.read_padded(size)?)?),
                b'L' => extensions.path = Some(until_nul(self.read_padded(size)?).to_vec()),
                b'K' => extensions.target = Some(until_nul(self.read_padded(size)?).to_vec()),
                b'g' | b'V' => drop(self.read_padded(size)?),
                _ => return self.member(&header, size, &extensions).map(Some),
            }
        }
    }

    fn member(&mut self, header: &Header, size: u64, extensions: &Extensions) -> Result<Member> {
        let fields = header.as_old();
        let size = extensions.number("size")?.unwrap_or(size);
        let path =
            (extensions.get("GNU.sparse.name").or(extensions.get("path")).or(extensions.path.as_deref()))
                .map_or_else(|| header.path_bytes().into_owned(), <[u8]>::to_vec);
        let target = (extensions.get("linkpath").or(extensions.target.as_deref()))
            .unwrap_or(until_nul(&fields.linkname))
            .to_vec();
        let narrow = |number: u64| u32::try_from(number).map_err(|_| damaged("an id is out of range"));
        let id = |key, field| narrow(extensions.number(key)?.map_or_else(|| unsigned(field), Ok)?);
        let device = || {
            Ok::<_, Error>((
                id("SCHILY.devmajor", &header.as_bytes()[329..337])?,
                id("SCHILY.devminor", &header.as_bytes()[337..345])?,
            ))
        };
        let meta = Meta {
            mode: (unsigned(&fields.mode)? & 0o7777) as u16,
            uid: id("uid", &fields.uid)?,
            gid: id("gid", &fields.gid)?,
            mtime: match extensions.get("mtime") {
                Some(text) => time(text).ok_or_else(|| damaged("a time is malformed"))?,
                None => Time { seconds: signed(&fields.mtime)?, nanos: 0 },
            },
            xattrs: (extensions.records.iter())
                .filter_map(|(key, value)| Some((unescape(key.strip_prefix(b"SCHILY.xattr.")?), value)))
                .map(|(name, value)| (name.into(), value.clone().into()))
                .collect(),
        };
        let shape = match fields.linkflag[0] {
            b'1' => Shape::Link(target),
            b'2' => Shape::Special(Special::Symlink(target.into())),
            b'3' => device().map(|(major, minor)| Shape::Special(Special::Char { major, minor }))?,
            b'4' => device().map(|(major, minor)| Shape::Special(Special::Block { major, minor }))?,
            b'5' => Shape::Dir,
            b'6' => Shape::Special(Special::Fifo),
            b'D' => self.read_padded(size).map(|_| Shape::Dir)?,
            0 | b'0' if size == 0 && path.ends_with(b"/") => Shape::Dir,
            0 | b'0' | b'7' | b'S' => self.file(header, size, extensions)?,
            other => {
                let (path, other) = (path.escape_ascii(), other.escape_ascii());
                return Err(Error::new(
                    Code::Unsupported,
                    format!("{path} has the unknown tar type '{other}'"),
                ));
            }
        };
        Ok(Member { path, meta, shape })
    }

    fn file(&mut self, header: &Header, mut stored: u64, extensions: &Extensions) -> Result<Shape> {
        self.padding = padding(stored);
        let malformed = || damaged("a sparse file's map is malformed");
        let real_size = extensions.number("GNU.sparse.realsize")?.or(extensions.number("GNU.sparse.size")?);
        // Offsets and lengths, by turns.
        let (size, map) = if header.as_old().linkflag[0] == b'S' {
            let gnu = header.as_gnu().ok_or_else(malformed)?;
            let mut map = gnu_map(&gnu.sparse)?;
            let mut more = gnu.is_extended();
            while more {
                let mut block = GnuExtSparseHeader::new();
                block.as_mut_bytes().copy_from_slice(self.read_padded(BLOCK)?);
                map.extend(gnu_map(block.sparse())?);
                more = block.is_extended();
            }
            (unsigned(&gnu.realsize)?, map)
        } else if let Some(size) = real_size {
            let map = if extensions.get("GNU.sparse.major") == Some(b"1") {
                let before = self.raw.len();
                let map = self.leading_map()?;
                stored = stored.checked_sub((self.raw.len() - before) as u64).ok_or_else(malformed)?;
                map
            } else {
                let keys: [&[u8]; 3] = [b"GNU.sparse.map", b"GNU.sparse.offset", b"GNU.sparse.numbytes"];
                let lists = extensions.records.iter().filter(|(key, _)| keys.contains(&key.as_slice()));
                let numbers = lists.flat_map(|(_, list)| list.split(|&byte| byte == b','));
                numbers.filter(|text| !text.is_empty()).map(decimal).collect::<Result<_>>()?
            };
            (size, map)
        } else {
            (stored, vec![0, stored])
        };

        let mut data: Vec<Range<u64>> = Vec::new();
        for pair in map.chunks(2) {
            let &[start, length] = pair else { return Err(malformed()) };
            let end = start.checked_add(length).filter(|&end| end <= size).ok_or_else(malformed)?;
            stored = stored.checked_sub(length).ok_or_else(malformed)?;
            if data.last().is_some_and(|last| last.end > start) {
                return Err(malformed());
            }
            data.extend((length > 0).then_some(start..end));
        }
        match (stored, size) {
            (0, ..=MAX_FILE_SIZE) => Ok(Shape::File { size, data }),
            (0, _) => Err(damaged("a file's size is out of range")),
            _ => Err(malformed()),
        }
    }

    /// The map that PAX sparse format 1.0 puts before the content: a count of pairs and the pairs, a number a line.
    fn leading_map(&mut self) -> Result<Vec<u64>> {
        let (mut numbers, mut line): (Vec<u64>, _) = (Vec::new(), Vec::new());
        loop {
            for &byte in self.read_padded(BLOCK)? {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                numbers.push(decimal(&std::mem::take(&mut line))?);
                if numbers.len() as u64 > numbers[0].saturating_mul(2) {
                    return Ok(numbers.split_off(1));
                }
            }
        }
    }

    fn read_up_to(&mut self, length: u64) -> Result<&[u8]> {
        let start = self.raw.len();
        if length.saturating_add(start as u64) > MAX_HEADER_BYTES {
            let message = format!("a member of the tar has over {} MiB of headers", MAX_HEADER_BYTES >> 20);
            return Err(Error::new(Code::LimitExceeded, message));
        }
        self.input.by_ref().take(length).read_to_end(&mut self.raw)?;
        Ok(&self.raw[start..])
    }

    fn read_padded(&mut self, length: u64) -> Result<&[u8]> {
        let start = self.raw.len();
        let read = self.read_up_to(length)?.len();
        if (read + self.read_up_to(padding(length))?.len()) as u64 != length + padding(length) {
            return Err(cut_off());
        }
        Ok(&self.raw[start..start + read])
    }
}

impl Extensions {
    fn get(&self, key: &str) -> Option<&[u8]> {
        let record = self.records.iter().rfind(|record| record.0 == key.as_bytes())?;
        Some(record.1.as_slice()).filter(|value| !value.is_empty())
    }

    fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(decimal).transpose()
    }
}

fn check_sum(header: &Header) -> Result<()> {
    let bytes = header.as_bytes();
    let stated = signed(&header.as_old().cksum).ok();
    let matches = |value: fn(u8) -> i64| {
        let sum = |part: &[u8]| part.iter().map(|&byte| value(byte)).sum::<i64>();
        stated == Some(sum(&bytes[..148]) + 8 * i64::from(b' ') + sum(&bytes[156..]))
    };
    // Old programs added up signed bytes.
    if matches(i64::from) || matches(|byte| byte.cast_signed().into()) {
        return Ok(());
    }
    Err(Error::new(Code::Corrupt, "it is no tar, or a damaged one: a header's checksum is wrong"))
}

/// Each is `LENGTH KEY=VALUE\n`, where the value may hold any byte.
fn records(mut rest: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut records = Vec::new();
    while rest.first().is_some_and(|&byte| byte != 0) {
        let parsed = (|| {
            let space = rest.iter().position(|&byte| byte == b' ')?;
            let (record, after) = rest.split_at_checked(decimal(&rest[..space]).ok()?.try_into().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            Some(((pair[..equals].to_vec(), pair[equals + 1..].to_vec()), after))
        })();
        let (record, after) = parsed.ok_or_else(|| damaged("a PAX header is malformed"))?;
        records.push(record);
        rest = after;
    }
    Ok(records)
}

fn gnu_map(slots: &[GnuSparseHeader]) -> Result<Vec<u64>> {
    let used = slots.iter().take_while(|slot| slot.offset[0] != 0);
    used.flat_map(|slot| [unsigned(&slot.offset), unsigned(&slot.numbytes)]).collect()
}

/// GNU tar's escapes in the name of an attribute.
fn unescape(mut name: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    loop {
        let (byte, rest) = match name {
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return plain,
        };
        plain.push(byte);
        name = rest;
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A header's number: octal, blank, or with the top bit set, two's complement in base 256.
fn signed(field: &[u8]) -> Result<i64> {
    let number = if field[0] & 0x80 == 0 {
        match until_nul(field.trim_ascii_start()).trim_ascii_end() {
            [] => Some(0),
            digits => str::from_utf8(digits).ok().and_then(|digits| i64::from_str_radix(digits, 8).ok()),
        }
    } else {
        let top = i128::from((field[0] << 1).cast_signed() >> 1);
        field[1..].iter().fold(top, |number, &byte| number << 8 | i128::from(byte)).try_into().ok()
    };
    number.ok_or_else(|| damaged("a header's number is malformed"))
}

fn unsigned(field: &[u8]) -> Result<u64> {
    signed(field)?.try_into().map_err(|_| damaged("a header's number is negative"))
}

fn decimal(text: &[u8]) -> Result<u64> {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .ok_or_else(|| damaged("a number is malformed"))
}

fn time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(match whole.starts_with('-') && nanos > 0 {
        true => Time { seconds: seconds.checked_sub(1)?, nanos: 1_000_000_000 - nanos },
        false => Time { seconds, nanos },
    })
}
