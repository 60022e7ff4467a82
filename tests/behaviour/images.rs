//! Images as a guest sees them, and the verbs for images.

use serde_json::json;

use crate::harness::*;

cases! {
    [BACKENDS]
        entrypoint_cmd_env_and_workdir_are_honoured,
        the_images_user_may_be_a_name_a_number_or_have_a_group,
        stop_sends_the_images_stop_signal,
        resolv_conf_may_be_a_dangling_link,
        moving_or_deleting_a_tag_changes_no_sandbox_or_node,
        every_local_form_of_image_runs,
        an_image_is_pulled_from_a_registry_with_a_login_and_runs_without_it;
    [BACKENDS, USERS] an_image_of_one_static_binary_runs_and_has_file_operations;
    [GUESTS_AS_ROOT] setuid_capabilities_and_high_owners_hold_in_the_guest_and_through_undo;
    [HOST] a_bad_reference_or_a_damaged_layer_is_named_and_leaves_nothing;
}

fn entrypoint_cmd_env_and_workdir_are_honoured(t: &World) {
    let config = json!({
        "Entrypoint": ["sh", "-c", "echo $A $B $(pwd) $0 $*"],
        "Cmd": ["default", "words"],
        "Env": ["PATH=/bin", "A=image", "B=x=y"],
        "WorkingDir": "/not/in/the/layer",
    });
    let image = Image::with_shell().config(config).write(&t.dir.join("image"));
    assert_eq!(t.run("", &image, "").ok(), "image x=y /not/in/the/layer default words\n");
    assert_eq!(t.run("-e A=own -w /", &image, "given").ok(), "own x=y / given\n");
    assert_eq!(t.run("--entrypoint echo", &image, "").ok(), "\n");
    assert_eq!(t.create("", &image).sh("echo $A $PATH; pwd"), "image /bin\n/not/in/the/layer\n");
}

fn the_images_user_may_be_a_name_a_number_or_have_a_group(t: &World) {
    for (user, expected) in
        [("ann", "1000 1001\n"), ("1000", "1000 1001\n"), ("ann:crew", "1000 2000\n"), ("7:8", "7 8\n")]
    {
        let image = Image::with_shell()
            .file("etc/passwd", 0o644, 0, b"ann:x:1000:1001::/:/bin/sh\n")
            .file("etc/group", 0o644, 0, b"crew:x:2000:\n")
            .config(json!({"User": user}))
            .write(&t.dir.join(t.name()));
        assert_eq!(t.run("", &image, ["sh", "-c", "echo $(id -u) $(id -g)"]).ok(), expected, "{user}");
    }
}

fn stop_sends_the_images_stop_signal(t: &World) {
    let image = Image::with_shell().config(json!({"StopSignal": "SIGUSR1"})).write(&t.dir.join("image"));
    let sb = t.create("", &image);
    let mut command = sb.exec("", "trap 'exit 11' USR1; echo ready; while :; do sleep 0.1; done").spawn();
    command.expect("ready");
    sb.verb("stop -t 5m").ok();
    command.wait().exits(11);
}

fn an_image_of_one_static_binary_runs_and_has_file_operations(t: &World) {
    let image =
        Image::one_binary().config(json!({"Cmd": ["/busybox", "echo", "alone"]})).write(&t.dir.join("image"));
    assert_eq!(t.run("", &image, "").ok(), "alone\n");

    let sb = t.create("", &image);
    sb.step(format!("fs rm {sb}:/busybox")).ok();
    sb.fs("write -p", "file").input("text\n").ok();
    assert_eq!(sb.grep("", "", "ex"), ["file:1:text"]);
    sb.cp(&sb.at("file"), "out").ok();
    assert_eq!(t.read("out"), b"text\n");
    sb.verb("shell").run().exits(127);
}

fn resolv_conf_may_be_a_dangling_link(t: &World) {
    let link = "../run/systemd/resolve/stub-resolv.conf";
    let sb = t.create("", &Image::with_shell().symlink("etc/resolv.conf", link).write(&t.dir.join("image")));
    assert_has!(sb.sh("cat /etc/resolv.conf /etc/hosts"), "localhost", sb.name);
    assert_eq!(sb.log()[0].facts.files, 0);
}

