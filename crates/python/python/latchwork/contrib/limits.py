"""A storage for the package `limits`, and so for Flask-Limiter and SlowAPI.

Importing this module registers the addresses `latchwork:///path` and `async+latchwork:///path`.

Each hit is one atomic call or one transaction, so a limit is exact across processes. All rows expire:

    (key,)                      fixed window: the hits
    (key, "sliding")            sliding window: [its start, the previous one's hits, its own]
    (key, "total")              moving window: the cost of all hits so far
    (key, "hit", total before)  moving window: the time of a hit
"""

import asyncio
import hashlib
import itertools
import math
import time
import urllib.parse
from typing import Any, NamedTuple

import limits.aio.storage
import limits.storage
from limits.errors import ConfigurationError

import latchwork
from latchwork.contrib._settings import Settings

__all__ = ["AsyncLatchworkStorage", "LatchworkStorage"]

_SETTINGS = Settings("latchwork's rate limits", ConfigurationError)
_LONGEST_KEY = 250


def _name(key: str) -> bytes:
    """A client may choose part of a key, and so its length. No text begins as a digest does."""
    encoded = key.encode(errors="surrogatepass")
    return encoded if len(encoded) <= _LONGEST_KEY else b"\xff" + hashlib.sha256(encoded).digest()


class _MovingWindow(NamedTuple):
    total: int
    hits: int
    start: float


class _SlidingWindow(NamedTuple):
    start: float
    previous: int
    current: int
    share_left: float


class LatchworkStorage(
    limits.storage.Storage,
    limits.storage.MovingWindowSupport,
    limits.storage.SlidingWindowCounterSupport,
):
    """Rate limits that all processes share. Options go to `latchwork.open`; `durability` is "relaxed"."""

    STORAGE_SCHEME = ["latchwork"]  # noqa: RUF012

    def __init__(self, uri: str | None = None, wrap_exceptions: bool = False, **options: Any) -> None:
        super().__init__(uri, wrap_exceptions=wrap_exceptions)
        setting, parts = f"the storage URI {uri!r}", urllib.parse.urlsplit(uri or "")
        if parts.netloc or not parts.path.startswith("/") or not parts.path.strip("/"):
            raise _SETTINGS.wrong(
                setting, "give three slashes and a directory, as in latchwork:///var/lib/app"
            )
        if parts.query or parts.fragment:
            raise _SETTINGS.wrong(
                setting, "pass options as storage options; in a path, write %3F for ?, %23 for #"
            )
        path = urllib.parse.unquote(parts.path, errors="surrogateescape")
        _SETTINGS.make_directory(setting, path, is_unpickled=False)
        self._database = _SETTINGS.open(setting, path, {"durability": "relaxed"} | options)
        self._rows = self._database.table("limits", keys="tuple", values="json")

    @property
    def base_exceptions(self) -> type[Exception]:
        return latchwork.Error

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        return self._rows.add((_name(key),), amount, ttl=expiry)

    def get(self, key: str) -> int:
        return int(self._rows.get((_name(key),), 0))

    def get_expiry(self, key: str) -> float:
        try:
            return (self._rows.ttl((_name(key),)) or 0) + time.time()
        except KeyError:
            return time.time()

    def _moving_window(self, name: bytes) -> _MovingWindow:
        with self._database.snapshot() as snapshot:
            rows = snapshot.table(self._rows)
            total, oldest = rows.get((name, "total"), 0), next(rows.prefix((name, "hit")), None)
        if oldest is None:
            return _MovingWindow(total, 0, time.time())
        (_, _, total_before), start = oldest
        return _MovingWindow(total, total - total_before, start)

    def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        name = _name(key)

        def hit(tx: "latchwork.Transaction[Any, Any]") -> bool:
            rows = tx.table(self._rows)
            # Only this read can conflict. The oldest hit may expire before the commit, which does no harm.
            try:
                total_ttl = rows.ttl((name, "total"))
            except KeyError:
                total_ttl = None
            window = self._moving_window(name)
            if window.hits + amount > limit:
                return False
            if amount > 0:
                rows.set((name, "hit", window.total), time.time(), ttl=expiry)
                # It must outlast every hit, even if the clock steps back.
                rows.set((name, "total"), window.total + amount, ttl=max(expiry + 1, total_ttl or 0))
            return True

        return self._database.transact(hit)

    def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        window = self._moving_window(_name(key))
        return window.start, window.hits

    @staticmethod
    def _sliding_window(rows: "latchwork.Table[Any, Any]", name: bytes, expiry: int) -> _SlidingWindow:
        """The windows of a key follow on from its first hit."""
        start, previous, current = rows.get((name, "sliding"), (-math.inf, 0, 0))
        # After the read, so that no hit in it is later than this.
        now = time.time()
        if now >= start + 2 * expiry:
            start, previous, current = now, 0, 0
        elif now >= start + expiry:
            start, previous, current = start + expiry, current, 0
        # The clock may have stepped back.
        return _SlidingWindow(start, previous, current, 1 - max(0, now - start) / expiry)

    def acquire_sliding_window_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        name = _name(key)

        def hit(tx: "latchwork.Transaction[Any, Any]") -> bool:
            rows = tx.table(self._rows)
            start, previous, current, share_left = self._sliding_window(rows, name, expiry)
            if math.floor(previous * share_left + current) + amount > limit:
                return False
            rows.set((name, "sliding"), [start, previous, current + amount], ttl=2 * expiry)
            return True

        return self._database.transact(hit)

    def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        _, previous, current, share_left = self._sliding_window(self._rows, _name(key), expiry)
        return previous, share_left * expiry if previous else 0, current, (1 + share_left) * expiry

    def clear_sliding_window(self, key: str, expiry: int) -> None:
        self.clear(key)

    def clear(self, key: str) -> None:
        name = _name(key)
        self._rows.delete_range((name,), (name + b"\0",))

    def reset(self) -> int:
        count = sum(1 for _ in itertools.groupby(self._rows, lambda row: row[0]))
        self._rows.clear()
        return count

    def check(self) -> bool:
        try:
            self.get("")
        except (latchwork.Error, limits.errors.StorageError):
            return False
        return True


