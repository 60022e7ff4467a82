"""maturin's build backend, with the `marcot` program added to the wheel.

MARCOT_PROFILE names cargo's profile. The default is `release`.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import maturin  # type: ignore[import-untyped]

# maturin puts what is in `scripts` there beside the environment's other programs.
DATA = Path("marcot._native.data")


def build_wheel(
    wheel_directory: str, config_settings: dict[str, str] | None = None, metadata_directory: str | None = None
) -> str:
    profile = os.environ.get("MARCOT_PROFILE", "release")
    cargo = [os.environ.get("CARGO", "cargo"), "build", "--locked", "--package=marcot-cli", "--bin=marcot"]
    cargo += [f"--profile={profile}", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(cargo, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    [program] = filter(None, (json.loads(it).get("executable") for it in messages))
    try:
        (DATA / "scripts").mkdir(parents=True, exist_ok=True)
        subprocess.run(["strip", "-o", DATA / "scripts/marcot", program], check=True)
        settings = {"maturin.build-args": f"--profile={profile}"} | (config_settings or {})
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(DATA, ignore_errors=True)
