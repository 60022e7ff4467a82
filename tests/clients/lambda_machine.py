"""A stand-in for one Lambda MicroVM: an image's real program in namespaces of its own, behind a proxy.

Its network is a loopback on which the stand-in plays the resolver, the metadata service, the way to S3 and a
web site. A machine starts its program anew, where AWS restores a snapshot of it.
"""

import contextlib
import ctypes
import http.client
import json
import os
import select
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import PATIENCE

HOOKS = "/aws/lambda-microvms/runtime/v1"
METADATA, SITE, RESOLVER = "169.254.169.254", "203.0.113.10", "127.0.0.2"
KEYS = {"AccessKeyId": "marcot", "SecretAccessKey": "open-sesame"}
# How a TLS hello begins.
TLS_HELLO = bytes.fromhex("16030100a5010000a10303") + bytes(160)
START = f"""
ip link set lo up
for address in {METADATA} {SITE}; do ip address add $address dev lo; done
echo nameserver {RESOLVER} > resolv.conf
mount --bind resolv.conf /etc/resolv.conf
mount --bind "$0" /usr/local/bin
mount --bind lib /var/lib
echo ready
"$@" >> log 2>&1 || true
while sleep 1000; do :; done
"""


def background(work, *args):
    def run():
        with contextlib.suppress(OSError):
            work(*args)

    threading.Thread(target=run, daemon=True).start()


def accept_all(listener, answer):
    def run():
        while True:
            background(answer, listener.accept()[0])

    background(run)


def read_head(connection):
    """The first line and the headers of a request or a reply. Nothing beyond them is read."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (byte := connection.recv(1)):
            raise ConnectionError
        head += byte
    first, *lines = head.decode().strip().split("\r\n")
    return first, {name.lower(): value.strip() for name, value in (it.split(":", 1) for it in lines)}


def write_head(connection, first, headers):
    lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    connection.sendall("\r\n".join(lines).encode())


def reply(connection, status, body=""):
    with connection:
        write_head(connection, f"HTTP/1.1 {status} -", {"content-length": len(body), "connection": "close"})
        connection.sendall(body.encode())
        # A body that is still on its way must not turn the reply into a reset.
        socket.socket.shutdown(connection, socket.SHUT_WR)
        while socket.socket.recv(connection, 1 << 16):
            pass


def cut(connection):
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def relay(one, other):
    """Until either ends. One thread does both directions, as a TLS socket needs."""
    with one, other:
        while True:
            held = [it for it in (one, other) if hasattr(it, "pending") and it.pending()]
            for source in held or select.select([one, other], [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                (other if source is one else one).sendall(data)


def descendants(pid):
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from descendants(child)


class Machine:
    def __init__(self, directory, image, s3_port):
        """`image` has the `directory` of its files, its `env` and `command`, and the `port` of its hooks."""
        self.directory, self.hook_port = directory, image.port
        self.sockets, self.connections, self.hooks, self.visitors = [], [], [], []
        (directory / "lib").mkdir(parents=True)
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "AWS_ENDPOINT_URL": "http://127.0.0.1:4566"}
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self.process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *apart, "bash", "-ec", START, image.directory, *image.command],
            cwd=directory,
            env=env | image.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        assert self.process.stdout.readline() == b"ready\n"
        self.network = os.open(f"/proc/{self.process.pid}/ns/net", os.O_RDONLY)
        self.listen(
            "127.0.0.1", 4566, lambda it: self.relay(it, socket.create_connection(("127.0.0.1", s3_port)))
        )
        self.listen(METADATA, 80, self.metadata)
        self.listen(SITE, 80, lambda it: read_head(it) and reply(it, 200, "the site\n"))
        self.listen(SITE, 7, lambda it: self.connections.append(it) or it.sendall(b"connected\n"))
        resolver = self.socket(socket.SOCK_DGRAM)
        resolver.bind((RESOLVER, 53))
        background(self.resolve, resolver)

    def socket(self, kind=socket.SOCK_STREAM):
        def make():
            assert ctypes.CDLL(None).setns(self.network, 0) == 0
            return socket.socket(socket.AF_INET, kind)

        with ThreadPoolExecutor(1) as thread:
            self.sockets.append(made := thread.submit(make).result())
        return made

    def listen(self, address, port, answer):
        listener = self.socket()
        listener.bind((address, port))
        listener.listen()
        accept_all(listener, answer)

    def connect(self, port):
        connection = self.socket()
        connection.connect(("127.0.0.1", port))
        return connection

    def relay(self, one, other):
        self.connections += [one, other]
        relay(one, other)

    def metadata(self, connection):
        first, _ = read_head(connection)
        self.visitors.append(first)
        keys = json.dumps(KEYS | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"})
        reply(connection, 200, keys if "/security-credentials/role" in first else "role")

    @staticmethod
    def resolve(resolver):
        """Every name has the site's address."""
        while True:
            query, asker = resolver.recvfrom(1500)
            if not query:
                return
            question = query[12 : query.index(0, 12) + 5]
            record = bytes.fromhex("c00c000100010000003c0004") + socket.inet_aton(SITE)
            is_a = question[-4:-2] == b"\0\1"
            resolver.sendto(
                query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_a, 0, 0, 0, 0]) + question + record * is_a, asker
            )

    def request(self, port, path, body=b"{}", headers=()):
        """The status of a POST from the machine's own loopback."""
        client = http.client.HTTPConnection("127.0.0.1", port)
        client.sock = self.connect(port)
        client.sock.settimeout(PATIENCE)
        with contextlib.closing(client):
            client.request("POST", path, body, {"content-type": "application/json", **dict(headers)})
            return client.getresponse().status

    def hook(self, name, **body):
        try:
            status = self.request(self.hook_port, f"{HOOKS}/{name}", json.dumps(body))
        except OSError:
            status = None
        self.hooks.append((name, status))
        return status

    def is_up(self):
        """Waits until its program listens or has ended, and greets it as something on the platform does."""
        while True:
            try:
                with self.connect(self.hook_port) as connection:
                    return connection.sendall(TLS_HELLO) is None
            except ConnectionRefusedError:
                if "sleep" in map(self.name_of, descendants(self.process.pid)):
                    return False
                time.sleep(0.02)

    @staticmethod
    def name_of(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/comm").read_text().strip()

    def signal(self, number, only=None):
        for pid in list(descendants(self.process.pid)):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if only is None or only in Path(f"/proc/{pid}/cmdline").read_text().split("\0"):
                    os.kill(pid, number)

    def freeze(self):
        # Twice, for a child that was born meanwhile.
        for _ in range(2):
            self.signal(signal.SIGSTOP)

    def end(self):
        self.process.kill()
        self.process.communicate()
        for it in self.sockets + self.connections:
            cut(it)
            it.close()
        os.close(self.network)
