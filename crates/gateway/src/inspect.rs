//! Finds the names in what a guest sends: TLS's SNI, and the `Host` of every request of plain HTTP.
//!
//! It changes no byte. Where a server might read something else than we do, the name counts as hidden.

use httparse::{EMPTY_HEADER, Header, Status};
use rustls::server::Acceptor;

use crate::policy::Claim;

const LONGEST_HEAD: usize = 64 << 10;

/// What the pending bytes begin with.
#[derive(Debug, PartialEq)]
pub enum Seen {
    /// Too few to tell.
    Nothing,
    /// So many that belong to what was seen before.
    More(usize),
    /// All are a line that has not ended. Some protocols wait for an answer to that, and no HTTP server acts on it.
    Unfinished,
    /// The connection is TLS.
    Tls(Claim),
    Request(Request),
    /// The rest of the connection is something else.
    Other(Claim),
}

#[derive(Debug, PartialEq)]
pub struct Request {
    pub claim: Claim,
    pub method: String,
    pub target: String,
    /// How many of the pending bytes its head takes.
    pub length: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Any protocol may begin.
    Start,
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    Trailers,
    Opaque,
}

pub struct Inspector {
    state: State,
    /// Servers at this port speak only TLS or HTTP.
    is_web: bool,
    /// What was passed on as unfinished.
    line: Vec<u8>,
    is_upgrading: bool,
}

/// The name in `NAME[:PORT]`.
fn claim(authority: &[u8]) -> Claim {
    let text = String::from_utf8_lossy(authority).to_ascii_lowercase();
    let host =
        text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(&*text, |it| it.0);
    let is_plain = host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.:[]".contains(&c));
    match host.strip_suffix('.').unwrap_or(host) {
        name if is_plain && (1..=253).contains(&name.len()) => Claim::Name(name.into()),
        _ => Claim::Hidden,
    }
}

fn may_begin_method(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte)
}

/// `None` until the hello is whole.
fn server_name(mut bytes: &[u8]) -> Option<Claim> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => {}
            Ok(Ok(Some(hello))) => {
                return Some(
                    hello.client_hello().server_name().map_or(Claim::Hidden, |name| claim(name.as_bytes())),
                );
            }
            _ => return Some(Claim::Hidden),
        }
    }
    None
}

fn values<'a>(headers: &[Header<'a>], name: &str) -> Vec<&'a [u8]> {
    headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value.trim_ascii()).collect()
}

/// What follows a head. `None` if servers could disagree on it.
fn framing(request: &httparse::Request) -> Option<State> {
    match (&values(request.headers, "content-length")[..], &values(request.headers, "transfer-encoding")[..])
    {
        ([], []) => Some(State::Head),
        ([length], []) if length.iter().all(u8::is_ascii_digit) => {
            match str::from_utf8(length).ok()?.parse().ok()? {
                0 => Some(State::Head),
                length => Some(State::Body(length)),
            }
        }
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1) => {
            Some(State::ChunkSize)
        }
        _ => None,
    }
}

fn host(request: &httparse::Request, target: &str) -> Claim {
    let [host] = values(request.headers, "host")[..] else { return Claim::Hidden };
    let authority =
        target.split_once("://").map_or(target, |(_, rest)| rest.split(['/', '?']).next().unwrap_or(rest));
    let agrees = target.starts_with('/') || target == "*" || claim(authority.as_bytes()) == claim(host);
    if agrees { claim(host) } else { Claim::Hidden }
}

impl Inspector {
    pub fn new(port: u16) -> Inspector {
        Inspector {
            state: State::Start,
            is_web: [80, 443].contains(&port),
            line: Vec::new(),
            is_upgrading: false,
        }
    }

    /// Takes note of bytes from the server, which may agree to change the protocol.
    pub fn replied(&mut self, bytes: &[u8]) {
        if std::mem::take(&mut self.is_upgrading)
            && self.state == State::Head
            && bytes.starts_with(b"HTTP/1.1 101")
        {
            (self.state, self.is_web) = (State::Start, false);
        }
    }

