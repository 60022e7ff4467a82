//! Seeded runs of random operations. `MARCOT_TEST_SEEDS=FIRST..END` runs others.

use std::io;
use std::ops::Range;
use std::thread;

use marcot_protocol::edit::{Edit, Sink};
use rand::prelude::*;

use super::guest::Guest;
use super::model::{Editor, Tree};
use super::rig::{Form, Rig, each_form};

const PATTERNS: [&[&str]; 4] = [&[], &["*.o", "/a/b"], &[], &["c/", "/b/*/a", "/etc", "!hosts"]];

fn seeds() -> Range<u64> {
    let chosen = std::env::var("MARCOT_TEST_SEEDS").unwrap_or("0..4".into());
    let (first, end) = chosen.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

fn each_seed(test: impl Fn(&mut Rig, &mut Guest) + Sync) {
    each_form(|form| {
        for seed in seeds() {
            eprintln!("seed {seed} as {form:?}");
            let patterns = PATTERNS[usize::try_from(seed % 4).unwrap()];
            let mut rig = Rig::build(form, patterns, |lower| Guest::new(lower, !seed).act(200));
            let mut guest = Guest::new(&rig.root, seed);
            test(&mut rig, &mut guest);
        }
    });
}

fn round(rig: &mut Rig, guest: &mut Guest) {
    let steps = *[1, 3, 10, 30].choose(&mut guest.rng).unwrap();
    guest.act(steps);
    eprintln!("capture");
    rig.check();
}

#[test]
fn captures_agree_with_a_walk() {
    each_seed(|rig, guest| (0..30).for_each(|_| round(rig, guest)));
}

#[test]
fn captures_agree_with_a_walk_across_restarts_and_lost_events() {
    each_seed(|rig, guest| {
        for _ in 0..16 {
            round(rig, guest);
            let choice = guest.rng.random_range(0..5);
            eprintln!("disturbance {choice}");
            if choice == 0 {
                guest.close_all();
                rig.check();
                rig.restart(true);
                assert_eq!(rig.check().edits, []);
                continue;
            }
            guest.act(10);
            match choice {
                1 => {
                    guest.close_all();
                    rig.restart(false);
                }
                2 => drop(rig.capture(true)),
                _ => rig.tracker().lose_events(),
            }
            rig.check();
        }
    });
}

/// Lets the guest act between the steps of a capture or an apply.
struct Meddling<'a> {
    guest: &'a mut Guest,
    sink: &'a mut dyn Sink,
}

impl Sink for Meddling<'_> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        let steps = *[0, 0, 0, 1, 4].choose(&mut self.guest.rng).unwrap();
        self.guest.act(steps);

        self.sink.edit(edit)
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.sink.data(data)
    }
}

#[test]
fn changes_between_the_steps_of_a_capture_reach_the_next() {
    each_seed(|rig, guest| {
        for _ in 0..12 {
            guest.act(20);
            let (lower, previous) = (rig.lower.clone(), rig.host.clone());
            let mut editor = Editor::new(&lower, &previous);
            rig.tracker().capture(false, &mut Meddling { guest, sink: &mut editor }).unwrap();
            rig.host = editor.finish().0;
            rig.check();
        }
    });
}

#[test]
fn captures_end_under_constant_writing_and_the_last_is_right() {
    each_seed(|rig, guest| {
        for _ in 0..4 {
            let (root, seed) = (rig.root.clone(), guest.rng.random());
            let writer = thread::spawn(move || Guest::new(&root, seed).act(150));
            while !writer.is_finished() {
                rig.capture(false);
            }
            writer.join().unwrap();
            rig.check();
        }
    });
}

#[test]
fn an_applied_tree_is_what_the_overlay_shows_and_what_captures_build_on() {
    each_seed(|rig, guest| {
        let mut history = vec![rig.host.clone()];
        for _ in 0..12 {
            round(rig, guest);
            history.push(rig.host.clone());
            let target = history.choose(&mut guest.rng).unwrap();
            let anything_ignored = |tree: &Tree| tree.0.len() != tree.without(&rig.rules).0.len();
            let exact = !anything_ignored(&Tree::walk(&rig.root)) && !anything_ignored(target);
            eprintln!("apply");
            let result = rig.apply(target);
            if exact {
                result.unwrap();
                // Without the index, copying a file up parts it from its hard links.
                let view = |tree: Tree| if rig.form == Form::User { tree.unlinked() } else { tree };
                assert_eq!(view(target.clone()).differences(&view(rig.shown())), [""; 0]);
            }
        }
        rig.check();
    });
}

#[test]
fn changes_during_an_apply_reach_the_next_capture() {
    each_seed(|rig, guest| {
        for _ in 0..12 {
            let target = rig.host.clone();
            round(rig, guest);
            guest.act(2);
            let from = std::mem::replace(&mut rig.host, target.clone());
            eprintln!("apply");
            let mut applier = rig.tracker().applier();
            // The guest may take away what an edit needs.
            let _ = from
                .send(&target, &mut Meddling { guest, sink: &mut applier })
                .and_then(|()| applier.finish());
            round(rig, guest);
        }
    });
}
