"""A stand-in for AWS Lambda MicroVMs on loopback: the control plane, builds, hooks and the proxy.

Routes, requests and replies follow botocore's service model. It is as awkward as the service is known to be:
every list has an empty page and an item on two pages, and a client token that is used again wedges a build.
"""

import io
import json
import re
import secrets
import signal
import socket
import ssl
import subprocess
import threading
import time
import urllib.parse
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import botocore.session
import botocore.validate
from lambda_machine import Machine, accept_all, background, cut, read_head, reply, write_head

MODEL = botocore.session.get_session().get_service_model("lambda-microvms")
ACCOUNT, REGIONS = "123456789012", ["us-east-1", "us-east-2", "us-west-2", "eu-west-1", "ap-northeast-1"]


class Refusal(Exception):
    def __init__(self, name, message=None, status=None):
        self.name, self.message = name, message
        self.status = status or MODEL.shape_for(name).metadata["error"]["httpStatusCode"]


def require(holds, message):
    if not holds:
        raise Refusal("ValidationException", message)


def check_values(shape, value):
    """What botocore's validator leaves to the service."""
    rules = shape.metadata
    if shape.type_name == "structure":
        for name, member in value.items():
            check_values(shape.members[name], member)
    elif shape.type_name == "list":
        for member in value:
            check_values(shape.member, member)
    elif shape.type_name in ("string", "integer"):
        size = len(value) if shape.type_name == "string" else value
        require(
            size <= rules.get("max", size) and value in rules.get("enum", [value]), f"{shape.name}: {value}"
        )
        require("pattern" not in rules or re.fullmatch(rules["pattern"], value), f"{shape.name}: {value}")


def shaped(shape, value):
    """The members of a reply that the model has."""
    if shape.type_name == "list":
        return [shaped(shape.member, it) for it in value]
    if shape.type_name != "structure":
        return value
    fields = value if isinstance(value, dict) else vars(value)
    assert set(shape.required_members) <= set(fields), (shape.name, fields)
    return {
        name: shaped(it, fields[name]) for name, it in shape.members.items() if fields.get(name) is not None
    }


def page(items, token):
    pages = [[], items[:1], items]
    index = int(token or 0)
    return {"items": pages[index], "nextToken": str(index + 1) if index + 1 < len(pages) else None}


