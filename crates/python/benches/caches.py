"""Processes that read through a cache which holds a tenth of their values."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import diskcache

import latchwork
import valkey_server
from runs import BATCH, AuditError, race

PROCESSES, VALUE_SIZE, SKEW = 8, 1000, 0.99
# Each process goes round so many draws for each key that there is: far more than the cache remembers.
DRAWS_PER_KEY = 4


class Client(NamedTuple):
    get: Callable[[bytes], bytes | None]
    set: Callable[[bytes, bytes], object]


Connect = Callable[[], AbstractContextManager[Client]]


@contextmanager
def ours(path: Path, size: int) -> Iterator[Connect]:
    with latchwork.open(path, durability="relaxed") as db:
        cache = db.cache("cache", size)
        yield lambda: nullcontext(Client(cache.get, cache.set))
        db.check()


@contextmanager
def fanout(path: Path, size: int) -> Iterator[Connect]:
    """Its default policy is the one under which a hit writes nothing."""
    cache = diskcache.FanoutCache(path, shards=PROCESSES, timeout=600, size_limit=size)
    cache.close()
    yield lambda: nullcontext(Client(cache.get, cache.set))


@contextmanager
def served(path: Path, size: int) -> Iterator[Connect]:
    """What the empty server and its clients take is not counted against the size."""

    @contextmanager
    def connect() -> Iterator[Client]:
        with valkey_server.connect(socket) as client:
            yield Client(client.get, client.set)

    with valkey_server.serve(path, durable=False) as socket:
        clients = [valkey_server.connect(socket) for _ in range(PROCESSES)]
        clients[0].config_set("maxmemory", clients[0].info()["used_memory"] + size)
        clients[0].config_set("maxmemory-policy", "allkeys-lfu")
        for client in clients:
            client.close()
        yield connect


CACHES = {"latchwork": ours, "diskcache": fanout, "Valkey": served}


def measure(name: str, path: Path, count: int, seconds: float) -> tuple[float, float]:
    """Reads a second, and the share of them that hit, once the cache is full."""
    keys = [b"%016x" % number for number in random.Random(0).sample(range(1 << 60), count)]
    weights = list(itertools.accumulate(rank**-SKEW for rank in range(1, count + 1)))
    padding = random.randbytes(VALUE_SIZE - len(keys[0]))

    def prepare(client: Client, index: int) -> Callable[[float], tuple[int, int]]:
        draws = random.Random(index).choices(keys, cum_weights=weights, k=DRAWS_PER_KEY * count)
        batches = itertools.cycle([draws[first : first + BATCH] for first in range(0, len(draws), BATCH)])
        get, store = client

        def read_batch() -> int:
            misses = 0
            for key in next(batches):
                if (value := get(key)) is None:
                    store(key, key + padding)
                    misses += 1
                elif not value.startswith(key):
                    raise AuditError(f"{name} returned a wrong value")
            return misses

        def loop(deadline: float) -> tuple[int, int]:
            reads = misses = 0
            while not reads or time.monotonic() < deadline:
                reads, misses = reads + BATCH, misses + read_batch()
            return reads, misses

        for _ in range(count // BATCH // PROCESSES):
            read_batch()
        return loop

    with CACHES[name](path, count * VALUE_SIZE // 10) as connect:
        reads, misses = map(sum, zip(*race(name, connect, prepare, PROCESSES, seconds), strict=True))
    return reads / seconds, 1 - misses / reads
