// sdk/scenarios.json. The environment says where the sandboxes are.
/* eslint-disable @typescript-eslint/no-explicit-any -- the steps are JSON */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { text } from "node:stream/consumers";
import { test } from "node:test";

import { Client, type Job, Sandbox, Secret } from "marcot";

const GROUPS = ["at", "guard", "options", "command", "output"];
const MAPS = ["env", "labels", "secret_values"];

function camel(value: any): any {
  if (Array.isArray(value)) return value.map(camel);
  if (typeof value !== "object" || value === null) return value;
  const rename = (key: string) => key.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
  return Object.fromEntries(Object.entries(value).map(([k, v]) => [rename(k), MAPS.includes(k) ? v : camel(v)]));
}

function flat(args: any): any {
  return Object.assign({}, ...Object.entries(args).map(([k, v]) => (GROUPS.includes(k) ? flat(v) : { [k]: v })));
}

/** What `actual` has of the keys of `like`. */
function partOf(actual: any, like: any): any {
  if (typeof like !== "object" || like === null || !actual) return actual;
  if (Array.isArray(like)) return actual.map((it: any, index: number) => partOf(it, like[index]));
  return Object.fromEntries(Object.keys(like).map((key) => [key, partOf(actual[key], like[key])]));
}

async function finish(job: Job) {
  const [data, reply] = await Promise.all([text(job.stdout), job.wait()]);
  return { data, reply };
}

/** Gives what the step can check, in the API's terms. */
async function perform(client: Client, { op, args, input }: any): Promise<any> {
  const { sandbox, path, argv, job, reference, ...rest } = flat(args);
  const box = new Sandbox(sandbox ?? reference ?? rest.from, client);
  const less = (...keys: string[]) => Object.fromEntries(Object.entries(rest).filter(([k]) => !keys.includes(k)));
  for (const name in rest.secretValues) rest.secretValues[name] = new Secret(rest.secretValues[name]);
  const reply = async (promise: Promise<unknown>) => ({ reply: await promise });
  switch (op) {
    case "create":
      return reply((await client.create(rest.image, less("image"))).inspect());
    case "exec":
      if (rest.detach) return { reply: { job: await box.background(argv, less("detach")), exitCode: null } };
      if (rest.collect) return reply(box.exec(argv, { ...less("collect", "stdin"), input }));
      return finish(await box.spawn(argv, rest));
    case "attach":
      return finish(await box.attach(job, rest));
    case "signal":
      return box.signal(job, rest.signal);
    case "jobs":
      return { reply: { jobs: await box.jobs() } };
    case "rm":
      return box.remove();
    case "fs.write":
      return reply(box.files.write(path, input, rest));
    case "fs.read":
      return { data: (await box.files.read(path, rest)).toString() };
    case "fs.mv":
      return box.files.mv(path, rest.to);
    case "fs.grep":
      return reply(box.files.grep(path, rest.pattern, less("pattern")));
    case "cat":
      return { data: await text(client.catStream(reference, path)) };
    case "diff":
      return { reply: { changes: await box.diff() } };
    case "log":
      return { reply: { nodes: await box.log(rest) } };
    case "checkout":
    case "merge":
      return reply(box[op as "merge"](reference, rest));
    case "fork":
      return { reply: { sandboxes: await box.fork(rest.count) } };
    case "egress": {
      const events = [];
      for await (const event of box.egress(rest)) events.push(event);
      return { events };
    }
    default:
      return reply(path ? (box.files as any)[op.slice(3)](path, rest) : (box as any)[op](rest));
  }
}

const scenarios = JSON.parse(readFileSync(new URL("../../scenarios.json", import.meta.url), "utf8"));
for (const [name, steps] of Object.entries<any[]>(scenarios)) {
  test(name, async () => {
    await using client = new Client({ onNotice: () => {} });
    const saved: Record<string, string> = {};
    for (const raw of steps) {
      const json = JSON.stringify(raw).replace(/\{\{(\w+)\}\}/g, (_, key) => saved[key]);
      const step = camel(JSON.parse(json));
      if (step.error) {
        await assert.rejects(perform(client, step), { code: step.error }, json);
        continue;
      }
      const outcome = await perform(client, step);
      for (const key of ["reply", "data"].filter((it) => it in step)) {
        assert.deepEqual(partOf(outcome[key], step[key]), step[key], `${json}: ${JSON.stringify(outcome)}`);
      }
      if (step.event) {
        const seen = outcome.events.map((it: any) => JSON.stringify(partOf(it, step.event)));
        assert.ok(seen.includes(JSON.stringify(step.event)), seen);
      }
      for (const [key, path] of Object.entries<string>(step.save ?? {})) {
        saved[key] = path.split(".").reduce((value, part) => value[part], outcome.reply);
      }
    }
  });
}
