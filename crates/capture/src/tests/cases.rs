//! What capture must get right, case by case.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

use marcot_protocol::edit::{Edit, Sink};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{MountFlags, mount};

use super::guest::{Mapping, open_rw};
use super::model::Kind;
use super::rig::{Form, Rig, each_form, sh};
use crate::check_patterns;
use crate::content::Discard;

const LINKED: &str = "mkdir -p bin far/away; echo old > bin/a; ln bin/a bin/b; ln bin/a far/away/c";

fn content<'a>(rig: &'a Rig, path: &str) -> &'a str {
    let Kind::File(content) = &rig.host.0[path.as_bytes()].kind else { panic!("{path} is no file") };
    str::from_utf8(content).unwrap()
}

fn has(rig: &Rig, path: &str) -> bool {
    rig.host.0.contains_key(path.as_bytes())
}

/// The bytes that this thread has read, from files and queues alike.
fn bytes_read() -> u64 {
    let io = fs::read_to_string("/proc/thread-self/io").unwrap();
    io.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn a_write_through_mmap_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, "echo 0 > old");
        // Somebody else's file takes another way to the lease.
        rig.run("echo 0 > new; chown 1 new 2> /dev/null || true");
        let mappings = ["old", "new"].map(|name| Mapping::new(&open_rw(&rig.path(name)).unwrap()));
        for _ in 0..3 {
            rig.check();
            mappings.iter().for_each(Mapping::change);
        }
        drop(mappings);
        rig.check();
        assert_eq!([content(&rig, "old"), content(&rig, "new")], ["3\n"; 2]);
        assert!(rig.tracker().shadow.suspects.is_empty());
    });
}

#[test]
fn a_write_to_a_file_that_is_still_open_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        rig.run("echo 0 > log");
        let file = open_rw(&rig.path("log")).unwrap();
        Mapping::new(&file).change();
        rig.check();
        assert_eq!(rig.check().edits, []);
        file.write_all_at(b"more", 2).unwrap();
        rig.check();
        assert_eq!(content(&rig, "log"), "1\nmore");
    });
}

#[test]
fn a_write_through_a_second_hard_link_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, LINKED);
        rig.run("echo new > bin/b");
        assert_eq!(content(&rig, "far/away/c"), if form == Form::User { "old\n" } else { "new\n" });
        rig.run("echo 1 > mine; ln mine also");
        rig.run("echo 2 > also");
        assert_eq!(content(&rig, "mine"), "2\n");
    });
}

#[test]
fn a_write_through_a_link_that_is_gone_again_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, LINKED);
        rig.run("echo new > bin/a; rm bin/a bin/b; echo 1 > mine; touch -r mine stamp");
        assert_eq!(content(&rig, "far/away/c"), if form == Form::User { "old\n" } else { "new\n" });
        rig.run("mkdir d; ln mine d/x; echo 2 > d/x; touch -r stamp d/x; rm -r d");
        assert_eq!(content(&rig, "mine"), "2\n");
    });
}

#[test]
fn an_edit_that_keeps_size_and_mtime_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        let path = rig.path("file");
        // Several of these fall into one tick of the clock.
        for round in 0..30 {
            fs::write(&path, [round]).unwrap();
            File::open(&path)
                .unwrap()
                .set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH))
                .unwrap();
            if round % 2 == 0 {
                rig.tracker().lose_events();
            }
            assert_eq!(rig.check().bytes, 1);
        }
    });
}

#[test]
fn a_renamed_directory_of_the_image_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, "mkdir -p usr/lib/x opt; echo 1 > usr/lib/x/file");
        for script in ["mv usr/lib usr/lib2", "mv usr/lib2/x opt/x", "mv opt usr/lib"] {
            let report = rig.run(script);
            assert!(report.bytes == 0 || form == Form::User);
        }
        assert_eq!(content(&rig, "usr/lib/x/file"), "1\n");
    });
}

#[test]
fn a_directory_removed_and_made_again_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, "mkdir -p d/e; echo 1 > d/e/old");
        for name in ["first", "second"] {
            rig.run(&format!("rm -r d; mkdir -p d/e; echo 1 > d/e/{name}"));
            assert_eq!(rig.host.0.len(), 4);
        }
    });
}

