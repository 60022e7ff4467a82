//! `(DOMAIN | *.DOMAIN | IP | CIDR | host)[:PORTS][/tcp|/udp]`, and the presets.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use marcot_api::{Error, Result, Transport};
use marcot_protocol::net::HOST_NAME;

use crate::config::{parse_ip, split_transport, transport_suffix};

const PRESETS: [(&str, &str); 7] = [
    ("@apk", "dl-cdn.alpinelinux.org:80,443"),
    (
        "@apt",
        "deb.debian.org:80,443 security.debian.org:80,443 archive.ubuntu.com:80,443 \
         *.archive.ubuntu.com:80,443 security.ubuntu.com:80,443 ports.ubuntu.com:80,443",
    ),
    ("@crates", "crates.io:443 index.crates.io:443 static.crates.io:443"),
    (
        "@github",
        "github.com:22,80,443 api.github.com:443 codeload.github.com:443 uploads.github.com:443 \
         *.githubusercontent.com:443",
    ),
    ("@go", "proxy.golang.org:443 sum.golang.org:443"),
    ("@npm", "registry.npmjs.org:443 registry.yarnpkg.com:443"),
    ("@pypi", "pypi.org:443 files.pythonhosted.org:443"),
];

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Domain(String),
    /// Every name that ends in this, which starts with a dot.
    Below(String),
    Range(IpNet),
    Host,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// As the user wrote it.
    pub text: String,
    pub subject: Subject,
    /// Empty for all.
    pub ports: Vec<RangeInclusive<u16>>,
    pub transport: Option<Transport>,
}

/// A domain name in lower case and without a final dot, if it is one. What could be read as an address is not.
pub fn domain(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    let last = name.rsplit('.').next()?;
    let is_number = match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|c| c.is_ascii_hexdigit()),
        None => last.bytes().all(|c| c.is_ascii_digit()),
    };
    (name.len() <= 253 && name.split('.').all(is_label) && !is_number).then_some(name)
}

fn range(text: &str) -> Option<IpNet> {
    parse_ip(text).map(IpNet::from).or_else(|| text.replace(['[', ']'], "").parse().ok())
}

fn subject(text: &str) -> Result<Subject, String> {
    if let Some(range) = range(text) {
        return match range.addr() {
            IpAddr::V6(it) if it.to_ipv4_mapped().is_some() => Err("write an IPv4 address as such".into()),
            _ if range != range.trunc() => Err(format!("write {} or {}", range.trunc(), range.addr())),
            _ => Ok(Subject::Range(range)),
        };
    }
    match (text.strip_prefix("*.").and_then(domain), domain(text)) {
        (Some(parent), _) => Ok(Subject::Below(format!(".{parent}"))),
        (_, Some(name)) if name == "host" || name == HOST_NAME => Ok(Subject::Host),
        (_, Some(name)) => Ok(Subject::Domain(name)),
        _ if !text.is_ascii() => Err("write an international name in its xn-- form".into()),
        _ if text == "*" => {
            Err("`--net public` allows the internet; 0.0.0.0/0 and ::/0 are every address".into())
        }
        _ if text.contains('*') => {
            Err("a * can only stand for the front of a name, as in *.example.com".into())
        }
        _ => {
            Err("write (DOMAIN | *.DOMAIN | IP | CIDR | host)[:PORTS][/tcp|/udp], such as example.com:443, \
                  10.1.0.0/16 or [2001:db8::1]:53/udp"
                .into())
        }
    }
}

fn ports(text: &str) -> Option<Vec<RangeInclusive<u16>>> {
    let span = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|span| *span.start() > 0 && !span.is_empty())
    };
    text.split(',').map(span).collect()
}

impl Rule {
    /// One rule, or those of a preset.
    pub fn parse(text: &str) -> Result<Vec<Rule>> {
        let bad = |hint: String| Error::invalid(format!("`{text}` is not a network rule")).hint(hint);
        let parts = match PRESETS.iter().find(|(name, _)| *name == text) {
            Some((_, rules)) => rules.split(' ').collect(),
            None if text.starts_with('@') => {
                return Err(bad(format!("the presets are {}", PRESETS.map(|(name, _)| name).join(", "))));
            }
            None if text.contains("://") => {
                return Err(bad("name a host, not a URL: example.com:443".into()));
            }
            None => vec![text],
        };
        let one = |part| {
            let (rest, transport) = split_transport(part);
            let split = rest.rsplit_once(':').filter(|_| range(rest).is_none());
            let subject = subject(split.map_or(rest, |(subject, _)| subject))?;
            let ports = split.map_or(Some(Vec::new()), |(_, list)| ports(list));
            let ports = ports.ok_or("ports go from 1 to 65535, and read as 443, 80,443 or 8000-8100")?;
            Ok(Rule { text: text.into(), subject, ports, transport })
        };
        parts.into_iter().map(|part| one(part).map_err(bad)).collect()
    }

    pub fn is_preset(&self) -> bool {
        self.text.starts_with('@')
    }

    pub fn has_name(&self, name: &str) -> bool {
        match &self.subject {
            Subject::Domain(domain) => name == domain,
            Subject::Below(parent) => name.ends_with(parent),
            Subject::Range(_) | Subject::Host => false,
        }
    }

    pub fn range(&self) -> Option<IpNet> {
        if let Subject::Range(range) = self.subject { Some(range) } else { None }
    }

    pub fn has_port(&self, port: u16, transport: Transport) -> bool {
        self.transport.is_none_or(|it| it == transport)
            && (self.ports.is_empty() || self.ports.iter().any(|span| span.contains(&port)))
    }
}

/// The rule for one port of a name, an address or the host.
pub fn narrowest(subject: &str, port: u16, transport: Transport) -> String {
    let udp = transport_suffix(transport);
    if subject.contains(':') { format!("[{subject}]:{port}{udp}") } else { format!("{subject}:{port}{udp}") }
}
