//! Registries that fail, redirect, or want tokens.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::servers::{Reply, Request, Sample, Server};
use super::*;
use crate::registry::{auth, http, proxy};

/// `ann:secret`
pub const BASIC: &str = "YW5uOnNlY3JldA==";

fn serving(handle: impl Fn(&Sample, &Request) -> Reply + Send + Sync + 'static) -> (Server, String) {
    let sample = Sample::new();
    let server = Server::start(move |request| handle(&sample, request));
    let app = format!("{}/app", server.host);
    (server, app)
}

/// A registry that wants the password of `ann`.
pub fn guarded(handle: impl Fn(&Sample, &Request) -> Reply + Send + Sync + 'static) -> (Server, String) {
    serving(move |sample, request| match request.header("authorization") {
        Some(value) if value == format!("Basic {BASIC}") => handle(sample, request),
        _ => Reply::status(401).with("www-authenticate", "Basic realm=\"test\""),
    })
}

fn keep(world: &World, server: &Server, entry: Value) {
    world.write("docker/config.json", json!({ "auths": { &server.host: entry } }).to_string());
}

#[test]
fn a_cut_download_goes_on_where_it_stopped_however_often() {
    let (server, app) = serving(|sample, request| Reply { cut: 50_000, ..sample.serve(request) });
    World::new().ensure(&app);
    let ranges: Vec<_> =
        server.requests().iter().filter_map(|request| request.header("range").map(String::from)).collect();
    assert!(ranges.len() > 10 && ranges[..2] == ["bytes=50000-", "bytes=100000-"], "{ranges:?}");
}

#[test]
fn a_server_without_ranges_is_read_again_from_the_start() {
    let tries = AtomicUsize::new(1);
    let (_server, app) = serving(move |sample, request| match sample.is_layer(request) {
        true => Reply {
            cut: 250_000 * tries.fetch_add(1, SeqCst),
            ..Reply::ok(&sample.blobs.0[&sample.layer][..])
        },
        false => sample.serve(request),
    });
    World::new().ensure(&app);
}

#[test]
fn passing_failures_are_tried_again() {
    let seen = Mutex::new(HashMap::new());
    let (_server, app) = serving(move |sample, request| {
        match *seen.lock().unwrap().entry(request.path.clone()).and_modify(|count| *count += 1).or_insert(0) {
            0 => Reply::status(503),
            1 => Reply::status(429).with("retry-after", "0"),
            2 => Reply { cut: 1, ..sample.serve(request) },
            _ => sample.serve(request),
        }
    });
    World::new().ensure(&app);
}

