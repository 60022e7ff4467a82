//! Puts values into a request's headers, and takes them out of a reply's.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, HOST, SEC_WEBSOCKET_EXTENSIONS, TE, UPGRADE};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::scrub::Patterns;
use crate::{Resolved, placeholder};

/// Of one placeholder in one header, which bounds how far a guest can make a request grow.
const MAX_USES: usize = 8;

/// Whether the request names a host, and none but `host`. Behind one address there may be many owners.
pub(crate) fn is_for(request: &Parts, host: &str) -> bool {
    let in_headers =
        request.headers.get_all(HOST).iter().map(|value| Authority::try_from(value.as_bytes()).ok());
    let named: Vec<_> = in_headers.chain(request.uri.authority().cloned().map(Some)).collect();
    let agrees = |named: &Authority| {
        let name = named.host().trim_end_matches('.');
        name.eq_ignore_ascii_case(host) && !named.as_str().contains('@')
    };
    !named.is_empty() && named.iter().all(|named| named.as_ref().is_some_and(agrees))
}

/// The items of a header that is a list, in lower case.
pub(crate) fn items(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values = headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    let list = values.collect::<Vec<_>>().join(",").to_ascii_lowercase();
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
}

/// Asks the server for nothing that could not be searched for a value.
pub(crate) fn ask_for_the_readable(headers: &mut HeaderMap) {
    let takes_gzip = items(headers, ACCEPT_ENCODING).iter().any(|item| item.starts_with("gzip"));
    // Some clients sign this header, so it changes only if it must.
    if items(headers, ACCEPT_ENCODING).iter().any(|item| !["gzip", "deflate", "identity"].contains(&&**item))
    {
        headers
            .insert(ACCEPT_ENCODING, HeaderValue::from_static(if takes_gzip { "gzip" } else { "identity" }));
    }
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    headers.remove("grpc-accept-encoding");
    for (name, only) in [(UPGRADE, "websocket"), (TE, "trailers")] {
        if items(headers, name.clone()) != [only] {
            headers.remove(name);
        }
    }
}

/// Replaces each placeholder by its value, and returns the names of those that it found. `patterns` learns how
/// to turn Basic credentials back into what the guest sent.
pub(crate) fn fill(
    headers: &mut HeaderMap,
    secrets: &[Resolved],
    patterns: &mut Arc<Patterns>,
) -> Vec<String> {
    let placeholders: Vec<_> = secrets.iter().map(|it| placeholder(&it.secret.name)).collect();
    let mut used = Vec::new();
    let mut replace = |text: &[u8]| {
        let mut filled: Option<Vec<u8>> = None;
        for (resolved, placeholder) in secrets.iter().zip(&placeholders) {
            let (text, mut output, mut copied) = (filled.as_deref().unwrap_or(text), Vec::new(), 0);
            for at in memchr::memmem::find_iter(text, placeholder).take(MAX_USES) {
                output.extend([&text[copied..at], resolved.expose()].concat());
                copied = at + placeholder.len();
            }
            if copied > 0 {
                filled = Some([&output, &text[copied..]].concat());
                used.push(resolved.secret.name.clone());
            }
        }
        filled
    };
    for (name, value) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
        let basic =
            value.as_bytes().split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
        let filled = basic.filter(|_| name == AUTHORIZATION).and_then(|(scheme, sent)| {
            let real = BASE64_STANDARD.encode(replace(&BASE64_STANDARD.decode(sent.trim_ascii()).ok()?)?);
            Arc::make_mut(patterns).add(real.as_bytes(), |byte| byte, sent.trim_ascii().into());
            Some([scheme, real.as_bytes()].concat())
        });
        if let Some(Ok(filled)) = filled.or_else(|| replace(value.as_bytes())).map(HeaderValue::try_from) {
            *value = filled;
            value.set_sensitive(true);
        }
    }
    used.sort();
    used.dedup();
    used
}

pub(crate) fn scrub(headers: &mut HeaderMap, patterns: &Patterns) {
    for value in headers.values_mut() {
        let scrubbed = patterns.scrub(value.as_bytes());
        if scrubbed != value.as_bytes() {
            *value = HeaderValue::try_from(scrubbed).unwrap_or(HeaderValue::from_static(""));
        }
    }
}
