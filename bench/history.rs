//! File history: what it costs in time, at scale, and in space.

use std::cell::Cell;
use std::process::Command;

use marcot::api::{ExecResult, Shown};

use crate::rig::{
    Goal, Home, MB, Rig, amount, compare, compare_in, in_turns, megabytes, settle, shell, time,
};

pub fn measure(rig: &Rig) {
    for backend in ["namespace", "vm"] {
        let options = format!("--backend {backend} --history files");
        commands(rig, backend, &options);
        big_file(rig, backend, &options);
    }
}

fn commands(rig: &Rig, backend: &str, options: &str) {
    let (home, podman, count) = (&rig.home, rig.podman(), Cell::new(0));
    let line = || format!("echo {} >/root/file", count.replace(count.get() + 1));
    let write = |name: &str| home.time(&format!("exec {name} -- {}", line()));
    let undo = |name: &str| {
        write(name);
        home.time(&format!("undo {name}"))
    };
    ["fresh", "full", "deep"].iter().for_each(|name| rig.create(name, options));
    let fill = "for d in $(seq 100); do mkdir /root/$d; for f in $(seq 1000); do echo $d.$f >/root/$d/$f; done; done";
    home.time(&format!("exec full -- {fill}"));
    (0..1000).for_each(|_| _ = write("deep"));
    settle();

    let mut peer = || {
        time(podman.command("exec box sh -c").arg(line())) + time(&mut podman.command("commit --quiet box"))
    };
    let [ours, theirs] = in_turns(15, [&mut || write("fresh"), &mut peer]);
    let work = format!("`{backend}`: a one-file command and its node");
    compare(&work, ours, ("`podman exec` and `commit`", theirs), Goal::Faster(30.0).on(backend));
    let writes = in_turns(31, [&mut || write("fresh"), &mut || write("full"), &mut || write("deep")]);
    let undos = in_turns(31, [&mut || undo("fresh"), &mut || undo("full"), &mut || undo("deep")]);
    compare(
        &format!("`{backend}`: its undo"),
        undos[0],
        ("that command", writes[0]),
        Goal::Within(3.0).on(backend),
    );
    for (what, [fresh, full, deep]) in [("that command", writes), ("that undo", undos)] {
        for (place, ours) in [("after 100,000 files", full), ("at depth 1,000", deep)] {
            compare(
                &format!("`{backend}`: {what} {place}"),
                ours,
                ("when fresh", fresh),
                Goal::Within(1.5).on(backend),
            );
        }
    }
    home.clear();
}

fn big_file(rig: &Rig, backend: &str, options: &str) {
    let home = &rig.home;
    ["empty", "big"].iter().for_each(|name| rig.create(name, options));
    home.time(&format!("cp {} big:/big", rig.gibibyte().display()));
    // The line differs between the backends, which share one store.
    let node = home.ask::<ExecResult>(&format!("exec big -- echo a line on {backend} >>/big")).node.unwrap();
    let stored = home.ask::<Shown>(&format!("show {node}")).node.facts.size.0 as f64;
    amount(&format!("`{backend}`: stored for a line appended to 1 GiB"), stored, Some(MB));

    let fork = |name: &str| {
        let took = home.time(&format!("fork {name} --name fork"));
        home.time("rm -f fork");
        took
    };
    fork("big");
    settle();
    let [big, empty] = in_turns(15, [&mut || fork("big"), &mut || fork("empty")]);
    let work = format!("`{backend}`: a second fork of 1 GiB");
    compare(&work, big, ("of an empty sandbox", empty), Goal::Within(1.5).on(backend));
    home.clear();
}

/// Twenty images of the same Debian layer and one of their own, which is a tenth of the whole.
pub fn space(rig: &Rig) {
    let (layout, own) = (rig.path("layout").display().to_string(), rig.path("own").display().to_string());
    let (tar, size) = (rig.tar.display(), rig.tar.metadata().unwrap().len());
    let start = format!("umoci init --layout {layout} && umoci new --image {layout}:base");
    time(&mut shell(&format!("{start} && umoci raw add-layer --image {layout}:base {tar} && mkdir {own}")));
    for image in 0..20 {
        let fill = format!("head -c {} /dev/urandom | split -b 1M - {own}/part", size / 9);
        let add = format!("umoci raw add-layer --image {layout}:base --tag {image} {own}.tar");
        time(&mut shell(&format!("{fill} && tar -cf {own}.tar -C {own} . && {add}")));
    }
    for backend in ["namespace", "vm"] {
        let home = Home::new(rig.path("space"));
        let run = |images: std::ops::Range<u32>| {
            images.for_each(|image| {
                _ = home.time(&format!("run --backend {backend} oci:{layout}:{image} true"))
            });
            let usage =
                Command::new("du").args(["--summarize", "--block-size=1"]).arg(&home.0).output().unwrap();
            String::from_utf8_lossy(&usage.stdout).split('\t').next().unwrap().parse::<f64>().unwrap()
        };
        let (one, twenty) = (run(0..1), run(1..20));
        let work = format!("`{backend}`: 20 images that share 90%, each run once");
        compare_in(megabytes, &work, twenty, ("one", one), Goal::Within(5.0).on(backend));
    }
}
