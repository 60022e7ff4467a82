//! The guest's first process, from `clone` to the agent.
//!
//! It is the copy of a process with many threads, so it takes no lock, allocates nothing, and changes ids by
//! bare system calls.

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null;

use marcot_protocol::{CHANNEL_FD, NAMESPACE_FLAG};
use rustix::fs::{CWD, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::{Errno, retry_on_intr};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};
use rustix::net::{AddressFamily, SendFlags, SocketType};
use rustix::process::{self, Signal};
use rustix::thread::{self, UnshareFlags};

use super::files::open_dir;
use super::ids::Ids;
use super::userns::unshare;
use super::{checked, seccomp};

/// Where the overlay is mounted, in the layer's directory.
pub const MOUNT_POINT: &CStr = c"root";

const DEVICES: [(&CStr, &CStr); 6] = [
    (c"/dev/null", c"dev/null"),
    (c"/dev/zero", c"dev/zero"),
    (c"/dev/full", c"dev/full"),
    (c"/dev/random", c"dev/random"),
    (c"/dev/urandom", c"dev/urandom"),
    (c"/dev/tty", c"dev/tty"),
];
const LINKS: [(&CStr, &CStr); 5] = [
    (c"/proc/self/fd", c"dev/fd"),
    (c"/proc/self/fd/0", c"dev/stdin"),
    (c"/proc/self/fd/1", c"dev/stdout"),
    (c"/proc/self/fd/2", c"dev/stderr"),
    (c"pts/ptmx", c"dev/ptmx"),
];
const READ_ONLY: [&CStr; 5] = [c"proc/bus", c"proc/fs", c"proc/irq", c"proc/sys", c"proc/sysrq-trigger"];
/// What these tell is about the host.
const MASKED: [&CStr; 12] = [
    c"proc/acpi",
    c"proc/asound",
    c"proc/interrupts",
    c"proc/kcore",
    c"proc/keys",
    c"proc/latency_stats",
    c"proc/sched_debug",
    c"proc/scsi",
    c"proc/timer_list",
    c"proc/timer_stats",
    c"sys/devices/virtual/powercap",
    c"sys/firmware",
];

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Everything that needs allocating.
pub struct Plan {
    filter: Vec<libc::sock_filter>,
    flag: CString,
    ping_groups: String,
    terminals: &'static CStr,
    run: CString,
    shm: CString,
    drop_groups: bool,
}

/// What the process inherits.
pub struct Descriptors<'a> {
    /// The parent sends one byte once ids and root are ready. A step that fails is sent back: its errno, then its
    /// name.
    pub control: OwnedFd,
    pub channel: OwnedFd,
    pub console: OwnedFd,
    pub program: BorrowedFd<'a>,
    pub layer: BorrowedFd<'a>,
}

