"""A registry of the npm archives in a directory, and a scripted model behind the APIs of three providers,
and of Bedrock.

The model runs what the last prompt has between << and >> in the agent's shell, and then says how many such
prompts it has seen. It prints a line for each request.
"""

import base64
import functools
import http.server
import json
import re
import shutil
import ssl
import struct
import sys
import tarfile
import threading
import urllib.parse
import zlib
from pathlib import Path

ARCHIVES, KEY = Path(sys.argv[1]), sys.argv[2]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, code="-", size="-"):
        print(self.headers["Host"], self.command, self.path.split("?")[0], int(code), flush=True)

    def log_error(self, *_):
        pass

    def begin(self, status, kind, length):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def reply(self, value, status=200):
        """A list is sent as events."""
        kind, text = "application/json", json.dumps(value)
        if isinstance(value, list):
            kind = "text/event-stream"
            text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in value)
        self.begin(status, kind, len(text))
        self.wfile.write(text.encode())


@functools.cache
def manifest(archive):
    with tarfile.open(archive) as tar:
        found = json.load(tar.extractfile(next(it for it in tar if it.name == "package/package.json")))
    return found | {"dist": {"tarball": f"http://npm.test/-/{archive.name}"}}


class Registry(Handler):
    def do_GET(self):
        name = urllib.parse.unquote(self.path[1:])
        if name.startswith("-/"):
            archive = ARCHIVES / Path(name).name
            self.begin(200, "application/octet-stream", archive.stat().st_size)
            with archive.open("rb") as file:
                return shutil.copyfileobj(file, self.wfile)
        found = map(manifest, ARCHIVES.glob(f"{name[1:].replace('/', '-')}-[0-9]*.tgz"))
        versions = {it["version"]: it for it in found}
        tags = {"latest": min(versions, key=len, default="")}
        return self.reply({"name": name, "dist-tags": tags, "versions": versions}, 200 if versions else 404)


def script(items):
    """The command to run, or else the last words."""
    command, prompts = None, 0
    for item in items:
        text = json.dumps(item)
        if item.get("role") == "user" and (asked := re.search(r"<<RUN (.*?)>>", text)):
            command, prompts = json.loads(f'"{asked[1]}"'), prompts + 1
        elif re.search(r'"(tool_result|tool|\w+_call_output)"', text):
            command = None
    return command, f"Done with prompt {prompts}."


def messages(request):
    command, words = script(request["messages"])
    tool = next((it["name"] for it in request.get("tools", []) if it["name"] in ("Bash", "shell")), None)
    block, stop = {"type": "text", "text": words}, "end_turn"
    if command and tool:
        call = f"toolu_{len(request['messages'])}"
        block, stop = (
            {"type": "tool_use", "id": call, "name": tool, "input": {"command": command}},
            "tool_use",
        )
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(request['messages'])}", "type": "message", "role": "assistant"}
    message |= {"model": request["model"], "content": [block], "stop_reason": stop, "usage": usage}
    if not request.get("stream"):
        return message
    start, delta = block | {"text": ""}, {"type": "text_delta", "text": words}
    if stop == "tool_use":
        start = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(request):
    command, words = script(request["input"])
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": words}]}
    if command:
        item = {"type": "function_call", "call_id": f"call_{len(request['input'])}", "name": "exec_command"}
        item["arguments"] = json.dumps({"cmd": command, "yield_time_ms": 120_000})
    return [
        {"type": "response.created", "response": {"id": "resp"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp"}},
    ]


def completions(request):
    command, words = script(request["messages"])
    message = {"role": "assistant", "content": words}
    if command:
        function = {"name": "shell", "arguments": json.dumps({"command": command})}
        message |= {"content": None, "tool_calls": [{"id": "call", "type": "function", "function": function}]}
    return {"choices": [{"message": message}]}


def bedrock_event(event):
    """In the binary framing of AWS's event streams."""
    headers = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}
    head = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    body = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    frame = struct.pack(">II", len(head) + len(body) + 16, len(head))
    frame += struct.pack(">I", zlib.crc32(frame)) + head + body
    return frame + struct.pack(">I", zlib.crc32(frame))


class Model(Handler):
    def has_key(self):
        bearer = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.headers["Host"].startswith("bedrock") and bearer.startswith("bedrock-api-key-"):
            return b"X-Amz-Credential=AKIDEXAMPLE" in base64.b64decode(bearer.split("-", 3)[3])
        return KEY in (self.headers["x-api-key"], bearer)

    def do_GET(self):
        """426 makes Codex do without a WebSocket."""
        self.reply({}, 426 if self.headers["Upgrade"] else 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        api = {it.__name__: it for it in (messages, responses, completions)}.get(
            self.path.split("?")[0].split("/")[-1]
        )
        if KEY.encode() in body:
            print("LEAKED", flush=True)
        if not self.has_key():
            self.reply({"error": {"type": "authentication_error", "message": "not the key"}}, 401)
        elif self.path.endswith("/invoke"):
            self.reply(messages(json.loads(body) | {"model": "any"}))
        elif self.path.endswith("/invoke-with-response-stream"):
            frames = b"".join(
                map(bedrock_event, messages(json.loads(body) | {"model": "any", "stream": True}))
            )
            self.begin(200, "application/vnd.amazon.eventstream", len(frames))
            self.wfile.write(frames)
        else:
            self.reply(api(json.loads(body)) if api else {}, 200 if api else 404)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
model = http.server.ThreadingHTTPServer(("", 443), Model)
model.socket = context.wrap_socket(model.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=http.server.ThreadingHTTPServer(("", 80), Registry).serve_forever).start()
print("ready", flush=True)
model.serve_forever()
