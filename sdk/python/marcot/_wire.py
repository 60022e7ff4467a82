"""Python's values to JSON, and back."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import os
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, ClassVar, Literal, NoReturn, TypeVar

T = TypeVar("T")


class MarcotError(Exception):
    """A failure: its cause, and where there is one, the remedy. Each code has a subclass."""

    _by_code: ClassVar[dict[str, type[MarcotError]]] = {}

    code: str = "internal"
    """Stable, as messages are not."""
    hint: str | None = None
    started: Literal["yes", "no", "unknown"] | None = None
    """Whether the command ran, for operations that run one."""
    errno: int | None = None
    paths: Sequence[str] = ()
    """The paths that conflict."""

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code:
            cls.code, cls._by_code[code] = code, cls

    @property
    def message(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


def failure(message: str, code: str, **more: Any) -> MarcotError:
    error = MarcotError._by_code.get(code, MarcotError)(message)
    vars(error).update(more, code=code)
    return error


class Secret:
    """The value of a secret. It can be given to marcot, but not printed, pickled or turned into JSON."""

    # In a closure, where tools that walk attributes do not find it.
    __slots__ = ("_reveal",)

    def __init__(self, value: str) -> None:
        self._reveal: Callable[[], str] = lambda: value

    def __repr__(self) -> str:
        return "Secret(...)"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a Secret cannot be serialised")

    def __copy__(self) -> Secret:
        return self

    def __deepcopy__(self, memo: object) -> Secret:
        return self


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def argv(command: str | Sequence[object]) -> Sequence[object]:
    return ["sh", "-c", command] if isinstance(command, str) else command


def _plain(value: object) -> object:
    match value:
        case Secret():
            return value._reveal()
        case bytes() | bytearray() | memoryview():
            return {"base64": base64.b64encode(value).decode()}
        case os.PathLike():
            return os.fspath(value)
        case timedelta():
            return value.total_seconds()
        case Mapping():
            return dict(value)
        case Collection():
            return list(value)
    raise TypeError(f"marcot cannot take a {type(value).__name__}")


encode = json.JSONEncoder(default=_plain, allow_nan=False).encode


def untwin(text: str | None, exact: str | None) -> bytes:
    return (text or "").encode() if exact is None else base64.b64decode(exact)


def _time(text: str) -> datetime:
    """Before 3.11, Python reads neither `Z` nor nanoseconds."""
    return datetime.fromisoformat(re.sub(r"(?:\.(\d+))?Z", lambda it: f".{it[1] or '':0<6.6}+00:00", text))


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """What turns JSON into a `kind`. Fields that a newer server has added are left out."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is datetime:
        return _time
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name.rstrip("_"): (name, _decoder(it)) for name, it in typing.get_type_hints(kind).items()}
        return lambda it: kind(**{name: read(it[key]) for key, (name, read) in fields.items() if key in it})
    if origin is list:
        read = _decoder(parts[0])
        return lambda items: [read(it) for it in items]
    if origin is dict:
        read = _decoder(parts[1])
        return lambda items: {key: read(it) for key, it in items.items()}
    if type(None) in parts:
        read = _decoder(parts[0])
        return lambda it: None if it is None else read(it)
    return lambda it: it


def decode(kind: type[T], value: object) -> T:
    return typing.cast(T, _decoder(typing.cast(Any, kind))(value))
