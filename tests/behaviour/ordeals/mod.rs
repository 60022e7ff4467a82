//! Sudden ends at seeded moments, and long use. Each round starts and ends with an empty home.
//!
//! `MARCOT_TEST_KILLS` is the number of kills in each test, and `MARCOT_TEST_SEED` picks other moments.

mod leaks;
mod round;
mod soak;

use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use self::leaks::Baseline;
use self::round::{Round, Trouble, Victim, Work};
use self::soak::long_use_keeps_memory_descriptors_and_disk_flat;
use crate::harness::*;

cases! {
    [NAMESPACE_AS_ROOT]
        a_kill_loses_no_node_and_leaks_nothing,
        a_kill_on_a_full_disk_loses_no_node_and_leaks_nothing,
        power_loss_spares_what_was_synced_and_damages_nothing;
    [VM_AS_ROOT] a_vm_comes_through_kills_a_full_disk_and_power_loss;
    [BACKENDS_AS_ROOT] long_use_keeps_memory_descriptors_and_disk_flat;
}

/// The supervisor and the guest take no part in `pull` and `gc`. The first few are what a short run has time for.
const PAIRS: [(Work, Victim); 14] = [
    (Work::Capture, Victim::Guest),
    (Work::Undo, Victim::Guest),
    (Work::Exec, Victim::Supervisor),
    (Work::Fork, Victim::Guest),
    (Work::Gc, Victim::Client),
    (Work::Pull, Victim::Client),
    (Work::Exec, Victim::Guest),
    (Work::Capture, Victim::Supervisor),
    (Work::Undo, Victim::Supervisor),
    (Work::Fork, Victim::Supervisor),
    (Work::Exec, Victim::Client),
    (Work::Capture, Victim::Client),
    (Work::Undo, Victim::Client),
    (Work::Fork, Victim::Client),
];

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

struct Ordeal<'a> {
    t: &'a World,
    disk: Disk<'a>,
    image: String,
    baseline: Baseline,
    dice: SmallRng,
}

impl<'a> Ordeal<'a> {
    fn new(t: &'a World) -> Ordeal<'a> {
        let disk = Disk::new(t);
        let image = Image::with_shell().file("large", 0o644, 0, &noise(round::PULLED));
        let image = image.write(&t.dir.join("image"));
        t.sandbox().verb("rm -f --purge").ok();
        let dice = SmallRng::seed_from_u64(setting("MARCOT_TEST_SEED", 1) as u64);
        Ordeal { t, disk, image, baseline: Baseline::take(t), dice }
    }

    /// A round in which the work ends before its moment is checked like any other, but does not count.
    fn run(&mut self, trouble: Trouble, kills: usize) {
        let Ordeal { t, disk, image, baseline, dice } = self;
        // Rounds on `vm` are slow, so they leave out most of what is the same on both backends.
        let pairs = PAIRS
            .into_iter()
            .filter(|(work, victim)| !t.is_vm() || *victim != Victim::Client || *work == Work::Gc);
        let (mut lengths, mut rounds) = (BTreeMap::<Work, Duration>::new(), 0);
        for (kill, (work, victim)) in pairs.cycle().take(kills).enumerate() {
            loop {
                rounds += 1;
                let mut round = Round::prepare(t, work, image, SmallRng::from_rng(dice));
                let length = lengths.entry(work).or_insert(round.pace);
                let moment = length.mul_f64(dice.random());
                let _caption =
                    Caption(format!("kill {kill}: {victim:?} in {work:?} at {moment:?}, {trouble:?}"));
                let ended_early = round.interrupt(victim, moment, trouble, disk);
                round.check(trouble);
                baseline.assert_returns(t, &round.traces);
                // The guess keeps growing, so that the last moments of the work are met too.
                *length = ended_early.map_or(length.mul_f64(1.05), |took| (*length + took) / 2);
                if ended_early.is_none() {
                    break;
                }
            }
        }
        if std::env::var_os("MARCOT_TEST_KILLS").is_some() {
            eprintln!("{}, {trouble:?}: {kills} kills in {rounds} rounds", t.mode.backend());
        }
    }
}

/// Says which round failed.
struct Caption(String);

impl Drop for Caption {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}

fn kills(in_a_short_run: usize) -> usize {
    setting("MARCOT_TEST_KILLS", in_a_short_run)
}

fn a_kill_loses_no_node_and_leaks_nothing(t: &World) {
    Ordeal::new(t).run(Trouble::Nothing, kills(PAIRS.len()));
}

fn a_kill_on_a_full_disk_loses_no_node_and_leaks_nothing(t: &World) {
    Ordeal::new(t).run(Trouble::FullDisk, kills(6));
}

fn power_loss_spares_what_was_synced_and_damages_nothing(t: &World) {
    Ordeal::new(t).run(Trouble::PowerLoss, kills(6));
}

/// They are one test because a VM's home is slow to set up.
fn a_vm_comes_through_kills_a_full_disk_and_power_loss(t: &World) {
    let (mut ordeal, kills) = (Ordeal::new(t), kills(1));
    ordeal.run(Trouble::Nothing, kills);
    ordeal.run(Trouble::FullDisk, kills.div_ceil(8));
    ordeal.run(Trouble::PowerLoss, kills.div_ceil(8));
}
