"""One timed run: processes that start together, and the audit of what they did."""

import itertools
import multiprocessing
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from multiprocessing.connection import Connection as Pipe
from typing import TypeVar

from stores import Connection, Store

FORK = multiprocessing.get_context("fork")
# Each reader goes round this many random keys, and looks at the clock after each batch of them.
KEYS_PER_READER, BATCH = 2000, 20
# The seconds between announcing the start and the start, for every process to hear of it.
NOTICE = 0.05

Contents = dict[bytes, bytes]
"""What a store should hold."""
Loop = Callable[[float], int]
"""Works until a deadline, and returns how many operations it finished before then."""
_Client = TypeVar("_Client")
_Result = TypeVar("_Result")


class AuditError(Exception):
    """A store does not hold, or did not return, what was put in it."""


def make_contents(count: int) -> Contents:
    generator = random.Random(0)
    return {b"%016x" % generator.getrandbits(64): generator.randbytes(100) for _ in range(count)}


def time_puts(store: Store, contents: Contents, processes: int, seconds: float) -> float:
    """Puts a second. Each process overwrites its own share of the keys, which lie all over the store."""
    keys, padding = list(contents), random.randbytes(92)
    shares = [keys[index::processes] for index in range(processes)]

    def prepare(connection: Connection, index: int) -> Loop:
        put, clock = connection.put, time.monotonic
        connection.get_each(shares[index][:200])

        def loop(deadline: float) -> int:
            for number, key in enumerate(itertools.cycle(shares[index])):
                put(key, padding + number.to_bytes(8, "big"))
                if clock() > deadline:
                    break
            return number

        return loop

    counts = race(store.name, store.connect, prepare, processes, seconds)
    written = {}
    for share, late in zip(shares, counts, strict=True):
        # The put that ended after the deadline is not counted, but it too must be there.
        for number in range(max(0, late + 1 - len(share)), late + 1):
            written[share[number % len(share)]] = padding + number.to_bytes(8, "big")
    contents.update(written)
    audit(store, written)
    return sum(counts) / seconds


def time_gets(store: Store, contents: Contents, processes: int, seconds: float, in_snapshot: bool) -> float:
    """Gets a second, each of which is compared with what was put."""
    keys = list(contents)

    def prepare(connection: Connection, index: int) -> Loop:
        get_each, clock, generator = connection.get_each, time.monotonic, random.Random(index)
        chosen = [generator.choices(keys, k=BATCH) for _ in range(KEYS_PER_READER // BATCH)]
        batches = [(batch, [contents[key] for key in batch]) for batch in chosen]
        for batch, _ in batches:
            get_each(batch)  # A new process's page faults are not the store's speed.

        def loop(deadline: float) -> int:
            for number, (batch, expected) in enumerate(itertools.cycle(batches)):  # noqa: B007
                if get_each(batch) != expected:
                    raise AuditError(f"{store.name} returned a wrong value")
                if clock() > deadline:
                    break
            return number * BATCH

        return loop

    return sum(race(store.name, lambda: store.connect(in_snapshot), prepare, processes, seconds)) / seconds


def audit(store: Store, expected: Contents) -> None:
    with store.connect() as connection:
        if connection.get_each(list(expected)) != list(expected.values()):
            raise AuditError(f"{store.name} lost a put")


def race(
    name: str,
    connect: Callable[[], AbstractContextManager[_Client]],
    prepare: Callable[[_Client, int], Callable[[float], _Result]],
    processes: int,
    seconds: float,
) -> list[_Result]:
    """What each process's loop returns, for one span that begins when all have prepared."""

    def work(index: int, pipe: Pipe) -> None:
        with connect() as connection:
            loop = prepare(connection, index)
            pipe.send("ready")
            start = pipe.recv()
            time.sleep(max(0, start - time.monotonic()))
            pipe.send(loop(start + seconds))

    workers, pipes = [], []
    try:
        for index in range(processes):
            ours, theirs = FORK.Pipe()
            # With only the worker holding its end, its death ends our wait.
            with closing(theirs):
                worker = FORK.Process(target=work, args=(index, theirs))
                worker.start()
            workers.append(worker)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        start = time.monotonic() + NOTICE
        for pipe in pipes:
            pipe.send(start)
        results: list[_Result] = [pipe.recv() for pipe in pipes]
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise AuditError(f"a process failed as it closed {name}")
        return results
    except (EOFError, ConnectionError):
        raise AuditError(f"a process that used {name} failed") from None
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
