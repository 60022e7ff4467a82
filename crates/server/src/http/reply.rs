//! Replies as HTTP responses.

use std::time::Duration;

use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, EXPECT, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use marcot::api::{Code, Error};
use marcot::message::{Down, Message};
use serde_json::Value;

/// How long a refused body is taken and thrown away.
const LINGER: Duration = Duration::from_secs(5);

/// Every status that a failure may have.
pub const STATUSES: [(u16, &str); 12] = [
    (400, "The request is malformed."),
    (401, "The token is missing or wrong."),
    (403, "It is not granted, or the system refused access."),
    (404, "What it names does not exist."),
    (409, "It does not fit the present state."),
    (413, "It is larger than the server's limit."),
    (422, "It cannot be carried out."),
    (424, "Something that it depends on failed, or took too long."),
    (429, "A cap or a limit would be passed."),
    (500, "A fault in marcot."),
    (502, "The guest failed, or was lost."),
    (507, "A disk is full."),
];

fn status(code: Code) -> StatusCode {
    use Code::*;
    match code {
        InvalidArgument => StatusCode::BAD_REQUEST,
        // 401 is kept for the server's own token.
        PermissionDenied | Unauthorized => StatusCode::FORBIDDEN,
        NotFound => StatusCode::NOT_FOUND,
        AlreadyExists | Ambiguous | InvalidState | Busy | Conflict | Quarantined => StatusCode::CONFLICT,
        Network | MissingDependency | Timeout => StatusCode::FAILED_DEPENDENCY,
        LimitExceeded => StatusCode::TOO_MANY_REQUESTS,
        Internal => StatusCode::INTERNAL_SERVER_ERROR,
        GuestFailed | Interrupted => StatusCode::BAD_GATEWAY,
        NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::UNPROCESSABLE_ENTITY,
    }
}

pub fn with_status(status: StatusCode, reply: &Down) -> Response {
    let mut response = (status, [(CONTENT_TYPE, "application/json")], reply.line()).into_response();
    let (name, value) = match status {
        StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
        StatusCode::TOO_MANY_REQUESTS => (RETRY_AFTER, "1"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

pub fn whole(reply: &Down) -> Response {
    with_status(reply.error.as_ref().map_or(StatusCode::OK, |error| status(error.code)), reply)
}

pub fn failure(error: Error) -> Response {
    whole(&Down::reply(Value::Null, Err(error)))
}

/// Answers without a look at the body.
pub fn refuse(request: Request, status: StatusCode, error: Error) -> Response {
    discard(request);
    with_status(status, &Down::reply(Value::Null, Err(error)))
}

/// A client that writes its whole body before it reads would otherwise see a reset, and not the answer.
pub fn discard(request: Request) {
    if !request.headers().contains_key(EXPECT) {
        let mut body = request.into_body().into_data_stream();
        tokio::spawn(tokio::time::timeout(
            LINGER,
            async move { while let Some(Ok(_)) = body.next().await {} },
        ));
    }
}
