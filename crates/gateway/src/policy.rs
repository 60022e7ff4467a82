//! What a sandbox may reach. It is a function of its arguments alone.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;

use marcot_api::{EgressEntry, EgressKind, EgressVerdict, Error, Net, Result, Transport};

use crate::address::{Class, class, embedded};
use crate::rule::{Rule, Subject, narrowest};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    net: Net,
    allow: Vec<Rule>,
    deny: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Address(IpAddr),
    /// A name that only the proxy can resolve.
    BehindProxy,
    /// The host's loopback.
    Host,
    /// Another sandbox of the same network.
    Member(IpAddr),
}

/// Whom the guest's own bytes say that it is talking to.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    /// It has not yet spoken.
    Pending,
    /// In SNI or `Host`.
    Name(String),
    /// A protocol that carries no name.
    Nameless,
    /// TLS or HTTP, or something on their ports, in which no name can be read.
    Hidden,
}

pub(crate) struct Attempt<'a> {
    pub place: Place,
    pub port: u16,
    pub transport: Transport,
    /// The names that this sandbox has looked up and found at the place, newest first.
    pub names: &'a [String],
    pub claim: &'a Claim,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Permit {
    /// The rule that allows it, or else the narrowest that an allowlist would need.
    pub rule: Option<String>,
    /// The name that it is reached by.
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Denial {
    pub why: String,
    /// The rule that would allow it.
    pub rule: Option<String>,
}

fn refuse<T>(why: impl Into<String>, rule: Option<String>) -> Result<T, Denial> {
    Err(Denial { why: why.into(), rule })
}

fn denied_by<T>(rule: &Rule) -> Result<T, Denial> {
    refuse(format!("`--deny {}` forbids it", rule.text), None)
}

const NO_NETWORK: &str = "the sandbox has `--net none`";
const NO_RULE: &str = "no rule allows it";

impl Policy {
    pub fn new(net: Net, allow: &[String], deny: &[String]) -> Result<Policy> {
        let parse = |texts: &[String]| texts.iter().map(|text| Rule::parse(text)).collect::<Result<Vec<_>>>();
        let (allow, deny) = (parse(allow)?.concat(), parse(deny)?.concat());
        for rule in &allow {
            let ends = rule.range().map(|range| (class(range.network()), class(range.broadcast())));
            let (why, hint) = match ends {
                _ if net == Net::None => (NO_NETWORK, "use `--net allowlist`"),
                _ if rule.has_name("localhost") || ends == Some((Class::Loopback, Class::Loopback)) => (
                    "that is the guest's own loopback",
                    "`--allow host:PORT` opens the host's, as host.marcot.internal",
                ),
                Some((Class::Unusable(what), last))
                    if last == Class::Unusable(what)
                        && rule.range().is_some_and(|it| it.prefix_len() > 2) =>
                {
                    (what, "no rule opens such an address")
                }
                _ => continue,
            };
            return Err(
                Error::invalid(format!("`--allow {}` can have no effect: {why}", rule.text)).hint(hint)
            );
        }
        Ok(Policy { net, allow, deny })
    }

    pub(crate) fn net(&self) -> Net {
        self.net
    }

    /// Whether a name may be sent to a resolver, and by which rule.
    pub(crate) fn lookup(&self, name: &str) -> Result<String, Denial> {
        let is_whole = |rule: &&Rule| rule.ports.is_empty() && rule.transport.is_none();
        if let Some(rule) = self.deny.iter().find(|it| it.has_name(name) && (is_whole(it) || it.is_preset()))
        {
            return denied_by(rule);
        }
        match (self.allow.iter().find(|rule| rule.has_name(name)), self.net) {
            (_, Net::None) => refuse(NO_NETWORK, Some(name.into())),
            (Some(rule), _) => Ok(rule.text.clone()),
            (None, Net::Public) => Ok(name.into()),
            (None, Net::Allowlist) => refuse(NO_RULE, Some(name.into())),
        }
    }

