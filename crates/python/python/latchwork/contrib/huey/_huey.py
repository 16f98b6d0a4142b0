"""The parts of huey that a kill would otherwise harm: locks, workers, the scheduler and chords."""

import threading
import uuid
from contextlib import ExitStack
from datetime import datetime
from typing import Any

from huey.api import Huey, TaskLock
from huey.consumer import Consumer, Scheduler, Worker
from huey.exceptions import TaskLockedException
from huey.utils import ChordConfig

from latchwork.contrib.huey._storage import LatchworkStorage

_HOLDER = "huey/holder/"


class _TaskLock(TaskLock):
    """huey's lock is a key, which anyone may clear and which may expire.

    Under `with`, its value names a lock of latchwork's that only its holder has. Once that is free,
    the holder has gone, and anyone removes the key.
    """

    def __init__(self, huey: Huey, name: str, ttl: float | None = None) -> None:
        super().__init__(huey, name, ttl)
        self._thread = threading.local()

    def _storage(self) -> LatchworkStorage | None:
        """In immediate mode, huey has another."""
        return self._huey.storage if isinstance(self._huey.storage, LatchworkStorage) else None

    def _clear_if_orphaned(self) -> None:
        storage = self._storage()
        if storage and (value := storage._results.get(self._key, b"")).startswith(_HOLDER.encode()):
            holder = storage._database.lock(value.decode())
            # One at a time, or else one who looks would pass for the holder.
            with storage._database.lock(f"{holder.name}/look"):
                if holder.acquire(timeout=0):
                    holder.release()
                    storage._results.compare_and_swap(self._key, value, None)

    def is_locked(self) -> bool:
        self._clear_if_orphaned()
        return bool(super().is_locked())

    locked = is_locked

    def acquire(self) -> bool:
        self._clear_if_orphaned()
        return bool(super().acquire())

    def __enter__(self) -> TaskLock:
        if not (storage := self._storage()):
            self.acquire()
            return self
        self._clear_if_orphaned()
        with ExitStack() as hold:
            holder = hold.enter_context(storage._database.lock(_HOLDER + uuid.uuid4().hex))
            if not storage.put_if_empty(self._key, holder.name.encode(), self._ttl):
                raise TaskLockedException(f"unable to acquire lock {self._name}")
            # By then it may have expired, and be another's.
            hold.callback(storage._results.compare_and_swap, self._key, holder.name, None)
            self._thread.hold = hold.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        if not self._storage():
            self.clear()
        elif hold := vars(self._thread).pop("hold", None):
            hold.close()


class _Worker(Worker):
    """huey's own leaves a task reserved if it is interrupted, or cannot decode it or store its outcome."""

    def loop(self, now: datetime | None = None) -> None:
        try:
            super().loop(now)
        finally:
            self.huey.storage._give_back_unfinished()


class _Scheduler(Scheduler):
    """huey's own empties the schedule before it enqueues, so that a kill in between loses the tasks."""

    def loop(self, now: datetime | None = None) -> None:
        try:
            self.huey.storage._hand_over_due(now or self.huey._get_timestamp(), self._enqueue)
        except Exception:
            self._logger.exception("Error enqueueing from the schedule.")
        # At this time nothing is due, which leaves it the periodic tasks and the sleep.
        super().loop(datetime.min)

    def enqueue_periodic_tasks(self, now: datetime) -> None:
        super().enqueue_periodic_tasks(None)

    def _enqueue(self, data: bytes) -> None:
        try:
            task = self.huey.deserialize_task(data)
        except Exception:
            # It must not hold up those behind it. A worker reports it.
            self.huey.storage.enqueue(data)
        else:
            self.huey.enqueue(task)


class _Consumer(Consumer):
    worker_class, scheduler_class = _Worker, _Scheduler

    def start(self) -> None:
        super().start()
        if count := self.huey.storage.queue.stat()["failed"]:
            self._logger.warning(
                "%d tasks have had all their attempts; see `huey.storage.queue.failed()`.", count
            )


class LatchworkHuey(Huey):
    """`LatchworkHuey(name, path=...)`. It takes the keywords of `Huey` and of `LatchworkStorage`."""

    storage_class = LatchworkStorage

    def lock_task(self, lock_name: str, ttl: float | None = None) -> TaskLock:
        return _TaskLock(self, lock_name, ttl)

    def is_locked(self, lock_name: str) -> bool:
        return _TaskLock(self, lock_name).is_locked()

    def create_consumer(self, **options: Any) -> Consumer:
        return _Consumer(self, **options)

    def _check_chord(self, cc: ChordConfig, value: object) -> None:
        """huey's own counts the members that finish, and would count twice one that runs again."""
        if not isinstance(self.storage, LatchworkStorage):
            super()._check_chord(cc, value)
            return
        members, key = range(cc.size), f"chord:{cc.cid}:{{}}".format
        with self.storage._database.lock(f"huey/chord/{cc.cid}"):
            self.put(key(cc.idx), value)
            # The last is the likeliest to be unfinished.
            if all(self.storage.has_data_for_key(key(index)) for index in reversed(members)):
                cc.callback.extend_data(([self.get(key(index), peek=True) for index in members],))
                self.enqueue(cc.callback)
                for index in members:
                    self.delete(key(index))
