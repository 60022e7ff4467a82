//! A running guest, as a [`Machine`].

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use marcot_api::{Code, Error, Result};
use marcot_protocol::mux::Mux;
use marcot_protocol::{Request, Usage};
use marcot_store::{Batch, Hash, TreeId};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::cgroup::Cgroups;
use super::handover::{Handover, Kept};
use super::history::Files;
use super::ids::Ids;
use super::keeper::{self, Parts};
use super::process::Init;
use super::{files_only, layer};
use crate::handover::{self, Adoption, Kind};
use crate::{Capture, Host, Launch, Link, Machine, agent, blocking, lock};

/// For the agent's first answer, and for killed processes to go.
const DEADLINE: Duration = Duration::from_secs(30);
/// How long a guest whose channel broke gets to die of its own cause.
const LAST_BREATH: Duration = Duration::from_secs(1);
/// Often enough that the kernel's queue does not overflow under a busy writer.
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);

fn shut_down() -> Error {
    Error::new(Code::InvalidState, "the guest was shut down")
}

/// What blocking threads work on.
struct Shared {
    /// Taken at the end, so that the overlay can go.
    files: Mutex<Option<Files>>,
    changes: watch::Sender<u64>,
    cgroups: Mutex<Cgroups>,
}

impl Shared {
    fn new(files: Files, cgroups: Cgroups) -> Arc<Shared> {
        Arc::new(Shared {
            files: Some(files).into(),
            changes: watch::Sender::new(0),
            cgroups: cgroups.into(),
        })
    }

    async fn files<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Files) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.clone();
        blocking(move || {
            let mut files = lock(&shared.files);
            let files = files.as_mut().ok_or_else(shut_down)?;
            let outcome = work(files)?;
            // Any work may have drained the journal, and left nothing to raise its alarm.
            let count = files.poll()?;
            shared.changes.send_if_modified(|known| std::mem::replace(known, count) != count);
            Ok(outcome)
        })
        .await
    }
}

/// The guest's processes, which end when this is dropped.
pub struct Life {
    pub init: Init,
    pub ended: watch::Receiver<Option<String>>,
    pub kept: Kept,
}

impl Life {
    async fn end(&self) -> String {
        let mut ended = self.ended.clone();
        let words = ended.wait_for(Option::is_some).await.ok().and_then(|words| words.clone());
        words.unwrap_or_else(|| "the guest's thread failed".into())
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        self.init.kill();
    }
}

pub struct Guest {
    life: Life,
    agent: Mux,
    channel: RawFd,
    link: Mutex<Option<oneshot::Receiver<Result<OwnedFd>>>>,
    shared: Arc<Shared>,
    host: Host,
    dir: PathBuf,
    owner: String,
    bounded: bool,
}

impl Guest {
    pub async fn launch(host: &Host, ids: &'static Ids, launch: Launch) -> Result<Guest> {
        let mut setup = launch.setup.clone();
        (setup.pids, setup.restored) = (launch.limits.pids.or(setup.pids), false);
        setup.mounts = super::mounts::attachments(&launch.mounts);
        let (dir, owner, bounded) = (launch.dir.clone(), launch.owner.clone(), launch.limits.disk.is_some());
        let ((started, parts), (end, ended)) = (oneshot::channel(), watch::channel(None));
        let (their_host, (plugged, link)) = (host.clone(), oneshot::channel());
        (std::thread::Builder::new().name("guest".into()))
            .spawn(move || keeper::keep(&their_host, ids, &launch, started, plugged, &end))?;
        let Parts { init, channel, files, cgroups, kept } = parts.await.map_err(Error::internal)??;

        let alarm = files.alarm();
        let (shared, socket) = (Shared::new(files, cgroups), channel.as_raw_fd());
        let life = Life { init, ended, kept };
        let greeting = async {
            channel.set_nonblocking(true)?;
            let (read, write) = tokio::net::UnixStream::from_std(channel)?.into_split();
            let mux = Mux::connect(read, write).await.map_err(agent::lost)?;
            agent::call::<()>(&mux, &Request::Setup(setup)).await?;
            Ok::<_, Error>(mux)
        };
        let silent = || Error::new(Code::Timeout, "the agent did not answer");
        let agent = match timeout(DEADLINE, greeting).await.unwrap_or_else(|_| Err(silent())) {
            Ok(agent) => agent,
            Err(mut error) => {
                if error.code == Code::GuestFailed {
                    error.message = timeout(LAST_BREATH, life.end()).await.unwrap_or(error.message);
                }
                return Err(error.context("the guest did not start"));
            }
        };
        if let Some(alarm) = alarm? {
            tokio::spawn(drain(shared.clone(), alarm, agent.clone()));
        }
        let (link, host) = (Some(link).into(), host.clone());
        Ok(Guest { life, agent, channel: socket, link, shared, host, dir, owner, bounded })
    }

    pub fn adopt(
        host: &Host,
        life: Life,
        files: Files,
        cgroups: Cgroups,
        bounded: bool,
        Adoption { dir, owner, agent, channel, .. }: Adoption,
    ) -> Result<Guest> {
        let (alarm, shared) = (files.alarm()?, Shared::new(files, cgroups));
        if let Some(alarm) = alarm {
            tokio::spawn(drain(shared.clone(), alarm, agent.clone()));
        }
        Ok(Guest { life, agent, channel, link: None.into(), shared, host: host.clone(), dir, owner, bounded })
    }

