//! Live mounts of the host's directories.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use rustix::process::Signal;

use crate::harness::*;

cases! {
    [BACKENDS, USERS] both_sides_see_the_same_files_and_the_host_user_owns_them;
    [BACKENDS, USERS] nested_mounts_work_in_any_order_and_read_only_holds_against_root;
    [BACKENDS]
        git_agrees_on_both_sides_and_the_guest_cannot_change_what_it_runs,
        a_mount_is_outside_history_and_outlives_a_restart,
        five_thousand_files_can_be_open_under_a_low_limit;
    [BACKENDS_AS_ROOT] the_guests_user_stands_for_the_owner_of_the_directory;
    [VM] the_file_server_is_confined_and_its_end_is_the_guests;
    [NAMESPACE] a_wrong_mount_is_refused_by_name, a_source_that_became_a_link_stops_the_next_start;
}

fn both_sides_see_the_same_files_and_the_host_user_owns_them(t: &World) {
    t.host_sh("mkdir 'my src'; cd 'my src'; echo host > note; chmod 600 note; echo secret > ../outside");
    t.host_sh("ln -s ../outside 'my src/up'; ln -s $PWD/outside 'my src/absolute'");
    let name = t.name();
    t.marcot(["create", "--name", &name, "-v", "./my src:/work", "-w", "/work", BUSYBOX]).ok();
    let sb = t.named(&name);
    let script = "cat note; stat -c '%u %a' note; mkdir dir; echo 'echo ran' > dir/tool; chmod 750 dir/tool; ln -s dir/tool link";
    assert_eq!(sb.sh(script), "host\n0 600\n");
    assert_eq!(t.host_sh("cd 'my src'; ./link; stat -c %a dir/tool note"), "ran\n750\n600\n");
    let owner = |path: &str| t.dir.join(path).symlink_metadata().map(|it| (it.uid(), it.gid())).unwrap();
    assert_eq!(["my src/dir", "my src/dir/tool", "my src/link"].map(owner), [owner("outside"); 3]);

    t.host_sh("cd 'my src'; echo longer than before > note; chmod +x note; rm link");
    assert_eq!(sb.sh("cat note; test -x note; test ! -L link"), "longer than before\n");
    assert_eq!(sb.sh("cat up absolute ../outside 2>&1 | grep -c 'No such file'"), "3\n");
    assert_eq!(sb.read("dir/tool").unwrap(), b"echo ran\n");
}

fn nested_mounts_work_in_any_order_and_read_only_holds_against_root(t: &World) {
    t.host_sh("mkdir -p outer/kept inner/deep deep other; echo kept > outer/kept/f; echo inner > inner/f; touch deep/f other/f");
    let sb = t.sandbox_with(
        "-v ./deep:/a/x/in/deep -v ./other:/a/tmp/other:ro --tmpfs /a/tmp -v ./inner:/a/x/in:ro \
         -v ./outer/kept:/a/kept:ro -v ./outer:/a",
    );
    assert_eq!(
        sb.sh("cat /a/x/in/f; ls /a/tmp/other; touch /a/new /a/x/in/deep/new /a/tmp/new"),
        "inner\nf\n"
    );
    assert_eq!(t.host_sh("find . -name new | sort"), "./deep/new\n./outer/new\n");

    let before = t.host_sh("find outer/kept inner other -printf '%p %m %s\n'");
    for dir in ["/a/kept", "/a/x/in", "/a/tmp/other"] {
        let script = format!(
            "mount -o remount,bind,rw {dir}; case {dir} in *kept) umount {dir};; esac; cd {dir} || exit 9
             for change in 'touch new' 'rm f' 'chmod 777 f' 'truncate -s 1 f'; do $change 2>&1; done | grep -c Read-only"
        );
        assert_eq!(sb.exec("", &script).run().text(), "4\n", "{dir}");
    }
    assert_eq!(t.host_sh("find outer/kept inner other -printf '%p %m %s\n'"), before);
}

