//! A client's connection. Calls that may last for ever can be parked, and taken up by this program or the next.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use marcot_api::{Error, Request, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Supervisor;
use super::ending::Ending;
use super::exec::Role;
use super::follow::Follower;
use crate::io::{Caller, EventQueue, Io};
use crate::json;
use crate::wire::{Connection, Message, Order, Writer};

pub(super) struct Client {
    pub connection: Connection,
    pub call: Call,
}

/// What a connection waits for.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Call<F = Follower> {
    /// Its order has yet to come.
    Unread,
    /// The word of the sandbox's maker.
    Tether,
    Wait,
    Follow(F),
    /// For the supervisor to execute this program.
    Switch(PathBuf),
    /// Only to be sent what is queued.
    Answered,
}

impl Call {
    pub fn answer(reply: Result<Value>, writer: &mut Writer) -> Call {
        let _ = writer.queue(Message::Reply(reply));
        Call::Answered
    }
}

/// Sends the events of `work`, and then its reply. The work goes on to its end if the client does not.
async fn pass_on(
    writer: &mut Writer,
    mut events: EventQueue,
    work: impl Future<Output = Result<Value>> + Send + 'static,
) {
    let mut work = tokio::spawn(work);
    let _: std::io::Result<()> = async {
        let reply = loop {
            tokio::select! {
                biased;
                Some(event) = events.next() => writer.send(Message::Event(event)).await?,
                reply = &mut work => break reply.unwrap_or_else(|error| Err(Error::internal(error))),
            }
        };
        events.close();
        while let Some(event) = events.next().await {
            writer.send(Message::Event(event)).await?;
        }
        writer.send(Message::Reply(reply)).await
    }
    .await;
}

/// Answers a call that takes no input, and leaves the connection for the next.
pub(super) async fn relay<F>(writer: &mut Writer, work: impl FnOnce(Io) -> F)
where
    F: Future<Output = Result<Value>> + Send + 'static,
{
    let (io, caller) = Io::pair();
    pass_on(writer, caller.events, work(io)).await;
}

/// Answers a connection's last call.
pub(super) async fn answer<F>(connection: Connection, work: impl FnOnce(Io) -> F)
where
    F: Future<Output = Result<Value>> + Send + 'static,
{
    let Connection { mut reader, mut writer } = connection;
    let (io, Caller { input, events }) = Io::pair();
    let listen = async {
        while let Ok(Message::Input(item)) = reader.receive().await {
            let _ = input.send(item).await;
        }
    };
    tokio::select! {
        biased;
        () = pass_on(&mut writer, events, work(io)) => {}
        () = listen => {}
    }
}

impl Supervisor {
    /// Returns the client if it was parked, or wants a switch.
    pub(super) async fn serve(
        self: Arc<Self>,
        Client { mut connection, mut call }: Client,
    ) -> Option<Client> {
        if let Call::Unread | Call::Tether = call {
            let heard = async {
                tokio::select! {
                    message = connection.reader.receive() => Some(message),
                    () = self.until_ended(), if matches!(call, Call::Tether) => None,
                }
            };
            let Some(message) = self.unless_parking(heard).await else {
                return Some(Client { connection, call });
            };
            let order = if let Ok(Message::Order(order)) = message? { Some(*order) } else { None };
            if let Call::Tether = call {
                self.keep_or_discard(order, connection).await;
                return None;
            }
            let _present = matches!(order, Some(Order::Main { .. } | Order::Api(Request::Exec(_))))
                .then(|| self.presence.enter());
            let begun = match order? {
                Order::Api(Request::Wait(_)) => Ok(Call::Wait),
                Order::Api(Request::Attach(it)) => self.attach(&it).map(Call::Follow),
                Order::Api(Request::Exec(it)) if !it.detach => {
                    self.start_in_front(&it, Role::Plain).await.map(Call::Follow)
                }
                Order::Main { exec, remove } if !exec.detach => {
                    let started = async { self.start_in_front(&exec, self.note_main(&exec, remove)?).await };
                    started.await.map(Call::Follow)
                }
                Order::Switch(program) if !crate::program::is_replaced(&program) => {
                    Ok(Call::answer(json(Ok(false)), &mut connection.writer))
                }
                Order::Switch(program) => {
                    self.check_successor(&program).await.map(|()| Call::Switch(program))
                }
                order => {
                    answer(connection, |io| self.clone().perform(order, io)).await;
                    return None;
                }
            };
            call = begun.unwrap_or_else(|error| Call::answer(Err(error), &mut connection.writer));
            if let Call::Follow(follower) = &call {
                let _ =
                    connection.writer.queue(Message::Event(follower.greeting(self.sandbox().name.clone())));
            }
        }
        let is_left = matches!(call, Call::Switch(_))
            || self.unless_parking(self.carry_on(&mut call, &mut connection)).await.is_none();
        is_left.then_some(Client { connection, call })
    }

    async fn unless_parking<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut parking = self.parking.subscribe();
        tokio::select! {
            biased;
            _ = parking.wait_for(|parking| *parking) => None,
            done = work => Some(done),
        }
    }

    /// It can be cancelled without loss.
    async fn carry_on(&self, call: &mut Call, connection: &mut Connection) -> io::Result<()> {
        match call {
            Call::Follow(follower) => self.follow(follower, connection).await?,
            Call::Wait => tokio::select! {
                waited = self.wait() => connection.writer.queue(Message::Reply(json(Ok(waited))))?,
                gone = connection.reader.until_closed() => return Err(gone),
            },
            _ => {}
        }
        *call = Call::Answered;
        connection.writer.flush().await
    }

    /// Removes a disposable sandbox if its maker has gone away without keeping it.
    async fn keep_or_discard(self: &Arc<Self>, order: Option<Order>, mut tether: Connection) {
        if let Some(Order::Keep { disposable }) = order {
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
