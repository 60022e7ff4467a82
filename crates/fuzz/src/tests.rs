//! Each target takes its seeds, and survives a few changes to them.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn shake(seeds: Vec<Vec<u8>>, run: fn(&[u8]) -> bool) {
    let (mut random, mut refused) = (SmallRng::seed_from_u64(1), 0);
    for (number, seed) in seeds.iter().enumerate() {
        assert!(run(seed), "seed {number} is refused");
    }
    for (round, seed) in seeds.iter().cycle().take(24).enumerate() {
        let (mut input, at) = (seed.clone(), random.random_range(0..seed.len()));
        match round % 3 {
            0 => input.truncate(at),
            1 => input.insert(at, random.random()),
            _ => input[at] = random.random(),
        }
        refused += usize::from(!run(&input));
    }
    assert!(refused > 0);
}

macro_rules! targets {
    ($($target:ident),+) => {$(
        #[test]
        fn $target() {
            shake(crate::$target::seeds(), crate::$target::run);
        }
    )+};
}

targets!(bundles, frames, layers, packets, packs, requests, rules, trees);
