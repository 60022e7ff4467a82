"""Operations that go on while their caller reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from . import types
from ._calls import AsyncSource, Call, Json, Source, Steps, run, run_async
from ._wire import decode, failure

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


@dataclass(frozen=True)
class Output:
    """A piece of a command's output. It may end within a character."""

    stream: types.Stdio
    offset: int
    """Counts stdout and stderr together. It skips what is no longer held."""
    data: bytes


def pieces(event: Json) -> bytes | None:
    return event["data"] if event["type"] == "data" else None


def events(tag: str, kind: type[T]) -> Callable[[Json], T | None]:
    return lambda event: decode(kind, event) if event["type"] == tag else None


def _outputs(event: Json) -> Output | None:
    return Output(event["stream"], event["offset"], event["data"]) if event["type"] == "output" else None


class _Stream(Generic[T]):
    def __init__(self, call: Call, pick: Callable[[Json], T | None]) -> None:
        self._call, self._pick = call, pick
        self._ended = self._closed = False

    def _next(self) -> Steps[T | None]:
        try:
            while not self._ended and not self._closed:
                event = yield from self._call.next()
                self._ended = event["type"] in ("reply", "ended")
                if (item := self._pick(event)) is not None:
                    return item
        except Exception:
            # Another thread or task may have closed it meanwhile.
            if not self._closed:
                raise
        return None

    def _close(self) -> Steps[None]:
        self._closed = True
        return self._call.close()

    def _write(self, data: AsyncSource) -> Steps[None]:
        if not (yield from self._call.pour(data)):
            raise failure("cannot write: the other end has gone", "invalid_state")


class Stream(_Stream[T]):
    """An iterator over what an operation sends. Closing it ends the operation."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (item := run(self._next())) is None:
            raise StopIteration
        return item

    def close(self) -> None:
        run(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncStream(_Stream[T]):
    """An asynchronous iterator over what an operation sends. Closing it ends the operation."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if (item := await run_async(self._next())) is None:
            raise StopAsyncIteration
        return item

    async def close(self) -> None:
        await run_async(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class _Connection(_Stream[bytes]):
    def __init__(self, call: Call) -> None:
        super().__init__(call, pieces)


class Connection(_Connection, Stream[bytes]):
    """A TCP connection in the guest, and an iterator over what comes from it."""

    def write(self, data: Source) -> None:
        run(self._write(data))

    def close_write(self) -> None:
        """Ends this direction only."""
        run(self._call.send("end"))


class AsyncConnection(_Connection, AsyncStream[bytes]):
    """A TCP connection in the guest, and an asynchronous iterator over what comes from it."""

    async def write(self, data: AsyncSource) -> None:
        await run_async(self._write(data))

    async def close_write(self) -> None:
        """Ends this direction only."""
        await run_async(self._call.send("end"))


class _Job(_Stream[Output]):
    def __init__(self, call: Call) -> None:
        super().__init__(call, _outputs)
        self.id: str = call.opening["job"]

    def _signal(self, signal: int | str) -> Steps[None]:
        request = {"sandbox": self._call.opening["sandbox"], "job": self.id, "signal": signal}
        return self._call.session.start("signal", request).done()


class Job(_Job, Stream[Output]):
    """A running command, and an iterator over its output.

    Closing it kills the command, unless that was attached to or given an `id`.
    """

    def write(self, data: Source) -> None:
        """Writes to its stdin, if it was started with one."""
        run(self._write(data))

    def close_stdin(self) -> None:
        run(self._call.send("end"))

    def resize(self, rows: int, columns: int) -> None:
        run(self._call.send("resize", rows=rows, columns=columns))

    def signal(self, signal: int | str) -> None:
        """Signals its process group. KILL reaches every descendant."""
        run(self._signal(signal))

    def wait(self) -> types.ExecResult:
        """Waits for its end. Output that has not been read is kept in memory, for the iterator."""
        return run(self._call.outcome(types.ExecResult))


class AsyncJob(_Job, AsyncStream[Output]):
    """A running command, and an asynchronous iterator over its output.

    Closing it kills the command, unless that was attached to or given an `id`.
    """

    async def write(self, data: AsyncSource) -> None:
        """Writes to its stdin, if it was started with one."""
        await run_async(self._write(data))

    async def close_stdin(self) -> None:
        await run_async(self._call.send("end"))

    async def resize(self, rows: int, columns: int) -> None:
        await run_async(self._call.send("resize", rows=rows, columns=columns))

    async def signal(self, signal: int | str) -> None:
        """Signals its process group. KILL reaches every descendant."""
        await run_async(self._signal(signal))

    async def wait(self) -> types.ExecResult:
        """Waits for its end. Output that has not been read is kept in memory, for the iterator."""
        return await run_async(self._call.outcome(types.ExecResult))
