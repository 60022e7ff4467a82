//! Answers a registry's challenges.

use std::collections::HashMap;

use marcot_api::{Code, Error, Event, Result};
use serde::Deserialize;
use ureq::http::Method;

use super::backoff::Failure;
use super::credentials::{Credentials, DockerConfig};
use super::http::{self, Answer, Body, Call};
use super::{Registry, escape};

/// The schemes and their parameters, with names in lower case, of a `WWW-Authenticate` header.
pub fn challenges(header: &str) -> Vec<(String, HashMap<String, String>)> {
    let mut items = vec![String::new()];
    let (mut quoted, mut escaped) = (false, false);
    for c in header.chars() {
        match c {
            '\\' if quoted && !escaped => {}
            '"' if !escaped => quoted = !quoted,
            ',' if !quoted => items.push(String::new()),
            _ => items.last_mut().into_iter().for_each(|item| item.push(c)),
        }
        escaped = c == '\\' && quoted && !escaped;
    }
    let mut challenges: Vec<(String, HashMap<_, _>)> = Vec::new();
    for item in &items {
        let (words, value) =
            item.split_once('=').map_or((item.as_str(), None), |(words, value)| (words, Some(value)));
        let mut words: Vec<_> = words.split_whitespace().map(str::to_ascii_lowercase).collect();
        let parameter = value.and_then(|value| Some((words.pop()?, value.trim().to_string())));
        challenges.extend(words.pop().map(|scheme| (scheme, HashMap::new())));
        if let Some((_, parameters)) = challenges.last_mut() {
            parameters.extend(parameter);
        }
    }
    challenges
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry<'_> {
    /// The `Authorization` value that answers a 401, if there is one to try.
    pub(super) fn authorize(&self, refusal: &Answer) -> Result<Option<String>, Failure> {
        let headers = refusal.response.headers().get_all("www-authenticate");
        let offered: Vec<_> =
            headers.iter().filter_map(|header| header.to_str().ok()).flat_map(challenges).collect();
        let offer = |wanted: &str| offered.iter().find(|(scheme, _)| scheme == wanted).map(|offer| &offer.1);
        Ok(match (self.credentials(), offer("bearer")) {
            (Some(Credentials::Bearer(token)), _) => Some(format!("Bearer {token}")),
            (credentials, Some(challenge)) => Some(format!("Bearer {}", self.token(challenge, credentials)?)),
            (credentials, None) => offer("basic")
                .and(credentials)
                .and_then(Credentials::basic)
                .map(|pair| format!("Basic {pair}")),
        })
    }

    /// A broken helper or file does not keep anyone from a public image.
    fn credentials(&self) -> Option<&Credentials> {
        if self.images.fence.anonymous {
            return None;
        }
        let look_up = || {
            DockerConfig::read(&self.images.env).and_then(|config| config.get(&self.host)).inspect_err(
                |error| {
                    (self.images.report)(Event::Notice {
                        message: format!("{error}; going on without credentials"),
                    });
                },
            )
        };
        self.credentials.get_or_init(look_up).as_ref().ok()?.as_ref()
    }

    fn token(
        &self,
        challenge: &HashMap<String, String>,
        credentials: Option<&Credentials>,
    ) -> Result<String, Failure> {
        let fault =
            |what: &str| Error::new(Code::Network, format!("the token server of {} {what}", self.host));
        let realm = challenge.get("realm").ok_or_else(|| fault("is not named"))?;
        let asked = challenge.get("scope").into_iter().flat_map(|scopes| scopes.split_whitespace());
        let mut scopes: Vec<&str> = self.scope.iter().map(String::as_str).chain(asked).collect();
        scopes.dedup();
        let service = challenge.get("service").map(|service| ("service", service.as_str()));
        let form = |fields: Vec<(&str, &str)>| {
            let pairs =
                service.into_iter().chain(fields).map(|(key, value)| format!("{key}={}", escape(value)));
            pairs.collect::<Vec<_>>().join("&")
        };
        let answer = if let Some(Credentials::Identity(token)) = credentials {
            let scope = scopes.join(" ");
            let grant = [
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "marcot"),
                ("scope", &scope),
            ];
            let body = form(grant.into());
            let call = Call::new(Method::POST, realm.clone());
            self.http
                .send(&call.body("application/x-www-form-urlencoded", Body::Secret(body.as_bytes())), None)?
        } else {
            let url = super::with_query(realm, &form(scopes.iter().map(|&scope| ("scope", scope)).collect()));
            let (origin, basic) = (http::parse(realm)?, credentials.and_then(Credentials::basic));
            let basic = basic.map(|pair| format!("Basic {pair}"));
            self.http.send(&Call::new(Method::GET, url), basic.as_deref().map(|value| (&origin, value)))?
        };
        // OAuth 2 refuses a grant with 400.
        if answer.status() == 400 {
            return Err(self.unauthorized(&super::detail(answer)).into());
        }
        let reply = serde_json::from_slice::<Token>(&self.body(self.accepted(answer)?)?).ok();
        let token =
            reply.and_then(|reply| reply.token.filter(|token| !token.is_empty()).or(reply.access_token));
        Ok(token.ok_or_else(|| fault("sent no token"))?)
    }

    pub(super) fn unauthorized(&self, detail: &str) -> Error {
        let host = &self.host;
        let (message, hint) = match self.credentials.get() {
            Some(Err(error)) => return error.clone(),
            Some(Ok(Some(_))) if self.scope.is_none() => (
                format!("{host} refused the user name or password{detail}"),
                "check both, and try again".into(),
            ),
            Some(Ok(Some(_))) => (
                format!("{host} refused the credentials, or has no such repository{detail}"),
                format!("check the name, or renew them with `marcot login {host}`"),
            ),
            _ => (
                format!("{host} wants credentials, or has no such repository{detail}"),
                format!("check the name, or run `marcot login {host}`"),
            ),
        };
        Error::new(Code::Unauthorized, message).hint(hint)
    }
}
