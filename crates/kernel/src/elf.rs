//! What marcot needs to know of bzImages and of 64-bit ELF files.

use marcot_api::{Code, Error, Result};
use memchr::memmem;

use crate::compression::{MAX_FILE, decompress};
use crate::corrupt;

/// ELF, 64 bits, little-endian.
const MAGIC: &[u8] = b"\x7fELF\x02\x01";
const X86_64: usize = 62;
const HEADER: usize = 64;
const SEGMENT_HEADER: usize = 56;
const SECTION_HEADER: usize = 64;
const PT_LOAD: usize = 1;
const PT_NOTE: usize = 4;
const XEN_ELFNOTE_PHYS32_ENTRY: usize = 18;
const PAGE: usize = 4096;
const MAX_RELEASE: usize = 64;

/// A kernel as QEMU boots it.
pub struct Image {
    pub elf: Vec<u8>,
    pub release: String,
}

struct Segment<'a> {
    kind: usize,
    header: &'a [u8],
    data: &'a [u8],
}

impl Image {
    /// From a bzImage, or an ELF that may be compressed.
    pub fn parse(file: &[u8]) -> Result<Image> {
        let is_bzimage = slice(file, 0x202, 4) == Some(b"HdrS");
        let packed = match is_bzimage {
            true => payload(file).ok_or_else(|| corrupt("the bzImage is cut off"))?,
            false => file,
        };
        let whole = decompress(packed)?;
        if is_bzimage && !whole.starts_with(MAGIC) {
            return Err(unsupported("it is not a 64-bit kernel compressed with zstd, LZ4, gzip or xz"));
        }
        if !whole.starts_with(MAGIC) {
            return Err(Error::invalid("it is not a bzImage, an ELF kernel or a Debian package")
                .hint("give a file such as /boot/vmlinuz-RELEASE, vmlinux or linux-image-RELEASE.deb"));
        }
        if number(&whole, 18, 2) != Some(X86_64) {
            return Err(unsupported("it is not a kernel for x86-64"));
        }
        let segments = segments(&whole).ok_or_else(|| corrupt("its ELF is damaged or cut off"))?;
        if !segments.iter().any(|segment| segment.kind == PT_NOTE && has_pvh_entry(segment.data).is_some()) {
            return Err(unsupported("it has no PVH entry point (CONFIG_PVH)"));
        }
        let elf = repack(&whole[..HEADER], &segments);
        let release = release(&elf).ok_or_else(|| unsupported("it names no Linux release"))?;
        Ok(Image { elf, release })
    }
}

pub fn unsupported(message: impl Into<String>) -> Error {
    Error::new(Code::Unsupported, message)
        .hint("use the distribution's kernel: `marcot kernel install --package`")
}

fn slice(bytes: &[u8], at: usize, length: usize) -> Option<&[u8]> {
    bytes.get(at..)?.get(..length)
}

/// A little-endian number of `width` bytes.
fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    let value = slice(bytes, at, width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
    value.try_into().ok()
}

/// The compressed ELF, which the setup header of the x86 boot protocol points at.
fn payload(bzimage: &[u8]) -> Option<&[u8]> {
    let setup_sectors = match number(bzimage, 0x1f1, 1)? {
        0 => 4,
        sectors => sectors,
    };
    let protected_mode = bzimage.get((setup_sectors + 1) * 512..)?;
    slice(protected_mode, number(bzimage, 0x248, 4)?, number(bzimage, 0x24c, 4)?)
}

/// The segments that QEMU reads.
fn segments(elf: &[u8]) -> Option<Vec<Segment<'_>>> {
    let table = slice(elf, number(elf, 32, 8)?, number(elf, 56, 2)? * SEGMENT_HEADER)?;
    let mut found = Vec::new();
    for header in table.chunks(SEGMENT_HEADER) {
        if let kind @ (PT_LOAD | PT_NOTE) = number(header, 0, 4)? {
            let data = slice(elf, number(header, 8, 8)?, number(header, 32, 8)?)?;
            found.push(Segment { kind, header, data });
        }
    }
    let total: u64 = found.iter().map(|segment| segment.data.len() as u64).sum();
    (elf.len() >= HEADER && total <= MAX_FILE).then_some(found)
}

fn has_pvh_entry(mut notes: &[u8]) -> Option<()> {
    loop {
        let (name, description) = (number(notes, 0, 4)?, number(notes, 4, 4)?);
        if number(notes, 8, 4)? == XEN_ELFNOTE_PHYS32_ENTRY && slice(notes, 12, name)? == b"Xen\0" {
            return Some(());
        }
        notes = notes.get(12 + name.next_multiple_of(4) + description.next_multiple_of(4)..)?;
    }
}

/// The same segments without sections, relocations, padding, or the zeros that a loader fills in anyway.
fn repack(header: &[u8], segments: &[Segment]) -> Vec<u8> {
    let mut elf = header.to_vec();
    let put = |elf: &mut Vec<u8>, at: usize, width: usize, value: usize| {
        elf[at..at + width].copy_from_slice(&(value as u64).to_le_bytes()[..width]);
    };
    put(&mut elf, 32, 8, HEADER);
    put(&mut elf, 56, 2, segments.len());
    // The section table's place, its length, and the section of names.
    for (at, width) in [(40, 8), (60, 2), (62, 2)] {
        put(&mut elf, at, width, 0);
    }
    elf.extend(segments.iter().flat_map(|segment| segment.header));
    for (index, segment) in segments.iter().enumerate() {
        let mut data = segment.data;
        while let (PT_LOAD, Some(shorter)) = (segment.kind, data.strip_suffix(&[0; PAGE])) {
            data = shorter;
        }
        let (at, offset) = (HEADER + index * SEGMENT_HEADER, elf.len().next_multiple_of(PAGE));
        put(&mut elf, at + 8, 8, offset);
        put(&mut elf, at + 32, 8, data.len());
        elf.resize(offset, 0);
        elf.extend_from_slice(data);
    }
    elf
}

/// From the banner that the kernel prints first.
fn release(elf: &[u8]) -> Option<String> {
    const BANNER: &str = "Linux version ";
    memmem::find_iter(elf, BANNER).find_map(|at| {
        let word = elf[at + BANNER.len()..].split(|byte| !byte.is_ascii_graphic()).next()?;
        let plausible = word.first()?.is_ascii_digit() && word.len() <= MAX_RELEASE && !word.contains(&b'/');
        plausible.then(|| String::from_utf8_lossy(word).into_owned())
    })
}

pub fn section<'a>(elf: &'a [u8], name: &str) -> Option<&'a [u8]> {
    elf.strip_prefix(MAGIC)?;
    let table = slice(elf, number(elf, 40, 8)?, number(elf, 60, 2)? * SECTION_HEADER)?;
    let contents = |header| slice(elf, number(header, 24, 8)?, number(header, 32, 8)?);
    let names = contents(table.chunks(SECTION_HEADER).nth(number(elf, 62, 2)?)?)?;
    let name_of = |header| names.get(number(header, 0, 4)?..)?.split(|&byte| byte == 0).next();
    contents(table.chunks(SECTION_HEADER).find(|header| name_of(header) == Some(name.as_bytes()))?)
}
