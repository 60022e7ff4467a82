//! References, and the list of images.

use marcot_api::{ImageConfig, ImageInspect, ImagePrune, ImageRemove, ImageTag};
use marcot_store::{Catalog, NewNode, SandboxRow};

use super::*;
use crate::reference::{Local, Reference};

fn tag(world: &World, image: &str, name: &str) -> Result<Vec<String>> {
    Ok(world.images.tag(&ImageTag { image: image.into(), name: name.into() })?.names)
}

fn inspect(world: &World, image: &str) -> Result<String> {
    Ok(world.images.inspect(&ImageInspect { image: image.into() })?.id)
}

#[test]
fn references_are_completed_and_shortened_as_docker_does() {
    let digest = Digest::of(b"");
    for (text, full, short) in [
        ("python:3.12", "docker.io/library/python:3.12", "python:3.12"),
        ("index.docker.io/library/a_b__c--d", "docker.io/library/a_b__c--d:latest", "a_b__c--d:latest"),
        ("docker://team/app", "docker.io/team/app:latest", "team/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
        ("localhost/app", "localhost/app:latest", "localhost/app:latest"),
        ("[::1]:5000/a/b:V_1", "[::1]:5000/a/b:V_1", "[::1]:5000/a/b:V_1"),
        ("docker.io/a.b/c", "docker.io/a.b/c:latest", "docker.io/a.b/c:latest"),
        ("library/rootfs:x", "docker.io/library/rootfs:x", "docker.io/library/rootfs:x"),
        (&format!("app:v1@{digest}"), &format!("docker.io/library/app@{digest}"), &format!("app@{digest}")),
    ] {
        let reference = Reference::parse(text).unwrap();
        assert_eq!((reference.full().as_str(), reference.to_string().as_str()), (full, short));
    }
    for text in [
        "",
        "Python",
        "a b",
        "a:",
        "a:-x",
        "a//b",
        "a/",
        "a..b",
        "a@sha256:12",
        "./dir",
        "https://a.b/c",
        "a.b:x/c",
        "é",
    ] {
        assert!(
            assert_fails(Reference::parse(text), Code::InvalidArgument, "not an image reference")
                .hint
                .is_some()
        );
    }
    assert_fails(Local::parse("builtin:alpine"), Code::InvalidArgument, "alpine");
    assert_fails(Local::parse("oci:"), Code::InvalidArgument, "empty");
    let here = std::env::current_dir().unwrap();
    assert_eq!(
        Local::parse("oci:./new/:team/app:v1").unwrap().unwrap().to_string(),
        format!("oci:{}/new:team/app:v1", here.display())
    );
}

#[test]
fn an_image_is_found_by_name_or_id_and_no_registry_is_asked() {
    let world = World::new();
    let server = servers::Server::start(|_| servers::Reply::status(404));
    let image = world.stack(&[Tar::of(&["a=1"])]).unwrap();
    let name = format!("{}/app", server.host);
    tag(&world, &image.id[7..19], &name).unwrap();
    tag(&world, &image.id, "mine").unwrap();
    assert_eq!(world.ensure(&name).id, image.id);
    assert_eq!(server.requests().len(), 0);
    for text in ["docker.io/library/mine:latest", &image.id[7..], &image.id[..11]] {
        assert_eq!(inspect(&world, text).unwrap(), image.id);
    }
    for text in ["mine:other", "sha256:0000", &Digest::of(b"").hex()] {
        assert_fails(
            world.images.ensure(&world.store.begin().unwrap(), text, Pull::Never),
            Code::NotFound,
            text,
        );
    }
    assert_fails(tag(&world, "mine", "rootfs:/x"), Code::InvalidArgument, "cannot be named");
}

#[test]
fn moving_removing_and_pruning_names_changes_no_image_that_is_held() {
    let world = World::new();
    let big = |seed| Tar::new().add("a", EntryType::Regular, &noise(seed, 2 << 20), |_| ()).finish();
    let form = format!("rootfs:{}", world.write("root.tar", big(1)));
    let held = world.ensure(&form);
    world.store.write(|catalog| catalog.pin("node", "image", &[held.object])).unwrap();
    let facts = world.facts(held.tree);
    assert_eq!(tag(&world, &form, "app").unwrap(), ["app:latest", &form]);
    world.write("root.tar", big(2));
    tag(&world, &form, "app").unwrap();
    assert_eq!(world.names(), [vec!["app:latest", &form], vec![]]);

    assert_eq!(world.images.prune(&ImagePrune { all: false }).unwrap().removed, [held.id]);
    world.images.remove(&ImageRemove { image: form.clone() }).unwrap();
    assert_eq!(world.names(), [["app:latest"]]);
    assert_fails(world.images.remove(&ImageRemove { image: form }), Code::NotFound, "no image");
    assert!(world.images.prune(&ImagePrune { all: true }).unwrap().freed.0 > 1 << 20);
    assert_fails(inspect(&world, "app"), Code::NotFound, "app");
    assert_same(&world.facts(Image::load(&world.store, held.object).unwrap().tree), &facts);
}

#[test]
fn pruning_all_spares_an_image_that_a_sandbox_runs_with_another_configuration() {
    let world = World::new();
    let [used, unused] = ["a=1", "a=2"].map(|line| world.stack(&[Tar::of(&[line])]).unwrap());
    let batch = world.store.begin().unwrap();
    let config = ImageConfig { user: Some("nobody".into()), ..ImageConfig::default() };
    let image = used.derive(&batch, &config).unwrap().object;
    let facts =
        json!({ "kind": "base", "sandbox": "box", "created": "2020-01-01T00:00:00Z", "architecture": "" });
    let (sandbox, facts) = ("id".to_string(), serde_json::from_value(facts).unwrap());
    let node = NewNode { parents: Vec::new(), tree: used.tree, image, machine: None, sandbox, facts };
    let add = |catalog: &Catalog| {
        let head = catalog.add_node(node)?.id;
        catalog.add_sandbox(&SandboxRow {
            id: "id".into(),
            name: "box".into(),
            base: head,
            head,
            record: String::new(),
        })
    };
    batch.commit(add).unwrap();
    drop(batch);
    assert_eq!(world.images.prune(&ImagePrune { all: true }).unwrap().removed, [unused.id]);
}
