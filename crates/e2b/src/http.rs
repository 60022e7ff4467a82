//! Takes requests apart.

use axum::body::Body;
use axum::extract::Query;
use axum::http::{HeaderMap, Request, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use marcot::api::Size;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use crate::failure::{Failure, Result};

/// The most JSON in one message.
pub const MAX_MESSAGE: usize = 16 << 20;

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// With its port. HTTP/2 has it in the URI.
pub fn host<B>(request: &Request<B>) -> Option<&str> {
    request.uri().authority().map(|it| it.as_str()).or_else(|| header(request.headers(), "host"))
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The names in the path, without a leading `v2` or `v3`.
pub fn segments(uri: &Uri) -> Vec<String> {
    uri.path().split('/').skip_while(|name| ["", "v2", "v3"].contains(name)).map(decode).collect()
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    Query::try_from_uri(uri).map(|query| query.0).map_err(|error| Failure::invalid(error.body_text()))
}

pub fn too_large() -> Failure {
    let limit = Size(MAX_MESSAGE as u64);
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a message has at most {limit}; send it in parts"))
}

/// No body is the same as an empty object.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(if json.is_empty() { b"{}" } else { json })
        .map_err(|error| Failure::invalid(format!("cannot read the request: {error}")))
}

pub async fn json<T: DeserializeOwned>(body: Body) -> Result<T> {
    parse(&axum::body::to_bytes(body, MAX_MESSAGE).await.map_err(|_| too_large())?)
}

pub fn done() -> Response {
    StatusCode::NO_CONTENT.into_response()
}
