//! The tests that take too long for CI. They are listed as ignored, and `make test-long` runs them.

use std::io::Write;
use std::time::Instant;

use super::Mode;

/// The modules that CI also runs in the modes that repeat another with one difference.
const REPEATED: [&str; 4] = ["basics", "exec", "files", "history"];

pub fn is_long(mode: Mode, remote: bool, module: &str, test: &str) -> bool {
    let on_vm = mode == Mode::Vm && (remote || module == "agents");
    let is_repeat = remote || mode == Mode::Restored;
    on_vm || (is_repeat && !REPEATED.contains(&module)) || test.starts_with("long_")
}

/// Adds the seconds that a test took to the file that `MARCOT_TEST_TIMES` names.
pub fn timed<T>(name: &str, test: impl FnOnce() -> T) -> T {
    let (start, outcome) = (Instant::now(), test());
    if let Some(path) = std::env::var_os("MARCOT_TEST_TIMES") {
        let mut file = std::fs::File::options().create(true).append(true).open(path).unwrap();
        file.write_all(format!("{:.1} {name}\n", start.elapsed().as_secs_f64()).as_bytes()).unwrap();
    }
    outcome
}
