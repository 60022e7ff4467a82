//! A sandbox as E2B sees it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;
use marcot::Client;
use marcot::api::{Backend, Inspect, List, OnExpiry, Options, SandboxInfo, Span, Start, State, Update};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::failure::{Failure, Result, found};
use crate::keys::Purpose;
use crate::network::Network;
use crate::{E2b, ENVD_VERSION};

/// Marks the sandboxes that the SDK may see, and holds their [`Settings`].
const LABEL: &str = "e2b";
const ID_PREFIX: &str = "e2b";
/// Whoever knows an id reaches the sandbox's public ports, so it has 96 bits that cannot be guessed.
const ID_DIGITS: usize = 24;
const DEFAULT_TIMEOUT: u32 = 300;
/// How often, and how many times, a sandbox that is between two states is looked at.
const GLANCE: Duration = Duration::from_millis(20);
const GLANCES: u32 = 15_000;

pub fn id_from(digits: &str) -> String {
    format!("{ID_PREFIX}{}", &digits[..ID_DIGITS])
}

pub fn random_hex() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

pub fn is_id(text: &str) -> bool {
    let digits = text.strip_prefix(ID_PREFIX).unwrap_or_default();
    digits.len() == ID_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A timeout in seconds as a time to live. Zero means at once to E2B, and never to marcot.
pub fn ttl(timeout: Option<u32>) -> Span {
    Span(Duration::from_secs(timeout.unwrap_or(DEFAULT_TIMEOUT).into()).max(Duration::from_millis(1)))
}

/// What E2B knows of a sandbox, and marcot has no option for.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub network: Network,
    pub internet: Option<bool>,
    pub auto_resume: bool,
    /// Of the default user.
    pub home: String,
    /// A digest of the request that made it.
    pub request: String,
    /// It has its user, and its template's server is up.
    pub ready: bool,
}

impl Settings {
    pub fn labels(&self) -> BTreeMap<String, String> {
        [(LABEL.into(), json!(self).to_string())].into()
    }
}

#[derive(Clone)]
pub struct Sandbox {
    pub client: Client,
    pub info: SandboxInfo,
    pub settings: Settings,
}

impl Sandbox {
    pub fn id(&self) -> String {
        self.info.name.clone()
    }

    pub fn is_running(&self) -> bool {
        self.info.state == State::Running
    }

    /// Whatever is not running has its files, and can be resumed.
    pub fn state(&self) -> &'static str {
        if self.is_running() { "running" } else { "paused" }
    }

    pub async fn update(&mut self, options: Options) -> Result<()> {
        self.info = self.client.send(Update { sandbox: self.id(), options, ..Default::default() }).await?;
        Ok(())
    }

    /// Lets it go on, with its processes if it still has them.
    pub async fn resume(&mut self) -> Result<()> {
        let (sandbox, was) = (self.id(), self.info.state);
        self.info = match was {
            State::Paused => self.client.send(marcot::api::Resume { sandbox }).await?,
            _ => self.client.send(Start { sandbox, ..Default::default() }).await?,
        };
        if matches!(was, State::Stopped | State::Crashed) {
            self.start_template().await?;
        }
        Ok(())
    }

    /// Whether it has been killed, paused or has timed out since it was found.
    pub async fn has_left(&self) -> bool {
        let info = found(self.client.send(Inspect { sandbox: self.id() }).await);
        info.is_ok_and(|info| info.is_none_or(|info| info.state != State::Running))
    }

    /// Blames a failure on the sandbox's end, if it has ended.
    pub async fn explain<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(_) if self.has_left().await => Err(Failure::gone(&self.info.name)),
            other => other,
        }
    }

    /// Without a limit, a `namespace` sandbox has all of the host's CPUs.
    #[allow(clippy::cast_possible_truncation, reason = "there are at most 4096")]
    pub fn cpus(&self) -> u64 {
        let all = || std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
        let default = || if self.info.backend == Backend::Vm { 1 } else { all() };
        self.info.options.cpus.map_or_else(default, |cpus| cpus.ceil() as u64)
    }

    pub fn summary(&self) -> Value {
        let Sandbox { info, settings, .. } = self;
        // Zero stands for no limit.
        let megabytes = |size: Option<marcot::api::Size>, on_vm: u64| {
            size.map_or(if info.backend == Backend::Vm { on_vm } else { 0 }, |size| size.0 >> 20)
        };
        let on_timeout = if info.options.on_expiry == Some(OnExpiry::Purge) { "kill" } else { "pause" };
        json!({
            "sandboxID": info.name,
            "templateID": settings.template,
            "alias": settings.template,
            "clientID": "marcot",
            "envdVersion": ENVD_VERSION,
            "state": self.state(),
            "startedAt": info.created,
            "endAt": info.expires.unwrap_or(info.since),
            "cpuCount": self.cpus(),
            "memoryMB": megabytes(info.options.memory, 512),
            "diskSizeMB": megabytes(info.options.disk, 16 << 10),
            "metadata": settings.metadata,
            "network": settings.network,
            "allowInternetAccess": settings.internet,
            "lifecycle": { "onTimeout": on_timeout, "autoResume": settings.auto_resume },
            "pausedRetentionSeconds": null,
            "expiresAt": null,
        })
    }
}

