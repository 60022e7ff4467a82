//! Which of the host's ids stand for the guest's.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use marcot_api::{Code, Error, Result};
use rustix::process::{getegid, geteuid};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

/// For real root: the ids above all that systemd and shadow hand out, then those from 2^31 on.
const UNUSED_IDS: [(u32, u32); 2] = [(0x7000_0000, 0x0ffe_0000), (0x8000_0000, 0x7fff_0000)];
/// Root's subordinate ids are used if there are this many.
const LARGE_RANGE: u32 = 1 << 24;
/// A map must fit one page.
const MAX_RANGES: usize = 100;
const NOBODY: u32 = 65534;

/// Ranges of the host's ids, as first and count. The guest's ids run through them from 0 without a gap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdMap(pub Vec<(u32, u32)>);

impl IdMap {
    /// Each range as the guest's first id, the host's first id, and the count.
    fn ranges(&self) -> impl Iterator<Item = (u32, u32, u32)> {
        self.0
            .iter()
            .scan(0, |next, &(host, count)| Some((std::mem::replace(next, *next + count), host, count)))
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|(_, count)| count).sum()
    }

    pub fn to_host(&self, id: u32) -> Option<u32> {
        self.ranges()
            .find_map(|(guest, host, count)| Some(host + id.checked_sub(guest).filter(|n| *n < count)?))
    }

    pub fn to_guest(&self, id: u32) -> Option<u32> {
        self.ranges()
            .find_map(|(guest, host, count)| Some(guest + id.checked_sub(host).filter(|n| *n < count)?))
    }

    /// The owner that the guest sees on a file of `id`. Where there is a choice the stand-in is not root, so
    /// that a setuid bit gains nothing by it.
    pub fn shown(&self, id: u32) -> u32 {
        if id < self.count() { id } else { NOBODY.min(self.count() - 1) }
    }

    /// The map of the guest's user namespace.
    pub fn for_guest(&self) -> String {
        self.ranges().fold(String::new(), |mut text, (guest, host, count)| {
            let _ = writeln!(text, "{guest} {host} {count}");
            text
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    pub uids: IdMap,
    pub gids: IdMap,
    /// This process is the host's real root.
    pub privileged: bool,
}

static IDS: OnceLock<Result<Ids>> = OnceLock::new();

impl Ids {
    /// Found once, before the process enters a user namespace.
    pub fn get() -> Result<&'static Ids> {
        IDS.get_or_init(Ids::find).as_ref().map_err(Error::clone)
    }

    /// Takes those that this process found while it ran another program.
    pub fn inherit(ids: Ids) -> Result<&'static Ids> {
        IDS.get_or_init(|| Ok(ids)).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Ids> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let (subuid, subgid) = (read("/etc/subuid"), read("/etc/subgid"));
        let own_map = read("/proc/self/uid_map");
        let own_map: Vec<Vec<&str>> = own_map.lines().map(|line| line.split_whitespace().collect()).collect();

        if uid == 0 && own_map.iter().any(|range| range.starts_with(&["0", "0"])) {
            let capabilities = rustix::thread::capabilities(None).map_err(std::io::Error::from)?.effective;
            if own_map != [["0", "0", "4294967295"]] || !capabilities.contains(CapabilitySet::SYS_ADMIN) {
                return Err(Error::new(
                    Code::Unsupported,
                    "root lacks CAP_SYS_ADMIN here, as in a container",
                )
                .hint("run the container with --privileged, or run marcot as an ordinary user"));
            }
            let map = |file| {
                let large = subordinate(file, &["root", "0"], 0).into_iter().find(|(_, n)| *n >= LARGE_RANGE);
                IdMap(large.map_or(UNUSED_IDS.to_vec(), |range| vec![range]))
            };
            return Ok(Ids { uids: map(&subuid), gids: map(&subgid), privileged: true });
        }

        let number = uid.to_string();
        let name = user_name(uid).unwrap_or_else(|| number.clone());
        let (mut uids, mut gids) =
            (subordinate(&subuid, &[&name, &number], uid), subordinate(&subgid, &[&name, &number], gid));
        if uids.is_empty() || gids.is_empty() || program("newuidmap").and(program("newgidmap")).is_none() {
            (uids, gids) = (Vec::new(), Vec::new());
        }
        uids.insert(0, (uid, 1));
        gids.insert(0, (gid, 1));
        Ok(Ids { uids: IdMap(uids), gids: IdMap(gids), privileged: false })
    }

    /// The guest has no account but root.
    pub fn is_single(&self) -> bool {
        self.uids.count() == 1
    }

    /// Tells apart the files that were written under different ids.
    pub fn key(&self) -> String {
        let maps = format!("{}/{}", self.uids.for_guest(), self.gids.for_guest());
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(maps.as_bytes()))
    }
}

/// The ranges that `file` grants to one of `names`, without those that the kernel would refuse beside the
/// others or that hold the host's root.
pub fn subordinate(file: &str, names: &[&str], own: u32) -> Vec<(u32, u32)> {
    let parse = |line: &str| {
        let (name, range) = line.trim().split_once(':')?;
        let (first, count) = range.split_once(':')?;
        let (first, count): (u32, u32) = (first.parse().ok()?, count.parse().ok()?);
        (names.contains(&name) && count > 0 && first.checked_add(count).is_some()).then_some((first, count))
    };
    let mut taken = vec![(0, 1), (own, 1)];
    for (first, count) in file.lines().filter_map(parse).take(MAX_RANGES) {
        if taken.iter().all(|&(other, n)| first + count <= other || other + n <= first) {
            taken.push((first, count));
        }
    }
    taken.split_off(2)
}

fn user_name(uid: u32) -> Option<String> {
    let mut entry = std::mem::MaybeUninit::uninit();
    let mut text = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: the buffers have the stated sizes, and the name points into `text` if an entry was found.
    unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &mut found);
        Some(std::ffi::CStr::from_ptr(found.as_ref()?.pw_name).to_str().ok()?.to_owned())
    }
}

/// Where a system program is installed.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .filter(|dir| dir.is_absolute())
        .chain(["/usr/bin", "/usr/sbin", "/bin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|path| Path::is_file(path))
}
