// The `e2b` package for JavaScript. test_e2b_newest.py starts the server and runs this.

const assert = require("node:assert/strict");
const { randomBytes } = require("node:crypto");
const { after, before, test } = require("node:test");
const { AuthenticationError, CommandExitError, NotFoundError, Sandbox, SandboxNotFoundError, TimeoutError } = require("e2b");

assert(process.env.E2B_API_URL && process.env.E2B_SANDBOX_URL, "the SDK must point at a server of the test's own");

const long = { timeoutMs: 1_800_000 };
let box;
before(async () => (box = await Sandbox.create({ ...long, envs: { A: "b" }, metadata: { from: "j & s" } })));
after(() => box.kill());

test("a sandbox is listed, measured, and given more time", async () => {
  const query = { metadata: { from: "j & s" }, state: ["running", "paused"] };
  const [listed, ...others] = await Sandbox.list({ query }).nextItems();
  assert.deepEqual([listed.sandboxId, others], [box.sandboxId, []]);
  await box.setTimeout(2 * long.timeoutMs);
  assert((await box.getInfo()).endAt > listed.endAt);
  assert((await box.getMetrics())[0].cpuCount >= 1);
  await box.updateNetwork({ denyOut: ["0.0.0.0/0"] });
  assert.deepEqual((await box.getInfo()).network.denyOut, ["0.0.0.0/0"]);
  assert.match(box.getHost(80), /^80-\w+\.localhost:\d+$/);
  await assert.rejects(Sandbox.create({ apiKey: "e2b_0123" }), AuthenticationError);
});

test("commands give output, exit codes and timeouts, and take input", async () => {
  assert.equal((await box.commands.run("echo $A $(id -un) €", long)).stdout, "b user €\n");
  const failed = (error) => error instanceof CommandExitError && error.exitCode === 3 && error.stderr === "bad\n";
  await assert.rejects(box.commands.run("echo bad >&2; exit 3", long), failed);
  await assert.rejects(box.commands.run("sleep 1000", { timeoutMs: 1000 }), TimeoutError);
  const cat = await box.commands.run("cat", { ...long, background: true, stdin: true });
  assert((await box.commands.list()).some(({ pid }) => pid === cat.pid));
  await box.commands.sendStdin(cat.pid, "fed");
  await box.commands.closeStdin(cat.pid);
  assert.equal((await cat.wait()).stdout, "fed");
  assert.equal(await cat.kill(), false);
});

test("a terminal takes keys and a new size", async () => {
  let screen = "";
  const terminal = await box.pty.create({ ...long, rows: 24, cols: 80, onData: (data) => (screen += Buffer.from(data)) });
  await box.pty.resize(terminal.pid, { rows: 31, cols: 99 });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /31 99/);
});

test("files are written, read, listed and watched", async () => {
  const data = randomBytes(3 << 20);
  for (const options of [{}, { gzip: true }]) {
    await box.files.write("dir/data", new Blob([data]), options);
    assert(data.equals(await box.files.read("dir/data", { format: "bytes" })));
  }
  await box.files.write([
    { path: "dir/empty", data: "" },
    { path: "dir/sub/é", data: "text" },
  ]);
  assert.deepEqual([await box.files.read("dir/empty"), await box.files.read("dir/sub/é")], ["", "text"]);
  const listing = (await box.files.list("dir")).map(({ name, type }) => `${type} ${name}`);
  assert.deepEqual(listing, ["file data", "file empty", "dir sub"]);
  assert.equal(await (await fetch(await box.downloadUrl("dir/sub/é"))).text(), "text");
  assert.deepEqual([await box.files.makeDir("dir"), await box.files.exists("missing")], [false, false]);
  await assert.rejects(box.files.read("missing"), NotFoundError);

  let report;
  const change = new Promise((resolve) => (report = resolve));
  const watcher = await box.files.watchDir("dir", report, long);
  await box.files.remove("dir/empty");
  assert.deepEqual(await change, { name: "empty", type: "remove", entry: undefined });
  await watcher.stop();
});

test("pause, snapshots and forks keep the files", async () => {
  await box.files.write("state", "kept");
  await box.pause();
  assert.equal(await box.isRunning(), false);
  await Sandbox.connect(box.sandboxId, long);
  const { snapshotId } = await box.createSnapshot();
  for (const copy of [await Sandbox.create(snapshotId, long), ...(await box.fork(long))]) {
    assert.equal(await copy.files.read("state"), "kept");
    await copy.kill();
    await assert.rejects(copy.commands.run("true"), SandboxNotFoundError);
  }
  assert(await Sandbox.deleteSnapshot(snapshotId));
});
