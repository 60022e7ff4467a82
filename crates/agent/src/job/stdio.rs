//! The pipes or the terminal of a job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use marcot_protocol::job::{Spawn, Window};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};

use crate::guest::guest;
use crate::users::Account;

/// The size that a pipe gets once it has proved busy. All pipes of a user share one budget.
pub const BUSY_PIPE: usize = 1 << 20;
/// The size that a pipe starts with.
pub const PLAIN_PIPE: usize = 64 << 10;

/// One side of a job's standard streams.
pub enum Ends {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

impl Ends {
    /// The agent's side, which does not block, and the job's.
    pub fn open(spawn: &Spawn, account: &Account) -> io::Result<(Ends, Ends)> {
        // Opening /dev/stdout checks the permissions of what it leads to. An id that cannot be had is reported later.
        let give = |fd: &OwnedFd| {
            if !account.uid.is_root() {
                let _ = rustix::fs::fchown(fd, Some(account.uid), None);
            }
        };
        if let Some(size) = spawn.terminal {
            let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let master = rustix::fs::openat(&guest().pts, c"ptmx", flags, Mode::empty())?;
            rustix::pty::unlockpt(&master)?;
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
            let mut modes = rustix::termios::tcgetattr(&slave)?;
            modes.input_modes |= InputModes::IUTF8;
            rustix::termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
            resize(&master, size)?;
            give(&slave);
            return Ok((Ends::Terminal(master), Ends::Terminal(slave)));
        }
        let pipe = |agent_reads: bool| -> io::Result<(OwnedFd, OwnedFd)> {
            let (read, write) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
            let (ours, theirs) = if agent_reads { (read, write) } else { (write, read) };
            rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK)?;
            give(&theirs);
            Ok((ours, theirs))
        };
        let (stdin, stdout, stderr) =
            (spawn.stdin.then(|| pipe(false)).transpose()?.unzip(), pipe(true)?, pipe(true)?);
        Ok((
            Ends::Pipes { stdin: stdin.0, stdout: stdout.0, stderr: stderr.0 },
            Ends::Pipes { stdin: stdin.1, stdout: stdout.1, stderr: stderr.1 },
        ))
    }

    pub fn standard(&self) -> [BorrowedFd<'_>; 3] {
        match self {
            Ends::Pipes { stdin, stdout, stderr } => {
                [stdin.as_ref().unwrap_or(&guest().null).as_fd(), stdout.as_fd(), stderr.as_fd()]
            }
            Ends::Terminal(terminal) => [terminal.as_fd(); 3],
        }
    }
}

pub fn resize(terminal: impl AsFd, size: Window) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
