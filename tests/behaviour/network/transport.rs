//! TCP, UDP and DNS carry what they should.

use std::time::{Duration, Instant};

use super::*;

pub fn tcp_and_dns_work_over_ipv4_and_ipv6(w: &World) {
    let (_lab, sb) = (Lab::serving(w), w.sandbox());
    let sum = sb.sh(&format!(
        "head -c 1000001 /dev/urandom > sent
        for server in {SHARED} {SHARED_V6}; do nc $server 7 < sent | cmp - sent; done
        nc a.test 100 < sent; sha256sum < sent"
    ));
    assert_eq!(sum[..64], sum[65..129], "the server answers only after the half-close");
    let greeting =
        "mkfifo quiet; nc a.test 25 <> quiet > greeting & until [ -s greeting ]; do sleep 0.1; done";
    assert_eq!(sb.sh(&format!("{greeting}; kill $!; cat greeting")), "220 welcome\n");
    assert_eq!(sb.sh("wget -qO- http://a.test http://listed.test"), "hello\nhello\n");
    assert_has!(sb.sh("nslookup a.test; nslookup -type=txt a.test"), SHARED, SHARED_V6, "some-text");
    assert_eq!(traffic(&sb).malformed, 0);
}

pub fn udp_refusals_and_resets_are_as_without_a_gateway(w: &World) {
    let (_lab, sb) = (Lab::serving(w), w.create("", w.debian()));
    client(&sb, "", "sockets").ok();
    let fallback = format!("curl -sS --resolve 'halfway.test:80:[2001:db8::dead],{SHARED}' halfway.test");
    assert_eq!(sb.sh(&fallback), "hello\n");
    let failed = |it: &EgressEntry| it.verdict == EgressVerdict::Failed && it.port == Some(80);
    assert!(egress(&sb, "").iter().any(failed), "IPv6 was tried first");
}

pub fn a_thousand_connections_at_once_and_ten_thousand_in_a_row_leave_nothing(w: &World) {
    let (_lab, sb) = (Lab::serving(w), w.create("", w.debian()));
    client(&sb, "", "sockets").ok();
    let supervisor = sb.supervisor();
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", supervisor.pid)).unwrap().count();
    let (before, open) = (descriptors(), traffic(&sb).connections);
    client(&sb, "", "many").ok();
    eventually("every connection is closed", || traffic(&sb).connections <= open && descriptors() <= before);
}

pub fn a_slow_reader_on_either_side_holds_up_only_itself(w: &World) {
    let (_lab, sb) = (Lab::serving(w), w.create("", w.debian()));
    let mut slow = client(&sb, "-i", "slow").spawn();
    slow.expect("stalled");
    assert_eq!(sb.sh("curl -sS a.test"), "hello\n");
    let taken = traffic(&sb).received;
    assert!(taken < 16 << 20, "the gateway took {taken} bytes that the guest did not read");
    slow.send("\n");
    assert_has!(slow.wait().exits(0).text(), (256 << 20).to_string());
}

pub fn a_rollback_resets_old_connections_and_new_ones_work(w: &World) {
    let (_lab, sb) = (Lab::serving(w), w.sandbox());
    sb.detach("", "mkfifo quiet; nc a.test 25 <> quiet > greeting; touch ended");
    sb.until("[ -s greeting ]");
    let node: Node = sb.verb("snapshot").data();
    sb.sh("[ ! -e ended ]");
    assert_eq!(traffic(&sb).connections, 1, "a checkpoint leaves it open");
    sb.verb("checkout").arg(&node.id).ok();
    for guest in [&sb, &w.fork(&node.id, "")] {
        assert_eq!(guest.sh("wget -qO- http://a.test"), "hello\n");
        guest.until("[ -e ended ]");
    }
}

pub fn limits_on_connections_and_bandwidth_hold(w: &World) {
    let (_lab, sb) = (Lab::serving(w), w.sandbox_with("--max-connections 2 --bandwidth 1M"));
    w.write("site/big", noise(1 << 20));
    for script in ["wget -qO big http://a.test/big", "nc a.test 100 < big"] {
        let start = Instant::now();
        sb.sh(script);
        assert!(start.elapsed() > Duration::from_millis(900), "`{script}` was faster than its limit");
    }
    let _open = [hold(&sb, "a.test"), hold(&sb, "a.test")];
    assert_has!(refused(&sb, "wget -qO- http://a.test"), "limit of 2");
    sb.verb("update --max-connections 3 --bandwidth 0").ok();
    sb.sh("wget -qO- http://a.test/big | cmp - big");
}

