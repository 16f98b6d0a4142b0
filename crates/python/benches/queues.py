"""A queue's rate, how soon it wakes a consumer and at what cost, and what its depth costs a claim."""

import functools
import mmap
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import latchwork
import valkey_server
from runs import FORK, AuditError, race

PROCESSES, VALUE_SIZE = 32, 100
# Longer than the time after which latchwork looks whether a consumer has died.
BETWEEN_PUSHES = 0.05


class Client(NamedTuple):
    push: Callable[[bytes], object]
    claim: Callable[[], tuple[bytes, Callable[[], object]]]
    """Sleeps until there is a job, and gives its value and the function that acknowledges it."""


Connect = Callable[[], AbstractContextManager[Client]]


@contextmanager
def ours(path: Path, durable: bool) -> Iterator[Connect]:
    with latchwork.open(path, durability="durable" if durable else "relaxed") as db:
        queue = db.queue("queue")

        def claim() -> tuple[bytes, Callable[[], object]]:
            job = queue.claim()
            return job.value, job.ack

        yield lambda: nullcontext(Client(queue.push, claim))
        db.check()


@contextmanager
def served(path: Path, durable: bool) -> Iterator[Connect]:
    """The reliable queue of its manual: a claim moves the job to a second list, until it is acknowledged."""

    @contextmanager
    def connect() -> Iterator[Client]:
        with valkey_server.connect(socket) as client:

            def claim() -> tuple[bytes, Callable[[], object]]:
                value = client.blmove("ready", "claimed", 0, "RIGHT", "LEFT")
                return value, functools.partial(client.lrem, "claimed", 1, value)

            yield Client(functools.partial(client.lpush, "ready"), claim)

    with valkey_server.serve(path, durable) as socket:
        yield connect


QUEUES = {"latchwork": ours, "Valkey": served}


def encode(number: int) -> bytes:
    return b"%0*d" % (VALUE_SIZE, number)


def measure_rate(name: str, path: Path, seconds: float) -> float:
    """Durable jobs a second. Each process pushes one, claims one and acknowledges that, again and again."""

    def prepare(client: Client, index: int) -> Callable[[float], tuple[list[int], list[int]]]:
        def loop(deadline: float) -> tuple[list[int], list[int]]:
            pushed: list[int] = []
            claimed = []
            while not pushed or time.monotonic() < deadline:
                pushed.append(len(pushed) * PROCESSES + index)
                client.push(encode(pushed[-1]))
                value, ack = client.claim()
                claimed.append(int(value))
                ack()
            return pushed, claimed

        return loop

    with QUEUES[name](path, durable=True) as connect:
        results = race(name, connect, prepare, PROCESSES, seconds)
    pushed, claimed = (sorted(job for jobs in side for job in jobs) for side in zip(*results, strict=True))
    if pushed != claimed:
        raise AuditError(f"{name} did not give out each job once")
    return len(pushed) / seconds


class Waking(NamedTuple):
    median: float
    """The seconds from the start of a push to the return of its claim."""
    sleeps_per_job: float
    """Of the consumers' own threads, for whatever reason."""
    idle_share: float
    """Of one core, which all the consumers' threads take together while there are no jobs."""


def measure_waking(name: str, path: Path, durable: bool, consumers: int, seconds: float) -> Waking:
    jobs = max(1, int(seconds / BETWEEN_PUSHES))
    # For each job, when it was claimed; and for each consumer, whether it is connected.
    board = memoryview(mmap.mmap(-1, 8 * (jobs + consumers))).cast("Q")

    def consume(index: int) -> None:
        with connect() as client:
            board[jobs + index] = 1
            while True:
                value, ack = client.claim()
                board[int(value)] = time.monotonic_ns()
                ack()

    def wait_until(is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not all(worker.is_alive() for worker in workers):
                raise AuditError(f"a process that used {name} failed")
            time.sleep(0.05)

    def count_sleeps() -> int:
        texts = (Path(f"/proc/{worker.pid}/status").read_text() for worker in workers)
        return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in texts)

    def count_nanoseconds() -> int:
        threads = (thread for worker in workers for thread in Path(f"/proc/{worker.pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    with QUEUES[name](path, durable) as connect, connect() as producer:
        workers = []
        try:
            for index in range(consumers):
                workers.append(FORK.Process(target=consume, args=(index,)))
                workers[-1].start()
            wait_until(lambda: all(board[jobs:]))
            time.sleep(seconds / 5)
            busy = count_nanoseconds()
            time.sleep(seconds)
            busy, sleeps, pushed = count_nanoseconds() - busy, count_sleeps(), []
            for job in range(jobs):
                pushed.append(time.monotonic_ns())
                producer.push(encode(job))
                time.sleep(BETWEEN_PUSHES)
            wait_until(lambda: all(board[:jobs]))
            sleeps = count_sleeps() - sleeps
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.join()
    median = statistics.median(board[job] - began for job, began in enumerate(pushed))
    return Waking(median / 1e9, sleeps / jobs, busy / 1e9 / seconds)


def measure_return(path: Path, seconds: float) -> float:
    """The longest time from the kill of a consumer until another, which was asleep, has its job."""

    def hold() -> None:
        queue.claim()
        has_claimed.release()
        time.sleep(3600)

    def kill() -> None:
        killed.append(time.monotonic())
        holder.kill()

    with latchwork.open(path, durability="relaxed") as db:
        queue, has_claimed, deadline = db.queue("queue"), FORK.Semaphore(0), time.monotonic() + seconds
        killed: list[float] = []
        longest = 0.0
        while not killed or time.monotonic() < deadline:
            queue.push(encode(0))
            holder = FORK.Process(target=hold, daemon=True)
            holder.start()
            has_claimed.acquire()
            killer = threading.Timer(random.uniform(BETWEEN_PUSHES, 2 * BETWEEN_PUSHES), kill)
            killer.start()
            job = queue.claim()
            longest = max(longest, time.monotonic() - killed[-1])
            job.ack()
            killer.join()
            holder.join()
    return longest


def measure_claim(path: Path, ready: int, delayed: int, seconds: float) -> float:
    """The mean seconds of a claim, in a relaxed queue that is kept at this depth."""
    with latchwork.open(path, durability="relaxed") as db:
        queue, value, clock = db.queue("queue"), encode(0), time.perf_counter
        for count, delay in [(ready, 0), (delayed, 86_400)]:
            for first in range(0, count, 1000):
                with db.transaction() as tx:
                    for _ in range(min(1000, count - first)):
                        queue.push(value, tx, delay=delay)
        claims, spent, deadline = 0, 0.0, clock() + seconds
        while (began := clock()) < deadline or not claims:
            job = queue.claim()
            claims, spent = claims + 1, spent + clock() - began
            job.ack()
            queue.push(value)
        if (queue.stat()["ready"], queue.stat()["delayed"]) != (ready, delayed):
            raise AuditError("latchwork lost a job")
    return spent / claims