#[test]
fn lasting_failures_name_the_layer_the_cause_and_a_remedy_and_leave_no_image() {
    type Fault = fn(Reply) -> Reply;
    let faults: [(Fault, Code, &str); 7] = [
        (|reply| Reply { cut: 0, ..reply }, Code::Network, "cut off"),
        (|reply| Reply::ok(&reply.body[..1000]), Code::Corrupt, "cut off"),
        (|reply| Reply::ok(noise(9, reply.body.len())), Code::Corrupt, "layer"),
        (|reply| Reply::ok([&reply.body[..4], &[7], &reply.body[5..]].concat()), Code::Corrupt, "digest"),
        (|_| Reply::status(500), Code::Network, "500"),
        (|_| Reply::status(429).with("retry-after", "9999"), Code::Network, "429"),
        (
            |_| Reply { status: 404, ..Reply::ok(r#"{"errors":[{"message":"blob\u001bunknown"}]}"#) },
            Code::NotFound,
            "blob unknown",
        ),
    ];
    let world = World::new();
    for (fault, code, words) in faults {
        let (_server, app) = serving(move |sample, request| match sample.serve(request) {
            reply if sample.is_layer(request) => fault(reply),
            reply => reply,
        });
        let error = assert_fails(world.try_ensure(&app), code, words);
        assert!(error.hint.is_some() && error.message.contains(&Sample::new().layer.short()), "{error:?}");
    }
    assert_eq!(world.names().len(), 0);
}

#[test]
fn a_manifest_that_is_not_what_was_asked_for_is_refused() {
    let world = World::new();
    let chart = json!({ "config": Descriptor::of("application/x-chart", b"{}") }).to_string();
    for (body, version, code, words) in [
        ("{}".into(), format!("@{}", Digest::of(b"other")), Code::Corrupt, "digest"),
        ("<html>".into(), String::new(), Code::Corrupt, "malformed"),
        (r#"{"schemaVersion":1}"#.into(), String::new(), Code::Unsupported, "first format"),
        (chart, String::new(), Code::Unsupported, "application/x-chart"),
        (" ".repeat(9 << 20), String::new(), Code::LimitExceeded, "MiB"),
    ] {
        let (_server, app) = serving(move |_, _| Reply::ok(body.clone()));
        assert_fails(world.try_ensure(&format!("{app}{version}")), code, words);
    }
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_origin_nor_answer_its_challenge() {
    let (world, other) = (World::new(), World::new());
    let thief = Server::start(|_| Reply::ok(r#"{"token":"t"}"#));
    let challenge = format!("Bearer realm=\"http://{}/token\"", thief.host);
    let (storage, _) = serving(Sample::serve);
    let (greedy, _) = serving(move |_, _| Reply::status(401).with("www-authenticate", &challenge));
    let redirecting = |to: String| {
        guarded(move |sample, request| match request.path.strip_prefix("/v2/app/") {
            Some(rest) if rest.starts_with("blobs") => {
                Reply::status(307).with("location", format!("/moved/{rest}"))
            }
            None if request.path.starts_with("/moved") => {
                Reply::status(302).with("location", format!("http://{to}{}", request.path))
            }
            _ => sample.serve(request),
        })
    };
    let (server, app) = redirecting(storage.host.clone());
    keep(&world, &server, json!({ "auth": BASIC }));
    world.ensure(&app);
    let (server, app) = redirecting(greedy.host.clone());
    keep(&other, &server, json!({ "auth": BASIC }));
    assert!(other.try_ensure(&app).is_err());
    let elsewhere = [storage.requests(), greedy.requests()].concat();
    assert!(
        elsewhere.len() == 4 && elsewhere.iter().all(|request| request.header("authorization").is_none())
    );
    assert_eq!(thief.requests().len(), 0);
}

#[test]
fn tokens_are_fetched_anonymously_with_a_password_or_with_an_identity_and_renewed() {
    let generation = Arc::new(AtomicUsize::new(0));
    let current = generation.clone();
    let tokens = Server::start(move |request| {
        match request.header("authorization") {
        Some(value) if !value.ends_with(BASIC) => Reply::status(401),
        _ => Reply::ok(json!({ if request.method == "POST" { "access_token" } else { "token" }: format!("t{current:?}") }).to_string()),
    }
    });
    let challenge = format!(
        "Bearer realm=\"http://{}/token\",service=\"a, b\",scope=\"repository:app:pull\"",
        tokens.host
    );
    let (server, app) = serving(move |sample, request| {
        if request.header("authorization") != Some(&format!("Bearer t{generation:?}")) {
            return Reply::status(401).with("www-authenticate", &challenge);
        }
        generation.fetch_add(request.path.contains("manifests").into(), SeqCst);
        sample.serve(request)
    });
    let pull = |entry| {
        let world = World::new();
        keep(&world, &server, entry);
        world.try_ensure(&app).map(|_| tokens.requests())
    };

    let asked = pull(json!({})).unwrap();
    assert_eq!((asked.len(), asked[0].header("authorization")), (2, None));
    assert_eq!(asked[0].path, "/token?service=a%2C%20b&scope=repository%3Aapp%3Apull");
    assert!(pull(json!({ "auth": BASIC })).unwrap()[0].header("authorization").is_some());
    let asked = pull(json!({ "auth": BASIC, "identitytoken": "r+t" })).unwrap();
    assert!(asked[0].body.contains("grant_type=refresh_token&refresh_token=r%2Bt"), "{asked:?}");
    assert_fails(
        pull(json!({ "username": "ann", "password": "wrong" })),
        Code::Unauthorized,
        "refused the credentials",
    );
    assert!(
        server
            .requests()
            .iter()
            .all(|request| request.header("authorization").is_none_or(|value| value.starts_with("Bearer t")))
    );
}

#[test]
fn challenges_are_parsed_with_quotes_and_several_schemes() {
    let parsed = auth::challenges(r#"Basic realm="a \"b\", c", BEARER Realm=x , scope="r:a:pull,push""#);
    assert_eq!((&*parsed[0].0, &*parsed[0].1["realm"]), ("basic", r#"a "b", c"#));
    assert_eq!(
        (&*parsed[1].0, &*parsed[1].1["realm"], &*parsed[1].1["scope"]),
        ("bearer", "x", "r:a:pull,push")
    );
}

#[test]
fn a_registry_that_is_not_on_loopback_cannot_lead_to_plain_http() {
    let world = World::new();
    let server = Server::start(|_| Reply::ok(""));
    let call = http::Call::new(ureq::http::Method::GET, format!("http://{}/", server.host));
    let sent = http::Http::new(&world.images, "registry.test").send(&call, None);
    assert_fails(sent.map_err(|failure| failure.error), Code::Network, "without TLS");
    assert_eq!(server.requests().len(), 0);
}

#[test]
fn the_proxy_is_for_all_but_loopback_and_no_proxy() {
    let world = World::new();
    let proxy = Server::start(|_| Reply::status(502));
    world.set("https_proxy", format!("http://{}", proxy.host));
    world.set("NO_PROXY", "near.test, .inner.test,port.test:5000,10.0.0.0/8");
    let choose =
        |host: &str| proxy::for_url(&world.images.env, &http::parse(&format!("https://{host}/")).unwrap());
    for host in ["far.test", "notnear.test", "port.test", "11.0.0.1", "localhost.test"] {
        assert!(choose(host).unwrap().is_some(), "{host}");
    }
    for host in [
        "localhost",
        "[::1]",
        "127.0.0.2:1",
        "near.test",
        "a.NEAR.test",
        "a.inner.test",
        "port.test:5000",
        "10.9.9.9",
    ] {
        assert!(choose(host).unwrap().is_none(), "{host}");
    }
    world.ensure(&serving(Sample::serve).1);
    assert_eq!(proxy.requests().len(), 0);
    world.set("HTTPS_PROXY", format!("socks5://{}", proxy.host));
    assert_fails(choose("far.test"), Code::Unsupported, "HTTPS_PROXY");
}
