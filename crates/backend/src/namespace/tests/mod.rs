mod rig;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use marcot_api::{Code, Verdict};
use marcot_protocol::edit::{Edit, Sink, Special};
use marcot_store::Kind;
use rustix::process::Signal;

use self::rig::*;
use super::ids::{IdMap, Ids, subordinate};
use super::translate::attribute;
use super::*;
use crate::{Limits, Remains};

fn ids() -> &'static Ids {
    Ids::get().unwrap()
}

/// The status of each of the host's processes that has `word` among its arguments.
fn processes(word: &str) -> Vec<String> {
    let read = |dir: &Path, file| std::fs::read_to_string(dir.join(file)).unwrap_or_default();
    let dirs = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    dirs.filter(|dir| read(dir, "cmdline").contains(word)).map(|dir| read(&dir, "status")).collect()
}

fn eventually(holds: impl Fn() -> bool) {
    patiently(ErrorKind::TimedOut, || holds().then_some(()).ok_or(io::Error::from(ErrorKind::TimedOut)))
        .unwrap();
}

fn cgroups(dir: &Path) -> Vec<PathBuf> {
    std::fs::read_to_string(dir.join("cgroups")).unwrap_or_default().lines().map(PathBuf::from).collect()
}

#[test]
fn a_guest_sees_nothing_of_the_host() {
    under_each_account(|home| {
        supervise(home, async |rig| {
            let canary = home.join("canary");
            std::fs::write(&canary, "secret").unwrap();
            let _inherited = rustix::io::dup(std::fs::File::open(&canary).unwrap()).unwrap();
            let guest = rig.start(Start::Fresh).await;
            assert!(cgroups(&rig.dir).is_empty());
            let _link = guest.link().await.unwrap();
            let supervisor = format!("kill -0 {} 2>&- || echo unseen", std::process::id());
            let read_canary = format!("cat '{}' 2>&- || echo unseen", canary.display());
            for (script, expected) in [
                ("id -u; hostname; stat -c %a /", "0\nbox\n751"),
                (&read_canary, "unseen"),
                (&supervisor, "unseen"),
                ("ls /sys/class/net; cat /sys/class/net/lo/flags", "eth0\nlo\n0x9"),
                (
                    "echo $(ls /dev)",
                    "fd full mqueue null ptmx pts random shm stderr stdin stdout tty urandom zero",
                ),
                ("cut -d' ' -f5 /proc/self/mountinfo | grep -vE '^/(proc|sys|dev|run)'", "/"),
                ("grep -c marks /proc/self/mountinfo", "0"),
                ("awk '$2 == 0' /proc/self/uid_map /proc/self/gid_map", ""),
                ("grep -E '^(Seccomp|NoNewPrivs):' /proc/self/status", "NoNewPrivs:\t0\nSeccomp:\t2"),
                ("unshare -U true 2>&- || echo refused", "refused"),
                ("mount -t tmpfs x /tmp 2>&- || echo refused", "refused"),
                ("(echo 1 > /proc/sys/net/ipv4/ip_forward) 2>&- || echo refused", "refused"),
                (
                    "cat /proc/1/exe /proc/1/environ /proc/keys 2>&-; ls /sys/firmware; head -c1 /data/device 2>&-",
                    "",
                ),
                ("cat /proc/sys/net/ipv4/ip_unprivileged_port_start", "0"),
            ] {
                assert_eq!(sh(&guest, script).await, expected, "{script}");
            }
            let held = std::fs::read_dir("/proc").unwrap().flatten().filter(|process| {
                let is_agent = std::fs::read(process.path().join("cmdline"))
                    .is_ok_and(|c| c.starts_with(b"marcot-agent"));
                let fds = std::fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
                is_agent
                    && fds.into_iter().any(|fd| std::fs::read_link(fd.path()).is_ok_and(|to| to == canary))
            });
            assert_eq!(held.count(), 0);
            assert!(guest.usage().await.unwrap().disk_used > 0 && guest.overhead() > 0);
            assert_eq!(
                guest.checkpoint(&rig.host.store.begin().unwrap()).await.unwrap_err().code,
                Code::Unsupported
            );
            guest.shut_down(false).await.unwrap();
            assert_eq!(remains(&rig.dir), Remains::Nothing);
            release(&rig.dir).unwrap();
            assert_eq!(std::fs::read_dir(&rig.dir).unwrap().count(), 0);

            let planted = build(&rig.host.store, Some(rig.image), |editor| {
                let special = Special::Symlink(bytes("etc"));
                editor.edit(Edit::Special { path: bytes("run"), special, meta: meta(0o777) }).unwrap();
            });
            let error = rig.launch(Launch { tree: planted, ..rig.plan(Start::Fresh) }).await.err().unwrap();
            assert!(error.message.contains("mount /run"), "{error}");
            assert_eq!(std::fs::read_dir(&rig.dir).unwrap().count(), 0);
        });
    });
}

