//! Nodes, `log`, `undo` and `checkout`.

use crate::harness::*;

cases! {
    [BACKENDS]
        each_command_returns_its_node_and_log_lists_them_newest_first,
        undo_passes_over_looking_around_and_a_second_one_goes_further,
        undo_with_nothing_to_take_back_changes_nothing,
        checkout_loses_nothing_that_was_not_yet_captured,
        the_head_stays_while_a_command_runs_unless_forced,
        under_file_history_undo_ends_the_guests_processes,
        with_history_off_a_command_makes_no_node;
    [BACKENDS, USERS] checkout_goes_to_any_node_and_it_survives_a_restart;
    [VM] under_machine_history_undo_brings_processes_back;
}

fn node_of(sb: &Sandbox, script: &str) -> String {
    sb.exec("", script).data::<ExecResult>().node.unwrap()
}

fn each_command_returns_its_node_and_log_lists_them_newest_first(t: &World) {
    let sb = t.sandbox();
    let (first, second) = (node_of(&sb, "touch a b"), node_of(&sb, "exit 3"));
    let log = sb.log();
    assert_eq!([&log[0].id, &log[1].id, &log.last().unwrap().id], [&second, &first, &sb.info().base]);
    assert_eq!(log[0].parents, [first]);
    assert_eq!(log[0].facts.command.as_deref().unwrap(), ["sh", "-c", "exit 3"]);
    assert_eq!((log[0].facts.exit_code, log[0].facts.files, log[1].facts.files), (Some(3), 0, 2));
    assert_eq!(log[0].machine, t.is_vm());
    assert_eq!(sb.info().head, second);
}

fn undo_passes_over_looking_around_and_a_second_one_goes_further(t: &World) {
    let sb = t.sandbox();
    sb.sh("echo 1 > file");
    sb.sh("echo 2 > file");
    assert_eq!(sb.sh("cat file"), "2\n");
    sb.verb("undo").ok();
    assert_eq!(sb.sh("cat file"), "1\n");
    sb.verb("undo").ok();
    assert_eq!(sb.sh("ls"), "");
}

fn undo_with_nothing_to_take_back_changes_nothing(t: &World) {
    let sb = t.create("", BUSYBOX);
    let head = node_of(&sb, "ls");
    sb.verb("undo").run().exits(1);
    sb.verb("checkout").arg("no-such-node").fails(Code::NotFound, "no-such-node");
    assert_eq!(sb.info().head, head);
}

fn checkout_goes_to_any_node_and_it_survives_a_restart(t: &World) {
    let sb = t.sandbox();
    let old = node_of(&sb, "mkdir d; echo old > d/file; chmod 640 d/file; ln d/file hard; ln -s d soft");
    let new = node_of(&sb, "rm -r d hard soft; echo new > d");

    sb.verb("checkout").arg(&old[..12]).ok();
    assert_eq!(sb.sh("cat soft/file; stat -c '%a %h' hard"), "old\n640 2\n");
    assert!(sb.verb("log --all").data::<Nodes>().nodes.iter().any(|node| node.id == new));
    sb.verb("checkout").arg(&new).ok();
    sb.verb("restart").ok();
    assert_eq!(sb.sh("ls; cat d"), "d\nnew\n");
}

fn checkout_loses_nothing_that_was_not_yet_captured(t: &World) {
    let sb = t.sandbox();
    let before = node_of(&sb, "true");
    let mut writer = sb.exec("", "echo late > file; echo written; sleep 600").spawn();
    writer.expect("written");

    let moved: Moved = sb.verb("checkout --force").arg(before).data();
    assert_eq!(sb.sh("ls"), "");
    sb.verb("checkout --files").arg(moved.previous).ok();
    assert_eq!(sb.sh("cat file"), "late\n");
}

fn the_head_stays_while_a_command_runs_unless_forced(t: &World) {
    let sb = t.sandbox();
    sb.sh("touch file");
    let mut running = sb.exec("", "echo running; sleep 600").spawn();
    running.expect("running");
    sb.verb("undo").fails(Code::Busy, "");

    sb.verb("undo --force").ok();
    assert_ne!(running.wait().status, 0);
    assert_eq!(sb.sh("ls"), "");
}

fn under_file_history_undo_ends_the_guests_processes(t: &World) {
    let sb = t.sandbox_with("--history files");
    sb.sh("sleep 600 &");
    sb.sh("pidof sleep; touch file");
    sb.verb("undo").ok();
    sb.exec("", "ps | grep 'sleep 60[0]'").run().exits(1);
}

fn under_machine_history_undo_brings_processes_back(t: &World) {
    let sb = t.sandbox();
    sb.sh("sleep 600 & echo $! > pid");
    sb.sh("kill -9 $(cat pid); rm pid");
    sb.verb("undo").ok();
    sb.sh("kill -0 $(cat pid)");
}

fn with_history_off_a_command_makes_no_node(t: &World) {
    let sb = t.sandbox_with("--history off");
    let result: ExecResult = sb.exec("", "echo kept > file").data();
    assert_eq!((result.node, result.capture_error), (None, None));
    sb.verb("undo").run().exits(1);
    sb.verb("restart").ok();
    assert_eq!(sb.sh("cat file"), "kept\n");
}
