//! Reads from Vault, as its own command line would.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use marcot_api::{Code, Error, Result};
use serde_json::Value;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::source::Env;
use crate::{blocking, trust};

const PATIENCE: Duration = Duration::from_secs(30);
/// Of a value that has no lease.
const LIFETIME: Duration = Duration::from_secs(60);

/// Reads each path once, since a dynamic secret's fields belong together and each read makes new ones.
#[derive(Default)]
pub(crate) struct Vault {
    seen: BTreeMap<(Env, String), Value>,
}

impl Vault {
    pub async fn read(&mut self, env: &Env, path: String, key: &str) -> Result<(Vec<u8>, Option<Duration>)> {
        let place = (env.clone(), path);
        if !self.seen.contains_key(&place) {
            let (env, path) = place.clone();
            let found = blocking(move || Client::new(&env)?.secret(path.trim_matches('/'))).await?;
            self.seen.insert(place.clone(), found);
        }
        let found = &self.seen[&place];
        let value = match &found["data"][key] {
            Value::Null => {
                let keys: Vec<_> =
                    found["data"].as_object().into_iter().flatten().map(|(key, _)| &**key).collect();
                return Err(Error::new(Code::NotFound, format!("it has no key {key}"))
                    .hint(format!("its keys are: {}", keys.join(", "))));
            }
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let is_leased = found["lease_id"].as_str().is_some_and(|id| !id.is_empty());
        let lease = found["lease_duration"].as_u64().filter(|seconds| is_leased && *seconds > 0);
        Ok((value.into(), Some(lease.map_or(LIFETIME, |seconds| Duration::from_secs(seconds) / 3 * 2))))
    }
}

struct Client {
    agent: ureq::Agent,
    address: String,
    token: String,
    namespace: Option<String>,
}

impl Client {
    fn new(env: &Env) -> Result<Client> {
        let var = |name: &str| env.get(name).map(|value| value.trim().to_owned()).filter(|it| !it.is_empty());
        let address = var("VAULT_ADDR").unwrap_or_default().trim_end_matches('/').to_owned();
        let url = address
            .parse::<http::Uri>()
            .ok()
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let url = url.ok_or_else(|| {
            Error::invalid("VAULT_ADDR is not set to a URL").hint("export VAULT_ADDR=https://HOST:8200")
        })?;
        let saved = || fs_err::read_to_string(Path::new(&var("HOME")?).join(".vault-token")).ok();
        let token = var("VAULT_TOKEN").or_else(saved).ok_or_else(|| {
            Error::new(Code::Unauthorized, "there is no token")
                .hint("export VAULT_TOKEN, or run `vault login`")
        })?;
        // A redirect would take the token along.
        let mut config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(PATIENCE));
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
            config = config.proxy(None);
        }
        if url.scheme_str() == Some("https") {
            let roots = match var("VAULT_CACERT") {
                Some(file) => {
                    trust::read_certificates(file.as_ref()).map_err(|error| error.context("VAULT_CACERT"))?
                }
                None => rustls_native_certs::load_native_certs().certs,
            };
            let roots: Vec<_> = roots.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
            config =
                config.tls_config(TlsConfig::builder().root_certs(RootCerts::new_with_certs(&roots)).build());
        }
        let (agent, token) = (config.build().new_agent(), token.trim().to_owned());
        Ok(Client { agent, address, token, namespace: var("VAULT_NAMESPACE") })
    }

    fn get(&self, path: &str) -> Result<Value> {
        const ESCAPED: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
        let url = format!("{}/v1/{}", self.address, percent_encoding::utf8_percent_encode(path, ESCAPED));
        let mut request =
            self.agent.get(url).header("X-Vault-Token", &self.token).header("X-Vault-Request", "true");
        if let Some(namespace) = &self.namespace {
            request = request.header("X-Vault-Namespace", namespace);
        }
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(Code::Network, format!("{}: {cause}", self.address))
                .hint("check VAULT_ADDR and VAULT_CACERT; `vault status` should work")
        };
        let mut response = request.call().map_err(|error| failed(&error))?;
        let body = response.body_mut().read_to_vec().map_err(|error| failed(&error))?;
        let body = serde_json::from_slice::<Value>(&body).ok().filter(Value::is_object);
        match (response.status().as_u16(), body) {
            (200, Some(body)) => Ok(body),
            (404, _) => Err(Error::new(Code::NotFound, "there is nothing at that path")
                .hint("write the path as for `vault kv get`, with its mount first")),
            (401 | 403, _) => Err(Error::new(Code::Unauthorized, "Vault refused the token")
                .hint("it may have expired, or its policy may not let it read that path")),
            (status, body) => {
                let why = body
                    .as_ref()
                    .and_then(|body| body["errors"][0].as_str())
                    .unwrap_or("no answer of Vault's");
                Err(failed(&format_args!("status {status}: {}", why.trim())))
            }
        }
    }

    /// The answer for `path`, with the fields in its `data` whatever the engine.
    fn secret(&self, path: &str) -> Result<Value> {
        let mount = match self.get(&format!("sys/internal/ui/mounts/{path}")) {
            Err(error) if error.code == Code::Network => return Err(error),
            mount => mount.unwrap_or_default(),
        };
        let versioned = mount["data"]["path"].as_str().filter(|_| mount["data"]["options"]["version"] == "2");
        let Some((mount, rest)) = versioned.and_then(|mount| Some((mount, path.strip_prefix(mount)?))) else {
            return self.get(path);
        };
        let mut found = match self.get(&format!("{mount}data/{rest}")) {
            // It was written as for the HTTP API.
            Err(error) if error.code != Code::Network && rest.starts_with("data/") => self.get(path),
            found => found,
        }?;
        found["data"] = found["data"]["data"].clone();
        Ok(found)
    }
}