fn git_agrees_on_both_sides_and_the_guest_cannot_change_what_it_runs(t: &World) {
    t.host_sh(
        "git config --global user.name Test; git config --global user.email test@example.com
         git init -q lib; git -C lib commit -qm first --allow-empty
         git init -q repo; cd repo; echo a > a; echo b > b; ln -s a link
         git -c protocol.file.allow=always submodule -q add ../lib vendor/lib; git add .; git commit -qm first",
    );
    let sb = t.create("-v ./repo:/src -w /src", t.debian());
    assert_eq!(sb.sh("git status --short"), "");
    let status = sb.sh("chmod +x a; echo more >> b; ln -sf b link; touch new vendor/lib/new; cd vendor; git status --porcelain");
    assert_eq!(status, " M a\n M b\n M link\n M vendor/lib\n?? new\n");
    assert_eq!(t.host_sh("git -C repo status --porcelain"), status);

    for change in [
        "echo >> .git/config",
        "touch .git/hooks/pre-commit",
        "touch .git/commondir",
        "echo >> vendor/lib/.git",
        "echo >> .gitmodules",
        "python3 -c 'import os; os.rename(\".git\", \"old\")'",
        "python3 -c 'import os; os.rename(\"vendor\", \"old\")'",
    ] {
        let output = sb.exec("", change).run();
        assert!(
            output.stderr.contains("Read-only") || output.stderr.contains("busy"),
            "{change}: {output:?}"
        );
    }

    // Who names `.git` gets it.
    let commit = "git -c user.name=Guest -c user.email=guest@example.com commit -qam second";
    t.run("-v ./repo:/src -v ./repo/.git:/src/.git -w /src", t.debian(), commit).ok();
    assert_eq!(t.host_sh("git -C repo log -1 --format=%an"), "Guest\n");
}

fn a_mount_is_outside_history_and_outlives_a_restart(t: &World) {
    t.host_sh("mkdir src elsewhere");
    let name = t.name();
    let created = t.marcot(["create", "--name", &name, "-v", "./src:/mnt/deep/src", BUSYBOX]).run().exits(0);
    assert_has!(created.stderr, "outside undo: /mnt/deep/src");
    assert_eq!(created.stderr.contains("file history"), t.is_vm(), "{created:?}");
    let sb = t.named(&name);
    assert_eq!(sb.info().history, History::Files);
    sb.sh("echo one > /mnt/deep/src/f; echo one > /f");
    let changes: Changes = t.marcot(["diff", &name]).data();
    assert_eq!(Vec::from_iter(changes.changes.iter().map(|it| &*it.path.path)), ["/f"]);

    assert_has!(sb.verb("undo").run().exits(0).stderr, "/mnt/deep/src");
    assert_eq!(sb.sh("test ! -e /f; cat /mnt/deep/src/f"), "one\n");
    sb.verb("stop").ok();
    sb.verb("start").within("elsewhere").ok();
    assert_eq!(sb.sh("cat /mnt/deep/src/f"), "one\n");

    sb.verb("fork").fails(Code::Unsupported, "writable mount");
    sb.verb("suspend").fails(Code::Unsupported, "files only");
    t.run("--history machine -v ./src:/src:ro", BUSYBOX, "true")
        .fails(Code::Unsupported, "--history machine");
    let (fork, plain) = (t.name(), t.name());
    sb.verb("fork -v ./src:/mnt/deep/src:ro").args(["--name", &fork]).ok();
    assert_eq!(t.named(&fork).sh("cat /mnt/deep/src/f"), "one\n");
    t.marcot(["create", "--from", &name, "--name", &plain]).ok();
    assert_eq!(t.named(&plain).sh("ls -A /mnt/deep"), "");
}

fn five_thousand_files_can_be_open_under_a_low_limit(t: &World) {
    t.host_sh("mkdir many; cd many; seq 5000 | xargs touch");
    let program = "import os; print(len([os.open(f'/many/{n}', os.O_RDONLY) for n in range(1, 5001)]))";
    let run = t.run("-v ./many:/many", t.debian(), ["python3", "-c", program]);
    assert_eq!(run.in_shell("ulimit -Sn 1024; exec \"$0\" \"$@\"").ok(), "5000\n");
}

