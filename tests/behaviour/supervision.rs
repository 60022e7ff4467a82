//! `supervise`: restart policies, health checks, and the systemd unit.

use rustix::process::Signal;

use crate::harness::*;

cases! {
    [BACKENDS]
        a_crashed_sandbox_comes_back_with_the_command_of_its_run,
        an_unhealthy_sandbox_is_restarted_and_checks_make_no_nodes;
    [NAMESPACE]
        a_failing_command_is_restarted_with_growing_pauses_until_it_is_given_up,
        the_policy_says_what_follows_the_end_of_a_command,
        a_closed_port_and_a_check_that_hangs_are_unhealthy,
        a_sandbox_that_is_stopped_stays_so_and_one_that_is_removed_ends_it,
        a_restart_has_the_secrets_that_only_the_first_caller_had,
        wrong_supervision_is_refused;
    [NAMESPACE, Modes::of(&[Mode::UserNamespace])] the_unit_is_valid_and_its_command_brings_the_sandbox_back;
}

const COUNT_AND_STAY: &str = "echo run >> /runs; exec sleep 600";

#[track_caller]
fn until_runs(sb: &Sandbox, count: usize) {
    let runs = || sb.argv("", "cat /runs").run().text();
    eventually(&format!("its command has run {count} times"), || runs() == "run\n".repeat(count));
}

fn a_crashed_sandbox_comes_back_with_the_command_of_its_run(t: &World) {
    let sb = t.named(t.run("-d --history files", BUSYBOX, ["sh", "-c", COUNT_AND_STAY]).ok().trim());
    until_runs(&sb, 1);
    let care = sb.verb("supervise --backoff 10ms").spawn();
    sb.supervisor().signal(Signal::KILL);
    until_runs(&sb, 2);
    sb.guest_process().signal(Signal::KILL);
    until_runs(&sb, 3);
    eventually("it says why", || care.stderr().contains("it crashed"));
    assert_has!(sb.verb("events").ok(), "restart 1 of");
    drop(care);
    assert_eq!(sb.info().state, State::Running);
}

fn an_unhealthy_sandbox_is_restarted_and_checks_make_no_nodes(t: &World) {
    let sb = t.sandbox_with("--history files");
    let check = "echo >> /run/checks; if [ -e /run/sick ]; then echo a fever; exit 1; fi";
    let care =
        sb.verb("supervise --backoff 10ms --health-interval 200ms --health-retries 2 --health-timeout 3m");
    let care = care.args(["--health-cmd", check, "--", "sh", "-c", COUNT_AND_STAY]).spawn();
    until_runs(&sb, 1);
    sb.until("[ -e /run/checks ] && [ $(wc -l < /run/checks) -ge 3 ]");
    assert!(!care.stderr().contains("restart"));
    assert!(!sb.verb("log").ok().contains("fever") && !sb.verb("jobs").ok().contains("fever"));

    sb.exec("", "touch /run/sick").run();
    until_runs(&sb, 2);
    eventually("it says why", || care.stderr().contains("unhealthy: its check failed: a fever"));
}

fn a_failing_command_is_restarted_with_growing_pauses_until_it_is_given_up(t: &World) {
    let sb = t.sandbox();
    let care = sb.verb("supervise --backoff 10ms --max-backoff 1h --max-restarts 3");
    let output = care.args(["--", "sh", "-c", "echo run >> /runs; exit 3"]).run().exits(1);
    assert_has!(
        output.stderr,
        "in 10ms",
        "in 20ms",
        "in 40ms",
        "after 3 restarts: its command exited with 3"
    );
    assert_eq!(sb.sh("cat /runs"), "run\n".repeat(4));
}

fn the_policy_says_what_follows_the_end_of_a_command(t: &World) {
    let sb = t.sandbox();
    let supervise = |options: &str, script: &str| {
        sb.verb(&format!("supervise --backoff 10ms {options}")).args(["--", "sh", "-c", script])
    };
    let second_time_lucky = "[ -e tried ] || { touch tried; exit 1; }";
    assert_eq!(supervise("", second_time_lucky).data::<Supervised>().restarts, 1);
    supervise("--restart never", "exit 4").fails(Code::GuestFailed, "after 0 restarts");
    supervise("--restart always --max-restarts 1", "echo run >> /runs").fails(Code::GuestFailed, "has ended");
    assert_eq!(sb.sh("cat /runs"), "run\nrun\n");
    sb.verb("supervise --restart never").args("-- absent").fails(Code::GuestFailed, "absent");
}

