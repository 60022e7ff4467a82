//! The two ends of a running operation.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use marcot::api::{Code, Error, Event, Input, Request, Result, SendSignal, Signal};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, watch};

/// How many events or inputs may wait.
const BACKLOG: usize = 4;
/// How long a cancelled command has to die.
const DYING: Duration = Duration::from_secs(30);

/// An event, or the outcome: `{"type": "reply", "reply": …}` or `{"type": "error", "error": …}`.
pub struct Item {
    pub json: String,
    /// What an event's `data_base64` would hold.
    pub data: Option<Bytes>,
}

type Queued = (Event, Option<OwnedSemaphorePermit>);

/// The caller's end. Dropping it abandons the operation, but lets a command run on.
pub struct Call {
    events: Mutex<mpsc::UnboundedReceiver<Queued>>,
    room: Arc<Semaphore>,
    input: mpsc::Sender<Input>,
    cancel: watch::Sender<bool>,
    outcome: watch::Receiver<Option<String>>,
}

/// The operation's end.
pub(crate) struct Line {
    events: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    input: mpsc::Receiver<Input>,
    cancel: watch::Receiver<bool>,
    outcome: watch::Sender<Option<String>>,
}

fn described(outcome: Result<Value>) -> String {
    match outcome {
        Ok(reply) => format!(r#"{{"type":"reply","reply":{reply}}}"#),
        Err(error) => json!({ "type": "error", "error": error }).to_string(),
    }
}

fn cancelled() -> Error {
    Error::new(Code::Interrupted, "the call was cancelled")
}

impl Call {
    pub(crate) fn new() -> (Call, Line) {
        let (events, input) = (mpsc::unbounded_channel(), mpsc::channel(BACKLOG));
        let (cancel, outcome) = (watch::channel(false), watch::channel(None));
        let room = Arc::new(Semaphore::new(BACKLOG));
        (
            Call {
                events: events.1.into(),
                room: room.clone(),
                input: input.0,
                cancel: cancel.0,
                outcome: outcome.1,
            },
            Line { events: events.0, room, input: input.1, cancel: cancel.1, outcome: outcome.0 },
        )
    }

    /// The next event, and after the last one the outcome. It can be dropped without loss.
    pub async fn next(&self) -> Item {
        let Some((mut event, _)) = self.events.lock().await.recv().await else { return self.outcome().await };
        let data = match &mut event {
            Event::Output { data, .. } | Event::Data { data } => Some(std::mem::take(data)),
            _ => None,
        };
        Item { json: json!(event).to_string(), data }
    }

    /// Waits for the end. From now on the operation does not wait for its events to be read.
    pub async fn outcome(&self) -> Item {
        self.room.close();
        let json = self.outcome.clone().wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        Item {
            json: json.unwrap_or_else(|| described(Err(Error::internal("the call was lost")))),
            data: None,
        }
    }

    /// Sends data, or else an input in JSON. Gives `{"type": "sent"}`, or the outcome if it is too late.
    pub async fn send(&self, input: Item) -> Item {
        let json = match input.data.map_or_else(|| crate::parse(&input.json), |data| Ok(Input::Data { data }))
        {
            Ok(input) => match self.input.send(input).await {
                Ok(()) => r#"{"type":"sent"}"#.into(),
                Err(_) => return self.outcome().await,
            },
            Err(error) => described(Err(error)),
        };
        Item { json, data: None }
    }

    /// Ends the operation, and kills the command that it started unless that has an id. The outcome follows.
    pub fn cancel(&self) {
        self.cancel.send_replace(true);
    }
}

impl Line {
    pub fn finish(mut self, outcome: Result<Value>) {
        self.input.close();
        self.outcome.send_replace(Some(described(outcome)));
    }

    pub fn reporter(&self) -> impl FnMut(Event) + Send + 'static {
        let events = self.events.clone();
        move |event| drop(events.send((event, None)))
    }

    /// Does the work, unless the caller cancels it or goes away.
    pub async fn unless_left<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            _ = self.cancel.wait_for(|cancelled| *cancelled) => Err(cancelled()),
        }
    }

    pub async fn carry(&mut self, client: &marcot::Client, request: Request) -> Result<Value> {
        let owns_job = matches!(&request, Request::Exec(exec) if exec.id.is_none() && !exec.detach);
        let mut call = client.call_any(request);
        let (input, mut kill) = (call.input(), None);
        let killer = |event: &Event| {
            let Event::Started { sandbox, job, .. } = event else { return None };
            Some(SendSignal { sandbox: sandbox.clone(), job: job.clone(), signal: Signal::KILL })
        };
        let pass_events = async {
            while let Some(event) = call.event().await {
                kill = kill.take().or_else(|| killer(&event));
                let _ = self.events.send((event, self.room.clone().acquire_owned().await.ok()));
            }
        };
        let pass_input = async {
            while let Some(item) = self.input.recv().await
                && input.send(item).await.is_ok()
            {}
            self.input.close();
            std::future::pending().await
        };
        let is_cancelled = tokio::select! {
            () = pass_events => None,
            () = pass_input => None,
            left = self.cancel.wait_for(|cancelled| *cancelled) => Some(left.is_ok()),
        };
        let Some(is_cancelled) = is_cancelled else { return call.reply().await };
        if is_cancelled && owns_job {
            let end = async {
                while kill.is_none() {
                    kill = killer(&call.event().await?);
                }
                client.send(kill?).await.ok()?;
                call.reply().await.ok()
            };
            if let Ok(Some(result)) = tokio::time::timeout(DYING, end).await {
                return Ok(result);
            }
        }
        Err(cancelled())
    }
}
