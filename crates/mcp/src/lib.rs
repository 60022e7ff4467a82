//! Tools for models, over the Model Context Protocol.

use std::sync::Arc;

use marcot::api::Options;
use marcot::{Client, Error, Result};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ServerHandler, ServiceExt};

/// What the operator has chosen.
#[derive(Clone, Default)]
pub struct Config {
    /// For a model that names no image.
    pub default_image: Option<String>,
    /// The settings of new sandboxes, such as their backend.
    pub defaults: Options,
}

#[derive(Clone)]
struct Tools {}

impl ServerHandler for Tools {}

/// Serves one client on stdin and stdout, until it leaves.
pub async fn stdio(_client: Client, _config: Config) -> Result<()> {
    let running = Tools {}.serve(rmcp::transport::stdio()).await.map_err(Error::internal)?;
    running.waiting().await.map(drop).map_err(Error::internal)
}

/// Streamable HTTP at whatever path it is mounted. The caller checks the token, Host and Origin.
pub fn service(_client: Client, _config: Config) -> axum::Router {
    let http = StreamableHttpServerConfig::default().disable_allowed_hosts().with_legacy_session_mode(false);
    let service = StreamableHttpService::new(|| Ok(Tools {}), Arc::new(NeverSessionManager::default()), http);
    axum::Router::new().fallback_service(service)
}
