//! Errors, in the two forms that the SDK reads.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use marcot::api::{Code, Error};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Failure {
        Failure { status, message: message.into() }
    }

    pub fn invalid(message: impl ToString) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, message.to_string())
    }

    pub fn not_found(message: impl Into<String>) -> Failure {
        Failure::new(StatusCode::NOT_FOUND, message)
    }

    pub fn unserved(what: &str, instead: &str) -> Failure {
        Failure::new(StatusCode::NOT_IMPLEMENTED, format!("marcot does not serve {what}; {instead}"))
    }

    /// The SDK looks for the status, and for the words "was not found".
    pub fn gone(id: &str) -> Failure {
        Failure::new(StatusCode::BAD_GATEWAY, format!("sandbox {id} was not found among the running ones"))
    }

    pub fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    /// As the Connect protocol has it.
    pub fn for_rpc(&self) -> Value {
        let code = match self.status.as_u16() {
            400 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            409 => "already_exists",
            412 | 507 => "failed_precondition",
            413 | 429 => "resource_exhausted",
            501 => "unimplemented",
            502 => "unavailable",
            504 => "deadline_exceeded",
            _ => "internal",
        };
        json!({ "code": code, "message": self.message })
    }
}

/// The SDK repeats a request after 429 and 502 to 504, so only what is worth repeating gets those.
impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match error.code {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::InvalidArgument | Code::Ambiguous | Code::CommandNotFound | Code::NotExecutable => {
                StatusCode::BAD_REQUEST
            }
            Code::Io if error.errno.is_some() => StatusCode::BAD_REQUEST,
            Code::PermissionDenied | Code::Unauthorized | Code::Quarantined => StatusCode::FORBIDDEN,
            Code::InvalidState | Code::Busy | Code::Conflict => StatusCode::PRECONDITION_FAILED,
            Code::LimitExceeded => StatusCode::TOO_MANY_REQUESTS,
            Code::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Code::Unsupported => StatusCode::NOT_IMPLEMENTED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let hint = error.hint.map(|hint| format!(" ({hint})")).unwrap_or_default();
        Failure::new(status, error.message + &hint)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "code": self.status.as_u16(), "message": self.message }))).into_response()
    }
}

/// Makes "not found" an answer.
pub fn found<T>(result: std::result::Result<T, impl Into<Failure>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(failure) if failure.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
