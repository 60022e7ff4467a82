//! Makes sandboxes, each in a new station.

use futures_util::{StreamExt, stream};
use marcot_api::{
    Backend, Code, Create, Error, Event, Fetch, Fork, Inspect, Options, Remove, Result, Run, SandboxInfo,
    Sandboxes, SecretValues,
};
use marcot_cloud::Launch;
use marcot_engine::{Engine, Io};
use serde_json::Value;

use super::note::Note;
use super::stations::Visit;
use super::tether::Tether;
use super::{Fleet, ask, notice, step};

/// How many stations a fork launches at a time.
const AT_ONCE: usize = 64;

/// A sandbox that has been made, and that goes unless it is kept.
type Made = (Visit, SandboxInfo, Tether);

impl Fleet {
    /// Refuses the options that tie a sandbox to one host, and reads the secrets that are this one's.
    pub(super) async fn accept(&self, options: &mut Options) -> Result<()> {
        let (on, copy) = (self.shared.on, "--copy, --repo and `marcot cp` bring files in");
        let remote = &self.terms().await?.remote;
        let network = options.network.as_ref().is_some_and(|name| name != "none");
        let refused = [
            (!options.mounts.is_empty(), "--volume", copy),
            (!options.assets.is_empty(), "--asset", copy),
            (!options.upstream_ca.is_empty(), "--upstream-ca", "put the authority into marcot's own image"),
            (options.model.is_some(), "--model", "serve the model elsewhere, and name it in --allow"),
            (!options.ports.is_empty(), "--publish", "`marcot ssh -L` and `connect` reach a guest's port"),
            (network, "--network", "run the programs that must reach each other in one sandbox"),
            (
                options.remote.take().is_some_and(|it| it != *remote),
                "--remote",
                "its history goes to the place's",
            ),
        ];
        if let Some((_, flag, hint)) = refused.into_iter().find(|it| it.0) {
            let message = format!("a sandbox on {on} has a host to itself, so it cannot have {flag}");
            return Err(Error::new(Code::Unsupported, message).hint(hint));
        }
        options.anchor_secrets(&std::env::current_dir()?)?;
        Engine::read_secrets(options).await
    }

    /// Checks all that can be checked without a station, and leaves a request that any station can be given.
    async fn prepare(&self, mut create: Create, io: &Io) -> Result<Create> {
        if create.image.is_some() == create.from.is_some() {
            return Err(Error::invalid("give either an image or --from"));
        }
        create.name = Some(Engine::new_name(create.name)?);
        self.accept(&mut create.options).await?;
        create.options = self.settle(None, create.options, SecretValues::new()).await?;
        if let Some(from) = &mut create.from {
            *from = self.origin(from, io).await?.0;
        }
        Ok(create)
    }

    async fn settle(&self, parent: Option<Options>, given: Options, known: SecretValues) -> Result<Options> {
        let values = known.into_iter().chain(given.secret_values.clone()).collect();
        let mut options = Options { secret_values: values, ..Engine::new_options(parent, given)? };
        options.backend.get_or_insert(self.terms().await?.backend);
        Engine::check_options(&options)?;
        self.engine.admit_options(&options).map(|()| options)
    }

    /// Launches a station for a request that has been prepared.
    async fn open(&self, create: &Create, io: &Io) -> Result<Visit> {
        let name = create.name.clone().unwrap_or_default();
        create.hold.iter().try_for_each(|hold| self.engine.require_hold(hold))?;
        if let Some(station) = self.find(&name).await? {
            if !create.replace {
                return Err(Error::new(
                    Code::AlreadyExists,
                    format!("there already is a sandbox named {name}"),
                )
                .hint("choose another name, or use --replace"));
            }
            self.remove(station, Remove { sandbox: name.clone(), force: true, purge: false }, io).await?;
        }
        let options = Options { secret_values: SecretValues::new(), ..create.options.clone() };
        let image = create.image.as_deref().unwrap_or_default();
        let note = Note::new(&name, image, options.clone(), create.hold.clone())?.text();
        let launch = Launch { name, token: Engine::new_token(), options, note };
        let station = self.place().await?.launch(launch, &io.events.reporter()).await?;
        self.memory(&station, |it| it.secrets.clone_from(&create.options.secret_values));
        self.visit(station).await
    }

