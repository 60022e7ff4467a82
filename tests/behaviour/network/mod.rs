//! The network: real clients in the guest, and real servers in a [`lab::Lab`].

pub mod lab;

use lab::*;

use crate::harness::*;

cases! {
    [NAMESPACE_AS_ROOT] the_lab_has_servers_and_no_way_out;
}

fn the_lab_has_servers_and_no_way_out(w: &World) {
    let lab = Lab::serving(w);
    assert_eq!(w.host_sh("busybox wget -qO- http://a.test"), "hello\n");
    assert_has!(lab.heard(), "query[A] a.test", "a.test GET /");
    assert_eq!(w.host_sh("ip -4 route; ip -o link | wc -l"), "1\n");
}
