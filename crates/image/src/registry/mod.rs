//! A client of the OCI distribution API.

pub(crate) mod auth;
mod backoff;
pub(crate) mod credentials;
pub(crate) mod fence;
pub(crate) mod http;
pub(crate) mod proxy;
mod pull;
mod push;
mod tls;

use std::io::Read;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use marcot_api::{Code, Done, Error, Event, LoggedIn, Login, Logout, Result};
use serde_json::Value;
use ureq::http::{Method, Uri};

use crate::reference::{self, DOCKER_HUB, Reference, split_port};
use crate::{Images, oci};
use backoff::{Failure, retry};
use credentials::{Credentials, DockerConfig};
use http::{Answer, Call, Http};

/// How much of a server's complaint is read, and how much is shown.
const MAX_COMPLAINT: u64 = 16 << 10;
const MAX_SHOWN: usize = 300;

/// A session with one registry, and unless it is for a login, one repository.
struct Registry<'a> {
    images: &'a Images,
    http: Http<'a>,
    host: String,
    /// Ends in `/v2/`.
    base: Uri,
    repository: String,
    scope: Option<String>,
    /// Looked up at the first challenge, since a helper may be slow or ask questions.
    credentials: OnceLock<Result<Option<Credentials>>>,
    authorization: Mutex<Option<String>>,
}

impl<'a> Registry<'a> {
    fn connect(images: &'a Images, host: &str) -> Result<Registry<'a>> {
        let http = Http::new(images, host);
        let scheme = if http::is_loopback(split_port(host).0) {
            retry(|| loopback_scheme(&http, host))?
        } else {
            "https"
        };
        let server = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
        Ok(Registry {
            images,
            http,
            host: host.into(),
            base: http::parse(&format!("{scheme}://{server}/v2/"))?,
            repository: String::new(),
            scope: None,
            credentials: OnceLock::new(),
            authorization: Mutex::default(),
        })
    }

    fn repository(images: &'a Images, reference: &Reference, actions: &str) -> Result<Registry<'a>> {
        let repository = reference.repository.clone();
        let scope = Some(format!("repository:{repository}:{actions}"));
        Ok(Registry { repository, scope, ..Registry::connect(images, &reference.registry)? })
    }

    fn call<'b>(&self, method: Method, path: std::fmt::Arguments) -> Call<'b> {
        Call::new(method, format!("{}{}/{path}", self.base, self.repository))
    }

    /// One attempt, which includes getting or renewing a token.
    fn send(&self, call: &Call) -> Result<Answer, Failure> {
        let held = || self.authorization.lock().unwrap_or_else(PoisonError::into_inner);
        let send = |value: Option<&str>| self.http.send(call, value.map(|value| (&self.base, value)));
        let used = held().clone();
        let answer = send(used.as_deref())?;
        // A challenge from where a redirect led is not the registry's.
        if answer.status() != 401 || !http::same_origin(&answer.url, &self.base) {
            return Ok(answer);
        }
        let mut current = held();
        if *current == used {
            *current = self.authorize(&answer)?;
        }
        let renewed = current.clone();
        drop(current);
        if renewed == used { Ok(answer) } else { send(renewed.as_deref()) }
    }

    /// Turns any status but success into an error.
    fn accepted(&self, answer: Answer) -> Result<Answer, Failure> {
        let status = answer.response.status();
        if status.is_success() {
            return Ok(answer);
        }
        let server = http::authority(&answer.url).to_string();
        let wait =
            answer.header("retry-after").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
        let detail = detail(answer);
        let failed = Error::new(Code::Network, format!("{server} answered {status}{detail}"));
        let passing = |error| Failure { error, wait: Some(wait.unwrap_or_default()) };
        Err(match status.as_u16() {
            401 | 403 => self.unauthorized(&detail).into(),
            404 => Error::new(Code::NotFound, format!("{} does not have it{detail}", self.host))
                .hint("check the name and the tag")
                .into(),
            429 => {
                passing(failed.hint(format!("wait, or raise the limit with `marcot login {}`", self.host)))
            }
            408 | 500.. => passing(failed.hint("try again later")),
            _ => failed.into(),
        })
    }

    fn body(&self, answer: Answer) -> Result<Vec<u8>, Failure> {
        oci::read_document(answer.response.into_body().into_reader()).map_err(|error| match error.code {
            Code::LimitExceeded => error.into(),
            _ => self.cut_off(error),
        })
    }

    fn cut_off(&self, cause: impl std::fmt::Display) -> Failure {
        let message = format!("the download from {} was cut off: {cause}", self.host);
        Failure::passing(
            Error::new(Code::Network, message).hint("try again; the layers that arrived are kept"),
        )
    }
}

/// A server that wants TLS answers plain HTTP with 400, or hangs up. The probe carries no credentials.
fn loopback_scheme(http: &Http, host: &str) -> Result<&'static str, Failure> {
    let probe = |scheme| http.send(&Call::new(Method::GET, format!("{scheme}://{host}/v2/")), None);
    match probe("http") {
        Ok(answer) if answer.status() != 400 => Ok("http"),
        // An error of TLS does not last if all that happened was that a plain server dropped a connection.
        Err(plain) if plain.wait.is_some() => {
            probe("https").map(|_| "https").map_err(|tls| Failure::passing(tls.error))
        }
        _ => probe("https").map(|_| "https"),
    }
}

/// What a server says about a failure, as ` (…)`, or nothing.
fn detail(answer: Answer) -> String {
    let reply: Value = serde_json::from_reader(answer.response.into_body().into_reader().take(MAX_COMPLAINT))
        .unwrap_or_default();
    let said = [&reply["errors"][0]["message"], &reply["details"], &reply["error"]]
        .into_iter()
        .find_map(Value::as_str);
    said.map(|said| format!(" ({})", printable(said))).unwrap_or_default()
}

/// Another program's words, made fit for a terminal.
fn printable(text: &str) -> String {
    text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_SHOWN).collect()
}

fn escape(value: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    value
        .bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

fn with_query(url: &str, query: &str) -> String {
    format!("{url}{}{query}", if url.contains('?') { '&' } else { '?' })
}

impl Images {
    /// Checks credentials with a registry, and keeps them where Docker would.
    pub fn login(&self, request: &Login) -> Result<LoggedIn> {
        let host = reference::registry(request.registry.as_deref().unwrap_or(DOCKER_HUB))?;
        let (username, password) = (&request.username, &request.password.0);
        if username.is_empty() || username.contains(':') || password.is_empty() {
            return Err(Error::invalid("a login needs a user name without `:`, and a password"));
        }
        DockerConfig::read(&self.env)?;
        let given = Credentials::Password { username: username.clone(), password: password.clone() };
        let registry = Registry { credentials: Ok(Some(given)).into(), ..Registry::connect(self, &host)? };
        let check = Call::new(Method::GET, registry.base.to_string());
        retry(|| registry.accepted(registry.send(&check)?)).map_err(|error| match error.code {
            Code::NotFound => {
                Error::new(Code::NotFound, format!("{host} is not a registry")).hint("check its name")
            }
            _ => error,
        })?;
        let kept_in = DockerConfig::edit(&self.env)?.store(&host, username, password)?;
        Ok(LoggedIn { registry: host, kept_in })
    }

    pub fn logout(&self, request: &Logout) -> Result<Done> {
        let host = reference::registry(request.registry.as_deref().unwrap_or(DOCKER_HUB))?;
        if !DockerConfig::edit(&self.env)?.erase(&host)? {
            (self.report)(Event::Notice { message: format!("there were no credentials for {host}") });
        }
        Ok(Done {})
    }
}
