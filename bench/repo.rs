//! `--repo` on a checkout of 20,000 files, beside `git clone` of it.

use std::path::Path;

use crate::checkout::write_files;
use crate::rig::{Goal, Rig, compare, in_turns, settle, shell, time};

const FILES: usize = 20_000;
const ROUNDS: usize = 5;

/// In one packed commit.
fn checkout(dir: &Path, seed: u64) {
    write_files(dir, FILES, seed);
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
