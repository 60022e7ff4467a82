//! The tests that take too long for CI. They are listed as ignored, and `make test-long` runs them.

use super::Mode;

pub fn is_long(mode: Mode, remote: bool, module: &str, test: &str) -> bool {
    let on_vm = mode == Mode::Vm && (remote || module == "agents");
    on_vm || test.starts_with("long_")
}
