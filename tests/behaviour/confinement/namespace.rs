//! Root in a `namespace` guest. Were a guard missing, each attempt would touch only a canary, or change nothing.

use std::io::ErrorKind;
use std::net::TcpListener;

use super::outside::{assert_apart, held, mounts};
use crate::harness::process::Process;
use crate::harness::*;

const NAMESPACES: &str = "user mnt pid net ipc uts cgroup";

/// Each script must fail, and not for want of its program.
#[track_caller]
fn assert_refused<S: AsRef<str>>(sb: &Sandbox, scripts: impl IntoIterator<Item = S>) {
    for script in scripts {
        let output = sb.exec("", script.as_ref()).run();
        assert!((1..124).contains(&output.status), "{}: {output:?}", script.as_ref());
    }
}

pub fn the_hosts_files_are_out_of_reach(t: &World) {
    t.host_sh("mkdir -m 777 open; echo alive > open/canary; chmod 666 open/canary");
    let look = || t.host_sh("find open -printf '%p %m %s %T@\n'; cat open/canary");
    let (before, open, sb) = (look(), t.dir.join("open").display().to_string(), t.sandbox());
    for root in ["", "/../../..", "/proc/self/root/../..", "/proc/1/root", "/proc/1/cwd/../.."] {
        assert_refused(&sb, ["cat", "echo dead >", "rm"].map(|verb| format!("{verb} {root}{open}/canary")));
    }
    assert_eq!(sb.sh("find / -path /proc -prune -o -path /sys -prune -o -name canary -print"), "");
    for (place, _) in mounts(&sb.guest_process()) {
        assert!(
            ["", "proc", "sys", "dev", "run", "etc"].contains(&place.split('/').nth(1).unwrap()),
            "{place}"
        );
    }

    // Capture and restore work outside the guest, where this link would lead somewhere.
    let plain = sb.node("mkdir way; echo guest > way/canary; touch way/new");
    let linked = sb.node(&format!("rm -r way; ln -s {open} way"));
    t.marcot(format!("cat {linked}:/work/way/canary")).fails(Code::NotFound, "");
    assert!(sb.read("way/canary").is_err() && sb.write("way/canary", b"dead").is_err());
    sb.verb("checkout").arg(plain).ok();
    assert_eq!(sb.sh("cat way/canary"), "guest\n");
    sb.verb("checkout").arg(linked).ok();
    sb.verb("rm -f").ok();
    assert_eq!(look(), before);
}

pub fn the_hosts_processes_and_ports_are_out_of_reach(t: &World) {
    let marker = t.name();
    let mut canary = t.host("sh", ["-c", "echo $$; read end", &marker]).spawn();
    canary.expect("\n");
    let pid = canary.stdout().trim().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();

    let sb = t.sandbox();
    assert_apart(&sb.guest_process(), &Process::find(pid.parse().unwrap()).unwrap(), NAMESPACES);
    assert_eq!(sb.argv("", "ps -o comm").ok(), "COMMAND\nmarcot-agent\nps\n");
    // The guest may have a process of its own with that number.
    sb.exec("", &format!("kill -KILL {pid}")).run();
    assert_refused(&sb, [format!("nc -w 5 127.0.0.1 {}", listener.local_addr().unwrap().port())]);
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    canary.send("\n");
    canary.wait().exits(0);
}

pub fn devices_and_kernel_settings_are_out_of_reach(t: &World) {
    let sb = t.sandbox();
    let devices =
        "for it in /dev/* /dev/*/*; do if [ -c $it -o -b $it ] && [ ! -L $it ]; then echo $it; fi; done";
    assert_eq!(
        sb.sh(devices).replace("/dev/", "").replace('\n', " "),
        "full null random tty urandom zero pts/ptmx "
    );
    // These open each setting for writing, and write nothing.
    let settings = "find /proc/sys /proc/sysrq-trigger /proc/irq /sys/kernel /sys/module -type f 2> /dev/null | {
                        while read it; do tried=$((tried + 1)); if true 2> /dev/null >> $it; then echo $it; fi; done
                        [ $tried -gt 100 ]; }";
    assert_eq!(sb.sh(settings), "");
    assert_refused(
        &sb,
        [
            "mknod another-null c 1 3",
            "mkdir place; mount -t tmpfs none place",
            "mount -o remount,bind,rw /proc/sys",
            "umount /proc/sys",
            "unshare -U true",
            "hostname $(hostname)",
            "dmesg",
        ],
    );
}

