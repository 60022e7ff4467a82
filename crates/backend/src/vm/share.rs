//! Starts the process that serves the host's directories to a VM. [`super::file_server`] is its life.

use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use marcot_api::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Console;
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
    pub fn serve(&self, console: Console) -> Result<(UnixStream, mpsc::Sender<Mourner>)> {
        // The library wants to accept its connection. The path of the directory may be too long for a socket.
        let dir = fs_err::File::open(&self.dir)?;
        let name = format!("/proc/self/fd/{}/share", dir.as_raw_fd());
        let _ = std::fs::remove_file(&name);
        let (listener, socket) = (UnixListener::bind(&name)?, UnixStream::connect(&name)?);
        std::fs::remove_file(&name)?;

        let mut command = Command::new("/proc/self/exe");
        command.arg0("marcot").arg(SERVE_FILES).arg(serde_json::to_string(self).map_err(Error::internal)?);
        command.env_clear().stdin(OwnedFd::from(listener)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let ((tell, told), (mourner, mourners)) = (mpsc::channel(), mpsc::channel::<Mourner>());
        // The server is killed when the thread that spawned it ends.
        std::thread::Builder::new().name("share".into()).spawn(move || {
            let mut child = match { command }.spawn() {
                Ok(child) => child,
                Err(error) => {
                    return drop(tell.send(Err(Error::from(error).context("cannot start the file server"))));
                }
            };
            let _ = tell.send(confined(&mut child));
            let mut buffer = [0; 4096];
            while let Some(Ok(count @ 1..)) = child.stderr.as_mut().map(|said| said.read(&mut buffer)) {
                console(&buffer[..count]);
            }
            if let Some(status) = child.wait().ok().filter(|status| !status.success())
                && let Ok(mourn) = mourners.recv()
            {
                mourn(&format!("the server of the live mounts ended ({status})"));
            }
        })?;
        told.recv().map_err(Error::internal)??;
        Ok((socket, mourner))
    }
}

/// The server's first words, which it says before any guest can reach it.
fn confined(child: &mut Child) -> Result<()> {
    let said = child.stdout.take().map(|said| serde_json::Deserializer::from_reader(said).into_iter().next());
    said.flatten()
        .and_then(Result::ok)
        .unwrap_or_else(|| Err(Error::internal("the file server did not start")))
}
