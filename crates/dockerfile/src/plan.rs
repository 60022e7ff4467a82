//! Works out which stages are needed, what they start from, and each of their steps.

use std::collections::BTreeMap;

use marcot::api::{BuildBase, BuildFrom, Code, ImageInspect, ImagePull};
use marcot::{Error, Result};

use crate::context::Context;
use crate::settings::{Action, Arguments, Settings};
use crate::syntax::{Dockerfile, Line, Op, Source, unsupported};
use crate::words::Scope;
use crate::{Build, Site};

/// RUN gets these arguments without an ARG, and they are no part of a step's key.
pub fn is_proxy(name: &str) -> bool {
    ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"].contains(&&*name.to_lowercase())
}

/// Where files come from.
#[derive(Clone)]
pub enum Origin {
    /// By its place in the file.
    Stage(usize),
    Node(String),
}

pub struct Stage {
    pub base: Line<Origin>,
    /// Each has the origin that its `--from` names.
    pub steps: Vec<Line<(Action, Option<Origin>)>>,
    pub settings: Settings,
}

/// The stages that are needed, by their places. The last is the target.
pub type Plan = BTreeMap<usize, Stage>;

fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// The variables that FROM and `--from` see.
fn globals(file: &Dockerfile, arguments: &mut Arguments) -> Result<Scope> {
    let mut scope = Scope { variables: BTreeMap::new(), escape: file.escape };
    let platform = format!("linux/{}", architecture());
    for (name, value) in
        [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", architecture()), ("VARIANT", "")]
    {
        scope.variables.extend(["BUILD", "TARGET"].map(|side| (format!("{side}{name}"), value.into())));
    }
    for line in &file.globals {
        if let Op::Arg(text) = &line.what {
            scope.variables.extend(arguments.declare(text, &scope).map_err(|error| line.blame(error))?);
        }
    }
    arguments.global = scope.variables.clone();
    Ok(scope)
}

struct Planner<'a> {
    file: &'a Dockerfile,
    globals: Scope,
    request: &'a Build,
    context: &'a Context,
    images: BTreeMap<String, BuildBase>,
}

