//! A TCP connection that the guest opens.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use marcot_api::{EgressVerdict, Transport};
use tokio::net::{TcpStream, UnixStream};

use crate::flow::{Flow, Origin};
use crate::gateway::Shared;
use crate::inspect::{Inspector, Request, Seen};
use crate::packet::Ends;
use crate::policy::{Claim, Denial};
use crate::relay::{Gate, Watcher, relay};
use crate::route::{Route, Target};
use crate::stream::GuestStream;
use crate::tcp::Ending;
use crate::upstream::{Socket, Upstream};
use crate::{Endpoint, Intercepted, Interceptor, RequestLog, dns, members, stack};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A fatal `access_denied`.
const TLS_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub fn open(shared: &Arc<Shared>, ends: Ends, id: stack::Id) {
    let guest = GuestStream::new(&shared.stack, id);
    if let Some(flow) = Flow::outbound(shared, Target::new(shared, ends.remote, Transport::Tcp)) {
        flow.run(Some(id), carry(flow.clone(), guest));
    }
}

async fn carry(flow: Arc<Flow>, mut guest: GuestStream) {
    let Origin::Guest(target, route) = &flow.origin else { return };
    let port = target.remote.port();
    let connect = async {
        Ok::<_, io::Error>(match route {
            Route::Resolver => None,
            Route::Direct(addresses) => Some((Socket::Tcp(first_to_answer(addresses).await?), true)),
            Route::Service(Endpoint::Tcp(address)) => {
                Some((Socket::Tcp(TcpStream::connect(address).await?), true))
            }
            Route::Service(Endpoint::Unix(path)) => {
                let (_directory, path) = members::shortened(path)?;
                Some((Socket::Unix(UnixStream::connect(path).await?), true))
            }
            Route::Member(network, member) => {
                Some((Socket::Unix(network.connect(*member, port).await?), true))
            }
            Route::Proxy(proxy, host) => {
                proxy.connect(host, port).await.map(|it| Some((Socket::Tcp(it.0), it.1)))?
            }
        })
    };
    let connected = match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
        Ok(Ok(connected)) => connected,
        Ok(Err(error)) => return flow.fail(error),
        Err(_) => return flow.fail("no answer came in 30 seconds"),
    };
    guest.answer();
    let Some((socket, is_tunnel)) = connected else { return dns::serve_stream(&flow.shared, guest).await };
    let mut upstream = Upstream::new(socket, flow.clone());
    if route.is_internal() {
        relay(&mut guest, &mut upstream, &mut ()).await;
        return;
    }
    let mut guard =
        Guard { flow: &flow, target, route, inspector: Inspector::new(port), is_tunnel, is_unused: true };
    match relay(&mut guest, &mut upstream, &mut guard).await {
        None => {}
        Some(Stop::Refuse(answer)) => {
            upstream.is_broken = true;
            guest.push(&answer);
            guest.end(if answer.is_empty() { Ending::Reset } else { Ending::Fin });
        }
        Some(Stop::Intercept(interceptor, name, tls)) => {
            flow.note_interception(tls);
            let (guest, upstream, log) = (Box::new(guest), Box::new(upstream), RequestLog(flow.clone()));
            if let Err(error) = interceptor.serve(Intercepted { name, port, tls, guest, upstream, log }).await
            {
                flow.fail(error);
            }
        }
    }
}

/// If none does, the error is that of the first.
async fn first_to_answer(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = None;
    for address in addresses {
        match TcpStream::connect(address).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or(io::ErrorKind::AddrNotAvailable.into()))
}

enum Stop {
    /// With what the guest is told.
    Refuse(Vec<u8>),
    Intercept(Arc<dyn Interceptor>, String, bool),
}

/// Lets bytes pass only when the policy allows the name in them.
struct Guard<'a> {
    flow: &'a Flow,
    target: &'a Target,
    route: &'a Route,
    inspector: Inspector,
    /// Or else the upstream is a proxy that takes only requests.
    is_tunnel: bool,
    /// No byte has passed either way.
    is_unused: bool,
}

fn forbidden(denial: &Denial) -> Vec<u8> {
    let hint = denial.rule.as_ref().map(|rule| format!("hint: `--allow {rule}` would allow it\n"));
    let body = format!("marcot denied this request: {}\n{}", denial.why, hint.unwrap_or_default());
    let head = "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close";
    format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

impl Guard<'_> {
    /// `answer` is the denial in the guest's protocol.
    fn admit(&self, claim: &Claim, answer: impl FnOnce(&Denial) -> Vec<u8>) -> Result<(), Stop> {
        let refuse = |denial| Stop::Refuse(if self.is_unused { answer(&denial) } else { Vec::new() });
        self.flow.claim(claim.clone()).map_err(refuse)
    }

    fn offer(&self, claim: &Claim, tls: bool) -> Result<(), Stop> {
        match (claim, &self.flow.shared.config().interceptor) {
            (Claim::Name(name), Some(interceptor))
                if self.is_unused
                    && self.is_tunnel
                    && (tls || self.target.names.contains(name))
                    && interceptor.wants(name, self.target.remote.port(), tls) =>
            {
                Err(Stop::Intercept(interceptor.clone(), name.clone(), tls))
            }
            _ => Ok(()),
        }
    }

    fn request(&self, request: &Request, pending: &[u8]) -> Result<Gate<Stop>, Stop> {
        self.admit(&request.claim, forbidden)?;
        self.offer(&request.claim, false)?;
        // A query is left out, since it may hold a key.
        let path = request.target.split('?').next().unwrap_or_default();
        let line = format!("{} {}", request.method, path.escape_default()).chars().take(300).collect();
        self.flow.record_request(EgressVerdict::Allowed, line);
        match (self.route, &request.claim) {
            (Route::Proxy(proxy, host), claim) if !self.is_tunnel => {
                let host = match claim {
                    Claim::Name(name) if self.target.names.contains(name) => name,
                    _ => host,
                };
                let head = proxy
                    .forwarded(host, request, &pending[..request.length])
                    .ok_or_else(|| self.not_http())?;
                Ok(Gate::Replace(request.length, head))
            }
            _ => Ok(Gate::Pass(request.length)),
        }
    }

    fn not_http(&self) -> Stop {
        self.flow.fail("the proxy opens no tunnel to this port, and carries only plain HTTP");
        Stop::Refuse(Vec::new())
    }
}

impl Watcher for Guard<'_> {
    type Reason = Stop;

    fn sending(&mut self, pending: &[u8], is_last: bool) -> Gate<Stop> {
        let all = |()| Gate::Pass(pending.len());
        if !self.is_tunnel
            && self.is_unused
            && !pending.contains(&b'\n')
            && !is_last
            && pending.len() < 1 << 16
        {
            return Gate::Wait;
        }
        let gate = match self.inspector.look(pending, is_last) {
            Seen::Nothing => return Gate::Wait,
            Seen::More(count) => Ok(Gate::Pass(count)),
            Seen::Request(request) => self.request(&request, pending),
            _ if !self.is_tunnel => Err(self.not_http()),
            Seen::Unfinished => Ok(all(())),
            Seen::Tls(claim) => {
                self.admit(&claim, |_| TLS_ALERT.into()).and_then(|()| self.offer(&claim, true)).map(all)
            }
            Seen::Other(claim) => self.admit(&claim, |_| Vec::new()).map(all),
        };
        self.is_unused = false;
        gate.unwrap_or_else(Gate::Stop)
    }

    fn replied(&mut self, bytes: &[u8]) {
        self.is_unused = false;
        self.inspector.replied(bytes);
    }
}
