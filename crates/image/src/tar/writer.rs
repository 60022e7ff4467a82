//! Writes a tar in the PAX format. The same members always give the same bytes.

use std::io::{self, Write};
use std::ops::Range;

use marcot_store::{Special, Time};
use tar::Header;

use super::{Member, Shape, padding};

/// The largest numbers that the short and the long octal fields hold.
const MAX_SHORT: u64 = 0o7_777_777;
const MAX_LONG: u64 = 0o77_777_777_777;

pub struct Writer<W> {
    out: W,
    /// A file with fewer bytes of holes is written in full, which every reader understands.
    sparse_from: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, sparse_from: u64) -> Writer<W> {
        Writer { out, sparse_from }
    }

    /// Adds a member that has no content.
    pub fn add(&mut self, member: &Member) -> io::Result<()> {
        self.add_with(member, |_, _| Ok(()))
    }

    /// Adds a member. `copy` is asked for ranges of a file's content, in order, and must write all of each.
    pub fn add_with(
        &mut self,
        member: &Member,
        mut copy: impl FnMut(Range<u64>, &mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut head = Head { header: Header::new_ustar(), records: Vec::new() };
        let mut path = member.path.clone();
        let (mut map, mut ranges) = (Vec::new(), Vec::new());
        let (flag, target, (major, minor)): (u8, &[u8], _) = match &member.shape {
            Shape::Dir => {
                path.push(b'/');
                (b'5', b"", (0, 0))
            }
            Shape::File { size, data } => {
                if size - length(data) < self.sparse_from {
                    ranges.extend((*size > 0).then_some(0..*size));
                } else {
                    ranges = whole_blocks(data, *size);
                    map = sparse_map(&ranges, *size);
                    head.record(b"GNU.sparse.major", b"1");
                    head.record(b"GNU.sparse.minor", b"0");
                    head.record(b"GNU.sparse.name", &path);
                    head.record(b"GNU.sparse.realsize", size.to_string().as_bytes());
                    path = b"GNUSparseFile.0/file".to_vec();
                }
                (b'0', b"", (0, 0))
            }
            Shape::Link(to) => (b'1', to, (0, 0)),
            Shape::Special(Special::Symlink(to)) => (b'2', to, (0, 0)),
            Shape::Special(Special::Char { major, minor }) => (b'3', b"", (*major, *minor)),
            Shape::Special(Special::Block { major, minor }) => (b'4', b"", (*major, *minor)),
            Shape::Special(Special::Fifo) => (b'6', b"", (0, 0)),
        };
        let stored = map.len() as u64 + length(&ranges);
        let meta = &member.meta;
        let (name, linkname) = (head.text(b"path", &path), head.text(b"linkpath", target));
        let fields = head.header.as_old_mut();
        (fields.name, fields.linkname, fields.linkflag) = (name, linkname, [flag]);
        head.number(b"size", stored, MAX_LONG, Header::set_size);
        head.number(b"uid", meta.uid.into(), MAX_SHORT, Header::set_uid);
        head.number(b"gid", meta.gid.into(), MAX_SHORT, Header::set_gid);
        head.time(meta.mtime);
        head.header.set_mode(meta.mode.into());
        head.header.set_device_major(major)?;
        head.header.set_device_minor(minor)?;
        for (name, value) in &meta.xattrs {
            let escaped = name.iter().flat_map(|byte| match byte {
                b'=' => b"%3D",
                b'%' => b"%25",
                _ => std::slice::from_ref(byte),
            });
            head.record(&b"SCHILY.xattr.".iter().chain(escaped).copied().collect::<Vec<_>>(), value);
        }

        if !head.records.is_empty() {
            let mut header = Header::new_ustar();
            header.set_path("PaxHeader")?;
            header.set_entry_type(tar::EntryType::XHeader);
            header.set_mode(0o644);
            header.set_size(head.records.len() as u64);
            header.set_cksum();
            self.out.write_all(header.as_bytes())?;
            self.out.write_all(&head.records)?;
            self.pad(head.records.len() as u64)?;
        }
        head.header.set_cksum();
        self.out.write_all(head.header.as_bytes())?;
        self.out.write_all(&map)?;
        ranges.into_iter().try_for_each(|range| copy(range, &mut self.out))?;
        self.pad(stored)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.out.write_all(&[0; 1024])?;
        self.out.flush()
    }

    fn pad(&mut self, length: u64) -> io::Result<()> {
        self.out.write_all(&[0; 512][..usize::try_from(padding(length)).map_err(io::Error::other)?])
    }
}

/// A header, and PAX records for what does not fit into it.
struct Head {
    header: Header,
    records: Vec<u8>,
}

impl Head {
    fn record(&mut self, key: &[u8], value: &[u8]) {
        // The length counts its own digits.
        let bare = key.len() + value.len() + 3;
        let length = bare + (bare + bare.to_string().len()).to_string().len();
        self.records.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
    }

    fn text(&mut self, key: &[u8], value: &[u8]) -> [u8; 100] {
        let mut field = [0; 100];
        if value.len() > field.len() {
            self.record(key, value);
        }
        field.iter_mut().zip(value).for_each(|(slot, byte)| *slot = *byte);
        field
    }

    fn number(&mut self, key: &[u8], value: u64, max: u64, set: fn(&mut Header, u64)) {
        if value > max {
            self.record(key, value.to_string().as_bytes());
        }
        set(&mut self.header, value);
    }

    fn time(&mut self, Time { seconds, nanos }: Time) {
        let plain = u64::try_from(seconds).ok().filter(|&seconds| seconds <= MAX_LONG);
        self.header.set_mtime(plain.unwrap_or(0));
        if plain.is_none() || nanos > 0 {
            let total = i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
            let (sign, total) = (if total < 0 { "-" } else { "" }, total.abs());
            let text = format!("{sign}{}.{:09}", total / 1_000_000_000, total % 1_000_000_000);
            self.record(b"mtime", text.as_bytes());
        }
    }
}

fn length(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// GNU tar reads each run of data from a block of its own, and other readers do not; they agree on whole blocks.
fn whole_blocks(data: &[Range<u64>], size: u64) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for range in data {
        let run = range.start / super::BLOCK * super::BLOCK..(range.end + padding(range.end)).min(size);
        match runs.last_mut() {
            Some(last) if last.end >= run.start => last.end = run.end,
            _ => runs.push(run),
        }
    }
    runs
}

/// The empty run at the end gives a file that ends in a hole its size.
fn sparse_map(runs: &[Range<u64>], size: u64) -> Vec<u8> {
    let pairs: String = runs.iter().map(|run| format!("{}\n{}\n", run.start, run.end - run.start)).collect();
    let mut map = format!("{}\n{pairs}{size}\n0\n", runs.len() + 1).into_bytes();
    map.resize(map.len().next_multiple_of(512), 0);
    map
}
