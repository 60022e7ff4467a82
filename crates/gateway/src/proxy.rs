//! An HTTP proxy between the host and the internet.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use marcot_api::{Error, Result, Transport};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::config::parse_ip;
use crate::inspect::Request;
use crate::rule::{Rule, domain};

/// It prints without its credentials.
#[derive(Clone, PartialEq)]
pub struct Proxy(Arc<Settings>);

#[derive(PartialEq)]
struct Settings {
    /// `HOST:PORT`.
    address: String,
    /// A whole header line, or nothing.
    authorization: String,
    exceptions: Vec<Rule>,
}

/// The address that a guest is given for a name that only the proxy can resolve.
pub(crate) fn made_up(number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    Ipv4Addr::new(198, 19, high, low).into()
}

pub(crate) fn is_made_up(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(it) if it.octets()[..2] == [198, 19])
}

/// Reads NO_PROXY as curl does: a name stands for those below it too, and what makes no sense is passed over.
fn exceptions(no_proxy: &str) -> Vec<Rule> {
    let rules = |entry: &str| match entry.trim_start_matches('*').trim_start_matches('.') {
        "" if entry == "*" => vec!["0.0.0.0/0".into(), "::/0".into()],
        bare => vec![bare.into(), format!("*.{bare}")],
    };
    no_proxy.split([',', ' ']).flat_map(rules).filter_map(|rule| Rule::parse(&rule).ok()).flatten().collect()
}

