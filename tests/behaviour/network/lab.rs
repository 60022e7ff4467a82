//! A small internet in a network namespace with no route out. It needs root.
//!
//! While a [`Lab`] lives, the test's thread is inside it, and so is every process that the test starts.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::harness::*;

/// `a.test`, `www.a.test` and `b.test`.
pub const SHARED: &str = "203.0.113.10";
/// `a.test` too.
pub const SHARED_V6: &str = "2001:db8::10";
/// `other.test`.
pub const OTHER: &str = "203.0.113.20";
/// `private.test`.
pub const PRIVATE: &str = "10.9.9.9";
/// Where systemd-resolved has its stub, and the lab's /etc/resolv.conf points.
const STUB: &str = "127.0.0.53";

pub struct Lab<'a> {
    world: &'a World,
    servers: Vec<Running>,
    /// The namespaces and the directory to go back to.
    outside: ([File; 2], PathBuf),
}

fn unshare(flags: UnshareFlags) {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(flags) }.expect("the test needs namespaces of its own");
}

impl<'a> Lab<'a> {
    /// With its addresses, and no server.
    pub fn new(world: &'a World) -> Lab<'a> {
        let namespaces =
            ["net", "mnt"].map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap());
        let lab = Lab { world, servers: Vec::new(), outside: (namespaces, std::env::current_dir().unwrap()) };
        world.end_server();
        unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS);
        world.write("resolv.conf", format!("nameserver {STUB}\noptions edns0 trust-ad\nsearch .\n"));
        world.write("hosts", format!("127.0.0.1 localhost\n{OTHER} listed.test\n"));
        let script = format!(
            "mount --make-rprivate /
            for file in resolv.conf hosts; do mount --bind $file /etc/$file; done
            ip link set lo up
            for address in {SHARED} {OTHER} {PRIVATE}; do ip address add $address dev lo; done
            ip address add {SHARED_V6} dev lo nodad
            echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start"
        );
        assert!(
            Command::new("sh").args(["-ec", &script]).current_dir(&world.dir).status().unwrap().success()
        );
        lab
    }

    /// With dnsmasq, and on every address the servers of `servers.py`. They serve the directory `site`, and
    /// their certificate is signed by `ca.pem`.
    pub fn serving(world: &'a World) -> Lab<'a> {
        let mut lab = Lab::new(world);
        world.write("servers.py", include_str!("servers.py"));
        world.host_sh(
            "mkdir site && echo hello > site/index.html
            make='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
            $make -subj /CN=authority -keyout ca.key -out ca.pem
            $make -subj /CN=site -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:a.test,DNS:b.test,DNS:other.test",
        );
        let mut zone = vec![
            format!("a.test,{SHARED},{SHARED_V6}"),
            format!("www.a.test,b.test,{SHARED}"),
            format!("other.test,{OTHER}"),
            format!("private.test,{PRIVATE}"),
            // Nothing is at its IPv6 address.
            format!("halfway.test,{SHARED},2001:db8::dead"),
        ];
        zone.extend((1..=200).map(|number| format!("many.test,198.51.100.{number}")));
        world.write("zone", zone.iter().map(|record| format!("host-record={record}\n")).collect::<String>());
        let dnsmasq = format!(
            "--no-daemon --conf-file=zone --no-resolv --no-hosts --local=/test/ --bind-interfaces --log-queries \
             --listen-address={STUB},{OTHER} --cname=alias.test,a.test --txt-record=a.test,some-text"
        );
        lab.start(world.host("/usr/sbin/dnsmasq", dnsmasq), "started");
        lab.start(world.host("/usr/bin/python3", "-I servers.py"), "ready");
        lab
    }

    /// Runs a server until the lab ends, and waits until it prints `ready`.
    pub fn start(&mut self, server: Cmd, ready: &str) {
        let mut server = server.in_shell(r#"exec "$0" "$@" 2>&1"#).spawn();
        server.expect(ready);
        self.servers.push(server);
    }

    /// All that the servers have printed: each query, and each request as `HOST METHOD PATH`.
    pub fn heard(&self) -> String {
        // Whatever came before these has been printed once they have.
        let mark = format!("{}.test", self.world.name());
        self.world.host("getent", ["hosts", &mark]).run();
        self.world.host_sh(&format!("busybox wget -qO- http://{OTHER}/?{mark}"));
        eventually("the servers have caught up", || {
            self.servers[..2].iter().all(|it| it.stdout().contains(&mark))
        });
        self.servers.iter().map(Running::stdout).collect()
    }
}

impl Drop for Lab<'_> {
    fn drop(&mut self) {
        self.servers.clear();
        self.world.end_server();
        // Threads that were started meanwhile share this one's root.
        unshare(UnshareFlags::FS);
        for namespace in &self.outside.0 {
            move_into_link_name_space(namespace.as_fd(), None).unwrap();
        }
        std::env::set_current_dir(&self.outside.1).unwrap();
    }
}
