//! Makes sandboxes, from images and from nodes.

use marcot_api::{
    Backend, Code, Create, Error, Fork, History, ImageConfig, LifecycleKind, MakeDir, NodeFacts, NodeKind,
    OnIdle, Options, Place, Remove, Request, Result, SandboxInfo, Sandboxes, State, Timestamp,
};
use marcot_image::Image;
use marcot_secrets::Resolved;
use marcot_store::{Batch, Editor, Hash, Meta, NewNode, Node, NodeId, SandboxRow, TreeId, check_name};
use tokio::task::JoinSet;

use super::describe::{new_facts, require_runnable};
use crate::io::{Events, Io};
use crate::link::Tether;
use crate::logbook::Logbook;
use crate::sandbox::{Layer, Lock, Record, Sandbox};
use crate::wire::{Order, typed};
use crate::{Engine, mounts, random_hex, short, spec};

const MAX_FORKS: u32 = 1000;

/// All that is needed to make sandboxes but their names.
#[derive(Clone)]
pub(super) struct Plan {
    seed: Seed,
    secrets: Vec<Resolved>,
    options: Options,
    image_name: String,
    config: ImageConfig,
    image: Hash,
    image_tree: TreeId,
    assets: Option<TreeId>,
    /// Keeps all of the above from being collected, and holds what is new of it.
    batch: Batch,
    hold: Option<String>,
}

#[derive(Clone)]
enum Seed {
    /// Each sandbox gets a first node with these files.
    Tree(TreeId),
    Node {
        id: NodeId,
        live: bool,
    },
}

/// A node, with the sandbox whose settings its forks inherit.
#[derive(Clone)]
pub(super) struct Parent {
    pub node: Node,
    pub sandbox: Option<Sandbox>,
    /// The sandbox is stopped, so the processes that its head may hold are not its own any more.
    pub stopped: bool,
}

impl Plan {
    fn including(self, include: &[marcot_api::Include]) -> Result<Plan> {
        let tree = match self.seed {
            Seed::Tree(tree) => tree,
            Seed::Node { id, .. } => self.batch.read(|catalog| catalog.node(id))?.tree,
        };
        let tree = crate::graft::first_tree(&self.batch, tree, &self.options, &self.config, include)?;
        let tree = with_dirs(&self.batch, tree, self.options.workdir.as_deref())?;
        // What was made from a cached node knows its image only by id.
        let named = self.batch.read(|catalog| catalog.image(&self.image_name))?;
        let image_name = named.and_then(|row| row.names.into_iter().next()).unwrap_or(self.image_name);
        Ok(Plan { seed: Seed::Tree(tree), image_name, ..self })
    }
}

