//! Images that are files on the host.

use marcot_api::{ImageConfig, ImageLoad};

use super::*;

fn on(mut entry: Descriptor, os: &str, architecture: &str, variant: Option<&str>) -> Descriptor {
    entry.platform = Some(Platform {
        os: os.into(),
        architecture: architecture.into(),
        variant: variant.map(String::from),
    });
    entry
}

fn load(world: &World, source: &str, name: Option<&str>) -> Result<Vec<Vec<String>>> {
    let loaded = world.images.load(&ImageLoad { source: source.into(), name: name.map(String::from) })?;
    Ok(loaded.images.into_iter().map(|image| image.names).collect())
}

#[test]
fn busybox_has_applets_users_and_a_shell_and_is_made_once() {
    let world = World::new();
    let image = world.ensure("builtin:busybox");
    for applet in ["bin/sh", "bin/env", "usr/bin/env"] {
        assert_eq!(world.store.resolve(image.tree, applet.as_bytes(), true).unwrap(), b"bin/busybox");
    }
    assert!(["root", "home", "var", "usr/lib"].iter().all(|dir| world.entry(image.tree, dir).is_dir()));
    assert_eq!(world.entry(image.tree, "tmp").meta.mode, 0o1777);
    assert!(matches!(world.entry(image.tree, "etc/passwd").kind, Kind::File(_)));
    assert!(image.config.cmd == ["sh"] && image.config.env[0].starts_with("PATH="));
    assert_eq!(World::new().ensure("builtin:busybox").object, image.object);
    assert_eq!(
        (world.ensure("builtin:busybox").object, world.names()),
        (image.object, vec![vec!["builtin:busybox".into()]])
    );
}

#[test]
fn a_missing_or_dynamic_busybox_names_the_package() {
    let world = World::new();
    for (program, words) in [("/bin/ls".into(), "not statically linked"), (world.path("none"), "no busybox")]
    {
        world.set("MARCOT_BUSYBOX", program);
        let error = assert_fails(world.try_ensure("builtin:busybox"), Code::MissingDependency, words);
        assert!(error.hint.unwrap().contains("busybox-static"));
    }
}

#[test]
fn a_root_tar_may_be_compressed_and_is_read_again_only_when_it_changes() {
    let world = World::new();
    let tar = Tar::of(&["a=1", ".wh.literal=2"]);
    let image = world.rootfs(&tar).unwrap();
    assert_eq!(world.outline(image.tree), [".wh.literal=2", "a=1"]);
    let two_members = [gzip(&tar[..700]), gzip(&tar[700..])].concat();
    for packed in [gzip(&tar), two_members, zstd(&tar), xz(&tar)] {
        assert_eq!(world.rootfs(&packed).unwrap().id, image.id);
    }
    let form = format!("rootfs:{}", world.write("root.tar", &tar));
    world.ensure(&form);
    world.tasks();
    assert_eq!((world.ensure(&form).id, world.tasks()), (image.id, vec![]));
    let modified = fs::metadata(world.path("root.tar")).unwrap().modified().unwrap();
    world.write("root.tar", Tar::of(&["a=9", ".wh.literal=2"]));
    fs::File::open(world.path("root.tar")).unwrap().set_modified(modified).unwrap();
    assert_eq!(world.outline(world.ensure(&form).tree)[1], "a=9");
}

#[test]
fn a_root_directory_is_read_again_only_when_something_in_it_changes() {
    let world = World::new();
    world.sh("mkdir -p root/a/b; cd root; echo 1 > a/b/f; ln a/b/f g; ln -s / out; mkfifo p; truncate -s 1T big; echo x >> big");
    rustix::fs::setxattr(world.path("root/g"), "user.k", b"v", rustix::fs::XattrFlags::empty()).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(world.path("root/socket")).unwrap();
    let form = format!("rootfs:{}/", world.path("root"));
    let tree = world.ensure(&form).tree;
    let totals = world.store.totals(tree).unwrap();
    assert!(totals.entries == 7 && totals.bytes < 1 << 20, "{totals:?}");
    assert!(world.entry(tree, "g") == world.entry(tree, "a/b/f") && world.entry(tree, "g").link.is_some());
    assert_eq!(world.entry(tree, "g").meta.xattrs[&marcot_store::ByteString::from("user.k")], b"v");
    world.tasks();
    assert_eq!((world.ensure(&form).tree, world.tasks()), (tree, vec![]));
    world.sh("chmod 600 root/a/b/f");
    assert_eq!(world.entry(world.ensure(&form).tree, "g").meta.mode, 0o600);
}

#[test]
fn marcots_home_inside_a_root_directory_is_left_out() {
    let world = World::new();
    world.write("a", "1");
    assert_eq!(world.outline(world.ensure(&format!("rootfs:{}", world.path(""))).tree), ["a=1", "my home/"]);
}

