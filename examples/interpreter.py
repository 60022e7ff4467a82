"""A code interpreter that takes back a cell that fails: its files, and its variables too.

Usage: python interpreter.py [IMAGE]
"""

import json
import sys

import marcot

KERNEL = """
import contextlib, io, json, pathlib
scope = {}
while True:
    cell, output, error = pathlib.Path("/run/cell").read_text(), io.StringIO(), None
    try:
        with contextlib.redirect_stdout(output):
            exec(cell, scope)
    except BaseException as failure:
        error = repr(failure)
    pathlib.Path("/run/result").write_text(json.dumps([output.getvalue(), error]))
"""


def run(box: marcot.Sandbox, cell: str) -> str:
    before = box.inspect().head
    result = box.exec("cat >/run/cell && cat /run/result", input=cell, timeout="2m")
    output, error = ("", "a timeout") if result.timed_out else json.loads(result.stdout)
    if error:
        box.checkout(before)
        return f"taken back after {error}"
    return str(output).strip()


# On a microVM a node holds memory, and so the kernel's variables.
with marcot.Sandbox.create(sys.argv[1] if sys.argv[1:] else "python:3.12", backend="vm", net="none") as box:
    box.exec("mkfifo /run/cell /run/result", check=True)
    box.background(["python3", "-c", KERNEL])
    print(run(box, "import os; prices = [3, 4, 5]; print(open('/tmp/note', 'w').write('kept'), 'bytes')"))
    print(run(box, "prices.clear(); os.remove('/tmp/note'); 1 / len(prices)"))
    print(run(box, "print(sum(prices), open('/tmp/note').read())"))
