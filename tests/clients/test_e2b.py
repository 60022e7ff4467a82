"""What every generation of the `e2b` package does. It runs with 2.31 and with the newest release."""

import asyncio
import http.server
import io
import json
import random
import socket
import subprocess
import threading
import urllib.parse
from datetime import datetime, timedelta, timezone

import pytest
from conftest import PATIENCE
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from e2b_rig import LONG, box, e2b_server, fetch, sh, site, start_web, until  # noqa: F401

# ruff: noqa: F811


def left(sandbox):
    return sandbox.get_info().end_at - datetime.now(timezone.utc)


def test_a_sandbox_has_manual_history_and_a_kill_purges_it(home):
    sandbox = Sandbox.create(timeout=LONG, metadata={"team": "a=b & c"})
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.state) == (
        "base",
        {"team": "a=b & c"},
        SandboxState.RUNNING,
    )
    assert sandbox.is_running()
    ours = home.data("inspect", sandbox.sandbox_id)
    assert ours["history"] == "manual"

    assert sandbox.kill() and not sandbox.kill()
    assert not sandbox.is_running()
    assert home.run("show", ours["head"], check=False).returncode == 1
    with pytest.raises(NotFoundException):
        sandbox.get_info()
    with pytest.raises(SandboxException, match="was not found"):
        sandbox.commands.run("true")


def test_listing_filters_by_metadata_and_state_and_goes_page_by_page(box):
    group = {"group": "50% of a&b"}
    with (
        Sandbox.create(timeout=LONG, metadata=group) as old,
        Sandbox.create(timeout=LONG, metadata=group) as new,
    ):
        pages = Sandbox.list(SandboxQuery(metadata=group), limit=1)
        assert [it.sandbox_id for it in pages.next_items()] == [new.sandbox_id] and pages.has_next
        assert [it.sandbox_id for it in pages.next_items()] == [old.sandbox_id] and not pages.has_next
        old.pause()
        paused = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
        assert [it.sandbox_id for it in paused] == [old.sandbox_id]


def test_keys_and_tokens_are_checked(box, site, home):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_0123")
    envd = box.get_host(49983)
    for path in "/files?path=/etc/passwd", "/health":
        assert fetch(site, envd, path)[0] == 401
        assert fetch(site, envd, path, **{"X-Access-Token": site.token})[0] == 401
    assert fetch(site, envd, "/process.Process/List", b"{}")[0] == 401
    # The refusal comes while the body is still owed.
    with socket.create_connection(("127.0.0.1", site.port), PATIENCE) as client:
        client.sendall(b"POST /sandboxes HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 401")

    other = home.run("create", "builtin:busybox").stdout.strip()
    assert not Sandbox.kill(other)
    home.run("rm", "-f", other)
    with pytest.raises(SandboxException, match="does not grant"):
        Sandbox.create(f"rootfs:{home.path}")


def test_commands_run_as_user_in_its_home(box):
    assert (
        sh(box, "echo $(id -un) $PWD $HOME $MADE_WITH $E2B_SANDBOX") == "user /home/user /home/user this true"
    )
    assert sh(box, "echo $(id -un) $PWD $A", user="root", envs={"A": "'b\"'"}) == "root /root 'b\"'"
    assert sh(box, "pwd", cwd="/tmp") == "/tmp"
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sh(box, "true", cwd="/nowhere")
    with pytest.raises(AuthenticationException, match="nobody-at-all"):
        sh(box, "true", user="nobody-at-all")


def test_a_command_gives_both_streams_and_its_exit_code(box):
    seen = []
    with pytest.raises(CommandExitException) as failed:
        sh(box, r"printf '\xe2\x82'; sleep 0.1; printf '\xac'; echo bad >&2; exit 3", on_stdout=seen.append)
    assert (failed.value.stdout, failed.value.stderr, failed.value.exit_code) == ("€", "bad\n", 3)
    assert seen == ["€"]
    assert sh(box, "seq 300000") == "\n".join(map(str, range(1, 300001)))


def test_a_commands_timeout_kills_it(box):
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 1000", timeout=1)
    until(lambda: not box.commands.list())