#[test]
fn a_change_of_mode_alone_is_captured() {
    each_form(|form| {
        let mut rig = Rig::new(form, LINKED);
        rig.run("chmod 4711 bin/a; chmod 1777 far .");
        assert_eq!(rig.host.0[&b"bin/a"[..]].meta.mode, 0o4711);
    });
}

#[test]
fn what_has_only_moved_or_changed_its_metadata_is_neither_read_nor_sent() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        rig.run("mkdir d; head -c 4000000 /dev/urandom > d/big");
        for script in ["chmod 700 d/big", "mv d/big d/large", "ln d/large d/link", "cat d/link > /dev/null"] {
            rig.sh(script);
            let before = bytes_read();
            assert_eq!(rig.capture(false).bytes, 0);
            assert!(bytes_read() - before < 4_000_000, "{script}");
        }
        for script in ["mv d e", "mkdir f; mv e/large f; touch e/link", "rm -r e"] {
            assert_eq!(rig.run(script).bytes, 0);
        }
    });
}

#[test]
fn holes_are_sent_as_holes() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        let file = File::create(rig.path("sparse")).unwrap();
        file.set_len(9 << 20).unwrap();
        file.write_all_at(b"data", 4 << 20).unwrap();
        assert!(rig.check().bytes <= 2 << 20);
    });
}

#[test]
fn reads_ignored_paths_and_our_own_work_are_no_changes() {
    each_form(|form| {
        let mut rig = Rig::build(form, &["*.log"], |lower| sh(lower, "mkdir etc; echo 1 > etc/old"));
        rig.sh("echo 1 > etc/new; touch -a -d 2001-01-01 etc/new");
        rig.capture(false);
        assert_eq!(fs::metadata(rig.path("etc/new")).unwrap().atime() / 100_000, 9783);
        let count = rig.tracker().poll().unwrap();
        assert!(count > 0);

        rig.sh("cat etc/* > /dev/null");
        assert_eq!(rig.capture(false).edits, []);
        rig.run("echo 1 > etc/hosts; echo 1 > a.log");
        assert_eq!(rig.tracker().poll().unwrap(), count);
        let readable = |rig: &mut Rig| {
            poll(&mut [PollFd::new(rig.tracker(), PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
        };
        // The mark on the file system also hears of other tests.
        assert!(!readable(&mut rig) || form == Form::Vm);
        rig.sh("echo 2 >> etc/new");
        assert!(readable(&mut rig));
        assert!(rig.tracker().poll().unwrap() > count);
    });
}

#[test]
fn a_capture_looks_only_at_what_changed() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        rig.sh("mkdir d; cd d; for i in $(seq 300); do echo $i > $i; done");
        rig.capture(false);
        rig.capture(false);
        rig.sh("echo x > d/7");
        rig.tracker().poll().unwrap();
        let shadow = &rig.tracker().shadow;
        assert_eq!(shadow.suspects.len(), 1);
        assert!(shadow.marks.values().all(|marks| !marks.scan && marks.names.len() <= 1));
        assert_eq!(rig.capture(false).edits.len(), 1);
        let shadow = &rig.tracker().shadow;
        assert!(shadow.suspects.is_empty() && shadow.marks.is_empty());
    });
}

#[test]
fn an_overflow_loses_nothing_and_sends_nothing_again() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        rig.run("echo 1 > a; echo 1 > b; echo kept > kept; mkdir d; echo 1 > d/c; echo 1 > d/gone");
        let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
        for name in ["a", "b"].iter().cycle().take(limit.trim().parse::<usize>().unwrap() + 1) {
            File::open(rig.path(name)).unwrap();
        }
        assert_eq!(rig.run("echo 2 > d/c; rm d/gone").bytes, 2);
    });
}