#[test]
fn history_keeps_what_the_host_cannot_represent() {
    under_each_account(|home| {
        supervise(home, async |rig| {
            let guest = rig.start(Start::Fresh).await;
            assert!(!rig.host.store.differs(rig.image, rig.capture(&guest, rig.image).await).unwrap());
            sh(&guest, "echo more >> /data/owned; chmod 600 /data/device; touch /data/grep; rm /bin/tr")
                .await;
            guest.activity(0).await.unwrap();
            if !ids().is_single() {
                let script = "touch /new; chown 7:8 /new; su user -c '/data/grep CapEff /proc/self/status'";
                assert_eq!(sh(&guest, script).await, "CapEff:\t0000000000002000");
            }
            let changed = rig.capture(&guest, rig.image).await;
            let (before, after) =
                (rig.entry(rig.image, "data/owned").meta, rig.entry(changed, "data/owned").meta);
            assert_eq!((after.uid, after.gid, after.xattrs), (HIGH_OWNER, 1000, before.xattrs));
            assert_eq!(
                rig.entry(changed, "data/grep").meta.xattrs[&bytes("security.capability")][..],
                CAPABILITY
            );
            let device = rig.entry(changed, "data/device");
            assert!(matches!(device.kind, Kind::Special(Special::Char { major: 1, minor: 5 })));
            assert_eq!(device.meta.mode, 0o600);
            if !ids().is_single() {
                let new = rig.entry(changed, "new").meta;
                assert_eq!((new.uid, new.gid), (7, 8));
            }

            const LOOK: &str = "cat /data/owned; ls /bin | grep -c ^tr";
            guest.apply(changed, rig.image).await.unwrap();
            assert_eq!(sh(&guest, LOOK).await, "owned\n1");
            assert!(!rig.host.store.differs(rig.image, rig.capture(&guest, rig.image).await).unwrap());
            guest.shut_down(false).await.unwrap();

            let fork =
                rig.launch(Launch { tree: changed, track: None, ..rig.plan(Start::Fresh) }).await.unwrap();
            assert_eq!(sh(&fork, LOOK).await, "owned\nmore\n0");
            assert!(!rig.host.store.differs(changed, rig.capture(&fork, changed).await).unwrap());
            fork.shut_down(false).await.unwrap();
        });
    });
}

#[test]
fn a_layer_outlives_a_killed_supervisor_and_the_cache() {
    under_each_account(|home| {
        let (dir, word) = (home.join("sandbox"), unique());
        let status = forked(|| {
            supervise(home, async |rig| {
                let guest = rig.start(Start::Fresh).await;
                let script =
                    format!("echo more >> /data/first; mv /data /moved; sh -c 'sleep 100; :' {word} &");
                assert_eq!(sh(&guest, &script).await, "");
                guest.pause().await.unwrap();
                assert!(!processes(&word).is_empty());
                rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
            });
        });
        assert_eq!(status.terminating_signal(), Some(libc::SIGKILL));
        eventually(|| processes(&word).is_empty());
        let left = cgroups(&dir);
        release(&dir).unwrap();
        assert!(!left.iter().any(|cgroup| cgroup.exists()));

        let status = forked(|| {
            supervise(home, async |rig| {
                // Without root there is no index, so the first write parts the two names.
                let second = if ids().privileged { "linked\nmore" } else { "linked" };
                for _ in 0..2 {
                    assert_eq!(remains(&dir), Remains::Whole);
                    assert!(rig.host.cache.evict(0).unwrap() > 0);
                    let guest = rig.start(Start::Layer).await;
                    assert_eq!(
                        sh(&guest, "cat /moved/first /moved/second").await,
                        format!("linked\nmore\n{second}")
                    );
                    let tree = rig.capture(&guest, rig.image).await;
                    let Kind::File(blob) = rig.entry(tree, "moved/second").kind else { panic!("no file") };
                    assert_eq!(blob.size, second.len() as u64 + 1);
                    guest.shut_down(true).await.unwrap();
                }
                sh(
                    &rig.start(Start::Layer).await,
                    "mkdir -m 0 /tmp/shut; touch /tmp/shut/x; chown -R 9 /tmp",
                )
                .await;
            });
        });
        assert_eq!(status.exit_status(), Some(0));

        let opened = dir.join(format!("layer/opened-{}", crate::cache::boot_id().unwrap()));
        std::fs::rename(opened, dir.join("layer/opened-in-another-boot")).unwrap();
        assert_eq!(remains(&dir), Remains::Nothing);
        remove_tree(&dir).unwrap();
        assert!(!dir.exists());
    });
}

#[test]
fn a_paused_guest_stands_still() {
    under_each_account(|home| {
        supervise(home, async |rig| {
            let guest = rig.start(Start::Fresh).await;
            sh(&guest, "while :; do echo >> /count; sleep 0.005; done &").await;
            let size = || std::fs::metadata(rig.dir.join("layer/upper/count")).map_or(0, |meta| meta.len());
            for _ in 0..2 {
                guest.pause().await.unwrap();
                let before = size();
                tokio::time::sleep(Duration::from_millis(50)).await;
                assert_eq!(size(), before);
                guest.resume().await.unwrap();
                eventually(|| size() > before);
            }
            guest.pause().await.unwrap();
            let made = cgroups(&rig.dir);
            guest.shut_down(false).await.unwrap();
            assert!(!made.iter().any(|cgroup| cgroup.exists()));
        });
    });
}

