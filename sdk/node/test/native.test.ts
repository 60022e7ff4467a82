// What makes the Node SDK native. The environment says where the sandboxes are.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { randomBytes } from "node:crypto";
import { getEventListeners } from "node:events";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { inspect, promisify } from "node:util";

import { Client, CommandError, MarcotError, Sandbox, Secret } from "marcot";

const BUSYBOX = "builtin:busybox";
const exists = async (name: string) => (await new Client().ls({ all: true })).some((it) => it.name === name);

test("`await using` removes only what it made", async () => {
  let name;
  {
    await using box = await Sandbox.create(BUSYBOX);
    {
      await using found = new Sandbox((name = box.name));
      assert.equal(found.name, name);
    }
    assert.ok(await exists(name));
  }
  assert.ok(!(await exists(name)));
});

test("a sandbox does not keep its program alive, and dies with it unless it is detached", async () => {
  const source = `
    const { Sandbox } = await import(${JSON.stringify(import.meta.resolve("marcot"))});
    const box = await Sandbox.create("${BUSYBOX}");
    console.log(box.name, (await box.fork(1, { detach: true }))[0].name);`;
  const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "--eval", source]);
  const [held, detached] = stdout.trim().split(" ");
  while (await exists(held)) await setTimeout(20);
  await new Sandbox(detached).remove();
});

test("an AbortSignal kills the command, and is let go of afterwards", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  const controller = new AbortController();
  const { signal } = controller;
  const sleeper = box.exec("touch /sleeping; sleep 600", { signal });
  await box.exec("until [ -e /sleeping ]; do sleep 0.02; done", { signal });
  assert.equal(getEventListeners(signal, "abort").length, 1);
  controller.abort();
  await assert.rejects(sleeper, { name: "AbortError" });
  assert.doesNotMatch((await box.exec("ps")).stdout, /sleep 600/);
  await assert.rejects(box.exec("true", { signal }), { name: "AbortError" });
});

test("binary data arrives whole through every kind of stream", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  const data = randomBytes(3_000_000);
  for (const source of [data, Readable.from([data]), new Blob([data]).stream()]) {
    assert.equal((await box.files.write("/data", source)).size, data.length);
  }
  assert.ok(data.equals(await buffer(box.files.readStream("/data"))));
  assert.ok(data.equals((await box.exec(["cat"], { input: data })).stdoutBytes));

  const job = await box.spawn("tee /dev/stderr", { stdin: true });
  const piped = box.files.readStream("/data").pipeTo(job.stdin);
  const [out, err] = await Promise.all([buffer(job.stdout), buffer(job.stderr), piped]);
  assert.ok(data.equals(out) && data.equals(err));
});

test("a source that fails leaves the file as it was", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  await box.files.write("/file", "old");
  function* broken() {
    yield "half";
    throw new RangeError();
  }
  await assert.rejects(box.files.write("/file", broken()), RangeError);
  await assert.rejects(box.files.write("/file", undefined as never), TypeError);
  assert.equal(String(await box.files.read("/file")), "old");
  await assert.rejects(text(box.files.readStream("/missing")), { code: "not_found" });
});

test("a job is an async iterable, and is killed when it is closed", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  const job = await box.spawn("read line; echo $line >&2; sleep 600", { stdin: true });
  await job.write("hello\n");
  for await (const output of job) {
    assert.deepEqual(output, { stream: "stderr", offset: 0, data: Buffer.from("hello\n") });
    break;
  }
  await job.close();
  assert.equal((await job.wait()).signal, 9);
});

test("a watch sees changes", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  await using changes = await box.files.watch("/tmp");
  await box.exec("mkdir /tmp/new");
  const { value } = await changes[Symbol.asyncIterator]().next();
  assert.deepEqual(value, { path: "/tmp/new", kind: "created" });
});

test("a connection is a pair of web streams", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  await box.background("nc -ll -p 7000 -e cat");
  await box.exec("until netstat -ltn | grep -q :7000; do sleep 0.02; done");
  await using connection = await box.connect(7000);
  assert.equal(await text(new Blob(["ping"]).stream().pipeThrough(connection)), "ping");
});

test("errors have a code, and name what is wrong", async () => {
  await using box = await Sandbox.create(BUSYBOX);
  assert.ok((await box.inspect()).created instanceof Date);
  await assert.rejects(box.exec(["no-such-program"]), { code: "command_not_found", started: "no" });
  await assert.rejects(box.exec("true", { timout: 1 } as object), { message: /unknown field `timout`/ });
  await assert.rejects(box.exec("true", { timeout: NaN }), { code: "invalid_argument" });
  await assert.rejects(box.exec("echo why >&2; exit 3", { check: true }), (error) => {
    return error instanceof CommandError && error instanceof MarcotError && error.result.exitCode === 3;
  });
});

test("a secret cannot be printed or serialised", () => {
  const secret = new Secret("hunter2");
  const shown = [String(secret), inspect({ secret }), inspect(secret, { customInspect: false, showHidden: true })];
  assert.doesNotMatch(shown.join(), /hunter2/);
  assert.throws(() => JSON.stringify({ secret }), TypeError);
  assert.throws(() => structuredClone(secret));
});

test("an item without a price makes the cost a lower bound", async () => {
  const bill = await new Client().cost.estimate({ running: "1h", image: "24h" });
  assert.equal(bill.items.find((it) => it.item === "cpu")?.amount, "0.09969984");
  assert.ok(bill.lowerBound);
});
