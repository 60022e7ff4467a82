//! `--repo` on a checkout of 20,000 files, beside `git clone` of it.

use std::fmt::Write;
use std::path::Path;

use rand::{Rng, SeedableRng};

use crate::rig::{Goal, Rig, compare, in_turns, settle, shell, time};

const FILES: usize = 20_000;
const ROUNDS: usize = 5;

/// Text files of 200 bytes to 20 kB, 25 to a directory, in one packed commit. No two seeds share a file.
#[allow(clippy::cast_possible_truncation, reason = "the lines of a file are few")]
fn checkout(dir: &Path, seed: u64) {
    let mut random = rand::rngs::SmallRng::seed_from_u64(seed);
    for index in 0..FILES {
        let mut text = String::new();
        for line in 0..100f64.powf(random.random()) as usize * 4 {
            writeln!(
                text,
                "    let value_{line} = compute(input.field_{:x}, {line});",
                random.random::<u16>()
            )
            .unwrap();
        }
        let inner = dir.join(format!("part{}/module{}", index / 500, index / 25));
        std::fs::create_dir_all(&inner).unwrap();
        std::fs::write(inner.join(format!("file{index}.rs")), text).unwrap();
    }
    let git =
        "git -c user.name=bench -c user.email=bench@marcot.invalid -c gc.auto=0 -c core.bigFileThreshold=1";
    time(
        shell(&format!("git init -q && {git} add . && {git} commit -qm files && git repack -qad --window=0"))
            .current_dir(dir),
    );
}

pub fn measure(rig: &Rig) {
    for backend in ["namespace", "vm"] {
        rig.create("warm", &format!("--backend {backend}"));
        let round = std::cell::Cell::new(0);
        let dir = || rig.path(&format!("repo-{backend}-{}", round.get()));
        // Until the guest has run a command.
        let marcot = || {
            settle();
            let words = format!("run --backend {backend} --repo {} {} true", dir().display(), rig.debian);
            rig.home.time(&words)
        };
        let mut clone = || {
            round.set(round.get() + 1);
            checkout(&dir(), round.get() + if backend == "vm" { 100 } else { 0 });
            settle();
            // Both start with the checkout in memory.
            time(shell("find . -type f -exec cat {} + > /dev/null").current_dir(dir()));
            time(shell("git clone --quiet . \"$PWD.clone\"").current_dir(dir()))
        };
        let mut edited = || {
            time(shell("for file in part1/module2[01]/*; do echo edit >> $file; done").current_dir(dir()));
            marcot()
        };
        let [git, first, second, edited] =
            in_turns(ROUNDS, [&mut clone, &mut { marcot }, &mut { marcot }, &mut edited]);
        for (when, ours, goal) in [
            ("the first time", first, Goal::Within(2.0)),
            ("a second time", second, Goal::Within(1.0)),
            ("again, with 50 files edited", edited, Goal::Within(1.0)),
        ] {
            compare(
                &format!("`run --repo` of 20,000 files, {when}, `{backend}`"),
                ours,
                ("`git clone`", git),
                goal.on(backend),
            );
        }
        rig.home.clear();
    }
}
