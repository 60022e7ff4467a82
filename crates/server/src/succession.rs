//! How a server switches to a new build without refusing or cutting a connection.
//!
//! Open connections cannot move to another program. So the server starts a deputy, which runs the new build and takes
//! all new connections from the same sockets. When its own last connection has ended, the server executes the new
//! build in place and accepts again. The deputy then ends with its last connection.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use marcot::{Error, Result};
use marcot_engine::{Fd, program};
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::door::Door;
use crate::limits::Gate;
use crate::socket;

/// Holds an [`Inheritance`].
const VARIABLE: &str = "MARCOT_INHERITANCE";
/// For a deputy to start.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a server gets from the one before it.
#[derive(Default, Serialize, Deserialize)]
pub struct Inheritance {
    pub tcp: Option<Fd>,
    pub socket: Option<Fd>,
    pub rank: Rank,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rank {
    #[default]
    First,
    /// With its leash: it sends a byte when it is ready, retires when it gets one, and stops when that closes.
    Deputy(Fd),
    /// With the socket on which it is told to switch, and the leashes of its deputies.
    Successor { control: (PathBuf, Fd), deputies: Vec<Fd> },
}

impl Inheritance {
    pub fn take() -> Result<Inheritance> {
        let Ok(text) = std::env::var(VARIABLE) else { return Ok(Inheritance::default()) };
        serde_json::from_str(&text)
            .map_err(|error| Error::invalid(format!("{VARIABLE}: {error}")).hint("unset it"))
    }

    /// `program`, with this process's arguments.
    fn command(&self, program: &Path) -> Result<Command> {
        let mut command = Command::new(program);
        command
            .args(std::env::args_os().skip(1))
            .env(VARIABLE, serde_json::to_string(self).map_err(Error::internal)?);
        Ok(command)
    }
}

/// A server's part in switches.
pub enum Role {
    Fixed,
    Deputy(UnixStream),
    Leader { control: socket::Listener, retired: Vec<UnixStream> },
}

impl Role {
    /// It comes once the server accepts connections.
    pub async fn of(rank: Rank, home: &Path) -> Result<Role> {
        Ok(match rank {
            Rank::First => Role::Leader { control: listen_in(home)?, retired: Vec::new() },
            Rank::Deputy(leash) => Role::Deputy(UnixStream::from_std(leash.take())?),
            Rank::Successor { control: (path, control), deputies } => {
                let mut retired = Vec::new();
                for leash in deputies {
                    let mut leash = UnixStream::from_std(leash.take())?;
                    retired.extend(leash.write_u8(0).await.is_ok().then_some(leash));
                }
                Role::Leader { control: socket::Listener::inherit(control, &path, true)?, retired }
            }
        })
    }
}

pub struct Succession<'a> {
    /// Copies of the sockets that it listens on.
    pub tcp: Option<Fd>,
    pub socket: Option<Fd>,
    pub door: &'a Door,
    pub gate: &'a Gate,
}

struct Deputy {
    leash: UnixStream,
    program: PathBuf,
    inode: u64,
}

