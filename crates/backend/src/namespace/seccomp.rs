//! The system calls that a guest may make.
//!
//! The kernel compiles and analyses a filter at every start, so this one tests runs of numbers and stays
//! near two hundred instructions.

use std::mem::offset_of;

use libc::*;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Files.
    SYS_chdir, SYS_chroot, SYS_close, SYS_close_range, SYS_copy_file_range, SYS_dup, SYS_dup3, SYS_faccessat,
    SYS_faccessat2, SYS_fadvise64, SYS_fallocate, SYS_fchdir, SYS_fchmod, SYS_fchmodat, SYS_fchown,
    SYS_fchownat, SYS_fcntl, SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fstatfs, SYS_fsync, SYS_ftruncate,
    SYS_getcwd, SYS_getdents64, SYS_ioctl, SYS_linkat, SYS_lseek, SYS_mkdirat, SYS_mknodat,
    SYS_name_to_handle_at, SYS_newfstatat, SYS_openat, SYS_openat2, SYS_pipe2, SYS_pread64, SYS_preadv,
    SYS_preadv2, SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_read, SYS_readahead, SYS_readlinkat, SYS_readv,
    SYS_renameat2, SYS_sendfile, SYS_splice, SYS_statfs, SYS_statx, SYS_symlinkat, SYS_sync, SYS_syncfs,
    SYS_tee, SYS_truncate, SYS_umask, SYS_unlinkat, SYS_utimensat, SYS_vmsplice, SYS_write, SYS_writev,
    SYS_fgetxattr, SYS_flistxattr, SYS_fremovexattr, SYS_fsetxattr, SYS_getxattr, SYS_lgetxattr,
    SYS_listxattr, SYS_llistxattr, SYS_lremovexattr, SYS_lsetxattr, SYS_removexattr, SYS_setxattr,
    SYS_io_cancel, SYS_io_destroy, SYS_io_getevents, SYS_io_setup, SYS_io_submit,
    // Waiting.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_futex,
    SYS_futex_waitv, SYS_inotify_add_watch, SYS_inotify_init1, SYS_inotify_rm_watch, SYS_ppoll, SYS_pselect6,
    // Memory.
    SYS_brk, SYS_get_mempolicy, SYS_madvise, SYS_mbind, SYS_membarrier, SYS_memfd_create, SYS_mincore,
    SYS_mlock, SYS_mlock2, SYS_mlockall, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_msync, SYS_munlock,
    SYS_munlockall, SYS_munmap, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, SYS_remap_file_pages,
    SYS_set_mempolicy,
    // Processes.
    SYS_clone, SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_get_robust_list, SYS_getcpu,
    SYS_getpgid, SYS_getpid, SYS_getppid, SYS_getpriority, SYS_getrandom, SYS_getrusage, SYS_getsid,
    SYS_gettid, SYS_ioprio_get, SYS_ioprio_set, SYS_personality, SYS_pidfd_open, SYS_prctl, SYS_prlimit64,
    SYS_process_mrelease, SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace, SYS_rseq,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sched_getaffinity, SYS_sched_getattr,
    SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_rr_get_interval, SYS_sched_setaffinity,
    SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler, SYS_sched_yield, SYS_set_robust_list,
    SYS_set_tid_address, SYS_setpgid, SYS_setpriority, SYS_setsid, SYS_sysinfo, SYS_uname, SYS_wait4,
    SYS_waitid,
    // Credentials, and giving up more.
    SYS_capget, SYS_capset, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getgroups, SYS_getresgid, SYS_getresuid,
    SYS_getuid, SYS_setfsgid, SYS_setfsuid, SYS_setgid, SYS_setgroups, SYS_setregid, SYS_setresgid,
    SYS_setresuid, SYS_setreuid, SYS_setuid, SYS_landlock_add_rule, SYS_landlock_create_ruleset,
    SYS_landlock_restrict_self, SYS_seccomp,
    // Signals.
    SYS_kill, SYS_pidfd_send_signal, SYS_restart_syscall, SYS_rt_sigaction, SYS_rt_sigpending,
    SYS_rt_sigprocmask, SYS_rt_sigqueueinfo, SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigtimedwait,
    SYS_rt_tgsigqueueinfo, SYS_sigaltstack, SYS_signalfd4, SYS_tgkill, SYS_tkill,
    // Time. No namespace has the capability to set it.
    SYS_adjtimex, SYS_clock_adjtime, SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_getitimer,
    SYS_gettimeofday, SYS_nanosleep, SYS_setitimer, SYS_timer_create, SYS_timer_delete, SYS_timer_getoverrun,
    SYS_timer_gettime, SYS_timer_settime, SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime,
    SYS_times,
    // Sockets and IPC.
    SYS_accept, SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname, SYS_getsockopt,
    SYS_listen, SYS_recvfrom, SYS_recvmmsg, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg, SYS_sendto,
    SYS_setsockopt, SYS_shutdown, SYS_socket, SYS_socketpair, SYS_mq_getsetattr, SYS_mq_notify, SYS_mq_open,
    SYS_mq_timedreceive, SYS_mq_timedsend, SYS_mq_unlink, SYS_msgctl, SYS_msgget, SYS_msgrcv, SYS_msgsnd,
    SYS_semctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_shmat, SYS_shmctl, SYS_shmdt, SYS_shmget,
    // For the agent. Workloads lack the capability that these need.
    SYS_mount, SYS_umount2, SYS_pivot_root, SYS_sethostname, SYS_setdomainname, SYS_unshare,
    // The same on every architecture: cachestat, fchmodat2, map_shadow_stack, futex_wake, futex_wait,
    // futex_requeue, mseal, and setxattrat to removexattrat.
    451, 452, 453, 454, 455, 456, 462, 463, 464, 465, 466,
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_HERE: &[c_long] = &[
    SYS_access, SYS_alarm, SYS_arch_prctl, SYS_chmod, SYS_chown, SYS_creat, SYS_dup2, SYS_epoll_create,
    SYS_epoll_wait, SYS_eventfd, SYS_fork, SYS_futimesat, SYS_getdents, SYS_getpgrp, SYS_getrlimit,
    SYS_inotify_init, SYS_lchown, SYS_link, SYS_lstat, SYS_mkdir, SYS_mknod, SYS_open, SYS_pause, SYS_pipe,
    SYS_poll, SYS_readlink, SYS_rename, SYS_renameat, SYS_rmdir, SYS_select, SYS_setrlimit, SYS_signalfd,
    SYS_stat, SYS_symlink, SYS_sync_file_range, SYS_time, SYS_unlink, SYS_utime, SYS_utimes, SYS_vfork,
];

