//! `Idempotency-Key`: a repeated request to make sandboxes gets the first one's reply, even after a restart.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use marcot::api::{Code, Create, Error, Fork, Request, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::calls::Exchange;
use crate::service::{Order, Service};

const KEPT: Duration = Duration::from_secs(24 * 3600);
const SWEEP: Duration = Duration::from_secs(3600);

pub struct Keys {
    dir: PathBuf,
    /// A repetition waits here while the first request runs.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    swept: Mutex<Option<Instant>>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// Salted with the key, since the request may hold a secret.
    request_hash: String,
    reply: Value,
}

fn is_fresh(path: &Path) -> bool {
    path.metadata().and_then(|it| it.modified()).is_ok_and(|it| it.elapsed().unwrap_or_default() < KEPT)
}

impl Keys {
    pub fn new(home: &Path) -> Keys {
        Keys { dir: home.join("idempotency"), turns: Mutex::default(), swept: Mutex::default() }
    }

    /// The call runs to its end even if its caller leaves. A failure made nothing, and is not remembered.
    pub async fn once(self: Arc<Self>, service: &Arc<Service>, key: &str, mut order: Order) -> Result<Value> {
        let id = hex::encode(Sha256::digest(key));
        let request = serde_json::to_vec(&order.request).map_err(Error::internal)?;
        let request_hash = hex::encode(Sha256::new_with_prefix(key).chain_update(request).finalize());
        match &mut order.request {
            _ if key.is_empty() => return Err(Error::invalid("the Idempotency-Key is empty")),
            // Should the server die before it has noted the reply, the name still keeps a second one from being made.
            Request::Create(Create { name, .. }) | Request::Fork(Fork { name, .. }) => {
                name.get_or_insert_with(|| format!("box-{}", &id[..12]));
            }
            _ => {
                let error = Error::invalid("only `create` and `fork` take an Idempotency-Key");
                return Err(error.hint("an `exec` with an `id` never runs twice"));
            }
        }
        let (turn, service) = (self.turn(&id), service.clone());
        let work = async move {
            let (_turn, path) = (turn.lock().await, self.dir.join(id));
            let old = is_fresh(&path).then(|| std::fs::read(&path).ok()).flatten();
            match old.and_then(|old| serde_json::from_slice::<Record>(&old).ok()) {
                Some(old) if old.request_hash == request_hash => return Ok(old.reply),
                Some(_) => {
                    let error = Error::new(Code::Conflict, "this Idempotency-Key belongs to another request");
                    return Err(error.hint("give each request a key of its own"));
                }
                None => {}
            }
            let done =
                Exchange::start(&service, order, futures_util::stream::empty().boxed())?.gather().await;
            let record = Record { request_hash, reply: done.error.map_or(Ok(done.data.into()), Err)? };
            let note = move || self.note(&path, &record).map(|()| record.reply);
            tokio::task::spawn_blocking(note).await.map_err(Error::internal)?
        };
        tokio::spawn(work).await.map_err(Error::internal)?
    }

    fn turn(&self, id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock().expect("nothing panics with it");
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(id.into(), Arc::downgrade(&turn));
        turn
    }

    fn note(&self, path: &Path, record: &Record) -> Result<()> {
        fs_err::create_dir_all(&self.dir)?;
        let mut swept = self.swept.lock().expect("nothing panics with it");
        if swept.is_none_or(|it| it.elapsed() > SWEEP) {
            *swept = Some(Instant::now());
            let all = fs_err::read_dir(&self.dir)?.flatten().map(|entry| entry.path());
            all.filter(|old| !is_fresh(old)).for_each(|old| drop(std::fs::remove_file(old)));
        }
        let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
        draft.write_all(&serde_json::to_vec(record).map_err(Error::internal)?)?;
        Ok(draft.persist(path).map(drop).map_err(|failed| failed.error)?)
    }
}