    /// Looks at bytes, of which there is at least one. Those that it has accounted for must not be shown again.
    pub fn look(&mut self, pending: &[u8], is_last: bool) -> Seen {
        let seen = match self.state {
            State::Opaque => Seen::More(pending.len()),
            State::Start => self.start(pending),
            State::Head => self.head(pending),
            State::Body(left) => self.skip(pending, left, State::Body, State::Head),
            State::Chunk(0) => match pending {
                [b'\r'] => Seen::Nothing,
                [b'\r', b'\n', ..] => self.pass(2, State::ChunkSize),
                _ => Seen::Other(Claim::Hidden),
            },
            State::Chunk(left) => self.skip(pending, left, State::Chunk, State::Chunk(0)),
            State::ChunkSize => match httparse::parse_chunk_size(pending) {
                Ok(Status::Partial) => Seen::Nothing,
                Ok(Status::Complete((length, size))) if !pending[..length - 1].contains(&b'\n') => {
                    self.pass(length, if size == 0 { State::Trailers } else { State::Chunk(size) })
                }
                _ => Seen::Other(Claim::Hidden),
            },
            State::Trailers => match httparse::parse_headers(pending, &mut [EMPTY_HEADER; 64]) {
                Ok(Status::Partial) => Seen::Nothing,
                Ok(Status::Complete((length, _))) => self.pass(length, State::Head),
                Err(_) => Seen::Other(Claim::Hidden),
            },
        };
        let is_stuck = seen == Seen::Nothing && (is_last || pending.len() > LONGEST_HEAD);
        let seen = if is_stuck { Seen::Other(Claim::Hidden) } else { seen };
        if matches!(seen, Seen::Tls(_) | Seen::Other(_)) {
            (self.state, self.line) = (State::Opaque, Vec::new());
        }
        seen
    }

    fn pass(&mut self, count: usize, next: State) -> Seen {
        self.state = next;
        Seen::More(count)
    }

    fn skip(&mut self, pending: &[u8], left: u64, within: fn(u64) -> State, after: State) -> Seen {
        let count = pending.len().min(usize::try_from(left).unwrap_or(usize::MAX));
        self.pass(count, Some(left - count as u64).filter(|left| *left > 0).map_or(after, within))
    }

    fn start(&mut self, pending: &[u8]) -> Seen {
        match pending {
            [0x14..=0x18] if self.line.is_empty() => return Seen::Nothing,
            [0x14..=0x18, 3, ..] if self.line.is_empty() => {
                return server_name(pending).map_or(Seen::Nothing, Seen::Tls);
            }
            _ => {}
        }
        let so_far = [&self.line, &pending[..pending.len().min(LONGEST_HEAD)]].concat();
        let text = so_far.trim_ascii_start();
        let end = text.iter().position(|&c| c == b'\n' || c == 0);
        if end.is_none() && text.first().is_none_or(may_begin_method) && so_far.len() < LONGEST_HEAD {
            self.line = so_far;
            return Seen::Unfinished;
        }
        let line = &text[..end.unwrap_or(text.len())];
        if line.windows(7).any(|it| it.eq_ignore_ascii_case(b"HTTP/1.")) {
            self.head(pending)
        } else if self.is_web && !line.starts_with(b"SSH-2.0-") {
            Seen::Other(Claim::Hidden)
        } else {
            Seen::Other(Claim::Nameless)
        }
    }

