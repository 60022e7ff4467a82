//! What all tests of a run share. Each thing is made when it is first needed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use super::{Image, Mode};

/// The users that exist only for this run.
const WITH_SUBIDS: u32 = 61_001;
const WITHOUT_SUBIDS: u32 = 61_002;

pub static RUN: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os(super::process::RUN_DIR).unwrap().into());

/// A copy, which other users can reach and a new build does not replace. `cp` writes it, since a child forked
/// by another thread would hold this process's descriptor, and a file that is open for writing cannot run.
pub static MARCOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let copy = RUN.join("marcot");
    assert!(Command::new("cp").arg(env!("CARGO_BIN_EXE_marcot")).arg(&copy).status().unwrap().success());
    fs::set_permissions(&copy, PermissionsExt::from_mode(0o755)).unwrap();
    copy
});

/// The distribution's package, unless `MARCOT_TEST_KERNEL` names another kernel.
pub static KERNEL: LazyLock<PathBuf> = LazyLock::new(|| {
    let copy = RUN.join("kernel.deb");
    let other = std::env::var_os("MARCOT_TEST_KERNEL");
    fs::copy(other.map_or_else(|| fixture("kernel.deb"), PathBuf::from), &copy).unwrap();
    copy
});

/// The Debian root, as an IMAGE.
pub static DEBIAN: LazyLock<String> =
    LazyLock::new(|| Image::with_layer(&fixture("debian.tar")).write(&RUN.join("debian")));

/// The system's static busybox.
pub static BUSYBOX: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = std::env::var_os("PATH").unwrap();
    let found = std::env::split_paths(&path).map(|dir| dir.join("busybox")).find(|path| path.exists());
    found.expect("the tests need busybox-static")
});

/// A second build, where other users can reach it.
pub fn next_build() -> &'static Path {
    static COPY: LazyLock<PathBuf> = LazyLock::new(|| {
        fs::copy(fixture("marcot-next"), RUN.join("marcot-next")).unwrap();
        RUN.join("marcot-next")
    });
    &COPY
}

pub fn fixture(name: &str) -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fixtures");
    let path = std::env::var_os("MARCOT_FIXTURES").map_or_else(default, PathBuf::from).join(name);
    path.canonicalize().unwrap_or_else(|_| panic!("{} is missing; `make test` makes it", path.display()))
}

/// Who runs marcot, if not the user who runs the tests.
pub fn user(mode: Mode) -> Option<u32> {
    match mode {
        Mode::UserNamespace => Some(WITH_SUBIDS),
        Mode::LoneNamespace | Mode::UserVm => Some(WITHOUT_SUBIDS),
        _ => None,
    }
}

/// Makes a directory of the run for this user.
pub fn directory(name: &str, user: Option<u32>) -> PathBuf {
    let path = RUN.join(name);
    fs::create_dir_all(&path).unwrap();
    chown(&path, user, user).unwrap();
    path
}

/// Enters a private mount namespace in which the ordinary users exist. The machine's accounts stay as they
/// are. No thread may have been started yet.
pub fn add_users() {
    // SAFETY: these calls take no pointers.
    let unshared = unsafe {
        libc::umask(0o022);
        libc::unshare(libc::CLONE_NEWNS)
    };
    assert_eq!(unshared, 0, "no mount namespace: {}", std::io::Error::last_os_error());
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let each = |line: fn(u32) -> String| line(WITH_SUBIDS) + &line(WITHOUT_SUBIDS);
    let range = format!("marcot{WITH_SUBIDS}:500000000:65536\n");
    for (file, lines) in [
        ("passwd", each(|id| format!("marcot{id}:x:{id}:{id}::/nonexistent:/bin/sh\n"))),
        ("group", each(|id| format!("marcot{id}:x:{id}:\n"))),
        ("subuid", range.clone()),
        ("subgid", range),
    ] {
        let (real, ours) = (Path::new("/etc").join(file), RUN.join(file));
        fs::write(&ours, lines + &fs::read_to_string(&real).unwrap()).unwrap();
        mount_bind(&ours, &real).unwrap();
    }
}
