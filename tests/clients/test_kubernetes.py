"""`--on kubernetes`, on a real cluster with two nodes. It runs inside `scripts/cluster`."""

import base64
import json
import os
import subprocess
import urllib.request
import uuid

import pytest
from conftest import BUSYBOX, TOKEN, Home, Server, eventually, fails
from kubernetes_rig import Space


@pytest.fixture
def k(tmp_path):
    space = Space(f"test-{uuid.uuid4().hex[:8]}", tmp_path)
    yield space
    space.clear()
    space.becomes_empty()
    space.kubectl("delete", "namespace", space.name, "--wait=false")


def test_a_sandbox_is_a_pod_that_any_client_can_drive(k, tmp_path):
    info = k.data("create", "--name", "box", "--cpus", "0.5", "-m", "256M", "--label", "team=a", BUSYBOX)
    assert (info["state"], info["options"]["cpus"]) == ("running", 0.5)
    (container,) = k.pod("box")["spec"]["containers"]
    wanted = {"cpu": "500m", "memory": str(384 << 20)}
    assert container["resources"] == {"requests": wanted, "limits": wanted}

    k.sh("box", "echo one > /note")
    k.sh("box", "rm -r /note /etc")
    k.run("undo", "box")
    other = Home(tmp_path / "other")
    assert k.sh("box", "cat /note; chown 7:7 /note; stat -c %u /note", home=other) == "one\n7\n"
    assert k.run("exec", "-i", "box", "--", "wc", "-c", input="x" * 5_000_000).stdout == "5000000\n"
    assert k.run("exec", "box", "--", "sh", "-c", "exit 3", check=False).returncode == 3
    assert k.run("ls", "-q", "--label", "team=a", home=other).stdout == "box\n"
    assert k.run("ls", "-q", "--label", "team=b").stdout == ""
    assert k.run("cat", "box~1:/note").stdout == "one\n"

    fails(k.error("create", "--name", "box", BUSYBOX), "already_exists", "box")
    fails(k.error("exec", "nobody", "--", "true"), "not_found", "nobody")
    fails(k.error("rm", "box"), "invalid_state", "running")
    fails(k.error("create", "-v", "/srv:/srv", BUSYBOX), "unsupported", "--volume")
    fails(k.error("volume", "ls"), "unsupported", "volumes")
    assert k.data("stop", "box")["state"] == "stopped" and k.run("ls", "-q").stdout == ""
    k.run("start", "box")
    assert k.sh("box", "cat /note") == "one\n"
    k.run("create", "--replace", "--name", "box", BUSYBOX)
    assert k.sh("box", "ls /note 2>/dev/null || echo new") == "new\n"
    assert {check["verdict"] for check in k.data("doctor")["checks"]} == {"ok"}


def test_each_pod_has_its_own_token_and_no_privilege(k):
    for name in ["a", "Odd_Name."]:
        k.run("create", "--name", name, BUSYBOX)
    records = k.get("secrets", "--field-selector=type=marcot/sandbox")
    tokens = {base64.b64decode(it["data"]["name"]): base64.b64decode(it["data"]["token"]) for it in records}
    pod = k.pod("a")

    def status(token):
        headers = {"Authorization": f"Bearer {token.decode()}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{pod['status']['podIP']}:7717/v1/ls", b"{}", headers)
        try:
            return urllib.request.urlopen(request).status
        except urllib.error.HTTPError as refusal:
            return refusal.status

    assert (status(tokens[b"a"]), status(tokens[b"Odd_Name."])) == (200, 401)
    init = k.kubectl("exec", pod["metadata"]["name"], "--", "cat", "/proc/1/status")
    assert "Uid:\t1000\t1000" in init and f"CapEff:\t{0:016x}" in init and f"CapBnd:\t{0xC0:016x}" in init
    assert k.sh("a", "env | grep -c -e AWS_ -e MARCOT_TOKEN || true") == "0\n"


