//! What a gateway is told, and how people write it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use marcot_api::{Error, Result, Size, Transport};

use crate::{Interceptor, Membership, Policy, Proxy};

/// How many connections may be open at once, unless the sandbox says otherwise. Each takes a descriptor.
pub const MAX_CONNECTIONS: u32 = 4096;

#[derive(Clone, Default)]
pub struct Config {
    pub policy: Policy,
    /// The resolvers to ask. With none, the host's /etc/hosts and /etc/resolv.conf are read at each lookup.
    pub dns: Vec<SocketAddr>,
    pub proxy: Option<Proxy>,
    /// TCP connections and UDP flows, in and out. Default: [`MAX_CONNECTIONS`].
    pub max_connections: Option<u32>,
    /// Bytes a second in each direction, for all connections together.
    pub bandwidth: Option<Size>,
    pub services: Vec<Service>,
    pub network: Option<Membership>,
    pub interceptor: Option<Arc<dyn Interceptor>>,
}

/// Something that marcot offers the guest over TCP, whatever the policy. All services have the address
/// `SERVICES`, so no two may have the same port.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// In lower case, such as `model.marcot.internal`.
    pub name: String,
    pub port: u16,
    pub endpoint: Endpoint,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    Tcp(SocketAddr),
    /// The path may be of any length.
    Unix(PathBuf),
}

/// `[ADDR:]HOST_PORT:GUEST_PORT[/tcp|/udp]`, or a guest's port alone, for which a free one is picked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortSpec {
    pub host: SocketAddr,
    pub guest: u16,
    pub transport: Transport,
}

/// Splits `/tcp` or `/udp` from the end.
pub(crate) fn split_transport(text: &str) -> (&str, Option<Transport>) {
    match text.rsplit_once('/') {
        Some((rest, "tcp")) => (rest, Some(Transport::Tcp)),
        Some((rest, "udp")) => (rest, Some(Transport::Udp)),
        _ => (text, None),
    }
}

/// What stands at the end of a port or a rule. TCP goes without saying.
pub(crate) fn transport_suffix(transport: Transport) -> &'static str {
    if transport == Transport::Udp { "/udp" } else { "" }
}

/// An address, which may stand in brackets.
pub(crate) fn parse_ip(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text).parse().ok()
}

impl FromStr for PortSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<PortSpec> {
        let parse = || {
            let (rest, transport) = split_transport(text);
            let mut parts = rest.rsplitn(3, ':');
            let guest = parts.next()?.parse().ok().filter(|port| *port != 0)?;
            let port = parts.next().filter(|it| !it.is_empty()).map_or(Some(0), |it| it.parse().ok())?;
            let address = parts.next().map_or(Some(Ipv4Addr::LOCALHOST.into()), parse_ip)?;
            Some(PortSpec {
                host: (address, port).into(),
                guest,
                transport: transport.unwrap_or(Transport::Tcp),
            })
        };
        parse().ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a port to publish"))
                .hint("write [ADDR:]HOST_PORT:GUEST_PORT[/udp], such as 8080:80, 0:80 or 0.0.0.0:5353:53/udp")
        })
    }
}

impl fmt::Display for PortSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}{}", self.host, self.guest, transport_suffix(self.transport))
    }
}

/// Reads `ADDR[:PORT]`.
pub fn parse_dns(text: &str) -> Result<SocketAddr> {
    let address = parse_ip(text).map(|ip| SocketAddr::new(ip, 53)).or_else(|| text.parse().ok());
    address.filter(|it| it.port() != 0 && !it.ip().is_unspecified()).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not a resolver's address"))
            .hint("write ADDR[:PORT], such as 192.0.2.53, 127.0.0.1:5353 or [2001:db8::53]:53")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_read_in_every_spelling() {
        for (text, whole) in [
            ("8080:80", "127.0.0.1:8080:80"),
            ("80", "127.0.0.1:0:80"),
            ("0:53/udp", "127.0.0.1:0:53/udp"),
            ("0.0.0.0::80/tcp", "0.0.0.0:0:80"),
            ("[::1]:1:2", "[::1]:1:2"),
        ] {
            assert_eq!(text.parse::<PortSpec>().unwrap().to_string(), whole);
            assert_eq!(whole.parse::<PortSpec>(), text.parse());
        }
        for text in ["", "80:", "80:0", "70000:80", "localhost:1:2", "1:2/sctp", "1-2:1-2", "127.0.0.1:80"] {
            assert!(text.parse::<PortSpec>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_resolver_has_port_53_unless_told() {
        for (text, whole) in [("192.0.2.1", "192.0.2.1:53"), ("::1", "[::1]:53"), ("[::1]:54", "[::1]:54")] {
            assert_eq!(parse_dns(text).unwrap().to_string(), whole);
        }
        assert!(["", "dns.example", "192.0.2.1:0", "0.0.0.0"].iter().all(|text| parse_dns(text).is_err()));
    }
}
