use marcot_api::Transport::{Tcp, Udp};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::flow;

const PUBLIC: &str = "203.0.113.7:443";

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

fn policy(net: Net, allow: &str, deny: &str) -> Policy {
    Policy::new(net, &words(allow), &words(deny)).unwrap()
}

fn allowing(rules: &str) -> Policy {
    policy(Net::Allowlist, rules, "")
}

fn says(name: &str) -> Claim {
    Claim::Name(name.into())
}

/// `to` is `ADDRESS:PORT[/udp]`, where the address may be `host`.
fn ask(policy: &Policy, to: &str, names: &str, claim: &Claim) -> Result<Permit, Denial> {
    let (to, transport) = crate::config::split_transport(to);
    let (place, port) = to.rsplit_once(':').unwrap();
    let place = crate::config::parse_ip(place).map_or(Place::Host, Place::Address);
    let (port, transport) = (port.parse().unwrap(), transport.unwrap_or(Tcp));
    policy.connection(&Attempt { place, port, transport, names: &words(names), claim })
}

fn reaches(policy: &Policy, to: &str, names: &str) -> bool {
    ask(policy, to, names, &Claim::Nameless).is_ok()
}

#[test]
fn rules_read_in_every_spelling() {
    for (rule, to, names) in [
        ("Example.COM.", PUBLIC, "example.com"),
        ("*.example.com:80,440-450/tcp", PUBLIC, "a.b.example.com"),
        ("203.0.113.7", PUBLIC, ""),
        ("203.0.113.0/24:123/udp", "203.0.113.7:123/udp", ""),
        ("2001:db8::1", "[2001:db8::1]:1", ""),
        ("[2001:db8::1]:443", "[2001:db8::1]:443", ""),
        ("2001:db8::/32:443", "[2001:db8::1]:443", ""),
        ("[2001:db8::/32]:443/tcp", "[2001:db8::1]:443", ""),
        ("host:8080", "host:8080", ""),
        ("host.marcot.internal", "host:1/udp", ""),
        ("@pypi", PUBLIC, "files.pythonhosted.org"),
    ] {
        assert_eq!(ask(&allowing(rule), to, names, &Claim::Nameless).unwrap().rule.unwrap(), rule);
    }
    allowing("@apk @apt @crates @github @go @npm @pypi 0.0.0.0/0 ::/0");
}

#[test]
fn a_rule_opens_no_more_than_it_says() {
    for (rule, to, names) in [
        ("example.com", PUBLIC, "a.example.com notexample.com example.com.evil.test"),
        ("*.example.com", PUBLIC, "example.com notexample.com"),
        ("example.com", PUBLIC, ""),
        ("example.com:80", PUBLIC, "example.com"),
        ("example.com/udp", PUBLIC, "example.com"),
        ("203.0.113.8/29", PUBLIC, ""),
        ("0.0.0.0/0", "[2001:db8::1]:443", ""),
        ("0.0.0.0/0 ::/0 example.com", "host:443", "example.com"),
        ("host:80", "host:81", ""),
    ] {
        assert!(!reaches(&allowing(rule), to, names), "{rule}");
    }
}

#[test]
fn a_bad_rule_is_named_with_a_remedy() {
    let bad = "* *.* a.*.com *example.com https://example.com example.com/path example.com: example.com:0 \
               example.com:65536 a.com:90-80 a.com:http a..com 1.2.3 300.1.1.1 0x7f000001 10.0.0.1/8 10.0.0.0/33 \
               ::ffff:1.2.3.4 a.com/sctp a.com,b.com @nope @npm:80 bücher.example :80 [::1";
    for (rule, is_bad_to_deny) in
        (words(bad).into_iter().chain([String::new(), "a b".into()]).map(|it| (it, true))).chain(
            words("127.0.0.1 ::1 localhost:80 224.0.0.1 fe80::1 0.0.0.0").into_iter().map(|it| (it, false)),
        )
    {
        let rules = [rule.clone()];
        let error = Policy::new(Net::Allowlist, &rules, &[]).expect_err(&rule);
        assert!(error.message.contains(&rule) && error.hint.is_some(), "{error:?}");
        assert_eq!(Policy::new(Net::Public, &[], &rules).is_err(), is_bad_to_deny, "{rule}");
    }
    assert!(Policy::new(Net::None, &words("example.com"), &[]).is_err());
}

