//! Published ports and named networks.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};

use super::*;

/// Serves the sandbox's name over HTTP.
fn serve_name(sb: &Sandbox) {
    sb.sh(&format!("echo {sb} > index.html; httpd; until wget -qO- http://127.0.0.1; do sleep 0.1; done"));
}

fn published(sb: &Sandbox, port: &str) -> SocketAddr {
    sb.verb("port").arg(port).ok().trim().parse().unwrap()
}

pub fn a_published_port_leads_to_the_guest_until_it_is_taken_away(w: &World) {
    let (_lab, sb) = (Lab::new(w), w.sandbox_with("--net none -p 8080:80"));
    let get = |address: &str| w.host("busybox", format!("wget -qO- http://{address}")).run();
    get("127.0.0.1:8080").exits(1);
    serve_name(&sb);
    assert_eq!(get("127.0.0.1:8080").text().trim(), sb.name);
    get(&format!("{SHARED}:8080")).exits(1);
    w.run("-p 8080:80", BUSYBOX, "true").fails(Code::Busy, "127.0.0.1:8080");

    sb.verb(&format!("update -p [{SHARED_V6}]:8081:80 -p 0:7")).ok();
    assert_eq!(get(&format!("[{SHARED_V6}]:8081")).text().trim(), sb.name);
    sb.detach("", "nc -ll -p 7 -e sha256sum");
    sb.until("netstat -ltn | grep -q ':7 '");
    let (mut stream, mut sum) = (TcpStream::connect(published(&sb, "7")).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&noise(1 << 20)).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut sum).unwrap();
    assert_has!(sum, sha256(&noise(1 << 20)[..]));

    assert_eq!(w.fork(&sb.name, "").verb("port").ok(), "");
    sb.verb("update --unpublish 80").ok();
    TcpStream::connect("127.0.0.1:8080").unwrap_err();
}

pub fn members_of_a_network_reach_each_other_and_nobody_else_does(w: &World) {
    // No path of a socket below this would fit in an address.
    w.use_own_home(&"a long home ".repeat(10));
    let (_lab, [ours, theirs]) = (Lab::new(w), [w.name(), w.name()]);
    let member = |network: &str| w.sandbox_with(&format!("--network {network} --net none"));
    for name in [&ours, &theirs] {
        w.marcot(["network", "create", name]).ok();
    }
    let [one, two, stranger] = [&ours, &ours, &theirs].map(|network| member(network));
    let get = |from: &Sandbox, to: &str| from.exec("", &format!("wget -qO- http://{to}")).run();
    let address = |of: &Sandbox| {
        let members =
            w.marcot("network ls").data::<Networks>().networks.into_iter().flat_map(|it| it.members);
        members.into_iter().find(|it| it.sandbox == of.name).unwrap().address.to_string()
    };
    assert_has!(get(&one, &two.name).exits(1).stderr, "refused");
    serve_name(&one);
    serve_name(&two);
    let before = address(&two);
    for (from, to, name) in [(&one, &two.name, &two), (&two, &one.name, &one), (&one, &before, &two)] {
        assert_eq!(get(from, to).text().trim(), name.name);
    }
    for place in [&two.name, &before] {
        get(&stranger, place).exits(1);
    }
    stranger.verb("update --network none").ok();
    get(&stranger, &before).exits(1);

    two.verb("stop").ok();
    get(&one, &two.name).exits(1);
    stranger.verb(&format!("update --network {ours}")).ok();
    two.verb("start").ok();
    serve_name(&two);
    assert_eq!((get(&stranger, &before).text().trim(), address(&two)), (&*two.name, before));
    w.marcot(["network", "rm", &ours]).fails(Code::Busy, &ours);
    w.marcot(["network", "rm", &theirs]).ok();
    assert_eq!(w.host_sh("ip -o link | wc -l"), "1\n", "the host has no bridge");
}

pub fn udp_comes_through_a_port_and_from_a_member(w: &World) {
    let (_lab, network) = (Lab::new(w), w.name());
    w.marcot(["network", "create", &network]).ok();
    let server = w.create(&format!("--network {network} -p 0:53/udp"), w.debian());
    client(&server, "-d", "answer 53").ok();
    server.until("[ -e /ready ]");
    let (socket, mut answer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 100]);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..2 {
        socket.send_to(b"?", published(&server, "53/udp")).unwrap();
        let length = socket.recv(&mut answer).unwrap();
        assert_eq!(answer[..length], *b"10.0.2.1");
    }
    let member = w.create(&format!("--network {network}"), w.debian());
    assert_eq!(
        client(&member, "", &format!("ask {server} 53")).ok(),
        member.sh(&format!("getent hosts {member}.marcot.internal | cut -d' ' -f1"))
    );
}
