//! A running guest's RAM: a private mapping of a flat file, in which the pages that the guest has written to are
//! the anonymous ones.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use marcot_api::{Code, Error, Result};
use rustix::process::Pid;
use xxhash_rust::xxh3::xxh3_64;

use super::flat::Flat;
use super::pages::{PAGE, PAGE_BYTES};

/// The pages that move between the processes at a time: few enough to stay in the CPU's cache.
pub const CHUNK: usize = 64;
/// A page that has changed this many times in a row is expected to change again.
const FLEETING: u8 = 3;

pub struct Ram {
    pub flat: Flat,
    pid: Pid,
    /// Where QEMU has mapped the file.
    address: Option<u64>,
    /// The checksum that each written page had when it was last looked at. Others were as in the file.
    sums: HashMap<u64, Seen>,
}

#[derive(Clone, Copy)]
struct Seen {
    sum: u64,
    /// How many times in a row it had changed.
    streak: u8,
}

/// A page that differs from before.
pub struct Changed<'a> {
    pub page: u64,
    pub content: &'a [u8],
    /// It changes every time.
    pub fleeting: bool,
}

impl Ram {
    pub fn new(flat: Flat, pid: Pid) -> Ram {
        Ram { flat, pid, address: None, sums: HashMap::new() }
    }

    /// How many pages each checkpoint has to look at.
    pub fn written(&self) -> usize {
        self.sums.len()
    }

    /// Makes the next [`Ram::changed`] compare with the flat file.
    pub fn forget(&mut self) {
        self.sums.clear();
    }

    /// Gives `each` the pages that changed since the last call or [`Ram::write`]. The guest must stand still.
    pub fn changed(&mut self, each: &mut dyn FnMut(Changed) -> Result<()>) -> Result<()> {
        let start = self.address()?;
        let pagemap = File::from(fs_err::File::open(self.proc_file("pagemap"))?);
        let mapping = start..start + self.flat.map.bytes();
        let written = match scan(&pagemap, mapping.clone()) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => walk(&pagemap, mapping)?,
            written => written?,
        };
        let (mut buffer, mut original) = (vec![0; CHUNK * PAGE], [0; PAGE]);
        for pages in written.chunks(CHUNK) {
            self.transfer(libc::process_vm_readv, pages, buffer.as_mut_ptr())?;
            for (page, content) in pages.iter().zip(buffer.chunks_exact(PAGE)) {
                let (sum, last) = (xxh3_64(content), self.sums.get(page).copied());
                let same = match last {
                    Some(last) => last.sum == sum,
                    None => self
                        .flat
                        .file
                        .read_exact_at(&mut original, page * PAGE_BYTES)
                        .map(|()| original == content)?,
                };
                let streak = if same { 0 } else { last.map_or(0, |last| last.streak).saturating_add(1) };
                self.sums.insert(*page, Seen { sum, streak });
                if !same {
                    each(Changed { page: *page, content, fleeting: streak >= FLEETING })?;
                }
            }
        }
        Ok(())
    }

    /// Writes pages into a QEMU that has not yet run.
    pub fn write(&mut self, pages: &[u64], data: &[u8]) -> Result<()> {
        assert_eq!(pages.len() * PAGE, data.len());
        for (pages, data) in pages.chunks(CHUNK).zip(data.chunks(CHUNK * PAGE)) {
            self.transfer(libc::process_vm_writev, pages, data.as_ptr().cast_mut())?;
            let seen = data.chunks_exact(PAGE).map(|content| Seen { sum: xxh3_64(content), streak: 0 });
            self.sums.extend(pages.iter().copied().zip(seen));
        }
        Ok(())
    }

    /// `local` has room for `pages`, and is written only by a read.
    fn transfer(&mut self, call: Transfer, pages: &[u64], local: *mut u8) -> Result<()> {
        let start = self.address()?;
        let local = libc::iovec { iov_base: local.cast(), iov_len: pages.len() * PAGE };
        let remote: Vec<libc::iovec> = (pages.chunk_by(|a, b| a + 1 == *b))
            .map(|run| libc::iovec {
                iov_base: (start + run[0] * PAGE_BYTES) as *mut _,
                iov_len: run.len() * PAGE,
            })
            .collect();
        // SAFETY: the local buffer is as long as it says, and the other addresses are not this process's.
        let moved = unsafe {
            call(self.pid.as_raw_nonzero().get(), &local, 1, remote.as_ptr(), remote.len() as _, 0)
        };
        let cause = match usize::try_from(moved) {
            Ok(moved) if moved == local.iov_len => return Ok(()),
            Ok(_) => io::ErrorKind::UnexpectedEof.into(),
            Err(_) => io::Error::last_os_error(),
        };
        let error = Error::from(cause).context("cannot reach QEMU's memory");
        Err(match error.code {
            Code::PermissionDenied => error.hint("set the sysctl kernel.yama.ptrace_scope below 3"),
            _ => error,
        })
    }

    fn proc_file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.pid.as_raw_nonzero())
    }

    fn address(&mut self) -> Result<u64> {
        if self.address.is_none() {
            self.address =
                String::from_utf8_lossy(&fs_err::read(self.proc_file("maps"))?).lines().find_map(|line| {
                    let mut fields = line.split(' ');
                    let (start, end) = fields.next()?.split_once('-')?;
                    let (start, end) =
                        (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
                    let is_private_file = fields.next()? == "rw-p" && fields.nth(2)? != "0";
                    (is_private_file && end - start == self.flat.map.bytes()).then_some(start)
                });
        }
        self.address.ok_or_else(|| Error::new(Code::GuestFailed, "QEMU has not mapped the guest's memory"))
    }
}

