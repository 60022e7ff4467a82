"""For sdk.rs: `sync N` or `asyncio N` prints the median seconds of an exec; `threads N`, a crowd's."""

import asyncio
import faulthandler
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import marcot

SANDBOXES = 64


def sync(count: int) -> float:
    box, times = marcot.Sandbox("box"), []
    for _ in range(count):
        start = perf_counter()
        box.exec(["true"], check=True)
        times.append(perf_counter() - start)
    return statistics.median(times)


async def in_loop(count: int) -> float:
    box, times = marcot.AsyncSandbox("box"), []
    for _ in range(count):
        start = perf_counter()
        await box.exec(["true"], check=True)
        times.append(perf_counter() - start)
    return statistics.median(times)


def threads(count: int) -> float:
    all_alive = threading.Barrier(count)

    def drive(number: int) -> None:
        with marcot.Sandbox.create("builtin:busybox", backend="namespace") as box:
            all_alive.wait()
            for _ in range(10):
                box.exec(f"echo {number} >>/log", check=True)
            assert box.files.read("/log").decode() == f"{number}\n" * 10

    start = perf_counter()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(drive, range(SANDBOXES)))
    return perf_counter() - start


# A deadlock fails the benchmark, and shows where each thread is.
faulthandler.dump_traceback_later(600, exit=True)
kind, count = sys.argv[1], int(sys.argv[2])
print(asyncio.run(in_loop(count)) if kind == "asyncio" else {"sync": sync, "threads": threads}[kind](count))
