"""Making the blocking interface's calls without blocking, and driving their futures in an event loop."""

import asyncio
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

import latchwork
from latchwork._latchwork import _Bell, _Future

# Most calls never wait. After so many, a task lets the others run.
CALLS_BETWEEN_YIELDS = 128


class _Sleepers:
    """The tasks of one loop that wait for futures."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _Bell()
        self.waiters: dict[int, asyncio.Future[None]] = {}
        self.is_inherited = False
        # Not in the context of the task that happens to be first.
        Context().run(loop.add_reader, self.bell.fileno(), self.ring)

    def ring(self) -> None:
        for waiter in map(self.waiters.get, () if self.is_inherited else self.bell.take()):
            if waiter and not waiter.done():
                waiter.set_result(None)

    def expire(self, future: _Future) -> None:
        future.expire()
        if (waiter := self.waiters.get(id(future))) and not waiter.done():
            waiter.set_result(None)


_OF_LOOPS: dict[int, _Sleepers] = {}
"""By the `id` of each loop that is alive."""


def _add_loop(loop: asyncio.AbstractEventLoop) -> _Sleepers:
    sleepers = _OF_LOOPS[id(loop)] = _Sleepers(loop)
    weakref.finalize(loop, _OF_LOOPS.pop, id(loop), None).atexit = False
    return sleepers


def _start_anew() -> None:
    for sleepers in _OF_LOOPS.values():
        sleepers.is_inherited = True
    _OF_LOOPS.clear()


os.register_at_fork(after_in_child=_start_anew)


async def drive(future: _Future, timeout: float | None = None, *, keep: bool = False) -> Any:
    """The result of `future`. Unless it is to be kept, a cancellation gives it up."""
    loop, timer, name = asyncio.get_running_loop(), None, id(future)
    sleepers = _OF_LOOPS.get(id(loop)) or _add_loop(loop)
    try:
        if timeout:
            timer = loop.call_later(timeout, sleepers.expire, future)
        elif timeout is not None:
            future.expire()
        while (outcome := future.poll(sleepers.bell)) is future:
            waiter = sleepers.waiters[name] = loop.create_future()
            await waiter
        return outcome
    except BaseException:
        if not keep:
            future.close()
        raise
    finally:
        sleepers.waiters.pop(name, None)
        if timer:
            timer.cancel()


class Shared:
    """What all the objects of one open database have in common."""

    def __init__(self, database: latchwork.Database[Any, Any]) -> None:
        self.database = database
        self.attempt = database._attempt
        self.calls = self.waits = 0
        self.groups: dict[asyncio.AbstractEventLoop, list[asyncio.Future[_Bell]]] = {}
        self.leaders: set[asyncio.Task[None]] = set()
        self.transacting: set[asyncio.Task[Any] | None] = set()

    def join_group(self) -> "asyncio.Future[_Bell]":
        """Ends after one sync for all the calls of this round of the loop, with the loop's bell.

        That only saves work: each call then finds for itself that it is durable, or else why not.
        """
        loop = asyncio.get_running_loop()
        waiter, group = loop.create_future(), self.groups.setdefault(loop, [])
        group.append(waiter)
        if len(group) == 1:
            leader = Context().run(loop.create_task, self._lead(loop))
            self.leaders.add(leader)
            leader.add_done_callback(partial(self._end_group, loop, group))
        return waiter

    async def _lead(self, loop: asyncio.AbstractEventLoop) -> None:
        del self.groups[loop]
        with suppress(latchwork.Error):
            await drive(self.database._begin_sync())

    def _end_group(
        self,
        loop: asyncio.AbstractEventLoop,
        group: "list[asyncio.Future[_Bell]]",
        leader: "asyncio.Task[None]",
    ) -> None:
        self.leaders.discard(leader)
        # It may have been cancelled before it began.
        if self.groups.get(loop) is group:
            del self.groups[loop]
        bell = (_OF_LOOPS.get(id(loop)) or _add_loop(loop)).bell
        for waiter in group:
            if not waiter.done():
                waiter.set_result(bell)

    def expect_outside_transact(self) -> None:
        if self.transacting and asyncio.current_task() in self.transacting:
            raise latchwork.InvalidError(
                f"{self.database.path}: a write from inside `transact` would conflict with it for ever; "
                "write through the transaction"
            )


class Mirror:
    """Stands for an object of the blocking interface. If making that would block, the first call makes it."""

    def __init__(self, shared: Shared, inner: Any, make: "Callable[[], Any] | None" = None) -> None:
        self._shared, self._inner, self._make = shared, inner, make

    def _derive(self, make: Callable[[Any], object]) -> "tuple[Shared, Any, Callable[[], Any]]":
        """The arguments for the mirror of what `make` makes of this one's object."""

        async def make_later() -> object:
            return await self._call(make)

        inner = None if self._inner is None else self._shared.database._attempt_only(make, self._inner)
        return self._shared, inner, make_later

    async def _open(self) -> Any:
        if self._inner is None and self._make:
            made = await self._make()
            self._inner = made if self._inner is None else self._inner
        return self._inner

    async def _call(self, method: Callable[..., object], *arguments: object) -> Any:
        """Call a `method` of the blocking class."""
        shared = self._shared
        shared.calls += 1
        if not shared.calls % CALLS_BETWEEN_YIELDS:
            await asyncio.sleep(0)
        inner = await self._open() if self._inner is None else self._inner
        outcome = shared.attempt(method, inner, *arguments)
        if type(outcome) is not _Future:
            return outcome
        shared.waits += 1
        try:
            if shared.waits > 1 and outcome.is_of_sync:
                bell = await shared.join_group()
                if (result := outcome.poll(bell)) is not outcome:
                    return result
            return await drive(outcome)
        finally:
            shared.waits -= 1

    async def _call_slowly(
        self, method: Callable[..., object], *arguments: object, is_write: bool = False
    ) -> Any:
        """The same, for one that takes long even if it never waits."""
        inner = await self._open()
        return await drive(self._shared.database._on_helper(method, inner, *arguments, is_write=is_write))

    async def _write_slowly(self, method: Callable[..., object], *arguments: object) -> Any:
        return await self._writing()._call_slowly(method, *arguments, is_write=True)

    def _writing(self) -> "Mirror":
        """Itself, for a call that commits."""
        if self._shared.transacting:
            self._shared.expect_outside_transact()
        return self

    def __repr__(self) -> str:
        inner = self._shared.database if self._inner is None else self._inner
        return f"<latchwork.aio.{type(self).__name__} of {inner!r}>"

    def __reduce__(self) -> str:
        raise TypeError("an object of `latchwork.aio` cannot be pickled; open the database in each process")
