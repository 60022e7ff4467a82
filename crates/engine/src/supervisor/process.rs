//! A supervisor's life as a process: from the tether that it is born with to its exit.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use marcot_api::{Backend, Done, Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::Supervisor;
use super::ending::Ending;
use super::serve::{answer, relay};
use crate::sandbox::Lock;
use crate::wire::{Connection, Message, Order, socket_path};
use crate::{Engine, json};

pub(crate) const SUPERVISE: &str = "__supervise";
/// Whether this program's `main` calls [`run_internal`].
pub(crate) static CAN_SUPERVISE: AtomicBool = AtomicBool::new(false);
/// How long clients have to read what is left for them, once the sandbox has ended.
const FAREWELL: Duration = Duration::from_secs(60);

/// Lets this program serve as its own supervisor. Call it first in `main`, before any thread is started: if
/// the process was started as a supervisor, it never returns.
pub fn run_internal() {
    CAN_SUPERVISE.store(true, Ordering::Relaxed);
    let mut args = std::env::args_os().skip(1);
    if args.next().is_some_and(|verb| verb == SUPERVISE) {
        let outcome = supervise(&args.collect::<Vec<_>>());
        std::process::exit(outcome.map_or_else(
            |error| {
                eprintln!("{error}");
                1
            },
            |()| 0,
        ));
    }
}

/// Leaves the maker's session, directory and descriptors behind. Returns the tether and the lock.
fn detach() -> std::io::Result<(OwnedFd, Lock)> {
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let tether = std::io::stdin().as_fd().try_clone_to_owned()?;
    let lock = Lock(std::io::stdout().as_fd().try_clone_to_owned()?.into());
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::process::setsid()?;
    rustix::thread::set_name(c"marcot")?;
    std::env::set_current_dir("/")?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    Ok((tether, lock))
}

fn supervise(args: &[OsString]) -> Result<()> {
    let [backend, id, home] = args else {
        return Err(Error::invalid("only marcot itself starts a supervisor"));
    };
    let (tether, lock) = detach()?;
    let prepared = marcot_backend::prepare_process(backend.to_string_lossy().parse::<Backend>()?);
    let runtime = (tokio::runtime::Builder::new_current_thread().enable_all())
        .thread_keep_alive(Duration::from_secs(2))
        .build()?;
    let outcome = runtime.block_on(async {
        let tether = std::os::unix::net::UnixStream::from(tether);
        tether.set_nonblocking(true)?;
        let mut tether = Connection::new(UnixStream::from_std(tether)?);
        let Message::Order(order) = tether.reader.receive().await? else { return Ok(()) };
        let made = prepared.and_then(|()| {
            let engine = Engine::new(home.as_ref())?;
            let sandbox =
                engine.stored(&id.to_string_lossy())?.ok_or_else(|| Error::internal("no such sandbox"))?;
            Supervisor::new(engine, sandbox, lock, matches!(*order, Order::Visit(_)))
        });
        match (made, *order) {
            (Err(error), _) => Ok(tether.writer.send(Message::Reply(Err(error))).await?),
            (Ok(supervisor), Order::Visit(order)) => {
                let visitor = supervisor.clone();
                answer(tether, |io| visitor.visit(*order, io)).await;
                supervisor.until_ended().await;
                Ok(())
            }
            (Ok(supervisor), Order::Boot(secrets)) => supervisor.live(tether, secrets).await,
            (_, other) => Err(Error::internal(format_args!("{other:?} is out of place"))),
        }
    });
    runtime.shutdown_background();
    outcome
}

impl Supervisor {
    async fn live(
        self: Arc<Self>,
        mut tether: Connection,
        secrets: Vec<marcot_secrets::Resolved>,
    ) -> Result<()> {
        // Clients that come early wait in the socket's backlog.
        let listener = self.listen();
        let (this, ready) = (self.clone(), listener.as_ref().map(drop).map_err(Error::clone));
        let ready = ready.and_then(|()| self.take_secrets(secrets));
        let boot = |io: crate::Io| async move { json(this.boot(ready, &io.events).await.map(|()| Done {})) };
        relay(&mut tether.writer, boot).await;
        let listener = listener?;

        let mut terminate = signal(SignalKind::terminate())?;
        let mut clients = JoinSet::new();
        clients.spawn(self.clone().mind_tether(tether));
        clients.spawn(self.clone().mind_hold());
        while !*self.ended.borrow() {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => drop(clients.spawn(self.clone().serve(Connection::new(socket)))),
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                },
                Some(_) = clients.join_next() => {}
                _ = terminate.recv() => self.end_soon(Ending::stop("its supervisor was told to end")),
                () = self.until_ended() => {}
            }
        }
        drop(listener);
        let _ = tokio::time::timeout(FAREWELL, clients.join_all()).await;
        self.engine.blocking(Engine::collect_if_due).await
    }

    fn listen(&self) -> Result<UnixListener> {
        let (path, _dir) = socket_path(&self.sandbox().dir)?;
        let _ = std::fs::remove_file(&path);
        Ok(UnixListener::bind(path)?)
    }

    async fn mind_hold(self: Arc<Self>) {
        let dir = self.sandbox().dir.clone();
        tokio::select! {
            () = dir.until_abandoned() => self.end_soon(Ending::Remove { purge: false }),
            () = self.until_ended() => {}
        }
    }

    /// Removes a disposable sandbox if its maker goes away without having kept it.
    async fn mind_tether(self: Arc<Self>, mut tether: Connection) {
        let message = tokio::select! {
            message = tether.reader.receive() => message,
            () = self.until_ended() => return,
        };
        if let Ok(Message::Order(order)) = message
            && let Order::Keep { disposable } = *order
        {
            let disposable = disposable && self.sandbox().record.quarantine.is_none();
            let unchanged = self.sandbox().record.disposable == disposable;
            let kept = if unchanged { Ok(()) } else { self.amend(|record| record.disposable = disposable) };
            let failed = kept.is_err();
            let _ = tether.writer.send(Message::Reply(json(kept))).await;
            if !failed {
                return;
            }
        } else if !self.sandbox().record.disposable {
            return;
        }
        let _ = self.end(Ending::Discard).await;
    }
}
