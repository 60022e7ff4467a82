//! E2B's network rules, in marcot's terms.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use marcot::api::{Net, Options, Update};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::E2b;
use crate::failure::{Failure, Result};
use crate::sandbox::Sandbox;

const MAX_RULES: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(rename = "allow_internet_access", skip_serializing)]
    internet: Option<bool>,
    /// Any of these may be a restriction, so none is passed over.
    #[serde(flatten, skip_serializing)]
    others: BTreeMap<String, Value>,
}

/// Whether a field asks for anything.
pub fn is_set(value: &Value) -> bool {
    !value.is_null()
        && !value.as_array().is_some_and(Vec::is_empty)
        && !value.as_object().is_some_and(|it| it.is_empty())
}

fn block(rule: &str) -> Option<IpNet> {
    rule.parse().or_else(|_| rule.parse::<IpAddr>().map(IpNet::from)).ok().map(|block| block.trunc())
}

/// The parts of `whole` that none of the `holes` has.
fn without(whole: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    if holes.iter().any(|hole| hole.contains(&whole)) {
        return Vec::new();
    }
    match whole.subnets(whole.prefix_len() + 1) {
        Ok(halves) if holes.iter().any(|hole| whole.contains(hole)) => {
            halves.flat_map(|half| without(half, holes)).collect()
        }
        _ => vec![whole],
    }
}

impl Network {
    /// Adds these rules to the operator's. To E2B an allowed address wins over a denied one, and to marcot it
    /// loses, so what is allowed is cut out of what is denied.
    pub fn apply(&self, internet: Option<bool>, options: &mut Options) -> Result<()> {
        let is_default = |field: &str, value: &Value| field == "exposeLocalhostPorts" && *value == true;
        if let Some((field, _)) = self.others.iter().find(|(field, it)| is_set(it) && !is_default(field, it))
        {
            let instead = "use allowOut, denyOut, allowPublicTraffic and maskRequestHost";
            return Err(Failure::unserved(&format!("the network option `{field}`"), instead));
        }
        if self.allow_out.len() + self.deny_out.len() > MAX_RULES {
            return Err(Failure::invalid(format!("a sandbox has at most {MAX_RULES} network rules")));
        }
        let denied = self.deny_out.iter().map(|rule| {
            block(rule).ok_or_else(|| {
                Failure::invalid(format!("denyOut takes addresses and CIDR blocks, not `{rule}`"))
            })
        });
        let denied = denied.collect::<Result<Vec<_>>>()?;
        let allowed: Vec<_> = self.allow_out.iter().filter_map(|rule| block(rule)).collect();
        let is_all = |block: &IpNet| block.prefix_len() == 0 && block.addr().is_ipv4();

        let usual = if options.allow.is_empty() { Net::Public } else { Net::Allowlist };
        let closed = (internet == Some(false) || denied.iter().any(is_all)) && !allowed.iter().any(is_all);
        if closed {
            options.allow.clear();
        } else {
            let rest = denied.into_iter().flat_map(|block| without(block, &allowed));
            options.deny.extend(rest.map(|block| block.to_string()));
        }
        options.net = Some(match options.net.unwrap_or(usual) {
            Net::Public if closed => Net::Allowlist,
            net => net,
        });
        options
            .allow
            .extend(self.allow_out.iter().filter(|rule| !block(rule).is_some_and(|it| is_all(&it))).cloned());
        Ok(())
    }
}

impl E2b {
    /// Replaces all rules for outgoing traffic in one step.
    pub(crate) async fn change_network(&self, sandbox: Sandbox, new: Network) -> Result<()> {
        let Sandbox { info, mut settings, .. } = sandbox;
        let Options { net, allow, deny, .. } = self.config.defaults.clone();
        let mut options = Options { net, allow, deny, ..Options::default() };
        new.apply(new.internet, &mut options)?;
        (settings.network.allow_out, settings.network.deny_out) = (new.allow_out, new.deny_out);
        settings.internet = new.internet;
        options.labels = settings.labels();
        let remove_rules = [info.options.allow, info.options.deny].concat();
        self.client.send(Update { sandbox: info.name, options, remove_rules, ..Update::default() }).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rules(network: Value, mut options: Options) -> Result<Value> {
        Network::deserialize(network).unwrap().apply(None, &mut options)?;
        Ok(json!([options.net, options.allow, options.deny]))
    }

    #[test]
    fn denying_everything_leaves_what_is_allowed() {
        let network = json!({ "denyOut": ["0.0.0.0/0"], "allowOut": ["*.example.com", "192.0.2.1"] });
        assert_eq!(
            rules(network, Options::default()).unwrap(),
            json!(["allowlist", ["*.example.com", "192.0.2.1"], []])
        );
    }

    #[test]
    fn allowing_alone_denies_nothing() {
        let network = json!({ "allowOut": ["example.com", "0.0.0.0/0"] });
        assert_eq!(rules(network, Options::default()).unwrap(), json!(["public", ["example.com"], []]));
    }

    #[test]
    fn an_allowed_address_is_cut_out_of_a_denied_block() {
        let network = json!({ "denyOut": ["192.0.2.0/30"], "allowOut": ["192.0.2.1"] });
        let expected = json!(["public", ["192.0.2.1"], ["192.0.2.0/32", "192.0.2.2/31"]]);
        assert_eq!(rules(network, Options::default()).unwrap(), expected);
    }

    #[test]
    fn the_operators_rules_stay() {
        let operator =
            Options { allow: vec!["@pypi".into()], deny: vec!["192.0.2.1".into()], ..Options::default() };
        assert_eq!(
            rules(json!({}), operator.clone()).unwrap(),
            json!(["allowlist", ["@pypi"], ["192.0.2.1"]])
        );
        let closed = rules(json!({ "denyOut": ["0.0.0.0/0"] }), operator).unwrap();
        assert_eq!(closed, json!(["allowlist", [], ["192.0.2.1"]]));
    }

    #[test]
    fn an_unknown_option_is_refused_unless_it_is_empty() {
        assert!(rules(json!({ "rules": {}, "exposeLocalhostPorts": true }), Options::default()).is_ok());
        let refused = rules(json!({ "exposeLocalhostPorts": false }), Options::default()).unwrap_err();
        assert!(refused.message.contains("exposeLocalhostPorts"));
    }
}