def test_a_fork_lands_on_another_node(k):
    k.run("create", "--name", "box", "--net", "none", "-e", "WHO=parent", BUSYBOX)
    node = k.data("exec", "box", "--", "sh", "-c", "echo one > /note")["node"]
    here = k.pod("box")["spec"]["nodeName"]
    k.kubectl("cordon", here)
    try:
        forks = k.data("fork", "box", "--name", "twin", "--count", "2")["sandboxes"]
    finally:
        k.kubectl("uncordon", here)
    assert [(it["name"], it["options"]["net"]) for it in forks] == [("twin-1", "none"), ("twin-2", "none")]
    assert k.pod("twin-1")["spec"]["nodeName"] != here
    assert k.sh("twin-1", "cat /note; echo $WHO; echo two > /theirs") == "one\nparent\n"

    assert [it["path"] for it in k.data("diff", "box", "twin-1")["changes"]] == ["/theirs"]
    k.run("merge", "box", "twin-1")
    assert k.sh("box", "cat /theirs") == "two\n"
    k.run("tag", "ready", "box")
    assert [it["name"] for it in k.data("tag", "--list")["tags"]] == ["ready"]
    k.run("checkout", "twin-2", "ready")
    assert k.sh("twin-2", "cat /theirs") == "two\n"
    fails(k.error("create", "--name", "ready", BUSYBOX), "already_exists", "tag")
    assert k.data("fork", node, "--name", "early")["sandboxes"][0]["options"]["net"] == "none"
    k.run("create", "--name", "tagged", "--from", "ready")
    assert k.sh("tagged", "cat /theirs") == "two\n"
    trial = k.data(
        "tournament", "box", "--try", "true", "--try", "touch /won", "--test", "ls /won", "--apply", "early"
    )
    assert trial["winner"] == 1 and k.sh("early", "ls /won") == "/won\n"

    # All of them, or none.
    fails(k.error("fork", "box", "--name", "twin", "--count", "3"), "already_exists", "twin-")
    assert k.run("ls", "-aq").stdout.split() == ["box", "early", "tagged", "twin-1", "twin-2"]


def test_a_sandbox_whose_pod_is_lost_goes_on(k):
    first = k.data("create", "--name", "box", "-e", "WHO=me", BUSYBOX)
    k.sh("box", "echo one > /note")
    k.run("exec", "-d", "box", "--", "sh", "-c", "echo two > /uncaptured; sleep 999")
    eventually("it has written", lambda: k.run("fs", "stat", "box:/uncaptured", check=False).returncode == 0)
    k.kubectl("delete", "pod", k.pod("box")["metadata"]["name"], "--wait=false")
    done = k.run("exec", "box", "--", "sh", "-c", "cat /note /uncaptured; echo $WHO; echo three > /note")
    assert done.stdout == "one\ntwo\nme\n" and "last pushed node" in done.stderr

    k.pushed("box")
    k.kill_pod("box")
    assert k.data("inspect", "box")["state"] == "crashed"
    clients = [k.spawn("exec", "box", "--", "cat", "/note") for _ in range(2)]
    assert [it.communicate()[0] for it in clients] == ["three\n"] * 2
    k.run("undo", "box")
    assert k.sh("box", "cat /note") == "one\n"
    again = k.data("inspect", "box")
    assert [again[key] for key in ["base", "image", "created"]] == [
        first[key] for key in ["base", "image", "created"]
    ]
    assert k.data("show", "box@base")["id"] == first["base"]


