//! Where an address leads, as the guest uses it, and whether it may go there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use marcot_api::{EgressEntry, EgressKind, Transport};
use marcot_protocol::net::{GATEWAY, HOST, HOST_NAME, SERVICES};

use crate::gateway::Shared;
use crate::packet::is_at;
use crate::policy::{Attempt, Claim, Denial, Permit, Place};
use crate::{Config, Endpoint, Membership, Proxy, flow, members, proxy};

#[derive(Clone)]
pub struct Target {
    pub remote: SocketAddr,
    pub transport: Transport,
    /// Those whose lookups gave the address, newest first.
    pub names: Arc<Vec<String>>,
}

#[derive(Clone, PartialEq)]
pub enum Route {
    Resolver,
    Service(Endpoint),
    Member(Membership, Ipv4Addr),
    /// The first of these that answers.
    Direct(Vec<SocketAddr>),
    /// With the name or address to ask it for.
    Proxy(Proxy, String),
}

impl Route {
    pub fn is_internal(&self) -> bool {
        matches!(self, Route::Service(_) | Route::Member(..))
    }
}

impl Target {
    pub fn new(shared: &Shared, remote: SocketAddr, transport: Transport) -> Target {
        Target { remote, transport, names: shared.dns.names_of(remote.ip()) }
    }

    pub fn entry(&self) -> EgressEntry {
        let kind = if self.transport == Transport::Tcp { EgressKind::Tcp } else { EgressKind::Udp };
        let name = is_at(HOST, self.remote.ip()).then(|| HOST_NAME.into());
        flow::entry(kind, name.or(self.names.first().cloned()), Some(self.remote))
    }

    pub fn route(&self, config: &Config, claim: &Claim) -> Result<(Route, Permit), Denial> {
        let (address, port, transport) = (self.remote.ip(), self.remote.port(), self.transport);
        let ask =
            |place| config.policy.connection(&Attempt { place, port, transport, names: &self.names, claim });
        let nothing = |why: &str| Err(Denial { why: why.into(), rule: None });
        if is_at(GATEWAY, address) {
            return match port {
                53 => Ok((Route::Resolver, Permit { rule: None, name: None })),
                _ => nothing("the gateway serves only DNS; the host is host.marcot.internal"),
            };
        } else if is_at(SERVICES, address) {
            return match config.services.iter().find(|it| it.port == port && transport == Transport::Tcp) {
                Some(it) => Ok((
                    Route::Service(it.endpoint.clone()),
                    Permit { rule: None, name: Some(it.name.clone()) },
                )),
                None => nothing("marcot offers nothing at this port"),
            };
        } else if is_at(HOST, address) {
            let mut loopbacks = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
            loopbacks.rotate_left(usize::from(address.is_ipv6()));
            let permit = Permit { name: Some(HOST_NAME.into()), ..ask(Place::Host)? };
            return Ok((Route::Direct(loopbacks.map(|it| (it, port).into()).into()), permit));
        } else if let (Some(network), IpAddr::V4(member)) = (&config.network, address)
            && members::RANGE.contains(&member)
        {
            return Ok((Route::Member(network.clone(), member), ask(Place::Member(address))?));
        }
        let is_made_up = config.proxy.is_some() && proxy::is_made_up(address);
        let permit = ask(if is_made_up { Place::BehindProxy } else { Place::Address(address) })?;
        let takes_it = |proxy: &&Proxy| {
            is_made_up
                || (transport == Transport::Tcp && proxy.is_for(permit.name.as_deref(), Some(address), port))
        };
        let route = match (config.proxy.as_ref().filter(takes_it), &permit.name, address) {
            (Some(_), ..) if transport == Transport::Udp => return nothing("the proxy carries only TCP"),
            (Some(proxy), Some(name), _) => Route::Proxy(proxy.clone(), name.clone()),
            (Some(proxy), None, IpAddr::V4(_)) => Route::Proxy(proxy.clone(), address.to_string()),
            (Some(proxy), None, IpAddr::V6(_)) => Route::Proxy(proxy.clone(), format!("[{address}]")),
            (None, ..) => Route::Direct(vec![self.remote]),
        };
        Ok((route, permit))
    }
}
