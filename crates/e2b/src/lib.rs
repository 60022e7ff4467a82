//! The E2B SDK's protocol, served over the client.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use marcot::Client;
use marcot::api::Options;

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
pub struct E2b {}

impl E2b {
    pub fn new(_client: Client, _config: Config) -> E2b {
        E2b {}
    }

    /// Whether this request is for [`E2b::serve`], by its path, its headers or its host.
    pub fn claims<B>(&self, request: &axum::http::Request<B>) -> bool {
        request.headers().contains_key("e2b-sandbox-id")
    }

    /// Checks the request's key before it reads its body.
    pub async fn serve(&self, _request: Request) -> Response {
        StatusCode::NOT_IMPLEMENTED.into_response()
    }
}