/// With curl, git and apt, which the image has.
pub fn curl_git_and_apt_work_under_an_allowlist(w: &World) {
    let _lab = Lab::serving(w);
    w.host_sh(
        "git init -q work && echo cloned > work/file && git -C work add file
        git -C work -c user.name=test -c user.email=test@example.com commit -qm first
        git clone -q --bare work site/repo.git && git -C site/repo.git update-server-info
        mkdir -p deb/DEBIAN deb/opt && echo installed > deb/opt/thing
        printf 'Package: thing\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' > deb/DEBIAN/control
        dpkg-deb --root-owner-group -Zgzip --build deb site/thing.deb && cd site
        { cat ../deb/DEBIAN/control; echo Filename: ./thing.deb; echo Size: $(wc -c < thing.deb)
          echo SHA256: $(sha256sum < thing.deb | cut -c-64); } > Packages",
    );
    let sb = trusting(w, "--allow a.test:80,443");
    let script = "curl -sS https://a.test; git clone -q https://a.test/repo.git; cat repo/file
        echo deb [trusted=yes] http://a.test ./ > /etc/apt/sources.list
        { apt-get update; apt-get install -y thing; } >&2; cat /opt/thing";
    assert_eq!(sb.sh(script), "hello\ncloned\ninstalled\n");
    assert_eq!(egress(&sb, "--denied"), []);
}

pub fn pip_and_npm_work_under_an_allowlist(w: &World) {
    let _lab = Lab::serving(w);
    w.host_sh(
        r#"mkdir -p site/simple/thing thing-1.dist-info package
        echo 'print("from pip")' > thing.py && touch thing-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: thing\nVersion: 1\n' > thing-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > thing-1.dist-info/WHEEL
        /usr/bin/python3 -m zipfile -c site/simple/thing/thing-1-py3-none-any.whl thing.py thing-1.dist-info
        echo 'console.log("from npm")' > package/index.js
        echo '{"name":"thing","version":"1.0.0"}' > package/package.json && tar czf site/thing.tgz package
        echo '{"name":"thing","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":
            {"name":"thing","version":"1.0.0","dist":{"tarball":"https://a.test/thing.tgz"}}}}' > site/thing"#,
    );
    let fixtures = std::env::var("MARCOT_FIXTURES")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/target/fixtures").into());
    let sb = trusting(w, &format!("--allow a.test:443 -v {fixtures}/conda/secrets:/opt/tools:ro"));
    let script = "PATH=/opt/tools/bin:$PATH
        python -m pip install -q --disable-pip-version-check --cert /ca.pem -i https://a.test/simple -t . thing >&2
        npm install --no-audit --no-update-notifier --cafile /ca.pem --registry https://a.test thing >&2
        python thing.py; node node_modules/thing";
    assert_eq!(sb.sh(script), "from pip\nfrom npm\n");
    assert_eq!(egress(&sb, "--denied"), []);
}

pub fn a_proxy_carries_all_when_the_host_has_no_dns(w: &World) {
    let mut lab = Lab::serving(w);
    w.write(
        "proxy.conf",
        "Port 3128\nListen 127.0.0.1\nBasicAuth me hunter2\nConnectPort 443\nConnectPort 25\n",
    );
    lab.start(w.host("tinyproxy", "-d -c proxy.conf"), "Accepting connections");
    let sb = w.named(&w.name());
    // Nothing listens where this resolver should be.
    let options = format!("--dns 127.0.0.1:54 --allow a.test --allow {OTHER}:80 -e CURL_CA_BUNDLE=/ca.pem");
    let create = w.marcot(format!("create --name {sb} {options} {}", w.debian()));
    create.env("HTTPS_PROXY", "http://me:hunter2@127.0.0.1:3128").env("NO_PROXY", OTHER).ok();
    w.marcot(format!("cp ca.pem {sb}:/ca.pem")).ok();
    let script =
        format!("curl -sS https://a.test http://a.test {OTHER}; bash -c 'head -1 < /dev/tcp/a.test/25'");
    assert_eq!(sb.sh(&script), "hello\nhello\nhello\n220 welcome\n");
    assert_has!(refused(&sb, "curl b.test"), "--allow b.test");
    assert_has!(refused(&sb, "curl -f -H 'Host: b.test' a.test"), "asked for b.test");
    sb.exec("", "curl a.test:7").run().exits(7);
    assert_has!(sb.verb("egress").ok(), "the proxy 127.0.0.1:3128: it answered 403");
    let heard = lab.heard();
    assert_has!(heard, "CONNECT a.test:443", "GET http://a.test/");
    assert!(!heard.contains("b.test") && !heard.contains(&format!("CONNECT {OTHER}")), "{heard}");
    assert!(!sb.verb("inspect").json().ok().contains("hunter2"));

    // With DNS, the policy sees the address behind a name.
    let sb = w.sandbox_with("--proxy http://me:hunter2@127.0.0.1:3128");
    assert_eq!(sb.sh("wget -qO- http://other.test"), "hello\n");
    assert_has!(refused(&sb, "wget -qO- http://private.test"), "private");
}