class AsyncLatchworkStorage(
    limits.aio.storage.Storage,
    limits.aio.storage.MovingWindowSupport,
    limits.aio.storage.SlidingWindowCounterSupport,
):
    """The same for `limits.aio`. No call waits for long, so each is made on a thread of the loop's."""

    STORAGE_SCHEME = ["async+latchwork"]  # noqa: RUF012

    def __init__(self, uri: str | None = None, wrap_exceptions: bool = False, **options: Any) -> None:
        super().__init__(uri, wrap_exceptions=wrap_exceptions)
        self._storage = LatchworkStorage(uri, **options)

    @property
    def base_exceptions(self) -> type[Exception]:
        return latchwork.Error

    async def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        return await asyncio.to_thread(self._storage.incr, key, expiry, amount)

    async def get(self, key: str) -> int:
        return await asyncio.to_thread(self._storage.get, key)

    async def get_expiry(self, key: str) -> float:
        return await asyncio.to_thread(self._storage.get_expiry, key)

    async def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        return await asyncio.to_thread(self._storage.acquire_entry, key, limit, expiry, amount)

    async def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        return await asyncio.to_thread(self._storage.get_moving_window, key, limit, expiry)

    async def acquire_sliding_window_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        return await asyncio.to_thread(self._storage.acquire_sliding_window_entry, key, limit, expiry, amount)

    async def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        return await asyncio.to_thread(self._storage.get_sliding_window, key, expiry)

    async def clear_sliding_window(self, key: str, expiry: int) -> None:
        await self.clear(key)

    async def clear(self, key: str) -> None:
        await asyncio.to_thread(self._storage.clear, key)

    async def reset(self) -> int:
        return await asyncio.to_thread(self._storage.reset)

    async def check(self) -> bool:
        return await asyncio.to_thread(self._storage.check)
