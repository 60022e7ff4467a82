// Best of N: each candidate fix is tried in a fork of its own, and the best one's files are merged back.

import { Sandbox } from "marcot";

const CASES = { "2 3": "3", "10 9": "10", "-1 -7": "-1" };
// A model would write these.
const CANDIDATES = [
  "echo 'echo $2' >max.sh",
  "rm -rf /bin",
  "echo 'echo $(($1 > $2 ? $1 : $2))' >max.sh",
  "echo 'printf \"%s\\\\n\" $1 $2 | sort | tail -1' >max.sh",
];

async function score(box) {
  let passed = 0;
  for (const [input, expected] of Object.entries(CASES)) {
    const result = await box.exec(`sh max.sh ${input}`, { timeout: "30s" }).catch((error) => {
      if (error.code !== "command_not_found") throw error;
    });
    if (result?.stdout.trim() === expected) passed++;
  }
  return passed;
}

const box = await Sandbox.create("builtin:busybox", { workdir: "/work", net: "none" });
await box.files.write("max.sh", "echo $1\n");

const forks = await box.fork(CANDIDATES.length);
const scores = await Promise.all(forks.map((fork, k) => fork.exec(CANDIDATES[k]).then(() => score(fork))));
await box.merge(forks[scores.indexOf(Math.max(...scores))].name);

console.log(`scores: ${scores.join(" ")}`);
console.log(`kept: ${await box.files.read("max.sh")}`.trim());
// The sandboxes go with the program.
