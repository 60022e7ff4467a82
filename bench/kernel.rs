//! The kernel of `kernel build`, beside the distribution's.

use marcot::api::Usage;

use crate::rig::{Goal, Home, Rig, compare, compare_in, fixture, in_turns, megabytes, time};

pub fn measure(rig: &Rig) {
    let (stock, built) = (&rig.home, Home::new(rig.path("built")));
    time(built.command("kernel install").arg(fixture("built-vmlinux")));
    let run = |home: &Home, templates: &str| {
        let mut command = home.command(&format!("run --backend vm {} true", rig.debian));
        time(command.env("MARCOT_VM_TEMPLATES", templates))
    };
    for (work, templates) in [("a cold boot, to the end of `run true`", "off"), ("warm `run true`", "on")] {
        let [ours, theirs] = in_turns(7, [&mut || run(&built, templates), &mut || run(stock, templates)]);
        compare(work, ours, ("Debian's", theirs), Goal::None);
    }

    let [ours, theirs] = [&built, stock].map(|home| {
        home.time(&format!("create --name box --backend vm {}", rig.debian));
        let taken = "awk '/^MemAvailable/ { print 512 * 1024 - $2 }' /proc/meminfo";
        let output = home.command(&format!("exec box -- {taken}")).output().unwrap().stdout;
        let guest = String::from_utf8_lossy(&output).trim().parse::<f64>().unwrap() * 1024.0;
        let host = home.ask::<Usage>("stats box").host_memory.0 as f64;
        home.clear();
        [guest, host]
    });
    let works = ["the part of a guest's 512 MiB that commands cannot have", "the host's memory for a guest"];
    for (which, work) in works.into_iter().enumerate() {
        compare_in(megabytes, work, ours[which], ("Debian's", theirs[which]), Goal::Less);
    }
}