type Failure = (&'static str, Errno);

fn step<T>(name: &'static str, outcome: Result<T, Errno>) -> Result<T, Failure> {
    outcome.map_err(|errno| (name, errno))
}

impl Plan {
    pub fn new(ids: &Ids, memory: Option<u64>) -> Plan {
        let text = |text: String| CString::new(text).expect("no NUL");
        // No process can be killed to free a tmpfs, so full ones must leave memory for commands.
        let size = memory.map_or(String::new(), |bytes| format!(",size={}", (bytes / 4).max(1)));
        // The kernel keeps the range in the host's ids, where it must ascend and fit 31 bits.
        let last = (ids.gids.count() - 1).min(65535);
        let host = |id| ids.gids.to_host(id).and_then(|id| i32::try_from(id).ok());
        Plan {
            filter: seccomp::filter(),
            flag: text(NAMESPACE_FLAG.into()),
            ping_groups: format!("0 {}", if host(last) > host(0) { last } else { 0 }),
            terminals: if last >= 5 { c"ptmxmode=0666,mode=0620,gid=5" } else { c"ptmxmode=0666,mode=0620" },
            run: text(format!("mode=755{size}")),
            shm: text(format!("mode=1777{size}")),
            drop_groups: !ids.is_single(),
        }
    }

    /// Becomes the agent, or reports why not and exits.
    pub fn run(&self, fds: &Descriptors) -> ! {
        // A copy that placing the agent's descriptors cannot overwrite.
        if let Ok(control) = high(&fds.control) {
            let Err((name, errno)) = self.become_agent(fds, &control);
            for part in [&errno.raw_os_error().to_ne_bytes(), name.as_bytes()] {
                let _ = rustix::net::send(&control, part, SendFlags::NOSIGNAL);
            }
        }
        // SAFETY: it ends the process without running the parent's exit handlers.
        unsafe { libc::_exit(1) }
    }

    fn become_agent(&self, fds: &Descriptors, control: &OwnedFd) -> Result<Infallible, Failure> {
        let hear_parent = || match retry_on_intr(|| rustix::io::read(control, &mut [0])) {
            Ok(1) => Ok(()),
            outcome => Err(("hear from the supervisor", outcome.err().unwrap_or(Errno::PIPE))),
        };
        // SAFETY: a zeroed set is empty. Blocked signals would outlive `exec`.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) };
        step("start a session", process::setsid())?;
        // What is slow and needs no files is done while the parent mounts the overlay.
        step("make a network namespace", unshare(UnshareFlags::NEWNET))?;
        step("bring up the loopback interface", raise_loopback())?;
        step("leave the host's session keyring", leave_keyring())?;
        step("install the seccomp filter", seccomp::install(&self.filter))?;
        hear_parent()?;

        step("enter the layer", process::fchdir(fds.layer))?;
        step("make a mount namespace", unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP))?;
        // An inherited mount is locked in place, and cannot become the root.
        step("bind the root", mount_bind(MOUNT_POINT, MOUNT_POINT))?;
        step("enter the root", process::chdir(MOUNT_POINT))?;
        if self.drop_groups {
            step("drop the host's groups", thread::set_thread_groups(&[]))?;
        }
        step("become the guest's root", thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT))?;
        step("become the guest's root", thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))?;
        // A change of ids clears this. The empty message fails if the parent has died before it.
        step(
            "tie the guest to its supervisor",
            process::set_parent_process_death_signal(Some(Signal::KILL)),
        )?;
        step("reach the supervisor", rustix::net::send(control, &[], SendFlags::NOSIGNAL))?;

        process::umask(Mode::from_raw_mode(0o022));
        self.mount_all()?;
        step("pivot to the root", process::pivot_root(c".", c"."))?;
        step("drop the host's root", unmount(c".", UnmountFlags::DETACH))?;
        step("enter the root", process::chdir(c"/"))?;
        let program = step("place the agent's descriptors", place_descriptors(fds))?;

        let arguments = [c"marcot-agent".as_ptr(), self.flag.as_ptr(), null()];
        let (fd, empty) = (program.as_raw_fd(), c"".as_ptr());
        // SAFETY: both lists end in a null pointer; the environment is only that.
        let status = unsafe {
            libc::syscall(libc::SYS_execveat, fd, empty, &arguments, &arguments[2], libc::AT_EMPTY_PATH)
        };
        Err(("execute the agent", checked(status).err().unwrap_or(Errno::NOEXEC)))
    }

    /// Mounts below the current directory.
    fn mount_all(&self) -> Result<(), Failure> {
        // Nothing runs in this root yet, so what is no link now stays none.
        let fresh = |kind: &CStr, path: &CStr, flags, options: &CStr| {
            open_dir(CWD, path)?;
            mount(kind, path, kind, flags, options)
        };
        let make = |kind, path, flags, options| {
            rustix::fs::mkdir(path, Mode::from_raw_mode(0o755))?;
            mount(kind, path, kind, flags, options)
        };
        let (no_devices, no_programs) = (INERT - MountFlags::NOEXEC, INERT - MountFlags::NODEV);
        step("mount /proc", fresh(c"proc", c"proc", INERT, c""))?;
        step("mount /sys", fresh(c"sysfs", c"sys", INERT | MountFlags::RDONLY, c""))?;
        step("mount /run", fresh(c"tmpfs", c"run", no_devices, &self.run))?;
        step("bring in the mounts", super::mounts::bring_stage())?;
        step("mount /dev", fresh(c"tmpfs", c"dev", no_devices, c"mode=755,size=1m"))?;
        step("mount /dev/pts", make(c"devpts", c"dev/pts", no_programs, self.terminals))?;
        step("mount /dev/shm", make(c"tmpfs", c"dev/shm", no_devices, &self.shm))?;
        step("mount /dev/mqueue", unless(Errno::NODEV, make(c"mqueue", c"dev/mqueue", INERT, c"")))?;
        for (device, path) in DEVICES {
            step("make a device", rustix::fs::mknodat(CWD, path, FileType::RegularFile, Mode::empty(), 0))?;
            step("bind a device", mount_bind(device, path))?;
        }
        for (target, path) in LINKS {
            step("make a link in /dev", rustix::fs::symlink(target, path))?;
        }

        step("open the low ports", set(c"proc/sys/net/ipv4/ip_unprivileged_port_start", "0"))?;
        step("allow ping", set(c"proc/sys/net/ipv4/ping_group_range", &self.ping_groups))?;
        for path in READ_ONLY {
            let flags = MountFlags::BIND | MountFlags::RDONLY | INERT;
            let bound = mount_bind(path, path).and_then(|()| mount_remount(path, flags, c""));
            step("make part of /proc read-only", unless(Errno::NOENT, bound))?;
        }
        for path in MASKED {
            let masked =
                rustix::fs::stat(path).and_then(|stat| match FileType::from_raw_mode(stat.st_mode) {
                    FileType::Directory => {
                        mount(c"tmpfs", path, c"tmpfs", INERT | MountFlags::RDONLY, c"mode=555")
                    }
                    _ => mount_bind(c"dev/null", path),
                });
            step("mask part of /proc or /sys", unless(Errno::NOENT, masked))?;
        }
        Ok(())
    }
}

