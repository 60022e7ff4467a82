//! Keeps a pull or a push that is made for someone else from what only the host's own user may use.

use std::net::{IpAddr, ToSocketAddrs};

use marcot_api::{Code, Error, Result};
use ureq::Agent;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use crate::Images;

#[derive(Clone, Copy, Debug, Default)]
pub struct Fence {
    /// No stored login or client certificate is used.
    pub anonymous: bool,
    /// Says which addresses may be reached, redirects and token servers included. Default: all.
    pub reaches: Option<fn(IpAddr) -> bool>,
}

impl Images {
    pub fn fenced(self, fence: Fence) -> Images {
        Images { fence, ..self }
    }
}

fn refusal(url: &Uri) -> Error {
    let host = url.host().unwrap_or_default();
    Error::new(Code::PermissionDenied, format!("{host} is on the server's own network"))
        .hint("its operator can allow that with `marcot serve --grant host-network`")
}

impl Fence {
    pub(super) fn agent(self, config: Config) -> Agent {
        match config.proxy() {
            None => Agent::with_parts(config, DefaultConnector::new(), self),
            // All that it would resolve is the proxy, which is the operator's choice.
            Some(_) => config.new_agent(),
        }
    }

    /// For a name that a proxy will resolve: it is refused if this host's resolver gives cause.
    pub(super) fn check(self, url: &Uri) -> Result<()> {
        let Some(reaches) = self.reaches else { return Ok(()) };
        let found = format!("{}:443", url.host().unwrap_or_default()).to_socket_addrs();
        found.into_iter().flatten().all(|it| reaches(it.ip())).then_some(()).ok_or_else(|| refusal(url))
    }
}

/// The addresses that are checked are those that are connected to, so a name cannot change in between.
impl Resolver for Fence {
    fn resolve(
        &self,
        url: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let found = DefaultResolver::default().resolve(url, config, timeout)?;
        match self.reaches {
            Some(reaches) if !found.iter().all(|it| reaches(it.ip())) => {
                Err(ureq::Error::Other(refusal(url).into()))
            }
            _ => Ok(found),
        }
    }
}
