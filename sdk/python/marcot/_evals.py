"""What the evaluation harnesses share: a sandbox that behaves as they expect of a container."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import AsyncClient, AsyncSandbox

# What harnesses run in a container so that it stays up. A sandbox stays up anyway.
IDLE = ("tail", "-f", "/dev/null")
# The options that also hold for a build. Its network is always the default, as in Docker.
FOR_BUILDS = ("backend", "cpus", "memory", "disk", "dns", "proxy")


@dataclass(frozen=True)
class Recipe:
    """How to make a sandbox: from `image`, or else from `dockerfile`."""

    image: str | None = None
    dockerfile: Path | None = None
    context: Path | None = None
    """Default: the Dockerfile's directory."""
    no_cache: bool = False
    pull: bool = False
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] | None = IDLE
    """With None, the image's."""
    options: Mapping[str, Any] = field(default_factory=dict)

    async def prepare(self, client: AsyncClient) -> str:
        """Builds the image if there is a Dockerfile, and gives its name or id."""
        if self.dockerfile is None:
            if self.image is None:
                raise ValueError("a sandbox needs an image or a Dockerfile")
            return self.image
        options = {name: value for name, value in self.options.items() if name in FOR_BUILDS}
        context = self.context or self.dockerfile.parent
        built = await client.build(
            context, file=self.dockerfile, no_cache=self.no_cache, pull=self.pull, **options
        )
        return built.image.id

    async def launch(self, client: AsyncClient, image: str, labels: Mapping[str, str]) -> AsyncSandbox:
        """Makes the sandbox, and starts its entrypoint and command in the background."""
        options: dict[str, Any] = {"history": "files", **self.options}
        options["labels"] = {**labels, **options.get("labels", {})}
        box = await client.create(image, **options)
        try:
            config = (await box.inspect()).config
            entrypoint, usual = (
                (config.entrypoint, config.cmd) if self.entrypoint is None else (self.entrypoint, ())
            )
            argv = (*(entrypoint or ()), *((usual or ()) if self.command is None else self.command))
            if argv and argv != IDLE:
                await box.background(argv, id="entrypoint")
        except BaseException:
            await box.remove(purge=True)
            raise
        return box