fn setuid_capabilities_and_high_owners_hold_in_the_guest_and_through_undo(t: &World) {
    // Revision 2, effective, with CAP_DAC_OVERRIDE permitted.
    let may_read_anything = [[1, 0, 0, 2], [2, 0, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    let debian = t.create("", t.debian());
    debian.sh("mkdir /take; cp -L --parents /bin/cat $(ldd /bin/cat | grep -o '/[^ ]*') /take");
    debian.cp(&format!("{debian}:/take"), "take").ok();
    let mut image = Image::with_shell().file("secret", 0o600, 3_000_000, b"read\n");
    for path in t.host_sh("cd take; find lib* -type f").lines() {
        image = image.file(path, 0o755, 0, &t.read(&format!("take/{path}")));
    }
    let cat = t.read("take/bin/cat");
    let image = image.file("plain", 0o755, 0, &cat).file("setuid", 0o4755, 0, &cat);
    let image = image.xattr("security.capability", &may_read_anything).file("capable", 0o755, 0, &cat);
    let sb = t.create("", &image.write(&t.dir.join("image")));
    let check = || {
        let script = "stat -c %u:%g /secret; /setuid /secret; /capable /secret; ! /plain /secret";
        assert_eq!(sb.exec("-u 1000", script).ok(), "3000000:3000000\nread\nread\n");
    };
    check();
    sb.argv("", "/busybox rm /secret /setuid /capable").ok();
    sb.verb("undo").ok();
    check();
}

fn moving_or_deleting_a_tag_changes_no_sandbox_or_node(t: &World) {
    let (tag, other) = (t.name(), t.name());
    for name in [&tag, &other] {
        let image = Image::with_shell().file("which", 0o644, 0, name.as_bytes()).write(&t.dir.join(name));
        t.marcot(["image", "load", "--name", name, &image]).ok();
    }
    let sb = t.create("--pull never", &tag);
    let node = sb.exec("", "echo > /mark").data::<ExecResult>().node.unwrap();
    sb.sh("echo > /which");
    sb.verb("stop").ok();

    t.marcot(["image", "tag", &other, &tag]).ok();
    assert_eq!(t.run("--pull never", &tag, "cat /which").ok(), other);
    assert_eq!(t.marcot(["image", "inspect", &tag]).data::<ImageInfo>().names.len(), 2);
    for name in [&tag, &other] {
        assert_has!(t.marcot("images").ok(), *name);
        t.marcot(["image", "rm", name]).ok();
        t.marcot(["image", "inspect", name]).fails(Code::NotFound, name);
    }
    t.marcot("image prune").ok();
    sb.verb("start").ok();
    sb.verb("checkout").arg(node).ok();
    assert_eq!(sb.sh("cat /which"), tag);
}

fn every_local_form_of_image_runs(t: &World) {
    let image = || Image::with_shell().file("hello", 0o644, 0, b"hi\n");
    image().write(&t.dir.join("layout"));
    t.write("root.tar", image().tar());
    t.host_sh(
        "mkdir root; tar xf root.tar -C root
         for to in oci-archive:oci.tar docker-archive:docker.tar; do skopeo --insecure-policy copy oci:layout $to; done",
    );
    for form in [
        "oci:layout",
        "oci:./layout:latest",
        "oci-archive:oci.tar",
        "docker-archive:docker.tar",
        "rootfs:root",
        "rootfs:root.tar",
    ] {
        assert_eq!(t.run("", form, "cat /hello").ok(), "hi\n", "{form}");
    }
}

fn an_image_is_pulled_from_a_registry_with_a_login_and_runs_without_it(t: &World) {
    t.host_sh("htpasswd -Bbc users ann open-sesame");
    let storage = json!({"filesystem": {"rootdirectory": t.dir.join("registry")}});
    let auth = json!({"htpasswd": {"realm": "test", "path": t.dir.join("users")}});
    t.write(
        "registry.yml",
        json!({"version": 0.1, "storage": storage, "auth": auth, "http": {"addr": "127.0.0.1:0"}})
            .to_string(),
    );
    let registry = t.host("docker-registry", "serve registry.yml").spawn();
    let address = || Some(registry.stderr().split_once("listening on ")?.1.split_once('"')?.0.to_owned());
    eventually("the registry listens", || address().is_some());
    let address = address().unwrap();
    let image = format!("{address}/team/app:v1");
    let layout = Image::with_shell().file("from", 0o644, 0, address.as_bytes()).write(&t.dir.join("image"));
    let push = "--insecure-policy copy --dest-tls-verify=false --dest-creds ann:open-sesame";
    t.host("skopeo", push).args([layout.as_str(), &format!("docker://{image}")]).ok();

    assert_has!(t.marcot(["pull", &image]).fails(Code::Unauthorized, &address).hint.unwrap(), "login");
    let login = || t.marcot(["login", "-u", "ann", "--password-stdin", &address]);
    login().input("wrong\n").fails(Code::Unauthorized, &address);
    login().input("open-sesame\n").ok();
    t.marcot(format!("image pull {address}/team/app:v2")).fails(Code::NotFound, "v2");
    t.run("--pull never", &image, "true").fails(Code::NotFound, "team/app");
    assert_eq!(t.run("", &image, "cat /from").ok(), address);

    drop(registry);
    assert_eq!(t.run("", &image, "cat /from").ok(), address);
    t.marcot(["image", "rm", &image]).ok();
}

fn a_bad_reference_or_a_damaged_layer_is_named_and_leaves_nothing(t: &World) {
    t.use_own_home("home");
    let create = |image: &str| t.marcot(["create", "--pull", "never", "--name", &t.name(), image]);
    assert!(create("Not A Reference").fails(Code::InvalidArgument, "Not A Reference").hint.is_some());
    assert!(create("oci:no-such-dir").fails(Code::NotFound, "no-such-dir").hint.is_some());
    assert_has!(create("builtin:other").run().exits(1).stderr, "builtin:busybox");

    for damage in ["truncate -s 100000 $layer", "printf damage | dd of=$layer bs=1 seek=100000 conv=notrunc"]
    {
        let dir = t.name();
        let image = Image::with_shell().write(&t.dir.join(&dir));
        let layer =
            t.host_sh(&format!("cd {dir}/blobs/sha256; layer=$(ls -S | head -n 1); {damage}; echo $layer"));
        assert!(create(&image).fails(Code::Corrupt, &layer[..12]).hint.is_some());
    }
    assert_eq!((t.sandboxes(), t.sandbox_dirs()), (vec![], vec![]));
    assert_eq!(t.marcot("image ls").data::<Images>().images, []);
}
