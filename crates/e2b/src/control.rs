//! The control plane's routes, and the lifecycle of a sandbox that exists.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::uri::Authority;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use marcot::api::{Backend, Kill, Options, Pause, Remove, Size, State, Stats, Suspend};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::E2b;
use crate::failure::{Failure, Result};
use crate::http::{self, done, json, query};
use crate::sandbox::{Sandbox, ttl};

/// How long the use of the CPUs is watched.
const SAMPLE: Duration = Duration::from_millis(100);
/// E2B samples this often, in seconds, so a period that ended as long ago still means the present.
const INTERVAL: i64 = 5;

/// The body of each request that changes a sandbox's state.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Change {
    pub timeout: Option<u32>,
    /// Whether memory and processes are to be kept.
    pub memory: Option<bool>,
    pub name: Option<String>,
    pub count: Option<u32>,
    #[serde(flatten)]
    shape: Shape,
}

#[derive(Default, Deserialize)]
pub struct Shape {
    #[serde(rename = "cpuCount")]
    cpus: Option<f64>,
    #[serde(rename = "memoryMB")]
    megabytes: Option<u32>,
}

impl Shape {
    pub fn over(&self, options: Options) -> Options {
        let memory = self.megabytes.map(|count| Size(u64::from(count) << 20));
        Options { cpus: self.cpus.or(options.cpus), memory: memory.or(options.memory), ..options }
    }
}

#[derive(Deserialize)]
struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

/// The domain that a request's host implies. Every name below `localhost` is the loopback address.
fn implied_domain(host: &str) -> String {
    let Ok(authority) = host.parse::<Authority>() else { return "localhost".into() };
    match authority.host().trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => host.replacen(authority.host(), "localhost", 1),
        _ => host.strip_prefix("api.").unwrap_or(host).into(),
    }
}

fn unserved(method: &str, path: &[&str]) -> Failure {
    let instead = match path {
        ["templates" | "default-templates", ..] => "a template is an image, which `marcot build` makes",
        ["volumes", ..] => "marcot's own volumes are in `marcot volume`",
        ["secrets", ..] => "marcot's own sandboxes take --secret",
        ["sandboxes", _, "logs"] => "use `marcot logs`",
        ["sandboxes", _, "paused-retention"] => "a paused sandbox is kept until it is killed",
        _ => "docs/e2b.md lists what it serves",
    };
    Failure::unserved(&format!("{method} /{}", path.join("/")), instead)
}

impl E2b {
    pub(crate) async fn control(&self, request: Request) -> Result<Response> {
        self.check_key(request.headers())?;
        // What has been begun is finished, even if the client leaves.
        let this = self.clone();
        tokio::spawn(async move { this.route(request).await }).await.map_err(marcot::Error::internal)?
    }

    async fn route(&self, request: Request) -> Result<Response> {
        // Without a domain, the SDK would make host names that lead to E2B's own service.
        let domain = self.config.domain.clone();
        let domain = domain.unwrap_or_else(|| implied_domain(http::host(&request).unwrap_or_default()));
        let reply = |status, sandbox| (status, Json(self.describe(&sandbox, &domain))).into_response();
        let created = |value: Value| (StatusCode::CREATED, Json(value)).into_response();
        let (head, body) = request.into_parts();
        let path = http::segments(&head.uri);
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        Ok(match (head.method.as_str(), &path[..]) {
            ("POST", ["sandboxes"]) => {
                let key = http::header(&head.headers, "idempotency-key");
                reply(StatusCode::CREATED, self.create(json(body).await?, key).await?)
            }
            ("GET", ["sandboxes"]) => self.list(&head.uri).await?,
            ("GET", ["sandboxes", id]) if *id != "metrics" => reply(StatusCode::OK, self.find(id).await?),
            ("DELETE", ["sandboxes", id]) => self.find(id).await?.kill().await.map(|()| done())?,
            ("POST", ["sandboxes", id, "connect" | "resume"]) => {
                let mut sandbox = self.find(id).await?;
                let resumed = sandbox.connect(json(body).await?).await?;
                reply(if resumed { StatusCode::CREATED } else { StatusCode::OK }, sandbox)
            }
            ("POST", ["sandboxes", id, "timeout"]) => {
                let ttl = Some(ttl(json::<Change>(body).await?.timeout));
                let mut sandbox = self.find(id).await?.require_running()?;
                sandbox.update(Options { ttl, ..Options::default() }).await.map(|()| done())?
            }
            ("POST", ["sandboxes", id, "pause"]) => {
                self.find(id).await?.pause(json(body).await?).await.map(|()| done())?
            }
            ("PUT", ["sandboxes", id, "network"]) => {
                self.change_network(self.find(id).await?, json(body).await?).await.map(|()| done())?
            }
            ("GET", ["sandboxes", id, "metrics"]) => {
                Json(self.find(id).await?.metrics(query(&head.uri)?).await?).into_response()
            }
            ("POST", ["sandboxes", id, "fork"]) => {
                let forks = self.fork(self.find(id).await?.require_running()?, json(body).await?).await?;
                let entry = |fork: Result<Sandbox>| match fork {
                    Ok(fork) => json!({ "sandbox": self.describe(&fork, &domain) }),
                    Err(it) => json!({ "error": { "code": it.status.as_u16(), "message": it.message } }),
                };
                created(forks.into_iter().map(entry).collect())
            }
            ("POST", ["sandboxes", id, "snapshots"]) => {
                created(self.find(id).await?.require_running()?.snapshot(json(body).await?).await?)
            }
            ("GET", ["snapshots"]) => self.list_snapshots(&head.uri).await?,
            ("DELETE", ["templates", id]) if *id != "tags" => {
                self.delete_snapshot(id).await.map(|()| done())?
            }
            (method, path) => return Err(unserved(method, path)),
        })
    }
}

