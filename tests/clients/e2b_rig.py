"""What the tests of the E2B packages share. They run under scripts/offline."""

import http.client
import os
import socket
import time

import pytest
from conftest import PATIENCE
from e2b import Sandbox

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these tests under scripts/offline"

# Long enough for any test on any machine.
LONG = 1800
# A web server that says what it was asked, and echoes the bytes of a connection that it has upgraded.
WEB = """
import http.server, json
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if self.headers["Upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
            while data := self.rfile.read1(100):
                self.wfile.write(data.upper())
            return
        size = len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"path": self.path, "headers": headers, "size": size}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
    do_POST = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("up", flush=True)
server.serve_forever()
"""


def point_at(server):
    """Always both URLs, since the SDK's default is E2B's own service."""
    os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_API_KEY=server.token)
    return server


@pytest.fixture(scope="module")
def e2b_server(serve, debian, backend, home):
    # The first start imports the image and boots a template, which may outlast a request of the SDK.
    home.run("run", debian, "true", backend=backend)
    return serve("--default-image", debian, backend=backend)


@pytest.fixture(autouse=True)
def site(e2b_server):
    """The server, at which the SDK points."""
    return point_at(e2b_server)


@pytest.fixture(scope="module")
def box(e2b_server):
    """A sandbox for the tests that leave it running."""
    point_at(e2b_server)
    with Sandbox.create(timeout=LONG, envs={"MADE_WITH": "this"}) as sandbox:
        yield sandbox


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not (result := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def sh(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=PATIENCE, **options).stdout.strip()


def start_web(sandbox):
    sandbox.files.write("web.py", WEB)
    web = sandbox.commands.run("exec python3 web.py 2>/dev/null", background=True, timeout=0)
    assert next(iter(web))[0].startswith("up")
    web.disconnect()
    return web


def fetch(server, host, path="/", body=None, **headers):
    """A request to the server under another name, as if that name led to it. Returns status and body."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST" if body else "GET", path, body, {"Host": host} | headers)
    reply = connection.getresponse()
    return reply.status, reply.read()