    fn head(&mut self, pending: &[u8]) -> Seen {
        // Some clients end a body with a line break that it does not count.
        if self.state == State::Head && matches!(pending[0], b'\r' | b'\n') {
            return Seen::More(1);
        }
        let joined = (!self.line.is_empty()).then(|| [&self.line, pending].concat());
        let mut headers = [EMPTY_HEADER; 256];
        let mut request = httparse::Request::new(&mut headers);
        let length = match request.parse(joined.as_deref().unwrap_or(pending)) {
            Ok(Status::Complete(length)) => length.saturating_sub(std::mem::take(&mut self.line).len()),
            Ok(Status::Partial) => return Seen::Nothing,
            Err(_) => return Seen::Other(Claim::Hidden),
        };
        let (Some(next), Some(method), Some(target)) = (framing(&request), request.method, request.path)
        else {
            return Seen::Other(Claim::Hidden);
        };
        self.state = next;
        self.is_upgrading = !values(request.headers, "upgrade").is_empty();
        Seen::Request(Request {
            claim: host(&request, target),
            method: method.into(),
            target: target.into(),
            length,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn name(name: &str) -> Claim {
        Claim::Name(name.into())
    }

    /// The claims in a stream that arrives in pieces of this size.
    fn claims_by(port: u16, stream: &[u8], piece: usize) -> Vec<Claim> {
        let (mut inspector, mut claims, mut at) = (Inspector::new(port), Vec::new(), 0);
        for end in (piece..stream.len()).step_by(piece).chain([stream.len()]) {
            while at < end {
                at += match inspector.look(&stream[at..end], end == stream.len()) {
                    Seen::Nothing => break,
                    Seen::More(count) => count,
                    Seen::Unfinished => end - at,
                    Seen::Tls(claim) | Seen::Other(claim) => (claims.push(claim), end - at).1,
                    Seen::Request(request) => (claims.push(request.claim), request.length).1,
                };
            }
        }
        assert_eq!(at, stream.len());
        claims
    }

    #[track_caller]
    fn claims(port: u16, stream: impl AsRef<[u8]>) -> Vec<Claim> {
        let whole = claims_by(port, stream.as_ref(), usize::MAX);
        for piece in [1, 2, 7] {
            assert_eq!(claims_by(port, stream.as_ref(), piece), whole, "in pieces of {piece}");
        }
        whole
    }

    fn hello(server: &str) -> Vec<u8> {
        let config = rustls::ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
        let mut client =
            rustls::ClientConnection::new(Arc::new(config), server.to_string().try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn tls_names_its_server_however_it_is_split() {
        let whole = hello("API.example.com");
        assert_eq!(claims(8443, &whole), [name("api.example.com")]);
        let record =
            |part: &[u8]| [&whole[..3], &u16::try_from(part.len()).unwrap().to_be_bytes(), part].concat();
        assert_eq!(
            claims(443, whole[5..].chunks(50).flat_map(record).collect::<Vec<_>>()),
            [name("api.example.com")]
        );
        for hidden in [&hello("192.0.2.1"), &whole[..100], b"\x15\x03\x03\x00\x02\x01\x00"] {
            assert_eq!(claims(8443, hidden), [Claim::Hidden]);
        }
    }

    #[test]
    fn every_request_of_a_connection_is_found_and_no_body_is_taken_for_one() {
        let inner = "GET / HTTP/1.1\r\nHost: inner\r\n\r\n";
        let stream = format!(
            "\r\nPOST /a HTTP/1.1\r\nhOST: A.example.:80\r\nContent-Length: 31\r\n\r\n{inner}\r\n\
             PUT http://b/x HTTP/1.1\r\nHost: b\r\nTransfer-Encoding: chunked\r\n\r\n1f;x=y\r\n{inner}\r\n0\r\nSum: 1\r\n\r\n\
             GET / HTTP/1.0\nHost: [::1]:80\n\n"
        );
        assert_eq!(claims(8080, stream), [name("a.example"), name("b"), name("[::1]")]);
    }

    #[test]
    fn a_request_is_found_whatever_its_method_begins_with() {
        for first in ['\'', '7', '*', '~'] {
            assert_eq!(claims(8080, format!("{first}OST / HTTP/1.1\r\nHost: b\r\n\r\n")), [name("b")]);
        }
    }

    #[test]
    fn a_request_that_could_be_read_in_two_ways_hides_its_name() {
        for head in [
            "GET / HTTP/1.0",
            "GET / HTTP/1.1\r\nHost: a\r\nHost: b",
            "GET http://b/ HTTP/1.1\r\nHost: a",
            "GET http://a@b/ HTTP/1.1\r\nHost: a",
            "CONNECT b:443 HTTP/1.1\r\nHost: a",
            "GET  / HTTP/1.1\r\nHost: a",
            "GET / HTTP/1.1\r\nHost: a\r\n b",
            "GET / HTTP/1.1\r\nHost: a b",
            "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
            "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: +1",
        ] {
            assert_eq!(claims(8080, format!("{head}\r\n\r\n")), [Claim::Hidden], "{head}");
        }
        let chunked = "PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
        for rest in ["1\r\nabc", "1;\n\r\na\r\n", "x\r\n"] {
            assert_eq!(claims(80, format!("{chunked}{rest}")), [name("a"), Claim::Hidden], "{rest}");
        }
    }

    #[test]
    fn other_protocols_have_no_name_and_are_not_held_up() {
        for stream in
            [&b"SSH-2.0-OpenSSH\r\n"[..], b"\0\0\0\x08\x04\xd2\x16\x2f", b"GET key\r\n", b"{\"a\":1}"]
        {
            assert_eq!(claims(5432, stream), [Claim::Nameless]);
            assert_eq!(
                claims(443, stream),
                [if stream[0] == b'S' { Claim::Nameless } else { Claim::Hidden }]
            );
        }
        assert_eq!(Inspector::new(7).look(b"PING", false), Seen::Unfinished);
    }

    #[test]
    fn the_protocol_changes_only_if_the_server_agrees() {
        for (reply, claim) in
            [("HTTP/1.1 101 Switching", Claim::Nameless), ("HTTP/1.1 200 OK", Claim::Hidden)]
        {
            let mut inspector = Inspector::new(80);
            inspector.look(b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\n\r\n", false);
            inspector.replied(reply.as_bytes());
            assert_eq!(inspector.look(b"\x81\x80abcd", false), Seen::Other(claim));
        }
    }
}
