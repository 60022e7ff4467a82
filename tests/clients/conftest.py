"""Fixtures for the tests that drive marcot through other programs' clients. They need only pytest.

`MARCOT_BIN` names the program, and `MARCOT_FIXTURES` the directory that `scripts/fixtures` fills.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("MARCOT_BIN", ROOT / "target/debug/marcot")).resolve()
FIXTURES = Path(os.environ.get("MARCOT_FIXTURES", ROOT / "target/fixtures")).resolve()
BUSYBOX = "builtin:busybox"
DEBIAN = f"rootfs:{FIXTURES / 'debian.tar'}"
# In the form that some releases of the E2B SDK insist on.
TOKEN = "e2b_" + "0123456789abcdef" * 3
# Only there to turn a hang into a failure.
PATIENCE = int(os.environ.get("MARCOT_TEST_PATIENCE", "300"))

# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def eventually(what, holds):
    start = time.monotonic()
    while not (value := holds()):
        waited = time.monotonic() - start
        assert waited < PATIENCE, f"waited in vain until {what}"
        time.sleep(min(0.02 + waited / 5, 0.5))
    return value


def fails(error, code, *named):
    assert error["code"] == code and all(part in error["message"] for part in named), error


class Home:
    """A MARCOT_HOME, and the CLI on it."""

    def __init__(self, path):
        self.path = path
        self.has_kernel = False

    def env(self, backend="namespace", **more):
        """The environment for a program that is to use this home."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("MARCOT_", "E2B_"))}
        ours = {"MARCOT_HOME": str(self.path), "MARCOT_BIN": str(BINARY)}
        if backend:
            ours["MARCOT_BACKEND"] = backend
        if backend == "vm" and not self.has_kernel:
            self.run("kernel", "install", FIXTURES / "kernel.deb")
            self.has_kernel = True
        return kept | ours | more

    def run(self, *words, backend="namespace", check=True, env=None, **options):
        """Runs the CLI, and returns the finished process, with its output as text."""
        done = subprocess.run(
            [BINARY, *map(str, words)],
            env=self.env(backend, **(env or {})),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
            **options,
        )
        assert not check or done.returncode == 0, f"marcot {words}: {done.stdout}{done.stderr}"
        return done

    def data(self, *words, **options):
        """The `data` that the CLI prints with --json."""
        return json.loads(self.run("--json", *words, **options).stdout)["data"]

    def clear(self):
        """Removes every sandbox."""
        for name in self.run("ls", "-aq").stdout.split():
            self.run("rm", "-f", name, check=False)


class Abroad:
    """The CLI on a home, with the `env` that names a place for `--on`."""

    def __init__(self, directory, env):
        self.home, self.env = Home(directory / "home"), env

    def run(self, *words, env=None, home=None, **options):
        return (home or self.home).run(*words, backend=None, env=self.env | (env or {}), **options)

    def data(self, *words, **options):
        return json.loads(self.run("--json", *words, **options).stdout)["data"]

    def error(self, *words, **options):
        return json.loads(self.run("--json", *words, check=False, **options).stdout)["error"]

    def sh(self, sandbox, script, **options):
        return self.run("exec", sandbox, "--", "sh", "-ec", script, **options).stdout

    def spawn(self, *words, env=None):
        pipe, env = subprocess.PIPE, self.home.env(None, **self.env | (env or {}))
        return subprocess.Popen([BINARY, *words], env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def clear(self):
        for name in self.run("ls", "-aq").stdout.split():
            self.run("rm", "-f", name)


class Server:
    """`marcot serve --listen` on loopback. After `stop`, `start` brings it back on the same port."""

    def __init__(self, home, *words, backend="namespace", env=None):
        self.home, self.words, self.backend = home, words, backend
        self.env = {"MARCOT_TOKEN": TOKEN} | (env or {})
        self.token, self.port, self.url, self.process = self.env["MARCOT_TOKEN"], 0, None, None
        self.log = None

    def start(self):
        descriptor, log = tempfile.mkstemp(dir=self.home.path.parent, prefix="server-")
        self.log = Path(log)
        self.process = subprocess.Popen(
            [BINARY, "serve", "--listen", f"127.0.0.1:{self.port}", *map(str, self.words)],
            env=self.home.env(self.backend, **self.env),
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"^(https?://127\.0\.0\.1:(\d+))\n", self.log.read_text(), re.M)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        self.url, self.port = found[1], int(found[2])
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait(PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)

    def call(self, operation, /, **args):
        """Posts an operation, and returns its whole reply."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/{operation}", json.dumps(args).encode(), headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return json.load(direct.open(request, timeout=PATIENCE))
        except urllib.error.HTTPError as refusal:
            return json.load(refusal)


@pytest.fixture(scope="session")
def home():
    """One home for the whole run, so that images and templates are made once."""
    with tempfile.TemporaryDirectory(prefix="marcot-clients-") as directory:
        home = Home(Path(directory) / "home")
        yield home
        home.clear()
        home.run("gc", "--caches")


@pytest.fixture(scope="session")
def debian():
    """Debian with python3, git and curl, as an IMAGE."""
    return DEBIAN


@pytest.fixture(scope="session", params=["namespace", "vm"])
def backend(request):
    """Runs a test on each backend."""
    return request.param


@pytest.fixture(scope="module")
def serve(home):
    """Starts a server: `serve("--default-image", debian, backend="vm")`. All goes when the module ends."""
    servers = []

    def start(*words, **options):
        servers.append(Server(home, *words, **options))
        return servers[-1].start()

    yield start
    for server in servers:
        server.stop()
    home.clear()


@pytest.fixture(scope="module")
def server(serve):
    """A server on `namespace`, whose default image is busybox."""
    return serve("--default-image", BUSYBOX)
