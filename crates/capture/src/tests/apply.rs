//! What the applier and the writer must get right, case by case.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::process::{Command, Stdio};

use marcot_protocol::ByteString;
use marcot_protocol::edit::{Edit, Meta, Sink, Special};
use tempfile::TempDir;

use super::guest::Guest;
use super::model::Tree;
use super::rig::{Form, Rig, each_form, open, sh};
use crate::Writer;

fn at(path: &str) -> ByteString {
    ByteString::from(path)
}

#[test]
fn an_undo_is_neither_counted_nor_captured_again() {
    each_form(|form| {
        let mut rig =
            Rig::new(form, "mkdir -p usr/lib/x; echo 1 > usr/lib/x/file; ln -s file usr/lib/x/link");
        let before = rig.host.clone();
        rig.run("rm -r usr/lib; echo 1 > note");
        let count = rig.tracker().poll().unwrap();
        rig.apply(&before).unwrap();
        assert_eq!(before.differences(&rig.shown()), [""; 0]);
        assert_eq!(rig.check().bytes, 0);
        assert_eq!(rig.tracker().poll().unwrap(), count);
        rig.run("rm usr/lib/x/file");
    });
}

#[test]
fn a_running_program_and_read_only_files_are_replaced() {
    each_form(|form| {
        let mut rig = Rig::new(form, "mkdir d; echo 1 > d/cat; chmod 555 d d/cat");
        let before = rig.host.clone();
        rig.run("cp $(command -v cat) d/cat");
        // The shell tries again while a process that another test has forked still holds the file.
        let mut command = Command::new("sh");
        command.args(["-c", "until d/cat; do :; done"]).current_dir(&rig.root);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"x").unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let result = rig.apply(&before);
        child.wait().unwrap();
        result.unwrap();
        assert_eq!(before.differences(&rig.shown()), [""; 0]);
    });
}

#[test]
fn ignored_files_outlive_the_directories_above_them() {
    each_form(|form| {
        let mut rig = Rig::build(form, &["cache/"], |lower| sh(lower, "echo 1 > file"));
        let before = rig.host.clone();
        rig.run("mkdir -p etc d/cache; echo 1 > etc/hosts; echo 1 > d/cache/f; echo 1 > d/other");
        rig.apply(&before).unwrap();
        rig.run("test -f etc/hosts; test -f d/cache/f; test ! -e d/other");

        rig.run("rm file; mv d file");
        let error = rig.apply(&before).unwrap_err().to_string();
        assert!(error.starts_with("/file: ") && error.contains("ignored"), "{error}");
        rig.run("test -f file/cache/f");
    });
}

#[test]
fn managed_paths_are_not_written() {
    each_form(|form| {
        let mut rig = Rig::new(form, "mkdir etc dev; echo guest > etc/hosts");
        let mut applier = rig.tracker().applier();
        for path in ["etc/hosts", "dev/file"] {
            applier.edit(Edit::File { path: at(path), meta: Meta::default() }).unwrap();
            applier.data(b"host").unwrap();
        }
        applier.edit(Edit::Remove { path: at("dev") }).unwrap();
        applier.finish().unwrap();
        rig.run("grep -q guest etc/hosts; test -d dev; test ! -e dev/file");
    });
}

#[test]
fn the_writer_makes_exactly_the_tree() {
    each_form(|_| {
        for seed in 0..4 {
            let (source, copy) = (TempDir::new().unwrap(), TempDir::new().unwrap());
            Guest::new(source.path(), seed).act(300);
            let tree = Tree::walk(source.path());
            let mut writer = Writer::new(open(copy.path()));
            Tree::default().send(&tree, &mut writer).unwrap();
            writer.finish().unwrap();
            assert_eq!(tree.differences(&Tree::walk(copy.path())), [""; 0]);
        }
    });
}

#[test]
fn the_writer_keeps_setuid_capabilities_holes_and_whiteouts() {
    each_form(|form| {
        let dir = TempDir::new().unwrap();
        let capability = [[1, 0, 0, 2], [0, 32, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
        let kept = (at("security.capability"), capability.into());
        let xattrs = [kept.clone(), (at("user.overlay.opaque"), at("y"))].into();
        let meta = Meta { mode: 0o6755, uid: u32::from(form != Form::User), xattrs, ..Meta::default() };
        let mut writer = Writer::new(open(dir.path()));
        writer.edit(Edit::File { path: at("ping"), meta: meta.clone() }).unwrap();
        writer.data(b"x").unwrap();
        writer.edit(Edit::Hole(8 << 20)).unwrap();
        for (path, major, minor) in [("gone", 0, 0), ("null", 1, 3)] {
            let special = Special::Char { major, minor };
            writer.edit(Edit::Special { path: at(path), special, meta: Meta::default() }).unwrap();
        }
        writer.finish().unwrap();

        let stat = |name| fs::metadata(dir.path().join(name));
        assert_eq!(Tree::walk(dir.path()).0[&b"ping"[..]].meta, Meta { xattrs: [kept].into(), ..meta });
        assert!(stat("ping").is_ok_and(|stat| stat.len() == (8 << 20) + 1 && stat.blocks() <= 4096));
        assert!(stat("gone").unwrap().file_type().is_char_device());
        assert_eq!(stat("null").is_ok(), form != Form::User);
    });
}

#[test]
fn no_edit_leads_out_of_the_root() {
    each_form(|_| {
        let dir = TempDir::new().unwrap();
        sh(
            dir.path(),
            "mkdir root outside; echo 1 > outside/file; ln -s ../outside root/dir; ln -s ../outside/file root/file",
        );
        let before = Tree::walk(&dir.path().join("outside"));
        let meta = Meta::default;
        let edits = |path| {
            [
                Edit::Touch { path: at(path), meta: meta() },
                Edit::Link { path: at("link"), to: at(path) },
                Edit::Rewrite { path: at(path), meta: meta() },
                Edit::File { path: at(path), meta: meta() },
                Edit::Dir { path: at(path), meta: meta() },
                Edit::Remove { path: at(path) },
            ]
        };
        let write = |edit| {
            let mut writer = Writer::new(open(&dir.path().join("root")));
            writer.edit(edit).and_then(|()| writer.finish())
        };
        for edit in ["../outside/file", "/file", "dir//file", "./file", "a\0b"].into_iter().flat_map(edits) {
            assert!(write(edit).is_err());
        }
        for edit in ["dir/file", "file", "dir"].into_iter().flat_map(edits) {
            let _ = write(edit);
        }
        assert_eq!(before.differences(&Tree::walk(&dir.path().join("outside"))), [""; 0]);
    });
}
