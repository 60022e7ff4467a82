//! Says where each operation is performed: by the place, in a sandbox's station, or in the workshop.

use marcot_api::{
    BuildSource, Check, Checks, Code, Done, Error, Inspect, Request, Result, SandboxInfo, State,
    TournamentResult, Unapplied, Update, Verdict, Waited,
};
use marcot_cloud::{Phase, Station};
use marcot_engine::{Engine, Io};
use serde_json::Value;

use super::note::Note;
use super::references::stem;
use super::stations::no_sandbox;
use super::{Fleet, json, locked, step, typed};

/// The sandbox that a request is for, if it names one.
fn sandbox_of(request: &Request) -> Result<Option<String>> {
    let request = json(request)?;
    let name = request.pointer("/args/sandbox").or_else(|| request.pointer("/args/at/sandbox"));
    Ok(name.and_then(Value::as_str).map(Into::into))
}

/// The nodes that a request reads.
fn references(request: &mut Request) -> Vec<&mut String> {
    use Request as R;
    match request {
        R::Log(it) => it.reference.iter_mut().collect(),
        R::Show(it) => vec![&mut it.reference],
        R::Cat(it) => vec![&mut it.reference],
        R::Tree(it) => vec![&mut it.reference],
        R::Export(it) => vec![&mut it.reference],
        R::Diff(it) => [&mut it.from].into_iter().chain(&mut it.to).collect(),
        R::Checkout(it) => vec![&mut it.reference],
        R::Restore(it) => vec![&mut it.source],
        R::Revert(it) => vec![&mut it.reference],
        R::Merge(it) => vec![&mut it.reference],
        R::ListUnapplied(it) => it.from.iter_mut().collect(),
        R::Tournament(it) => vec![&mut it.reference],
        R::Bisect(it) => [&mut it.reference].into_iter().chain(&mut it.good).collect(),
        R::Commit(it) => vec![&mut it.reference],
        R::Remember(it) => vec![&mut it.reference],
        R::BundleCreate(it) => it.references.iter_mut().chain(&mut it.have).collect(),
        R::Push(it) => it.references.iter_mut().collect(),
        R::BuildImage(it) => vec![&mut it.reference],
        R::BuildCopy(it) => {
            let sources = it.sources.iter_mut().filter_map(|source| match source {
                BuildSource::Node { reference, .. } => Some(reference),
                _ => None,
            });
            sources.chain([&mut it.reference]).collect()
        }
        _ => Vec::new(),
    }
}

impl Fleet {
    pub(super) async fn route(&self, mut request: Request, io: Io) -> Result<Value> {
        use Request as R;
        self.engine.admit_request(&request)?;
        let place = self.place().await?;
        if let Some(reply) = place.perform(&request, &io.events.reporter()).await {
            return reply;
        }
        let shared = "a sandbox there has a host to itself";
        match request {
            R::Create(it) => json(Box::pin(self.create(it, &io)).await?),
            R::Fork(it) => json(Box::pin(self.fork(it, &io)).await?),
            R::Run(it) => Box::pin(self.run(it, io)).await,
            R::List(it) => json(self.list(&it, &io).await?),
            R::Inspect(it) => json(self.describe(self.station(&it.sandbox).await?).await?),
            R::Remove(it) => self.remove(self.station(&it.sandbox).await?, it, &io).await.and(json(Done {})),
            R::Detach(it) => Box::pin(self.detach(&it.sandbox, &io)).await.and(json(Done {})),
            R::Update(it) => json(Box::pin(self.update(it, &io)).await?),
            R::Tag(it) => json(Box::pin(self.tag(it, &io)).await?),
            R::ListTags(_) => json(self.engine.remote_tags(self.terms().await?.remote.clone()).await?),
            R::Doctor(_) => json(self.doctor().await),

            R::Log(ref it) if it.removed || (it.all && it.reference.is_none()) => Err(self.refusal(
                "list the nodes of all sandboxes",
                "name one; a removed one keeps its name in the remote",
            )),
            R::BundleCreate(ref it) if it.all => {
                Err(self.refusal("bundle every node", "name sandboxes or tags"))
            }
            R::DeleteTag(_) | R::DeleteNode(_) => Err(self.refusal(
                "delete a tag or a node",
                "history is in the remote, from which nothing is deleted",
            )),
            R::VolumeCreate(_) | R::VolumeList(_) | R::VolumeInspect(_) | R::VolumeRemove(_) => {
                Err(self.refusal("have volumes", shared))
            }
            R::NetworkCreate(_) | R::NetworkList(_) | R::NetworkRemove(_) => {
                Err(self.refusal("have named networks", shared))
            }
            R::ModelPull(_) | R::ModelList(_) | R::ModelRemove(_) | R::ModelPrune(_) => {
                Err(self.refusal("serve models", shared))
            }
            R::KernelInstall(_) | R::KernelList(_) | R::KernelVerify(_) | R::Upgrade(_) => {
                Err(self.refusal("change its kernel or program", "they are part of marcot's own image there"))
            }

            R::ReadTree(ref it) => {
                let listed = |(name, memory): (&String, &super::Memory)| {
                    memory.trees.contains(&it.tree).then(|| name.clone())
                };
                let name = locked(&self.shared.memories).iter().find_map(listed);
                self.perform_at(name, request, io).await
            }
            R::Log(_) | R::Show(_) | R::Cat(_) | R::Tree(_) | R::Export(_) | R::Diff(_) => {
                let mut name = None;
                for reference in references(&mut request) {
                    if name.is_none() {
                        name = self.reach(stem(reference), &io).await?.map(|it| it.station.name);
                    }
                }
                self.perform_at(name, request, io).await
            }
            R::Tournament(ref it) => {
                let (name, target) = (stem(&it.reference).to_owned(), it.apply.clone());
                Box::pin(self.tournament(name, target, request, io)).await
            }
            R::Bisect(ref it) => self.perform_at(Some(stem(&it.reference).into()), request, io).await,
            _ => match sandbox_of(&request)? {
                Some(name) => Box::pin(self.perform_on_sandbox(name, request, io)).await,
                None => self.perform_at(None, request, io).await,
            },
        }
    }

