"""A conversation with the model, through Anthropic's Messages API."""

import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

URL = os.environ["URL"]
KEY = os.environ["KEY"]


def post(body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json", "x-api-key": KEY, "anthropic-version": "2023-06-01"}
    request = urllib.request.Request(f"{URL}/messages", json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=600) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"The model's API answered {error.code}: {error.read().decode(errors='replace')}")
    except urllib.error.URLError as error:
        sys.exit(f"Cannot reach {URL}: {error.reason}")


class Chat:
    def __init__(self, instructions: str, task: str, tools: dict[str, tuple[str, Any]]) -> None:
        self.messages: list[Any] = [{"role": "user", "content": task}]
        self.request = {
            "model": os.environ["MODEL"],
            "max_tokens": 4096,
            "system": instructions,
            "messages": self.messages,
            "tools": [
                {"name": name, "description": about, "input_schema": schema}
                for name, (about, schema) in tools.items()
            ],
        }

    def next(self) -> tuple[str, dict[str, Any]]:
        """The model's text, and the arguments of its tool calls by their ids."""
        content = post(self.request)["content"]
        self.messages.append({"role": "assistant", "content": content})
        text = "".join(block["text"] for block in content if block["type"] == "text")
        return text, {block["id"]: block["input"] for block in content if block["type"] == "tool_use"}

    def answer(self, results: dict[str, str]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": it} for call, it in results.items()]
        self.messages.append({"role": "user", "content": blocks})
