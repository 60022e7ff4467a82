//! PID 1 in the guest: it answers each [`marcot_protocol::Request`], in a VM or in namespaces.
//!
//! One thread runs the channel and all bookkeeping. Whatever a workload could make wait, such as opening a
//! file or starting a program, happens on another.

mod calls;
mod channel;
mod failure;
mod file;
mod guest;
mod hooks;
mod init;
mod job;
mod mounts;
mod paths;
mod secrets;
mod server;
mod setup;
mod sockets;
mod tasks;
mod users;
mod vm;
mod workloads;

use std::process::ExitCode;

/// Runs as the agent, or for anybody else as the guest's `marcot` command.
pub fn main() -> ExitCode {
    let in_namespace = std::env::args_os().nth(1).is_some_and(|arg| arg == marcot_protocol::NAMESPACE_FLAG);
    let in_vm = std::env::args_os().next().is_some_and(|name| name == "/init");
    // Being PID 1 is not enough to tell: a workload may have a PID namespace of its own.
    if !(rustix::process::getpid().is_init() && (in_namespace || in_vm)) {
        return calls::client();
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
