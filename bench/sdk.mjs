// For sdk.rs: prints the median seconds of so many execs.

import { Sandbox } from "../sdk/node/lib/index.js";

const [box, times] = [new Sandbox("box"), []];
while (times.length < Number(process.argv[2])) {
  const start = performance.now();
  await box.exec(["true"], { check: true });
  times.push((performance.now() - start) / 1000);
}
console.log(times.sort((a, b) => a - b)[times.length >> 1]);
