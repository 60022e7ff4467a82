//! The API key, the tokens that follow from it, and signed URLs.

use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use hmac::{Hmac, Mac};
use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::E2b;
use crate::failure::{Failure, Result};
use crate::http::{header, query};

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Commands and files.
    Envd,
    /// Ports that are not public.
    Traffic,
}

impl Purpose {
    pub fn header(self) -> &'static str {
        match self {
            Purpose::Envd => "x-access-token",
            Purpose::Traffic => "e2b-traffic-access-token",
        }
    }
}

fn same(a: &str, b: &str) -> bool {
    Sha256::digest(a).ct_eq(&Sha256::digest(b)).into()
}

impl E2b {
    /// Some releases of the SDK want a key that starts with `e2b_`, so that may stand before the token.
    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let (key, token) = (header(headers, "x-api-key").unwrap_or_default(), &self.config.token);
        if !token.is_empty() && (same(key, token) | same(key, &format!("e2b_{token}"))) {
            return Ok(());
        }
        Err(Failure::new(StatusCode::UNAUTHORIZED, "set E2B_API_KEY to the token of this marcot server"))
    }

    /// 64 hexadecimal digits that only the holder of the key can work out.
    pub(crate) fn derive(&self, purpose: &str, from: &str) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(self.config.token.as_bytes()).expect("HMAC takes any key");
        hex::encode(mac.chain_update(format!("{purpose}:{from}")).finalize().into_bytes())
    }

    pub(crate) fn token(&self, id: &str, purpose: Purpose) -> String {
        self.derive(purpose.header(), id)
    }

    pub(crate) fn shows_token(&self, headers: &HeaderMap, id: &str, purpose: Purpose) -> bool {
        header(headers, purpose.header()).is_some_and(|shown| same(shown, &self.token(id, purpose)))
    }

    /// If the URL is signed, a test for whether a sandbox's token signed it.
    pub(crate) fn signature(&self, request: &Request) -> Result<Option<impl Fn(&str) -> bool + use<'_>>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Signed {
            path: String,
            username: String,
            signature: Option<String>,
            signature_expiration: Option<i64>,
        }
        let Signed { path, username, signature, signature_expiration: until } = query(request.uri())?;
        if until.is_some_and(|until| until < Timestamp::now().as_second()) {
            return Err(Failure::new(StatusCode::UNAUTHORIZED, "the URL's signature has expired"));
        }
        let operation = if request.method() == Method::POST { "write" } else { "read" };
        let until = until.map(|until| format!(":{until}")).unwrap_or_default();
        Ok(signature.map(|signature| {
            move |id: &str| {
                let text = format!("{path}:{operation}:{username}:{}{until}", self.token(id, Purpose::Envd));
                same(&signature, &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text))))
            }
        }))
    }
}
