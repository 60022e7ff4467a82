//! Makes sandboxes, from templates and as forks.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use futures_util::future::join_all;
use marcot::api::{Backend, Code, Create, Fork, History, OnExpiry, Options, SandboxInfo, Span};
use serde::Deserialize;
use serde_json::Value;

use crate::E2b;
use crate::control::{Change, Shape};
use crate::failure::{Failure, Result};
use crate::network::{Network, is_set};
use crate::sandbox::{Sandbox, Settings, id_from, random_hex, ttl};

const MAX_FORKS: u32 = 100;
/// Fields that ask for what marcot does not do, and what to use in their place.
const UNSERVED: [(&str, &str); 4] = [
    ("mcp", "start the MCP servers with commands of your own"),
    ("iam", "pass credentials in `envs`"),
    ("volumeMounts", "copy the files in, or start from a snapshot"),
    ("pausedRetentionSeconds", "a paused sandbox is kept until it is killed"),
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct New {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    #[serde(flatten)]
    shape: Shape,
}

#[derive(Deserialize)]
struct Switch {
    enabled: bool,
}

/// Until a sandbox is ready it is purged on expiry, so that a server that dies meanwhile leaves nothing behind.
fn provisional(settings: &Settings, mut options: Options) -> Options {
    options.labels.extend(settings.labels());
    Options { ttl: Some(ttl(None)), on_expiry: Some(OnExpiry::Purge), ..options }
}

impl E2b {
    /// With an idempotency `key` the id follows from it, so a repeated request finds the first one's sandbox.
    pub(crate) async fn create(&self, body: Value, key: Option<&str>) -> Result<Sandbox> {
        if let Some((field, instead)) = UNSERVED.iter().find(|(field, _)| is_set(&body[field])) {
            return Err(Failure::unserved(&format!("`{field}`"), instead));
        }
        let new = New::deserialize(&body)
            .map_err(|it| Failure::invalid(format!("cannot read the request: {it}")))?;
        let id = id_from(&key.map_or_else(random_hex, |key| self.derive("id", key)));
        let settings = Settings {
            template: new.template,
            metadata: new.metadata.unwrap_or_default(),
            network: new.network.unwrap_or_default(),
            internet: new.internet,
            auto_resume: new.auto_resume.is_some_and(|switch| switch.enabled),
            request: key.map(|_| self.derive("request", &body.to_string())).unwrap_or_default(),
            ..Settings::default()
        };
        let mut options = Options { history: Some(History::Manual), ..self.config.defaults.clone() };
        settings.network.apply(settings.internet, &mut options)?;
        options.env.extend(new.env_vars.unwrap_or_default());

        let source = self.resolve(&settings.template).await?;
        let has_memory = source.machine && options.backend != Some(Backend::Namespace);
        if has_memory {
            (options.cpus, options.memory, options.disk) = (None, None, None);
        }
        let request = Create {
            image: source.image,
            from: source.node,
            name: Some(id.clone()),
            options: provisional(&settings, new.shape.over(options)),
            ..Create::default()
        };
        let info = match self.client.send(request).await {
            Err(error) if error.code == Code::AlreadyExists && key.is_some() => {
                let first = self.find(&id).await?;
                return (first.settings.request == settings.request).then_some(first).ok_or_else(|| {
                    Failure::new(StatusCode::CONFLICT, "this idempotency key was used for another request")
                });
            }
            made => made.map_err(|error| error.context(format_args!("template {}", settings.template)))?,
        };
        let on_expiry = match (new.auto_pause, new.auto_pause_memory, info.backend) {
            (None | Some(false), ..) => OnExpiry::Purge,
            (_, Some(false), _) => OnExpiry::Stop,
            (.., Backend::Vm) => OnExpiry::Suspend,
            (.., Backend::Namespace) => OnExpiry::Pause,
        };
        self.finish(info, settings, has_memory, ttl(new.timeout), Some(on_expiry)).await
    }

    pub(crate) async fn fork(&self, parent: Sandbox, request: Change) -> Result<Vec<Result<Sandbox>>> {
        let count = request.count.unwrap_or(1);
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Failure::invalid(format!("count is from 1 to {MAX_FORKS}")));
        }
        let settings = Settings { ready: false, request: String::new(), ..parent.settings.clone() };
        let start = |reference: String| {
            let (name, options) = (Some(id_from(&random_hex())), provisional(&settings, Options::default()));
            async {
                let made = self.client.send(Fork { reference, name, options, ..Fork::default() }).await?;
                Result::Ok(
                    made.sandboxes
                        .into_iter()
                        .next()
                        .ok_or_else(|| marcot::Error::internal("no fork was made"))?,
                )
            }
        };
        // The first captures the parent, and the others start where it did.
        let first = start(parent.id()).await?;
        let others = join_all((1..count).map(|_| start(format!("{}@base", first.name)))).await;
        let (ttl, on_expiry) = (ttl(request.timeout), parent.info.options.on_expiry);
        let (settings, has_memory) = (&settings, parent.info.backend == Backend::Vm);
        let finish = |info: Result<_>| async move {
            self.finish(info?, settings.clone(), has_memory, ttl, on_expiry).await
        };
        Ok(join_all([Ok(first)].into_iter().chain(others).map(finish)).await)
    }

    /// Makes a new sandbox ready, and starts its timeout; or else removes it.
    async fn finish(
        &self,
        info: SandboxInfo,
        settings: Settings,
        has_memory: bool,
        ttl: Span,
        on_expiry: Option<OnExpiry>,
    ) -> Result<Sandbox> {
        let mut sandbox = Sandbox { client: self.client.clone(), info, settings };
        let finished = async {
            let (user, home) = sandbox.provide_user().await?;
            let Sandbox { info: SandboxInfo { options, config, .. }, settings, .. } = &mut sandbox;
            let chosen = options.workdir.clone().or(config.workdir.clone()).filter(|dir| dir != "/");
            let workdir = Some(chosen.unwrap_or_else(|| home.clone()));
            (options.workdir, settings.home, settings.ready) = (workdir.clone(), home, true);
            if !has_memory {
                sandbox.start_template().await?;
            }
            let (user, labels, ttl) = (Some(user), sandbox.settings.labels(), Some(ttl));
            sandbox.update(Options { user, workdir, labels, ttl, on_expiry, ..Options::default() }).await
        };
        if let Err(failure) = finished.await {
            let _ = sandbox.kill().await;
            return Err(failure);
        }
        Ok(sandbox)
    }
}
