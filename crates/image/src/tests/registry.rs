//! Pulls and pushes with a real registry, and skopeo on the other side.

use marcot_api::{Commit, ImagePull, ImagePush, Login, Logout, Password};

use super::servers::{Registry, Sample};
use super::*;

fn upload(world: &World, options: &str, to: &str) {
    let sample = Sample::new();
    let source = sample.blobs.layout(world, "sample", &[sample.top]);
    world.sh(&format!("skopeo copy -q --dest-tls-verify=false {options} {source} docker://{to}"));
}

pub fn login(world: &World, host: &str, password: &str) -> Result<String> {
    let request =
        Login { registry: Some(host.into()), username: "ann".into(), password: Password(password.into()) };
    Ok(world.images.login(&request)?.kept_in)
}

#[test]
fn docker_and_oci_manifests_are_pulled_by_tag_and_digest_and_known_layers_are_not() {
    let world = World::new();
    let registry = Registry::start(&world, "", "");
    let app = format!("{}/team/app", registry.host);
    for (tag, options) in [("docker", "--format v2s2"), ("oci", "--format oci")] {
        upload(&world, options, &format!("{app}:{tag}"));
        let fresh = World::new();
        let info = fresh.images.pull(&ImagePull { image: format!("{app}:{tag}") }).unwrap();
        assert_eq!((fresh.tasks().len(), info.size.0), (2, 600_001));
        let by_digest = format!("{app}@{}", info.digest.unwrap());
        assert_eq!(
            fresh.images.ensure(&fresh.store.begin().unwrap(), &by_digest, Pull::Never).unwrap().id,
            info.id
        );
        assert_eq!(world.ensure(&by_digest).id, info.id);
    }
    assert_eq!(world.tasks().len(), 2);
    assert_fails(world.try_ensure(&format!("{app}:none")), Code::NotFound, "team/app:none");
    assert_fails(world.try_ensure(&format!("{}/none", registry.host)), Code::NotFound, "does not have it");
}

#[test]
fn two_stores_on_one_directory_pull_the_same_image_at_once() {
    let world = World::new();
    let registry = Registry::start(&world, "", "");
    let app = format!("{}/app", registry.host);
    upload(&world, "", &app);
    let pull = || {
        let images = Images { store: Store::open(world.store.dir()).unwrap(), ..world.images.clone() };
        images.pull(&ImagePull { image: app.clone() }).unwrap().id
    };
    let ids = std::thread::scope(|scope| {
        [scope.spawn(pull), scope.spawn(pull)].map(|thread| thread.join().unwrap())
    });
    assert_eq!((&ids[0], world.names().len()), (&ids[1], 1));
    assert_eq!(world.facts(world.ensure(&app).tree).len(), 2);
}

#[test]
fn a_push_sends_only_what_the_registry_lacks_and_a_moved_tag_is_pulled_only_when_asked() {
    let world = World::new();
    let registry = Registry::start(&world, "", "");
    let [base, next] = ["base", "next"].map(|name| format!("{}/{name}", registry.host));
    upload(&world, "--format v2s2", &base);
    let (image, watcher) = (world.ensure(&base), World::new());
    watcher.ensure(&base);
    let batch = world.store.begin().unwrap();
    let mut editor = Editor::new(&batch, Some(image.tree)).unwrap();
    editor.remove(b"big").unwrap();
    world.tasks();
    let request = Commit { image: next.clone(), push: true, ..Commit::default() };
    let info =
        world.images.commit(&batch, &image, editor.finish().unwrap(), &image.config, &request).unwrap();
    assert_eq!(world.tasks().iter().filter(|task| task.starts_with("push")).count(), 1);
    let manifest = world.sh(&format!("skopeo copy -q --src-tls-verify=false docker://{next} oci:back:x; umoci unpack --rootless --image back:x out
                                      test ! -e out/rootfs/big -a -e out/rootfs/small; skopeo inspect --tls-verify=false --raw docker://{next}"));
    assert_eq!(info.digest, Some(Digest::of(&manifest).to_string()));

    world.images.push(&ImagePush { image: next, destination: Some(base.clone()) }).unwrap();
    assert_eq!(world.tasks().len(), 0);
    assert_eq!(watcher.ensure(&base).id, image.id);
    assert_eq!(
        watcher.images.ensure(&watcher.store.begin().unwrap(), &base, Pull::Always).unwrap().id,
        info.id
    );
    assert_fails(
        world.images.push(&ImagePush { image: info.id, destination: None }),
        Code::InvalidArgument,
        "not a name",
    );
}

#[test]
fn a_private_authority_a_client_certificate_and_a_password_are_honoured() {
    let world = World::new();
    world.sh("key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.crt
        for name in server client; do openssl req -x509 $key -subj /CN=$name -CA ca.crt -CAkey ca.key -keyout $name.key -out $name.cert \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false; done
        htpasswd -Bbc passwords ann 'se:cret'");
    let tls = "tls: {certificate: server.cert, key: server.key, clientcas: [ca.crt]}";
    let registry = Registry::start(&world, tls, "auth: {htpasswd: {realm: test, path: passwords}}");
    let (host, app) = (&registry.host, format!("{}/app", registry.host));
    let push =
        || world.images.push(&ImagePush { image: "builtin:busybox".into(), destination: Some(app.clone()) });

    assert!(assert_fails(push(), Code::Network, "certificate").hint.unwrap().contains("certs.d"));
    world.sh(&format!("mkdir -p 'my home/certs.d/{host}'; cp ca.crt client.* 'my home/certs.d/{host}'"));
    assert!(
        assert_fails(push(), Code::Unauthorized, "wants credentials").hint.unwrap().contains("marcot login")
    );
    assert_fails(login(&world, host, "wrong"), Code::Unauthorized, "password");
    assert!(!Path::new(&world.path("docker")).exists());
    login(&world, &format!("https://{host}/v2/"), "se:cret").unwrap();
    let id = push().unwrap().id;
    world.sh(&format!("skopeo inspect --cert-dir 'my home/certs.d/{host}' docker://{app}"));

    let other = World::new();
    world.sh(&format!("mkdir -p docker/certs.d/{host}; cp client.* docker/certs.d/{host}"));
    other.set("DOCKER_CONFIG", world.path("docker"));
    other.set("SSL_CERT_FILE", world.path("ca.crt"));
    assert_eq!(other.ensure(&app).id, id);
    other.images.logout(&Logout { registry: Some(host.clone()) }).unwrap();
    assert_fails(push(), Code::Unauthorized, "wants credentials");
}