#[test]
fn each_limit_is_enforced_or_refused_as_doctor_says() {
    under_each_account(|home| {
        let report = checks(&host(home));
        assert!(report.iter().all(|check| check.verdict != Verdict::Failed), "{report:?}");
        let offers =
            |name: &str| report.iter().any(|check| check.name == name && check.verdict == Verdict::Ok);
        assert_eq!(offers("guest ids"), !ids().is_single());
        supervise(home, async |rig| {
            let memory = Limits { memory: Some(32 << 20), cpus: Some(0.5), ..Limits::default() };
            let disk = Limits { disk: Some(16 << 20), ..Limits::default() };
            let pids = Limits { pids: Some(8), ..Limits::default() };
            for (limits, offered, glutton, complaint) in [
                (memory, offers("cgroups"), "dd if=/dev/zero of=/dev/null bs=200M count=1; echo $?", "137"),
                (disk, offers("disk limit"), "dd if=/dev/zero of=/big bs=1M count=32", "No space"),
                (
                    pids,
                    true,
                    "for i in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16; do sleep 9 & done",
                    "can't fork",
                ),
            ] {
                let launched = rig.launch(Launch { limits, ..rig.plan(Start::Fresh) }).await;
                if !offered {
                    let error = launched.err().unwrap();
                    assert!(error.code == Code::Unsupported && error.message.contains("--"), "{error}");
                    continue;
                }
                let (guest, made) = (launched.unwrap(), cgroups(&rig.dir));
                sh(&guest, "echo kept > /note").await;
                let said = sh(&guest, glutton).await;
                assert!(said.contains(complaint), "{said}");
                assert_eq!(sh(&guest, "echo alive").await, "alive");
                guest.shut_down(true).await.unwrap();
                assert!(!made.iter().any(|cgroup| cgroup.exists()));
                let guest = rig.launch(Launch { limits, ..rig.plan(Start::Layer) }).await.unwrap();
                assert_eq!(sh(&guest, "cat /note").await, "kept");
                guest.shut_down(false).await.unwrap();
            }
        });
    });
}

#[test]
fn a_similar_image_lies_on_a_cached_one() {
    under_each_account(|home| {
        supervise(home, async |rig| {
            let similar =
                build(&rig.host.store, Some(rig.image), |editor| write(editor, "own", meta(0o644), b"1"));
            for (image, expected) in [(rig.image, ""), (similar, "1"), (similar, "1")] {
                let guest =
                    rig.launch(Launch { image, tree: image, ..rig.plan(Start::Fresh) }).await.unwrap();
                assert_eq!(sh(&guest, "cat /own 2>&-").await, expected);
                guest.shut_down(false).await.unwrap();
            }
            assert_eq!((rig.host.cache.keys("dir-").len(), rig.host.cache.keys("delta-").len()), (1, 1));
        });
    });
}

#[test]
fn removal_goes_to_any_depth_and_follows_no_link() {
    let scratch = tempfile::tempdir().unwrap();
    let (top, canary) = (scratch.path().join("top"), scratch.path().join("outside/canary"));
    std::fs::create_dir_all(&canary).unwrap();
    std::fs::create_dir(&top).unwrap();
    let mut dir = files::open_dir(rustix::fs::CWD, &top).unwrap();
    for _ in 0..3000 {
        rustix::fs::symlinkat(canary.parent().unwrap(), &dir, "link").unwrap();
        rustix::fs::mkdirat(&dir, "deeper", 0o700.into()).unwrap();
        dir = files::open_dir(&dir, "deeper").unwrap();
    }
    drop(dir);
    remove_tree(&top.join("link")).unwrap();
    remove_tree(&top).unwrap();
    remove_tree(&top).unwrap();
    assert!(!top.exists() && canary.exists());
}

#[test]
fn subordinate_ranges_never_hold_root_or_overlap() {
    let file = "me:0:10\nother:100:10\nme:200:10\n7:205:10\n7:300:5\nme:995:10\nme:4294967290:10\nme:x:1\n";
    assert_eq!(subordinate(file, &["me", "7"], 1000), [(200, 10), (300, 5)]);
}

#[test]
fn ids_inside_an_acl_are_translated() {
    let map = IdMap(vec![(1000, 1), (200, 10)]);
    let ids = Ids { uids: map.clone(), gids: map, privileged: false };
    let acl =
        |id: u32| [&[2, 0, 0, 0, 1, 0, 6, 0, 255, 255, 255, 255, 2, 0, 4, 0][..], &id.to_le_bytes()].concat();
    let name = b"system.posix_acl_access";
    assert_eq!(attribute(&ids, IdMap::to_host, name, &acl(3)), Some(acl(202)));
    assert_eq!(attribute(&ids, IdMap::to_guest, name, &acl(1000)), Some(acl(0)));
    assert_eq!(attribute(&ids, IdMap::to_host, name, &acl(11)), None);
    assert_eq!(attribute(&ids, IdMap::to_host, b"user.overlay.opaque", b"y"), None);
}
