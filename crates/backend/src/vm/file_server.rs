//! The process that speaks virtio-fs to a guest, and is therefore trusted no more than QEMU.
//!
//! It is one user of the host without capabilities. Its root holds the shared directories and nothing else, so
//! the kernel keeps it within them and enforces what is read-only.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use libc::*;
use marcot_api::{Code, Error, Result};
use rustix::fs::OFlags;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, DumpableBehavior, Gid, Resource, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use vhost::vhost_user::Listener;
use vhost_user_backend::VhostUserDaemon;
use virtiofsd::passthrough::{Config, PassthroughFs};
use virtiofsd::soft_idmap::cmdline::IdMap;
use virtiofsd::vhost_user::VhostUserFsBackend;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use super::share::Share;
use crate::mounts::{Stage, copy_tree, open_source};

/// Descriptors that the guest cannot use up.
const RESERVE: u64 = 128;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    SYS_close, SYS_copy_file_range, SYS_dup, SYS_fallocate, SYS_fchdir, SYS_fchmod, SYS_fchmodat, SYS_fchownat,
    SYS_fcntl, SYS_fdatasync, SYS_fstat, SYS_fstatfs, SYS_fsync, SYS_ftruncate, SYS_getdents64, SYS_linkat,
    SYS_lseek, SYS_mkdirat, SYS_mknodat, SYS_newfstatat, SYS_openat, SYS_pread64, SYS_preadv, SYS_preadv2,
    SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_read, SYS_readlinkat, SYS_readv, SYS_renameat2, SYS_statx,
    SYS_symlinkat, SYS_syncfs, SYS_umask, SYS_unlinkat, SYS_utimensat, SYS_write, SYS_writev,
    SYS_accept4, SYS_recvmsg, SYS_sendmsg, SYS_shutdown, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2,
    SYS_brk, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap,
    SYS_capget, SYS_clock_gettime, SYS_clone, SYS_exit, SYS_exit_group, SYS_futex, SYS_getegid, SYS_geteuid,
    SYS_getpid, SYS_getrandom, SYS_gettid, SYS_restart_syscall, SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_sched_getaffinity, SYS_sched_yield, SYS_set_robust_list, SYS_setgroups, SYS_sigaltstack,
    #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")] SYS_renameat,
];

/// Serves the [`Share`] in `argument` on the listener that is stdin. Stdout is a socket, which says when to
/// start, and is told whether serving can begin.
pub fn serve_files(argument: &OsStr) -> ! {
    // Until then its parent is a thread that is about to end, which must not be the one that it dies with.
    if rustix::io::retry_on_intr(|| rustix::io::read(io::stdout(), &mut [0])) != Ok(1) {
        std::process::exit(1)
    }
    let share = serde_json::from_slice(argument.as_bytes()).map_err(Error::internal);
    let files = share.and_then(|share| confine(&share));
    let _ = serde_json::to_writer(io::stdout(), &files.as_ref().map(drop)).map(|()| io::stdout().flush());
    let Ok(files) = files else { std::process::exit(1) };
    let failed = |cause: &dyn std::fmt::Debug| -> ! {
        eprintln!("marcot: the file server: {cause:?}");
        std::process::exit(1)
    };
    let backend = Arc::new(VhostUserFsBackend::new(files).unwrap_or_else(|error| failed(&error)));
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let mut daemon =
        VhostUserDaemon::new("share".into(), backend, memory).unwrap_or_else(|error| failed(&error));
    // SAFETY: nothing else in this process reads stdin.
    daemon.start(&mut unsafe { Listener::from_raw_fd(0) }).unwrap_or_else(|error| failed(&error));
    // It ends with an error, whichever way QEMU has gone.
    let _ = daemon.wait();
    std::process::exit(0)
}

/// The host's user and group that does the guest's work: the caller, or for root the owner of the directories.
fn owner(share: &Share, owners: &[(u32, u32)]) -> Result<(Uid, Gid)> {
    if !process::geteuid().is_root() {
        return Ok((process::geteuid(), process::getegid()));
    }
    let mut writable = share.binds.iter().zip(owners).filter(|(bind, _)| !bind.read_only);
    let (first, owner) = writable.next().unwrap_or((&share.binds[0], &owners[0]));
    if let Some((other, _)) = writable.find(|(_, other)| other.0 != owner.0) {
        let (first, other) = (first.source.display(), other.source.display());
        return Err(Error::invalid(format!(
            "{first} and {other} have different owners, and a VM writes as one user"
        ))
        .hint("mount one of them with :ro"));
    }
    Ok((Uid::from_raw(owner.0), Gid::from_raw(owner.1)))
}

