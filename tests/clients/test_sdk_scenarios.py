"""sdk/scenarios.json through the Python SDK, and the Node SDK's own tests, which include them."""

import asyncio
import dataclasses
import inspect
import json
import subprocess

import marcot
import pytest
from conftest import PATIENCE, ROOT

SCENARIOS = json.loads((ROOT / "sdk/scenarios.json").read_text("utf-8"))
GROUPS = ("at", "guard", "options", "command", "output")


@pytest.fixture
def place(request, home, monkeypatch):
    """Sets the environment for a backend here, or for a server."""
    env = home.env("vm" if request.param == "vm" else "namespace")
    if request.param == "remote":
        server = request.getfixturevalue("server")
        env |= {"MARCOT_HOST": server.url, "MARCOT_TOKEN": server.token, "MARCOT_HOME": "/nonexistent"}
    monkeypatch.delenv("MARCOT_HOST", raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)


def flat(args):
    parts = [flat(value) if key in GROUPS else {key: value} for key, value in args.items()]
    return {key: value for part in parts for key, value in part.items()}


def plain(value):
    if isinstance(value, list):
        return [plain(it) for it in value]
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value


def part_of(actual, like):
    """What `actual` has of the keys of `like`."""
    if isinstance(like, dict) and isinstance(actual, dict):
        return {key: part_of(actual[key], it) for key, it in like.items() if key in actual}
    if isinstance(like, list) and isinstance(actual, list) and len(like) == len(actual):
        return list(map(part_of, actual, like))
    return actual


async def settled(value):
    return await value if inspect.isawaitable(value) else value


async def listed(stream):
    return [it async for it in stream] if hasattr(stream, "__aiter__") else list(stream)


async def perform(client, sandbox_type, step):
    """Gives what the step can check, in the API's terms."""
    op, args = step["op"], flat(step["args"])
    target = sandbox_type(args.pop("sandbox"), client) if "sandbox" in args else client
    if op.startswith("fs."):
        target = target.files
    method = op.removeprefix("fs.")
    if op == "exec":
        method = "background" if args.pop("detach", 0) else "exec" if args.pop("collect", 0) else "spawn"
        args["command"] = args.pop("argv")
        args.pop("stdin", None)
    elif op == "rm":
        method, args = "remove", {}
    elif op == "diff":
        target, args = sandbox_type(args["from"], client), {}
    if "input" in step:
        args["input" if op == "exec" else "data"] = step["input"]
    if "secret_values" in args:
        args["secret_values"] = {name: marcot.Secret(it) for name, it in args["secret_values"].items()}

    match result := await settled(getattr(target, method)(**args)):
        case marcot.Job() | marcot.AsyncJob():
            data = b"".join(it.data for it in await listed(result) if it.stream == "stdout")
            return {"data": data.decode(), "reply": plain(await settled(result.wait()))}
        case marcot.Stream() | marcot.AsyncStream():
            return {"events": plain(await listed(result))}
        case sandbox_type():
            return {"reply": plain(await settled(result.inspect()))}
        case bytes():
            return {"data": result.decode()}
        case str():
            return {"reply": {"job": result, "exit_code": None}}
        case list() if op == "fork":
            return {"reply": {"sandboxes": [{"name": it.name} for it in result]}}
        case list():
            return {"reply": {{"diff": "changes", "log": "nodes"}.get(op, op): plain(result)}}
    return {"reply": plain(result)}


async def play(client, sandbox_type, steps):
    saved = {}
    for step in steps:
        text = json.dumps(step)
        for name, value in saved.items():
            text = text.replace("{{" + name + "}}", value)
        step = json.loads(text)
        if "error" in step:
            with pytest.raises(marcot.MarcotError) as failure:
                await perform(client, sandbox_type, step)
            assert type(failure.value).code == step["error"], step
            continue
        outcome = await perform(client, sandbox_type, step)
        expected = {key: step[key] for key in ("reply", "data") if key in step}
        assert part_of(outcome, expected) == expected, (step, outcome)
        if "event" in step:
            assert step["event"] in [part_of(it, step["event"]) for it in outcome["events"]]
        for name, path in step.get("save", {}).items():
            saved[name] = outcome["reply"]
            for key in path.split("."):
                saved[name] = saved[name][int(key) if key.isdigit() else key]


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("place", ["namespace", "vm", "remote"], indirect=True)
def test_python(place, name):
    with marcot.Client() as client:
        asyncio.run(play(client, marcot.Sandbox, SCENARIOS[name]))


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("place", ["namespace", "remote"], indirect=True)
def test_asyncio(place, name):
    async def main():
        async with marcot.AsyncClient() as client:
            await play(client, marcot.AsyncSandbox, SCENARIOS[name])

    asyncio.run(main())


@pytest.mark.parametrize(
    ("place", "suite"),
    [
        ("namespace", "scenarios"),
        ("vm", "scenarios"),
        ("remote", "scenarios"),
        ("namespace", "native"),
        ("remote", "native"),
    ],
    indirect=["place"],
)
def test_node(place, suite):
    subprocess.run(["node", ROOT / f"sdk/node/build/{suite}.test.js"], check=True, timeout=PATIENCE)
