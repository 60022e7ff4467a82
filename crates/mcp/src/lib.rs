//! Tools for models, over the Model Context Protocol.
//!
//! It keeps no state: a model's sandboxes are those with the label `mcp`, and its commands are their jobs.

mod clip;
mod commands;
mod files;
mod history;
mod sandboxes;
mod tool;

use std::sync::Arc;

use marcot::api::{Code, Options};
use marcot::{Client, Error, Result};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

const INSTRUCTIONS: &str = "\
marcot gives you disposable Linux machines, called sandboxes, with undo. Make one with `create`, or find one with \
`list`, and work in it with `run` and the file tools. Each command and each write is recorded as a node, so you can \
try things freely: `diff` shows what changed, `undo` takes back the last change, `checkout` goes to any node, and \
`fork` makes a copy in which to try something else. Nothing takes back what was sent over the network. Sandboxes \
last until you `remove` them.";

/// What the operator has chosen.
#[derive(Clone, Default)]
pub struct Config {
    /// For a model that names no image.
    pub default_image: Option<String>,
    /// The settings of new sandboxes, such as their backend.
    pub defaults: Options,
}

#[derive(Clone)]
struct Server {
    client: Client,
    config: Arc<Config>,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("marcot", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tool::all()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let turn = tool::Turn::new(self.clone(), context);
        let unknown =
            || ErrorData::invalid_params(format!("there is no tool `{}`; nothing ran", request.name), None);
        turn.call(&request.name, request.arguments.unwrap_or_default())
            .await
            .map(Into::into)
            .ok_or_else(unknown)
    }
}

/// Serves one client on stdin and stdout, until it leaves.
pub async fn stdio(client: Client, config: Config) -> Result<()> {
    match (Server { client, config: config.into() }).serve(rmcp::transport::stdio()).await {
        Ok(running) => running.waiting().await.map(drop).map_err(Error::internal),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Error::new(Code::InvalidArgument, error.to_string())
            .hint("`marcot mcp` is for an MCP client to start; docs/mcp.md shows how")),
    }
}

/// Streamable HTTP at whatever path it is mounted. The caller checks the token, Host and Origin.
pub fn service(client: Client, config: Config) -> axum::Router {
    let server = Server { client, config: config.into() };
    let http = StreamableHttpServerConfig::default().disable_allowed_hosts().with_legacy_session_mode(false);
    let sessions = Arc::new(NeverSessionManager::default());
    axum::Router::new().fallback_service(StreamableHttpService::new(
        move || Ok(server.clone()),
        sessions,
        http,
    ))
}