    pub(crate) fn connection(&self, attempt: &Attempt) -> Result<Permit, Denial> {
        let Attempt { place, port, transport, claim, .. } = *attempt;
        let names = self.undenied_names(attempt)?;
        let allows = || self.allow.iter().filter(|rule| rule.has_port(port, transport));
        let permit = |rule: &Rule, name: Option<&str>| Permit {
            rule: Some(rule.text.clone()),
            name: name.map(Into::into),
        };
        let rule_for = |subject: &str| Some(narrowest(subject, port, transport));
        let address = match place {
            Place::Member(_) => {
                return Ok(Permit { rule: None, name: names.first().map(|it| it.to_string()) });
            }
            Place::Host => {
                let why = if self.net == Net::None { NO_NETWORK } else { "the host is closed to the guest" };
                let rule = allows().find(|rule| rule.subject == Subject::Host);
                return rule.map_or_else(|| refuse(why, rule_for("host")), |rule| Ok(permit(rule, None)));
            }
            Place::Address(address) => Some(address),
            Place::BehindProxy if names.is_empty() => return refuse("no lookup gave this address", None),
            Place::BehindProxy => None,
        };
        let by_address = address.and_then(|address| rule_for(&address.to_string()));
        let kind = address.map_or(Class::Public, class);
        let spans = |rule: &Rule| match (rule.range().zip(address), kind) {
            (Some((range, address)), Class::Public) => range.contains(&address),
            (Some((range, address)), Class::Private(all)) => range.contains(&address) && all.contains(&range),
            (Some((range, address)), Class::Metadata) => range == address.into(),
            _ => false,
        };
        // A resolver of the guest's own would let names out unseen, so its port must be asked for.
        let is_resolver = [53, 853].contains(&port);
        let allows = || allows().filter(|rule| !is_resolver || !rule.ports.is_empty());
        // The names that agree with what the guest says. Only under these can a domain rule hold.
        let agreeing: Vec<&str> = match claim {
            Claim::Pending | Claim::Nameless => names.clone(),
            Claim::Name(claimed) => names.iter().copied().filter(|name| name == claimed).collect(),
            Claim::Hidden => Vec::new(),
        };
        let name = agreeing.first().or(names.first()).copied();
        if let Some(rule) = allows().find(|rule| spans(rule)) {
            return Ok(permit(rule, name));
        }
        match kind {
            Class::Public => {}
            Class::Private(_) => return refuse("it is a private or link-local address", by_address),
            Class::Metadata => return refuse("it is a cloud's metadata service", None),
            Class::Loopback => return refuse("it is a loopback address", None),
            Class::Unusable(what) => return refuse(format!("it is {what}"), None),
        }
        // QUIC's name cannot be read, and its clients fall back to TCP.
        let is_quic = (port, transport) == (443, Transport::Udp);
        let rule_of =
            |name: &str| allows().find(|it| it.has_name(name) && (!is_quic || it.transport.is_some()));
        if let Some((rule, name)) = agreeing.iter().find_map(|&name| Some((rule_of(name)?, name))) {
            return Ok(permit(rule, Some(name)));
        }
        let needed = agreeing.first().map_or(by_address, |name| rule_for(name));
        match (self.net, claim, name) {
            (Net::None, ..) => refuse(NO_NETWORK, needed),
            _ if is_resolver => refuse("the guest must use the sandbox's resolver", needed),
            (Net::Public, ..) => Ok(Permit { rule: needed, name: name.map(Into::into) }),
            (_, Claim::Name(claimed), Some(name)) if agreeing.is_empty() => {
                refuse(format!("it asked for {claimed} at an address of {name}"), needed)
            }
            (_, Claim::Hidden, Some(name)) => {
                refuse(format!("it does not name {name} in SNI or Host"), needed)
            }
            _ => refuse(NO_RULE, needed),
        }
    }

    /// Applies the deny rules. Several names may share an address, so one that is denied closes the address
    /// only to connections that cannot show that they mean another.
    fn undenied_names<'a>(&self, attempt: &Attempt<'a>) -> Result<Vec<&'a str>, Denial> {
        // A preset's ports are those that its hosts need. To deny it is to deny the hosts.
        let applies = |rule: &&Rule| rule.is_preset() || rule.has_port(attempt.port, attempt.transport);
        let denies = || self.deny.iter().filter(applies);
        let of_name = |name: &str| denies().find(|rule| rule.has_name(name));
        let of_place = denies().find(|rule| match attempt.place {
            Place::Address(address) | Place::Member(address) => rule.range().is_some_and(|range| {
                range.contains(&address) || embedded(address).is_some_and(|it| range.contains(&it))
            }),
            Place::Host => rule.subject == Subject::Host,
            Place::BehindProxy => false,
        });
        let names = attempt.names.iter().map(String::as_str);
        let of_a_name = names.clone().find_map(of_name);
        let others: Vec<_> = names.filter(|name| of_name(name).is_none()).collect();
        let of_claim = match attempt.claim {
            Claim::Name(claimed) if others.contains(&claimed.as_str()) => None,
            Claim::Name(claimed) => of_name(claimed).or(of_a_name),
            Claim::Pending if !others.is_empty() => None,
            _ => of_a_name,
        };
        of_place.or(of_claim).map_or(Ok(others), denied_by)
    }
}

/// Whether an allow rule opens an address that `--net public` does not: the host, or a private or link-local one.
pub fn opens_host_network(rule: &str) -> Result<bool> {
    let opens = |rule: &Rule| match rule.range().map(|range| (range, class(range.network()))) {
        Some((range, Class::Private(all))) => all.contains(&range),
        Some((_, class)) => class == Class::Metadata,
        None => rule.subject == Subject::Host,
    };
    Ok(Rule::parse(rule)?.iter().any(opens))
}

/// The narrowest rules that allow all that was reached, or with `denied`, all that was refused.
pub fn needed_rules<'a>(entries: impl IntoIterator<Item = &'a EgressEntry>, denied: bool) -> Vec<String> {
    let (mut rules, mut lookups, mut reached) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for entry in entries.into_iter().filter(|entry| denied == (entry.verdict == EgressVerdict::Denied)) {
        let Some(rule) = &entry.rule else { continue };
        let transport = match entry.kind {
            EgressKind::Tcp => Transport::Tcp,
            EgressKind::Udp => Transport::Udp,
            EgressKind::Dns if entry.verdict != EgressVerdict::Failed => {
                lookups.extend(&entry.name);
                continue;
            }
            _ => continue,
        };
        let subject = match Rule::parse(rule).ok().and_then(|mut rules| rules.pop()).map(|rule| rule.subject)
        {
            Some(Subject::Host) => Some("host".into()),
            Some(Subject::Range(_)) => entry.address.map(|address| address.to_string()),
            _ => entry.name.clone().inspect(|name| _ = reached.insert(name.clone())),
        };
        rules.extend(subject.zip(entry.port).map(|(subject, port)| narrowest(&subject, port, transport)));
    }
    rules.extend(lookups.into_iter().filter(|name| !reached.contains(*name)).cloned());
    rules.into_iter().collect()
}
