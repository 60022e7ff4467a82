"""The sandbox for Inspect AI: Inspect's own checks, and whole evaluations through its command line."""

import asyncio
import os
import subprocess
import sys
from unittest import mock

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from marcot.inspect_ai import MarcotConfig, MarcotSandboxEnvironment

pytestmark = pytest.mark.anyio

# Some checks need a file that the user may not read, so that is not root. Others give `adduser` ten seconds,
# which Debian's, in Perl, can exceed on a busy emulated machine.
IMAGE = """
FROM {base}
COPY --chmod=755 <<'END' /usr/local/sbin/adduser
#!/bin/sh
for name; do :; done
exec useradd -m "$name"
END
RUN adduser agent
USER agent
WORKDIR /home/agent
"""
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run():
    async def solve(state, generate):
        result = await sandbox().exec(["sh", "-c", state.input_text])
        state.output = ModelOutput.from_content("none", result.stdout + result.stderr)
        return state
    return solve

@task
def demo():
    def sample(word):
        script = "echo $(cat /built given made) $WORD $(id -un)"
        setup = "#!/bin/sh\\nuntil [ -e /tmp/up ]; do sleep 0.1; done; echo made >> made"
        target, files = f"built {word} made {word} nobody", {"given": f"{word} "}
        return Sample(script, target=target, files=files, setup=setup, metadata={"word": word})
    return Task([sample("one"), sample("two")], solver=run(), scorer=exact(), sandbox="marcot")
"""
COMPOSE = """
services:
  default:
    build: {context: image}
    command: sh -c 'touch /tmp/up; sleep $$((60 * 60))'
    init: true
    user: nobody
    working_dir: /tmp
    network_mode: none
    environment: ["WORD=${SAMPLE_METADATA_WORD:-none}"]
"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def start(home, backend):
    """Starts a sample's sandbox."""
    with mock.patch.dict(os.environ, home.env(backend), clear=True):
        yield lambda config: MarcotSandboxEnvironment.sample_init("test", config, {})
        asyncio.run(MarcotSandboxEnvironment.cli_cleanup(None))


@pytest.fixture(scope="module")
def sandbox_env(start, debian, tmp_path_factory):
    dockerfile = tmp_path_factory.mktemp("image") / "Dockerfile"
    dockerfile.write_text(IMAGE.format(base=debian))
    return asyncio.run(start(str(dockerfile)))["default"]


async def test_failures_are_the_ones_that_inspect_knows(start):
    box = (await start(MarcotConfig(image="builtin:busybox", options={"env": {"A": "1"}})))["default"]
    options = (await box.sandbox.inspect()).options
    assert (options["net"], options["env"]) == ("none", {"A": "1"})
    assert (await box.exec(["missing"])).returncode == 127
    assert "/nowhere" in (await box.exec(["true"], cwd="/nowhere")).stderr
    with pytest.raises(OutputLimitExceededError):
        await box.exec(["head", "-c", "11000000", "/dev/zero"])
    assert (await box.connection(user="nobody")).command == f"marcot shell -u nobody {box.sandbox.name}"
    await box.sandbox.remove()
    with pytest.raises(SandboxUnavailableError):
        await box.exec(["true"])


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("    privileged: true\n    volumes: ['/:/host']\n", "volumes, privileged"),
        ("  other: {image: x}\n", "one Compose service"),
        ("    hostname: ${A:?b}\n", "A:\\?b"),
    ],
)
async def test_what_compose_asks_in_vain_is_refused_by_name(tmp_path, more, named):
    (tmp_path / "compose.yaml").write_text(COMPOSE + more)
    with pytest.raises(ValueError, match=named):
        await MarcotSandboxEnvironment.task_init("test", str(tmp_path / "compose.yaml"))


def test_an_evaluation_finds_the_sandbox_by_its_name(home, backend, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image/Dockerfile").write_text("FROM builtin:busybox\nRUN echo built > /built\n")
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "task.py").write_text(TASK)

    def inspect(*words):
        env = home.env(backend, XDG_DATA_HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
        subprocess.run(
            [sys.executable, "-m", "inspect_ai._cli.main", *words], cwd=tmp_path, env=env, check=True
        )

    def sandboxes():
        return home.data("ls", "-a", "--label", "inspect.task=demo")["sandboxes"]

    # One backend shows that sandboxes are removed, and the other that they can be kept.
    keep = ["--no-sandbox-cleanup"] * (backend == "namespace")
    inspect("eval", "task.py", "--model", "none", "--display", "plain", "--log-dir", "logs", *keep)
    log = read_eval_log(next((tmp_path / "logs").glob("*.eval")))
    assert log.status == "success", log.error
    assert [it.output.completion for it in log.samples] == [f"{it.target}\n" for it in log.samples]
    assert len(sandboxes()) == 2 * len(keep)
    if keep:
        inspect("sandbox", "cleanup", "marcot", sandboxes()[0]["name"])
        assert len(sandboxes()) == 1
