"""Caches, queues and locks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, overload

import latchwork as blocking
from latchwork._memoize import Calls, Serializer
from latchwork.aio._driving import Mirror, drive

if TYPE_CHECKING:
    from typing_extensions import Self

    from latchwork._latchwork import _Input, _Time, _Value
    from latchwork.aio._tables import Transaction

_V = TypeVar("_V")
_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_P = ParamSpec("_P")


class Named(Mirror):
    _name: str

    @property
    def name(self) -> str:
        """Its name."""
        return self._name


class Memoized(Protocol[_P, _T_co]):
    """An async function whose results a cache keeps."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Coroutine[Any, Any, _T_co]: ...

    async def forget(self, *args: _P.args, **kwargs: _P.kwargs) -> bool:
        """Remove the result for these arguments, and return whether there was one."""


class Decorator(Protocol):
    def __call__(self, function: Callable[_P, Awaitable[_T]], /) -> Memoized[_P, _T]: ...


class Cache(Named, Generic[_V]):
    """As `latchwork.Cache`."""

    @overload
    async def get(self, key: _Input[bytes], /, default: None = None) -> _V | None: ...
    @overload
    async def get(self, key: _Input[bytes], /, default: _T) -> _V | _T: ...
    async def get(self, key: _Input[bytes], /, default: object = None) -> object:
        """As `latchwork.Cache.get`."""
        return await self._call(blocking.Cache.get, key, default)

    async def contains(self, key: _Input[bytes], /) -> bool:
        """Return whether `key` has a value."""
        return await self._call(operator.contains, key)

    async def ttl(self, key: _Input[bytes], /) -> float | None:
        """As `latchwork.Cache.ttl`."""
        return await self._call(blocking.Cache.ttl, key)

    async def set(self, key: _Input[bytes], value: _Value[_V], /, ttl: _Time | None = None) -> None:
        """As `latchwork.Cache.set`."""
        await self._writing()._call(blocking.Cache.set, key, value, ttl)

    async def set_if_absent(self, key: _Input[bytes], value: _Value[_V], /, ttl: _Time | None = None) -> bool:
        """As `latchwork.Cache.set_if_absent`."""
        return await self._writing()._call(blocking.Cache.set_if_absent, key, value, ttl)

    async def touch(self, key: _Input[bytes], /, ttl: _Time | None = None) -> bool:
        """As `latchwork.Cache.touch`."""
        return await self._writing()._call(blocking.Cache.touch, key, ttl)

    async def add(self, key: _Input[bytes], /, amount: int = 1, *, ttl: _Time | None = None) -> int:
        """As `latchwork.Cache.add`."""
        return await self._writing()._call(partial(blocking.Cache.add, ttl=ttl), key, amount)

    async def delete(self, key: _Input[bytes], /) -> bool:
        """As `latchwork.Cache.delete`."""
        return await self._writing()._call(blocking.Cache.delete, key)

    async def clear(self) -> None:
        """As `latchwork.Cache.clear`."""
        await self._write_slowly(blocking.Cache.clear)

    async def stat(self) -> blocking.CacheStats:
        """As `latchwork.Cache.stat`."""
        return await self._call_slowly(blocking.Cache.stat)

    def memoize(
        self,
        ttl: _Time | None = None,
        *,
        name: str | None = None,
        key: Callable[..., object] | None = None,
        serializer: Serializer | None = None,
    ) -> Decorator:
        """As `latchwork.Cache.memoize`, for an async function."""
        if callable(ttl):
            raise TypeError("write `@cache.memoize()`, with its parentheses")
        # So that a bad `ttl` fails here.
        self._derive(lambda it: it.memoize(ttl))

        def decorate(function: Callable[..., Awaitable[object]], /) -> Any:
            calls = Calls(function, name, key, serializer)

            @functools.wraps(function)
            async def memoized(*args: object, **kwargs: object) -> object:
                call = calls.key_of(args, kwargs)
                if (stored := await self._call(blocking.Cache._load, call)) is not None:
                    return calls.loads(stored)
                async with Lock(*self._derive(lambda it: it._lock_for(call))):
                    if (stored := await self._call(blocking.Cache._peek, call)) is None:
                        result = await function(*args, **kwargs)
                        await self._call(blocking.Cache._offer, call, calls.dumps(result), ttl)
                        return result
                return calls.loads(stored)

            vars(memoized)["forget"] = lambda *args, **kwargs: self.delete(calls.key_of(args, kwargs))
            return memoized

        return decorate


