"""An environment for Harbor: `harbor run --env marcot.harbor:MarcotEnvironment`."""

from __future__ import annotations

import contextlib
import os
import posixpath
from pathlib import Path
from typing import Any, Literal

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from . import AsyncClient, AsyncSandbox, MarcotError, errors, types
from ._evals import Recipe

__all__ = ["MarcotEnvironment", "MarcotOptions"]

NETS: dict[NetworkMode, types.Net] = {
    NetworkMode.NO_NETWORK: "none",
    NetworkMode.PUBLIC: "public",
    NetworkMode.ALLOWLIST: "allowlist",
}
# What a `vm` has anyway. A task's storage is a need, and no limit.
USUAL_DISK_MB = 16 << 10
MAX_OUTPUT = 256 << 20
ROOT = "0:0"


class MarcotOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` sets."""

    backend: Literal["vm", "namespace"] | None = Field(None, description="Default: MARCOT_BACKEND, or vm.")
    history: Literal["machine", "files", "manual", "off"] = Field(
        "files", description="What each command records."
    )


class MarcotEnvironment(BaseEnvironment):
    """One trial's sandbox."""

    options_model = MarcotOptions
    options: MarcotOptions
    _sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "marcot"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def sandbox(self) -> AsyncSandbox:
        """For what Harbor has no call for, such as `undo` and `fork`."""
        if self._sandbox is None:
            raise RuntimeError("the environment is not running")
        return self._sandbox

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise ValueError(f"marcot runs one image, and {self.environment_name} has a {COMPOSE_FILE_NAME}")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )
        for mount in self._host_mounts:
            if mount["type"] != "bind":
                raise ValueError(
                    f"marcot mounts directories of the host, and {mount['target']} is a {mount['type']}"
                )

    def _settings(self) -> dict[str, Any]:
        memory, disk = self._effective_memory_mb, self._effective_storage_mb or 0
        settings = {
            "backend": self.options.backend,
            "history": self.options.history,
            "cpus": self._effective_cpus,
            "memory": memory and memory << 20,
            "disk": disk << 20 if disk > USUAL_DISK_MB else None,
            "workdir": self.task_env_config.workdir,
            "env": self._startup_env(),
            "net": NETS[self.network_policy.network_mode],
            "allow": self.network_policy.allowed_hosts,
            "mounts": [
                f"{it['source']}:{it['target']}{':ro' * ('read_only' in it)}" for it in self._host_mounts
            ],
        }
        return {name: value for name, value in settings.items() if value}

    async def start(self, force_build: bool) -> None:
        client, image, context = (
            AsyncClient._default(),
            self.task_env_config.docker_image,
            self.environment_dir,
        )
        is_built = should_use_prebuilt_docker_image(context, docker_image=image, force_build=force_build)
        recipe = Recipe(image, None if is_built else context / DOCKERFILE_NAME, options=self._settings())
        try:
            image = await recipe.prepare(client)
        except MarcotError as error:
            raise SandboxBuildFailedError(str(error)) from error
        self._sandbox = await recipe.launch(client, image, {"harbor.session": self.session_id})
        mounted = {mount["target"] for mount in self._host_mounts}
        await self.ensure_dirs(
            [path for path in self._mount_targets(writable_only=True) if path not in mounted]
        )
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox is None:
            return
        with contextlib.suppress(errors.NotFoundError):
            if delete:
                await sandbox.remove(purge=True)
            else:
                await sandbox.detach()
                await sandbox.kill()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.update(
            net=NETS[network_policy.network_mode],
            allow=network_policy.allowed_hosts,
            remove_rules=self.network_policy.allowed_hosts,
        )

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        result = await self.sandbox.exec(
            ["bash", "-c", command],
            workdir=cwd,
            env=self._merge_env(env),
            timeout=timeout_sec,
            user=None if user is None else str(user),
            max_output=MAX_OUTPUT,
        )
        if report := self._output_callback():
            if result.stdout:
                await report(result.stdout, "stdout")
            if result.stderr:
                await report(result.stderr, "stderr")
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        code = -1 if result.exit_code is None else result.exit_code
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=code)

    async def _upload(self, source: str, target: str, directory: str) -> None:
        await self.sandbox.files.mkdir(posixpath.join("/", directory), user=ROOT, parents=True)
        await self.sandbox.files.copy_in(source, target, user=ROOT, follow=True)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._upload(os.fspath(source_path), target_path, posixpath.dirname(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload(f"{source_dir}/.", target_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self.sandbox.files.copy_out(source_path, target_path, follow=True)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        await self.sandbox.files.copy_out(f"{source_dir}/.", target_dir)
