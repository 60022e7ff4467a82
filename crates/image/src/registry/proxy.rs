//! Which proxy a request goes through.

use std::net::IpAddr;

use marcot_api::{Code, Error, Result};
use ureq::Proxy;
use ureq::http::Uri;

use super::http::{is_loopback, port};
use crate::Env;
use crate::reference::{address, split_port};

/// The proxy for a URL, by the rules that Go, and so Docker, has for these variables.
pub fn for_url(env: &Env, url: &Uri) -> Result<Option<Proxy>> {
    let first =
        |names: &[&'static str]| names.iter().find_map(|&name| Some((name, env(name)?.into_string().ok()?)));
    let host = url.host().unwrap_or_default().to_ascii_lowercase();
    let exempt = first(&["NO_PROXY", "no_proxy"]).unwrap_or_default().1.to_ascii_lowercase();
    if is_loopback(&host) || exempt.split([',', ' ']).any(|rule| exempts(rule, &host, port(url))) {
        return Ok(None);
    }
    let Some((name, value)) = first(&["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]) else {
        return Ok(None);
    };
    // The value may hold a password, so it is not shown.
    let proxy =
        Proxy::new(value.trim()).ok().filter(|_| !value.trim().to_ascii_lowercase().starts_with("socks"));
    proxy.map(Some).ok_or_else(|| {
        Error::new(Code::Unsupported, format!("{name} is not the URL of an HTTP proxy"))
            .hint("set HTTPS_PROXY to http://HOST:PORT, or name the registry in NO_PROXY")
    })
}

fn exempts(rule: &str, host: &str, port: u16) -> bool {
    if let Some((network, length)) = rule.split_once('/') {
        let bits = |address| match address {
            IpAddr::V4(address) => (32, u128::from(address.to_bits())),
            IpAddr::V6(address) => (128, address.to_bits()),
        };
        return match (address(network).map(bits), address(host).map(bits), length.parse::<u32>()) {
            (Some((width, network)), Some((other, host)), Ok(length))
                if width == other && length <= width =>
            {
                (network ^ host).checked_shr(width - length).unwrap_or(0) == 0
            }
            _ => false,
        };
    }
    let (name, only_port) = split_port(rule);
    let domain = name.trim_start_matches(['*', '.']);
    let within = host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    rule == "*"
        || address(rule).is_some_and(|rule| Some(rule) == address(host))
        || (!domain.is_empty() && within && only_port.is_none_or(|only| only.parse() == Ok(port)))
}
