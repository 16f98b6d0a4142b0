"""huey's storage: a queue, and tables for the schedule, the results and the counters."""

import itertools
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Any

from huey.constants import EmptyData
from huey.exceptions import ConfigurationError
from huey.storage import BaseStorage

import latchwork
from latchwork.contrib._settings import ENDLESS_LEASE, ONE_DAY, Settings

_SETTINGS = Settings("LatchworkHuey", ConfigurationError)
_SECONDS_UNTIL_RETRY = 10

_Key = str | bytes
_Time = float | timedelta


def _rank(priority: float | None) -> int:
    """huey's priority is any number, and a queue's a 32-bit integer. A float's bits sort as it does."""
    magnitude: int = struct.unpack("i", struct.pack("f", abs(priority or 0)))[0]
    return -magnitude if priority and priority < 0 else magnitude


def _microseconds(moment: datetime) -> int:
    """huey's times have no zone."""
    return (moment - datetime.min) // timedelta(microseconds=1)


class LatchworkStorage(BaseStorage):
    """Tasks and results in the directory `path`. They are pickled, so whoever may write it can run code here.

    expire_time: the seconds for which a result that nobody reads is kept, or None for ever.
    lease: the seconds after which a live worker's task is given to another; by default never.
    max_attempts: a task is kept aside once so many workers have left it unfinished.
    blocking, read_timeout: whether a worker sleeps until there is a task, and the seconds between its
        looks at whether it should stop.
    Other keywords, such as `durability`, go to `latchwork.open`.
    """

    def __init__(
        self,
        name: str = "huey",
        path: str | os.PathLike[str] | None = None,
        *,
        expire_time: _Time | None = ONE_DAY,
        lease: _Time = ENDLESS_LEASE,
        max_attempts: int = 10,
        blocking: bool = True,
        read_timeout: float = 1,
        **options: Any,
    ) -> None:
        super().__init__(name)
        if expire_time is not None:
            _SETTINGS.check_time("`expire_time`", expire_time)
        _SETTINGS.check_time("`lease`", lease)
        _SETTINGS.check_time("`read_timeout`", read_timeout)
        if not isinstance(max_attempts, int) or not 0 < max_attempts < 2**32:
            raise _SETTINGS.wrong("`max_attempts`", f"it is {max_attempts!r}; allow from 1 to {2**32 - 1}")
        self.blocking, self._patience = blocking, read_timeout if blocking else 0
        self._expire_time, self._lease = expire_time, lease
        self._thread = threading.local()
        _SETTINGS.make_directory("`path`", path, is_unpickled=True)
        self._database = database = _SETTINGS.open("`path`", path, options)
        with _SETTINGS.checking("`name`"):
            self._schedule = database.table(f"huey/{name}/schedule", keys="tuple")
            self._results = database.table(f"huey/{name}/results")
            self._counters = database.table(f"huey/{name}/counters")
            self.queue = database.queue(f"huey/{name}/queue", lease=lease, max_attempts=max_attempts)

    def enqueue(self, data: bytes, priority: float | None = None) -> None:
        self.queue.push(data, priority=_rank(priority))

    def reserve(self) -> "tuple[bytes, latchwork.Job[bytes]] | tuple[None, None]":
        job = self._thread.job = self.queue.claim(self._patience)
        return (None, None) if job is None else (job.value, job)

    def dequeue(self) -> bytes | None:
        data, job = self.reserve()
        return data if job is None or self.ack(job) else None

    def ack(self, receipt: "latchwork.Job[bytes]") -> bool:
        is_done = self._while_claimed(receipt.ack)
        if getattr(self._thread, "job", None) is receipt:
            self._thread.job = None
        return is_done

    def _give_back_unfinished(self) -> None:
        """The task that this thread reserved last, unless it has acknowledged it."""
        if job := vars(self._thread).pop("job", None):
            self._while_claimed(lambda: job.release(_SECONDS_UNTIL_RETRY))

    def touch(self, receipt: "latchwork.Job[bytes]", timeout: _Time | None = None) -> bool:
        return self._while_claimed(lambda: receipt.extend(timeout or self._lease))

    @staticmethod
    def _while_claimed(action: Callable[[], None]) -> bool:
        try:
            action()
        except latchwork.ClaimLostError:
            return False
        return True

    def queue_size(self) -> int:
        return self.queue.stat()["ready"]

    def enqueued_items(self, limit: int | None = None) -> list[bytes]:
        return self.queue._ready_values(limit or None)

    def flush_queue(self) -> None:
        self.queue.clear()

    def add_to_schedule(self, data: bytes, ts: datetime) -> None:
        self._schedule[_microseconds(ts), time.time_ns(), os.urandom(8)] = data

    def read_schedule(self, ts: datetime) -> list[bytes]:
        due: list[bytes] = []
        self._hand_over_due(ts, due.append)
        return due

    def _hand_over_due(self, ts: datetime, take: Callable[[bytes], object]) -> None:
        """A task leaves the schedule only after `take` has it, and only one process takes it."""
        stop = (_microseconds(ts) + 1,)
        if not next(self._schedule.range(None, stop, keys_only=True), None):
            return
        with self._database.lock(f"huey/{self.name}/due"):
            for key, data in self._schedule.range(None, stop):
                take(data)
                self._schedule.discard(key)

    def schedule_size(self) -> int:
        return len(self._schedule)

    def scheduled_items(self, limit: int | None = None) -> list[bytes]:
        return list(itertools.islice(self._schedule.values(), limit or None))

    def flush_schedule(self) -> None:
        self._schedule.clear()

    def put_data(self, key: _Key, value: bytes, is_result: bool = False) -> None:
        self._results.set(key, value, ttl=self._expire_time if is_result else None)

    def peek_data(self, key: _Key) -> object:
        return self._results.get(key, EmptyData)

    def peek_many(self, keys: Iterable[_Key]) -> dict[_Key, bytes]:
        keys = list(keys)
        found = zip(keys, self._results.get_many(keys), strict=True)
        return {key: value for key, value in found if value is not None}

    def pop_data(self, key: _Key) -> object:
        return self._results.pop(key, EmptyData)

    def wait_result(
        self, key: _Key, timeout: float | None = None, backoff: float = 1.15, max_delay: float = 1.0
    ) -> bool:
        deadline, watcher = time.monotonic() + (timeout or 0), self._results.watch()
        while key not in self._results:
            if timeout and time.monotonic() >= deadline:
                return False
            watcher.wait(max(0, deadline - time.monotonic()) if timeout else None)
        return True

    def has_data_for_key(self, key: _Key) -> bool:
        return key in self._results

    def put_if_empty(self, key: _Key, value: bytes, ttl: _Time | None = None) -> bool:
        def put(tx: "latchwork.Transaction[Any, Any]") -> bool:
            results = tx.table(self._results)
            if is_empty := key not in results:
                results.set(key, value, ttl=ttl or None)
            return is_empty

        return self._database.transact(put)

    def incr(self, key: _Key, amount: int = 1) -> int:
        return self._counters.add(key, amount)

    def delete_counter(self, key: _Key) -> None:
        self._counters.discard(key)

    def result_store_size(self) -> int:
        return len(self._results)

    def result_items(self) -> dict[str, bytes]:
        return {key.decode(errors="surrogateescape"): value for key, value in self._results.items()}

    def flush_results(self) -> None:
        self._results.clear()

    def flush_counters(self) -> None:
        self._counters.clear()
