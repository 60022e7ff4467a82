//! Nothing but dependencies, none of which it links.
//!
//! Cargo gives a dependency the features that the packages of one command ask for, so `cargo install`, maturin
//! and `cargo test --workspace` would each build most crates anew. With this crate under the program and the
//! Python SDK, all three share one build. If it falls behind, that costs only time.