#[test]
fn special_addresses_are_closed_whatever_name_leads_to_them() {
    let special = "0.0.0.0 0.1.2.3 10.1.2.3 100.64.0.1 127.0.0.1 127.255.0.1 169.254.1.1 172.16.0.1 172.31.255.255 \
                   192.0.0.1 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 169.254.169.254 \
                   169.254.170.2 100.100.100.200 168.63.129.16 :: ::1 ::ffff:203.0.113.7 ::ffff:127.0.0.1 \
                   ::203.0.113.7 fe80::1 fec0::1 fc00::1 fd00:ec2::254 ff02::1 64:ff9b::a9fe:a9fe 64:ff9b::10.0.0.1 \
                   64:ff9b:1::1 2002:7f00:1:: 2002:c0a8:101:: 2001:0:1::1 100::1";
    for policy in [Policy::default(), allowing("example.com 0.0.0.0/0 ::/0 128.0.0.0/1 host")] {
        for address in words(special) {
            assert!(!reaches(&policy, &format!("[{address}]:80"), "example.com"), "{address}");
        }
        for address in words("1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1 64:ff9b::1.1.1.1 2002:101:101::") {
            assert!(reaches(&policy, &format!("[{address}]:80"), ""), "{address}");
        }
    }
}

#[test]
fn a_private_address_takes_a_rule_within_its_range_and_metadata_its_very_own() {
    assert!(reaches(&policy(Net::Public, "10.0.0.0/8", ""), "10.1.2.3:80", ""));
    assert!(reaches(&allowing("169.254.0.0/16"), "169.254.1.1:80", ""));
    assert!(!reaches(&allowing("169.254.0.0/16 169.254.169.254/31"), "169.254.169.254:80", ""));
    assert!(!reaches(&allowing("fc00::/7"), "[fd00:ec2::254]:80", ""));
    assert!(reaches(&allowing("169.254.169.254:80"), "169.254.169.254:80", ""));
    let opens = |rule: &String| opens_host_network(rule).unwrap();
    assert!(words("host:1 10.0.0.0/8 fd00::1 168.63.129.16").iter().all(opens));
    assert!(!words("@npm a.test 0.0.0.0/0 ::/0 10.0.0.0/7 203.0.113.7").iter().any(opens));
}

#[test]
fn under_a_domain_rule_the_guest_must_name_what_it_looked_up() {
    let policy = allowing("a.test b.test");
    for (claim, is_allowed) in [
        (Claim::Pending, true),
        (Claim::Nameless, true),
        (says("a.test"), true),
        (says("b.test"), false),
        (says("c.test"), false),
        (Claim::Hidden, false),
    ] {
        assert_eq!(ask(&policy, PUBLIC, "c.test a.test", &claim).is_ok(), is_allowed, "{claim:?}");
        assert!(ask(&allowing("203.0.113.7"), PUBLIC, "", &claim).is_ok());
    }
    assert!(!reaches(&policy, "203.0.113.7:443/udp", "a.test"));
    assert!(reaches(&allowing("a.test:443/udp"), "203.0.113.7:443/udp", "a.test"));
}

#[test]
fn a_denied_name_closes_a_shared_address_only_to_what_names_no_other() {
    let policy = policy(Net::Public, "203.0.113.7", "bad.test");
    let is_allowed = |names, claim| ask(&policy, PUBLIC, names, &claim).is_ok();
    assert!(
        is_allowed("bad.test good.test", Claim::Pending)
            && is_allowed("bad.test good.test", says("good.test"))
    );
    for claim in [says("bad.test"), says("other.test"), Claim::Hidden, Claim::Nameless] {
        assert!(!is_allowed("bad.test good.test", claim));
    }
    assert!(!is_allowed("bad.test", Claim::Pending) && !is_allowed("", says("bad.test")));
}

