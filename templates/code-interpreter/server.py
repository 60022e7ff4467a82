"""Answers the e2b-code-interpreter packages. Each context is a process that keeps its variables.

A kernel reads cells, each ended by a NUL, from one pipe. It writes lines of JSON to another, of which the
last for a cell has the type `end`. Its stdout and stderr are pipes too, so its children's output is not lost.
"""

import codecs
import json
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Message = dict[str, Any]

PORT = 49999
# How many seconds a cell whose client has left may ignore interrupts, before its kernel is killed.
PATIENCE = 30
BASH = r"""
trap : INT
while IFS= read -r -d '' -u "$1" __cell || (( $? > 128 )); do
  eval "$__cell" || printf '{"type":"error","name":"ExitStatus","value":"%d","traceback":""}\n' $? >&"$2"
  echo '{"type":"end"}' >&"$2"
done
"""


def bash_cell(code: str, env: dict[str, str]) -> str:
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in env.items())
    return f"{variables}eval {shlex.quote(code)}".replace("\0", "")


# How a language's kernel is started, and how it wants a cell.
LANGUAGES: dict[str, tuple[list[str], Callable[[str, dict[str, str]], str]]] = {
    "python": ([sys.executable, str(Path(__file__).with_name("kernel.py"))], lambda *cell: json.dumps(cell)),
    "bash": (["bash", "-c", BASH, "bash"], bash_cell),
}


class Refusal(Exception):
    """An HTTP status, and what to tell the client."""


def printed(stream: str, text: str) -> Message:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


class Kernel:
    def __init__(self, language: str, cwd: str) -> None:
        command, self.encode = LANGUAGES[language]
        (their_cells, cells), (replies, their_replies) = os.pipe(), os.pipe()
        self.cells, self.replies = open(cells, "wb"), open(replies, "rb", buffering=0)
        try:
            self.process = subprocess.Popen(
                [*command, str(their_cells), str(their_replies)],
                cwd=cwd,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(their_cells, their_replies),
                start_new_session=True,
            )
        finally:
            os.close(their_cells)
            os.close(their_replies)
        decoder = codecs.getincrementaldecoder("utf-8")
        self.streams = {
            self.process.stdout: ("stdout", decoder("replace")),
            self.process.stderr: ("stderr", decoder("replace")),
        }
        self.count = 0

    def signal(self, number: int) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def output(self) -> Iterator[Message]:
        """What has been printed so far. One read empties a pipe."""
        for pipe in select.select(list(self.streams), [], [], 0)[0]:
            stream, decoder = self.streams[pipe]
            if not (data := pipe.read(1 << 20)):
                del self.streams[pipe]
            elif text := decoder.decode(data):
                yield printed(stream, text)

    def run(self, code: str, env: dict[str, str], client: socket.socket) -> Iterator[Message]:
        """Runs a cell. If the client leaves, which is how it times out, the cell is interrupted."""
        self.count += 1
        yield {"type": "number_of_executions", "execution_count": self.count}
        with suppress(BrokenPipeError):
            self.cells.write(self.encode(code, env).encode(errors="replace") + b"\0")
            self.cells.flush()
        pending, left, interrupts = bytearray(), None, 0
        while True:
            ready = select.select([self.replies, *self.streams, *([] if left else [client])], [], [], 1)[0]
            if client in ready:
                left = time.monotonic()
            if left and time.monotonic() - left >= interrupts * PATIENCE / 6:
                interrupts += 1
                self.signal(signal.SIGINT if interrupts <= 6 else signal.SIGKILL)
            data = self.replies.read(1 << 20) if self.replies in ready else b""
            yield from self.output()
            if not data and (self.replies in ready or self.process.poll() is not None):
                self.signal(signal.SIGKILL)
                value = f"the kernel ended with status {self.process.wait()}, and its variables are lost"
                yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}
                return
            pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                for message in map(json.loads, lines):
                    if message["type"] == "end":
                        return
                    yield message


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        if language not in LANGUAGES:
            raise Refusal(400, f"this template runs {' and '.join(LANGUAGES)}, and not {language}")
        if not os.path.isdir(cwd):
            raise Refusal(400, f"there is no directory {cwd}")
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.kernel, self.turn = Kernel(language, cwd), threading.Lock()

    def describe(self) -> Message:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def end(self) -> None:
        self.kernel.signal(signal.SIGKILL)
        self.kernel.process.wait()

    def restart(self) -> None:
        self.end()
        with self.turn:
            self.end()
            self.kernel = Kernel(self.language, self.cwd)

    def run(self, code: str, env: dict[str, str], client: socket.socket) -> Iterator[Message]:
        with self.turn:
            if select.select([client], [], [], 0)[0]:
                return
            if self.kernel.process.poll() is not None:
                self.kernel = Kernel(self.language, self.cwd)
                yield printed("stderr", "The kernel had ended, so this cell starts with no variables.\n")
            yield from self.kernel.run(code, env, client)


class Contexts:
    def __init__(self) -> None:
        self.all: dict[str, Context] = {}
        self.defaults: dict[str, str] = {}
        self.lock = threading.Lock()

    def add(self, language: str | None, cwd: str | None = None) -> Context:
        context = Context((language or "python").lower(), cwd or os.getcwd())
        self.all[context.id] = context
        return context

    def default(self, language: str | None) -> Context:
        language = (language or "python").lower()
        with self.lock:
            if self.defaults.get(language) not in self.all:
                self.defaults[language] = self.add(language).id
            return self.all[self.defaults[language]]

    def find(self, name: str) -> Context:
        if name not in self.all:
            raise Refusal(404, f"there is no context {name}")
        return self.all[name]


contexts = Contexts()


class Handler(BaseHTTPRequestHandler):
    """It speaks HTTP/1.0, where a reply ends with its connection."""

    disable_nagle_algorithm = True

    def begin(self, status: int, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def execute(self, request: Message) -> None:
        name, env = request.get("context_id"), request.get("env_vars") or {}
        if not all(key.isidentifier() and isinstance(value, str) for key, value in env.items()):
            raise Refusal(400, "an environment variable has a plain name, and text as its value")
        context = contexts.find(name) if name else contexts.default(request.get("language"))
        self.begin(200, "application/x-ndjson")
        for message in context.run(str(request.get("code", "")), env, self.connection):
            # A cell is seen to its end even if nobody listens.
            with suppress(OSError):
                self.wfile.write(json.dumps(message).encode() + b"\n")

    def route(self, request: Message) -> None:
        reply: Any = None
        match self.command, *self.path.partition("?")[0].strip("/").split("/"):
            case "POST", "execute":
                return self.execute(request)
            case "GET", "contexts":
                reply = [context.describe() for context in list(contexts.all.values())]
            case "POST", "contexts":
                reply = contexts.add(request.get("language"), request.get("cwd")).describe()
            case "POST", "contexts", name, "restart":
                contexts.find(name).restart()
            case "DELETE", "contexts", name:
                contexts.all.pop(contexts.find(name).id).end()
            case _:
                raise Refusal(404, f"the code interpreter does not serve {self.command} {self.path}")
        self.begin(200, "application/json")
        self.wfile.write(json.dumps(reply).encode())

    def answer(self) -> None:
        try:
            try:
                request = dict(json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}"))
            except (ValueError, TypeError) as error:
                raise Refusal(400, f"the request is no JSON object: {error}") from error
            self.route(request)
        except Refusal as refusal:
            self.begin(refusal.args[0], "text/plain; charset=utf-8")
            self.wfile.write(refusal.args[1].encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    contexts.default("python")
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
