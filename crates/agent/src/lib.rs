//! PID 1 in the guest: it answers each [`marcot_protocol::Request`], in a VM or in namespaces.
//!
//! One thread runs the channel and all bookkeeping. Whatever a workload could make wait, such as opening a
//! file or starting a program, happens on another.

mod channel;
mod failure;
mod guest;
mod init;
mod job;
mod paths;
mod server;
mod setup;
mod users;
mod vm;
mod workloads;

use std::process::ExitCode;

/// The program's entry point.
pub fn main() -> ExitCode {
    let in_namespace = std::env::args_os().nth(1).is_some_and(|arg| arg == marcot_protocol::NAMESPACE_FLAG);
    if !rustix::process::getpid().is_init() {
        return ExitCode::FAILURE;
    }
    match init::run(in_namespace) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            failure::log(format_args!("fatal: {failure}"));
            if !in_namespace {
                vm::halt();
            }
            ExitCode::FAILURE
        }
    }
}
