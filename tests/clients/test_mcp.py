"""The MCP server, through the official Python client."""

import base64
import re
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from conftest import BINARY, BUSYBOX, PATIENCE
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


class Model:
    """Calls tools as a model would, and reads their text."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def call(self, tool, **arguments):
        return self.portal.call(self.client.call_tool, tool, arguments)

    def text(self, tool, fails, arguments):
        result = self.call(tool, **arguments)
        text = "\n".join(block.text for block in result.content)
        assert result.is_error == fails, text
        return text

    def __call__(self, tool, **arguments):
        return self.text(tool, False, arguments)

    def fails(self, tool, **arguments):
        return self.text(tool, True, arguments)


@contextmanager
def connected(transport, **options):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(transport, **options)) as client,
    ):
        yield Model(portal, client)


def on_stdio(home, backend="namespace"):
    words = ["mcp", "--default-image", BUSYBOX, "-e", "CHOSEN=by the user"]
    return StdioServerParameters(command=str(BINARY), args=words, env=home.env(backend))


@asynccontextmanager
async def over_http(server):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token}"}, timeout=PATIENCE) as http,
        streamable_http_client(f"{server.url}/mcp", http_client=http) as streams,
    ):
        yield streams


@pytest.fixture(scope="module")
def model(home, backend):
    with connected(on_stdio(home, backend)) as model:
        yield model


@pytest.fixture
def box(model):
    """The tools, for a new sandbox."""
    model("create", name="box")
    tools = partial(model, sandbox="box")
    tools.fails = partial(model.fails, sandbox="box")
    yield tools
    assert tools("remove") == "Removed box"


def node(reply):
    return re.search(r"node (\w{12})", reply)[1]


def test_every_tool_and_argument_is_described(model):
    tools = {tool.name: tool for tool in model.portal.call(model.client.list_tools).tools}
    assert len(tools) == 13 and "undo" in model.client.instructions
    for tool in tools.values():
        assert len(tool.description) > 40
        for argument in tool.input_schema["properties"].values():
            assert argument["description"] and isinstance(argument["type"], str)
    assert tools["diff"].annotations.read_only_hint and tools["remove"].annotations.destructive_hint
    assert tools["run"].input_schema["required"] == ["sandbox", "command"]


def test_a_command_gives_its_status_and_long_output_is_cut_in_the_middle(box):
    reply = box("run", command="echo $CHOSEN in $PWD; echo bad >&2; exit 3", directory="/tmp")
    assert reply == f"Exit code 3; node {node(reply)}\n[stdout]\nby the user in /tmp\n[stderr]\nbad"
    reply = box("run", command="seq 100000")
    assert len(reply) < 8200
    assert re.search(r"\[stdout\]\n1\n2\n.*\d\n\[… \d+ bytes cut …\]\n\d.*\n100000$", reply, re.S)
    assert box("run", command="sleep 1000", timeout=1).startswith("Killed at its timeout")


def test_a_failure_says_that_nothing_ran(box, model):
    for reply, cause in [
        (box.fails("run", command="touch /ran", directory="/nowhere"), "/nowhere"),
        (box.fails("run", cmd="touch /ran"), "`cmd`"),
        (model.fails("run", sandbox="other", command="touch /ran"), "no sandbox named `other`"),
        (model.fails("create", name="box"), "already"),
        (box.fails("read_file", path="/ran"), "No such file"),
        (box.fails("undo"), "undo"),
    ]:
        assert reply.startswith("Nothing ran.") and cause in reply
    with pytest.raises(MCPError, match="no tool"):
        model.call("format_disk")


def test_files_are_written_edited_and_read_in_parts(box, model):
    assert box("write_file", path="/app/a.txt", content="one\ntwo €\ntwo\n").startswith(
        "Wrote /app/a.txt (16 bytes)"
    )
    assert "2 times" in box.fails("edit_file", path="/app/a.txt", old="two", new="2")
    assert "is not in" in box.fails("edit_file", path="/app/a.txt", old="three", new="3")
    box("edit_file", path="/app/a.txt", old="two €", new="2")
    assert box("read_file", path="/app/a.txt") == "one\n2\ntwo\n"
    part = box("read_file", path="/app/a.txt", start_line=2, lines=1)
    assert part == "2\n[lines 2 to 2 of 3; go on with start_line 3]"

    box("run", command=r"seq 100000 >long; printf '\x89PNG\0' >picture; mkdir sub", directory="/app")
    long = box("read_file", path="/app/long")
    assert len(long) < 25000 and re.search(r"\n(\d+)\n\[lines 1 to \1 of 100000;", long)
    assert box("read_file", path="/app").splitlines()[2:] == ["picture (5 B)", "sub/"]
    picture = model.call("read_file", sandbox="box", path="/app/picture").content[1]
    assert (picture.mime_type, base64.b64decode(picture.data)) == ("image/png", b"\x89PNG\0")
    assert "binary" in box("read_file", path="/bin/sh")


def test_history_diff_undo_and_checkout(box):
    box("write_file", path="/note", content="first\n")
    second = node(box("run", command="echo second >/note"))
    box("run", command="cat /note")
    lines = [line[13:] for line in box("history").splitlines()]
    assert lines[:3] == [
        "`cat /note`, 0 paths changed",
        "`echo second >/note`, 1 path changed",
        "`write /note`, 1 path changed",
    ]
    assert "-first\n+second" in box("diff", to=second)
    assert box("diff", names_only=True) == "1 path changed\nadded /note"

    assert "`echo second >/note`" in box("undo")
    assert box("read_file", path="/note") == "first\n"
    assert second in box("history", all=True) and second not in box("history")
    box("checkout", node=second)
    assert box("read_file", path="/note") == "second\n"
    box("checkout", node="base")
    assert box("diff") == "0 paths changed"


def test_a_fork_goes_its_own_way_and_its_result_can_be_taken_over(box, model):
    early = node(box("write_file", path="/who", content="early"))
    box("write_file", path="/who", content="late")
    box("fork", name="trial", node=early)
    assert model("run", sandbox="trial", command="cat /who; echo , $CHOSEN").endswith("early, by the user")
    result = node(model("write_file", sandbox="trial", path="/who", content="trial"))
    assert box("read_file", path="/who") == "late"
    assert [line.split(":")[0] for line in model("list").splitlines()] == ["box", "trial"]
    box("checkout", node=result)
    model("remove", sandbox="trial")
    assert box("read_file", path="/who") == "trial"


def test_a_background_job_is_read_on_and_killed(box):
    job = box("run", command="echo up; sleep 1000", background=True).split()[-1]
    while "up" not in (reply := box("job", job=job, wait=1)):
        assert reply == "Still running; offset 0"
    assert reply == "Still running; offset 3\n[stdout]\nup"
    assert box("job") == f"{job}: running: echo up; sleep 1000"
    assert re.fullmatch(r"Killed by signal 9; node \w+", box("job", job=job, offset=3, kill=True))


def test_a_cancelled_call_kills_its_command(box, model):
    def until(holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            assert time.monotonic() < deadline

    arguments = {"sandbox": "box", "command": "sleep 1000", "timeout": 0}
    call = model.portal.start_task_soon(model.client.call_tool, "run", arguments)
    until(lambda: "running" in box("job"))
    call.cancel()
    until(lambda: "running" not in box("job"))


def test_a_model_gets_only_the_sandboxes_that_are_meant_for_it(model, home):
    private = home.data("create", "--name", "private", BUSYBOX)
    home.run("create", "--name", "shared", "--label", "mcp", BUSYBOX)
    home.run("stop", "shared")
    assert model("list").startswith("shared: stopped") and "private" not in model("list")
    assert "was started again" in model("run", sandbox="shared", command="true")
    assert "no sandbox named" in model.fails("remove", sandbox="private")
    for reference in private["head"], "private":
        assert "no single node" in model.fails("checkout", sandbox="shared", node=reference)
    assert "user's machine" in model.fails("create", image=f"rootfs:{home.path}")
    home.run("rm", "-f", "private", "shared")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_http_and_stdio_share_sandboxes_through_a_restart(server, home, mode):
    with connected(over_http(server), mode=mode) as remote:
        remote("create", name="lasting")
        job = remote("run", sandbox="lasting", command="echo up; sleep 1000", background=True).split()[-1]
        server.kill()
        server.start()
        assert "running" in remote("job", sandbox="lasting")
    with connected(on_stdio(home), mode=mode) as local:
        assert local("job", sandbox="lasting", job=job, kill=True).startswith("Killed")
        local("remove", sandbox="lasting")


def test_http_needs_the_token_and_stdio_ends_with_its_input(server, home):
    assert httpx2.post(f"{server.url}/mcp", json={}).status_code == 401
    assert home.run("mcp", stdin=subprocess.DEVNULL).stdout == ""