def test_a_background_command_is_listed_fed_and_killed_by_its_real_pid(box):
    first = box.commands.run("read; echo $$; cat", background=True, stdin=True, timeout=0)
    assert [(it.pid, it.cmd, it.args[-1]) for it in box.commands.list()] == [
        (first.pid, "/bin/bash", "read; echo $$; cat")
    ]
    first.disconnect()
    again = box.commands.connect(first.pid, timeout=PATIENCE)
    box.commands.send_stdin(first.pid, "go\nfed")
    box.commands.close_stdin(first.pid)
    assert again.wait().stdout == f"{first.pid}\nfed"

    sleeper = box.commands.run("sleep 1000", background=True, timeout=0)
    with pytest.raises(SandboxException, match="takes no input"):
        box.commands.send_stdin(sleeper.pid, "x")
    assert sleeper.kill()
    with pytest.raises(CommandExitException, match="-1"):
        sleeper.wait()
    assert not sleeper.kill()


def test_a_terminal_takes_keys_and_a_new_size(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80), timeout=0)
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=99))
    box.pty.send_stdin(terminal.pid, b"echo $(stty size) $TERM; exit\n")
    screen = []
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"31 99 xterm-256color" in b"".join(screen)


def test_files_keep_every_byte_in_every_kind_of_upload(box):
    data = random.Random(1).randbytes(3 << 20)
    for options in {}, {"gzip": True}, {"use_octet_stream": True}:
        written = box.files.write("new/dir/data.bin", data, **options)
        assert (written.name, written.path) == ("data.bin", "/home/user/new/dir/data.bin")
        assert box.files.read("~/new/dir/data.bin", format="bytes") == data
        box.files.remove("new")
    box.files.write("stream", io.BytesIO(data))
    assert b"".join(box.files.read("stream", format="stream")) == data
    texts = {"/tmp/é €.txt": "één", '/tmp/"quoted"': "", "a/b": "c"}
    box.files.write_files([{"path": path, "data": text} for path, text in texts.items()])
    assert {path: box.files.read(path) for path in texts} == texts

    with pytest.raises(NotFoundException):
        box.files.read("missing")
    with pytest.raises(InvalidArgumentException, match="directory"):
        box.files.read("/tmp")
    with pytest.raises(SandboxException, match="Permission denied"):
        box.files.write("/etc/mine", data)
    box.files.write("/etc/mine", "root's", user="root")


def test_files_are_described_listed_moved_and_removed(box):
    assert box.files.make_dir("tree/sub") and not box.files.make_dir("tree/sub")
    box.files.write("tree/sub/file", "12345")
    sh(box, "ln -s sub tree/link")
    info = box.files.get_info("tree/sub/file")
    assert (info.type, info.size, info.mode, info.permissions) == (FileType.FILE, 5, 0o644, "-rw-r--r--")
    assert (info.owner, info.group) == ("user", "user") and info.modified_time.year >= 2025
    assert [(it.name, it.symlink_target) for it in box.files.list("tree")] == [("link", "sub"), ("sub", None)]
    assert box.files.list("tree", depth=2)[-1].path == "/home/user/tree/sub/file"
    assert box.files.rename("tree/sub/file", "tree/other/name").name == "name"
    box.files.remove("tree")
    assert not box.files.exists("tree")
    with pytest.raises(NotFoundException):
        box.files.list("tree")


def test_a_signed_url_is_good_for_one_path_and_one_direction(box, site):
    def visit(url, body=None):
        parts = urllib.parse.urlsplit(url)
        return fetch(site, parts.netloc, f"{parts.path}?{parts.query}", body)

    assert visit(box.upload_url("signed", use_signature_expiration=LONG), b"by URL")[0] == 200
    url = box.download_url("signed")
    assert visit(url) == (200, b"by URL")
    assert visit(url, b"overwritten")[0] == 401
    assert visit(url.replace("path=signed", "path=other"))[0] == 401
    assert visit(box.download_url("signed", use_signature_expiration=-10))[0] == 401


def test_a_watcher_reports_changes(box):
    box.files.make_dir("watched/below")
    watcher, seen = box.files.watch_dir("watched", recursive=True), []

    def reports(*kinds):
        def has_all():
            seen.extend((event.name, event.type) for event in watcher.get_new_events())
            return all(("below/file", kind) in seen for kind in kinds)

        return until(has_all)

    box.files.write("watched/below/file", "x")
    assert reports(FilesystemEventType.CREATE, FilesystemEventType.WRITE)
    box.files.remove("watched/below/file")
    assert reports(FilesystemEventType.REMOVE)
    watcher.stop()
    with pytest.raises(NotFoundException):
        box.files.watch_dir("missing")