#[test]
fn captures_are_exact_when_watches_run_out() {
    each_form(|form| {
        // Only a user namespace has a limit of its own.
        if form != Form::User {
            return;
        }
        for limit in ["0", "1", "2", "4", "5"] {
            fs::write("/proc/sys/user/max_inotify_watches", limit).unwrap();
            let mut rig = Rig::new(form, LINKED);
            rig.run("mkdir d; echo 1 > d/a; echo 1 > b; echo kept > kept");
            assert!(!rig.tracker().watches_everything());
            assert_eq!(rig.run("echo 2 > d/a").bytes, 2);
            assert_eq!(rig.run("mkdir e; ln b e/b; echo 2 > e/b; rm -r e").bytes, 2);
        }
        fs::write("/proc/sys/user/max_inotify_instances", "0").unwrap();
        Rig::new(form, LINKED).run("echo 1 > bin/a");
    });
}

#[test]
fn the_pattern_slash_tmp_does_not_hide_src_tmp() {
    each_form(|form| {
        let image = "mkdir -p tmp src/tmp etc; echo image > tmp/old; echo image > etc/hosts";
        let mut rig = Rig::build(form, &["/tmp"], |lower| sh(lower, image));
        rig.run("echo 1 > tmp/new; rm tmp/old; echo 1 > src/tmp/new; echo guest > etc/hosts");
        assert!(has(&rig, "src/tmp/new") && !has(&rig, "tmp/new"));
        assert_eq!([content(&rig, "tmp/old"), content(&rig, "etc/hosts")], ["image\n"; 2]);
    });
}

#[test]
fn renames_into_and_out_of_ignored_places_come_out_right() {
    each_form(|form| {
        let mut rig = Rig::build(form, &["/tmp", "/a/cache"], |lower| {
            sh(lower, "mkdir -p tmp/old; echo 1 > tmp/old/f")
        });
        rig.run("mkdir -p a/cache; echo 1 > a/cache/f; echo 1 > file");
        rig.run("mv a b; mv tmp/old old; mv file tmp");
        assert!(has(&rig, "b/cache/f") && has(&rig, "old/f") && !has(&rig, "file"));
        rig.run("mv b a; ln tmp/file link");
        assert!(!has(&rig, "a/cache"));
        rig.run("echo 2 > tmp/file");
        assert_eq!(content(&rig, "link"), "2\n");
    });
}

#[test]
fn a_bad_pattern_is_named() {
    assert!(check_patterns(&["*.o".into(), "!keep/".into()]).is_ok());
    assert!(check_patterns(&["a[".into()]).unwrap_err().contains("a["));
}

#[test]
fn a_mount_on_the_overlay_is_not_entered() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        let empty = rig.host.clone();
        rig.sh("mkdir -p d/volume");
        mount("tmpfs", rig.path("d/volume"), "tmpfs", MountFlags::empty(), None).unwrap();
        rig.sh("echo 1 > d/volume/file");
        rig.capture(false);
        assert!(has(&rig, "d/volume") && !has(&rig, "d/volume/file"));
        rig.apply(&empty).unwrap();
        assert!(rig.path("d/volume/file").exists());
    });
}

#[test]
fn paths_beyond_path_max_are_captured_and_removed() {
    each_form(|form| {
        let mut rig = Rig::new(form, "");
        let empty = rig.host.clone();
        let mut dir = super::rig::open(&rig.root);
        for _ in 0..40 {
            rustix::fs::mkdirat(&dir, "n".repeat(250), rustix::fs::Mode::RWXU).unwrap();
            dir = rustix::fs::openat(&dir, "n".repeat(250), rustix::fs::OFlags::CLOEXEC, 0.into()).unwrap();
        }
        rustix::fs::symlinkat("target", &dir, "link").unwrap();
        rig.capture(false);
        assert_eq!(rig.host.0.len(), 42);
        rig.apply(&empty).unwrap();
        assert_eq!(rig.shown().0.len(), 1);
    });
}

#[test]
fn after_a_failed_capture_the_next_starts_from_the_lower_tree() {
    struct Full;
    impl Sink for Full {
        fn edit(&mut self, edit: Edit) -> io::Result<()> {
            Discard.edit(edit)
        }

        fn data(&mut self, _: &[u8]) -> io::Result<()> {
            Err(io::ErrorKind::StorageFull.into())
        }
    }
    each_form(|form| {
        let mut rig = Rig::new(form, LINKED);
        rig.sh("rm -r far; echo 1 > new");
        assert_eq!(rig.tracker().capture(false, &mut Full).unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert!(matches!(rig.check().edits[0], Edit::Graft { .. }));
    });
}
