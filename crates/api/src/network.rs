//! The network: what a sandbox may reach, what it did reach, its ports, and named networks.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Span;

/// What a sandbox may reach, apart from what its rules say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Net {
    /// The internet, but no private, loopback or link-local address.
    #[default]
    Public,
    None,
    /// Only what a rule allows.
    Allowlist,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EgressKind {
    /// The lookup of a name.
    Dns,
    Tcp,
    Udp,
    /// A request that the gateway could read, since it ends TLS for a secret's hosts.
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EgressVerdict {
    Allowed,
    /// The policy or a limit refused it.
    Denied,
    /// It was allowed, but the other side could not be reached.
    Failed,
}

/// A lookup, a connection or a request that a guest made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EgressEntry {
    /// When it began.
    pub time: Timestamp,
    pub kind: EgressKind,
    pub verdict: EgressVerdict,
    /// The name that was looked up, or that the address was reached by.
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    /// A lookup's type and answers, a request's method, path and status, or why it was denied or failed.
    pub detail: Option<String>,
    /// The rule that allows it, or that would.
    pub rule: Option<String>,
    /// Bytes from the guest.
    pub sent: u64,
    pub received: u64,
    /// Null while it is open.
    pub duration: Option<Span>,
}

/// All that went to one place with one verdict, while a node was being made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Contact {
    pub kind: EgressKind,
    pub verdict: EgressVerdict,
    /// A name, or else an address.
    pub host: String,
    pub port: Option<u16>,
    /// Of a request, its method, path and status.
    pub detail: Option<String>,
    pub count: u64,
    pub sent: u64,
    pub received: u64,
}

/// Sends a sandbox's lookups and connections as `egress` events. They can be read in any state.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Egress {
    pub sandbox: String,
    /// Goes on until the sandbox ends.
    #[serde(default)]
    pub follow: bool,
    /// Only what was denied.
    #[serde(default)]
    pub denied: bool,
    /// Only the last so many entries.
    pub tail: Option<u32>,
}

/// Works out the rules that would allow all that a sandbox reached.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EgressAllowlist {
    pub sandbox: String,
    /// The rules for what was denied, in place of those.
    #[serde(default)]
    pub denied: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub rules: Vec<String>,
}

/// What the gateway has counted since the sandbox started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Traffic {
    /// Bytes from the guest.
    pub sent: u64,
    pub received: u64,
    /// Those that are open.
    pub connections: u32,
    pub denied: u64,
    /// Packets that were dropped because they made no sense.
    pub malformed: u64,
}

/// A port of the host that leads to one of the guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PublishedPort {
    pub host: SocketAddr,
    pub guest: u16,
    pub transport: Transport,
}

/// Lists the ports that a running sandbox publishes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListPorts {
    pub sandbox: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ports {
    pub ports: Vec<PublishedPort>,
}

/// Opens a TCP connection from inside the guest, whatever its network. After the `connected` event, `data`
/// goes both ways. The input `end` and the event `ended` each close one direction, and the reply follows both.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    pub sandbox: String,
    pub port: u16,
    /// Default: the guest's loopback, over IPv4 or IPv6. Any other is subject to the sandbox's rules.
    pub address: Option<IpAddr>,
}

/// Makes a network whose members reach each other by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkCreate {
    pub name: String,
}

/// Lists the named networks.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkList {}

/// Removes a network that has no members.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkRemove {
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NetworkInfo {
    pub name: String,
    pub created: Timestamp,
    pub members: Vec<NetworkMember>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NetworkMember {
    pub sandbox: String,
    /// Where the other members reach it, for as long as it exists.
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Networks {
    pub networks: Vec<NetworkInfo>,
}

/// Freezes a sandbox, cuts it off, captures evidence and stops it. Until it is released it cannot be started,
/// forked or removed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quarantine {
    pub sandbox: String,
    pub reason: String,
}

/// Ends a quarantine. The sandbox stays stopped.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuarantineRelease {
    pub sandbox: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QuarantineInfo {
    pub reason: String,
    pub since: Timestamp,
    /// The node with the sandbox's last state, once that is captured.
    pub evidence: Option<String>,
}