def test_the_async_client_streams_output_and_changes(box):
    async def scenario():
        sandbox, changes = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
        await sandbox.files.make_dir("streamed")
        watcher = await sandbox.files.watch_dir("streamed", changes.put_nowait, timeout=0)
        runs = [sandbox.commands.run(f"touch streamed/same; echo {k}", timeout=PATIENCE) for k in range(5)]
        assert [it.stdout for it in await asyncio.gather(*runs)] == [f"{k}\n" for k in range(5)]
        change = await asyncio.wait_for(changes.get(), PATIENCE)
        assert (change.name, change.type) == ("same", FilesystemEventType.CREATE)
        await watcher.stop()

    asyncio.run(scenario())


def test_metrics_describe_the_present(box):
    web = start_web(box)
    (now,) = box.get_metrics()
    web.kill()
    assert now.cpu_count >= 1 and 0 <= now.cpu_used_pct <= 100 and now.mem_total > now.mem_used > 1 << 20
    assert box.get_metrics(end=datetime.now() - timedelta(hours=1)) == []


def test_a_timeout_can_be_moved_and_connect_only_extends_it():
    sandbox = Sandbox.create(timeout=LONG)
    sandbox.connect(timeout=10)
    assert left(sandbox) > timedelta(seconds=LONG / 2)
    sandbox.connect(timeout=LONG * 4)
    assert left(sandbox) > timedelta(seconds=LONG * 3)
    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sandbox.set_timeout(1)
    with pytest.raises(SandboxException, match="was not found"):
        sleeper.wait()
    assert not Sandbox.kill(sandbox.sandbox_id)


def test_a_killed_server_loses_no_process_and_no_timeout(box, site, home):
    reader = box.commands.run("head -n 1", background=True, stdin=True, timeout=0)
    reader.disconnect()
    doomed = Sandbox.create(timeout=LONG)
    doomed.set_timeout(3)
    site.kill()
    until(lambda: doomed.sandbox_id not in home.run("ls", "-aq").stdout)
    site.start()
    again = box.commands.connect(reader.pid, timeout=PATIENCE)
    box.commands.send_stdin(reader.pid, "still here\n")
    assert again.wait().stdout == "still here\n"


def test_pause_keeps_processes_until_connect(home, backend):
    with Sandbox.create(timeout=LONG) as sandbox:
        reader = sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0)
        reader.disconnect()
        assert sandbox.pause() and not sandbox.pause()
        assert not sandbox.is_running() and sandbox.get_info().state == SandboxState.PAUSED
        with pytest.raises(SandboxException, match="was not found"):
            sandbox.files.exists("/")
        state = home.data("inspect", sandbox.sandbox_id)["state"]
        assert state == {"vm": "suspended", "namespace": "paused"}[backend]

        sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=LONG)
        again = sandbox.commands.connect(reader.pid, timeout=PATIENCE)
        sandbox.commands.send_stdin(reader.pid, "resumed\n")
        assert again.wait().stdout == "resumed\n"

        sandbox.files.write("kept", "yes")
        sandbox.commands.run("sleep 1000", background=True, timeout=0).disconnect()
        sandbox.pause(keep_memory=False)
        sandbox.connect()
        assert (sandbox.files.read("kept"), sandbox.commands.list()) == ("yes", [])