class Job(Mirror, Generic[_T_co]):
    """As `latchwork.Job`."""

    @property
    def id(self) -> int:
        """What its push returned."""
        return self._inner.id

    @property
    def value(self) -> _T_co:
        """What was pushed."""
        return self._inner.value

    @property
    def attempts(self) -> int:
        """How often it has been claimed, counting this claim."""
        return self._inner.attempts

    async def ack(self, tx: Transaction[Any, Any] | None = None) -> None:
        """As `latchwork.Job.ack`."""
        if tx is None:
            await self._writing()._call(blocking.Job.ack)
        else:
            await self._call(blocking.Job.ack, await tx._open())

    async def release(self, delay: _Time | None = None) -> None:
        """As `latchwork.Job.release`."""
        await self._writing()._call(blocking.Job.release, delay)

    async def extend(self, lease: _Time) -> None:
        """As `latchwork.Job.extend`."""
        await self._writing()._call(blocking.Job.extend, lease)


class Queue(Named, Generic[_V]):
    """As `latchwork.Queue`."""

    async def push(
        self,
        value: _Value[_V],
        /,
        tx: Transaction[Any, Any] | None = None,
        *,
        delay: _Time | None = None,
        priority: int = 0,
    ) -> int:
        """As `latchwork.Queue.push`."""
        push = partial(blocking.Queue.push, delay=delay, priority=priority)
        return await (
            self._writing()._call(push, value) if tx is None else self._call(push, value, await tx._open())
        )

    @overload
    async def claim(self, timeout: None = None, *, lease: _Time | None = None) -> Job[_V]: ...
    @overload
    async def claim(self, timeout: float, *, lease: _Time | None = None) -> Job[_V] | None: ...
    async def claim(self, timeout: float | None = None, *, lease: _Time | None = None) -> Job[_V] | None:
        """As `latchwork.Queue.claim`. A claim that is cancelled loses no job, and uses up no attempt."""
        job = await drive((await self._writing()._open())._begin_claim(timeout, lease), timeout)
        return None if job is None else Job(self._shared, job)

    async def failed(self, limit: int | None = None) -> list[blocking.FailedJob[_V]]:
        """As `latchwork.Queue.failed`."""
        return await self._write_slowly(blocking.Queue.failed, limit)

    async def retry(self, id: int, /) -> bool:
        """As `latchwork.Queue.retry`."""
        return await self._writing()._call(blocking.Queue.retry, id)

    async def discard(self, id: int, /) -> bool:
        """As `latchwork.Queue.discard`."""
        return await self._writing()._call(blocking.Queue.discard, id)

    async def clear(self) -> None:
        """As `latchwork.Queue.clear`."""
        await self._write_slowly(blocking.Queue.clear)

    async def stat(self) -> blocking.QueueStats:
        """As `latchwork.Queue.stat`."""
        return await self._call_slowly(blocking.Queue.stat)


class Lock(Named):
    """As `latchwork.Lock`, for `async with`."""

    _timeout: float | None = None

    @property
    def fence(self) -> int | None:
        """The fencing number of this object's latest hold, or None if it has none."""
        return None if self._inner is None else self._inner.fence

    async def acquire(self, timeout: float | None = None) -> bool:
        """As `latchwork.Lock.acquire`. After a cancellation, the lock is not held."""
        timeout = self._timeout if timeout is None else timeout
        return await drive((await self._writing()._open())._begin_acquire(timeout), timeout)

    async def release(self) -> None:
        """As `latchwork.Lock.release`. It is released even if this is cancelled."""
        if self.fence is None:
            (await self._open()).release()
        else:
            await self.__aexit__()

    async def __aenter__(self) -> Self:
        if not await self.acquire():
            await self._call(type(self._inner)._time_out)
        return self

    async def __aexit__(self, *details: object) -> None:
        if releasing := self._inner._begin_release():
            await drive(releasing)
