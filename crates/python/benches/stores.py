"""The stores that are compared, each set up for many processes.

A durable store syncs before it acknowledges a put. A relaxed one does not, and survives kills.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import diskcache
import lmdb

import latchwork

CACHE_SIZE = 256 << 20


@dataclass(frozen=True)
class Connection:
    """One process's use of a store."""

    put: Callable[[bytes, bytes], object]
    """Commits one key."""
    load: Callable[[Mapping[bytes, bytes]], object]
    """Commits many keys together."""
    get_each: Callable[[Sequence[bytes]], list[bytes | None]]
    """Reads the keys one at a time: as of the latest commit, or in the connection's snapshot."""


class Store(ABC):
    """A store in a directory. It is made before the workers fork, and holds nothing open."""

    name: ClassVar[str]
    version: ClassVar[str]
    has_snapshots: ClassVar[bool] = False

    def __init__(self, path: Path, durable: bool) -> None:
        self.path, self.durable = path, durable

    @abstractmethod
    def connect(self, with_snapshot: bool = False) -> AbstractContextManager[Connection]: ...


class Latchwork(Store):
    name, version, has_snapshots = "latchwork", latchwork.__version__, True

    @contextmanager
    def connect(self, with_snapshot: bool = False) -> Iterator[Connection]:
        with latchwork.open(self.path, durability="durable" if self.durable else "relaxed") as db:
            source = db.snapshot() if with_snapshot else db

            def put(key: bytes, value: bytes) -> None:
                db[key] = value

            yield Connection(put, db.put_many, lambda keys: [source[key] for key in keys])


class Sqlite(Store):
    name, version = "sqlite3", sqlite3.sqlite_version

    PUT = "INSERT INTO kv VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
    GET = "SELECT value FROM kv WHERE key = ?"

    @contextmanager
    def connect(self, with_snapshot: bool = False) -> Iterator[Connection]:
        with closing(sqlite3.connect(self.path / "kv.sqlite", timeout=600, isolation_level=None)) as db:
            db.executescript(f"""
                PRAGMA synchronous = {"FULL" if self.durable else "NORMAL"};
                PRAGMA cache_size = -{CACHE_SIZE >> 10};
                PRAGMA mmap_size = {1 << 30};
            """)
            execute = db.cursor().execute

            def load(items: Mapping[bytes, bytes]) -> None:
                execute("PRAGMA journal_mode = WAL")
                execute("CREATE TABLE kv (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")
                execute("BEGIN")
                db.executemany(self.PUT, items.items())
                execute("COMMIT")

            yield Connection(
                lambda key, value: execute(self.PUT, (key, value)),
                load,
                lambda keys: [execute(self.GET, (key,)).fetchone()[0] for key in keys],
            )


class Diskcache(Store):
    """`FanoutCache`, which is what diskcache recommends for concurrent writers."""

    name, version = "diskcache", diskcache.__version__

    def __init__(self, path: Path, durable: bool) -> None:
        super().__init__(path, durable)
        # Making it writes its settings, so workers inherit it, and only connect anew.
        self.cache = diskcache.FanoutCache(
            path,
            shards=8,
            timeout=600,
            eviction_policy="none",
            cull_limit=0,
            sqlite_synchronous=2 if durable else 1,
        )
        self.cache.close()

    @contextmanager
    def connect(self, with_snapshot: bool = False) -> Iterator[Connection]:
        with self.cache as cache:
            len(cache)  # Connects to every shard.

            def load(items: Mapping[bytes, bytes]) -> None:
                with cache.transact():
                    for key, value in items.items():
                        cache[key] = value

            yield Connection(cache.__setitem__, load, lambda keys: [cache[key] for key in keys])


class Lmdb(Store):
    name, version, has_snapshots = "lmdb", lmdb.__version__, True

    @contextmanager
    def connect(self, with_snapshot: bool = False) -> Iterator[Connection]:
        # A writable mapping saves system calls, but makes each sync an `msync` of all of it.
        with lmdb.open(
            str(self.path), map_size=1 << 30, max_readers=4096, sync=self.durable, writemap=not self.durable
        ) as environment:
            begin = environment.begin

            def put(key: bytes, value: bytes) -> None:
                with begin(write=True) as transaction:
                    transaction.put(key, value)

            def load(items: Mapping[bytes, bytes]) -> None:
                with begin(write=True) as transaction:
                    transaction.cursor().putmulti(items.items())

            if with_snapshot:
                with begin() as transaction:
                    yield Connection(put, load, lambda keys: [transaction.get(key) for key in keys])
            else:
                # The transaction is dropped at once, and lmdb renews it for the next key.
                yield Connection(put, load, lambda keys: [begin().get(key) for key in keys])


STORES: list[type[Store]] = [Latchwork, Sqlite, Diskcache, Lmdb]
