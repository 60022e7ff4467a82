//! A network rule, a port to publish or a resolver's address.

use marcot_api::{Code, Net, Result};
use marcot_gateway::{Policy, PortSpec, opens_host_network, parse_dns};

pub fn seeds() -> Vec<Vec<u8>> {
    let rules = "example.com *.example.com.:80,443 10.1.0.0/16:1-9/udp [2001:db8::1]:53/tcp fc00::/7 host:8080 @apt \
                 169.254.169.254 [::1]:80:53/udp 8080:80";
    rules.split(' ').map(Vec::from).collect()
}

/// A refusal says what to write instead.
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert!(error.code == Code::InvalidArgument && error.hint.is_some())).ok()
}

pub fn run(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let rules = [text.to_string()];
    let is_rule = accepted(Policy::new(Net::Public, &[], &rules)).is_some();
    let may_allow = accepted(Policy::new(Net::Allowlist, &rules, &[])).is_some();
    assert!(is_rule || !may_allow);
    assert_eq!(Policy::new(Net::None, &rules, &[]).ok(), None);

    // A server asks this of its callers' rules, so no other spelling may get another answer.
    let opens = accepted(opens_host_network(&text));
    assert_eq!(opens.is_some(), is_rule);
    if let (Some(opens), Ok(upper)) = (opens, opens_host_network(&text.to_ascii_uppercase())) {
        assert_eq!(opens, upper);
    }

    let port =
        accepted(text.parse::<PortSpec>()).inspect(|port| assert_eq!(port.to_string().parse(), Ok(*port)));
    let resolver = accepted(parse_dns(&text)).inspect(|it| assert_eq!(parse_dns(&it.to_string()), Ok(*it)));
    is_rule || port.is_some() || resolver.is_some()
}