/// `tree`, with those of `dirs` that it lacks.
fn with_dirs<'a>(batch: &Batch, tree: TreeId, dirs: impl IntoIterator<Item = &'a str>) -> Result<TreeId> {
    let mut editor = Editor::new(batch, Some(tree))?;
    for dir in dirs {
        let path = editor.resolve(dir.as_bytes(), true)?;
        let ends = (1..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/'));
        for prefix in ends.map(|end| &path[..end]) {
            match editor.get(prefix)? {
                None => editor.dir(
                    prefix,
                    Meta { mode: if prefix == b"tmp" { 0o1777 } else { 0o755 }, ..Meta::default() },
                )?,
                Some(entry) if entry.is_dir() => {}
                Some(_) => {
                    let prefix = String::from_utf8_lossy(prefix);
                    return Err(Error::invalid(format!(
                        "cannot make the directory {dir}: /{prefix} is a file in the image"
                    )));
                }
            }
        }
    }
    editor.finish()
}

/// An image's tree as guests get it: with places for the mounts, and with its working directory.
fn root(batch: &Batch, image: &Image) -> Result<TreeId> {
    let mut editor = Editor::new(batch, Some(image.tree))?;
    for name in ["proc", "sys", "dev", "run"] {
        if editor.get(name.as_bytes())?.is_none_or(|entry| !entry.is_dir()) {
            editor.dir(name.as_bytes(), Meta { mode: 0o755, ..Meta::default() })?;
        }
    }
    with_dirs(batch, editor.finish()?, ["/etc", "/tmp"].into_iter().chain(image.config.workdir.as_deref()))
}

pub(crate) fn root_of(batch: &Batch, image: Hash) -> Result<(Image, TreeId)> {
    let image = Image::load(batch, image)?;
    root(batch, &image).map(|tree| (image, tree))
}

pub(super) fn with_default_backend(mut options: Options) -> Result<Options> {
    options.remote = options.remote.as_deref().map(super::remotes::anchored).transpose()?;
    if let (None, Some(name)) =
        (options.backend, std::env::var("MARCOT_BACKEND").ok().filter(|name| !name.is_empty()))
    {
        options.backend = Some(name.parse().map_err(|error: Error| error.context("MARCOT_BACKEND"))?);
    }
    Ok(options)
}

/// What a fork onto `backend` takes over from its parent's options.
pub(super) fn inherited(parent: Options, backend: Option<Backend>) -> Options {
    let mut options = Options { hostname: None, ports: Vec::new(), ..parent };
    if backend == Some(Backend::Namespace) {
        options.history = options.history.filter(|history| *history != History::Machine);
        options.on_idle = options.on_idle.filter(|action| *action != OnIdle::Suspend);
        options.on_expiry = options.on_expiry.filter(|action| *action != marcot_api::OnExpiry::Suspend);
    }
    options
}

impl Engine {
    /// The name of a new sandbox, which may have been given none.
    pub fn new_name(given: Option<String>) -> Result<String> {
        let name = given.unwrap_or_else(|| format!("box-{}", random_hex::<3>()));
        check_name(&name).map(|()| name)
    }

    pub fn fork_names(request: &Fork) -> Result<Vec<String>> {
        if request.count.is_some_and(|count| !(1..=MAX_FORKS).contains(&count)) {
            return Err(Error::invalid(format!("--count is from 1 to {MAX_FORKS}")));
        }
        let stem = request.name.clone().unwrap_or_else(|| {
            let parent = request.reference.split(['@', '~']).next().unwrap_or_default();
            format!("{}-{}", parent.chars().take(100).collect::<String>(), random_hex::<2>())
        });
        Ok(request
            .count
            .map_or_else(|| vec![stem.clone()], |count| (1..=count).map(|k| format!("{stem}-{k}")).collect()))
    }

    pub(super) async fn create(&self, request: Create, events: &Events) -> Result<SandboxInfo> {
        let mut tether = self.make(request, events).await?;
        tether.keep(false, events).await?;
        Ok(self.sandbox(&tether.sandbox.name)?.info())
    }

    /// Makes a sandbox that lasts only as long as the tether.
    pub(super) async fn make(&self, request: Create, events: &Events) -> Result<Tether> {
        let mut options = with_default_backend(request.options)?;
        crate::network::check_request(&options)?;
        spec::settle(&options)?;
        let name = Engine::new_name(request.name)?;
        let namesake = self.lookup(&name)?;
        let taken = namesake.is_some();
        if namesake.is_some_and(|it| !request.replace && !it.dir.is_abandoned()) {
            return Err(Error::new(Code::AlreadyExists, format!("there already is a sandbox named {name}"))
                .hint("choose another name, or use --replace"));
        }
        let given = std::mem::take(&mut options.secret_values);
        let options = self.anchor_sources(options, events).await?;
        let plan = match (request.image, request.from) {
            (Some(image), None) => {
                let secrets = self.resolve_secrets(&options, &given, None, events).await?;
                let events = events.clone();
                let plan = self
                    .blocking(move |engine| engine.plan_from_image(image, request.pull, options, &events));
                Plan { secrets, ..plan.await? }
            }
            (None, Some(from)) => {
                let mut parent = self.parent(&from, !request.files, events).await?;
                // Saved memory fits only a machine of the same shape; nothing else is inherited.
                let shape = parent
                    .sandbox
                    .take()
                    .filter(|_| parent.node.machine.is_some() && options.backend != Some(Backend::Namespace));
                let Options { cpus, memory, disk, .. } =
                    shape.map(|it| it.record.options).unwrap_or_default();
                let options = spec::overlay(Options { cpus, memory, disk, ..Options::default() }, options);
                let options = Options { secret_values: given, ..options };
                self.plan_from_node(&parent, options, request.files, events).await?
            }
            _ => return Err(Error::invalid("give either an image or --from")),
        };
        let plan = match request.include {
            include if include.is_empty() => plan,
            include => self.blocking(move |_| plan.including(&include)).await?,
        };
        if taken {
            self.clear_away(&name, events).await?;
        }
        self.raise(&Plan { hold: request.hold, ..plan }, vec![name], events)
            .await?
            .pop()
            .ok_or_else(|| Error::internal("no sandbox was made"))
    }

    /// Frees a name whose sandbox may be going by itself.
    async fn clear_away(&self, name: &str, events: &Events) -> Result<()> {
        match self.remove(Remove { sandbox: name.into(), force: true, purge: false }, events).await {
            Err(error) if error.code == Code::NotFound => Ok(()),
            removed => removed,
        }
    }

    pub(super) async fn fork(&self, request: Fork, events: &Events) -> Result<Sandboxes> {
        let names = Engine::fork_names(&request)?;
        crate::network::check_request(&request.options)?;
        for name in &names {
            // This also clears away a disposable sandbox whose supervisor has died.
            if self.lookup(name)?.is_some_and(|it| it.dir.is_abandoned()) {
                self.clear_away(name, events).await?;
            }
        }
        let options = self.anchor_sources(request.options, events).await?;
        let parent = self.parent(&request.reference, !request.files, events).await?;
        let plan = self.plan_from_node(&parent, options, request.files, events).await?;
        let mut tethers = self.raise(&Plan { hold: request.hold, ..plan }, names, events).await?;
        let mut sandboxes = Vec::new();
        for tether in &mut tethers {
            tether.keep(false, events).await?;
            sandboxes.push(self.sandbox(&tether.sandbox.name)?.info());
        }
        Ok(Sandboxes { sandboxes })
    }

    /// Resolves a reference that is to be forked. A sandbox is captured first.
    pub(super) async fn parent(&self, reference: &str, machine: bool, events: &Events) -> Result<Parent> {
        let Some(sandbox) = self.lookup(reference)? else {
            let node = self.node(reference)?;
            let named = self.lookup(reference.split(['@', '~']).next().unwrap_or_default())?;
            let sandbox = named.map_or_else(|| self.stored(&node.sandbox), |named| Ok(Some(named)))?;
            sandbox.iter().try_for_each(Sandbox::require_free)?;
            return Ok(Parent { node, sandbox, stopped: false });
        };
        sandbox.require_free()?;
        sandbox.require_history()?;
        let Record { state, layer, .. } = sandbox.record;
        let head = match layer {
            Layer::None | Layer::Machine | Layer::Captured(_) if !crate::lifecycle::is_live(state) => {
                sandbox.head.to_string()
            }
            _ if state == State::Crashed => sandbox.head.to_string(),
            _ => typed(self.visit(reference, Order::Capture { machine }, Io::step(events)).await?)?,
        };
        let node = self.store()?.read(|catalog| catalog.node(head.parse().map_err(Error::internal)?))?;
        Ok(Parent { node, sandbox: Some(sandbox), stopped: state == State::Stopped })
    }

    fn plan_from_image(
        &self,
        name: String,
        pull: marcot_api::Pull,
        options: Options,
        events: &Events,
    ) -> Result<Plan> {
        let batch = self.store()?.begin()?;
        let image = self.images(events)?.ensure(&batch, &name, pull)?;
        let image_tree = root(&batch, &image)?;
        let (tmpfs, parents) = (spec::tmpfs(&options)?, mounts::parents(&options));
        let tree = with_dirs(
            &batch,
            image_tree,
            tmpfs
                .iter()
                .map(|it| &*it.path)
                .chain(parents.iter().map(String::as_str))
                .chain(options.workdir.as_deref()),
        )?;
        Ok(Plan {
            seed: Seed::Tree(tree),
            secrets: Vec::new(),
            assets: mounts::assets::copy(&batch, None, &options.assets)?,
            options,
            image_name: name,
            config: image.config,
            image: image.object,
            image_tree,
            batch,
            hold: None,
        })
    }

    pub(super) async fn plan_from_node(
        &self,
        parent: &Parent,
        options: Options,
        files: bool,
        events: &Events,
    ) -> Result<Plan> {
        let Parent { node, sandbox, stopped } = parent;
        require_runnable(node)?;
        self.require_free(node)?;
        let own = |it: &Sandbox| Options { backend: Some(it.record.backend), ..it.record.options.clone() };
        let base = sandbox.as_ref().map(|it| inherited(own(it), options.backend)).unwrap_or_default();
        let (given, new_assets) = (options.secret_values.clone(), options.assets.clone());
        let options = with_default_backend(spec::overlay(base, options))?;
        // No inherited source is read for a caller who may not have it.
        self.authorize(&options)?;
        let secrets = self.resolve_secrets(&options, &given, sandbox.as_ref(), events).await?;
        sandbox.iter().try_for_each(|_| mounts::check_fork(&options))?;
        let mut live = node.machine.is_some() && !files && !stopped;
        if live && options.backend == Some(Backend::Namespace) {
            events.notice(format!(
                "`namespace` forks files only, so the processes of node {} stay behind",
                short(node.id)
            ));
            live = false;
        }
        if let Some(reason) = spec::against_memory(&options).filter(|_| live) {
            events.notice(format!("the processes of node {} stay behind: {reason}", short(node.id)));
            live = false;
        }
        let batch = self.store()?.begin()?;
        let (image, image_tree) = root_of(&batch, node.image)?;
        let maker = sandbox.clone().map_or_else(|| self.stored(&node.sandbox), |it| Ok(Some(it)))?;
        let image_name =
            maker.filter(|it| it.record.image_tree == image_tree).map_or(image.id, |it| it.record.image);
        Ok(Plan {
            seed: Seed::Node { id: node.id, live },
            secrets,
            assets: mounts::assets::copy(
                &batch,
                sandbox.as_ref().and_then(|it| it.record.assets),
                &new_assets,
            )?,
            options,
            image_name,
            config: image.config,
            image: node.image,
            image_tree,
            batch,
            hold: None,
        })
    }

    /// Starts one sandbox for each name: all of them, or none.
    pub(super) async fn raise(
        &self,
        plan: &Plan,
        names: Vec<String>,
        events: &Events,
    ) -> Result<Vec<Tether>> {
        if let (Some(reason), None, None | Some(Backend::Vm)) =
            (spec::against_memory(&plan.options), plan.options.history, plan.options.backend)
        {
            events.notice(format!("this sandbox keeps file history only: {reason}"));
        }
        self.authorize(&plan.options)?;
        let mut waiting = self.enrol(plan, names)?.into_iter().enumerate();
        let at_once = if waiting.len() == 1 {
            1
        } else {
            std::thread::available_parallelism().map_or(2, |cores| 2 * cores.get())
        };
        let (mut booting, mut tethers, mut failure) = (JoinSet::new(), Vec::new(), None);
        loop {
            while booting.len() < at_once
                && failure.is_none()
                && let Some((place, (sandbox, lock))) = waiting.next()
            {
                let (engine, events, secrets) = (self.clone(), events.clone(), plan.secrets.clone());
                let is_fork = matches!(plan.seed, Seed::Node { .. });
                let workdir = plan.options.workdir.clone().filter(|_| is_fork);
                booting.spawn(async move {
                    (place, engine.raise_one(sandbox, lock, secrets, workdir, &events).await)
                });
            }
            match booting.join_next().await.transpose().map_err(Error::internal)? {
                Some((place, Ok(tether))) => tethers.push((place, tether)),
                Some((_, Err(error))) => drop(failure.get_or_insert(error)),
                None => break,
            }
        }
        tethers.sort_by_key(|(place, _)| *place);
        let tethers = tethers.into_iter().map(|(_, tether)| tether);
        let Some(failure) = failure else { return Ok(tethers.collect()) };
        for (_, (sandbox, lock)) in waiting {
            self.erase(&sandbox, &lock, false)?;
        }
        tethers.map(Tether::discard).collect::<JoinSet<_>>().join_all().await;
        Err(failure)
    }

    async fn raise_one(
        &self,
        sandbox: Sandbox,
        lock: Lock,
        secrets: Vec<Resolved>,
        workdir: Option<String>,
        events: &Events,
    ) -> Result<Tether> {
        let (name, tree) =
            (sandbox.name.clone(), self.store()?.read(|catalog| catalog.node(sandbox.head))?.tree);
        let tether = self.boot(sandbox, lock, secrets, events).await?;
        if let Some(dir) = workdir
            && self.store()?.lookup(tree, &self.store()?.resolve(tree, dir.as_bytes(), true)?)?.is_none()
        {
            let at = Place { sandbox: name.clone(), path: dir.into(), user: Some("0".into()) };
            let request = Request::MakeDir(MakeDir { at, mode: None, parents: true });
            self.order(&name, Order::Api(request), Io::step(events)).await?;
        }
        Ok(tether)
    }

    /// Records the sandboxes as starting, in one transaction. They are disposable until they are kept, so
    /// whatever dies from here on leaves no name taken.
    fn enrol(&self, plan: &Plan, names: Vec<String>) -> Result<Vec<(Sandbox, Lock)>> {
        let (backend, history) = spec::settle(&plan.options)?;
        plan.options
            .network
            .iter()
            .filter(|name| *name != crate::network::NONE)
            .try_for_each(|name| self.network_dir(name).map(drop))?;
        let mut places = Vec::new();
        let enrolled = (|| {
            while places.len() < names.len() {
                let id = random_hex::<8>();
                places.extend(self.dir(&id).try_lock()?.map(|lock| (id, lock)));
            }
            if let Some(hold) = &plan.hold {
                places.iter().try_for_each(|(id, _)| self.put_under(hold, &self.dir(id)))?;
            }
            plan.batch.commit(|catalog| {
                let mut sandboxes = Vec::new();
                for (name, (id, _)) in names.into_iter().zip(&places) {
                    let (base, layer) = match plan.seed {
                        Seed::Node { id, live } => (id, if live { Layer::Machine } else { Layer::None }),
                        Seed::Tree(tree) => {
                            let facts = NodeFacts {
                                message: Some(plan.image_name.clone()),
                                ..new_facts(NodeKind::Base, &name)
                            };
                            let node = NewNode {
                                parents: Vec::new(),
                                tree,
                                image: plan.image,
                                machine: None,
                                sandbox: id.clone(),
                                facts,
                            };
                            (catalog.add_node(node)?.id, Layer::None)
                        }
                    };
                    let record = Record {
                        image: plan.image_name.clone(),
                        image_tree: plan.image_tree,
                        assets: plan.assets,
                        config: plan.config.clone(),
                        backend,
                        history,
                        options: Options {
                            backend: Some(backend),
                            secret_values: Default::default(),
                            ..spec::overlay(Options::default(), plan.options.clone())
                        },
                        machine_id: random_hex::<16>(),
                        created: Timestamp::now(),
                        state: State::Starting,
                        since: Timestamp::now(),
                        expires: None,
                        reason: None,
                        pid: None,
                        disposable: true,
                        layer,
                        main: None,
                        exit_code: None,
                        quarantine: None,
                    };
                    let row = SandboxRow { id: id.clone(), name, base, head: base, record: record.encode()? };
                    catalog.add_sandbox(&row)?;
                    let sandbox =
                        Sandbox { dir: self.dir(id), id: row.id, name: row.name, base, head: base, record };
                    sandbox.pin_image(catalog)?;
                    sandboxes.push(sandbox);
                }
                self.admit(catalog, &sandboxes.iter().collect::<Vec<_>>()).map(|()| sandboxes)
            })
        })();
        let sandboxes =
            enrolled.inspect_err(|_| places.iter().for_each(|(id, lock)| drop(self.dir(id).remove(lock))))?;
        sandboxes
            .iter()
            .for_each(|sandbox| Logbook::new(sandbox).event(LifecycleKind::Created, &plan.image_name));
        Ok(sandboxes.into_iter().zip(places).map(|(sandbox, (_, lock))| (sandbox, lock)).collect())
    }
}
