"""A conversation with the model, through an API for chat completions."""

import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

URL = os.environ["URL"]
KEY = os.environ["KEY"]


def post(body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(f"{URL}/chat/completions", json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=600) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"The model's API answered {error.code}: {error.read().decode(errors='replace')}")
    except urllib.error.URLError as error:
        sys.exit(f"Cannot reach {URL}: {error.reason}")


class Chat:
    def __init__(self, instructions: str, task: str, tools: dict[str, tuple[str, Any]]) -> None:
        self.messages: list[Any] = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": task},
        ]
        self.request = {
            "model": os.environ["MODEL"],
            "messages": self.messages,
            "tools": [
                {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
                for name, (about, schema) in tools.items()
            ],
        }

    def next(self) -> tuple[str, dict[str, Any]]:
        """The model's text, and the arguments of its tool calls by their ids."""
        message = post(self.request)["choices"][0]["message"]
        self.messages.append(message)
        calls = {it["id"]: json.loads(it["function"]["arguments"]) for it in message.get("tool_calls") or []}
        return message.get("content") or "", calls

    def answer(self, results: dict[str, str]) -> None:
        self.messages += [
            {"role": "tool", "tool_call_id": call, "content": it} for call, it in results.items()
        ]
