//! The command line's own contract, and the verbs that concern the host.

use serde_json::Value;

use crate::harness::*;

cases! {
    [HOST]
        json_goes_before_or_after_the_verb_and_is_one_object,
        an_error_goes_to_stderr_with_its_hint,
        every_verb_names_a_missing_sandbox,
        wrong_usage_has_its_own_status,
        bad_options_are_refused_by_name_and_make_nothing,
        the_manifest_has_every_verb_error_code_and_schema,
        completions_are_made_for_each_shell;
    [VM] doctor_passes_here_and_gives_the_fix_for_a_missing_qemu, a_missing_qemu_is_named_and_nothing_weaker_is_used;
    [BACKENDS] exec_json_has_the_promised_fields, perf_measures_each_phase_and_leaves_no_sandbox;
}

fn json_goes_before_or_after_the_verb_and_is_one_object(t: &World) {
    for words in ["--json ls --label none", "ls --label none --json"] {
        let object: Value = serde_json::from_str(&t.marcot(words).ok()).unwrap();
        assert_eq!(object, serde_json::json!({"ok": true, "data": {"sandboxes": []}}));
    }
    let object: Value =
        serde_json::from_slice(&t.marcot("inspect nobody --json").run().exits(1).stdout).unwrap();
    assert_eq!((&object["ok"], &object["error"]["code"]), (&false.into(), &"not_found".into()));
    assert!(object["error"]["message"].is_string() && object["error"]["hint"].is_string());
}

fn exec_json_has_the_promised_fields(t: &World) {
    let sb = t.sandbox();
    let data: Value = sb.exec("", "echo out; echo err >&2; exit 3").json().run().exits(3).reply().unwrap();
    let fields =
        ["exit_code", "stdout", "stderr", "timed_out", "truncated", "node"].map(|field| data[field].clone());
    assert_eq!(Value::from(fields), serde_json::json!([3, "out\n", "err\n", false, false, sb.info().head]));
    assert_eq!(t.run("", BUSYBOX, "echo hi").data::<Value>()["stdout"], "hi\n");
}

fn an_error_goes_to_stderr_with_its_hint(t: &World) {
    let output = t.marcot("inspect nobody").run().exits(1);
    assert_eq!(output.text(), "");
    assert_has!(output.stderr, "nobody", "hint: ");
}

fn every_verb_names_a_missing_sandbox(t: &World) {
    let verbs = "start stop kill restart pause resume wait inspect logs stats events rm jobs log undo";
    let more = [
        "signal nobody job TERM",
        "checkout nobody node",
        "fs ls nobody:/",
        "cp nobody:/a b",
        "update nobody -e A=b",
    ];
    for words in verbs.split(' ').map(|verb| format!("{verb} nobody")).chain(more.map(String::from)) {
        t.marcot(words).json().run().exits(1).failed(Code::NotFound, "nobody");
    }
    for words in ["exec nobody true", "shell nobody"] {
        assert_has!(t.marcot(words).run().exits(125).stderr, "nobody");
    }
}

fn wrong_usage_has_its_own_status(t: &World) {
    for words in ["no-such-verb", "ls --no-such-flag", "inspect", "create --memory lots builtin:busybox"] {
        assert_eq!(t.marcot(words).run().exits(2).text(), "");
        t.marcot(words).json().run().exits(2).failed(Code::InvalidArgument, "");
    }
    t.marcot("exec --no-such-flag box true").run().exits(125);
    assert_has!(t.marcot("--help").ok(), "exec", "undo");
    assert_has!(t.marcot("--version").ok(), env!("CARGO_PKG_VERSION"));
}

fn bad_options_are_refused_by_name_and_make_nothing(t: &World) {
    let create = |options: &str| t.marcot(format!("create --label {} {options} {BUSYBOX}", t.label()));
    for (options, named) in [
        ("--name ../up", "../up"),
        ("--name a:b", "a:b"),
        ("--cpus 0", "--cpus"),
        ("-w relative", "relative"),
        ("--ulimit files=1", "files"),
        ("--tmpfs nowhere", "nowhere"),
    ] {
        create(options).fails(Code::InvalidArgument, named);
    }
    create("--history machine").fails(Code::Unsupported, "--history machine");
    create("--env-file missing").fails(Code::NotFound, "missing");
    assert_eq!(t.sandboxes(), [""; 0]);
}

fn the_manifest_has_every_verb_error_code_and_schema(t: &World) {
    let manifest = t.marcot("manifest").ok();
    serde_json::from_str::<Value>(&manifest).unwrap();
    let verbs = "run create exec shell cp start stop kill restart pause resume wait inspect logs stats events update ls rm \
                 jobs attach signal log undo checkout image kernel doctor completion";
    for word in verbs.split(' ').chain(["not_found", "no_space", "busy", "exit_code", "capture_error"]) {
        assert!(manifest.contains(&format!("\"{word}\"")), "{word} is missing");
    }
    assert!(manifest.contains("idle-timeout") && !manifest.contains("__supervise"));
}

fn completions_are_made_for_each_shell(t: &World) {
    for shell in ["bash", "zsh", "fish"] {
        assert!(t.marcot(["completion", shell]).ok().contains("marcot"), "{shell}");
    }
    t.host("bash", "-n").input(t.marcot("completion bash").ok()).ok();
}

fn doctor_passes_here_and_gives_the_fix_for_a_missing_qemu(t: &World) {
    let checks = t.marcot("doctor").data::<Checks>().checks;
    assert!(checks.len() > 3 && checks.iter().all(|check| check.verdict != Verdict::Failed), "{checks:#?}");

    let report = t.marcot("doctor").env("MARCOT_QEMU", "qemu-absent").run().exits(1);
    assert_has!(report.text(), "qemu-system-x86", "install");
}

fn a_missing_qemu_is_named_and_nothing_weaker_is_used(t: &World) {
    let run = t.run("", BUSYBOX, "true").env("MARCOT_QEMU", "qemu-absent");
    let error = run.json().run().exits(125).failed(Code::MissingDependency, "qemu-absent");
    assert_has!(error.hint.unwrap(), "install");
    assert_eq!((error.started, t.sandboxes()), (Some(Started::No), vec![]));
}

fn perf_measures_each_phase_and_leaves_no_sandbox(t: &World) {
    let perf = |options: &str| t.marcot(format!("perf --label {} {options}", t.label()));
    let report: Value = perf("--rounds 2").data();
    assert_eq!(report["backend"], t.mode.backend().to_string());
    let figure = |list: &str, work: &str, phase: &str| {
        let found =
            report[list].as_array().unwrap().iter().find(|it| it["work"] == work && it["phase"] == phase);
        ["median", "p95"].map(|key| found.unwrap()[key].as_f64().unwrap())
    };
    for work in ["start", "exec", "checkpoint", "undo", "fork", "remove"] {
        let [median, p95] = figure("times", work, "total");
        assert!(0.0 < median && median <= p95, "{work} in {report}");
    }
    assert!(figure("times", "checkpoint", "node")[0] > 0.0 && figure("memory", "idle fork", "host")[0] > 1e5);

    perf("--history off").fails(Code::InvalidArgument, "--history off");
    perf("--user 1000").fails(Code::GuestFailed, "Permission denied");
    eventually("its sandboxes are gone", || t.sandboxes().is_empty());
}
