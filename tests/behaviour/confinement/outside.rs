//! The processes that run a VM, as the host's /proc shows them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::process::Process;
use crate::harness::*;

fn inside(process: &Process, path: &str) -> PathBuf {
    format!("/proc/{}/{path}", process.pid).into()
}

fn entries(dir: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path())
}

/// Asserts that two processes share none of these namespaces.
#[track_caller]
pub fn assert_apart(one: &Process, other: &Process, namespaces: &str) {
    for name in namespaces.split(' ') {
        let [ours, theirs] = [one, other].map(|it| inside(it, &format!("ns/{name}")).read_link().unwrap());
        assert_ne!(ours, theirs);
    }
}

/// The place and the options of each of its mounts.
pub fn mounts(process: &Process) -> Vec<(String, String)> {
    let pair = |line: &str| Some((line.split(' ').nth(4)?.into(), line.split(' ').nth(5)?.into()));
    process.read("mountinfo").lines().map(|line| pair(line).unwrap()).collect()
}

/// What its descriptors lead to.
pub fn held(process: &Process) -> Vec<String> {
    let targets = entries(inside(process, "fd")).filter_map(|descriptor| descriptor.read_link().ok());
    targets.map(|target| target.display().to_string()).collect()
}

fn assert_confined(t: &World, process: &Process, namespaces: &str) {
    assert_apart(process, &Process::find(std::process::id()).unwrap(), namespaces);
    // A thread may end meanwhile.
    let threads =
        entries(inside(process, "task")).filter_map(|it| fs::read_to_string(it.join("status")).ok());
    let threads = Vec::from_iter(threads);
    assert!(threads.len() > 1);
    for status in threads {
        assert_has!(status, "NoNewPrivs:\t1", "Seccomp:\t2");
        for set in ["Inh", "Prm", "Eff", "Bnd", "Amb"] {
            assert_has!(status, format!("Cap{set}:\t0000000000000000"));
        }
    }
    assert_eq!(process.read("environ"), "");

    // Some kernels put a few tunnels in every network namespace, which are down and have no address.
    assert_eq!((process.read("net/route").lines().skip(1).count(), &*process.read("net/if_inet6")), (0, ""));
    for hidden in [Path::new("/etc/passwd"), Path::new("/bin/sh"), &t.dir.join("canary"), &t.home()] {
        assert!(
            hidden.exists() && !inside(process, &format!("root{}", hidden.display())).exists(),
            "{hidden:?}"
        );
    }
    for descriptor in entries(inside(process, "fd")) {
        let mut kind = [0; 32];
        if let Ok(length) = rustix::fs::getxattr(&descriptor, "system.sockprotoname", &mut kind) {
            assert_has!(String::from_utf8_lossy(&kind[..length]), "UNIX");
        }
    }
    let ours = t.dir.parent().unwrap();
    assert_eq!(held(process).iter().find(|target| Path::new(target).starts_with(ours)), None);
}

pub fn every_thread_of_qemu_and_the_file_server_is_confined(t: &World) {
    t.host_sh("mkdir shared kept; touch canary shared/file kept/file");
    let sb = t.sandbox_with("-v ./shared:/shared -v ./kept:/kept:ro");
    sb.sh("cat /shared/file /kept/file");

    let qemu = sb.guest_process();
    assert_confined(t, &qemu, "user mnt net pid ipc uts");
    assert!(!qemu.read("status").contains("Uid:\t0\t"));
    assert_eq!(mounts(&qemu).iter().find(|(_, options)| !options.starts_with("ro,nosuid")), None);

    let server = sb.processes().into_iter().find(|it| it.name == "marcot-files").unwrap();
    assert_confined(t, &server, "mnt net ipc uts");
    let seen =
        t.host("find", [&inside(&server, "root/").display().to_string(), "-type", "f", "-printf", "%f "]);
    assert_eq!(seen.ok(), "file file ");
    assert_eq!(mounts(&server).iter().filter(|(_, options)| options.starts_with("rw")).count(), 1);
}
