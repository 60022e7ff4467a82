"""`--on lambda`, `cloud` and `cost`, against the stand-in of lambda_service.py and a real MinIO."""

import base64
import json
import os
import platform
import shutil
import signal
import subprocess
import time
import urllib.parse
from datetime import datetime
from decimal import Decimal
from unittest import mock

import botocore.credentials
import botocore.session
import pytest
from aws_bedrock_token_generator import BedrockTokenGenerator
from conftest import BINARY, BUSYBOX, FIXTURES, PATIENCE, Abroad, Home, Server, eventually, fails
from lambda_machine import KEYS, METADATA, TLS_HELLO
from lambda_service import ACCOUNT, Refusal, Service

S3_PORT = 9100
AWS = {
    "AWS_ACCESS_KEY_ID": KEYS["AccessKeyId"],
    "AWS_SECRET_ACCESS_KEY": KEYS["SecretAccessKey"],
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Account(Abroad):
    def __init__(self, directory, service):
        self.service = service
        env = AWS | {
            "AWS_ENDPOINT_URL_LAMBDA_MICROVMS": service.url,
            "SSL_CERT_FILE": str(service.certificate),
            "MARCOT_ON": "lambda",
            "MARCOT_LAMBDA_BUCKET": "s3://marcot/team",
            "MARCOT_LAMBDA_BUILD_ROLE": f"arn:aws:iam::{ACCOUNT}:role/build",
            "MARCOT_LAMBDA_ROLE": f"arn:aws:iam::{ACCOUNT}:role/run",
            "MARCOT_LAMBDA_ARCH": platform.machine(),
            "MARCOT_LAMBDA_PROGRAM": str(directory / "marcot"),
        }
        super().__init__(directory, env)
        subprocess.run(["strip", "-o", directory / "marcot", BINARY], check=True)

    def create(self, name, *words, **options):
        """Returns the stand-in's MicroVM."""
        self.run("create", "--name", name, *words, BUSYBOX, **options)
        return self.newest()

    def newest(self):
        return list(self.service.microvms.values())[-1]

    def alive(self):
        return [it for it in self.service.microvms.values() if it.state != "TERMINATED"]


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    assert not subprocess.check_output(["ip", "route"]), "run it by scripts/offline"
    directory = tmp_path_factory.mktemp("lambda")
    (directory / "s3/marcot").mkdir(parents=True)
    keys = {"MINIO_ROOT_USER": KEYS["AccessKeyId"], "MINIO_ROOT_PASSWORD": KEYS["SecretAccessKey"]}
    minio = subprocess.Popen(
        [
            "setpriv",
            "--pdeathsig",
            "KILL",
            FIXTURES / "conda/s3/bin/minio",
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{S3_PORT}",
            "s3",
        ],
        cwd=directory,
        env=keys | {"HOME": str(directory), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"},
    )
    with mock.patch.dict(os.environ, AWS):
        s3 = botocore.session.get_session().create_client(
            "s3", "us-east-1", endpoint_url=AWS["AWS_ENDPOINT_URL"]
        )
    eventually("MinIO listens", lambda: subprocess.check_output(["ss", "-Hlnt", f"sport = :{S3_PORT}"]))
    s3.get_waiter("bucket_exists").wait(Bucket="marcot", WaiterConfig={"Delay": 1, "MaxAttempts": PATIENCE})
    service = Service(directory, s3, S3_PORT)
    yield Account(directory, service)
    service.close()
    minio.kill()
    minio.wait()
    shutil.rmtree(directory)


@pytest.fixture
def aws(account):
    service = account.service
    service.calls.clear()
    yield account
    service.faults, service.start_failure, service.scope, service.idle_scale = {}, None, None, 1.0
    account.clear()
    eventually("no MicroVM is left", lambda: not account.alive())
    complaints, service.complaints = service.complaints, []
    assert not complaints


def test_an_image_is_built_once_for_its_content_and_holds_no_identity(aws):
    builders = [aws.spawn("cloud", "build") for _ in range(2)]
    (name,) = {it.communicate()[0].strip() for it in builders}
    (image,) = aws.service.images.values()
    assert (image.name, image.state, image.snapshot) == (name, "CREATED", [])
    aws.service.calls.clear()
    assert aws.run("run", BUSYBOX, "--", "echo", "hi").stdout == "hi\n"
    assert aws.service.count("CreateMicrovmImage") == 0
    assert [it["name"] for it in aws.data("cloud", "ls")["images"]] == [name]


def test_a_failed_build_says_why_and_can_be_tried_again(aws, tmp_path):
    shutil.copy("/bin/false", tmp_path / "false")
    other = {"MARCOT_LAMBDA_PROGRAM": str(tmp_path / "false")}
    for _ in range(2):
        fails(aws.error("cloud", "build", env=other), "step_failed", "the ready hook failed")
    assert aws.service.count("CreateMicrovmImage") == 2
    foreign = {"x86_64": "aarch64", "aarch64": "x86_64"}[platform.machine()]
    fails(aws.error("cloud", "build", env={"MARCOT_LAMBDA_ARCH": foreign}), "unsupported", foreign)
    fails(aws.error("cloud", "build", "--size", "3g"), "invalid_argument", "size")


def test_a_sandbox_has_history_forks_and_an_identity_of_its_own(aws, tmp_path):
    microvm = aws.create("box")
    assert microvm.maximumDurationInSeconds == 8 * 3600
    aws.sh("box", "echo one > /note")
    aws.sh("box", "rm /note")
    aws.run("undo", "box")
    assert aws.sh("box", "cat /note", home=Home(tmp_path / "other")) == "one\n"
    assert aws.run("exec", "-i", "box", "--", "wc", "-c", input="x" * 3_000_000).stdout == "3000000\n"
    assert aws.data("show", "box")["architecture"] == platform.machine()
    aws.run("fork", "box", "--name", "twin")
    assert aws.sh("twin", "cat /note") == "one\n" and aws.newest().runHookPayload != microvm.runHookPayload
    assert aws.sh("twin", "cat /etc/machine-id") != aws.sh("box", "cat /etc/machine-id")
    assert sorted(it["sandbox"] for it in aws.data("cloud", "ls")["microvms"]) == ["box", "twin"]
    fails(aws.error("create", "--name", "box", BUSYBOX), "already_exists", "box")
    fails(aws.error("create", "--memory", "1t", BUSYBOX), "invalid_argument", "large")


def test_the_first_token_wins_and_nothing_is_served_before_it(aws):
    aws.run("cloud", "build")
    machine = aws.service.machine(next(iter(aws.service.images.values())))
    first, second = "a" * 64, "b" * 64

    def call(token, **headers):
        return machine.request(8080, "/v1/ls", headers=headers | {"authorization": f"Bearer {token}"})

    try:
        assert machine.is_up() and call(first) == 503
        assert machine.hook("run") == machine.hook("run", runHookPayload="a" * 4097) == 400
        assert [machine.hook("run", runHookPayload=it) for it in [first, first, second]] == [200, 200, 409]
        with machine.connect(8080) as connection:
            connection.sendall(TLS_HELLO)
        assert (call(first), call(second)) == (200, 401)
        # The body never comes.
        assert call(second, **{"content-length": "1000000"}) == 401
        assert machine.hook("validate") == 409
    finally:
        machine.end()


def test_the_gateway_stands_between_the_workload_and_the_platform(aws):
    machine = aws.create("box").machine
    assert aws.sh("box", "wget -qO- http://site.test") == "the site\n"
    for url in [f"{METADATA}/stolen", "127.0.0.1:9000", "host.marcot.internal:9000"]:
        assert aws.sh("box", f"wget -qO- http://{url} 2>&1 || echo failed").endswith("failed\n")
    assert machine.visitors and not any("stolen" in it for it in machine.visitors)
    aws.run("update", "box", "--net", "none")
    assert aws.sh("box", "wget -qO- http://site.test 2>&1 || echo failed").endswith("failed\n")
    for option in [f"--allow={METADATA}", "--allow=host", "--allow=a.test:53/udp", "--dns=203.0.113.53"]:
        fails(aws.error("create", option, BUSYBOX), "unsupported", option.split("=")[0])
    fails(aws.error("update", "box", f"--allow={METADATA}"), "unsupported", METADATA)
    fails(aws.error("create", "--backend=vm", BUSYBOX), "unsupported", "vm")


def test_processes_outlive_a_suspension_and_lost_connections_are_reset(aws):
    microvm = aws.create("box")
    script = "sleep 999 | { nc site.test 7 > /said; echo ended >> /said; }"
    aws.run("exec", "-d", "box", "--", "sh", "-c", script)
    eventually("it is connected", lambda: aws.sh("box", "cat /said || true") == "connected\n")
    assert aws.data("suspend", "box")["state"] == "suspended" and microvm.state == "SUSPENDED"
    assert aws.data("ls", "-a")["sandboxes"][0]["state"] == "suspended" and microvm.state == "SUSPENDED"
    eventually("it is reset", lambda: aws.sh("box", "cat /said") == "connected\nended\n")
    assert "sleep 999" in aws.sh("box", "ps")
    assert aws.data("cloud", "suspend", "box")["state"] == "SUSPENDED"
    assert aws.data("cloud", "resume", microvm.microvmId)["state"] == "RUNNING"
    assert microvm.machine.hooks == [(it, 200) for it in ["run", "suspend", "resume", "suspend", "resume"]]


def test_a_busy_microvm_is_kept_awake_and_an_idle_one_is_not(aws):
    microvm = aws.create("box", env={"MARCOT_LAMBDA_IDLE": "1m"})
    aws.run("exec", "-d", "box", "--", "sleep", "32")
    aws.service.idle_scale = 12 / 60
    aws.sh("box", "sleep 15")
    aws.run("cloud", "keep", "box")
    assert microvm.machine.hooks == [("run", 200)] and "sleep" not in aws.sh("box", "ps")
    microvm.heard = 0
    eventually("it is suspended", lambda: microvm.state == "SUSPENDED")
    assert aws.sh("box", "echo awake") == "awake\n"


def test_a_sandbox_outlives_its_microvms(aws):
    aws.create("box")
    aws.run("exec", "-d", "box", "--", "sh", "-c", "echo one > /note; sleep 999")
    eventually("it has written", lambda: aws.run("fs", "stat", "box:/note", check=False).returncode == 0)
    assert aws.data("cloud", "terminate", "box")["state"] == "TERMINATED"
    assert aws.data("inspect", "box")["state"] == "crashed"
    fails(aws.error("cloud", "resume", "box"), "invalid_state", "ended")
    assert aws.sh("box", "cat /note; echo two > /note") == "one\n"

    # Its eight hours end while it is suspended.
    aws.run("suspend", "box")
    aws.newest().maximumDurationInSeconds = 0
    eventually("it has ended", lambda: not aws.alive())
    clients = [aws.spawn("exec", "box", "--", "cat", "/note") for _ in range(2)]
    assert [it.communicate()[0] for it in clients] == ["two\n"] * 2 and len(aws.alive()) == 1


def test_faults_of_the_service_are_outlasted_or_named(aws):
    service = aws.service
    throttled = Refusal("ValidationException", "Rate exceeded", status=400)
    service.faults = {
        "RunMicrovm": [throttled, Refusal("InternalServerException")],
        "GetMicrovm": [throttled],
    }
    aws.create("box")
    assert service.count("RunMicrovm") == 3 and len(aws.alive()) == 1

    service.start_failure = "the host has no room"
    fails(aws.error("create", "--name", "other", BUSYBOX), "guest_failed", "the host has no room")
    service.faults = {"RunMicrovm": [Refusal("ServiceQuotaExceededException", "too much memory")]}
    fails(aws.error("create", "--name", "other", BUSYBOX), "limit_exceeded", "too much memory")
    assert aws.run("ls", "-aq").stdout == "box\n"
    fails(aws.error("cloud", "ls", env={"AWS_REGION": "sa-east-1"}), "unsupported", "sa-east-1")
    fails(aws.error("ls", env={"MARCOT_LAMBDA_ROLE": "run"}), "invalid_argument", "MARCOT_LAMBDA_ROLE")


def test_the_proxys_tokens_are_minted_again_and_its_refusals_are_told_apart(aws):
    machine = aws.create("box").machine
    assert {json.dumps(args["allowedPorts"]) for _, args in aws.service.calls if "allowedPorts" in args} == {
        '[{"port": 8080}]'
    }
    server = Server(aws.home, env=aws.env).start()
    try:
        assert server.call("exec", sandbox="box", command={"argv": ["true"]}).get("error") is None
        # They expire, and so does the server's connection.
        aws.service.passes.clear()
        aws.run("suspend", "box")
        aws.run("resume", "box")
        assert server.call("exec", sandbox="box", command={"argv": ["true"]}).get("error") is None
    finally:
        server.stop()
    aws.service.scope = [1]
    fails(aws.error("exec", "box", "--", "true"), "unauthorized", "403")
    aws.service.scope = None
    machine.signal(signal.SIGKILL, only="--lambda-hooks")
    fails(aws.error("exec", "box", "--", "true"), "guest_failed", "502")


def test_cost_is_reported_and_max_cost_stops_a_run(aws):
    hour = aws.data("cost", "estimate", "--running", "1h")
    assert Decimal(hour["total"]).quantize(Decimal("0.0001")) == Decimal("0.1292") and not hour["lower_bound"]
    fails(aws.error("create", "--max-cost", "0.001", BUSYBOX), "limit_exceeded", "launch")
    fails(
        aws.error("create", "--max-cost", "1", BUSYBOX, env={"MARCOT_ON": ""}),
        "invalid_argument",
        "--max-cost",
    )

    # A launch, and about half a minute.
    microvm = aws.create("paid", "--max-cost", "0.0043")
    assert 20 < microvm.maximumDurationInSeconds < 40
    fails(
        aws.error("exec", "paid", "--", "sh", "-c", "echo kept > /note; sleep 999"),
        "limit_exceeded",
        "0.0043",
    )
    eventually("it has ended", lambda: not aws.alive())
    bill = aws.data("cost", "report", "paid")
    assert Decimal("0.0035") < Decimal(bill["total"]) < Decimal("0.0044")
    assert {(it["item"], it["basis"]) for it in bill["items"]} == {
        (item, "measured") for item in ["cpu", "memory", "snapshot_read"]
    }
    aws.run("update", "paid", "--max-cost", "1")
    assert aws.sh("paid", "cat /note") == "kept\n"
    aws.run("rm", "-f", "paid")
    everything = aws.data("cost", "report")
    assert "paid" in {it["subject"] for it in everything["items"]} and everything["lower_bound"]
    assert {it["amount"] for it in everything["items"] if it["item"] == "build"} == {None}


def test_clean_removes_what_was_left_behind_and_reports_the_rest(aws):
    aws.create("box")
    client = aws.spawn("run", BUSYBOX, "--", "sh", "-c", "echo up; sleep 999")
    assert client.stdout.readline() == "up\n"
    client.kill()
    client.communicate()

    def clean(*words):
        done = aws.data("cloud", "clean", *words)
        return [sorted({it["kind"] for it in done[fate]}) for fate in ["removed", "left"]]

    eventually("it is seen", lambda: "sandbox" in clean("--dry-run")[0])
    assert len(aws.alive()) == 2
    assert clean() == [["microvm", "sandbox"], ["image", "microvm", "objects", "sandbox"]]
    assert len(aws.alive()) == 1
    aws.service.faults = {"DeleteMicrovmImage": [Refusal("AccessDeniedException", "not yours")]}
    refused = aws.run("cloud", "clean", "--all", check=False)
    assert refused.returncode == 1 and "not yours" in refused.stdout
    assert clean("--all")[1] == ["log_group", "objects"] and not aws.service.images and not aws.alive()


def test_a_bedrock_token_is_the_one_that_aws_own_generator_makes(home):
    env = AWS | {"AWS_SESSION_TOKEN": "a/session+token="}
    words = ["run", "--secret-file", "TOKEN=bedrock:eu-west-1", BUSYBOX, "--", "cat", "/run/secrets/TOKEN"]
    token = home.run(*words, env=env).stdout
    request = base64.b64decode(token.removeprefix("bedrock-api-key-")).decode()
    then = datetime.strptime(dict(urllib.parse.parse_qsl(request))["X-Amz-Date"], "%Y%m%dT%H%M%S%z")
    assert abs(then.timestamp() - time.time()) < PATIENCE
    credentials = botocore.credentials.Credentials(*KEYS.values(), env["AWS_SESSION_TOKEN"])
    with mock.patch("botocore.auth.get_current_datetime", return_value=then.replace(tzinfo=None)):
        assert token == BedrockTokenGenerator().get_token(credentials, "eu-west-1")
