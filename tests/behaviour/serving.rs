//! `serve`: the socket, `--host`, and grants. HTTP itself is tested with other clients, in tests/clients.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::harness::*;

cases! {
    [BACKENDS]
        the_socket_runs_many_calls_at_once_and_is_binary_safe,
        a_killed_server_stops_no_sandbox_and_no_command;
    [NAMESPACE]
        the_socket_answers_bad_lines_and_goes_on,
        a_socket_client_that_leaves_takes_its_calls_along,
        the_clients_files_need_no_grant,
        nothing_of_the_host_is_had_without_its_grant,
        a_grant_gives_what_it_names,
        what_a_sandbox_has_is_not_had_by_entering_or_forking_it,
        a_registry_needs_grants_for_the_hosts_network_and_logins,
        a_caller_past_a_cap_or_limit_is_told_which,
        log_shows_a_guests_text_as_text;
    [HOST]
        a_token_is_made_once_and_always_needed,
        tls_is_verified,
        a_bad_place_to_listen_or_to_call_is_named;
}

struct Socket(BufReader<UnixStream>);

impl Socket {
    fn serve(t: &World) -> (Server, Socket) {
        (Server::start(t.marcot("serve --socket socket")), Socket::open(t))
    }

    fn open(t: &World) -> Socket {
        let stream = UnixStream::connect(t.dir.join("socket")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Socket(BufReader::new(stream))
    }

    fn send(&mut self, line: impl std::fmt::Display) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn next(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    /// The next reply, and the data and output that came for its call.
    fn reply(&mut self) -> (Value, Vec<u8>) {
        let mut events = Vec::<Value>::new();
        loop {
            let message = self.next();
            if message["ok"].is_boolean() {
                let own = events.iter().filter(|it| it["id"] == message["id"]);
                let data = own.flat_map(|it| untwin("", it["event"]["data_base64"].as_str())).collect();
                return (message, data);
            }
            events.push(message);
        }
    }
}

fn the_socket_runs_many_calls_at_once_and_is_binary_safe(t: &World) {
    let ((server, mut socket), sb) = (Socket::serve(t), t.sandbox());
    assert_eq!(t.dir.join("socket").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let exec = |id: Value, script: &str| {
        let command = json!({"argv": ["sh", "-c", script], "stdin": true});
        json!({"id": id, "op": "exec", "args": {"sandbox": sb.name, "command": command}})
    };
    socket.send(exec("first".into(), "cat > kept; cat kept"));
    socket.send(exec(2.into(), "echo second; exit 3"));
    let (reply, output) = socket.reply();
    assert_eq!(
        (&reply["id"], &reply["data"]["exit_code"], &*output),
        (&json!(2), &json!(3), &b"second\n"[..])
    );

    let bytes = noise(300_000);
    for input in [Input::Data { data: bytes.clone().into() }, Input::End] {
        socket.send(json!({"id": "first", "input": input}));
    }
    // As `nc -N` does.
    socket.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    let (reply, output) = socket.reply();
    assert!(output == bytes);
    assert!(
        t.marcot("cat").arg(format!("{}:/work/kept", reply["data"]["node"].as_str().unwrap())).run().stdout
            == bytes
    );
    assert_eq!(socket.0.read_line(&mut String::new()).unwrap(), 0);
    server.stop();
    assert!(!t.dir.join("socket").exists());
}

fn the_socket_answers_bad_lines_and_goes_on(t: &World) {
    let _server = Server::start(t.marcot("serve --socket socket --max-request 1k"));
    let (mut socket, sb) = (Socket::open(t), t.sandbox());
    let follow = json!({"id": 7, "op": "fs.watch", "args": {"at": {"sandbox": sb.name, "path": "."}}});
    socket.send(&follow);
    assert_eq!(socket.next(), json!({"id": 7, "event": {"type": "watching"}}));
    for (line, id, code, part) in [
        ("{".to_string(), json!(null), "invalid_argument", "cannot read"),
        (r#"{"id":1}"#.into(), json!(null), "invalid_argument", "exactly one"),
        (r#"{"id":1,"op":"fly"}"#.into(), json!(1), "not_found", "fly"),
        (r#"{"id":1,"op":"ls","args":{"all":3}}"#.into(), json!(1), "invalid_argument", "args.all"),
        ("x".repeat(100_000), json!(null), "limit_exceeded", "1 KiB"),
        (follow.to_string(), json!(null), "conflict", "7"),
        (r#"{"id":7,"cancel":true}"#.into(), json!(7), "interrupted", "cancelled"),
    ] {
        socket.send(line + "\r\n");
        let reply = socket.next();
        assert_eq!((&reply["id"], &reply["error"]["code"]), (&id, &json!(code)), "{reply}");
        assert_has!(reply["error"]["message"].as_str().unwrap(), part);
    }
    socket.send(json!({"id": 7, "op": "inspect", "args": {"sandbox": sb.name}}));
    assert_eq!(socket.next()["data"]["state"], "running");
}

fn a_socket_client_that_leaves_takes_its_calls_along(t: &World) {
    let (server, mut socket) = Socket::serve(t);
    let (name, command) = (t.name(), json!({"argv": ["sleep", "1000"]}));
    let args = json!({"create": {"image": BUSYBOX, "name": name}, "command": command, "remove": true});
    socket.send(json!({"op": "run", "args": args}));
    while socket.next()["event"]["type"] != "started" {}
    drop(socket);
    eventually("the sandbox of `run` is removed", || t.sandboxes().is_empty());

    t.marcot("serve --socket socket").fails(Code::AlreadyExists, "another program listens");
    drop(server);
    Socket::serve(t).0.stop();
}

fn a_killed_server_stops_no_sandbox_and_no_command(t: &World) {
    let (server, name) = (Server::start(t.serve("")), t.name());
    server.marcot(t, ["create", "--name", &name, BUSYBOX]).ok();
    let script = "echo before; until test -e /go; do sleep 0.1; done; echo after";
    let mut exec = server.marcot(t, ["exec", "--id", "job", &name, "--", "sh", "-c", script]).spawn();
    exec.expect("before");
    drop(server);
    assert_has!(exec.wait().exits(125).stderr, "lost the connection", "marcot attach");

    let server = Server::start(t.serve(""));
    server.marcot(t, ["exec", &name, "touch", "/go"]).ok();
    assert_eq!(server.marcot(t, ["attach", "--offset", "7", &name, "job"]).ok(), "after\n");
    server.stop();
    assert_eq!(t.named(&name).info().state, State::Running);
}

fn the_clients_files_need_no_grant(t: &World) {
    t.use_own_home("home");
    // Where the server runs, none of the relative paths below exists.
    t.host_sh("mkdir elsewhere");
    let (server, name) = (Server::start(t.serve("").within("elsewhere")), t.name());
    let marcot = |words: &str| server.marcot(t, words);
    Image::with_shell().file("note", 0o644, 0, b"mine").write(&t.dir.join("image"));
    marcot(&format!("create --name {name} oci:image")).ok();
    marcot(&format!("cp {name}:/note note")).ok();
    marcot(&format!("cp note {name}:/second")).ok();
    marcot(&format!("export {name} -o root.tar")).ok();
    marcot(&format!("commit {name} oci:image:v2")).ok();
    marcot(&format!("commit {name} tools:v1")).ok();
    marcot("image save tools:v1 -o saved.tar").ok();
    marcot("image rm tools:v1").ok();
    assert_eq!(marcot("image load saved.tar").ok(), "tools:v1\n");
    t.host_sh("mkdir root; tar -C root -xf root.tar");
    for image in ["rootfs:root.tar", "rootfs:root", "oci:image:v2", "docker-archive:saved.tar", "tools:v1"] {
        assert_eq!(marcot(&format!("run {image} cat /second")).ok(), "mine", "{image}");
    }
    t.write("root/second", "changed");
    assert_eq!(marcot("run rootfs:root cat /second").ok(), "changed");

    let head = t.named(&name).info().head;
    marcot(&format!("bundle create work.bundle {name}")).ok();
    marcot(&format!("rm -f --purge {name}")).ok();
    assert_eq!(marcot("bundle load work.bundle").data::<BundleInfo>().heads, [head]);
    marcot("bundle load note").fails(Code::Corrupt, "note");
    marcot("bundle load nothing").fails(Code::NotFound, "nothing");
    marcot("bundle create no.bundle nobody").fails(Code::NotFound, "nobody");
    assert_eq!(
        t.host_sh("ls -A elsewhere home/spool | grep -v :; ls -A | grep -c 'marcot-\\|no.b' || true"),
        "\n0\n"
    );
}

/// Posts a request as it is, with no client to take its paths for its own.
fn post(t: &World, server: &Server, operation: &str, args: Value) -> Result<Value> {
    let curl =
        t.host("curl", ["-s", "-H", &format!("Authorization: Bearer {TOKEN}"), "-d", &args.to_string()]);
    curl.arg(format!("{}/v1/{operation}", server.url)).run().reply()
}

#[track_caller]
fn wants(outcome: Result<Value>, grant: &str) {
    let error = outcome.expect_err(grant);
    assert_eq!(error.code, Code::PermissionDenied, "{error}");
    assert_has!(error.hint.unwrap(), format!("--grant {grant}`"));
}

fn nothing_of_the_host_is_had_without_its_grant(t: &World) {
    let (server, sb) = (Server::start(t.serve("")), t.sandbox());
    let path = t.dir.join("own").display().to_string();
    let (read, write) = (&*format!("path:{path}:ro"), &*format!("path:{path}"));
    for (options, grant) in [
        (json!({"mounts": [format!("{path}:/x")]}), write),
        (json!({"mounts": [format!("{path}:/x:ro")]}), read),
        (json!({"assets": {"a": path}}), read),
        (json!({"model": path}), read),
        (json!({"upstream_ca": [path]}), read),
        (json!({"secrets": ["K=env:MARCOT_TOKEN@a.invalid"]}), "secret:env:MARCOT_TOKEN@a.invalid"),
        (json!({"secret_files": [format!("k=helper:{path}")]}), &format!("secret:helper:{path}")),
        (json!({"allow": ["host"]}), "host-network"),
        (json!({"allow": ["192.168.0.0/16"]}), "host-network"),
        (json!({"ports": ["0:80"]}), "host-network"),
        (json!({"dns": ["127.0.0.1:9"]}), "host-network"),
        (json!({"proxy": "http://127.0.0.1:9"}), "host-network"),
    ] {
        let create = json!({"image": BUSYBOX, "name": sb.name, "replace": true, "options": options});
        wants(post(t, &server, "run", json!({"create": create})), grant);
        wants(post(t, &server, "create", create), grant);
        wants(post(t, &server, "fork", json!({"reference": sb.name, "options": options})), grant);
        wants(post(t, &server, "update", json!({"sandbox": sb.name, "options": options})), grant);
    }
    for form in ["rootfs", "oci", "oci-archive", "docker-archive"] {
        let image = format!("{form}:{path}");
        for (operation, args, grant) in [
            ("create", json!({"image": image}), read),
            ("image.pull", json!({"image": image}), read),
            ("image.load", json!({"source": image}), read),
            ("image.tag", json!({"image": image, "name": "x"}), read),
            ("image.push", json!({"image": image, "destination": "127.0.0.1:9/x"}), read),
            ("image.save", json!({"image": image, "destination": "-"}), read),
            ("image.save", json!({"image": BUSYBOX, "destination": image}), write),
            ("commit", json!({"reference": sb.name, "image": image}), write),
        ] {
            wants(post(t, &server, operation, args), grant);
        }
    }
    for (operation, args, grant) in [
        ("image.load", json!({"source": path}), read),
        ("image.save", json!({"image": BUSYBOX, "destination": path}), write),
        ("bundle.create", json!({"file": path, "all": true}), write),
        ("bundle.load", json!({"file": path}), read),
        ("bundle.load", json!({"file": "-", "trust_machine": true}), "admin"),
        ("kernel.install", json!({"source": {"from": "file", "path": path}}), "admin"),
        ("quarantine.release", json!({"sandbox": sb.name}), "admin"),
        ("logout", json!({"registry": "127.0.0.1:9"}), "registry-credentials"),
    ] {
        wants(post(t, &server, operation, args), grant);
    }
    assert!(!t.dir.join("own").exists());
    assert_eq!((t.sandboxes(), sb.log().len()), (vec![sb.name.clone()], 1));
}

fn a_grant_gives_what_it_names(t: &World) {
    t.host_sh("mkdir -p shared/below; echo hello > shared/file");
    let image = Image::with_shell().write(&t.dir.join("image"));
    let serve = t.serve(format!("--grant path:shared:ro --grant secret:env:KEY --default-image {image}"));
    let server = Server::start(serve.env("KEY", "value"));
    let run = |options: Value, script: &str| {
        let (create, command) =
            (json!({"image": image, "options": options}), json!({"argv": ["sh", "-c", script]}));
        post(t, &server, "run", json!({"create": create, "command": command, "output": {"collect": true}}))
    };
    let shared = t.dir.join("shared").display().to_string();
    let options = json!({"mounts": [format!("{shared}:/x:ro")], "secret_files": ["k=env:KEY"]});
    assert_eq!(run(options, "cat /x/file /run/secrets/k").unwrap()["stdout"], "hello\nvalue");
    wants(run(json!({"mounts": [format!("{shared}:/x")]}), ""), &format!("path:{shared}"));
    wants(run(json!({"mounts": [format!("{shared}/below:/x:ro")]}), ""), &format!("path:{shared}/below:ro"));
    wants(run(json!({"secret_files": ["k=env:PATH"]}), ""), "secret:env:PATH");
}

fn what_a_sandbox_has_is_not_had_by_entering_or_forking_it(t: &World) {
    let (server, sb) = (Server::start(t.serve("--backend vm")), t.sandbox());
    sb.sh("touch file");
    let (node, at) = (sb.info().head, json!({"sandbox": sb.name, "path": "file"}));
    for (operation, args) in [
        ("create", json!({"image": BUSYBOX, "options": {"backend": "namespace"}})),
        ("exec", json!({"sandbox": sb.name, "command": {"argv": ["true"]}})),
        ("fs.write", json!({"at": at})),
        ("connect", json!({"sandbox": sb.name, "port": 80})),
        ("fork", json!({"reference": sb.name})),
        ("fork", json!({"reference": node})),
        ("tournament", json!({"reference": node, "candidates": ["true"], "test": "true"})),
        ("bisect", json!({"reference": node, "test": "false"})),
    ] {
        wants(post(t, &server, operation, args), "namespace");
    }
    assert_eq!(post(t, &server, "log", json!({"reference": sb.name})).unwrap()["nodes"][0]["id"], node);

    let (server, sb) = (Server::start(t.serve("")), t.sandbox_with("--allow host:9"));
    wants(post(t, &server, "fork", json!({"reference": sb.info().head})), "host-network");
    let error = server.marcot(t, ["exec", &sb.name, "true"]).fails(Code::PermissionDenied, &sb.name);
    assert_eq!(error.started, Some(Started::No));
}

fn a_registry_needs_grants_for_the_hosts_network_and_logins(t: &World) {
    t.use_own_home("home");
    t.host_sh("htpasswd -Bbc users tester open-sesame");
    let storage = json!({"filesystem": {"rootdirectory": t.dir.join("registry")}});
    let auth = json!({"htpasswd": {"realm": "test", "path": t.dir.join("users")}});
    let config = json!({"version": 0.1, "storage": storage, "auth": auth, "http": {"addr": "127.0.0.1:0"}});
    t.write("registry.yml", config.to_string());
    let registry = t.host("docker-registry", "serve registry.yml").spawn();
    let address = || Some(registry.stderr().split_once("listening on ")?.1.split_once('"')?.0.to_owned());
    eventually("the registry listens", || address().is_some());
    let address = address().unwrap();
    let image = format!("{address}/app:v1");
    t.marcot(["login", "-u", "tester", "--password-stdin", &address]).input("open-sesame").ok();
    t.marcot(["image", "push", BUSYBOX, &image]).ok();

    let pull = |grants: &str, image: &str| {
        post(t, &Server::start(t.serve(grants)), "image.pull", json!({ "image": image }))
    };
    let asked = || registry.stdout().lines().count();
    let before = asked();
    wants(pull("--grant registry-credentials", &image), "host-network");
    wants(pull("", &image.replace("127.0.0.1", "localhost")), "host-network");
    assert!(!registry.stdout().lines().skip(before).any(|line| line.contains("GET")));
    assert_eq!(pull("--grant host-network", &image).unwrap_err().code, Code::Unauthorized);
    pull("--grant host-network --grant registry-credentials", &image).unwrap();
}

fn a_caller_past_a_cap_or_limit_is_told_which(t: &World) {
    t.use_own_home("home");
    let (server, sb) =
        (Server::start(t.serve("--max-request 300k --max-upload 1M --max-calls 1")), t.sandbox());
    let refused = |command: Cmd, option: &str| {
        assert_has!(command.fails(Code::LimitExceeded, "").hint.unwrap(), option);
    };
    t.write("home/config.toml", "max_sandboxes = 1");
    refused(server.marcot(t, ["create", BUSYBOX]), "config.toml");
    let file = format!("{sb}:/file");
    refused(server.marcot(t, ["fs", "write", &file]).input(noise(2 << 20)), "--max-upload");
    sb.sh("test ! -e /file");
    let word = "x".repeat(110_000);
    refused(server.marcot(t, ["exec", &sb.name, "echo", &word, &word, &word]), "--max-request");

    let mut first = server.marcot(t, ["exec", "-i", &sb.name, "sh", "-c", "echo running; cat"]).spawn();
    first.expect("running");
    refused(server.marcot(t, "ls"), "--max-calls");
    first.close_stdin();
    first.wait().exits(0);
    server.marcot(t, "ls").ok();
}

fn log_shows_a_guests_text_as_text(t: &World) {
    let sb = t.sandbox();
    let text = "\x1b]0;title\x07\x1b[2J\r\u{9b}\u{202e}";
    sb.argv("", ["touch", text]).ok();
    sb.verb("snapshot").args(["-m", text]).ok();
    for words in [format!("log {sb}"), format!("show {sb}~1"), format!("diff --name-status {sb}@base {sb}")] {
        let shown = t.marcot(words).env("NO_COLOR", "1").spawn_on_terminal().wait().exits(0).text();
        assert_has!(shown, "[2J");
        assert!(
            !shown.replace("\r\n", "").contains(|c: char| c != '\t' && c.is_control() || c == '\u{202e}'),
            "{shown:?}"
        );
    }
}

fn a_token_is_made_once_and_always_needed(t: &World) {
    t.use_own_home("home");
    let start = || Server::start(t.local_marcot("serve --listen 0"));
    let (server, token) = (start(), String::from_utf8(t.read("home/token")).unwrap());
    assert_eq!(t.dir.join("home/token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(server.url.starts_with("http://127.0.0.1:") && token.len() > 64);
    server.marcot(t, "ls").fails(Code::Unauthorized, "wrong");
    server.marcot(t, "ls").env("MARCOT_TOKEN", "").fails(Code::Unauthorized, "no token");
    assert!(!server.process.stderr().contains(token.trim()));
    server.stop();

    let server = start();
    t.local_marcot(["--host", &server.url, "ls"]).env("MARCOT_TOKEN", &token).ok();
    t.local_marcot(["ls", "--host", &server.url]).fails(Code::Unauthorized, "no token");
    t.write("home/token", "\n");
    t.local_marcot("serve --listen 0").fails(Code::InvalidArgument, "token");
}

fn tls_is_verified(t: &World) {
    t.host_sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE -out chain.pem",
    );
    t.serve("--tls-cert key.pem --tls-key key.pem").fails(Code::InvalidArgument, "no certificate");
    let server = Server::start(t.serve("--tls-cert chain.pem --tls-key key.pem"));
    assert!(server.url.starts_with("https://"));
    assert_has!(server.marcot(t, "ls").fails(Code::Network, "certificate").hint.unwrap(), "SSL_CERT_FILE");
    server.marcot(t, "ls").env("SSL_CERT_FILE", "chain.pem").ok();
    let curl =
        t.host("curl", "-s --cacert chain.pem -w %{http_version}").arg(format!("{}/health", server.url));
    assert_eq!(curl.ok(), r#"{"ok":true}2"#);
}

fn a_bad_place_to_listen_or_to_call_is_named(t: &World) {
    let server = Server::start(t.serve(""));
    let (url, address) = (server.url.clone(), server.url.trim_start_matches("http://").to_owned());
    t.marcot(["serve", "--listen", &address]).fails(Code::Io, &address);
    t.write("file", "kept");
    t.marcot("serve --socket file").fails(Code::AlreadyExists, "no socket");
    t.marcot("serve --listen 0 --grant everything").fails(Code::InvalidArgument, "host-network");
    assert_eq!(t.read("file"), b"kept");
    let long = format!("{0}/{0}", "d".repeat(100));
    t.host_sh(&format!("mkdir -p {long}"));
    Server::start(t.marcot(format!("serve --socket {long}/socket"))).stop();

    let exec = server.marcot(t, "exec box true");
    server.marcot(t, ["--host", &address, "ls"]).fails(Code::InvalidArgument, "http://HOST");
    server.stop();
    assert_eq!(exec.fails(Code::Network, &url).started, Some(Started::No));
}
