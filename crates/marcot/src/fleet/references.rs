//! Brings the node that a reference names to where it is needed, through the remote.

use std::time::Duration;

use marcot_api::{Code, Error, Fetch, Inspect, Log, Node, Push, Result, Snapshot, State, Tag, TagInfo};
use marcot_cloud::Station;
use marcot_engine::Io;

use super::note::Note;
use super::stations::Visit;
use super::{Fleet, ask};
use crate::Client;

/// A node that a command has just made is pushed in the background, and is asked for again after each of these.
const PAUSES: [u64; 4] = [100, 400, 1500, 3000];

/// What a reference starts with: a sandbox, a tag or an id.
pub(super) fn stem(reference: &str) -> &str {
    reference.split(['@', '~']).next().unwrap_or_default()
}

/// Whether it is long enough to be taken for a node's id before it is taken for a tag.
fn is_id(stem: &str) -> bool {
    stem.len() >= 12 && stem.bytes().all(|byte| byte.is_ascii_hexdigit())
}

async fn node_of(client: &Client, reference: &str) -> Result<Node> {
    let log = Log { reference: Some(reference.into()), limit: Some(1), ..Log::default() };
    client.send(log).await?.nodes.pop().ok_or_else(|| Error::internal("a log has no node"))
}

impl Visit {
    /// A reference to its own sandbox. One that came back has forgotten where it started.
    pub(super) fn own(&self, reference: &str) -> String {
        let (name, base) = (&self.station.name, &self.note.info.base);
        match reference.strip_prefix(&format!("{name}@base")) {
            Some(rest) if !base.is_empty() => format!("{base}{rest}"),
            _ => reference.into(),
        }
    }
}

impl Fleet {
    pub(super) async fn push(&self, from: &Client, reference: &str, io: &Io) -> Result<String> {
        let (remote, references) = (self.terms().await?.remote.clone(), vec![reference.into()]);
        let pushed = ask(from, Push { remote, references, ..Push::default() }, io).await?;
        pushed.heads.into_iter().next().ok_or_else(|| Error::internal("nothing was pushed"))
    }

    /// The same node, as a station or else the workshop can name it once this has returned.
    pub(super) async fn bring(&self, to: Option<&Visit>, reference: &str, io: &Io) -> Result<String> {
        if let Some(to) = to.filter(|to| to.station.name == stem(reference)) {
            return Ok(to.own(reference));
        }
        match self.reach(stem(reference), io).await? {
            Some(from) => self.fetch(to, &self.push(&from.client, &from.own(reference), io).await?, io).await,
            None => self.fetch(to, reference, io).await,
        }
    }

    /// As [`Fleet::bring`], for a reference that names no station.
    pub(super) async fn fetch(&self, to: Option<&Visit>, reference: &str, io: &Io) -> Result<String> {
        let (workshop, stem) = (&self.shared.workshop, stem(reference));
        let (client, steps) = (to.map_or(workshop, |to| &to.client), &reference[stem.len()..]);
        if steps.starts_with('@') {
            return Err(super::stations::no_sandbox(stem));
        }
        if is_id(stem) && node_of(client, reference).await.is_ok() {
            return Ok(reference.into());
        }
        let (remote, references) = (self.terms().await?.remote.clone(), vec![stem.to_owned()]);
        let mut fetch = Fetch { remote, references, force: true, ..Fetch::default() };
        let mut pauses = PAUSES.into_iter().filter(|_| is_id(stem));
        loop {
            let missing = match ask(client, fetch.clone(), io).await {
                Ok(it) if it.tags.is_empty() => return Ok(format!("{}{steps}", it.heads.concat())),
                Ok(_) => return Ok(reference.into()),
                Err(error) if error.code == Code::NotFound => error,
                Err(error) => return Err(error),
            };
            if node_of(client, stem).await.is_ok() {
                return Ok(reference.into());
            } else if node_of(workshop, stem).await.is_ok() {
                fetch.references = vec![self.push(workshop, stem, io).await?];
                let fetched = ask(client, fetch, io).await?;
                return Ok(format!("{}{steps}", fetched.heads.concat()));
            }
            tokio::time::sleep(Duration::from_millis(pauses.next().ok_or(missing)?)).await;
        }
    }

    /// Puts the node from which sandboxes are to start into the remote; a running sandbox is captured first.
    /// Returns its id, and the station whose settings a fork inherits: the one that is named, or that made it.
    pub(super) async fn origin(&self, reference: &str, io: &Io) -> Result<(String, Option<Station>)> {
        self.forget(stem(reference));
        let Some(visit) = self.reach(stem(reference), io).await? else {
            let node = node_of(&self.shared.workshop, &self.fetch(None, reference, io).await?).await?;
            let maker = self.find(&node.facts.sandbox).await?;
            let Some(maker) = maker else { return Ok((node.id, None)) };
            let info = Note::of(&maker)?.info;
            // An older node is that of an earlier sandbox of the same name.
            if node.facts.created < info.created {
                return Ok((node.id, None));
            }
            return require_free(&info).map(|()| (node.id, Some(maker)));
        };
        let sandbox = visit.station.name.clone();
        let info = visit.client.send(Inspect { sandbox: sandbox.clone() }).await?;
        require_free(&info)?;
        if reference == sandbox && matches!(info.state, State::Running | State::Paused) {
            let message = Some("for a fork".into());
            ask(&visit.client, Snapshot { sandbox, message, files: true, machine: false }, io).await?;
        }
        Ok((self.push(&visit.client, &visit.own(reference), io).await?, Some(visit.station)))
    }

    pub(super) async fn tag(&self, request: Tag, io: &Io) -> Result<TagInfo> {
        if self.find(&request.name).await?.is_some() {
            return Err(Error::new(
                Code::AlreadyExists,
                format!("a sandbox `{}` already exists", request.name),
            )
            .hint("sandboxes and tags share one set of names; choose another"));
        }
        let (workshop, remote) = (&self.shared.workshop, self.terms().await?.remote.clone());
        let reference = self.bring(None, &request.reference, io).await?;
        let tag = workshop.send(Tag { name: request.name.clone(), reference, force: true }).await?;
        let push = Push { remote, references: vec![request.name], force: request.force, machine: false };
        ask(workshop, push, io).await.map(|_| tag)
    }
}

fn require_free(info: &marcot_api::SandboxInfo) -> Result<()> {
    let name = &info.name;
    info.quarantine.as_ref().map_or(Ok(()), |_| {
        Err(Error::new(Code::Quarantined, format!("sandbox {name} is in quarantine"))
            .hint(format!("`marcot inspect {name}` says why")))
    })
}