impl Planner<'_> {
    /// The stage before `place` that a word names, or else the image.
    fn resolve(&self, word: &str, place: usize, in_copy: bool) -> Result<Result<usize, String>> {
        let name = self.globals.word(word)?;
        let named = self.file.stages.iter().position(|stage| stage.name == Some(name.to_lowercase()));
        match named.or(name.parse().ok().filter(|_| in_copy)) {
            Some(stage) if stage < place => Ok(Ok(stage)),
            Some(_) if in_copy => Err(Error::invalid(format!("{name} is no earlier stage"))),
            _ if name.is_empty() => Err(Error::invalid(format!("`{word}` names no image"))
                .hint("declare its variable with an ARG before the first FROM")),
            _ => Ok(Err(name)),
        }
    }

    /// The target and the stages that it draws on. Whatever is refused in them is refused here.
    fn needed(&self) -> Result<Vec<usize>> {
        let stages = &self.file.stages;
        let target = match &self.request.target {
            None => stages.len() - 1,
            Some(name) => {
                stages.iter().position(|it| it.name == Some(name.to_lowercase())).ok_or_else(|| {
                    let names: Vec<_> = stages.iter().filter_map(|stage| stage.name.as_deref()).collect();
                    let names = if names.is_empty() { "none has a name".into() } else { names.join(", ") };
                    Error::new(Code::NotFound, format!("there is no stage {name}"))
                        .hint(format!("the stages: {names}"))
                })?
            }
        };
        let mut needed = vec![target];
        for (place, stage) in stages.iter().enumerate().rev() {
            if !needed.contains(&place) {
                continue;
            }
            let from = || {
                let platform = self.globals.word(stage.from.what.platform.as_deref().unwrap_or_default())?;
                if !platform.is_empty()
                    && !platform.split('/').any(|it| [architecture(), std::env::consts::ARCH].contains(&it))
                {
                    let remedy = format!("this host runs linux/{}", architecture());
                    return Err(unsupported(format_args!("--platform={platform}"), &remedy));
                }
                self.resolve(&stage.from.what.image, place, false)
            };
            needed.extend(from().map_err(|error| stage.from.blame(error))?.ok());
            for line in &stage.lines {
                match &line.what {
                    Op::Refused(error) => return Err(line.blame(error.clone())),
                    Op::Copy(copy) => {
                        let from = copy.from.as_ref().map(|from| self.resolve(from, place, true)).transpose();
                        needed.extend(from.map_err(|error| line.blame(error))?.and_then(Result::ok));
                    }
                    _ => {}
                }
            }
        }
        needed.sort_unstable();
        needed.dedup();
        Ok(needed)
    }

    /// An image on the host, with its path taken from the context. Nothing, if it is a registry's.
    fn local(&self, name: &str) -> Result<Option<String>> {
        let (form, path) = name.split_once(':').unwrap_or_default();
        if !["rootfs", "oci", "oci-archive", "docker-archive"].contains(&form) {
            return Ok((form == "builtin").then(|| name.into()));
        }
        let path = self.context.dir.join(path);
        // Otherwise a stranger's Dockerfile could read any directory of this host.
        let is_outside = || path.canonicalize().is_ok_and(|real| !real.starts_with(&self.context.dir));
        if form == "rootfs"
            && path.is_dir()
            && is_outside()
            && !self.request.args.values().any(|it| it == name)
        {
            return Err(Error::new(
                Code::PermissionDenied,
                format!("{name} is a directory outside the context"),
            )
            .hint("give it as a --build-arg, or a name with `marcot image tag`"));
        }
        Ok(Some(format!("{form}:{}", path.display())))
    }

    async fn image(&mut self, site: &mut Site<'_>, name: String) -> Result<BuildBase> {
        if let Some(known) = self.images.get(&name) {
            return Ok(known.clone());
        }
        let id = match self.local(&name)? {
            _ if name == "scratch" => None,
            Some(image) => Some(site.ask(ImagePull { image }).await?.id),
            None => Some(match site.ask(ImageInspect { image: name.clone() }).await {
                Ok(image) if !self.request.pull => image.id,
                _ => site.ask(ImagePull { image: name.clone() }).await?.id,
            }),
        };
        let base = site.ask(BuildFrom { image: id }).await?;
        Ok(self.images.entry(name).or_insert(base).clone())
    }

    async fn base(&mut self, site: &mut Site<'_>, place: usize, plan: &Plan) -> Result<(Origin, Settings)> {
        Ok(match self.resolve(&self.file.stages[place].from.what.image, place, false)? {
            Ok(stage) => (Origin::Stage(stage), plan[&stage].settings.clone()),
            Err(name) => {
                let BuildBase { node, config, other } = self.image(site, name).await?;
                (Origin::Node(node), Settings::new(config, other)?)
            }
        })
    }

    /// Finds what a step copies from, and checks what it names in the context.
    async fn origin(&mut self, site: &mut Site<'_>, action: &Action, place: usize) -> Result<Option<Origin>> {
        let Action::Copy { copy, .. } = action else { return Ok(None) };
        let Some(from) = &copy.from else {
            for source in &copy.sources {
                if let Source::Path(path) = source {
                    self.context.require(path)?;
                }
            }
            return Ok(None);
        };
        Ok(Some(match self.resolve(from, place, true)? {
            Ok(stage) => Origin::Stage(stage),
            Err(name) => Origin::Node(self.image(site, name).await?.node),
        }))
    }
}

pub async fn make(
    site: &mut Site<'_>,
    file: &Dockerfile,
    request: &Build,
    context: &Context,
) -> Result<Plan> {
    let mut arguments = Arguments { given: request.args.clone(), ..Arguments::default() };
    let globals = globals(file, &mut arguments)?;
    let (mut planner, mut plan) =
        (Planner { file, globals, request, context, images: BTreeMap::new() }, Plan::new());
    for place in planner.needed()? {
        let stage = &file.stages[place];
        let (base, mut settings) =
            planner.base(site, place, &plan).await.map_err(|error| stage.from.blame(error))?;
        settings.has_cmd = false;
        let mut steps = Vec::new();
        for line in &stage.lines {
            let blame = |error| line.blame(error);
            if let Some(action) = settings.apply(&line.what, &mut arguments, file.escape).map_err(blame)? {
                let origin = planner.origin(site, &action, place).await.map_err(blame)?;
                steps.push(line.with((action, origin)));
            }
        }
        plan.insert(place, Stage { base: stage.from.with(base), steps, settings });
    }
    for name in request.args.keys().filter(|name| !arguments.declared.contains(*name) && !is_proxy(name)) {
        site.notice(format!("no ARG takes --build-arg {name}"));
    }
    Ok(plan)
}