def test_the_clients_files_images_and_secrets_reach_the_pod(k, tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / "file").write_text("one\n")
    (repo / "link").symlink_to("file")
    (repo / "Dockerfile").write_text(f"FROM {BUSYBOX}\nCOPY file /copied\nRUN echo built > /built\n")
    git = "git init -q; git add .; git -c user.name=a -c user.email=a@b.test commit -qm first"
    subprocess.run(["sh", "-ec", git], cwd=repo, check=True)
    k.run("build", "-t", "made:1", repo)
    secret = ["--secret-file", "KEY=env:VALUE"]
    k.run("create", "--name", "box", "--repo", repo, *secret, "made:1", env={"VALUE": "open-sesame-2"})
    assert k.sh("box", "cat /copied /built link /run/secrets/KEY") == "one\nbuilt\none\nopen-sesame-2"
    (record,) = k.get("secrets", "--field-selector=type=marcot/sandbox")
    assert not any(b"open-sesame-2" in base64.b64decode(value) for value in record["data"].values())

    k.sh("box", "echo two > file")
    k.run("apply", "box", cwd=repo)
    assert (repo / "file").read_text() == "two\n"
    k.run("sync", repo, "box:/synced")
    assert k.sh("box", "cat /synced/file") == "two\n"
    k.run("commit", "box", f"oci-archive:{tmp_path}/image.tar")
    assert k.run("run", f"oci-archive:{tmp_path}/image.tar", "--", "cat", "/synced/file").stdout == "two\n"

    # What a record names is never read on another's word.
    k.kill_pod("box")
    error = k.error("exec", "box", "--", "true", env={"VALUE": "open-sesame-2"})
    assert "KEY" in error["message"] and error["started"] == "no"
    k.run("start", "box", "--give", "KEY", env={"KEY": "open-sesame-3"})
    assert k.sh("box", "cat /run/secrets/KEY") == "open-sesame-3"


def test_run_keeps_only_what_is_named(k):
    assert k.run("run", BUSYBOX, "--", "echo", "hi").stdout == "hi\n"
    fails(k.error("run", BUSYBOX, "--", "nothing"), "command_not_found", "nothing")
    k.run("run", "-d", "--rm", BUSYBOX, "--", "true")
    k.becomes_empty()
    k.run("run", "--name", "box", BUSYBOX, "--", "touch", "/made")
    k.pushed("box")
    k.kill_pod("box")
    k.run("start", "box")
    assert k.sh("box", "ls /made") == "/made\n"


def test_vm_runs_in_a_pod_without_capabilities(k):
    k.run("create", "--name", "box", BUSYBOX, env={"MARCOT_BACKEND": "vm"})
    assert k.sh("box", "echo one > /note; uname -r") != os.uname().release + "\n"
    k.sh("box", "rm /note")
    k.run("undo", "box")
    k.run("fork", "box", "--name", "twin")
    assert k.sh("twin", "cat /note") == "one\n" and k.data("inspect", "twin")["backend"] == "vm"
    init = k.kubectl("exec", k.pod("box")["metadata"]["name"], "--", "cat", "/proc/1/status")
    assert f"CapBnd:\t{0:016x}" in init and "NoNewPrivs:\t1" in init


def test_what_keeps_a_pod_from_starting_is_reported(k):
    error = k.error("create", "--cpus", "999", BUSYBOX, env={"MARCOT_KUBERNETES_TIMEOUT": "5s"})
    fails(error, "limit_exceeded", "unschedulable", "Insufficient cpu")
    k.becomes_empty()

    k.kubectl("create", "quota", "few", "--hard=pods=1")
    eventually("the quota counts", lambda: k.get("quota")[0]["status"].get("used"))
    k.run("create", "--name", "box", BUSYBOX)
    fails(k.error("create", BUSYBOX), "limit_exceeded", "quota", "few")
    k.run("rm", "-f", "box")
    k.kubectl("delete", "quota", "few")

    k.kubectl("label", "namespace", k.name, "pod-security.kubernetes.io/enforce=baseline")
    fails(k.error("create", BUSYBOX), "permission_denied", "PodSecurity")
    k.kubectl("label", "namespace", k.name, "pod-security.kubernetes.io/enforce-")

    k.install("kubernetes", image="127.0.0.1:1/marcot:none")
    fails(k.error("create", BUSYBOX), "missing_dependency", "cannot pull", "127.0.0.1:1/marcot:none")
    k.install("kubernetes", configMapGenerator=[k.remote("s3://missing")])
    fails(k.error("create", BUSYBOX), "not_found", "s3://missing")
    k.kubectl("delete", "podtemplate", "marcot-namespace")
    fails(k.error("create", BUSYBOX), "missing_dependency", "marcot-namespace")
    fails(k.error("ls", env={"MARCOT_KUBERNETES_NAMESPACE": "default"}), "permission_denied", "forbidden")
    k.becomes_empty()


