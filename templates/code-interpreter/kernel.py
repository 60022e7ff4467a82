"""Runs Python cells in IPython, and reports what they show. server.py describes the pipes."""

import base64
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import charts
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

Bundle = dict[str, Any]

# The SDK's name for each kind of content. The rest is `extra`.
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/chart": "chart",
    "e2b/data": "data",
}

cells, replies = open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "w")
sending = threading.Lock()


def plain(value: Any) -> Any:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def send(**message: Any) -> None:
    """After all that was printed before it, and in one piece even if an interrupt comes."""
    line = json.dumps(message, default=plain, skipkeys=True)
    if "NaN" in line or "Infinity" in line:
        line = json.dumps(json.loads(line, parse_constant=lambda _: None))
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with sending:
            print(line, file=replies, flush=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def show(bundle: Bundle, is_main: bool) -> None:
    known = {FIELDS[kind]: content for kind, content in bundle.items() if kind in FIELDS}
    extra = {kind: content for kind, content in bundle.items() if kind not in FIELDS}
    send(type="result", is_main_result=is_main, extra=extra, **known)


def is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the module, which most cells never need."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Formatter(DisplayFormatter):
    def format(self, value: Any, include: Any = None, exclude: Any = None) -> tuple[Bundle, Bundle]:
        bundle, metadata = super().format(value, include, exclude)
        if is_a(value, "matplotlib.figure", "Figure"):
            bundle["e2b/chart"] = charts.describe(value)
        elif is_a(value, "pandas", "DataFrame"):
            bundle["e2b/data"] = {str(name): column.tolist() for name, column in value.items()}
        elif isinstance(value, str):
            bundle["text/plain"] = value
        elif type(value) in (dict, list):
            with suppress(TypeError, ValueError, RecursionError):
                bundle["application/json"] = json.loads(json.dumps(value))
        return bundle, metadata


class Hook(DisplayHook):
    """For the value of a cell's last expression."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Bundle, md_dict: Any = None) -> None:
        show(format_dict, is_main=True)

    def finish_displayhook(self) -> None:
        self._is_active = False


class Publisher(DisplayPublisher):
    """For `display`, and for figures."""

    def publish(self, data: Bundle, *_: Any, **__: Any) -> None:
        show(data, is_main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def ask_exit(self) -> None:
        os._exit(0)

    def _showtraceback(self, kind: type, value: BaseException, lines: list[str]) -> None:
        send(type="error", name=kind.__name__, value=str(value), traceback="\n".join(lines))

    def show_usage_error(self, error: Exception) -> None:
        self._showtraceback(type(error), error, [])

    system = InteractiveShell.system_raw


@contextmanager
def running(env: dict[str, str]) -> Iterator[None]:
    """Only a cell can be interrupted, and only it has its environment variables."""
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, lambda *_: None)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def each_cell() -> Iterator[Any]:
    pending = b""
    while data := cells.read1(1 << 20):
        *whole, pending = (pending + data).split(b"\0")
        yield from map(json.loads, whole)


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    for pipe in cells, replies:
        os.set_inheritable(pipe.fileno(), False)
    sys.stdout.reconfigure(line_buffering=True, write_through=False)
    # Cells import from their own directory, and nothing from this one.
    sys.path[0], sys.argv = "", [""]
    del sys.modules["charts"]
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    config = Config(HistoryManager=Config(enabled=False))
    shell = Shell.instance(
        config=config, displayhook_class=Hook, display_pub_class=Publisher, colors="nocolor"
    )
    for code, env in each_cell():
        with suppress(KeyboardInterrupt), running(env):
            shell.run_cell(code, store_history=True)
        send(type="end")


if __name__ == "__main__":
    main()
