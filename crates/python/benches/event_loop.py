"""Measure the asyncio interface, beside redis.asyncio to Valkey, and write the table into the docs."""

import argparse
import asyncio
import gc
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path

import redis.asyncio
import uvloop

import latchwork
import page
import valkey_server
from latchwork import aio
from runs import FORK, AuditError

COMMAND, BLOCK = "bench-async", "python:async"
VALUE = bytes(92)
# The client's default is one for each task. It is also tried with a pool of so many.
CONNECTIONS = 64
TICK = 0.001

Figures = Iterator[tuple[str, str, float]]
"""Each with its row and its column."""


async def time_writes(
    put: Callable[[bytes, bytes], Awaitable[object]],
    get: Callable[[bytes], Awaitable[object]],
    arguments: argparse.Namespace,
) -> float:
    """Writes a second. Each task writes its own share of the keys, and its last write is read back."""
    keys = [b"%016x" % number for number in random.Random(0).sample(range(1 << 60), arguments.keys)]
    await asyncio.gather(*(put(key, VALUE) for key in keys[: arguments.tasks]))
    deadline = time.monotonic() + arguments.seconds

    async def write(share: list[bytes]) -> int:
        for count, key in enumerate(itertools.cycle(share)):
            await put(key, value := VALUE + count.to_bytes(8, "big"))
            if time.monotonic() > deadline:
                break
        if await get(key) != value:
            raise AuditError("a write was lost")
        return count

    counts = await asyncio.gather(*(write(keys[task :: arguments.tasks]) for task in range(arguments.tasks)))
    return sum(counts) / float(arguments.seconds)


def write_durably(path: Path, arguments: argparse.Namespace) -> Figures:
    async def ours(name: str) -> float:
        async with aio.open(path / name) as db:
            return await time_writes(db.set, db.get, arguments)

    async def theirs(socket: str, connections: int) -> float:
        pool = redis.asyncio.BlockingConnectionPool.from_url(f"unix://{socket}", max_connections=connections)
        async with redis.asyncio.Redis.from_pool(pool) as client:
            return await time_writes(client.set, client.get, arguments)

    for name, run in [("asyncio", asyncio.run), ("uvloop", uvloop.run)]:
        row = f"Durable writes a second, {arguments.tasks:,} tasks, on {name}"
        yield row, "latchwork", run(ours(name))
        if not arguments.no_valkey:
            with valkey_server.serve(path / f"{name}-valkey", durable=True) as socket:
                yield (
                    row,
                    "Valkey",
                    max(run(theirs(socket, count)) for count in (CONNECTIONS, arguments.tasks)),
                )


def wait_in_crowd(path: Path, arguments: argparse.Namespace) -> Figures:
    async def time_write(db: aio.Database[bytes, bytes]) -> tuple[float, int]:
        """Also gives the most threads that there were."""
        times, threads, deadline = [0.0], 0, time.monotonic() + arguments.seconds
        while (began := time.monotonic()) < deadline:
            await db.set("key", VALUE)
            times.append(time.monotonic() - began)
            threads = max(threads, len(os.listdir("/proc/self/task")))
            await asyncio.sleep(TICK)
        return statistics.median(times), threads

    async def main(pipe: Connection) -> None:
        db = await aio.open(path / "crowd")
        queues, tables = [db.queue(f"q{n}") for n in range(50)], [db.table(f"t{n}") for n in range(50)]
        alone, _ = await time_write(db)
        waits = (
            queues[n % 50].claim() if n < arguments.waits // 2 else tables[n % 50].watch().wait()
            for n in range(arguments.waits)
        )
        tasks: list[asyncio.Task[object]] = [asyncio.create_task(wait) for wait in waits]
        await asyncio.sleep(arguments.seconds / 5)
        threads = len(os.listdir("/proc/self/task"))
        beside, most_threads = await time_write(db)
        if any(task.done() for task in tasks):
            raise AuditError("a wait ended for no reason")
        # Returning cancels them.
        pipe.send((alone, beside, threads, most_threads, time.monotonic()))

    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=lambda: asyncio.run(main(theirs)))
    process.start()
    theirs.close()
    alone, beside, threads, most_threads, cancelled = ours.recv()
    process.join()
    exited, crowd = time.monotonic(), f"{arguments.waits:,} waiting tasks"
    yield "A durable write: median µs", "latchwork", alone * 1e6
    yield f"The same beside {crowd}", "latchwork", beside * 1e6
    yield f"Threads of the process with {crowd}", "latchwork", threads
    yield "The most while it also writes", "latchwork", most_threads
    yield "From cancelling them until the process has ended: ms", "latchwork", (exited - cancelled) * 1e3