    /// Gives a station all that a request names, and words the request for it.
    async fn furnish(&self, visit: &Visit, mut create: Create, tether: &Tether, io: &Io) -> Result<Create> {
        if let Some(from) = &mut create.from {
            *from = self.fetch(Some(visit), from, io).await?;
        }
        for include in &mut create.include {
            include.tree = self.carry_tree(visit, &include.tree, &include.to, io).await?;
        }
        self.carry_image(visit, &mut create, io).await?;
        let secret_values = create.options.secret_values;
        let options = Options { secret_values, ..visit.note.options_abroad(self.terms().await?)? };
        Ok(Create { options, hold: Some(tether.id.clone()), replace: false, ..create })
    }

    /// Pushes a new sandbox's first node, which it needs to come back, and makes sure that its name leads there.
    async fn anchor(&self, visit: &Visit, io: &Io) -> Result<()> {
        let name = &visit.station.name;
        self.push(&visit.client, name, io).await?;
        let (remote, references) = (self.terms().await?.remote.clone(), vec![name.clone()]);
        match visit.client.send(Fetch { remote, references, shallow: true, ..Fetch::default() }).await {
            Err(error) if error.code == Code::AlreadyExists => {
                Err(Error::new(Code::AlreadyExists, format!("`{name}` is the name of a tag"))
                    .hint("sandboxes and tags share one set of names; choose another"))
            }
            fetched => fetched.map(drop),
        }
    }

    /// Does work in a new station, which goes if that fails.
    async fn or_dismiss<T>(&self, visit: &Visit, work: impl Future<Output = Result<T>>) -> Result<T> {
        let done = work.await;
        if done.is_err() {
            // Failing this, it ends by itself.
            let _ = self.dismiss(&visit.station).await;
        }
        done
    }

    async fn make(&self, create: Create, io: &Io) -> Result<Made> {
        let visit = self.open(&create, io).await?;
        let work = async {
            let tether = self.tether(&visit).await?;
            let create = self.furnish(&visit, create, &tether, io).await?;
            let info = super::typed(self.forward(&visit, create.into(), step(io)).await?)?;
            self.anchor(&visit, io).await.map(|()| (info, tether))
        };
        let (info, tether) = self.or_dismiss(&visit, work).await?;
        Ok((visit, info, tether))
    }

    /// Makes all of them, or none.
    async fn make_all(&self, creates: Vec<Create>, io: &Io) -> Result<Vec<SandboxInfo>> {
        let failure = std::sync::OnceLock::new();
        let make = async |create| match failure.get() {
            None => self.make(create, io).await.map_err(|error| drop(failure.set(error))).ok(),
            Some(_) => None,
        };
        let making: Vec<_> = creates.into_iter().map(make).collect();
        let made: Vec<_> = stream::iter(making).buffered(AT_ONCE).collect().await;
        let stations: Vec<_> = made.iter().flatten().map(|it| it.0.station.clone()).collect();
        let mut kept = Err(failure.into_inner());
        if let Err(None) = kept {
            let keep = async |(mut visit, info, tether): Made| self.keep(&mut visit, info, tether).await;
            let keeping: Vec<_> = made.into_iter().flatten().map(keep).collect();
            let infos: Vec<_> = stream::iter(keeping).buffered(AT_ONCE).collect().await;
            kept = infos.into_iter().collect::<Result<Vec<_>>>().map_err(Some);
        }
        if kept.is_err() {
            let dismissing: Vec<_> = stations.iter().map(|station| self.dismiss(station)).collect();
            stream::iter(dismissing).buffer_unordered(AT_ONCE).count().await;
        }
        kept.map_err(|error| error.expect("it has failed"))
    }