/// renameat, sync_file_range, getrlimit and setrlimit.
#[cfg(target_arch = "aarch64")]
const ALLOWED_HERE: &[c_long] = &[38, 84, 163, 164];

/// These fail as they do for want of a privilege. All others seem not to exist, so that programs fall back:
/// from `clone3`, whose flags a filter cannot read, to `clone`.
#[rustfmt::skip]
const FORBIDDEN: &[c_long] = &[
    SYS_acct, SYS_bpf, SYS_clock_settime, SYS_delete_module, SYS_finit_module, SYS_init_module, SYS_kexec_load,
    SYS_open_by_handle_at, SYS_perf_event_open, SYS_reboot, SYS_setns, SYS_settimeofday,
    SYS_swapoff, SYS_swapon, SYS_syslog, SYS_userfaultfd,
];

const SOCKET_FAMILIES: [c_int; 5] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK, AF_PACKET];

fn word(value: impl TryInto<u32>) -> u32 {
    value.try_into().ok().expect("a constant of 32 bits")
}

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code.try_into().expect("an opcode"), jt, jf, k }
}

fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, word(offset), 0, 0)
}

/// The low half of an argument, which is all that the kernel reads of those tested here.
fn load_argument(index: usize) -> sock_filter {
    load(offset_of!(seccomp_data, args) + 8 * index)
}

fn answer(action: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, action, 0, 0)
}

fn fail(errno: c_int) -> u32 {
    SECCOMP_RET_ERRNO | word(errno)
}

/// Runs `body`, which must answer, if the loaded word passes the test.
fn when(test: u32, value: impl TryInto<u32>, body: &[sock_filter]) -> Vec<sock_filter> {
    let skip = body.len().try_into().expect("a short body");
    [&[instruction(BPF_JMP | test | BPF_K, word(value), 0, skip)], body].concat()
}

pub fn filter() -> Vec<sock_filter> {
    let (allow, forbid) = ([answer(SECCOMP_RET_ALLOW)], [answer(fail(EPERM))]);
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH, 1, 0),
        answer(SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
    ];

    let no_user_namespace = [&[load_argument(0)], &*when(BPF_JSET, CLONE_NEWUSER, &forbid), &allow].concat();
    let no_typing = [TIOCSTI, TIOCLINUX].map(|request| when(BPF_JEQ, request, &forbid)).concat();
    let no_typing = [&[load_argument(1)], &*no_typing, &allow].concat();
    let families = SOCKET_FAMILIES.map(|family| when(BPF_JEQ, family, &allow)).concat();
    let families = [&[load_argument(0)], &*families, &[answer(fail(EAFNOSUPPORT))]].concat();
    for (call, rule) in [
        (SYS_ioctl, &no_typing),
        (SYS_clone, &no_user_namespace),
        (SYS_unshare, &no_user_namespace),
        (SYS_socket, &families),
        (SYS_socketpair, &families),
    ] {
        program.extend(when(BPF_JEQ, call, rule));
    }

    let allowed = ALLOWED.iter().chain(ALLOWED_HERE).map(|&call| (call, SECCOMP_RET_ALLOW));
    let mut calls: Vec<_> = allowed.chain(FORBIDDEN.iter().map(|&call| (call, fail(EPERM)))).collect();
    calls.sort_unstable();
    // Answers for the numbers below `end` that no earlier test has taken.
    let below = |end, action| [instruction(BPF_JMP | BPF_JGE | BPF_K, word(end), 1, 0), answer(action)];
    let mut next = 0;
    for run in calls.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1) {
        let (first, action) = run[0];
        if first > next {
            program.extend(below(first, fail(ENOSYS)));
        }
        next = run[run.len() - 1].0 + 1;
        program.extend(below(next, action));
    }
    program.push(answer(fail(ENOSYS)));
    program
}

/// Binds the calling thread and all that it starts. It does not allocate, and sets no `no_new_privs`, so it
/// needs CAP_SYS_ADMIN.
pub fn install(filter: &[sock_filter]) -> Result<(), rustix::io::Errno> {
    let len = filter.len().try_into().map_err(|_| rustix::io::Errno::INVAL)?;
    let program = sock_fprog { len, filter: filter.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the program, which outlives the call.
    super::checked(unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) })
}