impl Sandbox {
    fn require_running(self) -> Result<Sandbox> {
        if self.is_running() {
            return Ok(self);
        }
        Err(Failure::new(
            StatusCode::CONFLICT,
            format!("sandbox {} is paused; connect resumes it", self.id()),
        ))
    }

    pub async fn kill(&self) -> Result<()> {
        self.client.send(Remove { sandbox: self.id(), force: true, purge: true }).await?;
        Ok(())
    }

    /// `namespace` cannot put processes on disk, so there they stay in memory, frozen.
    async fn pause(self, request: Change) -> Result<()> {
        let Sandbox { client, info, .. } = self.require_running()?;
        let sandbox = info.name;
        match (request.memory, info.backend) {
            (Some(false), _) => client.send(Kill { sandbox }).await?,
            (_, Backend::Vm) => client.send(Suspend { sandbox }).await?,
            (_, Backend::Namespace) => client.send(Pause { sandbox }).await?,
        };
        Ok(())
    }

    /// Resumes it, or else gives it more time but never less. Says which.
    async fn connect(&mut self, request: Change) -> Result<bool> {
        let ttl = ttl(request.timeout);
        let options = Options { ttl: Some(ttl), ..Options::default() };
        if self.is_running() {
            if self.info.expires.is_some_and(|expires| expires < Timestamp::now() + ttl.0) {
                self.update(options).await?;
            }
            return Ok(false);
        }
        if request.memory == Some(false) && matches!(self.info.state, State::Paused | State::Suspended) {
            self.client.send(Kill { sandbox: self.id() }).await?;
        }
        self.update(request.shape.over(options)).await?;
        self.resume().await.map(|()| true)
    }

    /// One sample, of the present.
    async fn metrics(&self, period: Period) -> Result<Vec<Value>> {
        let now = Timestamp::now().as_second();
        let is_now =
            period.start.is_none_or(|it| it <= now) && period.end.is_none_or(|it| it >= now - INTERVAL);
        if !self.is_running() || !is_now {
            return Ok(Vec::new());
        }
        let (start, before) = (Instant::now(), self.client.send(Stats { sandbox: self.id() }).await?);
        tokio::time::sleep(SAMPLE).await;
        let usage = self.client.send(Stats { sandbox: self.id() }).await?;
        let share =
            usage.cpu.0.saturating_sub(before.cpu.0).div_duration_f64(start.elapsed()) / self.cpus() as f64;
        let (memory, now) = (self.system_file("/proc/meminfo").await?, Timestamp::now());
        let figure = |name: &str| -> Option<Size> {
            str::from_utf8(&memory).ok()?.lines().find_map(|line| line.strip_prefix(name))?.parse().ok()
        };
        Ok(vec![json!({
            "timestamp": now,
            "timestampUnix": now.as_second(),
            "cpuCount": self.cpus(),
            "cpuUsedPct": share.min(1.0) * 100.0,
            "memUsed": usage.memory,
            "memTotal": usage.memory_limit.or(figure("MemTotal:")).unwrap_or_default(),
            // On `namespace` it would be the host's.
            "memCache": figure("Cached:").filter(|_| self.info.backend == Backend::Vm).unwrap_or_default(),
            "diskUsed": usage.disk,
            "diskTotal": usage.disk_limit.unwrap_or_default(),
        })])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_domain_is_what_the_client_called_the_server() {
        for (host, domain) in [
            ("127.0.0.1:7000", "localhost:7000"),
            ("[::1]:7000", "localhost:7000"),
            ("api.boxes.example", "boxes.example"),
            ("boxes.example:8443", "boxes.example:8443"),
            ("", "localhost"),
        ] {
            assert_eq!(super::implied_domain(host), domain);
        }
    }
}