fn a_closed_port_and_a_check_that_hangs_are_unhealthy(t: &World) {
    let sb = t.sandbox();
    let supervise = || sb.verb("supervise --restart never --health-interval 10ms --health-retries 1");
    supervise().args("--health-port 80").fails(Code::GuestFailed, "port 80 takes no connection");
    let hangs = supervise().args(["--health-timeout", "500ms", "--health-cmd", "sleep 600"]);
    hangs.fails(Code::GuestFailed, "took more than 500ms");
    eventually("the check is killed", || !sb.argv("", "ps").ok().contains("sleep 600"));

    // Two checks fail within the start period, one passes, and the next counts.
    let check = "echo >> /run/checks; [ $(wc -l < /run/checks) = 3 ]";
    supervise()
        .args(["--health-start-period", "1h", "--health-cmd", check])
        .fails(Code::GuestFailed, "check");
    assert_eq!(sb.sh("wc -l < /run/checks"), "4\n");
}

fn a_sandbox_that_is_stopped_stays_so_and_one_that_is_removed_ends_it(t: &World) {
    let sb = t.sandbox();
    let care = sb.verb("supervise --restart always --backoff 10ms").args(["--", "sh", "-c", COUNT_AND_STAY]);
    let mut care = care.json().spawn();
    until_runs(&sb, 1);
    sb.verb("supervise").fails(Code::Busy, "supervised already");

    sb.verb("stop").ok();
    sb.verb("start").ok();
    until_runs(&sb, 2);
    sb.verb("rm -f").ok();
    assert_eq!(care.wait().exits(0).reply::<Supervised>().unwrap().restarts, 0);
}

fn a_restart_has_the_secrets_that_only_the_first_caller_had(t: &World) {
    let sb = t.named(&t.name());
    let create = t.marcot(["create", "--name", &sb.name, "--secret-file", "key=env:KEY", BUSYBOX]);
    create.env("KEY", "only-here").ok();
    let script = "[ -e /tried ] || { touch /tried; exit 1; }; grep only-here /run/secrets/key";
    let care = sb.verb("supervise --backoff 10ms --max-restarts 1").args(["--", "sh", "-c", script]);
    assert_eq!(care.data::<Supervised>().restarts, 1);
}

fn wrong_supervision_is_refused(t: &World) {
    t.marcot("supervise absent").fails(Code::NotFound, "absent");
    let sb = t.named(t.run("-d --rm", BUSYBOX, "sleep 600").ok().trim());
    sb.verb("supervise").fails(Code::InvalidArgument, "removed when it ends");
    sb.verb("supervise --health-interval 0").fails(Code::InvalidArgument, "--health-interval");
    sb.verb("supervise --backoff 2m --max-backoff 1m").fails(Code::InvalidArgument, "--max-backoff");
    let server = Server::start(t.serve("--grant all"));
    let install = server.marcot(t, ["supervise", &sb.name, "--install", "--unit-dir", "units"]);
    install.fails(Code::InvalidArgument, "own host");
    assert!(!t.dir.join("units").exists());
}

fn the_unit_is_valid_and_its_command_brings_the_sandbox_back(t: &World) {
    let sb = t.sandbox();
    let script = r#"echo "100% $HOME" 'a\b' > /said"#;
    let install = sb.verb("supervise --install --unit-dir units --backoff 2s --health-retries 5");
    let file = install.args(["--", "sh", "-c", script]).ok();
    let (file, is_user) = (file.trim(), t.mode == Mode::UserNamespace);
    let verify = t.host("systemd-analyze", if is_user { "--user verify" } else { "verify" });
    let verified = verify.arg(file).env("XDG_RUNTIME_DIR", &t.dir).run().exits(0);
    assert!(!verified.stderr.contains("marcot-"), "{verified:?}");
    let target = if is_user { "default" } else { "multi-user" };
    let unit = t.read(&format!("units/{target}.target.wants/marcot-{sb}.service"));

    // No systemd runs here. The line's quoting is the shell's, but for the two characters that it doubles.
    let unit = String::from_utf8(unit).unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    assert_has!(unit, format!("MARCOT_HOME={}", t.home().display()), "--backoff=2s", "--health-retries=5");
    sb.supervisor().signal(Signal::KILL);
    sb.reaches(State::Crashed);
    t.marcot("").in_shell(&line.replace("%%", "%").replace("$$", "\\$")).ok();
    assert_eq!(sb.sh("cat /said"), "100% /root a\\b\n");

    let uninstall = || sb.verb("supervise --uninstall --unit-dir units");
    uninstall().env("MARCOT_HOME", t.dir.join("other")).fails(Code::AlreadyExists, "not this home's");
    uninstall().ok();
    assert_eq!(t.host_sh("find units ! -type d"), "");
    uninstall().fails(Code::NotFound, "no unit");
}