impl Proxy {
    /// `url` is `[http://][USER:PASSWORD@]HOST[:PORT]`, and `no_proxy` is a list as in NO_PROXY.
    pub fn new(url: &str, no_proxy: &str) -> Result<Proxy> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (credentials, place) =
            rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
        let place = place.trim_end_matches('/');
        let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, "80"));
        let is_host =
            domain(host).is_some() || parse_ip(host).is_some_and(|it| it.is_ipv4() != host.starts_with('['));
        if !scheme.eq_ignore_ascii_case("http") || !is_host || !port.parse::<u16>().is_ok_and(|port| port > 0)
        {
            return Err(Error::invalid(format!("`{scheme}://{place}` is not an HTTP proxy"))
                .hint("write http://[USER:PASSWORD@]HOST:PORT; https and socks proxies are not supported"));
        }
        let authorization = credentials.map(|credentials| {
            let colon = if credentials.contains(':') { "" } else { ":" };
            let decoded: Vec<u8> = percent_decode_str(credentials).chain(colon.bytes()).collect();
            format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(decoded))
        });
        let (address, authorization) = (format!("{host}:{port}"), authorization.unwrap_or_default());
        Ok(Proxy(Arc::new(Settings { address, authorization, exceptions: exceptions(no_proxy) })))
    }

    /// The proxy that `https_proxy`, `http_proxy` or `all_proxy` names, with `no_proxy`, in either case.
    pub fn from_env(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
        let get = |name: &str| {
            [name.into(), name.to_uppercase()]
                .into_iter()
                .find_map(|it| Some((variable(&it).filter(|it| !it.is_empty())?, it)))
        };
        let Some((url, name)) = ["https_proxy", "http_proxy", "all_proxy"].into_iter().find_map(get) else {
            return Ok(None);
        };
        Proxy::new(&url, &get("no_proxy").unwrap_or_default().0)
            .map(Some)
            .map_err(|error| error.context(name))
    }

    /// Whether a connection goes through it. With port 0, whether any might.
    pub(crate) fn is_for(&self, name: Option<&str>, address: Option<IpAddr>, port: u16) -> bool {
        !self.0.exceptions.iter().filter(|rule| rule.has_port(port, Transport::Tcp)).any(|rule| {
            name.is_some_and(|name| rule.has_name(name))
                || rule
                    .range()
                    .is_some_and(|range| address.map_or(range.prefix_len() == 0, |it| range.contains(&it)))
        })
    }

    /// Says also whether the stream is a tunnel. Many proxies open none to port 80, and want its requests
    /// as [`Proxy::forwarded`] writes them.
    pub(crate) async fn connect(&self, host: &str, port: u16) -> io::Result<(TcpStream, bool)> {
        let Settings { address, authorization, .. } = &*self.0;
        let failed = |why: &dyn fmt::Display| io::Error::other(format!("the proxy {address}: {why}"));
        let ask = async {
            let mut stream = TcpStream::connect(address).await?;
            let request =
                format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n{authorization}\r\n");
            stream.write_all(request.as_bytes()).await?;
            // Byte by byte, since what follows is the server's.
            let mut head = Vec::new();
            while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < 16 << 10 {
                head.push(stream.read_u8().await?);
            }
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut response = httparse::Response::new(&mut headers);
            let is_whole = response.parse(&head).is_ok_and(|status| status.is_complete());
            Ok::<_, io::Error>((stream, response.code.filter(|_| is_whole)))
        };
        match ask.await.map_err(|error| failed(&error))? {
            (stream, Some(200..300)) => Ok((stream, true)),
            (_, Some(400 | 403 | 405 | 501)) if port == 80 => Ok((TcpStream::connect(address).await?, false)),
            (_, Some(407)) => Err(failed(&"it wants other credentials (407)")),
            (_, Some(status)) => Err(failed(&format!("it answered {status}"))),
            (_, None) => Err(failed(&"it does not speak HTTP")),
        }
    }

    /// The head of a request for port 80 of `host`, as a proxy wants it.
    pub(crate) fn forwarded(&self, host: &str, request: &Request, head: &[u8]) -> Option<Vec<u8>> {
        let Request { method, target, .. } = request;
        let head = head.trim_ascii_start();
        let (line, headers) = head.split_at(head.iter().position(|&c| c == b'\n')? + 1);
        let version = str::from_utf8(line.trim_ascii_end().rsplit(|&c| c == b' ').next()?).ok()?;
        let line = format!("{method} http://{host}{target} {version}\r\n{}", self.0.authorization);
        target.starts_with('/').then(|| [line.as_bytes(), headers].concat())
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.0.address)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_reads_in_every_spelling_and_never_shows_its_password() {
        for (url, shown) in [
            ("proxy.example:3128", "http://proxy.example:3128"),
            ("HTTP://me:p%40ss@192.0.2.1/", "http://192.0.2.1:80"),
            ("http://[::1]:8080", "http://[::1]:8080"),
        ] {
            assert_eq!(format!("{:?}", Proxy::new(url, "").unwrap()), shown);
        }
        assert_eq!(
            Proxy::new("me:p%40ss@a", "").unwrap().0.authorization,
            "Proxy-Authorization: Basic bWU6cEBzcw==\r\n"
        );
        for url in
            ["", "socks5://me:secret@a:1", "https://a", "http://a:0", "http://me:secret@a:b", "http://a/b"]
        {
            assert!(!Proxy::new(url, "").unwrap_err().message.contains("secret"));
        }
    }

    #[test]
    fn no_proxy_takes_names_ranges_ports_and_a_star() {
        let proxy =
            Proxy::new("a:1", "localhost, .corp.example,*.lab.example,10.0.0.0/8,b.example:22,<local>")
                .unwrap();
        for name in ["corp.example", "x.corp.example", "x.lab.example"] {
            assert!(!proxy.is_for(Some(name), None, 443), "{name}");
        }
        assert!(proxy.is_for(Some("notcorp.example"), "192.0.2.1".parse().ok(), 443));
        assert!(!proxy.is_for(Some("c.example"), "10.1.2.3".parse().ok(), 443));
        assert!(proxy.is_for(Some("b.example"), None, 443) && !proxy.is_for(Some("b.example"), None, 22));
        assert!(!Proxy::new("a:1", "*").unwrap().is_for(Some("c.example"), None, 0));
    }
}
