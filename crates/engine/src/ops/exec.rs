//! Commands, as their caller sees them.

use marcot_api::{
    Attach, Code, Delivery, Error, Event, Exec, ExecResult, Remove, Request, Result, Run, Started,
};

use super::delivery::Outlet;
use crate::io::Io;
use crate::link::{Session, Step};
use crate::wire::{Order, typed};
use crate::{Engine, spec};

fn not_started(error: Error) -> Error {
    error.started(Started::No)
}

impl Engine {
    pub(super) async fn exec(&self, request: Exec, io: Io) -> Result<ExecResult> {
        spec::check_command(&request.command).map_err(not_started)?;
        let (name, delivery) = (request.sandbox.clone(), request.output.clone());
        self.deliver(&name, Order::Api(Request::Exec(request)), &delivery, io).await
    }

    pub(super) async fn attach(&self, request: Attach, io: Io) -> Result<ExecResult> {
        let (name, delivery) = (request.sandbox.clone(), request.output.clone());
        self.deliver(&name, Order::Api(Request::Attach(request)), &delivery, io).await
    }

    pub(super) async fn run(&self, request: Run, io: Io) -> Result<ExecResult> {
        let Run { create, mut command, detach, remove, output } = request;
        spec::check_command(&command).map_err(not_started)?;
        let (events, outlives) = (io.events.clone(), detach || (create.name.is_some() && !remove));
        let mut tether = self.make(create, &events).await.map_err(not_started)?;
        let sandbox = tether.sandbox.name.clone();
        if !command.shell {
            command.argv = spec::main_argv(&tether.sandbox.record, command.argv);
        }
        let is_idle = command.argv.is_empty() && !command.shell;
        if is_idle && (!detach || remove) {
            tether.discard().await;
            let error = Error::invalid("the image has no default command").hint("give one after the image");
            return Err(not_started(error));
        }
        if outlives {
            tether.keep(remove, &events).await.map_err(not_started)?;
        }
        if is_idle {
            return Ok(ExecResult { sandbox, ..ExecResult::default() });
        }
        let exec = Exec { sandbox: sandbox.clone(), command, id: None, detach, output: output.clone() };
        let result =
            self.deliver(&sandbox, Order::Main { exec, remove: remove && detach }, &output, io).await;
        if !outlives {
            tether.discard().await;
        } else if detach && result.is_err() {
            // Its name was never printed.
            let _ = self.remove(Remove { sandbox, force: true, purge: false }, &events).await;
        }
        result
    }

    /// Has the supervisor follow a job, and delivers its output.
    async fn deliver(&self, name: &str, order: Order, delivery: &Delivery, io: Io) -> Result<ExecResult> {
        let connection = self.reach(name, &io.events).await.map_err(not_started)?;
        let mut session = Session::start(name, connection, order, io.input).await.map_err(not_started)?;
        let (mut outlet, mut started) = (Outlet::new(delivery), None);
        let reply = loop {
            match session.next().await {
                Ok(Step::Event(event)) => {
                    if let Event::Started { .. } = event {
                        started = Some(Started::Yes);
                    }
                    if let Some(event) = outlet.pass(event) {
                        io.events.send(event).await?;
                    }
                }
                Ok(Step::Reply(reply)) => break typed(reply),
                Err(error) => break Err(error),
            }
        };
        for event in outlet.flush() {
            io.events.send(event).await?;
        }
        reply.map(|result| outlet.complete(result)).map_err(|error| {
            let unknown = if error.code == Code::Interrupted { Started::Unknown } else { Started::No };
            error.started(started.unwrap_or(unknown))
        })
    }
}
