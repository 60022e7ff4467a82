//! `marcot fs`.

use rustix::io::Errno;

use crate::harness::*;

cases! {
    [PLAIN, GUESTS, USERS] what_is_written_is_read_back_whole_or_in_ranges;
    [PLAIN, GUESTS]
        a_write_keeps_the_files_mode_and_goes_through_a_link,
        stat_and_list_describe_what_a_command_made,
        directories_are_made_moved_and_removed,
        failures_carry_the_real_errno,
        glob_and_grep_find_paths_and_lines;
    [GUESTS]
        a_conditional_write_changes_nothing_unless_its_condition_holds,
        operations_have_the_rights_of_the_given_user,
        a_name_that_is_not_utf8_comes_with_a_twin;
    [BACKENDS]
        an_unfinished_write_is_never_seen_and_leaves_nothing,
        each_change_is_a_node_that_undo_takes_back,
        a_watch_reports_changes_also_in_new_directories,
        reading_a_fifo_or_a_device_does_not_hang_the_sandbox;
}

fn what_is_written_is_read_back_whole_or_in_ranges(t: &World) {
    let (sb, bytes) = (t.sandbox(), noise(3_000_000));
    sb.write("a file", &bytes).unwrap();
    assert_has!(sb.sh("sha256sum 'a file'"), sha256(&bytes[..]));
    assert!(sb.read("a file").unwrap() == bytes);
    assert_eq!(sb.read_range("a file", 2_000_000, Some(5)).unwrap(), bytes[2_000_000..2_000_005]);
    assert_eq!(sb.read_range("a file", 2_999_998, Some(5)).unwrap(), bytes[2_999_998..]);
    assert_eq!(sb.read_range("a file", 4_000_000, None).unwrap(), b"");
    sb.write("a file", b"").unwrap();
    assert_eq!(sb.read("a file").unwrap(), b"");
}

fn a_write_keeps_the_files_mode_and_goes_through_a_link(t: &World) {
    let sb = t.sandbox();
    sb.sh("echo a longer text > script; chmod 750 script; ln -s script link");
    sb.write("link", b"new\n").unwrap();
    assert_eq!(sb.sh("stat -c %a script; cat script; readlink link"), "750\nnew\nscript\n");
}

