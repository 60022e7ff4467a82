//! Seeded random walks through history, checked against something that knows nothing of it.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::harness::*;

cases! {
    [Modes::of(&[Mode::Namespace, Mode::VmFiles])] random_file_operations_come_back_as_a_walk_saw_them;
    [VM] a_counter_in_memory_and_on_disk_follows_two_hundred_random_steps;
}

/// `MARCOT_TEST_SEED` tries another walk.
fn dice() -> SmallRng {
    SmallRng::seed_from_u64(std::env::var("MARCOT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

fn random_file_operations_come_back_as_a_walk_saw_them(t: &World) {
    let (mut dice, rounds) = (dice(), if t.is_vm() { 2 } else { 5 });
    let churn = |sb: &Sandbox, seed: &str| {
        let result: ExecResult =
            sb.argv("", ["python3", "-Sc", include_str!("guest/churn.py")]).args(seed).data();
        assert_eq!((result.exit_code, &*result.stderr), (Some(0), ""));
        // EROFS tells the guest of no holes, so a VM's walk cannot see them below the writable layer.
        (result.node.unwrap(), if t.is_vm() { result.stdout.replace(" sparse", "") } else { result.stdout })
    };
    let assert_shows = |sb: &Sandbox, seen: &str| {
        let now = churn(sb, "").1;
        let only = |a: &str, b: &str| {
            a.lines().filter(|line| !b.lines().any(|it| it == *line)).collect::<Vec<_>>().join("\n")
        };
        assert!(now == seen, "was:\n{}\nis:\n{}", only(seen, &now), only(&now, seen));
    };

    let first = t.create("-w /work", t.debian());
    let mut states: Vec<_> = (0..rounds).map(|_| churn(&first, &dice.random::<u32>().to_string())).collect();
    // In a fork those files are below the writable layer, like an image's.
    let sb = t.fork(&first.name, "");
    states.extend((0..rounds).map(|_| churn(&sb, &dice.random::<u32>().to_string())));
    assert_shows(&t.fork(&sb.name, ""), &states.last().unwrap().1);

    states.shuffle(&mut dice);
    for (node, seen) in &states {
        sb.verb("checkout --files").arg(node).ok();
        assert_shows(&sb, seen);
    }
    let (node, seen) = churn(&sb, &dice.random::<u32>().to_string());
    assert_shows(&t.fork(&node, ""), &seen);
}

struct Model<'a> {
    sb: Sandbox<'a>,
    /// The counter after each command that changed it.
    done: Vec<u32>,
    undone: Vec<u32>,
}

impl Model<'_> {
    fn add(&mut self, more: u32) {
        let old = *self.done.last().unwrap();
        let script = format!("read old < count; echo {more} > /run/in; read new < /run/out; echo $old $new");
        assert_eq!(self.sb.sh(&script), format!("{old} {}\n", old + more), "{}", self.sb);
        if more > 0 {
            self.done.push(old + more);
            self.undone.clear();
        }
    }
}

fn a_counter_in_memory_and_on_disk_follows_two_hundred_random_steps(t: &World) {
    let (mut dice, sb) = (dice(), t.sandbox());
    sb.sh("echo 0 > count; mkfifo /run/in /run/out");
    sb.detach(
        "",
        "exec 3<> /run/in 4<> /run/out
         while read more <&3; do n=$((n + more)); [ $more = 0 ] || echo $n > count; echo $n >&4; done",
    );
    let mut models = vec![Model { sb, done: vec![0], undone: Vec::new() }];
    for _ in 0..200 {
        let index = dice.random_range(0..models.len());
        let model = &mut models[index];
        match dice.random_range(0..20) {
            0..5 if model.done.len() > 1 => {
                model.sb.verb("undo").ok();
                model.undone.extend(model.done.pop());
            }
            5..9 if !model.undone.is_empty() => {
                model.sb.verb("redo").ok();
                model.done.extend(model.undone.pop());
            }
            9..11 => {
                let fork =
                    Model { sb: t.fork(&model.sb.name, ""), done: model.done.clone(), undone: Vec::new() };
                models.push(fork);
                if models.len() > 3 {
                    models.remove(dice.random_range(0..3)).sb.verb("rm -f").ok();
                }
            }
            11..14 => model.add(0),
            _ => model.add(dice.random_range(1..1000)),
        }
    }
    for mut model in models {
        model.add(0);
        assert_eq!(t.cat(&model.sb.name, "count"), format!("{}\n", model.done.last().unwrap()));
    }
}