    pub(super) async fn create(&self, create: Create, io: &Io) -> Result<SandboxInfo> {
        let create = self.prepare(create, io).await?;
        self.make_all(vec![create], io).await.map(|mut made| made.remove(0))
    }

    pub(super) async fn fork(&self, mut request: Fork, io: &Io) -> Result<Sandboxes> {
        let names = Engine::fork_names(&request)?;
        names.iter().try_for_each(|name| marcot_store::check_name(name))?;
        self.accept(&mut request.options).await?;
        let (node, parent) = self.origin(&request.reference, io).await?;
        let known = parent.as_ref().map(|it| self.memory(it, |it| it.secrets.clone())).unwrap_or_default();
        let parent = parent.as_ref().map(Note::of).transpose()?.map(|note| note.info);
        if !request.files && parent.as_ref().is_some_and(|it| it.backend == Backend::Vm) {
            notice(io, format!("a fork on {} takes files only, so processes stay behind", self.shared.on));
        }
        let options = self.settle(parent.map(|it| it.options), request.options, known).await?;
        let create = Create { from: Some(node), options, hold: request.hold, ..Create::default() };
        let creates = names.into_iter().map(|name| Create { name: Some(name), ..create.clone() }).collect();
        Ok(Sandboxes { sandboxes: self.make_all(creates, io).await? })
    }

    pub(super) async fn run(&self, mut run: Run, mut io: Io) -> Result<Value> {
        let stays = !run.remove && (run.detach || run.create.name.is_some());
        // It gets a name all the same, which must not make it stay.
        run.remove = !stays;
        let create = self.prepare(std::mem::take(&mut run.create), &io).await?;
        let mut visit = self.open(&create, &io).await?;
        let furnished = self.or_dismiss(&visit, async {
            let tether = self.tether(&visit).await?;
            Ok((self.furnish(&visit, create, &tether, &io).await?, tether))
        });
        let (create, tether) = furnished.await?;
        // One that goes with its command needs no tether.
        run.create = Create { hold: create.hold.filter(|_| stays), ..create };

        let (mut inner, mut caller) = Io::pair();
        std::mem::swap(&mut inner.input, &mut io.input);
        let (detach, own, mut tether, mut kept) = (run.detach, visit.clone(), Some(tether), Ok(false));
        let relay = async {
            while let Some(event) = caller.events.next().await {
                if matches!(event, Event::Started { .. })
                    && let Some(tether) = tether.take().filter(|_| stays)
                {
                    kept = self.keep_running(&mut visit, tether, &io).await;
                }
                if io.events.send(event).await.is_err() {
                    return caller.events.close();
                }
            }
        };
        let (reply, ()) = tokio::join!(self.forward(&own, run.into(), inner), relay);
        if let Some(tether) = tether.filter(|_| stays) {
            kept = self.keep_running(&mut visit, tether, &io).await;
        }
        if !(kept == Ok(true) || (!stays && detach && reply.is_ok())) {
            let _ = self.dismiss(&visit.station).await;
        }
        let lost =
            |error: Error| error.context("the sandbox was not kept").started(marcot_api::Started::Unknown);
        reply.and_then(|reply| kept.map(|_| reply).map_err(lost))
    }

    /// Keeps the sandbox of a `run`, and says whether there is one.
    async fn keep_running(&self, visit: &mut Visit, tether: Tether, io: &Io) -> Result<bool> {
        let info = match ask(&visit.client, Inspect { sandbox: visit.station.name.clone() }, io).await {
            Err(error) if error.code == Code::NotFound => return Ok(false),
            info => info?,
        };
        self.anchor(visit, io).await?;
        self.keep(visit, info, tether).await.map(|_| true)
    }
}
