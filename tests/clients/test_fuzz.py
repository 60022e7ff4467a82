"""schemathesis, on every operation. Some of them reach out, so it needs a network namespace of its own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from conftest import BUSYBOX, ROOT

# Made-up names would get no further than `not_found`. With these, requests reach a real sandbox.
REAL = "box"
# These end only when their caller leaves, or would take the sandbox from the others.
ENDLESS = {"hold"}
UNREAL = {
    "fs.watch",
    "logs",
    "events",
    "egress",
    "wait",
    "rm",
    "quarantine",
    "pause",
    "update",
    "stop",
    "kill",
}


def with_real_names(document):
    schemas = document["components"]["schemas"]

    def fill(schema, names):
        for name in names & schema.get("properties", {}).keys():
            schema["properties"][name] = {"type": "string", "enum": [REAL]}

    paths = {}
    for path, item in document["paths"].items():
        if "post" in item and item["post"]["operationId"] not in UNREAL:
            request = item["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
            fill(schemas[request.rsplit("/", 1)[1]], {"sandbox", "reference"})
            paths[path] = item
    fill(schemas["Place"], {"sandbox"})
    return document | {"paths": paths}


def test_no_request_gives_a_server_error(serve, home, tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it with `make test-fuzz`"
    # A proxy that marcot cannot use fails a pull at once, and not after its retries.
    server = serve(env={"HTTPS_PROXY": "socks5://127.0.0.1:9"})
    document = json.loads((ROOT / "docs/openapi.json").read_text())
    for name in ENDLESS:
        del document["paths"][f"/v1/{name}"]

    def fuzz(document, *options):
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url]
        command += [
            "--header",
            f"Authorization: Bearer {server.token}",
            "--seed",
            "1",
            "--request-timeout",
            "120",
        ]
        command += ["--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"]
        command += [
            "--max-examples",
            os.environ.get("MARCOT_EXAMPLES", "8"),
            "--suppress-health-check",
            "all",
        ]
        assert subprocess.run([*command, *options], cwd=tmp_path, check=False).returncode == 0

    fuzz(document, "--phases", "fuzzing")
    home.run("create", "--name", "box", "--net", "none", BUSYBOX)
    fuzz(with_real_names(document), "--phases", "fuzzing", "--mode", "positive")
    assert len(home.data("log", "box", "--all")["nodes"]) > 1