def stop_holding_leaf(path: Path, pid: int) -> None:
    with latchwork.open(path, timeout=0.2) as probe:
        while True:
            time.sleep(TICK)
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
            try:
                probe.discard("absent")
            except latchwork.Error as error:
                if "page" in str(error):
                    return
            os.kill(pid, signal.SIGCONT)


def stall(path: Path, arguments: argparse.Namespace) -> Figures:
    def hold_leaf() -> None:
        db = latchwork.open(path / "stall", durability="relaxed")
        while True:
            db.discard("absent")

    async def keep_trying(call: Callable[[], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(random.uniform(0, 0.2))
            try:
                await asyncio.wait_for(call(), 0.1)
            except asyncio.TimeoutError:
                timeouts.append(None)

    async def main() -> float:
        async with aio.open(path / "stall") as db:
            queue = db.queue("q")
            await queue.push("job")
            stop_holding_leaf(path / "stall", holder.pid or 0)
            calls = [
                lambda: db.set("key", VALUE),
                lambda: db.add("n"),
                lambda: db.get("key"),
                queue.claim,
                db.lock("l").acquire,
            ]
            tasks = [asyncio.create_task(keep_trying(call)) for call in calls * 20]  # type: ignore[arg-type]
            longest, deadline = 0.0, time.monotonic() + arguments.seconds
            while (began := time.monotonic()) < deadline or not timeouts:
                await asyncio.sleep(TICK)
                longest = max(longest, time.monotonic() - began - TICK)
            for task in tasks:
                task.cancel()
            holder.kill()
            return longest

    timeouts: list[None] = []
    holder = FORK.Process(target=hold_leaf)
    holder.start()
    # A full collection of this program's own imports would be the longest stall.
    gc.freeze()
    try:
        yield (
            "The loop's longest stall while 100 tasks call for a stopped process's latch: ms",
            "latchwork",
            asyncio.run(main()) * 1e3,
        )
    finally:
        holder.kill()
        holder.join()


WORKLOADS = {"write": write_durably, "wait": wait_in_crowd, "stall": stall}


def parse_arguments() -> argparse.Namespace:
    parser = page.make_parser(COMMAND, __doc__)
    parser.add_argument("--keys", type=page.count, default=100_000, help="how many are written")
    parser.add_argument("--tasks", type=page.count, default=1000, help="how many write at once")
    parser.add_argument("--waits", type=page.count, default=10_000, help="how many tasks wait")
    arguments = page.parse_with_valkey(parser, WORKLOADS, BLOCK)
    if arguments.keys < arguments.tasks:
        parser.error("--keys must be at least --tasks")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, workload in itertools.product(range(arguments.repeats), arguments.only or WORKLOADS):
        with tempfile.TemporaryDirectory(prefix="python-bench-", dir=arguments.dir) as directory:
            for row, column, figure in WORKLOADS[workload](Path(directory), arguments):
                runs[row][column].append(figure)
                print(f"{row}, {column}: {figure:,.1f}", file=sys.stderr)
    lines = ["| | latchwork | Valkey | Ratio |", "|---|--:|--:|--:|"]
    for row, columns in runs.items():
        ours, *peer = map(statistics.median, columns.values())
        cell = page.rounded(ours) if ours > 100 else f"{ours:.2g}"
        lines.append(
            f"| {row} | {cell} | " + (f"{page.rounded(*peer)} | {ours / peer[0]:.1f}x |" if peer else " |  |")
        )
    versions = [f"latchwork {latchwork.__version__}", f"uvloop {metadata.version('uvloop')}"]
    if not arguments.no_valkey:
        versions += [f"redis-py {redis.__version__} with hiredis", f"Valkey {valkey_server.version()}"]
    page.publish(COMMAND, arguments, BLOCK, ["\n".join(lines)], versions)


if __name__ == "__main__":
    main()
