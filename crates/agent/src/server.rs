//! Hands each request to the part that answers it.

use std::time::Duration;

use marcot_protocol::mux::{self, Stream};
use marcot_protocol::{Cause, Failure, Mount, Outcome, Request, Setup};

use crate::channel::Channel;
use crate::failure::Context;
use crate::job::Jobs;
use crate::setup::{self, Identity};
use crate::tasks::blocking;
use crate::vm::Machine;
use crate::{calls, file};
use crate::workloads::Workloads;

struct Server {
    machine: Option<&'static Machine>,
    workloads: &'static Workloads,
    jobs: &'static Jobs,
    identity: Identity,
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Answers requests until the channel ends.
pub async fn serve(channel: Channel, machine: Option<Machine>) -> Outcome<()> {
    let machine = machine.map(leak);
    let workloads = leak(Workloads::new(machine.map(|machine| &machine.cgroups)));
    let jobs = Jobs::start(workloads).context("watching for exits")?;
    let server = leak(Server { machine, workloads, jobs, identity: Identity::default() });
    if machine.is_some() {
        // With a thread in the template, no restored machine has to make its first.
        blocking(|| Ok(())).await?;
    }

    let (read, write) = tokio::io::split(channel);
    let mut streams = mux::accept(read, write);
    while let Some(stream) = streams.recv().await {
        tokio::task::spawn_local(server.answer(stream));
    }
    match machine {
        Some(_) => Err(Failure::new(Cause::System, "the channel to the host broke")),
        None => Ok(()),
    }
}

impl Server {
    /// A send fails only when the host has left the stream, and then nobody is left to tell.
    async fn answer(&'static self, mut stream: Stream) {
        let outcome = match stream.rx.message().await {
            Ok(Request::Spawn(spawn)) => return self.jobs.run(spawn, stream).await,
            Ok(Request::Attach(job)) => return self.jobs.attach(&job, stream).await,
            Ok(Request::File(request)) => return file::answer(request, stream).await,
            Ok(Request::GuestCalls) => return calls::relay(stream).await,
            Ok(Request::Jobs) => return drop(stream.tx.send(&Outcome::Ok(self.jobs.list())).await),
            Ok(Request::Usage) => return drop(stream.tx.send(&self.workloads.usage()).await),
            Ok(Request::Mount(how)) => self.mount(&how),
            Ok(Request::Setup(setup)) => self.setup(&setup).await,
            Ok(Request::Signal { job, signal, all }) => self.jobs.signal(&job, signal, all),
            Ok(Request::Resize { job, size }) => self.jobs.resize(&job, size),
            Ok(Request::Freeze) => self.workloads.freeze().await,
            Ok(Request::Thaw) => {
                self.workloads.thaw().await;
                Ok(())
            }
            Ok(Request::EndAll { signal, grace }) => self.jobs.end_all(signal, grace).await,
            Ok(Request::PowerOff) => self.power_off().await,
            Ok(_) => Err(Failure::new(Cause::Invalid, "this agent does not know the request")),
            Err(error) => Err(Failure::io("reading the request", error)),
        };
        let _ = stream.tx.send(&outcome).await;
    }

    fn machine(&self) -> Outcome<&'static Machine> {
        self.machine.ok_or_else(|| Failure::new(Cause::Invalid, "this request is only for a VM"))
    }

    fn mount(&self, how: &Mount) -> Outcome<()> {
        self.machine()?.mount(how)?;
        self.identity.prepare();
        Ok(())
    }

    async fn setup(&self, setup: &Setup) -> Outcome<()> {
        if let Some(machine) = self.machine {
            machine.root()?;
            if let Some(time) = setup.clock {
                machine.set_clock(time)?;
            }
            if !setup.entropy.is_empty() {
                machine.reseed(&setup.entropy)?;
            }
        }
        self.identity.apply(setup)?;
        self.workloads.limit_pids(setup.pids)?;
        if setup.restored {
            self.workloads.thaw().await;
            setup::run_hooks(self.jobs, setup).await;
        }
        Ok(())
    }

    async fn power_off(&self) -> Outcome<()> {
        let machine = self.machine()?;
        // A process that cannot be killed is no reason to lose what the others wrote.
        crate::failure::tolerate(self.jobs.end_all(libc::SIGKILL, Duration::ZERO).await);
        machine.root().map_or(Ok(()), |root| root.seal())
    }
}
