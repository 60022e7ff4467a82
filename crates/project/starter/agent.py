"""An agent with one tool, a shell. It runs in the sandbox, so its commands need no approval."""

import subprocess
import sys

from chat import Chat

INSTRUCTIONS = "You work in a Linux sandbox. Use the shell to do the task, and then say briefly what you did."
SHELL = {
    "type": "object",
    "properties": {"command": {"type": "string", "description": "A line for /bin/sh"}},
    "required": ["command"],
}
MAX_TURNS = 30


def shell(command: str) -> str:
    print(f"$ {command}", flush=True)
    try:
        done = subprocess.run(command, shell=True, capture_output=True, timeout=300, check=False)
    except subprocess.TimeoutExpired:
        return "It timed out."
    output = (done.stdout + done.stderr).decode(errors="replace")
    return f"{output[-10_000:]}\n[exit status {done.returncode}]"


def main() -> None:
    task = " ".join(sys.argv[1:]) or "Find out which system this is, and write that to system.txt."
    chat = Chat(INSTRUCTIONS, task, {"shell": ("Runs a command, and returns its output.", SHELL)})
    for _ in range(MAX_TURNS):
        text, calls = chat.next()
        if text:
            print(text, flush=True)
        if not calls:
            return
        chat.answer({call: shell(arguments.get("command", "")) for call, arguments in calls.items()})
    sys.exit(f"The agent was not done after {MAX_TURNS} turns.")


main()
