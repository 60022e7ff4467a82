//! Puts the sandbox's authority and its secret files into `/run`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use marcot_protocol::Outcome;
use marcot_protocol::secrets::{ADDED, APT_CONFIG, AUTHORITY, BUNDLE, Secrets, TRUST_DIR, Trust};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};

use crate::failure::{Context, tolerate};
use crate::paths;
use crate::users::Account;

const FILES_DIR: &str = "/run/secrets";
/// Where distributions keep their authorities.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const BUNDLE_LIMIT: u64 = 4 << 20;

struct Installed {
    trust: Option<Trust>,
    /// What the files that the bundle was made from were like, or nothing if it has to be made.
    stamps: Vec<Option<String>>,
    has_system_bundle: bool,
    files: Vec<String>,
}

fn installed() -> MutexGuard<'static, Installed> {
    static INSTALLED: Mutex<Installed> = Mutex::new(Installed {
        trust: None,
        stamps: Vec::new(),
        has_system_bundle: false,
        files: Vec::new(),
    });
    INSTALLED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn authority() -> Option<String> {
    installed().trust.as_ref().map(|trust| trust.label.clone())
}

/// Tells whether the guest needs a fallback.
pub fn install(secrets: Secrets) -> Outcome<bool> {
    let mut installed = installed();
    if !secrets.files.is_empty() || !installed.files.is_empty() {
        let dir = directory(FILES_DIR).context(FILES_DIR)?;
        for gone in installed.files.extract_if(.., |old| secrets.files.iter().all(|(name, _)| name != old)) {
            let _ = rustix::fs::unlinkat(&dir, gone, AtFlags::empty());
        }
        for (name, value) in &secrets.files {
            let owner = Account::find(&secrets.user)?;
            write(&dir, name, value, Some(&owner)).context(format_args!("{FILES_DIR}/{name}"))?;
            if !installed.files.contains(name) {
                installed.files.push(name.clone());
            }
        }
    }
    let Some(mut trust) = secrets.trust else { return Ok(false) };
    let old = installed.trust.take();
    if trust.fallback.is_some() || old.as_ref().is_none_or(|old| old.label != trust.label) {
        installed.stamps.clear();
    }
    trust.fallback = trust.fallback.or(old.and_then(|old| old.fallback));
    let has_fallback = installed.trust.insert(trust).fallback.is_some();
    installed.write_trust().context(TRUST_DIR)?;
    Ok(!installed.has_system_bundle && !has_fallback)
}

/// Takes in the authorities that the guest has installed or removed since the last command.
pub fn refresh() {
    tolerate(installed().write_trust().context(TRUST_DIR));
}

impl Installed {
    fn write_trust(&mut self) -> io::Result<()> {
        let Some(trust) = &self.trust else { return Ok(()) };
        let stamp = |path: &str| {
            let stat = rustix::fs::stat(path).ok()?;
            Some(format!("{} {} {} {}", stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec))
        };
        let own = || trust.own.iter().map(String::as_str);
        let stamps: Vec<_> = SYSTEM_BUNDLES.into_iter().chain(own()).map(stamp).collect();
        if stamps == self.stamps && stamp(&format!("{TRUST_DIR}/{BUNDLE}")).is_some() {
            return Ok(());
        }
        let system = SYSTEM_BUNDLES.into_iter().map(certificates).find(|found| !found.is_empty());
        self.has_system_bundle = system.is_some();
        let added = trust.pem.clone() + &own().map(certificates).collect::<String>();
        let bundle = added.clone() + system.as_ref().or(trust.fallback.as_ref()).map_or("", |it| it);
        let apt = format!("Acquire::https::CAInfo \"{TRUST_DIR}/{BUNDLE}\";\n");
        let dir = directory(TRUST_DIR)?;
        for (name, content) in
            [(AUTHORITY, &trust.pem), (ADDED, &added), (BUNDLE, &bundle), (APT_CONFIG, &apt)]
        {
            write(&dir, name, content.as_bytes(), None)?;
        }
        self.stamps = stamps;
        Ok(())
    }
}

/// Only the certificates in a file, since the copy is for everybody to read.
fn certificates(path: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let bytes = paths::read_start(path.as_bytes(), BUNDLE_LIMIT).unwrap_or_default();
    let block = |rest: &str| Some(format!("{BEGIN}{}{END}\n", rest.split_once(END)?.0));
    String::from_utf8_lossy(&bytes).split(BEGIN).skip(1).filter_map(block).collect()
}

/// Opens a directory below `/run`, making what is missing. No link or mount may lead it out of the tmpfs.
fn directory(path: &str) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    let mut dir = paths::resolve(rustix::fs::CWD, b"/run", flags, ResolveFlags::NO_SYMLINKS)?.0;
    if rustix::fs::fstatfs(&dir)?.f_type != libc::TMPFS_MAGIC {
        return Err(io::Error::other("/run is no tmpfs"));
    }
    for name in path.split('/').skip(2) {
        let _ = rustix::fs::unlinkat(&dir, name, AtFlags::empty());
        let _ = rustix::fs::mkdirat(&dir, name, Mode::from_raw_mode(0o755));
        let how = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        dir = paths::resolve(dir.as_fd(), name.as_bytes(), flags, how)?.0;
    }
    Ok(dir)
}

/// Replaces a file at one stroke, with one that only `owner` can read if there is one.
fn write(dir: &OwnedFd, name: &str, content: &[u8], owner: Option<&Account>) -> io::Result<()> {
    const STAGED: &str = ".new";
    let _ = rustix::fs::unlinkat(dir, STAGED, AtFlags::empty());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = Mode::from_raw_mode(if owner.is_some() { 0o400 } else { 0o644 });
    let mut file = File::from(rustix::fs::openat(dir, STAGED, flags, mode)?);
    file.write_all(content)?;
    if let Some(owner) = owner {
        rustix::fs::fchown(&file, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(rustix::fs::renameat(dir, STAGED, dir, name)?)
}
