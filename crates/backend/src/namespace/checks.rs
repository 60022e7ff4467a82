//! What `doctor` tries for this backend.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use marcot_api::{Check, Result, Verdict};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, mount};
use rustix::thread::UnshareFlags;

use super::cgroup::Cgroups;
use super::files::{open_dir, remove_tree};
use super::ids::{Ids, program};
use super::userns::{refused, unshare, with_power};
use super::{disk, layer, own_mounts, seccomp};
use crate::{Host, Limits};

fn check(name: &str, failure: Verdict, outcome: Result<String>) -> Check {
    match outcome {
        Ok(detail) => Check { name: name.into(), verdict: Verdict::Ok, detail, fix: None },
        Err(error) => Check { name: name.into(), verdict: failure, detail: error.message, fix: error.hint },
    }
}

pub fn checks(host: &Host) -> Vec<Check> {
    let ids = match Ids::get().and_then(|ids| namespaces(ids).map(|()| ids)) {
        Ok(ids) => ids,
        Err(error) => return vec![check("namespaces", Verdict::Failed, Err(error))],
    };
    let mut checks =
        vec![check("namespaces", Verdict::Failed, Ok("can be made, with seccomp".into())), guest_ids(ids)];
    // Layers lie on the home's file system, so that is the one to try.
    let home = host.kernels.parent().unwrap_or(&host.kernels);
    let scratch = home.join(format!("doctor-{}", super::unique()));
    checks.push(check("overlayfs", Verdict::Failed, overlay(ids, &scratch)));
    let limits = Limits { memory: Some(1 << 30), cpus: Some(1.0), ..Limits::default() };
    let cgroups = Cgroups::new(&scratch, &limits).map(|_| "--memory and --cpus can be enforced".into());
    checks.push(check("cgroups", Verdict::Warning, cgroups));
    checks.push(check(
        "disk limit",
        Verdict::Warning,
        disk::require(ids).map(|()| "--disk can be enforced".into()),
    ));
    let _ = remove_tree(&scratch);
    checks
}

fn namespaces(ids: &Ids) -> Result<()> {
    use UnshareFlags as Flags;
    let all = Flags::NEWUSER | Flags::NEWNS | Flags::NEWPID | Flags::NEWNET | Flags::NEWIPC | Flags::NEWUTS;
    with_power(ids, || unshare(all | Flags::NEWCGROUP))?
        .map_err(|errno| refused("make namespaces", errno))?;
    let filter = seccomp::filter();
    with_power(ids, || seccomp::install(&filter))?.map_err(|errno| refused("install a seccomp filter", errno))
}

fn guest_ids(ids: &Ids) -> Check {
    let name = "guest ids".into();
    if !ids.is_single() {
        let detail = format!("owners from 0 to {} can be represented", ids.uids.count() - 1);
        return Check { name, verdict: Verdict::Ok, detail, fix: None };
    }
    let fix = match program("newuidmap") {
        None => "install newuidmap and newgidmap (Debian and Ubuntu: sudo apt install uidmap)",
        Some(_) => {
            "take a free range: sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 $USER"
        }
    };
    let detail = "without subordinate ids the guest has no user but root, and chown fails there".into();
    Check { name, verdict: Verdict::Warning, detail, fix: Some(fix.into()) }
}

fn overlay(ids: &Ids, scratch: &Path) -> Result<String> {
    let make = |name| -> io::Result<(OwnedFd, CString)> {
        let path = scratch.join(name);
        fs_err::create_dir_all(&path)?;
        Ok((open_dir(CWD, &path)?, CString::new(path.as_os_str().as_bytes())?))
    };
    let (mut lower, mut upper, mut work) = (make("lower")?, make("upper")?, make("work")?);
    let options = layer::options(ids, std::slice::from_ref(&lower.0), &upper.0, &work.0);
    let mounted = with_power(ids, || {
        own_mounts()?;
        // Layers must be reached through the new namespace's mounts.
        for (fd, path) in [&mut lower, &mut upper, &mut work] {
            rustix::io::dup2(open_dir(CWD, path.as_c_str())?, fd)?;
        }
        mount(c"overlay", lower.1.as_c_str(), c"overlay", MountFlags::NODEV, &*options)
    });
    mounted?.map_err(layer::unmountable)?;
    Ok(match ids.privileged {
        true => "mounts in the home".into(),
        false => "mounts in the home; without root, renaming a directory of the image is a copy".into(),
    })
}
