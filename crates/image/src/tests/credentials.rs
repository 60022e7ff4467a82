//! Docker's `config.json` and credential helpers.

use std::os::unix::fs::PermissionsExt;

use marcot_api::Logout;

use super::faults::{BASIC, guarded};
use super::registry::login;
use super::servers::Sample;
use super::*;
use crate::registry::credentials::DockerConfig;

fn read(world: &World, registry: &str) -> Result<Option<String>> {
    Ok(DockerConfig::read(&world.images.env)?.get(registry)?.and_then(|credentials| credentials.basic()))
}

fn saved(world: &World) -> Value {
    serde_json::from_slice(&fs::read(world.path("docker/config.json")).unwrap()).unwrap()
}

#[test]
fn a_file_is_read_as_editors_save_it() {
    let world = World::new();
    let text =
        format!("{{\n\t\"auths\": {{\"https://index.docker.io/v1/\": {{\"auth\": \"{BASIC}\"}}}}\n}}\n");
    let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let edited = [
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
        text.replace("auths", "Auths").replace("https://index.docker.io/v1/", "docker.io"),
        text.replace(BASIC, "YW5uOnNlY3JldAo="),
    ];
    for bytes in edited.map(String::into_bytes).into_iter().chain([wide]) {
        world.write("docker/config.json", bytes);
        assert_eq!(read(&world, "docker.io").unwrap().as_deref(), Some(BASIC));
        assert_eq!(read(&world, "other.test").unwrap(), None);
    }
    for empty in ["", "\r\n", "{}", r#"{"auths": null}"#] {
        world.write("docker/config.json", empty);
        assert_eq!(read(&world, "docker.io").unwrap(), None);
    }
    for broken in ["{", "[]", r#"{"auths": []}"#, &text.replace(BASIC, "ann:secret")] {
        world.write("docker/config.json", broken);
        assert!(
            !assert_fails(read(&world, "docker.io"), Code::InvalidArgument, "config.json")
                .message
                .contains("secret")
        );
    }
}

#[test]
fn login_and_logout_leave_the_rest_of_the_file_and_a_link_to_it() {
    let world = World::new();
    let (server, app) = guarded(Sample::serve);
    let mut config =
        json!({ "auths": { "other.test": { "auth": "eDp5" } }, "proxies": { "default": {} }, "n": 7 });
    let before = config.clone();
    world.write("dotfile", format!("\u{feff}{config}"));
    world.sh("mkdir docker; ln -s ../dotfile docker/config.json");
    assert_eq!(login(&world, &server.host, "secret").unwrap(), world.path("docker/config.json"));
    config["auths"][&server.host] = json!({ "auth": BASIC });
    assert_eq!(saved(&world), config);
    assert!(Path::new(&world.path("docker/config.json")).is_symlink());
    assert_eq!(fs::metadata(world.path("dotfile")).unwrap().permissions().mode() & 0o777, 0o600);
    world.ensure(&app);
    world.images.logout(&Logout { registry: Some(server.host.clone()) }).unwrap();
    assert_eq!(saved(&world), before);

    world.write("dotfile", "{ broken");
    assert_fails(login(&world, &server.host, "secret"), Code::InvalidArgument, "line 1");
    assert_eq!(fs::read(world.path("dotfile")).unwrap(), b"{ broken");
}

#[test]
fn a_helper_keeps_gives_and_erases_credentials() {
    let world = World::new();
    let (server, app) = guarded(Sample::serve);
    let script = r#"#!/bin/sh
        test $1 = store && exec cat > "$0.kept"
        test -e "$0.kept" || { echo credentials not found in native keychain; exit 1; }
        if test $1 = get; then cat "$0.kept"; else rm "$0.kept"; fi"#;
    world.write("script", script);
    world.sh("mkdir bin; install script bin/docker-credential-test");
    world.set("PATH", format!("{}:/usr/bin:/bin", world.path("bin")));
    world.write(
        "docker/config.json",
        json!({ "credsStore": "absent", "credHelpers": { &server.host: "test" } }).to_string(),
    );

    assert_fails(world.try_ensure(&app), Code::Unauthorized, "wants credentials");
    assert_eq!(login(&world, &server.host, "secret").unwrap(), "docker-credential-test");
    assert_eq!(saved(&world)["auths"], json!({ &server.host: {} }));
    world.ensure(&app);
    world.images.logout(&Logout { registry: Some(server.host.clone()) }).unwrap();
    assert_eq!(read(&world, &server.host).unwrap(), None);
    assert_fails(
        world.try_ensure(&guarded(Sample::serve).1),
        Code::MissingDependency,
        "docker-credential-absent",
    );
}
