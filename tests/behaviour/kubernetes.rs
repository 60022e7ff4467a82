//! `--on kubernetes` without a cluster. `make test-kubernetes` has one.

use std::net::TcpListener;

use crate::harness::*;

cases! {
    [HOST] a_cluster_that_cannot_be_used_is_named, the_place_is_chosen_once;
}

fn a_cluster_that_cannot_be_used_is_named(t: &World) {
    let on =
        |words: &str| t.marcot(format!("--on kubernetes {words}")).env("KUBECONFIG", t.dir.join("config"));
    on("ls").fails(Code::InvalidArgument, "kubeconfig");

    // The port stays this test's own, and every connection to it is closed at once.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let config = format!(
        "{{clusters: [{{name: c, cluster: {{server: 'http://{address}'}}}}], users: [{{name: u, user: {{}}}}],
          contexts: [{{name: c, context: {{cluster: c, user: u}}}}], current-context: c}}"
    );
    std::fs::write(t.dir.join("config"), config).unwrap();
    on("ls").fails(Code::Network, &address.to_string());
    assert_eq!(on("exec box -- true").fails(Code::Network, "cluster").started, Some(Started::No));
    on("ls").env("MARCOT_KUBERNETES_CONTEXT", "other").fails(Code::InvalidArgument, "other");
    on("ls")
        .env("MARCOT_KUBERNETES_TIMEOUT", "soon")
        .fails(Code::InvalidArgument, "MARCOT_KUBERNETES_TIMEOUT");
    on("volume ls").fails(Code::Unsupported, "volumes");
    on("create --name a/b builtin:busybox").fails(Code::InvalidArgument, "a/b");
}

fn the_place_is_chosen_once(t: &World) {
    t.marcot("ls").env("MARCOT_ON", "mars").fails(Code::InvalidArgument, "mars");
    t.marcot("--on kubernetes --host http://127.0.0.1:1 ls").fails(Code::InvalidArgument, "MARCOT_ON");
}
