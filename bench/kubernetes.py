"""What a sandbox costs on a cluster. `make bench-kubernetes` runs this inside `scripts/cluster`."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from conftest import BUSYBOX
from kubernetes_rig import SANDBOXES, Space

COUNT = 10


def median_ms(work: Callable[[int], object]) -> str:
    times = []
    for number in range(COUNT):
        start = time.monotonic()
        work(number)
        times.append(time.monotonic() - start)
    return f"{statistics.median(times) * 1000:.0f} ms"


def metric(k: Space, name: str, *labels: str) -> float:
    lines = k.kubectl("get", "--raw", "/metrics").splitlines()
    wanted = [it for it in lines if it.startswith(name + "{") and all(label in it for label in labels)]
    return sum(float(it.rsplit(" ", 1)[1]) for it in wanted)


def writes(k: Space) -> float:
    kinds, verbs = ["pods", "jobs", "secrets", "events"], ["create", "update", "delete"]
    pairs = [(f'resource="{kind}"', f'operation="{verb}"') for kind in kinds for verb in verbs]
    return sum(metric(k, "etcd_requests_total", *pair) for pair in pairs)


def bare_pod(k: Space, number: int) -> None:
    k.kubectl("run", f"bare-{number}", "--image=localhost/marcot:test", "--command", "--", "sleep", "600")
    k.kubectl("wait", "--for=condition=Ready", f"pod/bare-{number}")


def in_pod(k: Space, name: str, field: str) -> int:
    """The sum of a field of their status over the Pod's processes, in KiB."""
    script = f"cat /proc/[0-9]*/status | grep ^{field}:"
    lines = k.kubectl("exec", k.pod(name)["metadata"]["name"], "--", "sh", "-c", script).splitlines()
    return sum(int(line.split()[1]) for line in lines)


def main(k: Space) -> None:
    print("a bare Pod, until it is ready:", median_ms(lambda number: bare_pod(k, number)))
    k.kubectl("delete", "pods", "--all", "--now")
    before = writes(k)
    print("create:", median_ms(lambda number: k.run("create", "--name", f"box{number}", BUSYBOX)))
    print(f"writes to etcd for each: {(writes(k) - before) / COUNT:.1f}")
    before = writes(k)
    print("exec:", median_ms(lambda number: k.sh("box0", f"echo {number} > /file")))
    print(f"writes to etcd for each: {(writes(k) - before) / COUNT:.1f}")
    objects = k.get("pods,jobs,secrets", f"--selector={SANDBOXES}", "--show-managed-fields")
    print(
        f"objects for each, as JSON: {len(json.dumps(objects, separators=(',', ':'))) / COUNT / 1000:.1f} kB"
    )
    print(f"ls of {COUNT}:", median_ms(lambda _: k.run("ls")))
    print(f"private memory of an idle namespace Pod: {in_pod(k, 'box1', 'RssAnon') / 1024:.1f} MiB")
    print("fork:", median_ms(lambda number: k.run("fork", "box0", "--name", f"twin{number}")))
    k.clear()


with tempfile.TemporaryDirectory() as directory:
    main(Space("bench", Path(directory)))