#[test]
fn a_bad_root_is_an_error_with_a_remedy_and_no_image() {
    let world = World::new();
    let tar = Tar::new().add("a", EntryType::Regular, &noise(1, 3 << 20), |_| ()).line("b=").finish();
    let mut flipped = gzip(&tar);
    flipped[1 << 20] ^= 1;
    let half = |bytes: Vec<u8>| bytes[..bytes.len() / 2].to_vec();
    for (bytes, words) in [
        (half(tar.clone()), "cut off"),
        (tar[..512 + (3 << 20)].to_vec(), "cut off"),
        (Vec::new(), "cut off"),
        (half(gzip(&tar)), "cut off"),
        (half(zstd(&tar)), "cut off"),
        (half(xz(&tar[..20_000])), "cut off"),
        (flipped, "damaged"),
        (noise(2, 40 << 20), "no tar"),
    ] {
        assert!(assert_fails(world.rootfs(&bytes), Code::Corrupt, words).hint.is_some());
    }
    assert_fails(world.rootfs(b"BZh91AY&SY"), Code::Unsupported, "bzip2");
    assert_fails(
        world.try_ensure(&format!("rootfs:{}", world.path("none"))),
        Code::NotFound,
        "does not exist",
    );
    assert_eq!(world.names().len(), 0);
}

#[test]
fn a_store_that_takes_no_more_stops_the_import_with_its_own_error() {
    let world = World::new();
    let tar = (0..40)
        .fold(Tar::new(), |tar, n| tar.add(n.to_string(), EntryType::Regular, &noise(n, 1 << 20), |_| ()));
    let form = format!("rootfs:{}", world.write("big.tar", tar.finish()));
    let batch = world.store.begin().unwrap();
    batch.limit(2 << 20);
    assert_fails(world.images.ensure(&batch, &form, Pull::Missing), Code::LimitExceeded, "more than");
    assert_eq!(world.names().len(), 0);
}

#[test]
fn the_run_configuration_is_read_and_can_be_replaced() {
    let world = World::new();
    let run = json!({
        "Entrypoint": ["/app", "-v"], "Cmd": "serve", "Env": ["A=b=c"], "User": "app:staff", "WorkingDir": "/srv",
        "StopSignal": "SIGQUIT", "Labels": null, "ExposedPorts": { "80/tcp": {} },
    });
    let mut blobs = Blobs::default();
    let top = blobs.image(
        &[Tar::of(&["app=static", "etc/resolv.conf->../run/none"])],
        gzip,
        json!({ "config": run }),
    );
    let image = world.ensure(&blobs.layout(&world, "app", &[top]));
    let expected = json!({
        "entrypoint": ["/app", "-v"], "cmd": ["serve"], "env": ["A=b=c"], "user": "app:staff", "workdir": "/srv",
        "stop_signal": "SIGQUIT", "labels": {},
    });
    assert_eq!(json!(image.config), expected);
    assert_eq!(world.outline(image.tree), ["app=static", "etc/", "etc/resolv.conf->../run/none"]);

    let batch = world.store.begin().unwrap();
    let config = ImageConfig { user: None, cmd: vec!["other".into()], ..image.config.clone() };
    let derived = Image::load(&batch, image.derive(&batch, &config).unwrap().object).unwrap();
    assert_eq!((&derived.config, derived.tree), (&config, image.tree));
    assert!(String::from_utf8(derived.json).unwrap().contains("80/tcp"));
    assert_eq!(image.derive(&batch, &image.config).unwrap().object, image.object);
}

#[test]
fn a_known_layer_is_not_read_again_on_another_parent_or_in_another_compression() {
    let world = World::new();
    let shared = Tar::of(&["bin/tool=1"]);
    let mut blobs = Blobs::default();
    let first =
        tagged(blobs.image(&[shared.clone(), Tar::of(&[]), shared.clone()], gzip, json!({})), "first");
    let second =
        tagged(blobs.image(&[Tar::of(&["usr/", "bin->usr"]), shared.clone()], zstd, json!({})), "second");
    blobs.0.remove(&Digest::of(&zstd(&shared)));
    let form = blobs.layout(&world, "with:colon", &[first, second]);
    world.ensure(&format!("{form}:first"));
    assert_eq!(world.tasks().len(), 2);
    assert_eq!(
        world.outline(world.ensure(&format!("{form}:second")).tree),
        ["bin->usr", "usr/", "usr/tool=1"]
    );
    assert_eq!(world.tasks().len(), 1);

    assert!(
        assert_fails(world.try_ensure(&form), Code::Ambiguous, "2 images")
            .hint
            .unwrap()
            .contains("first, second")
    );
    assert_fails(world.try_ensure(&format!("{form}:third")), Code::NotFound, "third");
    world.sh("rm -r with:colon/blobs");
    world.ensure(&format!("{form}:first"));
}

