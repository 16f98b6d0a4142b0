"""`open`, and the database that it gives."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

import latchwork as blocking
from latchwork._latchwork import _unblock
from latchwork.aio._changes import Feed
from latchwork.aio._driving import Shared, drive
from latchwork.aio._structures import Cache, Lock, Named, Queue
from latchwork.aio._tables import Scope, Snapshot, Table, Transaction

if TYPE_CHECKING:
    from _typeshed import StrOrBytesPath
    from typing_extensions import Self, Unpack

    from latchwork._latchwork import _C, _Coded, _Durability, _Options, _QueueOptions, _Tuple

_K = TypeVar("_K")
_V = TypeVar("_V")
_T = TypeVar("_T")
_N = TypeVar("_N", bound=Named)
_O = TypeVar("_O", bound="Database[Any, Any] | Feed")


class Database(Scope[_K, _V]):
    """As `latchwork.Database`. Any loop may use it, and so may a forked child."""

    @property
    def path(self) -> Path:
        """The database's directory, as an absolute path."""
        return self._shared.database.path

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._shared.database.closed

    def _named(self, kind: type[_N], name: str, make: Callable[[Any], object]) -> _N:
        made = kind(*self._derive(make))
        made._name = name
        return made

    @overload
    def cache(
        self,
        name: str,
        /,
        max_bytes: int | None = None,
        *,
        values: Literal["bytes"] = ...,
        durability: _Durability | None = None,
    ) -> Cache[bytes]: ...
    @overload
    def cache(
        self,
        name: str,
        /,
        max_bytes: int | None = None,
        *,
        values: Literal["text"],
        durability: _Durability | None = None,
    ) -> Cache[str]: ...
    @overload
    def cache(
        self,
        name: str,
        /,
        max_bytes: int | None = None,
        *,
        values: _Coded[_C],
        durability: _Durability | None = None,
    ) -> Cache[_C]: ...
    def cache(self, name: str, /, max_bytes: int | None = None, **options: Any) -> Cache[Any]:
        """As `latchwork.Database.cache`."""
        return self._named(Cache, name, lambda it: it.cache(name, max_bytes, **options))

    @overload
    def queue(
        self, name: str, /, *, values: Literal["bytes"] = ..., **options: Unpack[_QueueOptions]
    ) -> Queue[bytes]: ...
    @overload
    def queue(
        self, name: str, /, *, values: Literal["text"], **options: Unpack[_QueueOptions]
    ) -> Queue[str]: ...
    @overload
    def queue(self, name: str, /, *, values: _Coded[_C], **options: Unpack[_QueueOptions]) -> Queue[_C]: ...
    def queue(self, name: str, /, **options: Any) -> Queue[Any]:
        """As `latchwork.Database.queue`."""
        return self._named(Queue, name, lambda it: it.queue(name, **options))

    def lock(self, name: str, /, timeout: float | None = None) -> Lock:
        """As `latchwork.Database.lock`."""
        return self.semaphore(name, 1, timeout)

    def semaphore(self, name: str, /, limit: int, timeout: float | None = None) -> Lock:
        """As `latchwork.Database.semaphore`."""
        lock = self._named(Lock, name, lambda it: it.semaphore(name, limit, timeout))
        lock._timeout = timeout
        return lock

    def snapshot(self) -> Snapshot[_K, _V]:
        """As `latchwork.Database.snapshot`, for `async with`."""
        return Snapshot(*self._derive(blocking.Database.snapshot))

    def transaction(self, *, durability: _Durability | None = None) -> Transaction[_K, _V]:
        """As `latchwork.Database.transaction`, for `async with`."""
        return Transaction(*self._derive(partial(blocking.Database.transaction, durability=durability)))

    async def transact(
        self,
        function: Callable[[Transaction[_K, _V]], Awaitable[_T]],
        /,
        *,
        durability: _Durability | None = None,
    ) -> _T:
        """As `latchwork.Database.transact`, for an async function."""
        shared, task = self._writing()._shared, asyncio.current_task()
        attempts, inner = await drive(shared.database._attempts(durability).step())
        try:
            while True:
                transaction: Transaction[_K, _V] = Transaction(shared, inner)
                failure = None
                shared.transacting.add(task)
                try:
                    running = function(transaction)
                    if not inspect.isawaitable(running):
                        raise TypeError("the function given to `transact` must be async")
                    result = await running
                except Exception as error:
                    # What it has read must be on disk before anyone acts on this.
                    failure = error
                finally:
                    shared.transacting.discard(task)
                await transaction._call(type(inner)._wait_until_unused)
                if following := await drive(attempts.step(inner, failure is None)):
                    attempts, inner = following
                elif failure is None:
                    return result
                else:
                    raise failure
        finally:
            inner._end()
            attempts.close()

    def changes(
        self,
        consumer: str | None = None,
        /,
        *,
        tables: Iterable[str | Table[Any, Any]] | Table[Any, Any] | None = None,
        after: str | None = None,
        snapshot: bool = False,
        max_bytes: int | None = None,
    ) -> Entering[Feed]:
        """As `latchwork.Database.changes`, for `await` or for `async with`."""

        async def unwrap(table: object) -> Any:
            return await table._open() if isinstance(table, Table) else table

        async def opening() -> Feed:
            # One name in place of many is for the call to refuse.
            if isinstance(tables, Iterable) and not isinstance(tables, str | bytes | blocking.Table):
                wanted = [await unwrap(table) for table in tables]
            else:
                wanted = await unwrap(tables)
            make = partial(
                blocking.Database.changes, tables=wanted, after=after, snapshot=snapshot, max_bytes=max_bytes
            )
            return Feed(self._shared, await self._write_slowly(make, consumer))

        return Entering(opening())

    async def consumers(self) -> list[blocking.ConsumerStats]:
        """As `latchwork.Database.consumers`."""
        return await self._call_slowly(blocking.Database.consumers)

    async def drop_consumer(self, name: str, /) -> bool:
        """As `latchwork.Database.drop_consumer`."""
        return await self._write_slowly(blocking.Database.drop_consumer, name)

    async def tables(self) -> list[str]:
        """As `latchwork.Database.tables`."""
        return await self._call_slowly(blocking.Database.tables)

    async def caches(self) -> list[str]:
        """As `latchwork.Database.caches`."""
        return await self._call_slowly(blocking.Database.caches)

    async def queues(self) -> list[str]:
        """As `latchwork.Database.queues`."""
        return await self._call_slowly(blocking.Database.queues)

    async def locks(self) -> list[blocking.LockStats]:
        """As `latchwork.Database.locks`."""
        return await self._call_slowly(blocking.Database.locks)

    async def drop_table(self, name: str, /) -> bool:
        """As `latchwork.Database.drop_table`."""
        return await self._write_slowly(blocking.Database.drop_table, name)

    async def drop_cache(self, name: str, /) -> bool:
        """As `latchwork.Database.drop_cache`."""
        return await self._write_slowly(blocking.Database.drop_cache, name)

    async def drop_queue(self, name: str, /) -> bool:
        """As `latchwork.Database.drop_queue`."""
        return await self._write_slowly(blocking.Database.drop_queue, name)

    async def reclaim(self) -> None:
        """As `latchwork.Database.reclaim`."""
        await self._write_slowly(blocking.Database.reclaim)

    async def backup(self, destination: StrOrBytesPath) -> None:
        """As `latchwork.Database.backup`."""
        await self._call_slowly(blocking.Database.backup, destination)

    async def check(self) -> blocking.CheckReport:
        """As `latchwork.Database.check`."""
        return await self._call_slowly(blocking.Database.check)

    async def stat(self) -> blocking.Stats:
        """As `latchwork.Database.stat`."""
        return await self._call_slowly(blocking.Database.stat)

    async def sync(self) -> None:
        """As `latchwork.Database.sync`."""
        await drive(self._shared.database._begin_sync())

    async def close(self) -> None:
        """As `latchwork.Database.close`. Waits for a job, a lock or a change raise ClosedError."""
        await drive(_unblock(self._shared.database.close, must_finish=True))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


