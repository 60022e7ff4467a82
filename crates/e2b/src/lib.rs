//! The E2B SDK's protocol, served over the client.
//!
//! E2B has a control plane, and in each sandbox a daemon called envd. Both are answered here, so nothing of
//! E2B runs in a guest. What has to outlast this process is in the sandbox: its settings in a label, its
//! timeout as a time to live, its processes as jobs. Tokens are derived from the key, and never stored.

mod accounts;
mod control;
mod create;
mod failure;
mod filesystem;
mod http;
mod keys;
mod listing;
mod network;
mod process;
mod proxy;
mod rpc;
mod sandbox;
mod startup;
mod template;
mod transfer;
mod watch;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use marcot::Client;
use marcot::api::Options;

use crate::failure::{Failure, Result};
use crate::http::{header, host};
use crate::keys::Purpose;

/// Where the SDK expects envd.
const ENVD_PORT: u16 = 49983;
/// It tells the SDK which features to use.
const ENVD_VERSION: &str = "0.6.4";
/// The first name in the control plane's paths, after any version.
const CONTROL: [&str; 6] = ["sandboxes", "snapshots", "templates", "default-templates", "volumes", "secrets"];

/// What the operator has chosen.
#[derive(Clone, Default)]
pub struct Config {
    /// The API key.
    pub token: String,
    /// What the template `base` stands for.
    pub default_image: Option<String>,
    /// What new sandboxes start from, such as their backend.
    pub defaults: Options,
    /// The name under which `api.DOMAIN` and `PORT-ID.DOMAIN` reach this server, with its port if it needs one.
    pub domain: Option<String>,
}

/// Answers the E2B SDK. It is cheap to clone.
#[derive(Clone)]
pub struct E2b {
    client: Client,
    config: Arc<Config>,
    watchers: Arc<watch::Watchers>,
}

/// Whom a request is for.
enum Target {
    Control,
    Port {
        id: String,
        port: Option<u16>,
    },
    /// A signed URL, which names no sandbox if it is made from `E2B_SANDBOX_URL`.
    Signed,
}

fn port_and_id<B>(request: &axum::http::Request<B>) -> Option<(&str, &str)> {
    host(request)?.split_once('.')?.0.split_once('-').filter(|(_, id)| sandbox::is_id(id))
}

/// Whether the request's host is `PORT-ID.DOMAIN`.
pub fn names_a_port<B>(request: &axum::http::Request<B>) -> bool {
    port_and_id(request).is_some()
}

fn target<B>(request: &axum::http::Request<B>) -> Option<Target> {
    if let Some((port, id)) = port_and_id(request) {
        return Some(Target::Port { id: id.into(), port: port.parse().ok() });
    }
    if let Some(id) = header(request.headers(), "e2b-sandbox-id") {
        let port =
            header(request.headers(), "e2b-sandbox-port").map_or(Some(ENVD_PORT), |it| it.parse().ok());
        return Some(Target::Port { id: id.into(), port });
    }
    match http::segments(request.uri()).first().map(String::as_str) {
        Some("files") => Some(Target::Signed),
        Some(first) if CONTROL.contains(&first) => Some(Target::Control),
        Some("v1") => None,
        _ => request.headers().contains_key("x-api-key").then_some(Target::Control),
    }
}

impl E2b {
    pub fn new(client: Client, config: Config) -> E2b {
        E2b { client, config: config.into(), watchers: Arc::default() }
    }

    /// Whether this request is for [`E2b::serve`], by its path, its headers or its host.
    pub fn claims<B>(&self, request: &axum::http::Request<B>) -> bool {
        target(request).is_some()
    }

    /// Checks the request's key before it reads its body.
    pub async fn serve(&self, request: Request) -> Response {
        let answer = match target(&request) {
            Some(Target::Port { id, port: Some(ENVD_PORT) }) => self.envd(&id, request).await,
            Some(Target::Port { id, port: Some(port @ 1..) }) => self.forward(&id, port, request).await,
            Some(Target::Port { .. }) => Err(Failure::invalid("a port is a number from 1 to 65535")),
            Some(Target::Signed) => self.transfer_signed(request).await,
            Some(Target::Control) | None => self.control(request).await,
        };
        answer.unwrap_or_else(IntoResponse::into_response)
    }

    async fn envd(&self, id: &str, request: Request) -> Result<Response> {
        let path = request.uri().path().to_owned();
        let allowed = self.shows_token(request.headers(), id, Purpose::Envd)
            || (path == "/files" && self.signature(&request)?.is_some_and(|signed| signed(id)));
        let allowed = allowed.then_some(()).ok_or_else(|| {
            Failure::new(StatusCode::UNAUTHORIZED, "this needs the sandbox's access token, or a signed URL")
        });
        match path.as_str() {
            "/health" => allowed.and(Ok(self.running(id, false)))?.await.map(|_| http::done()),
            "/files" => allowed.and(Ok(self.transfer(id, request)))?.await,
            method => Ok(self.rpc(allowed, id, method, request).await),
        }
    }
}