type Transfer = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// The anonymous pages of `mapping`, by `PAGEMAP_SCAN` (Linux 6.7), which skips what was never touched.
fn scan(pagemap: &File, mapping: Range<u64>) -> io::Result<Vec<u64>> {
    #[derive(Default)]
    #[repr(C)]
    struct Scan {
        size: u64,
        flags: u64,
        start: u64,
        end: u64,
        walk_end: u64,
        regions: u64,
        regions_len: u64,
        max_pages: u64,
        inverted: u64,
        all_of: u64,
        any_of: u64,
        returned: u64,
    }
    const PAGEMAP_SCAN: u32 = 0xc060_6610;
    const FILE: u64 = 1 << 2;
    const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;

    let (mut pages, mut regions, mut start) = (Vec::new(), vec![[0_u64; 3]; 1024], mapping.start);
    while start < mapping.end {
        let mut scan = Scan {
            size: size_of::<Scan>() as u64,
            start,
            end: mapping.end,
            regions: regions.as_mut_ptr() as u64,
            regions_len: regions.len() as u64,
            inverted: FILE,
            all_of: FILE,
            any_of: PRESENT_OR_SWAPPED,
            ..Scan::default()
        };
        // SAFETY: the kernel writes to `scan`, and to at most as many regions as it is told of.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut scan) };
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        for [from, to, _] in &regions[..found] {
            pages.extend((from - mapping.start) / PAGE_BYTES..(to - mapping.start) / PAGE_BYTES);
        }
        // Some kernels leave `walk_end` behind the last region when they finish.
        start = if found < regions.len() { mapping.end } else { scan.walk_end.max(regions[found - 1][1]) };
    }
    Ok(pages)
}

/// The same, by reading an entry for every page.
fn walk(pagemap: &File, mapping: Range<u64>) -> io::Result<Vec<u64>> {
    const PRESENT_OR_SWAPPED: u64 = 1 << 63 | 1 << 62;
    const FILE: u64 = 1 << 61;
    const STEP: usize = 8192;

    let (mut pages, mut buffer) = (Vec::new(), vec![0; STEP * 8]);
    let count = (mapping.end - mapping.start) / PAGE_BYTES;
    for first in (0..count).step_by(STEP) {
        let entries = &mut buffer[..usize::try_from(count - first).map_or(STEP, |left| left.min(STEP)) * 8];
        pagemap.read_exact_at(entries, (mapping.start / PAGE_BYTES + first) * 8)?;
        let entries = (first..).zip(entries.as_chunks().0.iter().map(|entry| u64::from_ne_bytes(*entry)));
        let written = entries.filter(|(_, entry)| entry & PRESENT_OR_SWAPPED != 0 && entry & FILE == 0);
        pages.extend(written.map(|(page, _)| page));
    }
    Ok(pages)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags};

    use super::*;

    #[test]
    fn both_ways_find_the_written_pages_and_not_the_read_ones() {
        const SIZE: usize = 9000 * PAGE;
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping of a file that nobody else has, which is never unmapped.
        let memory = unsafe {
            let start =
                rustix::mm::mmap(std::ptr::null_mut(), SIZE, access, MapFlags::PRIVATE, &file, 0).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), SIZE)
        };
        (0..SIZE).step_by(3 * PAGE).for_each(|at| memory[at] = 1 + memory[at + PAGE]);
        let expected: Vec<u64> = (0..9000).step_by(3).collect();

        let (pagemap, start) = (File::open("/proc/self/pagemap").unwrap(), memory.as_ptr() as u64);
        assert_eq!(walk(&pagemap, start..start + SIZE as u64).unwrap(), expected);
        match scan(&pagemap, start..start + SIZE as u64) {
            Ok(pages) => assert_eq!(pages, expected),
            Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ENOTTY)),
        }
    }
}