class Entering(Coroutine[Any, Any, _O]):
    """What `open` and `changes` give, for `await` or for `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, _O]) -> None:
        self._opening = opening

    def send(self, value: Any, /) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, Any, _O]:
        return self._opening.__await__()

    async def __aenter__(self) -> _O:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *details: object) -> None:
        await self._opened.__aexit__(*details)


Opening: TypeAlias = Entering[Database[_K, _V]]


@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["bytes"] = ...,
    **options: Unpack[_Options],
) -> Opening[bytes, bytes]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["text"],
    **options: Unpack[_Options],
) -> Opening[bytes, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["bytes"] = ..., values: _Coded[_C], **options: Unpack[_Options]
) -> Opening[bytes, _C]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["text"],
    values: Literal["bytes"] = ...,
    **options: Unpack[_Options],
) -> Opening[str, bytes]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["text"], values: Literal["text"], **options: Unpack[_Options]
) -> Opening[str, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["text"], values: _Coded[_C], **options: Unpack[_Options]
) -> Opening[str, _C]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["int"], values: Literal["bytes"] = ..., **options: Unpack[_Options]
) -> Opening[int, bytes]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["int"], values: Literal["text"], **options: Unpack[_Options]
) -> Opening[int, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["int"], values: _Coded[_C], **options: Unpack[_Options]
) -> Opening[int, _C]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["tuple"],
    values: Literal["bytes"] = ...,
    **options: Unpack[_Options],
) -> Opening[_Tuple, bytes]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["tuple"], values: Literal["text"], **options: Unpack[_Options]
) -> Opening[_Tuple, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["tuple"], values: _Coded[_C], **options: Unpack[_Options]
) -> Opening[_Tuple, _C]: ...
def open(path: StrOrBytesPath, **options: Any) -> Opening[Any, Any]:
    """As `latchwork.open`, for `await` or for `async with`."""

    async def opening() -> Database[Any, Any]:
        inner = await drive(_unblock(partial(blocking.open, path, **options)))
        return Database(Shared(inner), inner)

    return Entering(opening())
