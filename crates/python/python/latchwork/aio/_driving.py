"""Making the blocking interface's calls without blocking, and driving their futures in an event loop."""

import asyncio
import os
from collections.abc import Callable
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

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
        for woken in () if self.is_inherited else self.bell.take():
            if (waiter := self.waiters.get(woken)) and not waiter.done():
                waiter.set_result(None)

    def expire(self, future: _Future) -> None:
        future.expire()
        if (waiter := self.waiters.get(id(future))) and not waiter.done():
            waiter.set_result(None)


_OF_LOOPS: WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = WeakKeyDictionary()


def _start_anew() -> None:
    for sleepers in _OF_LOOPS.values():
        sleepers.is_inherited = True
    _OF_LOOPS.clear()


os.register_at_fork(after_in_child=_start_anew)


async def drive(future: _Future, timeout: float | None = None, *, keep: bool = False) -> Any:
    """The result of `future`. Unless it is to be kept, a cancellation gives it up."""
    loop, timer, name = asyncio.get_running_loop(), None, id(future)
    sleepers = _OF_LOOPS.get(loop) or _OF_LOOPS.setdefault(loop, _Sleepers(loop))
    try:
        if timeout == 0:
            future.expire()
        elif timeout is not None:
            timer = loop.call_later(timeout, sleepers.expire, future)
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
        self.calls = 0
        self.transacting: set[asyncio.Task[Any] | None] = set()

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
        return await drive(outcome) if type(outcome) is _Future else outcome

    async def _call_slowly(self, method: Callable[..., object], *arguments: object) -> Any:
        """The same, for one that takes long even if it never waits."""
        return await drive(self._shared.database._on_helper(method, await self._open(), *arguments))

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