/// Passes over the error by which a kernel says that it lacks something.
fn unless(absent: Errno, outcome: Result<(), Errno>) -> Result<(), Errno> {
    outcome.or_else(|errno| if errno == absent { Ok(()) } else { Err(errno) })
}

fn set(path: &CStr, value: &str) -> Result<(), Errno> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value.as_bytes()).map(drop)
}

fn raise_loopback() -> Result<(), Errno> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: a zeroed request is valid, and the kernel only reads it.
    checked(unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        (request.ifr_name[0], request.ifr_name[1]) = (b'l' as _, b'o' as _);
        request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().map_err(|_| Errno::INVAL)?;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    })
}

/// The filter keeps the guest from every key call besides, so a user's quota of 200 keys need not cap its
/// sandboxes.
fn leave_keyring() -> Result<(), Errno> {
    // SAFETY: a null name asks for a new keyring.
    let status = unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, null::<u8>()) };
    unless(Errno::DQUOT, unless(Errno::NOSYS, checked(status)))
}

fn high(fd: impl AsFd) -> Result<OwnedFd, Errno> {
    rustix::io::fcntl_dupfd_cloexec(fd, CHANNEL_FD + 1)
}

/// Leaves only the standard three and the channel open across `exec`, and returns the program.
fn place_descriptors(fds: &Descriptors) -> Result<OwnedFd, Errno> {
    let (program, console, channel) = (high(fds.program)?, high(&fds.console)?, high(&fds.channel)?);
    let null = high(rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)?;
    for (from, to) in [(&null, 0), (&console, 1), (&console, 2), (&channel, CHANNEL_FD)] {
        // SAFETY: nothing uses what was at these numbers again.
        checked(unsafe { libc::dup2(from.as_raw_fd(), to) })?;
    }
    // SAFETY: it only marks descriptors.
    checked(unsafe {
        libc::syscall(libc::SYS_close_range, CHANNEL_FD + 1, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
    })?;
    Ok(program)
}