#[test]
fn only_names_that_could_be_reached_are_looked_up() {
    let policy = policy(Net::Allowlist, "*.a.test:443 10.0.0.0/8 @npm", "x.a.test y.a.test:22 @npm");
    let looks_up = |name: &String| policy.lookup(name).is_ok();
    assert!(words("y.a.test z.a.test").iter().all(looks_up));
    assert!(!words("a.test x.a.test b.test registry.npmjs.org").iter().any(looks_up));
    assert!(Policy::new(Net::None, &[], &[]).unwrap().lookup("a.test").is_err());
}

#[test]
fn another_resolver_takes_a_rule_that_names_its_port() {
    for to in ["203.0.113.7:53/udp", "203.0.113.7:53", "203.0.113.7:853"] {
        assert!(!reaches(&policy(Net::Public, "203.0.113.7 a.test", ""), to, "a.test"));
        assert!(reaches(&allowing("203.0.113.7:53,853"), to, ""));
    }
}

#[test]
fn a_denied_address_is_denied_through_nat64_too() {
    assert!(!reaches(&policy(Net::Public, "", "203.0.113.0/24"), "[64:ff9b::203.0.113.7]:80", ""));
}

#[test]
fn deny_wins_and_each_hint_and_each_needed_rule_would_allow() {
    let mut random = SmallRng::seed_from_u64(1);
    let rules =
        words("a.test *.test b.test:443 a.test/udp 203.0.113.0/24 10.0.0.5:80 10.0.0.0/8 ::/0 host:80 host");
    let mut counts = [0; 3];
    for _ in 0..5000 {
        let mut some = |from: &[String], most| {
            let count = random.random_range(0..=most);
            from.choose_multiple(&mut random, count).cloned().collect::<Vec<_>>().join(" ")
        };
        let (allow, deny, names) =
            (some(&rules, 3), some(&rules, 1), some(&words("a.test b.test c.other"), 2));
        let place = ["203.0.113.7", "10.0.0.5", "[2001:db8::1]", "host"].choose(&mut random).unwrap();
        let (port, transport) = *[(53, Udp), (80, Tcp), (443, Tcp), (443, Udp)].choose(&mut random).unwrap();
        let to = format!("{place}:{port}{}", if transport == Udp { "/udp" } else { "" });
        let claims = [Claim::Pending, Claim::Nameless, Claim::Hidden, says("a.test"), says("c.other")];
        let (claim, net) = (
            claims.choose(&mut random).unwrap(),
            *[Net::Public, Net::Allowlist].choose(&mut random).unwrap(),
        );
        let with = |net, allow: &str, deny: &str| ask(&policy(net, allow, deny), &to, &names, claim);
        let case = format!("{net:?} +[{allow}] -[{deny}] {to} [{names}] {claim:?}");
        assert!(with(Net::None, "", &deny).is_err(), "{case}");
        match with(net, &allow, &deny) {
            Err(Denial { rule: Some(rule), .. }) => {
                assert!(with(net, &format!("{allow} {rule}"), &deny).is_ok(), "{case}: {rule}");
                counts[0] += 1;
            }
            Err(_) => {
                assert!(with(Net::Public, &rules.join(" "), &deny).is_err(), "{case}");
                counts[1] += 1;
            }
            Ok(Permit { rule, name }) => {
                let kind = if transport == Tcp { EgressKind::Tcp } else { EgressKind::Udp };
                let address = crate::config::parse_ip(place);
                let entry = EgressEntry { rule, address, port: Some(port), ..flow::entry(kind, name, None) };
                assert!(with(Net::Allowlist, &needed_rules([&entry], false).join(" "), "").is_ok(), "{case}");
                counts[2] += 1;
            }
        }
    }
    assert!(counts.iter().all(|count| *count > 200), "{counts:?}");
}
