//! Remotes: what one more command costs to push.

use marcot::api::BundleInfo;

use crate::rig::{Rig, amount};

pub fn measure(rig: &Rig) {
    let (home, remote) = (&rig.home, rig.path("remote"));
    let push = || home.ask::<BundleInfo>(&format!("push {} box", remote.display())).size.0 as f64;
    rig.create("box", "--backend namespace");
    amount("`push` of a new Debian sandbox sends", push(), None);
    home.time("exec box -- echo 1 >/usr/lib/x86_64-linux-gnu/file");
    amount("`push` of one more small command sends", push(), Some(100e3));
    home.clear();
}
