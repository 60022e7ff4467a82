"""Sandboxes for AI agents, with undo.

with marcot.Sandbox.create("python:3.12") as box:
    before = box.exec("pip install flask").node
    box.exec("rm -rf /usr")
    box.checkout(before)
    children = box.fork(8)
"""

from . import errors, types
from ._async import AsyncClient, AsyncSandbox
from ._calls import CommandError
from ._native import VERSION as __version__
from ._streams import AsyncConnection, AsyncJob, AsyncStream, Connection, Job, Output, Stream
from ._sync import Client, Sandbox
from ._wire import MarcotError, Secret
from .errors import *  # noqa: F403
from .types import ExecResult

__all__ = [
    "AsyncClient",
    "AsyncConnection",
    "AsyncJob",
    "AsyncSandbox",
    "AsyncStream",
    "Client",
    "CommandError",
    "Connection",
    "ExecResult",
    "Job",
    "MarcotError",
    "Output",
    "Sandbox",
    "Secret",
    "Stream",
    "__version__",
    "errors",
    "types",
]