    fn refusal(&self, what: &str, hint: &str) -> Error {
        Error::new(Code::Unsupported, format!("marcot on {} cannot {what}", self.shared.on)).hint(hint)
    }

    async fn station(&self, name: &str) -> Result<Station> {
        self.find(name).await?.ok_or_else(|| no_sandbox(name))
    }

    /// Performs a request in a sandbox's station, or else in the workshop, once all that it names is there.
    async fn perform_at(&self, name: Option<String>, mut request: Request, io: Io) -> Result<Value> {
        let visit = match name {
            Some(name) => Some(Box::pin(self.require(&name, &io)).await?),
            None => None,
        };
        for reference in references(&mut request) {
            *reference = Box::pin(self.bring(visit.as_ref(), reference, &io)).await?;
        }
        let Some(visit) = visit else { return Box::pin(self.engine.clone().serve(request, io)).await };
        if let Request::SyncFiles(it) = &mut request {
            it.tree = self.carry_tree(&visit, &it.tree, &it.to, &io).await?;
        }
        let (lists, after) = (matches!(request, Request::ListUnapplied(_)), step(&io));
        let snapshots = matches!(request, Request::Snapshot(_));
        let reply = Box::pin(self.forward(&visit, request, io)).await?;
        if lists {
            let Unapplied { old, new, .. } = typed(reply.clone())?;
            self.memory(&visit.station, |it| it.trees = [old, new]);
        } else if snapshots {
            self.push(&visit.client, &visit.station.name, &after).await?;
        }
        Ok(reply)
    }

