//! Many calls at once on one connection, told apart by the ids that the client gives them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use marcot::api::{Code, Error, Result};
use marcot::message::{Down, Up};
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use crate::service::{Intake, Running, Service, Step};

/// How many messages may wait for a slow reader.
const BACKLOG: usize = 4;

/// A message, and whether its request came packed, as it then goes too.
pub type Outgoing = (Down, bool);

type ById = HashMap<Value, (Arc<Intake>, Arc<Notify>)>;

#[derive(Clone, Default)]
struct Calls(Arc<Mutex<ById>>);

impl Calls {
    fn lock(&self) -> MutexGuard<'_, ById> {
        self.0.lock().expect("nothing panics with it")
    }
}

/// Dropping it is the client's going away.
pub struct Session {
    service: Arc<Service>,
    calls: Calls,
    tasks: JoinSet<()>,
    out: mpsc::Sender<Outgoing>,
}

impl Session {
    /// The receiver ends once the session is finished.
    pub fn new(service: Arc<Service>) -> (Session, mpsc::Receiver<Outgoing>) {
        let (out, outgoing) = mpsc::channel(BACKLOG);
        (Session { service, calls: Calls::default(), tasks: JoinSet::new(), out }, outgoing)
    }

    /// Tells of a fault that belongs to no call, and so has no id.
    pub async fn complain(&self, error: Error) {
        let _ = self.out.send((Down::reply(Value::Null, Err(error)), false)).await;
    }

    /// Waits only while the message is input that its call has no room for.
    pub async fn take(&mut self, message: serde_json::Result<Up>, packed: bool) {
        while self.tasks.try_join_next().is_some() {}
        let wrong = |problem: String| {
            Error::invalid(problem)
                .hint(r#"a message is {"id","op","args"}, {"id","input"} or {"id","cancel"}"#)
        };
        let up = match message {
            Ok(up) => up,
            Err(error) => return self.complain(wrong(format!("cannot read a message: {error}"))).await,
        };
        let running = self.calls.lock().get(&up.id).cloned();
        match (up, running) {
            (Up { id, op: Some(op), args, input: None, cancel: false }, None) => {
                match self.service.understand(&op, args).and_then(|order| self.service.start(order)) {
                    Ok(running) => self.attend(id, running, packed),
                    Err(error) => _ = self.out.send((Down::reply(id, Err(error)), packed)).await,
                }
            }
            (Up { id, op: Some(_), input: None, cancel: false, .. }, Some(_)) => {
                let error =
                    Error::new(Code::Conflict, format!("the id {id} belongs to a call that is running"));
                self.complain(error.hint("give each call an id of its own")).await;
            }
            // The call may have ended a moment ago.
            (Up { op: None, args: None, input: Some(input), cancel: false, .. }, running) => {
                if let Some((intake, _)) = running {
                    intake.send(input).await;
                }
            }
            (Up { op: None, args: None, input: None, cancel: true, .. }, running) => {
                running.into_iter().for_each(|(_, cancelled)| cancelled.notify_one());
            }
            _ => self.complain(wrong("a message needs exactly one of op, input and cancel".into())).await,
        }
    }

    fn attend(&mut self, id: Value, mut running: Running, packed: bool) {
        let (calls, out, cancelled) = (self.calls.clone(), self.out.clone(), Arc::new(Notify::new()));
        calls.lock().insert(id.clone(), (running.intake.clone(), cancelled.clone()));
        self.tasks.spawn(async move {
            let relay = async {
                loop {
                    match running.next().await {
                        Step::Event(event) => _ = out.send((Down::event(id.clone(), event), packed)).await,
                        Step::Reply(reply) => return reply,
                    }
                }
            };
            let reply: Result<Value> = tokio::select! {
                reply = relay => reply,
                () = cancelled.notified() => Err(Error::new(Code::Interrupted, "the call was cancelled")),
            };
            // By the time the client has the reply, the id and the place are free.
            drop(running);
            calls.lock().remove(&id);
            let _ = out.send((Down::reply(id, reply), packed)).await;
        });
    }

    /// Lets the calls run to their ends.
    pub async fn finish(mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}
