//! Watches directories, as a stream and for clients that poll.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use marcot::Call;
use marcot::api::{Done, Event, FileChange, FileKind, Watch, WatchKind};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::accounts::Actor;
use crate::failure::{Failure, Result};
use crate::filesystem::{Subject, file_name};
use crate::rpc::Outgoing;
use crate::sandbox::random_hex;

const MAX_WATCHERS: usize = 1024;
/// The changes that wait for a poll. Beyond these the guest holds them, until it reports an overflow.
const BACKLOG: usize = 4096;
/// How long a poll waits for a change that may be on its way.
const LINGER: Duration = Duration::from_millis(50);

/// A directory under watch.
struct Watched {
    actor: Actor,
    dir: String,
    with_entries: bool,
}

impl Watched {
    async fn start(actor: &Actor, request: Subject) -> Result<(Watched, Call<Done>)> {
        let dir = actor.absolute(&request.path);
        if actor.info(&dir, true).await?.kind != FileKind::Directory {
            return Err(Failure::invalid(format!("{dir} is no directory")));
        }
        let mut call = actor.sandbox.client.call(Watch { at: actor.at(&dir), recursive: request.recursive });
        while let Some(event) = call.event().await {
            if event == Event::Watching {
                return Ok((
                    Watched { actor: actor.clone(), dir, with_entries: request.include_entry },
                    call,
                ));
            }
        }
        Err(call
            .reply()
            .await
            .err()
            .unwrap_or_else(|| marcot::Error::internal("the watch never began"))
            .into())
    }

    async fn events(&self, change: FileChange) -> Result<Vec<Value>> {
        let path = &change.path.path;
        let is_needed =
            change.kind == WatchKind::Created || (self.with_entries && change.kind == WatchKind::Modified);
        let file = if is_needed { self.actor.info(path, false).await.ok() } else { None };
        let kinds: &[&str] = match change.kind {
            // A file that is written in one step appears with its content.
            WatchKind::Created
                if file.as_ref().is_some_and(|it| it.kind == FileKind::File && it.size > 0) =>
            {
                &["CREATE", "WRITE"]
            }
            WatchKind::Created => &["CREATE"],
            WatchKind::Modified => &["WRITE"],
            WatchKind::Removed => &["REMOVE"],
            WatchKind::Overflow => {
                let message =
                    format!("changes in {} came faster than they were read, and some are lost", self.dir);
                return Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, message));
            }
        };
        let entry = match file.filter(|_| self.with_entries) {
            Some(file) => self.actor.entries(vec![file]).await?.pop(),
            None => None,
        };
        let name = path.strip_prefix(&self.dir).unwrap_or(file_name(path)).trim_start_matches('/');
        let name = if name.is_empty() { "." } else { name };
        Ok(kinds
            .iter()
            .map(|kind| json!({ "name": name, "type": format!("EVENT_TYPE_{kind}"), "entry": entry }))
            .collect())
    }
}

impl Actor {
    pub async fn watch(&self, request: Subject, out: &Outgoing) -> Result<()> {
        let (watched, mut call) = Watched::start(self, request).await?;
        out.send(json!({ "start": {} })).await;
        while let Some(event) = out.event(&mut call, &json!({ "keepalive": {} })).await {
            if let Event::FileChange(change) = event {
                for event in watched.events(change).await? {
                    out.send(json!({ "filesystem": event })).await;
                }
            }
        }
        Ok(call.reply().await.map(drop)?)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    watcher_id: String,
}

struct Watcher {
    watched: Watched,
    changes: tokio::sync::Mutex<mpsc::Receiver<FileChange>>,
}

/// By sandbox and id. They are the one thing that a restart of the server loses.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<(String, String), Arc<Watcher>>>);

fn missing() -> Failure {
    Failure::not_found(
        "this watcher has ended: it was stopped, or its directory, sandbox or server went away",
    )
}

impl Watchers {
    fn table(&self) -> MutexGuard<'_, HashMap<(String, String), Arc<Watcher>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn create(&self, actor: &Actor, request: Subject) -> Result<Value> {
        let (watched, mut call) = Watched::start(actor, request).await?;
        let (mut table, id) = (self.table(), random_hex());
        if table.len() >= MAX_WATCHERS {
            table.retain(|_, watcher| !watcher.changes.try_lock().is_ok_and(|changes| changes.is_closed()));
        }
        if table.len() >= MAX_WATCHERS {
            let message = format!("this server has {MAX_WATCHERS} watchers; stop some");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let (sender, changes) = mpsc::channel(BACKLOG);
        table
            .insert((actor.sandbox.id(), id.clone()), Arc::new(Watcher { watched, changes: changes.into() }));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    event = call.event() => match event {
                        Some(Event::FileChange(change)) => drop(sender.send(change).await),
                        Some(_) => {}
                        None => return,
                    },
                    () = sender.closed() => return,
                }
            }
        });
        Ok(json!({ "watcherId": id }))
    }

    pub async fn poll(&self, actor: &Actor, request: Named) -> Result<Value> {
        let key = (actor.sandbox.id(), request.watcher_id);
        let watcher = self.table().get(&key).cloned().ok_or_else(missing)?;
        // What the guest noticed before this poll is sent by the time that it has answered.
        let _ = watcher.watched.actor.info(&watcher.watched.dir, true).await;
        let (mut queue, mut changes) = (watcher.changes.lock().await, Vec::new());
        if timeout(LINGER, queue.recv_many(&mut changes, BACKLOG)).await == Ok(0) {
            self.table().remove(&key);
            return Err(missing());
        }
        let mut events = Vec::new();
        for change in changes {
            events.extend(watcher.watched.events(change).await?);
        }
        Ok(json!({ "events": events }))
    }

    pub fn remove(&self, actor: &Actor, request: Named) -> Result<()> {
        self.table().remove(&(actor.sandbox.id(), request.watcher_id)).map(drop).ok_or_else(missing)
    }
}