#[test]
fn this_platforms_image_is_found_in_nested_indexes_among_attestations() {
    let world = World::new();
    let mut blobs = Blobs::default();
    let mut image = |line, fields| blobs.image(&[Tar::of(&[line])], gzip, fields);
    let foreign = image("which=foreign", json!({ "architecture": "mips" }));
    let mut attestation = image("which=attestation", json!({}));
    attestation.annotations.insert("vnd.docker.reference.type".into(), "attestation-manifest".into());
    let entries = [
        attestation.clone(),
        on(image("which=unknown", json!({})), "unknown", "unknown", None),
        on(foreign.clone(), "linux", "mips", None),
        on(image("which=windows", json!({})), "windows", Platform::host(), None),
        on(image("which=demanding", json!({})), "linux", Platform::host(), Some("v9")),
        on(image("which=right", json!({})), "linux", Platform::host(), None),
    ];
    let inner = blobs.index(&entries);
    let outer = blobs.index(&[foreign.clone(), inner]);
    assert_eq!(
        world.outline(world.ensure(&blobs.layout(&world, "nested", &[attestation, outer])).tree),
        ["which=right"]
    );

    let others = blobs.index(&entries[..4]);
    let error = assert_fails(
        world.try_ensure(&blobs.layout(&world, "others", &[others])),
        Code::Unsupported,
        "platform",
    );
    assert!(error.message.contains("only linux/mips, windows/"), "{error}");
    assert_fails(
        world.try_ensure(&blobs.layout(&world, "lone", &[foreign])),
        Code::Unsupported,
        "linux/mips",
    );
}

#[test]
fn a_layout_that_does_not_match_its_digests_is_refused() {
    let layer = Tar::of(&["a=1"]);
    let mut blobs = Blobs::default();
    let top = blobs.image(std::slice::from_ref(&layer), gzip, json!({}));
    for digest in blobs.0.keys() {
        let (world, mut swapped, mut lacking) = (World::new(), blobs.clone(), blobs.clone());
        swapped.0.insert(*digest, gzip(&Tar::of(&["a=2"])));
        lacking.0.remove(digest);
        for (name, blobs) in [("swapped", swapped), ("lacking", lacking)] {
            assert_fails(
                world.try_ensure(&blobs.layout(&world, name, std::slice::from_ref(&top))),
                Code::Corrupt,
                &digest.short(),
            );
        }
        assert_eq!(world.names().len(), 0);
    }
    // A layer that claims another's diff_id must not come to stand for it.
    let world = World::new();
    let liar =
        blobs.image(&[Tar::of(&["a=2"])], gzip, json!({ "rootfs": { "diff_ids": [Digest::of(&layer)] } }));
    assert_fails(world.try_ensure(&blobs.layout(&world, "liar", &[liar])), Code::Corrupt, "digest");
    assert_eq!(world.outline(world.stack(&[layer]).unwrap().tree), ["a=1"]);
}

#[test]
fn archives_by_skopeo_are_read_plain_compressed_or_from_a_pipe_and_only_once() {
    let world = World::new();
    let mut blobs = Blobs::default();
    let top = blobs.image(&[Tar::of(&["a=1", "b=1"]), Tar::of(&[".wh.a="])], gzip, json!({}));
    let source = blobs.layout(&world, "source", &[top]);
    world.sh(&format!("skopeo copy -q {source} docker-archive:docker.tar:team/app:v1; skopeo copy -q {source} oci-archive:oci.tar:v2
                       gzip -k docker.tar; head -c 2000 docker.tar > cut.tar; mkfifo pipe"));
    for (format, name) in [
        ("docker", "docker.tar"),
        ("docker", "docker.tar.gz:team/app:v1"),
        ("oci", "oci.tar"),
        ("oci", "oci.tar:v2"),
    ] {
        let other = World::new();
        assert_eq!(
            other.outline(other.ensure(&format!("{format}-archive:{}", world.path(name))).tree),
            ["b=1"]
        );
    }
    assert_eq!(load(&world, &world.path("docker.tar.gz"), None).unwrap(), [["team/app:v1"]]);
    world.tasks();
    assert_eq!(
        load(&world, &world.path("docker.tar.gz"), Some("mine")).unwrap(),
        [["mine:latest", "team/app:v1"]]
    );
    assert_eq!(world.tasks().len(), 0);
    let other = World::new();
    std::thread::scope(|scope| {
        scope.spawn(|| world.sh("cat docker.tar > pipe"));
        assert_eq!(load(&other, &world.path("pipe"), None).unwrap(), [["team/app:v1"]]);
    });
    let place = format!("oci-archive:{}", world.path("oci.tar"));
    assert_eq!(load(&World::new(), &world.path("oci.tar"), None).unwrap(), [[place]]);
    assert_fails(load(&world, &world.path("cut.tar"), None), Code::Corrupt, "cut off");
    let error = assert_fails(
        load(&world, &world.write("flat.tar", Tar::of(&["a="])), None),
        Code::InvalidArgument,
        "index.json",
    );
    assert!(error.hint.unwrap().contains("rootfs:"));
}
