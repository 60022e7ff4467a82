"""The `e2b-code-interpreter` packages, on the template that templates/code-interpreter builds."""

import base64
import os
import subprocess

import pytest
from conftest import FIXTURES, ROOT
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from e2b_rig import LONG, e2b_server, point_at, site  # noqa: F401

# ruff: noqa: F811

IN_JAVASCRIPT = """
const { Sandbox } = require("@e2b/code-interpreter");
Sandbox.connect(process.argv[1]).then(async (sandbox) => {
  const options = { context: await sandbox.createCodeContext(), timeoutMs: 300_000 };
  await sandbox.runCode("import matplotlib.pyplot as plt; ys = [3, float('nan')]", options);
  const { results: [{ png, chart }] } = await sandbox.runCode("plt.plot(ys); plt.show()", options);
  console.log(png.slice(0, 5), chart.type, JSON.stringify(chart.elements[0].points));
});
"""


@pytest.fixture(scope="session")
def template(home):
    base, recipe = f"BASE=rootfs:{FIXTURES / 'interpreter-base.tar'}", ROOT / "templates/code-interpreter"
    home.run("build", "-t", "code-interpreter-v1", "--build-arg", base, recipe)


@pytest.fixture(scope="module")
def lab(template, e2b_server):
    point_at(e2b_server)
    with Sandbox.create(timeout=LONG, envs={"MADE_WITH": "this"}, request_timeout=LONG) as sandbox:
        yield sandbox


def run(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution


def chart(sandbox, code):
    (result,) = run(sandbox, f"import matplotlib.pyplot as plt\n{code}\nplt.show()").results
    assert base64.b64decode(result.png).startswith(b"\x89PNG")
    return result.chart


def test_variables_last_and_output_is_streamed(lab):
    first, lines = run(lab, "x = 20; import os, sys"), []
    second = run(lab, "print('out'); print('err', file=sys.stderr)\n!pwd\nx + 22", on_stdout=lines.append)
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
    assert ("".join(map(str, lines)), "".join(second.logs.stderr)) == ("out\n/home/user\n", "err\n")
    assert run(lab, "os.environ['MADE_WITH'] + os.environ['A']", envs={"A": "!"}).text == "this!"
    assert run(lab, "import asyncio; await asyncio.sleep(0); 'A' in os.environ").text == "False"
    assert lab.commands.list() == []


def test_errors_are_reported_and_lose_nothing(lab):
    error = lab.run_code("kept = 1\n1 / 0").error
    assert (error.name, error.value) == (
        "ZeroDivisionError",
        "division by zero",
    ) and "1 / 0" in error.traceback
    assert lab.run_code("def").error.name == "SyntaxError"
    assert lab.run_code("input()").error.name == "EOFError"
    with pytest.raises(TimeoutException):
        lab.run_code("while True: pass", timeout=1)
    assert run(lab, "kept").text == "1"
    with pytest.raises(SandboxException, match="python and bash"):
        lab.run_code("1", language="java")


def test_tables_and_json_come_as_data(lab):
    (table,) = run(lab, "import pandas; pandas.DataFrame({'a': [1, None], 'b': ['x', 'y']})").results
    assert table.data == {"a": [1, None], "b": ["x", "y"]} and "<table" in table.html
    assert run(lab, "{'a': [1]}").results[0].json == {"a": [1]}


def test_charts_come_as_pictures_and_as_data(lab):
    line = chart(lab, "plt.plot([1, 2], [3, 4], label='up'); plt.title('T'); plt.xlabel('Time (s)')")
    assert (line.type, line.title, line.x_unit, line.x_scale) == ("line", "T", "s", "linear")
    assert [(it.label, it.points) for it in line.elements] == [("up", [(1, 3), (2, 4)])]
    dated = chart(lab, "import datetime; plt.scatter([datetime.date(2024, 2, 29)], [5])")
    assert (dated.type, dated.elements[0].points) == ("scatter", [("2024-02-29T00:00:00+00:00", 5)])
    for kind in "bar", "barh":
        bars = chart(lab, f"plt.{kind}(['a', 'b'], [1, 2], label='g')").elements
        assert [(it.label, it.group, it.value) for it in bars] == [("a", "g", 1), ("b", "g", 2)]
    (box,) = chart(lab, "plt.boxplot([[1, 2, 3, 4, 50]], tick_labels=['a'])").elements
    assert vars(box) == {
        **{"label": "a", "min": 1, "first_quartile": 2, "median": 3, "third_quartile": 4, "max": 4},
        "outliers": [50],
    }
    both = chart(lab, "_, (a, b) = plt.subplots(2); a.pie([1, 3], labels=['s', 'l']); b.imshow([[1]])")
    assert [it.type for it in (both, *both.elements)] == ["superchart", "pie", "unknown"]
    assert [(it.label, it.angle) for it in both.elements[0].elements] == [("s", 90), ("l", 270)]


def test_contexts_are_apart_and_can_start_again(lab):
    run(lab, "outer = 1")
    context = lab.create_code_context(cwd="/tmp")
    assert (
        run(lab, "import os; inner = 1; os.getcwd(), 'outer' in dir()", context=context).text
        == "('/tmp', False)"
    )
    lab.restart_code_context(context)
    assert lab.run_code("inner", context=context).error.name == "NameError"
    assert lab.run_code("import os; os._exit(3)", context=context).error.name == "KernelDied"
    assert run(lab, "2", context=context).text == "2"
    assert context in lab.list_code_contexts()
    lab.remove_code_context(context)
    assert context not in lab.list_code_contexts()


def test_bash_keeps_its_variables_too(lab):
    run(lab, "word='it is'; cd /tmp", language="bash")
    with pytest.raises(TimeoutException):
        lab.run_code("sleep 1000", language="bash", timeout=1)
    assert (
        "".join(run(lab, 'echo "$word $PWD$A"', language="bash", envs={"A": "!"}).logs.stdout)
        == "it is /tmp!\n"
    )
    assert lab.run_code("(exit 7)", language="bash").error.value == "7"


def test_variables_survive_a_pause_and_on_a_virtual_machine_a_fork(lab, backend):
    run(lab, "secret = 7")
    lab.pause()
    lab.connect(timeout=LONG)
    assert run(lab, "secret").text == "7"
    with lab.fork(timeout=LONG)[0] as fork:
        assert run(fork, "'secret' in dir()").text == str(backend == "vm")


def test_the_javascript_package(lab):
    env = os.environ | {"NODE_PATH": str(FIXTURES / "e2b-node/node_modules")}
    printed = subprocess.check_output(["node", "-e", IN_JAVASCRIPT, lab.sandbox_id], env=env, text=True)
    assert printed == "iVBOR line [[0,3],[1,null]]\n"


def test_a_start_command_that_fails_says_why_and_leaves_no_sandbox(home, tmp_path):
    recipe = 'FROM builtin:busybox\nLABEL e2b.start="echo no such luck; exit 4" e2b.ready=false\n'
    (tmp_path / "Dockerfile").write_text(recipe)
    home.run("build", "-t", "broken", tmp_path)
    before = home.run("ls", "-aq").stdout
    with pytest.raises(SandboxException, match="exit code 4: no such luck"):
        Sandbox.create("broken")
    assert home.run("ls", "-aq").stdout == before