fn confine(share: &Share) -> Result<PassthroughFs> {
    let open = |bind: &crate::mounts::Bind| open_source(&bind.source, OFlags::PATH).map(|(_, stat)| stat);
    let sources = share.binds.iter().map(open).collect::<Result<Vec<_>>>()?;
    let (user, group) = owner(share, &Vec::from_iter(sources.iter().map(|it| (it.st_uid, it.st_gid))))?;
    let refused = |error: io::Error| {
        Error::new(Code::Unsupported, format!("cannot confine the server of the live mounts: {error}"))
            .hint("it needs user namespaces; `marcot doctor` checks them")
    };

    let privileged = leave_namespaces(user, group).map_err(refused)?;
    // The library reopens files through this directory. As a mount of its own it has no parent.
    let descriptors =
        File::open("/proc/self/fd").and_then(|dir| copy_tree(dir, false, None)).map_err(refused)?;
    let stage = Stage::new(Path::new("/proc")).map_err(refused)?;
    share.binds.iter().try_for_each(|bind| stage.bind(bind, |_| Ok(None)))?;
    drop(stage);
    enter_stage(privileged.then_some((user, group))).map_err(refused)?;

    let everyone = |own, shown| {
        let inward = IdMap::SquashGuest { from_guest: 0, to_host: own, count: u32::MAX };
        Some(vec![inward, IdMap::Host { from_host: own, to_guest: shown, count: 1 }])
    };
    let config = Config {
        // The guest looks up every name anew, which brings fresh attributes too. So it sees the host's changes at
        // once, and forgets the files that it does not use, each of which takes a descriptor here.
        entry_timeout: Duration::ZERO,
        attr_timeout: Duration::from_secs(1),
        readdirplus: false,
        // Inode numbers of different file systems may collide.
        announce_submounts: BTreeSet::from_iter(sources.iter().map(|it| it.st_dev)).len() > 1,
        proc_sfd_rawfd: Some(descriptors.into()),
        uid_map: everyone(user.as_raw(), share.user.0),
        gid_map: everyone(group.as_raw(), share.user.1),
        guest_fd_limit: process::getrlimit(Resource::Nofile)
            .current
            .map_or(u64::MAX, |it| it.saturating_sub(RESERVE)),
        ..Config::default()
    };
    // The library must find out that it has no `openat2`, whose mode no filter can see.
    for filter in filters().map_err(Error::internal)? {
        seccompiler::apply_filter(&filter).map_err(|error| refused(io::Error::other(error)))?;
    }
    Ok(PassthroughFs::new(config)?)
}

fn become_user(user: Uid, group: Gid) -> io::Result<()> {
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    // Otherwise its own files in /proc would be root's.
    Ok(process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Returns whether the process is still the host's root, which can reach every source.
fn leave_namespaces(user: Uid, group: Gid) -> io::Result<bool> {
    // SAFETY: these leave the descriptors alone.
    let unshare = |flags| unsafe { thread::unshare_unsafe(flags) };
    let others = UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    let privileged = unshare(others).is_ok();
    if !privileged {
        if user != process::geteuid() || group != process::getegid() {
            become_user(user, group)?;
        }
        unshare(others | UnshareFlags::NEWUSER)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.as_raw()))?;
        std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", group.as_raw()))?;
    }
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(privileged)
}

/// Makes the stage the root, and gives up every privilege.
fn enter_stage(owner: Option<(Uid, Gid)>) -> io::Result<()> {
    process::chdir("/proc")?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    mount::mount_remount(
        "/",
        MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV,
        c"",
    )?;
    let each = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    each.map_while(|capability| thread::remove_capability_from_bounding_set(capability).ok()).count();
    owner.map_or(Ok(()), |(user, group)| become_user(user, group))?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    process::setrlimit(Resource::Core, process::Rlimit { current: Some(0), maximum: Some(0) })?;
    // If the supervisor has died before this, the closed socket ends the process.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    thread::set_name(c"marcot-files")?;
    Ok(process::setsid().map(drop)?)
}

fn filters() -> Result<[BpfProgram; 3], seccompiler::BackendError> {
    let masked = |argument, mask: u32, value: u32| {
        let test = SeccompCmpOp::MaskedEq(mask.into());
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into())?])
    };
    let filter = |rules: BTreeMap<c_long, Vec<SeccompRule>>, others, matching| {
        SeccompFilter::new(rules, others, matching, std::env::consts::ARCH.try_into()?)?.try_into()
    };
    let fail = |errno: c_int| SeccompAction::Errno(errno.cast_unsigned());

    // A file with one of these bits would lend the owner's rights to any user of the host.
    let mut forbidden = BTreeMap::new();
    for (call, mode) in [(SYS_fchmod, 1), (SYS_fchmodat, 2), (SYS_mknodat, 2), (SYS_openat, 3)] {
        forbidden.insert(call, vec![masked(mode, S_ISUID, S_ISUID)?, masked(mode, S_ISGID, S_ISGID)?]);
    }
    forbidden.insert(SYS_clone, vec![masked(0, CLONE_THREAD.cast_unsigned(), 0)?]);
    // The library takes on the groups of the guest's process, all of which stand for the one that it has.
    let pretended = BTreeMap::from([(SYS_setgroups, Vec::new())]);
    Ok([
        filter(forbidden, SeccompAction::Allow, fail(EPERM))?,
        filter(pretended, SeccompAction::Allow, fail(0))?,
        filter(ALLOWED.iter().map(|call| (*call, Vec::new())).collect(), fail(ENOSYS), SeccompAction::Allow)?,
    ])
}
