//! Commits, saved images and exports, as other programs read them.

use marcot_api::{Commit, ImageConfig, ImageInfo, ImageSave};

use super::*;

/// An image, and its tree after every kind of change.
fn changed(world: &World) -> (Image, TreeId) {
    let files = [
        "gone=1",
        "kept=1",
        "dir/",
        "dir/old=1",
        "was-dir/",
        "was-dir/x=1",
        "was-file=1",
        "was-link->dir",
        "one=1",
        "two=>one",
        "tree/",
        "tree/x=1",
    ];
    let mut blobs = Blobs::default();
    let run = json!({ "config": { "Cmd": ["old"], "ExposedPorts": { "80/tcp": {} } }, "author": "ann" });
    let top = blobs.image(&[Tar::of(&files)], gzip, run);
    let base = world.ensure(&blobs.layout(world, "base", &[top]));
    let batch = world.store.begin().unwrap();
    let mut editor = Editor::new(&batch, Some(base.tree)).unwrap();
    let file = Entry::file(meta(0o600), batch.put_blob(b"new").unwrap());
    ["gone", "dir/old", "tree"].iter().for_each(|path| editor.remove(path.as_bytes()).unwrap());
    ["was-file", "was-link"].iter().for_each(|path| editor.dir(path.as_bytes(), meta(0o755)).unwrap());
    ["dir/new", "was-dir", "was-link/x", "two"]
        .iter()
        .for_each(|path| editor.set(path.as_bytes(), file.clone()).unwrap());
    editor.link(b"dir/kept", b"kept").unwrap();
    editor.set(b"holes", sparse(&batch, 3 << 20, &[(700, 10), (2 << 20, 600)]).unwrap()).unwrap();
    add_oddities(&batch, &mut editor).unwrap();
    let tree = editor.finish().unwrap();
    batch.commit(|catalog| catalog.pin("test", "tree", &[tree.0])).unwrap();
    (base, tree)
}

fn commit(world: &World, base: &Image, tree: TreeId, image: &str, squash: bool) -> Result<ImageInfo> {
    let config =
        ImageConfig { cmd: vec!["new".into()], user: Some("70000".into()), ..ImageConfig::default() };
    let request = Commit { image: image.into(), squash, message: Some("why".into()), ..Commit::default() };
    world.images.commit(&world.store.begin()?, base, tree, &config, &request)
}

fn save(world: &World, image: &str, destination: &str) -> Result<ImageInfo> {
    world.images.save(&ImageSave { image: image.into(), destination: destination.into() })
}

/// Compares a tree with what another program unpacked. Without root, that has no owners and no devices.
fn assert_unpacked(world: &World, source: &str, tree: TreeId, nanoseconds: bool) {
    let mut both =
        [world.ensure(&format!("rootfs:{}", world.path(source))).tree, tree].map(|tree| world.facts(tree));
    for facts in &mut both {
        facts.retain(|path, _| is_root() || !["odd/char", "odd/block"].contains(&path.as_str()));
        for Facts { meta, .. } in facts.values_mut() {
            if !is_root() {
                *meta = Meta { mode: meta.mode & 0o700, ..Meta::default() };
            } else if !nanoseconds {
                // A tar by podman has whole seconds, and no attribute but capabilities.
                meta.mtime.nanos = 0;
                meta.xattrs.retain(|name, _| name.starts_with(b"security."));
            }
        }
    }
    assert_same(&both[0], &both[1]);
}

#[test]
fn skopeo_umoci_and_a_fresh_store_see_a_commits_files_and_configuration() {
    for (squash, layers) in [(false, 2), (true, 1)] {
        let world = World::new();
        let (base, tree) = changed(&world);
        let form = format!("oci:{}:v1", world.path("new"));
        let info = commit(&world, &base, tree, &form, squash).unwrap();
        assert_eq!((info.layers.len(), info.layers[0] == base.diff_ids[0].to_string()), (layers, !squash));

        let config: Value = serde_json::from_slice(
            &world.sh("skopeo copy -q oci:new:v1 oci:copy:v1; skopeo inspect --config oci:copy:v1"),
        )
        .unwrap();
        assert_eq!(
            config["config"],
            json!({ "Cmd": ["new"], "User": "70000", "ExposedPorts": { "80/tcp": {} } })
        );
        assert_eq!(
            (&config["author"], &config["history"][layers - 1]["comment"]),
            (&json!("ann"), &json!("why"))
        );
        world.sh(&format!(
            "umoci raw unpack {} --image new:v1 out",
            if is_root() { "" } else { "--rootless" }
        ));
        assert_unpacked(&world, "out", tree, true);
        let fresh = World::new();
        let image = fresh.ensure(&form);
        assert_eq!(image.id, info.id);
        assert_same(&fresh.facts(image.tree), &world.facts(tree));
    }
}

