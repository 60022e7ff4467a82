//! Who may ask: the token, and against pages in a browser, `Host` and `Origin`.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::*;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use marcot::api::{Code, Error, Result};
use percent_encoding::percent_decode_str;
use subtle::ConstantTimeEq;

use crate::Config;

pub struct Guard {
    token: String,
    /// Each is a name, `*.NAME` or `*`.
    hosts: Vec<String>,
    origins: Vec<String>,
}

pub fn header(request: &Request, name: impl AsHeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}

pub fn given_token(request: &Request) -> Option<Vec<u8>> {
    let bearer = header(request, AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim().into());
    // A browser can put no other header on a WebSocket.
    let offered = header(request, SEC_WEBSOCKET_PROTOCOL).unwrap_or_default().split(',');
    let offered = offered.filter_map(|it| it.trim().strip_prefix("token."));
    bearer.or(offered.map(|it| percent_decode_str(it).collect()).next())
}

fn authority(request: &Request) -> &str {
    request.uri().authority().map(|it| it.as_str()).or(header(request, HOST)).unwrap_or_default()
}

fn without_port(authority: &str) -> String {
    let host = authority.rsplit_once(':').filter(|(_, port)| port.bytes().all(|it| it.is_ascii_digit()));
    host.map_or(authority, |it| it.0).trim_end_matches('.').to_ascii_lowercase()
}

impl Guard {
    pub fn new(config: &Config, token: String) -> Guard {
        let domains = config.domain.iter().map(|it| without_port(it)).chain(["localhost".into()]);
        let hosts = domains.flat_map(|name| [format!("*.{name}"), name]);
        // The name that it was told to listen on is one that the operator means it to have.
        let hosts =
            hosts.chain(config.hosts.iter().chain(&config.listen).map(|it| without_port(it))).collect();
        let origins = config.origins.iter().map(|it| it.trim_end_matches('/').to_ascii_lowercase()).collect();
        Guard { token, hosts, origins }
    }

    /// An address is always fine, since no other site can make one its own name.
    fn knows(&self, host: &str) -> bool {
        let matches =
            |known: &String| known.strip_prefix('*').map_or(host == known, |end| host.ends_with(end));
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || self.hosts.iter().any(matches)
    }

    /// The other site that it comes from, if it does and may. A refusal names the header at fault.
    pub fn source(&self, request: &Request) -> Result<Option<HeaderValue>, (&'static str, Error)> {
        let refusal = |header, value: &str| {
            let error = Error::new(
                Code::PermissionDenied,
                format!("this server does not allow the {header} `{value}`"),
            );
            Err((
                header,
                error.hint(format!("its operator can allow it with `marcot serve --allow-{header}`")),
            ))
        };
        let authority = authority(request);
        if !self.knows(&without_port(authority)) {
            return refusal("host", authority);
        }
        let Some(origin) = header(request, ORIGIN).map(str::to_ascii_lowercase) else { return Ok(None) };
        match origin.split_once("://") {
            Some(("http" | "https", site)) if site.eq_ignore_ascii_case(authority) => Ok(None),
            _ if self.origins.contains(&origin) => Ok(request.headers().get(ORIGIN).cloned()),
            _ => refusal("origin", &origin),
        }
    }

    pub fn token(&self, request: &Request) -> Result<()> {
        let problem = match given_token(request) {
            Some(given) if given.ct_eq(self.token.as_bytes()).into() => return Ok(()),
            Some(_) => "the token is wrong",
            None => "the request has no token",
        };
        Err(Error::new(Code::Unauthorized, problem).hint(
            "give the server's MARCOT_TOKEN, or the content of its $MARCOT_HOME/token, in MARCOT_TOKEN or as \
             `Authorization: Bearer TOKEN`",
        ))
    }
}

pub fn preflight(request: &Request) -> Response {
    let echo = [
        (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
        (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
    ];
    let echo = echo
        .into_iter()
        .filter_map(|(asked, allowed)| Some((allowed, request.headers().get(asked)?.clone())));
    (StatusCode::NO_CONTENT, echo.collect::<HeaderMap>()).into_response()
}

pub fn share_with(origin: Option<HeaderValue>, response: &mut Response) {
    if let Some(origin) = origin {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        response.headers_mut().append(VARY, ORIGIN.into());
    }
}