    async fn perform_on_sandbox(&self, name: String, request: Request, io: Io) -> Result<Value> {
        use Request as R;
        let is_lifecycle =
            matches!(request, R::Start(_) | R::Stop(_) | R::Kill(_) | R::Restart(_) | R::Pause(_))
                || matches!(
                    request,
                    R::Resume(_) | R::Suspend(_) | R::Quarantine(_) | R::QuarantineRelease(_)
                );
        if !is_lifecycle && !matches!(request, R::Wait(_)) {
            return self.perform_at(Some(name), request, io).await;
        }
        let (place, station) = (self.place().await?, self.station(&name).await?);
        let mut note = Note::of(&station)?;
        let (is_lost, suspends) =
            (note.is_lost(&station) && note.life.is_some(), self.terms().await?.suspends);
        self.forget(&name);
        match &request {
            R::Start(it) => self.memory(&station, |memory| memory.secrets.extend(it.secret_values.clone())),
            // These are not worth a new machine.
            R::Wait(_) if is_lost => {
                return json(Waited { state: note.describe(&station).state, exit_code: None });
            }
            R::Stop(_) | R::Kill(_) if is_lost => {
                (note.info.state, note.info.expires) = (State::Stopped, None);
                place.annotate(&station, &note.text(), note.hold.is_none()).await?;
                return json(note.info);
            }
            R::Suspend(_) if suspends && station.phase == Phase::Suspended => {
                return json(note.describe(&station));
            }
            _ => {}
        }
        let mut visit = self.require(&name, &io).await?;
        let inspect = Inspect { sandbox: name.clone() };
        let info: SandboxInfo = match request {
            R::Wait(_) => return self.forward(&visit, request, io).await,
            R::Suspend(_) if suspends => {
                self.push(&visit.client, &name, &io).await?;
                let info = visit.client.send(inspect).await?;
                let info = self.record(&mut visit, info).await?;
                place.suspend(&visit.station).await?;
                return json(SandboxInfo { state: State::Suspended, ..info });
            }
            R::Resume(_) if station.phase == Phase::Suspended => visit.client.send(inspect).await?,
            R::Start(mut start) => {
                start.secret_values = self.memory(&station, |it| it.secrets.clone());
                typed(self.forward(&visit, start.into(), io).await?)?
            }
            _ => typed(self.forward(&visit, request, io).await?)?,
        };
        json(self.record(&mut visit, info).await?)
    }

    async fn update(&self, mut update: Update, io: &Io) -> Result<SandboxInfo> {
        let options = &mut update.options;
        if options.cpus.is_some() || options.memory.is_some() || options.disk.is_some() {
            return Err(self.refusal("resize a sandbox", "fork it with the new --cpus, --memory or --disk"));
        }
        self.accept(options).await?;
        self.forget(&update.sandbox);
        let mut visit = self.require(&update.sandbox, io).await?;
        visit.note.take_sources(&update.options);
        let (values, removed) = (update.options.secret_values.clone(), update.remove_secrets.clone());
        update.options = Engine::with_secrets_given(update.options)?;
        let info = typed(self.forward(&visit, update.into(), step(io)).await?)?;
        self.memory(&visit.station, |it| {
            it.secrets.retain(|name, _| !removed.contains(name));
            it.secrets.extend(values);
        });
        self.record(&mut visit, info).await
    }

    /// Its forks run beside the sandbox that they come from, and the winner is merged wherever the target is.
    async fn tournament(
        &self,
        name: String,
        target: Option<String>,
        mut request: Request,
        io: Io,
    ) -> Result<Value> {
        let elsewhere = target.filter(|target| *target != name);
        if let (Request::Tournament(it), Some(target)) = (&mut request, &elsewhere) {
            self.require(target, &io).await?;
            it.apply = None;
        }
        let (visit, after) = (self.require(&name, &io).await?, step(&io));
        let mut result: TournamentResult = typed(self.perform_at(Some(name), request, io).await?)?;
        for node in result.candidates.iter().filter_map(|it| it.node.as_ref()) {
            self.push(&visit.client, node, &after).await?;
        }
        if let (Some(sandbox), Some(reference)) = (elsewhere, result.node.clone()) {
            let merge = marcot_api::Merge { sandbox: sandbox.clone(), reference, ..Default::default() };
            result.applied = Some(typed(self.perform_at(Some(sandbox), merge.into(), after).await?)?);
        }
        json(result)
    }

    async fn doctor(&self) -> Checks {
        let check = |name: &str, failure, outcome: Result<String>| match outcome {
            Ok(detail) => Check { name: name.into(), verdict: Verdict::Ok, detail, fix: None },
            Err(error) => {
                Check { name: name.into(), verdict: failure, detail: error.message, fix: error.hint }
            }
        };
        let settings = async { Ok(format!("history goes to {}", self.terms().await?.remote)) };
        let record = async { Ok(format!("it has {} sandboxes", self.place().await?.list().await?.len())) };
        let remote = async {
            let tags = self.engine.remote_tags(self.terms().await?.remote.clone()).await;
            let unread = |error: Error| error.context("tags and nodes' ids cannot be used from this host");
            tags.map(|_| "this host can read it".to_owned()).map_err(unread)
        };
        let checks = vec![
            check("settings", Verdict::Failed, settings.await),
            check(&self.shared.on.to_string(), Verdict::Failed, record.await),
            check("remote", Verdict::Warning, remote.await),
        ];
        Checks { checks }
    }
}