impl E2b {
    pub(crate) fn wrap(&self, info: SandboxInfo) -> Option<Sandbox> {
        let settings = serde_json::from_str(info.labels.get(LABEL).filter(|_| is_id(&info.name))?).ok()?;
        Some(Sandbox { client: self.client.clone(), info, settings })
    }

    /// Those that are ready for use.
    pub(crate) async fn all(&self) -> Result<Vec<Sandbox>> {
        let all = self.client.send(List { all: true, labels: vec![LABEL.into()], state: None }).await?;
        Ok(all
            .sandboxes
            .into_iter()
            .filter_map(|info| self.wrap(info))
            .filter(|it| it.settings.ready)
            .collect())
    }

    /// It waits for a sandbox that is between two states.
    pub(crate) async fn find(&self, id: &str) -> Result<Sandbox> {
        let missing = || Failure::not_found(format!("sandbox {id} was not found"));
        for _ in 0..GLANCES {
            let inspect = Inspect { sandbox: Some(id).filter(|id| is_id(id)).ok_or_else(missing)?.into() };
            let sandbox = found(self.client.send(inspect).await)?.and_then(|info| self.wrap(info));
            let sandbox = sandbox.ok_or_else(missing)?;
            let is_being_made = sandbox.is_running() && !sandbox.settings.ready;
            if !is_being_made && !matches!(sandbox.info.state, State::Starting | State::Stopping) {
                return Ok(sandbox);
            }
            tokio::time::sleep(GLANCE).await;
        }
        Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, format!("sandbox {id} is starting or stopping")))
    }

    /// For traffic to a sandbox, which may `wake` one that resumes by itself.
    pub(crate) async fn running(&self, id: &str, wake: bool) -> Result<Sandbox> {
        let sandbox = found(self.find(id).await)?.ok_or_else(|| Failure::gone(id))?;
        self.awake(sandbox, wake).await
    }

    pub(crate) async fn awake(&self, mut sandbox: Sandbox, wake: bool) -> Result<Sandbox> {
        match sandbox.info.state {
            State::Running => {}
            State::Paused | State::Suspended if wake && sandbox.settings.auto_resume => {
                // As long as it had last time, and long enough for the request that woke it.
                sandbox
                    .update(Options {
                        ttl: sandbox.info.options.ttl.max(Some(ttl(None))),
                        ..Options::default()
                    })
                    .await?;
                sandbox.resume().await?;
            }
            _ => return Err(Failure::gone(&sandbox.info.name)),
        }
        Ok(sandbox)
    }

    /// The summary, with what a client needs to reach the sandbox.
    pub(crate) fn describe(&self, sandbox: &Sandbox, domain: &str) -> Value {
        let mut described = sandbox.summary();
        described["domain"] = domain.into();
        described["envdAccessToken"] = self.token(&sandbox.info.name, Purpose::Envd).into();
        described["trafficAccessToken"] = self.token(&sandbox.info.name, Purpose::Traffic).into();
        described
    }
}
