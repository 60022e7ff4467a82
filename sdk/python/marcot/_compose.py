"""A Compose file of one service, as Inspect's tasks have them. What cannot be honoured is refused by name."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig

from ._evals import Recipe

# Keys that are options of a sandbox.
OPTIONS = {
    "working_dir": "workdir",
    "user": "user",
    "hostname": "hostname",
    "mem_limit": "memory",
    "cpus": "cpus",
    "pids_limit": "pids",
}
# Keys that make no difference to a sandbox.
MOOT = {
    "init",
    "expose",
    "stop_grace_period",
    "stdin_open",
    "tty",
    "restart",
    "pull_policy",
    "mem_reservation",
}
VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?)-([^}]*))?\}|(\{[^}]*\}?))")


def _interpolated(value: Any, variables: Mapping[str, str]) -> Any:
    def replace(match: re.Match[str]) -> str:
        bare, braced, needs_text, default, other = match.groups()
        if other:
            raise ValueError(
                f"marcot does not know ${other} in a Compose file; use ${{NAME}} or ${{NAME:-DEFAULT}}"
            )
        if not (bare or braced):
            return "$"
        found = variables.get(bare or braced)
        return found if found or (found == "" and not needs_text) else default or ""

    if isinstance(value, dict):
        return {key: _interpolated(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolated(item, variables) for item in value]
    return VARIABLE.sub(replace, value) if isinstance(value, str) else value


def _environment(given: list[str] | dict[str, str | None]) -> dict[str, str]:
    """A name alone takes this program's value."""
    if isinstance(given, list):
        given = {
            name: value if sign else None for name, sign, value in (pair.partition("=") for pair in given)
        }
    values = {name: os.environ.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in values.items() if value is not None}


def recipe(config: ComposeConfig, directory: Path, metadata: Mapping[str, Any]) -> Recipe:
    if len(config.services) != 1:
        raise ValueError(f"marcot runs one Compose service, and there are {len(config.services)}")
    sample = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()
    }
    (model,) = config.services.values()
    service = _interpolated(model.model_dump(by_alias=True, exclude_none=True), {**os.environ, **sample})

    options = {name: service.pop(key) for key, name in OPTIONS.items() if key in service}
    options |= service.pop("deploy", {}).get("resources", {}).get("limits", {})
    for name, number in (("cpus", float), ("pids", int)):
        if name in options:
            options[name] = number(options[name])
    options["env"] = _environment(service.pop("environment", {}))
    tmpfs = service.pop("tmpfs", [])
    options["tmpfs"] = [tmpfs] if isinstance(tmpfs, str) else tmpfs
    if service.get("network_mode") in ("none", "bridge"):
        options["net"] = "none" if service.pop("network_mode") == "none" else "public"
    options |= service.get("x-marcot", {})

    words = [service.pop(key, None) for key in ("entrypoint", "command")]
    entrypoint, command = (shlex.split(it) if isinstance(it, str) else it for it in words)
    image, build = service.pop("image", None), service.pop("build", None)
    refused = [
        key for key, value in service.items() if value and key not in MOOT and not key.startswith("x-")
    ]
    refused += ["networks"] * bool(config.networks) + [
        "deploy.resources.reservations.devices"
    ] * _wants_devices(config)
    if refused:
        raise ValueError(f"marcot does not support these in a Compose file: {', '.join(refused)}")
    if build is None:
        return Recipe(image=image, entrypoint=entrypoint, command=command, options=options)
    build = {"context": build} if isinstance(build, str) else build
    context = directory / build.get("context", ".")
    return Recipe(
        dockerfile=context / build.get("dockerfile", "Dockerfile"),
        context=context,
        no_cache=build.get("no_cache", False),
        pull=build.get("pull", False),
        entrypoint=entrypoint,
        command=command,
        options=options,
    )


def _wants_devices(config: ComposeConfig) -> bool:
    resources = (it.deploy.resources for it in config.services.values() if it.deploy)
    return any(it and it.reservations and it.reservations.devices for it in resources)
