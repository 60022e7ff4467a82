"""The sandbox `marcot` for Inspect AI, which finds it by this package's entry point."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    is_dockerfile,
    parse_compose_yaml,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncClient, AsyncSandbox, MarcotError, _compose, errors
from ._evals import Recipe

__all__ = ["MarcotConfig", "MarcotSandboxEnvironment"]

# As for Inspect's own Docker sandbox, when a task names none.
DEFAULT_IMAGE = "python:3.12-bookworm"
LABEL = "inspect.task"


class MarcotConfig(BaseModel, frozen=True, extra="forbid"):
    """A sandbox from `image`, or else from `dockerfile`."""

    image: str = DEFAULT_IMAGE
    dockerfile: str | None = None
    options: dict[str, Any] = {}
    """As for `Sandbox.create`. There is no network unless they give one."""

    def __hash__(self) -> int:
        return hash((self.image, self.dockerfile))


def _recipe(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, Any]) -> Recipe:
    if isinstance(config, ComposeConfig):
        return _compose.recipe(config, Path.cwd(), metadata)
    if isinstance(config, str) and config.endswith((".yaml", ".yml")):
        return _compose.recipe(parse_compose_yaml(config), Path(config).resolve().parent, metadata)
    if isinstance(config, str):
        config = MarcotConfig(dockerfile=config) if is_dockerfile(config) else MarcotConfig(image=config)
    config = config or MarcotConfig()
    if not isinstance(config, MarcotConfig):
        raise TypeError(
            f"marcot takes an image, a Dockerfile, a Compose file or a MarcotConfig, not {config!r}"
        )
    offline = {} if config.options.keys() & {"net", "allow", "network"} else {"net": "none"}
    dockerfile = Path(config.dockerfile).resolve() if config.dockerfile else None
    return Recipe(image=config.image, dockerfile=dockerfile, options={**offline, **config.options})


@contextlib.contextmanager
def _as_inspect_expects(path: str) -> Iterator[None]:
    try:
        yield
    except (errors.InvalidStateError, errors.GuestFailedError) as error:
        raise SandboxUnavailableError(str(error)) from error
    except MarcotError as error:
        if error.errno is None:
            raise
        # This makes the subclass that belongs to the number.
        raise OSError(error.errno, os.strerror(error.errno), path) from error


@sandboxenv(name="marcot")
class MarcotSandboxEnvironment(SandboxEnvironment):
    """One sample's sandbox."""

    # The samples that have not been cleaned up, and the images that this run has built.
    _live: ClassVar[dict[str, tuple[SandboxEnvironmentConfigType | None, AsyncSandbox]]] = {}
    _built: ClassVar[dict[tuple[Path, Path | None], str]] = {}

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox
        """For what Inspect has no call for, such as `undo` and `fork`."""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else MarcotConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int | None:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def _image(cls, recipe: Recipe) -> str:
        if recipe.dockerfile is None:
            return await recipe.prepare(AsyncClient._default())
        key = (recipe.dockerfile, recipe.context)
        if key not in cls._built:
            cls._built[key] = await recipe.prepare(AsyncClient._default())
        return cls._built[key]

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        recipe = _recipe(config, {})
        # A path that depends on a sample's metadata is built when that sample starts.
        if recipe.dockerfile and recipe.dockerfile.is_file():
            cls._built.pop((recipe.dockerfile, recipe.context), None)
            await cls._image(recipe)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        recipe = _recipe(config, metadata)
        sandbox = await recipe.launch(AsyncClient._default(), await cls._image(recipe), {LABEL: task_name})
        cls._live[sandbox.name] = (config, sandbox)
        return {"default": cls(sandbox)}

    @classmethod
    async def _remove(cls, sandbox: AsyncSandbox) -> None:
        with contextlib.suppress(errors.NotFoundError):
            await sandbox.remove(purge=True)
        cls._live.pop(sandbox.name, None)

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await cls._remove(environment.as_type(cls).sandbox)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        cls._built.clear()
        for sandbox in [sandbox for own, sandbox in cls._live.values() if own == config]:
            if cleanup:
                await cls._remove(sandbox)
            else:
                del cls._live[sandbox.name]
                await sandbox.detach()
                print(f"Kept the sandbox {sandbox.name}; `inspect sandbox cleanup marcot` removes it.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        client = AsyncClient._default()
        names = [info.name for info in await client.ls(all=True, labels=[LABEL])]
        if id is not None and id not in names:
            raise ValueError(f"Inspect has made no sandbox named {id}")
        for name in names if id is None else [id]:
            await cls._remove(AsyncSandbox(name, client))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _as_inspect_expects(cmd[0] if cmd else ""):
            try:
                result = await self.sandbox.exec(
                    cmd, input=input, workdir=cwd, env=env, user=user, timeout=timeout, max_output=limit
                )
            except errors.CommandNotFoundError as error:
                return ExecResult(success=False, returncode=127, stdout="", stderr=error.message)
            except errors.NotExecutableError as error:
                raise PermissionError(error.message) from error
            except (errors.NotFoundError, errors.InvalidArgumentError) as error:
                # The user or the directory is missing, unless it is the sandbox.
                await self._require_running()
                return ExecResult(success=False, returncode=126, stdout="", stderr=error.message)
        if result.timed_out:
            message = f"The command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, result.stdout + result.stderr, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout + result.stderr
            )
        code = -1 if result.exit_code is None else result.exit_code
        return ExecResult(success=code == 0, returncode=code, stdout=result.stdout, stderr=result.stderr)

    async def _require_running(self) -> None:
        try:
            await self.sandbox.stats()
        except MarcotError as error:
            raise SandboxUnavailableError(str(error)) from error

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_expects(file):
            await self.sandbox.files.write(file, contents, user=user, parents=True)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _as_inspect_expects(file):
            content = await self.sandbox.files.read(file, user=user, length=limit + 1)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        try:
            await self._require_running()
        except SandboxUnavailableError as error:
            raise ConnectionError(str(error)) from error
        words = ["marcot", "shell", *(["-u", user] if user else []), self.sandbox.name]
        return SandboxConnection(type="marcot", command=shlex.join(words), container=self.sandbox.name)
