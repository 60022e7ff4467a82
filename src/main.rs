//! The `marcot` command: it parses, calls the SDK, and prints. Every rule lives behind the SDK.

mod args;
mod job;
mod output;
mod reference;
mod session;
mod show;
mod terminal;
mod verbs;

use std::ffi::OsString;
use std::time::Duration;

use clap::Parser;
use marcot::api::{Result, Started};

use crate::args::{Cli, Manner};
use crate::output::Output;

/// `upgrade` goes by it, so a build between two releases may be given one of its own.
const VERSION: &str = match option_env!("MARCOT_BUILD_VERSION") {
    Some(version) => version,
    None => env!("CARGO_PKG_VERSION"),
};

/// How a verb ended, short of an error.
type Status = u8;

const SUCCESS: Status = 0;
const FAILURE: Status = 1;
const USAGE: Status = 2;

fn main() {
    marcot::run_internal();
    keep_freed_memory();
    let words: Vec<OsString> = std::env::args_os().collect();
    let status = match Cli::try_parse_from(&words) {
        Ok(cli) => run(cli),
        Err(error) => args::explain(&error, Manner::of(&words)),
    };
    std::process::exit(status.into());
}

/// Streams free and allocate large chunks by turns. Left alone, glibc gives a third of them back to the
/// kernel, and then faults them in again.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only tune the allocator, and there is no other thread yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}

fn run(cli: Cli) -> Status {
    // Either flag wins over both variables.
    if cli.host.is_some() || cli.on.is_some() {
        for (name, value) in [("MARCOT_HOST", cli.host), ("MARCOT_ON", cli.on.map(|on| on.to_string()))] {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::set_var(name, value.unwrap_or_default()) };
        }
    }
    let out = Output::new(cli.json);
    let runs_command = cli.verb.runs_command();
    let status = block_on(cli.verb.run(&out));
    let delivered = out.delivered();
    match status.and_then(|status| delivered.map(|()| status)) {
        Ok(status) => status,
        Err(error) if runs_command => {
            let status = job::status_of(&error);
            out.error(&error.started(Started::Unknown));
            status
        }
        Err(error) => {
            out.error(&error);
            FAILURE
        }
    }
}

fn block_on(work: impl Future<Output = Result<Status>>) -> Result<Status> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // Blocking work that nobody waits for any more gets a moment to remove what it left half made.
    runtime.shutdown_timeout(if result.is_ok() { Duration::ZERO } else { Duration::from_secs(1) });
    result
}
