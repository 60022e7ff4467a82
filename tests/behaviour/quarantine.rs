//! Quarantine.

use std::net::TcpStream;

use crate::harness::*;

cases! {
    [BACKENDS, USERS] a_quarantine_stops_all_keeps_evidence_and_holds_until_released;
    [BACKENDS]
        evidence_has_what_no_history_would,
        a_quarantine_goes_on_after_a_crash,
        a_run_that_would_be_removed_is_kept;
    [VM] a_suspended_sandbox_is_not_woken_and_memory_can_be_studied_after_the_release;
    [NAMESPACE] it_needs_a_reason_and_a_release_needs_a_quarantine;
}

fn quarantine(sb: &Sandbox) -> String {
    let info: SandboxInfo = sb.verb("quarantine --reason suspect").data();
    assert_eq!((info.state, info.pid), (State::Stopped, None));
    info.quarantine.unwrap().evidence.unwrap()
}

fn a_quarantine_stops_all_keeps_evidence_and_holds_until_released(t: &World) {
    let (sb, other) = (t.sandbox_with("-p 0:80"), t.sandbox());
    let earlier = sb.node("echo old > file");
    sb.detach("", "trap 'rm file' TERM; echo new > file; while :; do sleep 1 & wait; done");
    sb.until("grep -q new file");
    let (port, processes) = (sb.verb("port").data::<Ports>().ports[0].host, sb.processes());

    let evidence = quarantine(&sb);
    assert!(TcpStream::connect(port).is_err());
    eventually("nothing of it runs", || !processes.iter().any(|process| process.is_alive()));
    assert_eq!((t.cat(&sb.name, "file"), t.node(&sb.name).id), ("new\n".into(), evidence.clone()));
    assert_eq!(quarantine(&sb), evidence);
    for words in ["start", "restart", "resume", "rm -f", "fork", "snapshot", "undo", "update --net public"] {
        assert_has!(sb.verb(words).fails(Code::Quarantined, "suspect").hint.unwrap(), "--release");
    }
    sb.exec("", "true").fails(Code::Quarantined, "suspect");
    t.marcot(["create", "--replace", "--name", &sb.name, BUSYBOX]).fails(Code::Quarantined, "suspect");
    for node in [&earlier, &evidence, &format!("{sb}@base")] {
        for words in
            ["fork", "create --from", "drop", &format!("checkout {other}"), &format!("merge {other}")]
        {
            t.marcot(words).arg(node).fails(Code::Quarantined, "suspect");
        }
        t.marcot(["commit", node, &t.name()]).fails(Code::Quarantined, "suspect");
    }

    assert_eq!(sb.verb("quarantine --release").data::<SandboxInfo>().state, State::Stopped);
    sb.verb("start").ok();
    assert_eq!((sb.sh("cat file"), t.fork(&earlier, "").sh("cat file")), ("new\n".into(), "old\n".into()));
    sb.verb("rm -f --purge").ok();
    t.marcot(["fork", &evidence]).fails(Code::Quarantined, "evidence");
    assert_eq!(t.cat(&format!("evidence-{}", &evidence[..12]), "file"), "new\n");
}

fn evidence_has_what_no_history_would(t: &World) {
    for (options, verb) in
        [("--history off", "inspect"), ("--ignore hidden", "pause"), ("--ignore hidden", "stop")]
    {
        let sb = t.sandbox_with(options);
        sb.sh("echo found > hidden");
        sb.verb(verb).ok();
        assert_eq!(t.cat(&quarantine(&sb), "hidden"), "found\n", "{options}, {verb}");
        sb.verb("quarantine --release").ok();
        sb.verb("start").ok();
        assert_eq!(sb.sh("cat hidden"), "found\n");
    }
}

fn a_quarantine_goes_on_after_a_crash(t: &World) {
    let sb = t.sandbox_with("--history manual");
    sb.sh("echo found > file; sync");
    // With its guest stopped, the supervisor gets no further than the marker.
    let (supervisor, guest) = (sb.supervisor(), sb.guest_process());
    guest.signal(rustix::process::Signal::STOP);
    let client = sb.verb("quarantine --reason suspect").spawn();
    eventually("it is marked", || sb.info().quarantine.is_some());
    drop(client);
    supervisor.signal(rustix::process::Signal::KILL);
    eventually("it is dead", || !supervisor.is_alive() && !guest.is_alive());

    sb.verb("start").fails(Code::Quarantined, "suspect");
    let info = sb.reaches(State::Stopped);
    assert_eq!(t.cat(&info.quarantine.unwrap().evidence.unwrap(), "file"), "found\n");
}

fn a_run_that_would_be_removed_is_kept(t: &World) {
    let name = t.name();
    let script = "mkdir /work; echo found > /work/file; echo ready; sleep 600";
    let mut run = t.run(["--rm", "--name", &name], BUSYBOX, ["sh", "-c", script]).spawn();
    run.expect("ready");
    let evidence = quarantine(&t.named(&name));
    assert_ne!(run.wait().status, 0);
    assert_eq!((t.named(&name).info().head, t.cat(&name, "file")), (evidence, "found\n".into()));
}

fn a_suspended_sandbox_is_not_woken_and_memory_can_be_studied_after_the_release(t: &World) {
    for verb in ["inspect", "suspend"] {
        let sb = t.sandbox();
        sb.sh("echo kept > /run/note; sleep 600 &");
        sb.verb(verb).ok();
        quarantine(&sb);
        let head = sb.verb("quarantine --release").data::<SandboxInfo>().head;
        assert_eq!(t.fork(&head, "--net none").sh("cat /run/note; pidof sleep | wc -l"), "kept\n1\n");
    }
}

fn it_needs_a_reason_and_a_release_needs_a_quarantine(t: &World) {
    let sb = t.sandbox();
    sb.verb("quarantine").run().exits(2);
    sb.verb("quarantine").args(["--reason", " "]).fails(Code::InvalidArgument, "reason");
    sb.verb("quarantine --release").fails(Code::InvalidState, "not in quarantine");
    assert_eq!(sb.info().state, State::Running);
}