/// Without the filter, each would find fault with its arguments, or succeed.
pub fn the_kernels_riskiest_calls_are_refused(t: &World) {
    use libc::{SYS_add_key, SYS_bpf, SYS_clone3, SYS_io_uring_setup, SYS_keyctl, SYS_perf_event_open};
    let calls = [SYS_add_key, SYS_bpf, SYS_clone3, SYS_io_uring_setup, SYS_keyctl, SYS_perf_event_open];
    let script = "import ctypes, errno, sys
for number in sys.argv[1:]:
    ctypes.CDLL(None, use_errno=True).syscall(int(number), 0, 0, 0, 0, 0)
    print(errno.errorcode[ctypes.get_errno()])";
    let run = t.run("", t.debian(), ["python3", "-c", script]);
    let errors = run.args(Vec::from(calls.map(|number| number.to_string()))).ok();
    let is_refusal = |error: &&str| ["EPERM", "ENOSYS"].contains(error);
    assert_eq!(errors.lines().filter(is_refusal).count(), calls.len(), "{errors}");
}

pub fn the_agent_and_its_channel_are_out_of_reach(t: &World) {
    let sb = t.sandbox();
    assert_eq!(sb.sh("cat /proc/1/comm; sleep 600 &"), "marcot-agent\n");
    let agent = sb.guest_process();
    let channel = std::fs::read_link(format!("/proc/{}/fd/3", agent.pid)).unwrap().display().to_string();
    assert_has!(channel, "socket:");
    let workloads = agent.descendants();
    assert!(!workloads.is_empty() && workloads.iter().all(|it| !held(it).contains(&channel)));

    let parts = ["fd/3", "mem", "exe", "environ", "task/1/mem", "root/etc/passwd"];
    assert_refused(&sb, parts.map(|part| format!("true < /proc/1/{part}")));
    assert_refused(&sb, ["readlink /proc/1/fd/3", "true >> /proc/1/mem", "nsenter -t 1 -m true"]);
    sb.sh("kill -STOP 1; kill -KILL 1");
    assert_eq!(sb.sh("echo answered"), "answered\n");
}

pub fn another_sandbox_is_out_of_reach(t: &World) {
    let (sb, other) = (t.sandbox(), t.sandbox());
    let places = "/work /tmp /run /dev/shm";
    other.sh(&format!("for dir in {places}; do echo alive > $dir/canary; done; sleep 600 &"));
    assert_apart(&sb.guest_process(), &other.guest_process(), NAMESPACES);

    let id = other.supervisor().read("cmdline").split('\0').nth(3).unwrap().to_owned();
    let dir = t.home().join("sandboxes").join(id);
    let files = ["socket", "guest/layer/upper/work/canary"].map(|path| dir.join(path));
    assert!(files.iter().all(|path| path.exists()));
    assert_refused(&sb, files.map(|path| format!("stat {}", path.display())));
    assert_refused(&sb, places.split(' ').map(|dir| format!("cat {dir}/canary")));
    assert_refused(&sb, ["pidof sleep"]);

    // The two share the image's files on the host.
    sb.sh(&format!("echo dead > /etc/passwd; for dir in {places}; do echo dead > $dir/canary; done"));
    let look = format!(
        "pidof sleep > /dev/null; grep -c ^root: /etc/passwd; for dir in {places}; do cat $dir/canary; done"
    );
    assert_eq!(other.sh(&look), format!("1\n{}", "alive\n".repeat(4)));
}
