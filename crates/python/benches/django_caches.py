"""Compare Django's cache backends, through Django's own calls, and write the table into the docs."""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import diskcache
import django
import redis
from django.conf import settings
from django.core.cache import caches
from django.core.management import call_command
from django.db import connections

import latchwork
import page
import valkey_server
from runs import AuditError, Loop, race

COMMAND, BLOCK = "bench-django", "python:django"
PROCESSES = 16
BUILT_IN = "django.core.cache.backends"
SESSION = {"user": 7, "language": "en", "cart": list(range(20)), "token": "x" * 400}

Cache = Any


def configure(directory: Path, socket: str | None) -> None:
    """Each survives a kill and not a power cut, and none evicts."""
    no_culling = {"OPTIONS": {"MAX_ENTRIES": 10**9}}
    backends: dict[str, dict[str, object]] = {
        "latchwork": {"BACKEND": "latchwork.contrib.django.LatchworkCache", "LOCATION": directory / "ours"},
        "Redis": {"BACKEND": f"{BUILT_IN}.redis.RedisCache", "LOCATION": f"unix://{socket}"},
        "database": {"BACKEND": f"{BUILT_IN}.db.DatabaseCache", "LOCATION": "cache", **no_culling},
        "file": {
            "BACKEND": f"{BUILT_IN}.filebased.FileBasedCache",
            "LOCATION": directory / "files",
            **no_culling,
        },
        "diskcache": {
            "BACKEND": "diskcache.DjangoCache",
            "LOCATION": str(directory / "disk"),
            "DATABASE_TIMEOUT": 600,
        },
    }
    if socket is None:
        del backends["Redis"]
    sqlite = {
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA mmap_size=268435456",
        "transaction_mode": "IMMEDIATE",
        "timeout": 600,
    }
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": directory / "sqlite", "OPTIONS": sqlite}
    settings.configure(
        CACHES={name: backend | {"TIMEOUT": 3600} for name, backend in backends.items()},
        DATABASES={"default": database},
    )
    django.setup()
    call_command("createcachetable")
    connections.close_all()


@contextmanager
def connect(name: str) -> Iterator[Cache]:
    try:
        cache = caches.create_connection(name)
        yield cache
        cache.close()
    finally:
        connections.close_all()


def get(cache: Cache, key: str) -> None:
    if cache.get(key) != SESSION:
        raise AuditError("a get returned a wrong value")


CALLS: dict[str, Callable[[Cache, str], object]] = {
    "get": get,
    "set": lambda cache, key: cache.set(key, SESSION),
    "incr": lambda cache, key: cache.incr(key),
}


def measure(name: str, call: str, count: int, seconds: float) -> float:
    keys, operate = [f"key{number}" for number in range(count)], CALLS[call]
    with connect(name) as cache:
        cache.set_many(dict.fromkeys(keys, SESSION if call == "get" else 0))

    def prepare(cache: Cache, index: int) -> Loop:
        chosen = itertools.cycle(random.Random(index).sample(keys, count))
        cache.get(keys[0])

        def loop(deadline: float) -> int:
            for number in itertools.count():
                operate(cache, next(chosen))
                if time.monotonic() > deadline:
                    return number
            raise AssertionError

        return loop

    done = sum(race(name, lambda: connect(name), prepare, PROCESSES, seconds))
    with connect(name) as cache:
        values = list(cache.get_many(keys).values())
    # The database and file backends read and then write, and so may lose an increment.
    is_wrong = call == "incr" and name not in ("database", "file") and sum(values) != done + PROCESSES
    if is_wrong or len(values) != count or (call == "set" and SESSION not in values):
        raise AuditError(f"{name} lost a write")
    return done / seconds


def compare(arguments: argparse.Namespace) -> str:
    names = list(settings.CACHES)
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, call, name in itertools.product(range(arguments.repeats), arguments.only or CALLS, names):
        rates[call][name].append(measure(name, call, arguments.keys, arguments.seconds))
        print(f"{call}, {name}: {page.rounded(rates[call][name][-1])}", file=sys.stderr)
    lines = [
        f"| Calls a second | {' | '.join(names)} | Against the best |",
        "|---|" + "--:|" * (len(names) + 1),
    ]
    for call, figures in rates.items():
        ours, *peers = map(statistics.median, figures.values())
        ratio = ours / max(*peers, 1)
        lines.append(f"| `{call}` | {' | '.join(map(page.rounded, [ours, *peers]))} | {ratio:.1f}x |")
    return "\n".join(lines)


def main() -> None:
    parser = page.make_parser(COMMAND, __doc__)
    parser.add_argument("--keys", type=page.count, default=1000, help="how many the cache holds")
    arguments = page.parse_with_valkey(parser, CALLS, BLOCK)
    versions = [f"{module.__name__} {module.__version__}" for module in (latchwork, django, diskcache)]
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="python-bench-", dir=arguments.dir))
        )
        socket = None
        if not arguments.no_valkey:
            socket = stack.enter_context(valkey_server.serve(directory / "valkey", durable=False))
            versions += [f"redis-py {redis.__version__} with hiredis", f"Valkey {valkey_server.version()}"]
        configure(directory, socket)
        try:
            table = compare(arguments)
        except AuditError as error:
            sys.exit(f"no figures: {error}")
    page.publish(COMMAND, arguments, BLOCK, [table], versions)


if __name__ == "__main__":
    main()