impl Succession<'_> {
    /// Returns when this process is to stop.
    pub async fn run(self, role: Role) -> Result<()> {
        match role {
            Role::Fixed => std::future::pending().await,
            Role::Deputy(leash) => self.stand_in(leash).await,
            Role::Leader { control, retired } => self.lead(control, retired).await,
        }
    }

    async fn idle(&self) {
        self.door.emptied().await;
        self.gate.drained().await;
    }

    async fn stand_in(&self, mut leash: UnixStream) -> Result<()> {
        leash.write_u8(0).await?;
        let mut is_retired = false;
        loop {
            tokio::select! {
                word = leash.read_u8() => match word {
                    Ok(_) => is_retired = true,
                    Err(_) => return Ok(()),
                },
                () = self.idle(), if is_retired => return Ok(()),
            }
            self.door.shut(true);
        }
    }

    async fn lead(&self, control: socket::Listener, mut retired: Vec<UnixStream>) -> Result<()> {
        let mut deputy: Option<Deputy> = None;
        loop {
            self.door.shut(deputy.is_some());
            let has_deputy = deputy.is_some();
            let dismissed = tokio::select! {
                mut asker = control.accept() => {
                    let (reply, dismissed) = match self.appoint(&mut asker, deputy.as_ref()).await {
                        Ok(Some(new)) => (Ok(Some(std::process::id())), deputy.replace(new)),
                        other => (other.map(|_| None), None),
                    };
                    self.door.shut(deputy.is_some());
                    let _ = asker.write_all(&serde_json::to_vec(&reply).map_err(Error::internal)?).await;
                    dismissed
                }
                Some(_) = async { Some(deputy.as_mut()?.leash.read_u8().await) } => {
                    eprintln!("warning: the new build has ended, and this server goes on with the old one");
                    deputy.take()
                }
                () = self.idle(), if has_deputy => {
                    if let Some(Err(error)) = deputy.as_ref().map(|it| self.succeed(it, &control, &retired)) {
                        eprintln!("warning: this server goes on with the old build: {error}");
                    }
                    deputy.take()
                }
            };
            if let Some(Deputy { mut leash, .. }) = dismissed {
                let _ = leash.write_u8(0).await;
                retired.push(leash);
            }
        }
    }

    fn inheritance(&self, rank: Rank) -> Result<Inheritance> {
        let copy = |socket: &Option<Fd>| socket.as_ref().map(|it| Fd::of(&it.0)).transpose();
        Ok(Inheritance { tcp: copy(&self.tcp)?, socket: copy(&self.socket)?, rank })
    }

    /// Starts a deputy with the program that the asker names, unless that is not called for.
    async fn appoint(&self, asker: &mut UnixStream, current: Option<&Deputy>) -> Result<Option<Deputy>> {
        let mut name = Vec::new();
        timeout(PATIENCE, asker.take(4096).read_to_end(&mut name)).await.map_err(Error::internal)??;
        let program = PathBuf::from(OsString::from_vec(name));
        if !program::is_replaced(&program) {
            return Ok(None);
        }
        let inode = fs_err::metadata(&program)?.ino();
        if current.is_some_and(|deputy| deputy.inode == inode) {
            return Ok(None);
        }
        let (mut leash, theirs) = UnixStream::pair()?;
        let inheritance = self.inheritance(Rank::Deputy(Fd::of(theirs)?))?;
        let mut child =
            tokio::process::Command::from(inheritance.command(&program)?).stdin(Stdio::null()).spawn()?;
        drop(inheritance);
        if !matches!(timeout(PATIENCE, leash.read_u8()).await, Ok(Ok(_))) {
            let _ = child.kill().await;
            let message = format!("the new build does not start as process {}'s deputy", std::process::id());
            return Err(Error::new(marcot::api::Code::Unsupported, message).hint("its stderr says why"));
        }
        tokio::spawn(async move { child.wait().await });
        marcot::use_program(&program);
        Ok(Some(Deputy { leash, program, inode }))
    }

    fn succeed(
        &self,
        deputy: &Deputy,
        control: &socket::Listener,
        retired: &[UnixStream],
    ) -> Result<Infallible> {
        // A file that has come since may not have passed a check.
        if fs_err::metadata(&deputy.program)?.ino() != deputy.inode {
            return Err(Error::invalid("the program was replaced again; run `marcot upgrade`"));
        }
        let deputies = retired.iter().chain([&deputy.leash]).map(Fd::of).collect::<Result<_, _>>()?;
        let control = (control.path().into(), Fd::of(control.as_fd())?);
        let inheritance = self.inheritance(Rank::Successor { control, deputies })?;
        program::exec(inheritance.command(&deputy.program)?)
    }
}

/// Opens this server's socket in the home, and removes those that killed servers have left.
fn listen_in(home: &Path) -> Result<socket::Listener> {
    let dir = home.join(program::SERVERS);
    fs_err::create_dir_all(&dir)?;
    for old in fs_err::read_dir(&dir)?.flatten() {
        // A young one may be about to listen.
        if old
            .metadata()
            .and_then(|it| it.modified())
            .is_ok_and(|it| it.elapsed().is_ok_and(|age| age > PATIENCE))
        {
            // It takes a dead one's place, and removes the file when it is dropped.
            drop(socket::Listener::bind(&old.path()));
        }
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    socket::Listener::bind(&dir.join(format!("{}-{now}", std::process::id())))
}

/// Waits for the children that this process had under its last program. It must not have started another yet.
pub fn reap_inherited() {
    let parent = format!("PPid:\t{}", std::process::id());
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        status.lines().any(|line| line == parent).then_some(pid)
    };
    let mut children: Vec<_> =
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect();
    tokio::spawn(async move {
        while !children.is_empty() {
            tokio::time::sleep(Duration::from_secs(5)).await;
            children.retain(|pid| matches!(waitpid(Some(*pid), WaitOptions::NOHANG), Ok(None)));
        }
    });
}