fn the_guests_user_stands_for_the_owner_of_the_directory(t: &World) {
    t.host_sh("mkdir -m 700 theirs");
    chown(t.dir.join("theirs"), Some(4321), Some(4322)).unwrap();
    let script = "touch /src/new; stat -c %U:%G /src /src/new";
    let seen = t.run("-u nobody -v ./theirs:/src --tmpfs /src/point", t.debian(), ["sh", "-ec", script]).ok();
    assert_eq!(seen, "nobody:nogroup\n".repeat(2));
    assert_eq!(
        t.host_sh("stat -c '%u:%g %a' theirs theirs/new theirs/point"),
        "4321:4322 700\n4321:4322 644\n4321:4322 755\n"
    );
}

fn the_file_server_is_confined_and_its_end_is_the_guests(t: &World) {
    t.host_sh("mkdir src; touch src/file");
    let sb = t.sandbox_with("-v ./src:/src");
    for change in ["chmod u+s /src/file", "chmod g+s /src/file", "mknod /src/device c 1 3"] {
        assert_has!(sb.exec("", change).run().exits(1).stderr, "not permitted");
    }
    assert_eq!(t.host_sh("stat -c %a src/*"), "644\n");

    let server = sb.processes().into_iter().find(|it| it.name == "marcot-files").unwrap();
    let zeros = |set| format!("Cap{set}:\t0000000000000000");
    assert_has!(server.read("status"), zeros("Prm"), zeros("Bnd"), "NoNewPrivs:\t1", "Seccomp:\t2");
    assert_eq!(server.read("environ"), "");
    assert!(!server.read("net/dev").contains("eth"));
    let inside = |path: &str| format!("/proc/{}/{path}", server.pid);
    assert_ne!(fs::read_link(inside("ns/net")).unwrap(), fs::read_link("/proc/self/ns/net").unwrap());
    assert_eq!(t.host("find", [&*inside("root/"), "-mindepth", "1", "-printf", "%P "]).ok(), "0 0/file ");

    server.signal(Signal::KILL);
    assert_has!(sb.reaches(State::Crashed).reason.unwrap(), "live mounts");
    sb.verb("start").ok();
    let processes = sb.processes();
    sb.supervisor().signal(Signal::KILL);
    eventually("nothing of the sandbox runs", || processes.iter().all(|it| !it.is_alive()));
}

fn a_wrong_mount_is_refused_by_name(t: &World) {
    t.use_own_home("home");
    t.host_sh("mkdir -p dir/sub other; touch file; ln -s dir link");
    for (options, code, named) in [
        ("-v ./missing:/a", Code::NotFound, "missing does not exist"),
        ("-v ./file:/a", Code::InvalidArgument, "not a directory"),
        ("-v ./link:/a", Code::InvalidArgument, "symbolic link"),
        ("-v ./link/sub:/a", Code::InvalidArgument, "symbolic link"),
        ("-v dir:/a", Code::NotFound, "no volume named dir"),
        ("-v ./dir:/a -v ./other:/a/", Code::InvalidArgument, "something else"),
        ("-v ./dir:/a --tmpfs /a", Code::InvalidArgument, "something else"),
        ("-v ./dir:/a -v ./dir/sub:/b:ro", Code::Ambiguous, "writable at /a/sub"),
        ("-v ./dir:/a:ro -v ./other:/a/new", Code::NotFound, "read-only mount has no"),
        ("-v ./dir:/proc/a", Code::InvalidArgument, "marcot itself"),
        ("-v ./dir:/bin/sh", Code::Io, "/bin/sh"),
        ("-v .:/a:ro", Code::InvalidArgument, "marcot's own files"),
        ("-v ./home/sandboxes:/a", Code::InvalidArgument, "marcot's own files"),
    ] {
        t.run(options, BUSYBOX, "true").fails(code, named);
    }
    assert_eq!(t.host_sh("find dir other"), "dir\ndir/sub\nother\n");
}

fn a_source_that_became_a_link_stops_the_next_start(t: &World) {
    t.host_sh("mkdir src private");
    let sb = t.sandbox_with("-v ./src:/src");
    sb.verb("stop").ok();
    t.host_sh("rmdir src; ln -s private src");
    sb.verb("start").fails(Code::InvalidArgument, "symbolic link");
    sb.verb("update -v ./private:/src:ro").ok();
    sb.verb("start").ok();
    assert_has!(sb.exec("", "touch /src/f").run().stderr, "Read-only");
}
