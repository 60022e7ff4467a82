//! What the benchmarks compare marcot with: the same guest under QEMU's own means. QEMU is still confined.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use marcot_api::{Code, Error, Result};
use marcot_protocol::mux::Mux;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::json;

use super::flat::Flat;
use super::guest::{Guest, Life};
use super::start::Starter;
use super::{PATIENCE, blocking};
use crate::{Host, Launch, Start};

/// A restored guest that has been given no identity, time or entropy. Dropping it kills it.
pub struct Bare {
    guest: Guest,
    /// Just before QEMU was started, with all of its RAM in one file.
    pub began: Instant,
}

/// Restores the machine state of `launch` (whose workloads stay frozen until `Thaw`), or else its image's
/// template, and returns at the agent's first answer.
pub async fn restore(host: &Host, launch: Launch) -> Result<Bare> {
    let host = host.clone();
    blocking(move || {
        let starter = Starter::new(&host, &launch)?;
        let (hash, state) = match launch.start {
            Start::Machine(hash) => (hash, starter.usable(hash)?.0),
            _ => starter.with_accelerator(|machine| starter.image_template(machine, &starter.kernel()?))?,
        };
        let (flat, disks) = (Flat::exact(&host, state.ram, state.near)?, starter.scratch_disks(state.root)?);
        let began = Instant::now();
        Ok(Bare { guest: starter.context.restore((hash, state), (flat, Vec::new()), disks)?, began })
    })
    .await
}

impl Bare {
    pub fn agent(&self) -> &Mux {
        &self.guest.life.agent
    }

    /// QEMU's private memory, measured as [`Machine::overhead`](crate::Machine::overhead) does.
    pub fn private_memory(&self) -> u64 {
        self.guest.life.qemu().private_memory()
    }

    /// Stops the guest, migrates it to `file` without a cap on bandwidth, and lets it go on. Returns how long
    /// the stop and the migration took.
    pub async fn migrate(&self, file: File) -> Result<Duration> {
        let life = self.guest.life.clone();
        blocking(move || migrate(&life, &file)).await
    }
}

fn migrate(life: &Life, file: &File) -> Result<Duration> {
    let (qemu, files) = (life.qemu(), [file.as_fd()]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&files));
    let command = json!({ "execute": "getfd", "arguments": { "fdname": "file" } }).to_string();
    rustix::net::sendmsg(
        &qemu.monitor,
        &[IoSlice::new(command.as_bytes())],
        &mut ancillary,
        SendFlags::NOSIGNAL,
    )
    .map_err(io::Error::from)?;
    qemu.answer()?;
    qemu.call("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 }))?;

    let began = Instant::now();
    qemu.stop()?;
    qemu.call("migrate", json!({ "uri": "fd:file" }))?;
    loop {
        let progress = qemu.call("query-migrate", json!({}))?;
        if progress["status"] == "completed" {
            let took = began.elapsed();
            return qemu.go_on().map(|()| took);
        }
        if progress["status"] == "failed" || began.elapsed() > PATIENCE {
            return Err(Error::new(Code::GuestFailed, format!("the migration failed: {progress}")));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