    async fn ask(&self, request: Request) -> Result<()> {
        agent::call(&self.agent, &request).await
    }
}

/// Keeps the count of changes current for as long as the channel lives.
async fn drain(shared: Arc<Shared>, alarm: OwnedFd, agent: Mux) {
    let draining = async {
        // The alarm is registered only while it is awaited, or each write in the guest would wake this process.
        while let Ok(registered) =
            // SAFETY: the borrow keeps the descriptor open and the same.
            unsafe { AsyncFd::register_with_interest(alarm.as_fd(), Interest::READABLE) }
        {
            let _ = registered.readable().await;
            drop(registered);
            tokio::time::sleep(DRAIN_INTERVAL).await;
            // The next capture meets the same failure, and has someone to tell.
            if shared.files(|_| Ok(())).await.is_err() {
                tokio::time::sleep(LAST_BREATH).await;
            }
        }
    };
    tokio::select! {
        () = draining => {}
        _ = agent.closed() => {}
    }
    // The last close of a journal waits for the kernel.
    std::thread::spawn(move || drop((alarm, shared)));
}

#[async_trait]
impl Machine for Guest {
    fn agent(&self) -> &Mux {
        &self.agent
    }

    fn channel(&self) -> RawFd {
        self.channel
    }

    async fn link(&self) -> Result<Link> {
        let Some(link) = lock(&self.link).take() else { return std::future::pending().await };
        link.await.map_err(Error::internal)?.map(Link::Frames)
    }

    async fn capture(&self, batch: &Batch, how: Capture) -> Result<TreeId> {
        if how.freeze {
            self.ask(Request::Freeze).await?;
        }
        let batch = batch.clone();
        self.shared.files(move |files| files.capture(&batch, how)).await
    }

    async fn apply(&self, from: TreeId, to: TreeId) -> Result<()> {
        self.shared.files(move |files| files.apply(from, to)).await
    }

    async fn activity(&self, after: u64) -> Result<u64> {
        let mut changes = self.shared.changes.subscribe();
        Ok(*changes.wait_for(|count| *count > after).await.map_err(Error::internal)?)
    }

    async fn checkpoint(&self, _: &Batch) -> Result<Hash> {
        Err(files_only())
    }

    async fn tidy(&self) -> Result<()> {
        Ok(())
    }

    async fn pause(&self) -> Result<()> {
        let (shared, init) = (self.shared.clone(), self.life.init.pid);
        let frozen = blocking(move || lock(&shared.cgroups).freeze(init)).await?;
        if frozen { Ok(()) } else { self.ask(Request::Freeze).await }
    }

    async fn resume(&self) -> Result<()> {
        let shared = self.shared.clone();
        let thawed = blocking(move || lock(&shared.cgroups).thaw()).await?;
        if thawed { Ok(()) } else { self.ask(Request::Thaw).await }
    }

    async fn usage(&self) -> Result<Usage> {
        let usage = agent::call(&self.agent, &Request::Usage).await?;
        let (used, disk_free) = self.shared.files(|files| Ok(files.space()?)).await?;
        let dir = self.dir.clone();
        let disk_used = if self.bounded { used } else { blocking(move || Ok(layer::size(&dir))).await? };
        Ok(Usage { disk_used, disk_free, ..usage })
    }

    fn overhead(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.life.init.pid)).unwrap_or_default();
        let kibibytes =
            |line: &str| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok();
        status.lines().find_map(kibibytes).map_or(0, |size: u64| (size << 10) + agent::PROGRAM.len() as u64)
    }

    async fn died(&self) -> String {
        let error = self.agent.closed().await;
        if let Ok(words) = timeout(LAST_BREATH, self.life.end()).await {
            return words;
        }
        self.life.init.kill();
        format!("lost the guest: {error}")
    }

    async fn hand_over(&self) -> Result<handover::Handover> {
        let files = lock(&self.shared.files);
        let files = files.as_ref().ok_or_else(shut_down)?;
        let guest = Handover::new(&self.life, files, &lock(&self.shared.cgroups), self.bounded)?;
        Ok(handover::Handover(Kind::Namespace(guest.into())))
    }

    async fn shut_down(&self, keep: bool) -> Result<()> {
        self.life.init.kill();
        self.agent.close("the guest was shut down");
        timeout(DEADLINE, self.life.end()).await.map_err(|_| {
            Error::new(Code::Timeout, "the guest's processes were killed, but the kernel has not let them go")
                .hint("they wait for a disk; try again when it answers")
        })?;
        let (shared, store) = (self.shared.clone(), self.host.store.clone());
        let (dir, owner) = (self.dir.clone(), self.owner.clone());
        blocking(move || {
            let Some(files) = lock(&shared.files).take() else { return Ok(()) };
            lock(&shared.cgroups).remove();
            // Closing the journal and unmounting each wait for the kernel.
            std::thread::spawn(move || drop(files));
            if keep {
                layer::empty_trash(&dir)?;
                // The pin must last as long as the layer.
                store.sync()?;
                return layer::close(&dir);
            }
            // Another launch or the removal of the sandbox comes next, and empties the trash.
            layer::discard(&dir)?;
            // On a full disk the pin stays, until the next launch or the sandbox's removal.
            let _ = store.write(|catalog| catalog.unpin(&owner, keeper::PIN));
            Ok(())
        })
        .await
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.agent.close("the guest was dropped");
    }
}
