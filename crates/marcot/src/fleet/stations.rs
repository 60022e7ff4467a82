//! Finds a sandbox's station, and brings the sandbox back if that has lost it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use marcot_api::{
    Code, Create, Error, Fetch, Inspect, List, Options, Remove, Request, Result, SandboxInfo, Sandboxes,
    Started, State, Stop,
};
use marcot_cloud::{Phase, Place, Station};
use marcot_engine::{Engine, Io};
use serde_json::Value;

use super::note::Note;
use super::{Fleet, ask, locked, notice};
use crate::Client;
use crate::remote::dial::{Address, Link, Stream};
use crate::remote::{Remote, runs_command};

/// How long a record is believed while its station answers.
const FRESH: Duration = Duration::from_secs(30);
/// A record can lag behind its machine, and is read again after each of these.
const PAUSES: [Duration; 3] = [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(3)];
/// How many stations `ls` asks at once, and how long each has to answer.
const SURVEY: (usize, Duration) = (64, Duration::from_secs(10));

/// A station, and the way to it.
#[derive(Clone)]
pub(super) struct Visit {
    pub station: Station,
    pub note: Note,
    pub client: Client,
    remote: Arc<Remote>,
    since: Instant,
}

async fn dial(place: Arc<dyn Place>, station: Station) -> Result<Link> {
    let door = place.door(&station).await?;
    let mut address = Address::new(&door.url, &station.token)?;
    address.url = format!("the marcot of {}", station.name);
    for (name, value) in door.headers {
        address.headers.append(name, value.try_into().map_err(Error::internal)?);
    }
    let dialled = address.dial(door.stream.map(|stream| Box::new(stream) as Box<dyn Stream>)).await;
    dialled
        .map_err(|error| error.hint(format!("try again; `marcot inspect {}` tells its state", station.name)))
}

pub(super) fn no_sandbox(name: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no sandbox `{name}`")).hint("`marcot ls -a` lists sandboxes")
}

impl Fleet {
    pub(super) async fn visit(&self, station: Station) -> Result<Visit> {
        let (place, own) = (self.place().await?.clone(), station.clone());
        let name = format!("the marcot of {}", station.name);
        let remote = Arc::new(Remote::dialled_by(name, move || dial(place.clone(), own.clone())));
        let (note, client) = (Note::of(&station)?, Client::over(remote.clone()));
        Ok(Visit { station, note, client, remote, since: Instant::now() })
    }

    /// Reads the record anew.
    pub(super) async fn find(&self, name: &str) -> Result<Option<Station>> {
        if marcot_store::check_name(name).is_err() {
            return Ok(None);
        }
        let found = self.place().await?.find(name).await?;
        if found.is_none() {
            locked(&self.shared.memories).remove(name);
        }
        self.unless_purged(found).await
    }

    async fn unless_purged(&self, station: Option<Station>) -> Result<Option<Station>> {
        match station {
            Some(it) if Note::of(&it).is_ok_and(|note| note.is_purged(&it)) => {
                self.dismiss(&it).await.map(|()| None)
            }
            station => Ok(station),
        }
    }

    /// The station of a sandbox, running and with the sandbox in it. Whoever may use that has all that it has.
    pub(super) async fn reach(&self, name: &str, io: &Io) -> Result<Option<Visit>> {
        let known = locked(&self.shared.visits).get(name).filter(|it| it.since.elapsed() < FRESH).cloned();
        if let Some(visit) = known
            && visit.remote.connect().await.is_ok()
        {
            return self.engine.admit_options(&visit.note.info.options).map(|()| Some(visit));
        }
        let mut pauses = PAUSES.into_iter();
        loop {
            let Some(mut station) = self.find(name).await? else { return Ok(None) };
            let note = Note::of(&station)?;
            self.engine.admit_options(&note.info.options)?;
            if note.is_lost(&station) {
                self.require_revivable(&station, &note)?;
            }
            if station.phase != Phase::Running {
                station = self.place().await?.wake(&station, &io.events.reporter()).await?;
            }
            let mut visit = self.visit(station).await?;
            match (visit.remote.connect().await, pauses.next()) {
                (Ok(()), _) => {
                    if visit.note.is_lost(&visit.station) {
                        self.require_revivable(&visit.station, &visit.note)?;
                        self.revive(&mut visit, io).await.map_err(|error| {
                            error.context(format_args!("{name} has lost its machine, and cannot come back"))
                        })?;
                    }
                    self.remember(&visit);
                    return Ok(Some(visit));
                }
                (Err(_), Some(pause)) => tokio::time::sleep(pause).await,
                (Err(error), None) => return Err(error),
            }
        }
    }

    pub(super) async fn require(&self, name: &str, io: &Io) -> Result<Visit> {
        self.reach(name, io).await?.ok_or_else(|| no_sandbox(name))
    }

    fn remember(&self, visit: &Visit) {
        let mut visits = locked(&self.shared.visits);
        visits.retain(|_, it| it.since.elapsed() < FRESH);
        visits.insert(visit.station.name.clone(), visit.clone());
    }

    pub(super) fn forget(&self, name: &str) {
        locked(&self.shared.visits).remove(name);
    }

    fn require_revivable(&self, station: &Station, note: &Note) -> Result<()> {
        let name = &station.name;
        let (code, problem, hint) = if note.life.is_none() {
            (Code::InvalidState, "has no machine that runs", "wait until it has started, or remove it")
        } else if note.info.quarantine.is_some() {
            (Code::Quarantined, "is in quarantine, and has lost its machine", "its history is in the remote")
        } else if note.hold.is_some() && !self.memory(station, |it| it.holds) {
            (
                Code::InvalidState,
                "has lost its machine",
                "the program that holds it brings it back; try again",
            )
        } else {
            return Ok(());
        };
        Err(Error::new(code, format!("sandbox {name} {problem}")).hint(hint))
    }

