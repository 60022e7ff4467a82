//! Builds the agent as a static program for the host's own target, for `marcot` to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn var(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn main() {
    let workspace = PathBuf::from(var("CARGO_MANIFEST_DIR")).join("../..");
    for input in ["crates/agent", "crates/capture", "crates/protocol", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }

    link_libcap_ng_statically();

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. All profiles, and clippy, share one build of the agent.
    let out = PathBuf::from(var("OUT_DIR"));
    let target_dir = out.ancestors().nth(4).unwrap_or(&out).join("guest");
    let target = var("TARGET");
    let status = Command::new(var("CARGO"))
        .current_dir(&workspace)
        .args(["build", "--package=marcot-agent", "--example=marcot-agent", "--profile=agent"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "the agent did not build; it needs the static C library (Debian: libc6-dev)");

    let agent = target_dir.join(target).join("agent/examples/marcot-agent");
    std::fs::copy(agent, out.join("agent")).expect("cannot copy the agent");
}

/// virtiofsd asks for the shared library. Where there is a static one, the linker then has no use for that.
fn link_libcap_ng_statically() {
    let compiler = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let found = Command::new(compiler).arg("-print-file-name=libcap-ng.a").output();
    let archive =
        PathBuf::from(found.map_or(String::new(), |it| String::from_utf8_lossy(&it.stdout).trim().into()));
    if let Some(dir) = archive.parent().filter(|dir| dir.is_absolute()) {
        let own = PathBuf::from(var("OUT_DIR"));
        // A search path with all of the system's libraries in it could change what other crates get.
        std::fs::copy(dir.join("libcap-ng.a"), own.join("libmarcot-cap-ng.a"))
            .expect("cannot copy libcap-ng");
        println!("cargo::rustc-link-search=native={}", own.display());
        println!("cargo::rustc-link-lib=static:+whole-archive=marcot-cap-ng");
    }
}
