"""Running operations.

Each procedure is written once, as a generator that yields what it waits for. `run` waits with `poll`, and
`run_async` in the event loop.
"""

from __future__ import annotations

import functools
import json
import logging
import select
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from . import _native, types
from ._wire import MarcotError, decode, encode, failure

T = TypeVar("T")
Json = dict[str, Any]
Steps = Generator[_native.Pending | Awaitable[Any], Any, T]
Source = str | bytes | bytearray | memoryview | IO[bytes] | Iterable[bytes]
AsyncSource = Source | AsyncIterable[bytes]

CHUNK = 256 << 10
log = logging.getLogger("marcot")

# The wheel's own program: where `pip install --target` puts it, and where all other installs do.
_package = Path(__file__).resolve().parent
for _prefix in _package.parents[:4:3]:
    if (_prefix / "bin/marcot").is_file():
        _native.use_program(_prefix / "bin/marcot")


class CommandError(MarcotError, code="command_failed"):
    """A command that was run with `check` did not exit with 0."""

    result: types.ExecResult


def _wait(pending: Any) -> Any:
    if not isinstance(pending, _native.Pending):
        raise TypeError("only AsyncSandbox takes an asynchronous iterable")
    try:
        while (item := pending.poll()) is None:
            poll = select.poll()
            poll.register(pending, select.POLLIN)
            poll.poll()
        return item
    finally:
        pending.close()


async def _wait_async(pending: Any) -> Any:
    # A program that has no event loop is spared the time of this import.
    import asyncio

    if not isinstance(pending, _native.Pending):
        return await pending
    try:
        while (item := pending.poll()) is None:
            loop, ready = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(pending.fileno(), ready.set)
            try:
                await ready.wait()
            finally:
                loop.remove_reader(pending.fileno())
        return item
    finally:
        pending.close()


def run(steps: Steps[T]) -> T:
    try:
        pending = next(steps)
        while True:
            try:
                item = _wait(pending)
            except BaseException as error:
                pending = steps.throw(error)
            else:
                pending = steps.send(item)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def run_async(steps: Steps[T]) -> T:
    try:
        pending = next(steps)
        while True:
            try:
                item = await _wait_async(pending)
            except BaseException as error:
                pending = steps.throw(error)
            else:
                pending = steps.send(item)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


@dataclass
class Session:
    """What a client and all of its sandboxes share."""

    native: _native.Client
    on_progress: Callable[[types.Progress], object] | None
    on_output: Callable[[bytes], object] | None

    def start(self, operation: str, arguments: Json) -> Call:
        return Call(self, self.native.start(operation, encode(arguments)))


def _parsed(item: tuple[str, bytes | None]) -> Json:
    message: Json = json.loads(item[0])
    if message["type"] == "error":
        raise failure(**message["error"])
    return message if item[1] is None else message | {"data": item[1]}


class Call:
    def __init__(self, session: Session, native: _native.Call) -> None:
        self.session, self.native = session, native
        # The event that `until` waited for.
        self.opening: Json = {}

    def next(self) -> Steps[Json]:
        """The next event, or after the last one the reply."""
        while True:
            message = _parsed((yield self.native.next()))
            if message["type"] == "notice":
                log.warning("%s", message["message"])
            elif message["type"] != "progress":
                return message
            elif self.session.on_progress:
                self.session.on_progress(decode(types.Progress, message))

    def outcome(self, kind: type[T]) -> Steps[T]:
        """The reply. Events are kept for whoever reads them later."""
        return decode(kind, _parsed((yield self.native.outcome()))["reply"])

    def close(self) -> Steps[None]:
        self.native.cancel()
        yield self.native.outcome()

    def send(self, kind: str, **fields: Any) -> Steps[bool]:
        """Says whether the operation still took it."""
        data = fields.pop("data", None)
        answer = _parsed((yield self.native.send(encode({"type": kind, **fields}), data)))
        return bool(answer["type"] == "sent")

    def pour(self, source: AsyncSource) -> Steps[bool]:
        """Says whether the operation took all of it."""
        if isinstance(source, str | bytes | bytearray | memoryview):
            view = memoryview(source.encode() if isinstance(source, str) else source).cast("B")
            for start in range(0, len(view), CHUNK):
                if not (yield from self.send("data", data=bytes(view[start : start + CHUNK]))):
                    return False
            return True
        if isinstance(source, AsyncIterable):
            pieces = aiter(source)
            while (piece := (yield anext(pieces, None))) is not None:
                if not (yield from self.pour(piece)):
                    return False
            return True
        if hasattr(source, "read"):
            # `read1` does not wait for a pipe to fill the whole chunk.
            read = functools.partial(getattr(source, "read1", source.read), CHUNK)
            source = iter(lambda: read() or b"", b"")
        for piece in source:
            if not (yield from self.pour(piece)):
                return False
        return True

    def _guarded(self, steps: Steps[T]) -> Steps[T]:
        """Whatever interrupts the steps ends the operation too."""
        try:
            return (yield from steps)
        except GeneratorExit:
            self.native.cancel()
            raise
        except BaseException:
            yield from self.close()
            raise

    def _through(self, source: AsyncSource | None, last: str, content: list[bytes]) -> Steps[Json]:
        if source is not None and (yield from self.pour(source)):
            yield from self.send("end")
        while (message := (yield from self.next()))["type"] != last:
            if message["type"] == "reply":
                raise failure(f"the operation ended without `{last}`", "internal")
            if message["type"] == "data":
                content.append(message["data"])
            elif message["type"] == "output" and self.session.on_output:
                self.session.on_output(message["data"])
        return message

    def until(self, event: str) -> Steps[Call]:
        self.opening = yield from self._guarded(self._through(None, event, []))
        return self

    def done(self) -> Steps[None]:
        yield from self.until("reply")

    def read(self) -> Steps[bytes]:
        content: list[bytes] = []
        yield from self._guarded(self._through(None, "reply", content))
        return b"".join(content)

    def ask(self, kind: type[T], field: str | None = None, source: AsyncSource | None = None) -> Steps[T]:
        """The reply, or one field of it."""
        reply = (yield from self._guarded(self._through(source, "reply", [])))["reply"]
        return decode(kind, reply[field] if field else reply)

    def write(self, kind: type[T], source: Any) -> Steps[T]:
        """Unlike `ask`, it fails if the source is None."""
        return self.ask(kind, None, [source])

    def execute(self, source: AsyncSource | None, check: bool) -> Steps[types.ExecResult]:
        result = yield from self.ask(types.ExecResult, None, source)
        if check and result.exit_code != 0:
            how = "timed out" if result.timed_out else f"exited with {result.exit_code}"
            said = (result.stderr or result.stdout).strip()[-2000:]
            raise failure(f"the command {how}{said and ': '}{said}", "command_failed", result=result)
        return result
