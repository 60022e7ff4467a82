//! The guest's first process, as its parent handles it.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use marcot_api::{Code, Error, Result};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::SendFlags;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};

use super::ids::Ids;
use super::init::{Descriptors, Plan};
use super::userns::refused;
use crate::handover::for_first_thread;

/// Room for a few frames in each direction. The kernel may grant less.
const CHANNEL_BUFFER: usize = 1 << 20;
/// How much of the agent's output is kept to explain its death.
const LAST_WORDS: usize = 2048;

/// PID 1 of a guest, whose end is the end of all the guest's processes.
#[derive(Clone)]
pub struct Init {
    pub pid: Pid,
    pidfd: Arc<OwnedFd>,
}

impl AsFd for Init {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Init {
    pub fn new(pid: Pid, pidfd: OwnedFd) -> Init {
        Init { pid, pidfd: pidfd.into() }
    }

    /// Passes on what the agent prints until the guest is gone, and tells how it ended.
    pub fn follow(&self, pipe: &PipeReader, console: &dyn Fn(&[u8])) -> String {
        let (mut buffer, mut last) = ([0; 4096], Vec::new());
        while let Ok(length @ 1..) = retry_on_intr(|| rustix::io::read(pipe, &mut buffer)) {
            console(&buffer[..length]);
            last.extend_from_slice(&buffer[..length]);
            last.drain(..last.len().saturating_sub(LAST_WORDS));
        }
        let end = self.reap();
        match String::from_utf8_lossy(&last).trim() {
            "" => end,
            words => format!("{end}: {words}"),
        }
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Waits until no process of the guest is left, and tells how the first one ended.
    fn reap(&self) -> String {
        let status = retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED));
        match status.ok().flatten().map(|status| (status.exit_status(), status.terminating_signal())) {
            Some((Some(code), _)) => format!("the agent exited with status {code}"),
            Some((_, Some(signal))) => format!("the agent was killed by signal {signal}"),
            _ => "the agent ended".into(),
        }
    }
}

/// The guest dies when this is dropped, and when this process does.
pub struct Child {
    pub init: Init,
    control: UnixStream,
    pub console: Arc<PipeReader>,
}

impl Child {
    /// Starts the process, which waits for [`Child::enter_root`]. Also returns the channel to its agent.
    pub fn spawn(ids: &Ids, memory: Option<u64>, layer: BorrowedFd) -> Result<(Child, UnixStream)> {
        let plan = Plan::new(ids, memory);
        let (control, their_control) = UnixStream::pair()?;
        let (channel, their_channel) = UnixStream::pair()?;
        for end in [&channel, &their_channel] {
            rustix::net::sockopt::set_socket_send_buffer_size(end, CHANNEL_BUFFER)
                .map_err(io::Error::from)?;
        }
        let (console, their_console) = io::pipe()?;
        let program = super::program::take()?;
        let fds = Descriptors {
            control: their_control.into(),
            channel: their_channel.into(),
            console: their_console.into(),
            program: program.as_fd(),
            layer,
        };

        let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
        let flags = libc::c_long::from(namespaces | libc::CLONE_PIDFD | libc::SIGCHLD);
        let mut pidfd: libc::c_int = -1;
        let pid = for_first_thread(|| {
            // SAFETY: without a stack this is a fork, whose child keeps to what `init` says and never returns.
            let pid =
                unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut pidfd, 0usize, 0usize) };
            super::checked(pid)?;
            Ok(i32::try_from(pid).ok().and_then(Pid::from_raw).unwrap_or_else(|| {
                // SAFETY: the child never gets to drop its copy.
                unsafe { libc::close(control.as_raw_fd()) };
                plan.run(&fds)
            }))
        });
        let pid = pid?.map_err(|errno: Errno| refused("make the guest's namespaces", errno))?;
        drop(fds);
        // SAFETY: the kernel has just made this descriptor for us.
        let init = Init::new(pid, unsafe { OwnedFd::from_raw_fd(pidfd) });
        let child = Child { init, control, console: console.into() };
        for (file, map) in [("uid_map", &ids.uids), ("gid_map", &ids.gids)] {
            std::fs::write(format!("/proc/{pid}/{file}"), map.for_guest())
                .map_err(|error| refused("map the guest's ids", error))?;
        }
        Ok((child, channel))
    }

    /// Lets the process go on into the mounted root, and become the agent.
    pub fn enter_root(&self) {
        // If it has failed already, `started` tells why.
        let _ = rustix::net::send(&self.control, &[0], SendFlags::NOSIGNAL);
    }

    /// Waits until the agent has been executed.
    pub fn started(&mut self) -> Result<()> {
        let mut report = Vec::new();
        // A process that fails may leave our byte unread, which resets the connection after its report.
        let _ = self.control.read_to_end(&mut report);
        let Some((errno, step)) = report.split_first_chunk() else { return Ok(()) };
        let step = String::from_utf8_lossy(step);
        Err(match Errno::from_raw_os_error(i32::from_ne_bytes(*errno)) {
            Errno::NOTDIR | Errno::LOOP => Error::new(
                Code::InvalidArgument,
                format!("cannot {step}: it is not a directory in the guest"),
            ),
            errno => refused(&step, errno),
        })
    }

    pub fn follow(self, console: &dyn Fn(&[u8])) -> String {
        self.init.follow(&self.console, console)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.init.kill();
        self.init.reap();
    }
}
