"""Writes the generated parts of the SDKs from the schemas on stdin. `make sdk-generate` runs it."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from for_node import node_files
from for_python import python_files
from model import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ruff", required=True, help="the program that formats Python")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    arguments = parser.parse_args()
    model, stale = Model(json.load(sys.stdin)), []
    for name, text in (python_files(model) | node_files(model)).items():
        path = Path(__file__).resolve().parents[1] / name
        for verb in (["check", "--select=I,F401", "--fix-only"], ["format"]) if path.suffix == ".py" else ():
            command = [arguments.ruff, *verb, "--quiet", "--no-cache", "--stdin-filename", path]
            text = subprocess.run(
                command, input=text, stdout=subprocess.PIPE, encoding="utf-8", check=True
            ).stdout
        if not path.exists() or path.read_text("utf-8") != text:
            stale.append(f"sdk/{name}")
            if not arguments.check:
                path.write_text(text, "utf-8")
    if stale and arguments.check:
        sys.exit(f"The API has changed, but not {', '.join(stale)}. Run `make sdk-generate`.")


main()