def test_a_sandbox_can_pause_at_its_timeout_and_resume_on_use():
    with Sandbox.create(timeout=LONG, lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.files.write("kept", "yes")
        sandbox.set_timeout(1)
        until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert sandbox.files.read("kept") == "yes"
        assert sandbox.get_info().state == SandboxState.RUNNING and left(sandbox) > timedelta(seconds=10)


def test_a_snapshot_outlives_its_sandbox_as_a_template(backend):
    with Sandbox.create(timeout=LONG) as source:
        source.files.write("state", "then")
        sleeper = source.commands.run("sleep 1000", background=True, timeout=0)
        sleeper.disconnect()
        snapshot = source.create_snapshot()
        source.files.write("state", "later")
        assert [it.snapshot_id for it in source.list_snapshots().next_items()] == [snapshot.snapshot_id]
    with Sandbox.create(snapshot.snapshot_id, timeout=LONG) as copy:
        assert sh(copy, "cat state; id -un") == "thenuser"
        assert [it.pid for it in copy.commands.list()] == ([sleeper.pid] if backend == "vm" else [])
    assert Sandbox.delete_snapshot(snapshot.snapshot_id) and not Sandbox.delete_snapshot(snapshot.snapshot_id)
    with pytest.raises(SandboxException, match="no such snapshot"):
        Sandbox.create(snapshot.snapshot_id)


def test_a_port_is_reached_by_host_name(box, site):
    web, host = start_web(box), box.get_host(8000)
    assert host == f"8000-{box.sandbox_id}.localhost:{site.port}"
    status, body = fetch(site, host, "/sandboxes?a=%20", b"x" * (3 << 20), Origin="https://app.example")
    seen = json.loads(body)
    assert (status, seen["path"], seen["headers"]["host"], seen["size"]) == (
        200,
        "/sandboxes?a=%20",
        host,
        3 << 20,
    )

    with (
        socket.create_connection(("127.0.0.1", site.port), PATIENCE) as client,
        client.makefile("rb") as replies,
    ):
        client.sendall(
            f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode()
        )
        assert replies.readline().startswith(b"HTTP/1.1 101")
        until(lambda: replies.readline() == b"\r\n")
        client.sendall(b"both ways\n")
        assert replies.readline() == b"BOTH WAYS\n"

    web.kill()
    until(lambda: web.pid not in [it.pid for it in box.commands.list()])
    status, body = fetch(site, host)
    assert status == 502 and b"port is not open" in body
    assert fetch(site, box.get_host(49999))[0] == 403


def test_ports_can_be_private_and_get_another_host_name(site):
    network = {"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"}
    with Sandbox.create(timeout=LONG, network=network) as sandbox:
        start_web(sandbox)
        host = sandbox.get_host(8000)
        assert fetch(site, host)[0] == 403
        _, body = fetch(site, host, **{"E2B-Traffic-Access-Token": sandbox.traffic_access_token})
        headers = json.loads(body)["headers"]
        assert headers["host"] == "localhost:8000" and "e2b-traffic-access-token" not in headers


@pytest.fixture(scope="module")
def outside():
    """A web server at two addresses that count as public. They exist only in this network namespace."""
    addresses = ["203.0.113.1", "203.0.113.2"]
    for address in addresses:
        subprocess.run(["ip", "address", "replace", address, "dev", "lo"], check=True)
    with http.server.ThreadingHTTPServer(("", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield addresses, server.server_port
        server.shutdown()


def test_network_rules_hold_from_the_start_and_change_live(outside):
    (first, second), port = outside

    def reached(sandbox):
        script = f"for a in {first} {second}; do if (: </dev/tcp/$a/{port}) 2>&-; then echo $a; fi; done"
        return sh(sandbox, script).split()

    with Sandbox.create(timeout=LONG, allow_internet_access=False) as sandbox:
        assert reached(sandbox) == []
        for rules, expected in [
            ({"deny_out": ["0.0.0.0/0"], "allow_out": [first]}, [first]),
            ({"deny_out": ["203.0.113.0/24"], "allow_out": [second]}, [second]),
            ({}, [first, second]),
        ]:
            sandbox.update_network(rules)
            assert reached(sandbox) == expected
            assert sandbox.get_info().network["allow_out"] == rules.get("allow_out", [])
        with pytest.raises(SandboxException, match="does not grant"):
            sandbox.update_network({"allow_out": ["host"]})


def test_what_is_not_served_says_so(box):
    rules = {"example.com": [{"transform": {"headers": {"A": "b"}}}]}
    for call in [
        lambda: Sandbox.create(network={"rules": rules}),
        lambda: Sandbox.create(volume_mounts={"/data": "name"}),
        lambda: Sandbox.create(mcp={"duckduckgo": {}}),
        lambda: box.files.write("file", "", metadata={"a": "b"}),
    ]:
        with pytest.raises(SandboxException, match="marcot does not serve"):
            call()
