//! Commands that outlive their client.

use crate::harness::*;

cases! {
    [GUESTS, USERS] a_detached_job_is_listed_and_attach_gets_its_output_and_status;
    [GUESTS]
        a_signal_reaches_a_job_and_kill_all_that_it_started,
        a_jobs_stdin_stays_open_until_it_is_ended,
        an_id_runs_once_and_is_refused_for_another_command,
        a_result_is_kept_until_it_is_acknowledged;
    [BACKENDS]
        a_client_that_died_attaches_again_and_reads_on_from_its_offset,
        clients_that_race_with_one_id_share_one_run,
        neither_undo_nor_a_restart_makes_the_host_forget_an_id,
        output_that_is_no_longer_held_is_reported_as_a_gap,
        a_detached_run_is_waited_for_and_gives_its_status;
}

const WAIT_FOR_GO: &str = "until [ -e go ]; do sleep 0.1; done";

fn a_detached_job_is_listed_and_attach_gets_its_output_and_status(t: &World) {
    let sb = t.sandbox();
    let job = sb.detach("", &format!("echo early; {WAIT_FOR_GO}; echo late >&2; touch made; exit 3"));
    assert_eq!(sb.job(&job).unwrap().state, JobState::Running);
    assert_has!(sb.verb("jobs").ok(), job);

    sb.sh("touch go");
    let output = sb.verb("attach").arg(&job).run().exits(3);
    assert_eq!((output.text(), output.stderr), ("early\n".into(), "late\n".into()));
    let ended = sb.job(&job).unwrap();
    assert_eq!((ended.state, ended.exit_code, ended.output_bytes), (JobState::Exited, Some(3), 11));
    assert!(sb.log().iter().any(|node| Some(&node.id) == ended.node.as_ref()));
    sb.verb("attach").arg("no-such-job").fails(Code::NotFound, "no-such-job");
}

fn a_signal_reaches_a_job_and_kill_all_that_it_started(t: &World) {
    let sb = t.sandbox();
    let job = sb.detach(
        "",
        "trap 'touch caught' USR1; setsid sh -c 'touch ready; sleep 600' & while :; do sleep 0.1 || :; done",
    );
    sb.until("[ -e ready ]");
    sb.verb("signal").args([&job, "USR1"]).ok();
    sb.until("[ -e caught ]");

    sb.verb("signal").args([&job, "SIGKILL"]).ok();
    assert_eq!(sb.verb("attach").arg(&job).data::<ExecResult>().signal, Some(9));
    eventually("its child is gone", || !sb.argv("", "ps").ok().contains("sleep 600"));
}

fn a_jobs_stdin_stays_open_until_it_is_ended(t: &World) {
    let sb = t.sandbox();
    let job = sb.detach("-i", "cat; echo end");
    let mut first = sb.verb("attach -i").arg(&job).spawn();
    first.send("one\n");
    first.expect("one\n");
    drop(first);
    sb.sh("true");
    assert_eq!(sb.job(&job).unwrap().state, JobState::Running);

    let mut second = sb.verb("attach -i").arg(&job).spawn();
    second.send("two\n");
    second.close_stdin();
    assert_eq!(second.wait().exits(0).text(), "one\ntwo\nend\n");
}

fn a_client_that_died_attaches_again_and_reads_on_from_its_offset(t: &World) {
    let sb = t.sandbox();
    let mut client = sb.exec("--id mine", &format!("echo first; {WAIT_FOR_GO}; echo second; exit 4")).spawn();
    client.expect("first\n");
    drop(client);
    sb.sh("touch go");
    assert_eq!(sb.verb("attach --offset 6").arg("mine").run().exits(4).text(), "second\n");
    assert_eq!(sb.verb("attach --offset 2").arg("mine").run().exits(4).text(), "rst\nsecond\n");
}

fn an_id_runs_once_and_is_refused_for_another_command(t: &World) {
    let sb = t.sandbox();
    let script = "echo ran | tee -a runs; exit 2";
    let first: ExecResult = sb.exec("--id once", script).data();
    let second: ExecResult = sb.exec("--id once", script).data();
    assert_eq!((second.exit_code, &second.stdout, &second.node), (Some(2), &first.stdout, &first.node));
    sb.exec("--id once", "echo other >> runs").fails(Code::Conflict, "once");
    sb.exec("--id once -e MORE=1", script).fails(Code::Conflict, "once");
    assert_eq!(sb.sh("cat runs"), "ran\n");
}

fn clients_that_race_with_one_id_share_one_run(t: &World) {
    let sb = t.sandbox();
    let clients: Vec<_> = (0..6).map(|_| sb.exec("--id raced", "echo ran | tee -a runs").spawn()).collect();
    for mut client in clients {
        assert_eq!(client.wait().exits(0).text(), "ran\n");
    }
    assert_eq!(sb.sh("cat runs"), "ran\n");
}

fn neither_undo_nor_a_restart_makes_the_host_forget_an_id(t: &World) {
    let sb = t.sandbox();
    sb.exec("--id once", "touch ran").ok();
    for verb in ["undo", "restart"] {
        sb.verb(verb).ok();
        sb.exec("--id once", "touch ran").ok();
        assert_eq!(sb.sh("ls"), "", "after {verb}");
    }
}

fn a_result_is_kept_until_it_is_acknowledged(t: &World) {
    let sb = t.sandbox();
    let script = "echo result | tee -a runs";
    sb.exec("--id kept", script).ok();
    sb.sh("true");
    assert_eq!(sb.verb("attach").arg("kept").ok(), "result\n");

    sb.verb("ack").arg("kept").ok();
    assert_eq!(sb.job("kept"), None);
    assert_eq!(sb.exec("--id kept", script).run().text(), "");
    assert_eq!(sb.sh("cat runs"), "result\n");
}

fn output_that_is_no_longer_held_is_reported_as_a_gap(t: &World) {
    const SIZE: u64 = 80 << 20;
    let sb = t.sandbox();
    let job = sb.detach("", "dd if=/dev/zero bs=1M count=80 2>/dev/null; printf end");
    eventually("the job ends with nobody reading", || sb.job(&job).unwrap().state == JobState::Exited);
    let output = sb.verb("attach").arg(&job).run().exits(0);
    assert!(
        output.stdout.ends_with(b"end") && (output.stdout.len() as u64) < SIZE && !output.stderr.is_empty()
    );

    let result: ExecResult = sb.verb("attach --max-output 1k").arg(&job).data();
    assert!(result.truncated);
    assert_eq!(result.lost_bytes + result.stdout.len() as u64, SIZE + 3);
}

fn a_detached_run_is_waited_for_and_gives_its_status(t: &World) {
    let script = format!("cd /tmp; {WAIT_FOR_GO}; exit 6");
    let sb = t.named(t.run("-d", BUSYBOX, ["sh", "-c", &script]).ok().trim());
    sb.verb("wait --timeout 200ms").fails(Code::Timeout, "");
    sb.sh("touch /tmp/go");
    assert_eq!(sb.verb("wait").data::<Waited>().exit_code, Some(6));
    sb.verb("stop").ok();
    assert_eq!(sb.verb("wait").data::<Waited>().exit_code, Some(6));
}
