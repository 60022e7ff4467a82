//! Made-up source code.

use std::fmt::Write;
use std::path::Path;

use rand::{Rng, SeedableRng};

/// Text files of 200 bytes to 20 kB, 25 to a directory. No two seeds share a file.
#[allow(clippy::cast_possible_truncation, reason = "the lines of a file are few")]
pub fn write_files(dir: &Path, files: usize, seed: u64) {
    let mut random = rand::rngs::SmallRng::seed_from_u64(seed);
    for index in 0..files {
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
}