def test_nothing_is_left_of_a_client_that_dies(k):
    running = k.spawn("run", BUSYBOX, "--", "sh", "-c", "echo up; sleep 999")
    assert running.stdout.readline() == "up\n"
    waiting = k.spawn("create", "--cpus", "999", BUSYBOX, env={"MARCOT_KUBERNETES_TIMEOUT": "20s"})
    assert "unschedulable" in waiting.stderr.readline()
    # This one's Pod starts only after its death.
    nodes = ["node1", "node2"]
    k.kubectl("cordon", *nodes)
    try:
        early = k.spawn("create", BUSYBOX)
        assert "unschedulable" in early.stderr.readline()
        for client in [running, waiting, early]:
            client.kill()
            client.communicate()
    finally:
        k.kubectl("uncordon", *nodes)
    k.becomes_empty()


def test_a_held_sandbox_comes_back_and_goes_with_its_program(k):
    server = Server(k.home, env=k.env).start()
    try:
        headers = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/x-ndjson"}
        headers["Content-Type"] = "application/json"

        def hold():
            call = urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/hold", b"{}", headers))
            return call, next(line for line in map(json.loads, call) if line)["event"]["hold"]

        (short, short_id), (_long, long_id) = hold(), hold()
        for name, held in [("short", short_id), ("free", short_id), ("long", long_id)]:
            assert server.call("create", name=name, image=BUSYBOX, hold=held).get("error") is None
        assert server.call("detach", sandbox="free")["ok"]
        short.close()
        eventually("it is removed", lambda: k.run("ls", "-aq").stdout.split() == ["free", "long"])

        k.sh("long", "echo one > /note")
        k.pushed("long")
        k.kill_pod("long")
        eventually("it is back", lambda: k.data("inspect", "long")["state"] == "running")
        assert k.sh("long", "cat /note") == "one\n"
    finally:
        server.kill()
    eventually("only one is left", lambda: len(k.leftovers()) == 3)
    assert k.run("ls", "-q").stdout == "free\n"


def test_replicas_see_the_same_sandboxes_and_keep_to_their_grants(k):
    k.kubectl("create", "secret", "generic", "marcot-server", f"--from-literal=MARCOT_TOKEN={TOKEN}")
    words = ["--backend", "namespace"]
    more = [{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": it} for it in words]
    k.install("kubernetes-server", patches=[{"target": {"kind": "Deployment"}, "patch": json.dumps(more)}])
    k.kubectl("rollout", "status", "deployment/marcot-server")
    one, two = [
        {"MARCOT_ON": "", "MARCOT_HOST": f"http://{pod['status']['podIP']}:7717", "MARCOT_TOKEN": TOKEN}
        for pod in k.get("pods", "--selector=app.kubernetes.io/component=server")
    ]
    k.run("create", "--name", "box", BUSYBOX, env=one)
    k.sh("box", "echo one > /note", env=two)
    k.run("fork", "box", "--name", "twin", env=two)
    assert k.run("ls", "-q", env=one).stdout == k.run("ls", "-q").stdout == "box\ntwin\n"
    assert k.sh("twin", "cat /note", env=one) == "one\n"
    k.run("create", "--replace", "--name", "twin", BUSYBOX, env=two)
    assert k.sh("twin", "ls /note 2>/dev/null || echo new", env=one) == "new\n"

    fails(
        k.error("create", "--secret-file", "K=env:MARCOT_TOKEN", BUSYBOX, env=one),
        "permission_denied",
        "secret",
    )
    fails(k.error("create", "--allow", "host", BUSYBOX, env=one), "permission_denied", "host")
    k.run("create", "--name", "wide", "--allow", "host", BUSYBOX)
    for words in [["exec", "wide", "--", "true"], ["fork", "wide"]]:
        fails(k.error(*words, env=one), "permission_denied", "host")