#[test]
fn podman_loads_a_saved_commit_and_sees_its_files() {
    let world = World::new();
    let (base, tree) = changed(&world);
    let info = commit(&world, &base, tree, "team/app:v1", false).unwrap();
    save(&world, "team/app:v1", &world.path("app.tar")).unwrap();
    let id = world.sh(r#"p() { podman --root "$PWD/root" --runroot "$PWD/run" --tmpdir "$PWD/tmp" --storage-driver vfs \
            --storage-opt vfs.ignore_chown_errors=true --cgroup-manager cgroupfs --events-backend none "$@"; }
        # This ends the process that podman leaves behind for an ordinary user.
        trap 'p system migrate >&2' EXIT
        p load -q -i app.tar >&2; p create --pull never --network none --name c docker.io/team/app:v1 >&2; p export -o seen.tar c
        p image inspect --format '{{.Id}}' docker.io/team/app:v1; p rm c >&2; p rmi -a >&2
        skopeo inspect docker-archive:app.tar >&2; skopeo inspect oci-archive:app.tar:v1 >&2"#);
    assert_eq!(id.trim_ascii(), &info.id.as_bytes()[7..]);
    assert_unpacked(&world, "seen.tar", tree, false);
}

#[test]
fn a_layout_gains_and_replaces_tags_and_keeps_the_others() {
    let (world, fresh) = (World::new(), World::new());
    let [one, two] =
        ["a=1", "a=2"].map(|line| world.stack(&[Tar::of(&[line]), Tar::of(&[]), Tar::of(&[])]).unwrap().id);
    let layout = format!("oci:{}", world.path("out"));
    for (image, tag) in [(&one, ""), (&one, ":x"), (&two, ":x"), (&two, ":team/app:v1")] {
        save(&world, image, &format!("{layout}{tag}")).unwrap();
    }
    assert_eq!(world.sh("umoci ls --layout out | sort"), b"latest\nteam/app:v1\nx\n");
    assert_eq!([fresh.ensure(&layout).id, fresh.ensure(&format!("{layout}:x")).id], [one.clone(), two]);
    let archive = format!("docker-archive:{}:named", world.path("out.tar"));
    save(&world, &one, &archive).unwrap();
    assert_eq!(World::new().ensure(&archive).id, one);
}

#[test]
fn a_failed_output_leaves_nothing_and_replaces_nothing() {
    let world = World::new();
    let (base, tree) = changed(&world);
    world.write("notes/a", "mine");
    let before = world.sh("ls -A . notes");
    assert_fails(
        save(&world, &base.id, &format!("oci:{}", world.path("notes"))),
        Code::InvalidArgument,
        "neither empty",
    );
    assert_fails(save(&world, &base.id, &world.path("none/app.tar")), Code::NotFound, "cannot write in");
    assert_fails(save(&world, &base.id, "/dev/full"), Code::NoSpace, "/dev/full");
    assert_fails(
        commit(&world, &base, tree, "Bad Name", false),
        Code::InvalidArgument,
        "not an image reference",
    );
    assert_fails(
        commit(&world, &base, tree, "builtin:busybox", false),
        Code::InvalidArgument,
        "cannot be written",
    );
    let batch = world.store.begin().unwrap();
    let mut editor = Editor::new(&batch, Some(base.tree)).unwrap();
    editor.dir(b".wh.kept", meta(0o755)).unwrap();
    let request = Commit { image: format!("oci:{}", world.path("new")), ..Commit::default() };
    assert_fails(
        world.images.commit(&batch, &base, editor.finish().unwrap(), &base.config, &request),
        Code::Unsupported,
        "/.wh.kept",
    );
    assert_eq!((world.sh("ls -A . notes"), world.names().len()), (before, 1));
}

#[test]
fn a_trees_tar_is_the_same_tree_to_gnu_tar_and_to_rootfs() {
    let world = World::new();
    let (_, tree) = changed(&world);
    let mut tar = Vec::new();
    crate::tar::export(&world.store, tree, &mut tar).unwrap();
    assert_same(&world.facts(world.rootfs(&tar).unwrap().tree), &world.facts(tree));
    world.write("all.tar", tar);
    let devices = if is_root() { "" } else { "--exclude odd/char --exclude odd/block" };
    world.sh(&format!(
        "mkdir out; tar --xattrs --xattrs-include='*' --numeric-owner {devices} -C out -xpf all.tar"
    ));
    assert_unpacked(&world, "out", tree, true);
}

#[test]
fn large_holes_stay_holes_in_an_export_and_in_a_layer() {
    let world = World::new();
    let base = world.stack(&[]).unwrap();
    let batch = world.store.begin().unwrap();
    let mut editor = Editor::new(&batch, None).unwrap();
    editor.set(b"big", sparse(&batch, 65 << 20, &[(700, 10), (900, 5000), (2 << 20, 600)]).unwrap()).unwrap();
    let tree = editor.finish().unwrap();
    let mut tar = Vec::new();
    crate::tar::export(&batch, tree, &mut tar).unwrap();
    assert!(tar.len() < 1 << 20);
    let expected = world.facts(tree);
    assert_same(&world.facts(world.rootfs(&tar).unwrap().tree), &expected);

    let request = Commit { image: format!("oci:{}", world.path("new")), ..Commit::default() };
    assert!(world.images.commit(&batch, &base, tree, &base.config, &request).unwrap().size.0 < 1 << 20);
    world.write("export.tar", tar);
    let sum = world.sh(
        "tar -xf export.tar; umoci raw unpack --rootless --image new out; cmp big out/big; sha256sum big",
    );
    assert!(sum.starts_with(expected["big"].content.as_bytes()));
}
