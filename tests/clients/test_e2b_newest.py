"""What only the newest `e2b` packages do, in Python and in JavaScript."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import FIXTURES, PATIENCE
from e2b import FileType, Sandbox, SandboxException, Secret, Template, Volume
from e2b_rig import LONG, box, e2b_server, sh, site, until  # noqa: F401

# ruff: noqa: F811

BY_DOMAIN = """
from e2b import Sandbox
with Sandbox.create(timeout=1800) as sandbox:
    sandbox.files.write("file", "over TLS")
    print(sandbox.commands.run("cat file", timeout=300).stdout)
"""


def test_forks_start_where_their_parent_is_and_go_their_own_ways(backend):
    with Sandbox.create(timeout=LONG, envs={"A": "b"}, metadata={"kind": "family"}) as parent:
        parent.files.write("who", "parent")
        sleeper = parent.commands.run("sleep 1000", background=True, timeout=0)
        sleeper.disconnect()
        first, second = parent.fork(count=2, timeout=LONG)
        first.files.write("who", "first")
        assert parent.files.read("who") == "parent"
    with first, second:
        assert (sh(first, "cat who; echo $A"), second.files.read("who")) == ("firstb", "parent")
        assert second.get_info().metadata == {"kind": "family"}
        assert [it.pid for it in second.commands.list()] == ([sleeper.pid] if backend == "vm" else [])


def test_a_named_snapshot_moves_and_may_leave_memory_out(box, backend):
    sleeper = box.commands.run("sleep 1000", background=True, timeout=0)
    for content in "old", "new":
        box.files.write("version", content)
        snapshot = box.create_snapshot("stage", mode="filesystem")
    sleeper.kill()
    assert Sandbox.list_snapshots(name="stage").next_items() == [snapshot]
    assert snapshot.names == ["stage:default"]
    with Sandbox.create("stage", timeout=LONG) as copy:
        assert (copy.files.read("version"), copy.commands.list()) == ("new", [])
    assert Sandbox.delete_snapshot("stage")
    if backend == "namespace":
        with pytest.raises(SandboxException, match="files only"):
            box.create_snapshot(mode="full")


def test_a_template_is_an_image_or_a_node_and_may_be_the_default(home, backend, serve):
    home.run("run", "--name", "maker", "builtin:busybox", "touch", "/made", backend=backend)
    home.run("tag", "--force", "prepared", "maker")
    home.run("commit", "maker", "committed")
    home.run("rm", "-f", "maker")
    other = serve("--default-image", "prepared", backend=backend)
    for options in {"template": "prepared"}, {"template": "committed"}, {"api_url": other.url}:
        with Sandbox.create(timeout=LONG, **options) as sandbox:
            assert sh(sandbox, "ls /made; id -un", shell=["/bin/sh", "-c"]) == "/made\nuser"
            with pytest.raises(SandboxException, match="/bin/bash"):
                sh(sandbox, "true")
    with pytest.raises(SandboxException, match="--default-image"):
        Sandbox.create(api_url=serve(backend=backend).url)


def test_one_idempotency_key_makes_one_sandbox():
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: Sandbox.create(timeout=LONG, idempotency_key="once"), range(3)))
    with made[0]:
        assert len({sandbox.sandbox_id for sandbox in made}) == 1
        with pytest.raises(SandboxException, match="another request"):
            Sandbox.create(timeout=LONG + 1, idempotency_key="once")


def test_a_reboot_can_change_the_size():
    with Sandbox.create(timeout=LONG, memory_mb=512) as sandbox:
        sandbox.files.write("kept", "yes")
        sandbox.commands.run("sleep 1000", background=True, timeout=0).disconnect()
        sandbox.pause()
        sandbox.connect(on_resume={"action": "reboot", "memory_mb": 256})
        assert (sandbox.files.read("kept"), sandbox.commands.list()) == ("yes", [])
        assert sandbox.get_metrics()[0].mem_total >> 20 == sandbox.get_info().memory_mb == 256


def test_input_can_be_streamed(box):
    counter = box.commands.run("wc -c", background=True, stdin=True, timeout=0)
    box.commands.stream_input(counter.pid, (bytes(range(256)) * 1024 for _ in range(8)), timeout=PATIENCE)
    counter.close_stdin()
    assert counter.wait().stdout == f"{2 << 20}\n"


def test_links_and_watched_changes_are_described(box):
    box.files.make_dir("described")
    watcher = box.files.watch_dir("described", include_entry=True)
    sh(box, "ln -s /tmp described/link")
    entry = until(watcher.get_new_events)[0].entry
    assert (entry.name, entry.type, entry.symlink_target_type) == ("link", FileType.SYMLINK, FileType.DIR)
    watcher.stop()


def test_what_is_not_served_says_so(box):
    for call in [
        lambda: Template.build(Template().from_image("none"), "name"),
        lambda: Volume.create("name"),
        lambda: Secret.create("name", "value"),
        lambda: box.set_paused_retention(3600),
        lambda: box.update_network({"egress_proxy": {"address": "127.0.0.1:1"}}),
    ]:
        with pytest.raises(Exception, match="marcot does not serve"):
            call()


def test_a_domain_alone_is_enough_over_tls(serve, debian, backend, tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:*.boxes.localhost", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    tls = ["--tls-cert", cert, "--tls-key", key]
    server = serve("--default-image", debian, *tls, backend=backend)
    env = {
        "E2B_DOMAIN": f"boxes.localhost:{server.port}",
        "E2B_API_KEY": server.token,
        "SSL_CERT_FILE": str(cert),
    }
    assert subprocess.check_output([sys.executable, "-c", BY_DOMAIN], env=env, text=True) == "over TLS\n"


def test_the_javascript_package():
    command = ["node", "--test", Path(__file__).with_name("e2b.test.cjs")]
    subprocess.run(
        command, env=os.environ | {"NODE_PATH": str(FIXTURES / "e2b-node/node_modules")}, check=True
    )
