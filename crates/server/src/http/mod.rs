//! The HTTP front: which request goes where, and what it must show first.

mod calls;
mod guard;
mod keys;
mod listener;
mod reply;
mod sockets;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use marcot::api::{Code, Error, List, Options};
use marcot_e2b::E2b;
use serde_json::json;
use tower::ServiceExt;

use self::guard::Guard;
pub use self::guard::given_token;
use self::keys::Keys;
pub use self::listener::Listener;
use self::reply::failure;
pub use self::reply::{STATUSES, refuse};
use crate::limits::Gate;
use crate::service::Service;
use crate::{Config, Hooks};

/// Guest text is only ever set as text; and if that failed, it could neither run nor load anything.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                           img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                           require-trusted-types-for 'script'; trusted-types 'none'";

#[derive(Clone)]
struct Api {
    service: Arc<Service>,
    keys: Arc<Keys>,
}

pub struct Site {
    service: Arc<Service>,
    guard: Guard,
    hooks: Option<Hooks>,
    e2b: E2b,
    /// E2B checks its keys behind it, so strangers who crowd it must not crowd out the API.
    e2b_gate: Gate,
    mcp: Router,
    api: Router,
}

impl Site {
    pub fn new(service: Arc<Service>, config: &Config, token: String, defaults: Options) -> Site {
        let (client, default_image) = (service.client.clone(), config.default_image.clone());
        let mcp = marcot_mcp::Config { default_image: default_image.clone(), defaults: defaults.clone() };
        let e2b = marcot_e2b::Config {
            token: token.clone(),
            default_image,
            defaults,
            domain: config.domain.clone(),
        };
        let nowhere = |status, message| {
            let error = Error::new(Code::NotFound, message)
                .hint("an operation is POST /v1/NAME; see /v1/openapi.json");
            move |request: Request| async move { refuse(request, status, error) }
        };
        let api = Router::new()
            .route("/metrics", get(metrics))
            .route("/v1/openapi.json", get(async || axum::Json(crate::openapi())))
            .route("/v1/session", get(sockets::session))
            .route("/v1/{operation}", post(calls::call).get(sockets::call))
            .fallback(nowhere(StatusCode::NOT_FOUND, "there is nothing at this path"))
            .method_not_allowed_fallback(nowhere(
                StatusCode::METHOD_NOT_ALLOWED,
                "this path has no such method",
            ))
            .with_state(Api { service: service.clone(), keys: Keys::new(&config.home).into() });
        Site {
            guard: Guard::new(config, token),
            hooks: config.hooks.clone(),
            e2b: E2b::new(client.clone(), e2b),
            e2b_gate: Gate::new(service.limits),
            mcp: marcot_mcp::service(client, mcp),
            api,
            service,
        }
    }

    fn refuse(&self, request: Request, reason: &'static str, status: StatusCode, error: Error) -> Response {
        self.service.metrics.refused(reason);
        refuse(request, status, error)
    }

    async fn answer(&self, mut request: Request) -> Response {
        if let Some(hooks) = &self.hooks {
            request = match hooks.screen(request) {
                Ok(request) => request,
                Err(response) => return *response,
            };
        }
        let for_e2b = self.e2b.claims(&request);
        // A guest's own server decides who may talk to it.
        let origin = match marcot_e2b::names_a_port(&request) {
            true => None,
            false => match self.guard.source(&request) {
                Ok(origin) => origin,
                Err((reason, error)) => return self.refuse(request, reason, StatusCode::FORBIDDEN, error),
            },
        };
        let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
            guard::preflight(&request)
        } else if for_e2b {
            match self.e2b_gate.admit() {
                Ok(_place) => self.e2b.serve(request).await,
                Err(error) => {
                    self.service.metrics.refused("limit");
                    let body = axum::Json(json!({ "code": 429, "message": error.message }));
                    (StatusCode::TOO_MANY_REQUESTS, body).into_response()
                }
            }
        } else {
            self.answer_own(request).await
        };
        guard::share_with(origin, &mut response);
        response
    }

    async fn answer_own(&self, request: Request) -> Response {
        let path = request.uri().path();
        if let Some(response) =
            public(path).filter(|_| matches!(*request.method(), Method::GET | Method::HEAD))
        {
            return response;
        }
        if let Err(error) = self.guard.token(&request) {
            return self.refuse(request, "token", StatusCode::UNAUTHORIZED, error);
        }
        let Ok(response) = if path.trim_end_matches('/') == "/mcp" {
            let limits = self.service.limits;
            if calls::length(&request) > limits.request.0 {
                return self.refuse(
                    request,
                    "size",
                    StatusCode::PAYLOAD_TOO_LARGE,
                    limits.request_too_large(),
                );
            }
            let _place = match self.service.gate.admit() {
                Ok(place) => place,
                Err(error) => return self.refuse(request, "limit", StatusCode::TOO_MANY_REQUESTS, error),
            };
            let request = request.map(|body| http_body_util::Limited::new(body, limits.request_bytes()));
            self.mcp.clone().oneshot(request).await
        } else {
            self.api.clone().oneshot(request).await
        };
        response
    }
}

/// What is the same on every server, and needs no token.
fn public(path: &str) -> Option<Response> {
    let (kind, content) = match path {
        "/health" => ("application/json", r#"{"ok":true}"#),
        "/" => ("text/html; charset=utf-8", include_str!("../../page/index.html")),
        "/page.css" => ("text/css", include_str!("../../page/page.css")),
        "/page.js" => ("text/javascript", include_str!("../../page/page.js")),
        _ => return None,
    };
    Some(([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, PAGE_POLICY)], content).into_response())
}

async fn metrics(State(Api { service, .. }): State<Api>) -> Response {
    match service.client.send(List { all: true, ..List::default() }).await {
        Ok(all) => {
            let text = service.metrics.render(service.gate.running(), &all.sandboxes);
            ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
        }
        Err(error) => failure(error),
    }
}
