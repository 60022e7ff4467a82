"""RL rollouts that branch in mid-episode: they share the first steps, and are scored against each other.

The task is to walk from 0 to 10. The environment's state is a file, as a coding task's would be.
"""

import asyncio
import random
import statistics

import marcot

STEP = "echo $(($(cat position) + $1)) >next && mv next position && cat position"


async def play(box: marcot.AsyncSandbox, policy: random.Random, steps: int) -> int:
    for _ in range(steps):
        action = policy.choice(["-1", "1", "3"])
        observation = await box.exec(["sh", "-c", STEP, "step", action], check=True)
    return int(observation.stdout)


async def finish(branch: marcot.AsyncSandbox, seed: int) -> int:
    async with branch:
        return -abs(10 - await play(branch, random.Random(seed), steps=4))


async def main() -> None:
    async with await marcot.AsyncSandbox.create("builtin:busybox", workdir="/task", net="none") as trunk:
        await trunk.files.write("position", "0")
        print("branching at", await play(trunk, random.Random(0), steps=3))
        branches = await trunk.fork(4)
        rewards = await asyncio.gather(*(finish(branch, seed) for seed, branch in enumerate(branches)))
    for reward in rewards:
        print(f"reward {reward}, advantage {reward - statistics.mean(rewards):+.2f}")


asyncio.run(main())
