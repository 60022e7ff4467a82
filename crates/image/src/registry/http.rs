//! HTTP for one registry: requests, their redirects, and where credentials may go.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use marcot_api::{Code, Error, Result};
use ureq::http::{self, Method, Uri};
use ureq::{Agent, SendBody};

use super::backoff::Failure;
use super::{proxy, tls};
use crate::Images;
use crate::progress::Metered;
use crate::reference::{address, split_port};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A registry hashes and moves an upload before it answers.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

pub type Response = http::Response<ureq::Body>;

pub struct Call<'a> {
    pub method: Method,
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: Body<'a>,
}

pub enum Body<'a> {
    None,
    Bytes(&'a [u8]),
    /// It holds a secret, and so follows no redirect.
    Secret(&'a [u8]),
    File {
        file: &'a File,
        size: u64,
        task: &'a str,
    },
}

impl<'a> Call<'a> {
    pub fn new(method: Method, url: String) -> Call<'a> {
        Call { method, url, headers: Vec::new(), body: Body::None }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn body(self, content_type: &str, body: Body<'a>) -> Self {
        Call { body, ..self.header("content-type", content_type) }
    }
}

pub struct Answer {
    pub response: Response,
    /// After redirects.
    pub url: Uri,
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// The `Location` header as a whole URL.
    pub fn location(&self) -> Result<String> {
        let location = (self.header("location")).ok_or_else(|| {
            Error::new(Code::Network, format!("{} answered without a location", authority(&self.url)))
        })?;
        let scheme = self.url.scheme_str().unwrap_or_default();
        let base = format!("{scheme}://{}", authority(&self.url));
        Ok(match location.as_bytes() {
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{base}{location}"),
            _ if location.split('/').next().is_some_and(|first| first.ends_with(':')) => location.into(),
            _ => format!("{base}{}/{location}", self.url.path().rsplit_once('/').unwrap_or_default().0),
        })
    }
}

pub struct Http<'a> {
    images: &'a Images,
    registry: String,
    /// By whether they speak TLS, and whether they go through a proxy.
    agents: Mutex<HashMap<(bool, bool), Agent>>,
}

impl<'a> Http<'a> {
    pub fn new(images: &'a Images, registry: &str) -> Http<'a> {
        Http { images, registry: registry.into(), agents: Mutex::default() }
    }

    /// Sends a request and follows redirects. An `Authorization` value goes only to the origin given with it.
    pub fn send(&self, call: &Call, authorization: Option<(&Uri, &str)>) -> Result<Answer, Failure> {
        let mut url = parse(&call.url)?;
        for _ in 0..MAX_REDIRECTS {
            let mut request = http::Request::builder().method(&call.method).uri(&url);
            for (name, value) in &call.headers {
                request = request.header(*name, value);
            }
            if let Some((_, value)) = authorization.filter(|(origin, _)| same_origin(origin, &url)) {
                request = request.header("authorization", value);
            }
            let response = self
                .run(&self.agent(&url)?, request, &call.body)
                .map_err(|error| self.failure(&url, error))?;
            let answer = Answer { response, url };
            let follows = match answer.status() {
                301..=303 => matches!(call.body, Body::None),
                307 | 308 => !matches!(call.body, Body::Secret(_)),
                _ => false,
            };
            if !follows {
                return Ok(answer);
            }
            url = parse(&answer.location()?)?;
        }
        Err(Error::new(Code::Network, format!("{} redirects without end", self.registry)).into())
    }

    fn run(
        &self,
        agent: &Agent,
        request: http::request::Builder,
        body: &Body,
    ) -> Result<Response, ureq::Error> {
        match *body {
            Body::None => agent.run(request.body(())?),
            Body::Bytes(bytes) | Body::Secret(bytes) => agent.run(request.body(bytes)?),
            Body::File { mut file, size, task } => {
                file.rewind()?;
                let mut content = Metered::new(file, &self.images.report, task.into(), Some(size));
                let request =
                    request.header("content-length", size).body(SendBody::from_reader(&mut content))?;
                agent.run(agent.configure_request(request).timeout_per_read(Some(UPLOAD_TIMEOUT)).build())
            }
        }
    }

    fn agent(&self, url: &Uri) -> Result<Agent> {
        let (tls, host) = (url.scheme_str() == Some("https"), url.host().unwrap_or_default());
        let local = is_loopback(host) && is_loopback(split_port(&self.registry).0);
        if !(tls || (local && url.scheme_str() == Some("http"))) {
            let message = format!("{} points to {} without TLS", self.registry, authority(url));
            return Err(
                Error::new(Code::Network, message).hint("plain HTTP is only for a registry on loopback")
            );
        }
        let proxy = proxy::for_url(&self.images.env, url)?;
        proxy.as_ref().map_or(Ok(()), |_| self.images.fence.check(url))?;
        let key = (tls, proxy.is_some());
        let mut agents = self.agents.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(agent) = agents.get(&key) {
            return Ok(agent.clone());
        }
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(proxy)
            .user_agent(concat!("marcot/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT));
        let config = if tls { config.tls_config(tls::config(self.images, &self.registry)?) } else { config };
        Ok(agents.entry(key).or_insert(self.images.fence.agent(config.build())).clone())
    }

    fn failure(&self, url: &Uri, error: ureq::Error) -> Failure {
        let cause = match &error {
            ureq::Error::Io(error) => error.to_string(),
            other => other.to_string(),
        };
        let unreachable = Error::new(Code::Network, format!("cannot reach {}: {cause}", authority(url)));
        let certs = self.images.home.join("certs.d").join(&self.registry);
        let tls_hint = format!(
            "a registry that is not on loopback needs TLS; for a private authority, put its certificate in {}/ca.crt",
            certs.display()
        );
        match error {
            ureq::Error::Other(other) => other.downcast::<Error>().map_or(unreachable, |it| *it).into(),
            // That is how rustls reports a failed handshake.
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::InvalidData => {
                unreachable.hint(tls_hint).into()
            }
            ureq::Error::Rustls(_) | ureq::Error::Tls(_) => unreachable.hint(tls_hint).into(),
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => unreachable.into(),
            _ => {
                Failure::passing(unreachable.hint("check the registry's name, the network, and HTTPS_PROXY"))
            }
        }
    }
}

pub fn parse(url: &str) -> Result<Uri> {
    let parsed =
        url.split('#').next().and_then(|url| url.parse::<Uri>().ok()).filter(|url| url.host().is_some());
    // The query may hold a signature.
    parsed.ok_or_else(|| {
        Error::new(Code::Network, format!("{:?} is not a URL", url.split('?').next().unwrap_or(url)))
    })
}

pub fn authority(url: &Uri) -> &str {
    url.authority().map_or("", |authority| authority.as_str().rsplit('@').next().unwrap_or_default())
}

pub fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
}

pub fn same_origin(one: &Uri, other: &Uri) -> bool {
    let origin = |url: &Uri| (url.scheme().cloned(), url.host().map(str::to_ascii_lowercase), port(url));
    origin(one) == origin(other)
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || address(host).is_some_and(|address| address.is_loopback())
}
