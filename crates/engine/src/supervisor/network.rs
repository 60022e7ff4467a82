//! The sandbox's gateway, kept in step with its options and its guest.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use marcot_api::{LifecycleKind, Net, PublishedPort, Result};
use marcot_backend::handover::Fd;
use marcot_backend::{Link, Machine, agent};
use marcot_gateway::{Config, Connections, Gateway, Interceptor, PortSpec, Service, Unplugged};
use marcot_protocol::Request;
use serde::{Deserialize, Serialize};

use super::contacts::Contacts;
use super::{Supervisor, locked};
use crate::logbook::Logbook;
use crate::network;
use crate::sandbox::Sandbox;

/// How long after a restore the guest is asked for its connections, which spares the first command that work.
/// One that is written to before then is reset at once.
const STALE_AFTER: Duration = Duration::from_millis(200);

pub(super) struct Network {
    pub gateway: Gateway,
    pub contacts: Arc<Mutex<Contacts>>,
    /// What the gateway is told besides the options. A change holds from the next `configure_network`.
    pub interceptor: Mutex<Option<Arc<dyn Interceptor>>>,
    pub services: Mutex<Vec<Service>>,
    ports: Mutex<Vec<(PortSpec, PublishedPort)>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    link: Option<HandedLink>,
    listeners: Vec<(String, Fd)>,
    names: Vec<(IpAddr, String)>,
    contacts: Contacts,
}

#[derive(Serialize, Deserialize)]
struct HandedLink {
    descriptor: Fd,
    is_tap: bool,
    unread: Vec<u8>,
    unsent: Vec<u8>,
}

impl Network {
    pub fn hand_over(&self, link: &Option<Unplugged>) -> Result<Handover> {
        let link = link.as_ref().map(|(link, unread, unsent)| {
            let (descriptor, is_tap) = match link {
                marcot_gateway::Link::Tap(device) => (Fd::of(device)?, true),
                marcot_gateway::Link::Stream(socket) => (Fd::of(socket)?, false),
            };
            Ok::<_, std::io::Error>(HandedLink {
                descriptor,
                is_tap,
                unread: unread.clone(),
                unsent: unsent.clone(),
            })
        });
        Ok(Handover {
            link: link.transpose()?,
            listeners: self
                .gateway
                .listeners()?
                .into_iter()
                .map(|(name, socket)| (name, Fd(socket)))
                .collect(),
            names: self.gateway.names(),
            contacts: locked(&self.contacts).clone(),
        })
    }

    /// Returns the link, for when the gateway is configured. Until then it admits nobody.
    pub fn adopt(&self, Handover { link, listeners, names, contacts }: Handover) -> Option<Unplugged> {
        self.gateway.admit(false);
        self.gateway.inherit(listeners.into_iter().map(|(name, socket)| (name, socket.0)).collect(), &names);
        *locked(&self.contacts) = contacts;
        link.map(|HandedLink { descriptor, is_tap, unread, unsent }| match is_tap {
            true => (marcot_gateway::Link::Tap(descriptor.0), unread, unsent),
            false => (marcot_gateway::Link::Stream(descriptor.take()), unread, unsent),
        })
    }

    pub fn new(log: Arc<Logbook>) -> Result<Network> {
        let contacts = Arc::<Mutex<Contacts>>::default();
        let noted = contacts.clone();
        let gateway = Gateway::new(Config::default(), move |entry| {
            log.egress(&entry);
            locked(&noted).note(&entry);
        })?;
        let (interceptor, services, ports) = Default::default();
        Ok(Network { gateway, contacts, interceptor, services, ports })
    }

    fn attach(&self, link: Link, connections: Connections) -> Result<()> {
        let link = match link {
            Link::Frames(device) => marcot_gateway::Link::Tap(device),
            Link::Stream(socket) => marcot_gateway::Link::Stream(socket),
        };
        self.gateway.attach(link, connections)
    }

    fn publish(&self, wanted: &[PortSpec]) -> Result<()> {
        let mut ports = locked(&self.ports);
        for (_, port) in ports.extract_if(.., |(spec, _)| !wanted.contains(spec)) {
            self.gateway.unpublish(&port);
        }
        for spec in wanted {
            if ports.iter().all(|(known, _)| known != spec) {
                ports.push((*spec, self.gateway.publish(*spec)?));
            }
        }
        Ok(())
    }
}

impl Supervisor {
    /// Puts the options of `sandbox` into effect. A guest that runs for one order has no network.
    pub(super) fn configure_network(&self, sandbox: &Sandbox) -> Result<()> {
        if self.visiting {
            return Ok(());
        }
        let options = &sandbox.record.options;
        let config = Config {
            network: self.engine.join_network(sandbox)?,
            interceptor: locked(&self.network.interceptor).clone(),
            services: locked(&self.network.services).clone(),
            ..network::config(options)?
        };
        self.network.publish(&network::ports(options)?)?;
        self.network.gateway.reconfigure(config)
    }

    /// Joins a new guest to the gateway, which drops the connections of the one before.
    pub(super) async fn plug(&self, machine: &dyn Machine) -> Result<()> {
        if self.visiting {
            return Ok(());
        }
        match machine.link().await {
            Ok(link) => self.network.attach(link, Connections::Drop),
            Err(error) => {
                let options = &self.sandbox().record.options;
                let is_needed = options.net != Some(Net::None)
                    || options.network.is_some()
                    || options.model.is_some()
                    || !options.ports.is_empty();
                if is_needed {
                    return Err(error);
                }
                self.log.event(LifecycleKind::Warning, error.message);
                Ok(())
            }
        }
    }

    /// Resets the connections that a restored guest believes in, and follows it from one QEMU to the next.
    pub(super) async fn stay_plugged(self: Arc<Self>, machine: Arc<dyn Machine>, has_past: bool) {
        let reset = async {
            if has_past {
                tokio::time::sleep(STALE_AFTER).await;
                let asked =
                    agent::call::<Vec<(u16, SocketAddr)>>(machine.agent(), &Request::Connections).await;
                self.network.gateway.reset(asked.unwrap_or_default());
            }
        };
        let follow = async {
            while machine.link().await.and_then(|link| self.network.attach(link, Connections::Keep)).is_ok() {
            }
        };
        tokio::join!(reset, follow);
    }
}
