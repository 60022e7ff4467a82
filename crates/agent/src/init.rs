//! From the start of the program to the first request.

use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use marcot_protocol::{CHANNEL_FD, Outcome};
use rustix::io::{Errno, FdFlags};
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use rustix::thread::CapabilitySet;

use crate::channel::Channel;
use crate::failure::Context;
use crate::guest::{self, WORKLOAD_CAPABILITIES};
use crate::{server, vm};

/// Threads that start jobs or work on the layer. In a namespace they count among root's processes.
const POOL_THREADS: usize = 6;
/// They never end: a job's first process would take that for the death of its parent.
const POOL_LIFETIME: Duration = Duration::from_secs(1 << 32);

/// Serves until the channel ends.
pub fn run(in_namespace: bool) -> Outcome<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).context("hiding the agent")?;
    let (channel, machine) = if in_namespace {
        (confine()?, None)
    } else {
        let (port, machine) = vm::boot()?;
        (port, Some(machine))
    };
    prepare_process();
    guest::open(in_namespace)?;
    // Otherwise `ps` shows the name of a memfd.
    let _ = rustix::thread::set_name(c"marcot-agent");

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .max_blocking_threads(POOL_THREADS)
        .thread_keep_alive(POOL_LIFETIME)
        .build()
        .context("starting the event loop")?;
    let tasks = tokio::task::LocalSet::new();
    let served = tasks.block_on(&runtime, async {
        let channel = Channel::new(channel, machine.is_some()).context("the channel to the host")?;
        server::serve(channel, machine).await
    });
    // The kernel ends everything with PID 1; a thread that a workload holds up must not delay that.
    std::mem::forget((tasks, runtime));
    served
}

/// Takes the channel, and bounds the capabilities of every program that is started from here on.
fn confine() -> Outcome<OwnedFd> {
    // SAFETY: the backend passes this descriptor, and nothing else in the program uses it.
    let channel = unsafe { OwnedFd::from_raw_fd(CHANNEL_FD) };
    rustix::io::fcntl_setfd(&channel, FdFlags::CLOEXEC).context("the channel to the host")?;

    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !WORKLOAD_CAPABILITIES.contains(capability) {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                // Past the last one that this kernel knows.
                Err(Errno::INVAL) => break,
                result => result.context("bounding capabilities")?,
            }
        }
    }
    let mut sets = rustix::thread::capabilities(None).context("reading capabilities")?;
    sets.inheritable = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, sets).context("bounding capabilities")?;
    Ok(channel)
}

/// Sets what jobs inherit, once, so that starting one does not have to.
fn prepare_process() {
    // It fails if the backend has already made this a session of its own.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir("/");
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let files = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });

    // The kernel drops the signals that PID 1 does not handle, SIGPIPE too. The C library would refuse to
    // reset its own two, which a parent may have left ignored.
    let default_action = [0_u64; 4];
    for signal in 1..=64 {
        // SAFETY: zeros are SIG_DFL in the kernel's structure, which is no larger than this on any architecture.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default_action.as_ptr(), 0_usize, 8_usize) };
    }

    // Frames come and go at a high rate. Left alone, the allocator would map and unmap memory for each.
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set parameters, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}