    /// Makes the sandbox again, from the last node that it pushed.
    async fn revive(&self, visit: &mut Visit, io: &Io) -> Result<()> {
        let (terms, name) = (self.terms().await?, visit.station.name.clone());
        let fetch =
            Fetch { remote: terms.remote.clone(), references: vec![name.clone()], ..Fetch::default() };
        let from = ask(&visit.client, fetch, io).await?.heads.pop();
        let secret_values = self.memory(&visit.station, |it| it.secrets.clone());
        let options = Options { secret_values, ..visit.note.options_abroad(terms)? };
        let tether = self.tether(visit).await?;
        let hold = Some(tether.id.clone());
        let create = Create { name: Some(name.clone()), from, options, hold, ..Create::default() };
        let mut info = match ask(&visit.client, create, io).await {
            // Another client was quicker.
            Err(Error { code: Code::AlreadyExists, .. })
                if ask(&visit.client, Inspect { sandbox: name.clone() }, io).await.is_ok() =>
            {
                visit.note.life = Some(visit.station.life.clone());
                return Ok(());
            }
            made => made?,
        };
        notice(
            io,
            format!("{name} had lost its machine, and goes on from its last pushed node, {:.12}", info.head),
        );
        if visit.note.info.state == State::Stopped {
            info = ask(&visit.client, Stop { sandbox: name, ..Stop::default() }, io).await?;
        }
        self.keep(visit, info, tether).await.map(drop)
    }

    /// Writes a station's description of its sandbox into the record, and returns it as users see it.
    pub(super) async fn record(&self, visit: &mut Visit, info: SandboxInfo) -> Result<SandboxInfo> {
        visit.note.info = visit.note.present(info);
        visit.station.note = visit.note.text();
        let lasting = visit.note.life.is_some() && visit.note.hold.is_none();
        self.forget(&visit.station.name);
        self.place().await?.annotate(&visit.station, &visit.station.note, lasting).await?;
        Ok(visit.note.info.clone())
    }

    /// Has a station perform the caller's own request.
    pub(super) async fn forward(&self, visit: &Visit, request: Request, io: Io) -> Result<Value> {
        let runs_command = runs_command(&request);
        let place = self.place().await?;
        let reply = tokio::select! {
            reply = visit.remote.clone().perform(request, io) => reply,
            error = place.attend(&visit.station) => {
                Err(if runs_command { error.started(Started::Unknown) } else { error })
            }
        };
        reply.inspect_err(|_| self.forget(&visit.station.name))
    }

    /// Describes a sandbox without waking its station.
    pub(super) async fn describe(&self, station: Station) -> Result<SandboxInfo> {
        let visit = self.visit(station).await?;
        let Visit { station, note, client, .. } = &visit;
        let known = note.describe(station);
        if station.phase != Phase::Running || note.is_lost(station) {
            return Ok(known);
        }
        let asked = tokio::time::timeout(SURVEY.1, client.send(Inspect { sandbox: station.name.clone() }));
        Ok(
            match asked.await.unwrap_or_else(|_| Err(Error::new(Code::Timeout, "its marcot does not answer")))
            {
                Ok(info) => note.present(info),
                Err(_) if note.life.is_none() => known,
                Err(error) if error.code == Code::NotFound => return Err(error),
                Err(error) => SandboxInfo { state: State::Crashed, reason: Some(error.message), ..known },
            },
        )
    }

    pub(super) async fn list(&self, request: &List, io: &Io) -> Result<Sandboxes> {
        let mut stations = self.place().await?.list().await?;
        // A station that the labels rule out is not asked.
        let labelled = List { all: true, state: None, labels: request.labels.clone() };
        stations.retain(|it| Note::of(it).map_or(true, |note| Engine::lists(&labelled, &note.info)));
        let describe = async |station| match self.unless_purged(Some(station)).await? {
            Some(station) => self.describe(station).await.map(Some),
            None => Ok(None),
        };
        let asking: Vec<_> = stations.into_iter().map(describe).collect();
        let mut sandboxes = Vec::new();
        for described in stream::iter(asking).buffer_unordered(SURVEY.0).collect::<Vec<_>>().await {
            match described {
                Ok(info) => sandboxes.extend(info.filter(|it| Engine::lists(request, it))),
                Err(error) if error.code == Code::NotFound => {}
                Err(error) => notice(io, error.message),
            }
        }
        sandboxes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Sandboxes { sandboxes })
    }

    /// The sandbox goes first, so that its own rules hold and its last node is pushed.
    pub(super) async fn remove(&self, station: Station, request: Remove, io: &Io) -> Result<()> {
        let visit = match self.visit(station.clone()).await {
            Err(error) if !request.force => return Err(error),
            visit => visit.ok(),
        };
        if let Some(visit) = visit.filter(|it| station.phase == Phase::Running && !it.note.is_lost(&station))
        {
            match ask(&visit.client, request.clone(), io).await {
                Err(error) if error.code == Code::NotFound => {}
                Err(error)
                    if request.force
                        && matches!(error.code, Code::Network | Code::Interrupted | Code::GuestFailed) =>
                {
                    notice(io, format!("{error}, so its last nodes may not be in the remote"));
                }
                Err(error) => return Err(error),
                Ok(_) => {}
            }
        }
        if request.purge {
            notice(io, format!("the nodes that {} has pushed stay in the remote", station.name));
        }
        self.dismiss(&station).await
    }

    pub(super) async fn dismiss(&self, station: &Station) -> Result<()> {
        self.forget(&station.name);
        self.memory(station, |memory| *memory = Default::default());
        self.place().await?.remove(station).await
    }
}