class Service:
    def __init__(self, directory, s3, s3_port):
        self.directory, self.s3, self.s3_port = directory, s3, s3_port
        self.images, self.microvms, self.passes, self.client_tokens = {}, {}, {}, {}
        # What was asked, what the stand-in found wrong with it, and the next answers of some operations.
        self.calls, self.complaints, self.faults = [], [], {}
        self.start_failure, self.scope, self.idle_scale = None, None, 1.0
        self.lock, self.is_open = threading.RLock(), True
        # A machine dies with the thread that started it.
        self.starter = ThreadPoolExecutor(1)
        self.certificate, key = directory / "proxy.pem", directory / "proxy.key"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy"
        names = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        subprocess.run(
            [*make.split(), *names, "-keyout", key, "-out", self.certificate], check=True, capture_output=True
        )
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.certificate, key)
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                service.answer(self)

            do_POST = do_DELETE = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        background(self.server.serve_forever)
        background(self.keep_time)

    def close(self):
        self.is_open = False
        self.server.shutdown()
        for microvm in self.microvms.values():
            self.end(microvm, "the test is over", politely=False)

    def count(self, operation):
        return sum(name == operation for name, _ in self.calls)

    def answer(self, request):
        url = urllib.parse.urlsplit(request.path)
        args = json.loads(request.rfile.read(int(request.headers.get("content-length", 0))) or "{}")
        args |= {key: int(it) if key == "maxResults" else it for key, it in urllib.parse.parse_qsl(url.query)}
        try:
            for operation in map(MODEL.operation_model, MODEL.operation_names):
                route = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", operation.http["requestUri"])
                if operation.http["method"] == request.command and (found := re.fullmatch(route, url.path)):
                    break
            args |= {key: urllib.parse.unquote(it) for key, it in found.groupdict().items()}
            self.calls.append((operation.name, args))
            region = re.search(
                r"Credential=[^/]+/\d{8}/([^/]+)/lambda/aws4_request", request.headers["authorization"]
            )[1]
            if region not in REGIONS:
                raise Refusal("AccessDeniedException")
            if self.faults.get(operation.name):
                raise self.faults[operation.name].pop(0)
            report = botocore.validate.ParamValidator().validate(args, operation.input_shape)
            require(not report.has_errors(), report.generate_report())
            check_values(operation.input_shape, args)
            with self.lock:
                body = getattr(self, botocore.xform_name(operation.name))(**args)
            status, kind, body = (
                operation.http["responseCode"],
                None,
                shaped(operation.output_shape, body or {}),
            )
        except Refusal as refusal:
            status, kind = refusal.status, refusal.name
            body = {"message": refusal.message} if refusal.message else {}
            if kind == "ValidationException" and "Rate" not in refusal.message:
                self.complaints.append(refusal.message)
        text = json.dumps(body).encode()
        request.send_response(status)
        request.send_header("content-length", len(text))
        if kind:
            request.send_header("x-amzn-errortype", kind)
        request.end_headers()
        request.wfile.write(text)

    def machine(self, image):
        directory = self.directory / f"machine-{secrets.token_hex(4)}"
        return self.starter.submit(Machine, directory, image, self.s3_port).result()

    def image(self, arn):
        if arn not in self.images:
            raise Refusal("ResourceNotFoundException", f"no image {arn}")
        return self.images[arn]

    def create_microvm_image(self, **args):
        arn = f"arn:aws:lambda:us-east-1:{ACCOUNT}:microvm-image:{args['name']}"
        require(all(it.startswith("arn:") for it in args["egressNetworkConnectors"]), "a connector is an ARN")
        require(args.get("additionalOsCapabilities") == ["ALL"], "it could make no mount")
        if arn in self.images:
            raise Refusal("ConflictException", "it exists")
        image = SimpleNamespace(
            **args, imageArn=arn, state="CREATING", createdAt=time.time(), imageVersion="1.0"
        )
        self.images[arn] = image
        if self.client_tokens.setdefault(args["clientToken"], image) is image:
            background(self.build, image)
        return image

    def build(self, image):
        bucket, key = image.codeArtifact["uri"].removeprefix("s3://").split("/", 1)
        archive = zipfile.ZipFile(io.BytesIO(self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()))
        image.directory, image.port = self.directory / f"image-{secrets.token_hex(4)}", image.hooks["port"]
        for entry in archive.infolist():
            archive.extract(entry, image.directory)
            (image.directory / entry.filename).chmod(entry.external_attr >> 16 & 0o777)
        steps = dict(it.split(" ", 1) for it in archive.read("Dockerfile").decode().splitlines())
        image.env, image.command = (
            dict(it.split("=") for it in steps["ENV"].split()),
            json.loads(steps["CMD"]),
        )
        machine = self.machine(image)
        is_built = machine.is_up() and all(machine.hook(name) == 200 for name in ["ready", "validate"])
        image.snapshot = [it.name for it in (machine.directory / "lib").iterdir()]
        machine.end()
        image.failure = (
            None if is_built else f"the ready hook failed: {(machine.directory / 'log').read_text()}"
        )
        image.state, image.latestFailedImageVersion = (
            ("CREATED", None) if is_built else ("CREATE_FAILED", "1.0")
        )

    def get_microvm_image(self, imageIdentifier):
        return self.image(imageIdentifier)

    def list_microvm_images(self, nameFilter="", nextToken=None, **_):
        return page([it for it in self.images.values() if nameFilter in it.name], nextToken)

    def list_microvm_image_builds(self, imageIdentifier, nextToken=None, **_):
        image = self.image(imageIdentifier)
        facts = {"buildId": "1", "buildState": "FAILED", "chipset": "NEWER", "chipsetGeneration": "9"}
        return page(
            [vars(image) | facts | {"architecture": "NEWER", "stateReason": image.failure}], nextToken
        )

    def delete_microvm_image(self, imageIdentifier):
        del self.images[self.image(imageIdentifier).imageArn]
        return {"imageIdentifier": imageIdentifier, "state": "DELETING"}

    def microvm(self, identifier):
        if identifier not in self.microvms:
            raise Refusal("ResourceNotFoundException", f"no MicroVM {identifier}")
        return self.microvms[identifier]

    def run_microvm(self, **args):
        image = self.image(args["imageIdentifier"])
        connectors = args["ingressNetworkConnectors"] + args["egressNetworkConnectors"]
        require(image.state == "CREATED" and all(it.startswith("arn:") for it in connectors), "it cannot run")
        if args["clientToken"] not in self.client_tokens:
            listener = socket.create_server(("127.0.0.1", 0))
            microvm = SimpleNamespace(**args, imageArn=image.imageArn, imageVersion="1.0", state="PENDING")
            microvm.microvmId, microvm.endpoint = (
                f"microvm-{secrets.token_hex(8)}",
                f"127.0.0.1:{listener.getsockname()[1]}",
            )
            microvm.startedAt = microvm.heard = time.time()
            microvm.lock, microvm.machine = threading.RLock(), self.machine(image)
            self.client_tokens[args["clientToken"]] = self.microvms[microvm.microvmId] = microvm
            accept_all(listener, lambda it: self.proxy(microvm, it))
            background(self.start, microvm)
        return self.client_tokens[args["clientToken"]]

    def start(self, microvm):
        with microvm.lock:
            machine = microvm.machine
            if self.start_failure or not machine.is_up():
                self.end(microvm, self.start_failure or "its program has ended", politely=False)
            elif (
                machine.hook("run", microvmId=microvm.microvmId, runHookPayload=microvm.runHookPayload) != 200
            ):
                self.end(microvm, "the run hook failed", politely=False)
            elif microvm.state == "PENDING":
                microvm.state, microvm.heard = "RUNNING", time.time()

    def suspend(self, microvm):
        with microvm.lock:
            if microvm.state in ("RUNNING", "SUSPENDING"):
                microvm.state = "SUSPENDING"
                microvm.machine.hook("suspend")
                microvm.machine.freeze()
                microvm.state = "SUSPENDED"

    def resume(self, microvm):
        with microvm.lock:
            if microvm.state == "SUSPENDED":
                microvm.machine.signal(signal.SIGCONT)
                # The site's connections are left open and silent, as a lost peer's would be.
                for connection in microvm.machine.connections:
                    if connection.fileno() >= 0 and connection.getsockname()[1] != 7:
                        cut(connection)
                microvm.machine.hook("resume")
                microvm.state, microvm.heard = "RUNNING", time.time()

    def end(self, microvm, reason, politely=True):
        with microvm.lock:
            if microvm.state != "TERMINATED":
                # One that is suspended never runs again.
                if (
                    politely
                    and microvm.state != "SUSPENDED"
                    and microvm.machine.hooks[-1:] != [("suspend", 200)]
                ):
                    microvm.machine.hook("terminate")
                microvm.machine.end()
                microvm.stateReason, microvm.terminatedAt, microvm.state = reason, time.time(), "TERMINATED"

    def keep_time(self):
        while self.is_open:
            time.sleep(0.1)
            for microvm in list(self.microvms.values()):
                idle = microvm.idlePolicy["maxIdleDurationSeconds"] * self.idle_scale
                if time.time() > microvm.startedAt + microvm.maximumDurationInSeconds:
                    self.end(microvm, "its time is up")
                elif microvm.state == "RUNNING" and time.time() > microvm.heard + idle:
                    self.suspend(microvm)

    def get_microvm(self, microvmIdentifier):
        return self.microvm(microvmIdentifier)

    def list_microvms(self, nextToken=None, **_):
        foreign = {
            "microvmId": "microvm-foreign",
            "state": "NEWER",
            "imageArn": "arn:other",
            "imageVersion": "1.0",
        }
        return page([*self.microvms.values(), foreign | {"startedAt": 0}], nextToken)

    def suspend_microvm(self, microvmIdentifier):
        microvm = self.microvm(microvmIdentifier)
        if microvm.state != "RUNNING":
            raise Refusal("ConflictException", f"it is {microvm.state}")
        microvm.state = "SUSPENDING"
        background(self.suspend, microvm)

    def resume_microvm(self, microvmIdentifier):
        background(self.resume, self.microvm(microvmIdentifier))

    def terminate_microvm(self, microvmIdentifier):
        microvm = self.microvm(microvmIdentifier)
        if microvm.state not in ("TERMINATING", "TERMINATED"):
            microvm.state = "TERMINATING"
            background(self.end, microvm, "it was told to")

    def create_microvm_auth_token(self, microvmIdentifier, expirationInMinutes, allowedPorts):
        require(expirationInMinutes <= 60, "a token lasts 60 minutes at most")
        ports = self.scope or [it["port"] for it in allowedPorts]
        self.passes[token := secrets.token_hex(16)] = (self.microvm(microvmIdentifier).microvmId, ports)
        return {"authToken": {"X-aws-proxy-auth": token}}

    def proxy(self, microvm, connection):
        connection = self.tls.wrap_socket(connection, server_side=True)
        first, headers = read_head(connection)
        offered = [it.strip() for it in headers.pop("sec-websocket-protocol", "").split(",")]
        carried = dict(it.split(".", 2)[1:] for it in offered if it.startswith("lambda-microvms."))
        token = carried.get("authentication") or headers.pop("x-aws-proxy-auth", None)
        port = int(carried.get("port") or headers.pop("x-aws-proxy-port", 8080))
        owner, ports = self.passes.get(token, (None, []))
        if owner != microvm.microvmId or port not in ports:
            return reply(connection, 403)
        with microvm.lock:
            self.resume(microvm)
            microvm.heard = time.time()
            try:
                inner = microvm.machine.connect(port) if microvm.state == "RUNNING" else None
            except ConnectionRefusedError:
                inner = None
        if inner is None:
            return reply(connection, 502)
        write_head(inner, first, headers if carried else headers | {"connection": "close"})
        if carried:
            first, headers = read_head(inner)
            write_head(connection, first, headers | {"sec-websocket-protocol": "lambda-microvms"})
        microvm.machine.relay(connection, inner)
