//! The gateway beside slirp4netns and pasta, in a network namespace with no route out.
//!
//! The same clients run in each one's guest namespace, against the same servers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use marcot::api::SandboxInfo;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::rig::{Goal, MB, Rig, amount, compare, in_turns, memory, shell, time};

const SERVER: &str = "203.0.113.10";
const ECHO: u16 = 7;
const FLOOD: u16 = 19;

type Row = (&'static str, Goal, fn(u32) -> f64);

/// A process that ends with this.
struct Background(Child);

impl Background {
    fn new(line: &str) -> Background {
        let mut command = shell(&format!("exec {line}"));
        Background(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn namespace(pid: u32) -> String {
    format!("/proc/{pid}/ns/net")
}

fn is_elsewhere(pid: u32) -> bool {
    std::fs::read_link(namespace(pid)).ok() != std::fs::read_link("/proc/thread-self/ns/net").ok()
}

/// The first descendant that has another network namespace.
fn guest_of(pid: u32) -> Option<u32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    let children: String =
        threads.flat_map(|it| std::fs::read_to_string(it.path().join("children"))).collect();
    let mut children = children.split_whitespace().flat_map(str::parse);
    children.find_map(|child| if is_elsewhere(child) { Some(child) } else { guest_of(child) })
}

/// Does work on a thread in the network namespace of a process.
fn inside<T: Send>(pid: u32, work: impl FnOnce() -> T + Send) -> T {
    let enter =
        || move_into_link_name_space(std::fs::File::open(namespace(pid)).unwrap().as_fd(), None).unwrap();
    std::thread::scope(|scope| scope.spawn(|| (enter(), work()).1).join().unwrap())
}

fn until(what: &str, holds: impl Fn() -> bool) {
    let ready = (0..300).any(|_| holds() || (std::thread::sleep(Duration::from_millis(100)), false).1);
    assert!(ready, "waited in vain until {what}");
}

/// An empty namespace, and the program that `line` names to connect it, given its process.
fn peer(line: fn(u32) -> String) -> (u32, [Background; 2]) {
    let holder = Background::new("unshare --map-root-user --net sleep 3600");
    let pid = holder.0.id();
    until("there is a namespace", || is_elsewhere(pid));
    let program = Background::new(&line(pid));
    until(&format!("`{}` works", line(pid)), || inside(pid, || TcpStream::connect((SERVER, ECHO)).is_ok()));
    (pid, [program, holder])
}

/// Its threads end with the benchmark.
fn serve(port: u16, answer: fn(TcpStream)) {
    let listener = TcpListener::bind((SERVER, port)).unwrap();
    rustix::net::listen(&listener, 4096).unwrap();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|it| drop(std::thread::spawn(move || answer(it))))
    });
}

/// The seconds that 1 GiB takes.
fn bulk(pid: u32, direction: &str) -> f64 {
    let run = || {
        Command::new("iperf3")
            .args(format!("-c {SERVER} -t 3 --json {direction}").split_whitespace())
            .output()
    };
    // The server needs a moment between two runs.
    std::thread::sleep(Duration::from_millis(300));
    let report: serde_json::Value = serde_json::from_slice(&inside(pid, run).unwrap().stdout).unwrap();
    let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
    f64::from(1 << 30) * 8.0 / rate.unwrap_or_else(|| panic!("iperf3: {}", report["error"]))
}

fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect((SERVER, port)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream
}

fn exchange(mut stream: &TcpStream) {
    stream.write_all(b"ping\n").and_then(|()| stream.read_exact(&mut [0; 5])).unwrap();
}

fn at_once() -> Vec<TcpStream> {
    let streams: Vec<_> = (0..1000).map(|_| connect(ECHO)).collect();
    streams.iter().for_each(exchange);
    streams
}

fn timed(pid: u32, work: fn()) -> f64 {
    let start = Instant::now();
    inside(pid, work);
    start.elapsed().as_secs_f64()
}

pub fn measure(rig: &Rig) {
    let (home, debian) = (&rig.home, &rig.debian);
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let work = || {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        // pasta wants an interface with a route to copy. This one leads to its own other end.
        time(&mut shell(&format!(
            "ip link set lo up && ip address add {SERVER} dev lo && ip link add out type veth peer name back &&
            ip address add 192.0.2.2/24 dev out && ip link set out up && ip link set back up &&
            ip route add default via 192.0.2.1"
        )));
        let _server = Background::new(&format!("iperf3 --server --bind {SERVER}"));
        serve(ECHO, |stream| drop(std::io::copy(&mut &stream, &mut &stream)));
        serve(FLOOD, |mut stream| drop(std::io::copy(&mut std::io::repeat(0).take(256 << 20), &mut stream)));

        home.time(&format!("create --name net --backend namespace --proxy none {debian}"));
        let supervisor = home.ask::<SandboxInfo>("inspect net").pid.unwrap();
        let ours = guest_of(supervisor).expect("the sandbox has no guest");
        let (slirp, _slirp) = peer(|pid| format!("slirp4netns --configure --mtu=65520 {pid} tap0"));
        let (pasta, _pasta) = peer(|pid| {
            let ports = "-t none -u none -T none -U none";
            format!("pasta --foreground --runas 0 --config-net -4 {ports} {pid}")
        });
        let rows: [Row; 4] = [
            ("1 GiB of TCP from the guest", Goal::Within(1.0), |pid| bulk(pid, "")),
            ("1 GiB of TCP to the guest", Goal::Within(1.0), |pid| bulk(pid, "--reverse")),
            ("1,000 connections at once", Goal::None, |pid| timed(pid, || drop(at_once()))),
            ("1,000 connections in a row", Goal::None, |pid| {
                timed(pid, || (0..1000).for_each(|_| exchange(&connect(ECHO))))
            }),
        ];
        for (work, goal, run) in rows {
            let [ours, slirp, pasta] =
                in_turns(3, [&mut || run(ours), &mut || run(slirp), &mut || run(pasta)]);
            compare(&format!("`namespace`: {work}"), ours, ("slirp4netns", slirp), goal);
            compare("the same", ours, ("pasta", pasta), Goal::None);
        }

        let private = || memory(supervisor, "smaps_rollup", "Anonymous:");
        let open = inside(ours, at_once);
        amount(
            "`namespace`: the supervisor's private memory with 1,000 connections",
            private(),
            Some(32.0 * MB),
        );
        drop(open);
        let unread: Vec<_> = inside(ours, || (0..100).map(|_| connect(FLOOD)).collect());
        std::thread::sleep(Duration::from_secs(3));
        amount(
            "`namespace`: the same with 100 downloads of 256 MiB that nobody reads",
            private(),
            Some(64.0 * MB),
        );
        drop(unread);
        home.time("rm -f net");
    };
    std::thread::scope(|scope| scope.spawn(work).join().unwrap());
}
