"""The environment for Harbor, through Harbor's command line and its oracle agent."""

import json
import subprocess
import sys
from pathlib import Path

SETTINGS = """
[environment]
network_mode = "allowlist"
allowed_hosts = ["example.invalid"]
env = { GREETING = "hello" }

[agent]
network_mode = "no-network"
user = "agent"
"""
DOCKERFILE = """
FROM {base}
RUN useradd -m agent
USER agent
WORKDIR /app
COPY numbers.txt .
"""
SOLUTION = """#!/bin/bash
total=0
while read -r number; do ((total += number)); done < numbers.txt
echo "$GREETING $(id -un) $total" | tee answer.txt /logs/artifacts/answer.txt
"""
TEST = """#!/bin/bash
if [ "$(cat /app/answer.txt)" = "hello agent 42" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


def run(home, backend, directory, dockerfile, *words):
    """Runs the task, and gives its trial's directory and result."""
    files = {
        "task.toml": SETTINGS,
        "instruction.md": "Add up the numbers.",
        "environment/Dockerfile": dockerfile,
        "environment/numbers.txt": "40\n2\n",
        "solution/solve.sh": SOLUTION,
        "tests/test.sh": TEST,
    }
    for name, text in files.items():
        path = directory / "sum" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    harbor = [Path(sys.executable).with_name("harbor"), "run", "--path", "sum", "--agent", "oracle", "--yes"]
    ours = ["--env", "marcot.harbor:MarcotEnvironment", "--ek", f"backend={backend}"]
    offline = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(directory)}
    home.env(backend)
    subprocess.run([*harbor, *ours, *words], cwd=directory, env=home.env(None, **offline), check=True)
    (result,) = directory.glob("jobs/*/*/result.json")
    return result.parent, json.loads(result.read_text())


def sandboxes(home):
    return home.data("ls", "-a", "--label", "harbor.session")["sandboxes"]


def test_the_oracle_solves_a_task(home, backend, debian, tmp_path):
    # One backend shows that the sandbox is removed, and the other that it can be kept.
    keep = ["--no-delete"] * (backend == "namespace")
    trial, result = run(home, backend, tmp_path, DOCKERFILE.format(base=debian), *keep)
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": 1}
    assert (trial / "agent/oracle.txt").read_text() == "hello agent 42\n"
    assert [path.read_text() for path in trial.glob("artifacts/**/answer.txt")] == ["hello agent 42\n"]
    assert len(sandboxes(home)) == len(keep)
    for kept in sandboxes(home):
        assert (kept["backend"], kept["options"]["allow"]) == (backend, ["example.invalid"])
        assert home.run("cat", f"{kept['name']}:/app/answer.txt").stdout == "hello agent 42\n"
        home.run("rm", kept["name"])


def test_a_build_that_fails_is_the_trials_error(home, tmp_path):
    _, result = run(home, "namespace", tmp_path, "FROM builtin:busybox\nRUN false\n")
    assert result["exception_info"]["exception_type"] == "SandboxBuildFailedError"
    assert "line 2: RUN" in result["exception_info"]["exception_message"]
