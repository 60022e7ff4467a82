//! Starts the process that serves the host's directories to a VM. [`super::file_server`] is its life.

use std::io::{PipeReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Weak, mpsc};

use marcot_api::{Error, Result};
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

use crate::Console;
use crate::handover::for_first_thread;
use crate::mounts::Bind;

/// The first argument of a file server. The second is its [`Share`].
pub const SERVE_FILES: &str = "__serve-files";

#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    pub binds: Vec<Bind>,
    /// The guest's user and group that the host's files show.
    pub user: (u32, u32),
    /// A private directory, for the moment in which the socket has a name.
    #[serde(skip)]
    pub dir: PathBuf,
}

/// Is told how the server ended, if it ends before its QEMU.
pub type Mourner = Box<dyn FnOnce(&str) + Send>;

impl Share {
    /// Returns QEMU's socket once the server is confined. The server ends when that socket is closed.
    pub fn serve(&self, console: Console) -> Result<(UnixStream, FileServer)> {
        // The library wants to accept its connection. The path of the directory may be too long for a socket.
        let dir = fs_err::File::open(&self.dir)?;
        let name = format!("/proc/self/fd/{}/share", dir.as_raw_fd());
        let _ = std::fs::remove_file(&name);
        let (listener, socket) = (UnixListener::bind(&name)?, UnixStream::connect(&name)?);
        std::fs::remove_file(&name)?;

        let mut command = Command::new("/proc/self/exe");
        command.arg0("marcot").arg(SERVE_FILES).arg(serde_json::to_string(self).map_err(Error::internal)?);
        let ((mut control, theirs), (said, says)) = (UnixStream::pair()?, std::io::pipe()?);
        command.env_clear().stdin(OwnedFd::from(listener)).stdout(OwnedFd::from(theirs)).stderr(says);
        let child = for_first_thread(move || { command }.spawn().map(|child| Pid::from_child(&child)))?;
        let pid = child.map_err(|error| Error::from(error).context("cannot start the file server"))?;
        let server = FileServer::follow(pid, said, console)?;
        control.write_all(&[0])?;
        // Its first words come before any guest can reach it.
        let confined = serde_json::Deserializer::from_reader(control).into_iter::<Result<()>>().next();
        confined
            .and_then(Result::ok)
            .unwrap_or_else(|| Err(Error::internal("the file server did not start")))?;
        Ok((socket, server))
    }
}

pub struct FileServer {
    pub pid: Pid,
    pub said: Weak<PipeReader>,
    pub mourner: mpsc::Sender<Mourner>,
}

impl FileServer {
    /// Passes on what the process says, and waits for its end.
    pub fn follow(pid: Pid, said: PipeReader, console: Console) -> Result<FileServer> {
        let (said, (mourner, mourners)) = (Arc::new(said), mpsc::channel::<Mourner>());
        let server = FileServer { pid, said: Arc::downgrade(&said), mourner };
        std::thread::Builder::new().name("share".into()).spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = (&*said).read(&mut buffer) {
                console(&buffer[..count]);
            }
            let ended = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
            let status = ended.ok().flatten().map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
            if let Some(status) = status.filter(|status| !status.success())
                && let Ok(mourn) = mourners.recv()
            {
                mourn(&format!("the server of the live mounts ended ({status})"));
            }
        })?;
        Ok(server)
    }
}
