//! What lets a guest outlive the `exec` by which its supervisor switches to another build.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use marcot_api::{Backend, Code, Error, Result};
use marcot_protocol::Track;
use marcot_protocol::mux::Mux;
use rustix::fs::MemfdFlags;
use rustix::io::FdFlags;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::{Console, Host, Machine, namespace, vm};

/// A descriptor for the next program. Writing it lets it through `exec`, and reading it takes it.
pub struct Fd(pub OwnedFd);

impl Fd {
    pub fn of(fd: impl AsFd) -> io::Result<Fd> {
        fd.as_fd().try_clone_to_owned().map(Fd)
    }

    /// Of what a thread holds for as long as it serves the guest.
    pub(crate) fn of_thread(held: &Weak<impl AsFd>) -> Result<Fd> {
        let held = held.upgrade().ok_or_else(|| Error::new(Code::GuestFailed, "the guest is failing"))?;
        Ok(Fd::of(&*held)?)
    }

    /// A file in memory, which has no name anywhere.
    pub fn holding<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> io::Result<Fd> {
        let mut file = File::from(rustix::fs::memfd_create("handover", MemfdFlags::CLOEXEC)?);
        parts.into_iter().try_for_each(|part| file.write_all(part))?;
        file.rewind()?;
        Ok(Fd(file.into()))
    }

    pub fn content(self) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        File::from(self.0).read_to_end(&mut content).map(|_| content)
    }

    pub fn take<T: From<OwnedFd>>(self) -> T {
        self.0.into()
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        rustix::io::fcntl_setfd(&self.0, FdFlags::empty()).map_err(ser::Error::custom)?;
        self.0.as_raw_fd().serialize(to)
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Fd, D::Error> {
        let number = RawFd::deserialize(from)?;
        // SAFETY: this program opens all its descriptors with the flag, so one without it was inherited and has no
        // owner. Setting the flag keeps it from getting a second.
        unsafe {
            if number < 3 || libc::fcntl(number, libc::F_GETFD) != 0 {
                return Err(de::Error::custom(format_args!("descriptor {number} was not handed over")));
            }
            libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
            Ok(Fd(OwnedFd::from_raw_fd(number)))
        }
    }
}

/// A backend's part of a running guest.
#[derive(Serialize, Deserialize)]
pub struct Handover(pub(crate) Kind);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Vm(Box<vm::Handover>),
    Namespace(Box<namespace::Handover>),
}

/// What the next program gives a guest, as in a [`crate::Launch`].
pub struct Adoption {
    pub dir: PathBuf,
    pub owner: String,
    pub track: Option<Track>,
    pub console: Console,
    pub agent: Mux,
    /// The socket that `agent` is driven on.
    pub channel: RawFd,
}

/// Does beforehand, in the next program, what could fail or take long while the guest stands still.
pub fn prepare(backend: Backend, host: &Host) -> Result<()> {
    match backend {
        Backend::Vm => vm::Platform::get(&host.cache).map(drop),
        Backend::Namespace => Ok(()),
    }
}

impl Handover {
    /// With `true`, lets the calling thread keep through `exec` the power that the guest needs. With `false`, undoes
    /// that, which the next program does before it starts a thread.
    pub fn lend_power(&self, lend: bool) -> Result<()> {
        match &self.0 {
            Kind::Vm(_) => Ok(()),
            Kind::Namespace(guest) => guest.lend_power(lend),
        }
    }

    /// A VM stands still until [`Machine::resume`]. A namespace's journal knows nothing of what came before.
    pub fn adopt(self, host: &Host, adoption: Adoption) -> Result<Arc<dyn Machine>> {
        Ok(match self.0 {
            Kind::Vm(guest) => Arc::new(guest.adopt(host, adoption)?),
            Kind::Namespace(guest) => Arc::new(guest.adopt(host, adoption)?),
        })
    }
}

/// Runs `spawn` so that the process which it starts becomes a child of this process's first thread. A death signal
/// follows the parent thread, and `exec` ends all the others. The child must not ask for its signal before this
/// has returned.
pub(crate) fn for_first_thread<T: Send>(spawn: impl FnOnce() -> T + Send) -> io::Result<T> {
    let (thread, spawned) = std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, || (rustix::thread::gettid(), spawn()))?;
        thread.join().map_err(|_| io::Error::other("the thread that starts the guest failed"))
    })?;
    // A thread can be joined a moment before the kernel passes its children on.
    let (process, thread) = (std::process::id(), thread.as_raw_nonzero().get());
    // SAFETY: it takes only numbers, and signal 0 is not sent.
    while unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) } == 0 {
        std::thread::sleep(Duration::from_micros(20));
    }
    Ok(spawned)
}