fn stat_and_list_describe_what_a_command_made(t: &World) {
    let sb = t.sandbox();
    sb.sh("mkdir -p d/e/f; printf 12345 > d/file; chmod 4751 d/file; touch -d @1000000000 d/file d/.hidden
           ln -s file d/link; ln -s .. d/e/up; mkfifo d/pipe");
    let file = sb.stat("d/file", false).unwrap();
    assert_eq!((file.kind, file.mode, file.size, file.modified), (FileKind::File, 0o4751, 5, 1_000_000_000));
    assert_eq!(sb.stat("d/link", true).unwrap(), file);
    assert_eq!(sb.stat("d/link", false).unwrap().target.unwrap(), "file");
    assert_eq!(sb.stat("d/pipe", false).unwrap().kind, FileKind::Fifo);
    assert_eq!(sb.list("d", 1).unwrap(), ["d/.hidden", "d/e", "d/file", "d/link", "d/pipe"]);
    assert_eq!(
        sb.list("d", 9).unwrap(),
        ["d/.hidden", "d/e", "d/e/f", "d/e/up", "d/file", "d/link", "d/pipe"]
    );
}

fn directories_are_made_moved_and_removed(t: &World) {
    let sb = t.sandbox();
    sb.mkdir("a/b/c", true).unwrap();
    sb.mkdir("a/b", true).unwrap();
    sb.sh("mkdir kept; touch kept/file; ln -s ../../kept a/b/link");
    sb.rename("a/b", "a/moved").unwrap();
    sb.remove("a/moved/c", false).unwrap();
    assert_eq!(sb.list("a", 2).unwrap(), ["a/moved", "a/moved/link"]);
    sb.remove("a", true).unwrap();
    assert_eq!(sb.sh("find ."), ".\n./kept\n./kept/file\n");
}

fn failures_carry_the_real_errno(t: &World) {
    let sb = t.sandbox();
    sb.sh("mkdir -p dir/inner; touch file; ln -s loop loop");
    assert_eq!(sb.read("missing"), Err(Errno::NOENT));
    assert_eq!(sb.read("dir"), Err(Errno::ISDIR));
    assert_eq!(sb.read("loop"), Err(Errno::LOOP));
    assert_eq!(sb.write("missing/file", b""), Err(Errno::NOENT));
    assert_eq!(sb.write("dir", b""), Err(Errno::ISDIR));
    assert_eq!(sb.stat(&"x".repeat(300), false), Err(Errno::NAMETOOLONG));
    assert_eq!(sb.stat("file/below", false), Err(Errno::NOTDIR));
    assert_eq!(sb.list("missing", 1), Err(Errno::NOENT));
    assert_eq!(sb.mkdir("dir", false), Err(Errno::EXIST));
    assert_eq!(sb.rename("dir", "dir/inner/dir"), Err(Errno::INVAL));
    assert_eq!(sb.remove("dir", false), Err(Errno::NOTEMPTY));
}

fn glob_and_grep_find_paths_and_lines(t: &World) {
    let sb = t.sandbox();
    sb.sh(r"mkdir -p src/deep; printf 'fn a()\nlet x.y\n' > src/a.rs; printf '\nFN b()' > src/deep/b.rs
            echo fn xzy > src/c.txt; printf 'fn \0binary' > src/d.bin");
    assert_eq!(sb.glob("src", "*.rs"), ["src/a.rs"]);
    assert_eq!(sb.glob("src", "**/*.rs"), ["src/a.rs", "src/deep/b.rs"]);
    assert_eq!(sb.grep("", "src", r"^fn \w+"), ["src/a.rs:1:fn a()", "src/c.txt:1:fn xzy"]);
    assert_eq!(sb.grep("-i --include *.rs", "src", "fn"), ["src/a.rs:1:fn a()", "src/deep/b.rs:2:FN b()"]);
    assert_eq!(sb.grep("-F", "src", "x.y"), ["src/a.rs:2:let x.y"]);
    assert_eq!(sb.grep("", "src/a.rs", "nowhere"), [""; 0]);
}

fn a_conditional_write_changes_nothing_unless_its_condition_holds(t: &World) {
    let sb = t.sandbox();
    let first: Written = sb.fs("write --if-absent -p --mode 600", "new/file").input("one").data();
    assert_eq!((first.size, &first.sha256), (3, &sha256(&b"one"[..])));
    sb.fs("write --if-absent", "new/file").input("two").run().exits(1);

    let if_unchanged = format!("write --if-sha256 {}", first.sha256);
    sb.fs(&if_unchanged, "new/file").input("three").ok();
    sb.fs(&if_unchanged, "new/file").input("four").fails(Code::Conflict, "new/file");
    sb.sh("touch other");
    sb.fs("mv --if-absent", "other").arg("/work/new/file").run().exits(1);
    assert_eq!(sb.sh("ls -A new; stat -c %a new/file; cat new/file"), "file\n600\nthree");
}

fn operations_have_the_rights_of_the_given_user(t: &World) {
    let sb = t.sandbox();
    sb.sh("echo secret > private; chmod 600 private; mkdir -m 777 open");
    for words in ["read", "write", "rm"] {
        let error = sb.fs(&format!("{words} -u 1000"), "private").fails(Code::PermissionDenied, "private");
        assert_eq!(error.errno, Some(libc::EACCES));
    }
    assert_eq!(sb.grep("-u 1000", "", "secret"), [""; 0]);
    sb.fs("write -u 1000:1001", "open/theirs").ok();
    sb.write("open/theirs", b"from root").unwrap();
    assert_eq!(sb.sh("stat -c %u:%g open/theirs; cat private"), "1000:1001\nsecret\n");
}

fn a_name_that_is_not_utf8_comes_with_a_twin(t: &World) {
    use std::os::unix::ffi::OsStringExt;
    let sb = t.sandbox();
    sb.sh(r"echo found > $(printf 'odd\377')");
    let path = sb.fs("ls", "").data::<FileList>().entries[0].path.bytes();
    assert_eq!(path, b"/work/odd\xff");
    let place = std::ffi::OsString::from_vec([format!("{sb}:").into_bytes(), path].concat());
    assert_eq!(sb.step("fs read").arg(place).ok(), "found\n");
}

fn an_unfinished_write_is_never_seen_and_leaves_nothing(t: &World) {
    let sb = t.sandbox();
    sb.write("file", b"old").unwrap();
    let mut writer = sb.fs("write", "file").spawn();
    writer.send(noise(4_000_000));
    assert_eq!(sb.sh("cat file"), "old");
    drop(writer);
    eventually("only the old file is there", || sb.sh("ls -A; cat file") == "file\nold");
}

fn each_change_is_a_node_that_undo_takes_back(t: &World) {
    let sb = t.sandbox();
    let written: Written = sb.fs("write", "file").input("text").data();
    assert_eq!((written.node.unwrap(), sb.log()[0].facts.kind), (sb.info().head, NodeKind::Write));
    sb.mkdir("dir", false).unwrap();
    sb.rename("file", "dir/file").unwrap();
    sb.remove("dir", true).unwrap();
    for expected in ["./dir ./dir/file", "./dir ./file", "./file", ""] {
        sb.verb("undo").ok();
        assert_eq!(sb.sh("find . -mindepth 1 | sort | xargs").trim(), expected);
    }
}

fn a_watch_reports_changes_also_in_new_directories(t: &World) {
    let sb = t.sandbox();
    let mut watch = sb.fs("watch -r", "").json().spawn();
    eventually("the watch is in place", || {
        sb.sh("echo >> probe").is_empty() && watch.stdout().contains("probe")
    });
    sb.sh("mkdir -p new/deep; touch new/deep/file");
    watch.expect(r#""/work/new/deep/file""#);
    sb.sh("rm new/deep/file");
    watch.expect(r#""removed""#);
}

fn reading_a_fifo_or_a_device_does_not_hang_the_sandbox(t: &World) {
    let sb = t.sandbox();
    sb.sh("mkfifo pipe; ln -s /dev/zero zero");
    let readers: Vec<_> = (0..4).map(|_| sb.fs("read", "pipe").spawn()).collect();
    assert_eq!(sb.grep("", "", "anything"), [""; 0]);
    sb.sh("touch file");
    drop(readers);
    sb.verb("stop").ok();
}
