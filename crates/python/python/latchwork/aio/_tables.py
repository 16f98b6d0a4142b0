"""Tables, and the snapshots and transactions through which they are seen."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import latchwork as blocking
from latchwork.aio._driving import Mirror, drive
from latchwork.aio._entries import Closable, Entries, Watcher

if TYPE_CHECKING:
    from _typeshed import SupportsKeysAndGetItem
    from typing_extensions import Self

    from latchwork._latchwork import _C, _Coded, _Durability, _Input, _Keys, _Time, _Tuple, _Value, _Values

_K = TypeVar("_K")
_V = TypeVar("_V")
_T = TypeVar("_T")
_U = TypeVar("_U")

# A batch of more keys is too long for the loop's thread.
_MANY_KEYS = 256


class Table(Mirror, Generic[_K, _V]):
    """As `latchwork.Table`. `contains` and `count` stand for `in` and `len`."""

    _name = "main"
    _is_live = True
    """Whether each write is a commit of its own."""

    def _writing(self) -> Mirror:
        return super()._writing() if self._is_live and self._shared.transacting else self

    @property
    def name(self) -> str:
        """The table's name."""
        return self._name

    @overload
    async def get(self, key: _Input[_K], /, default: None = None) -> _V | None: ...
    @overload
    async def get(self, key: _Input[_K], /, default: _T) -> _V | _T: ...
    async def get(self, key: _Input[_K], /, default: object = None) -> object:
        """As `latchwork.Table.get`."""
        return await self._call(blocking.Table.get, key, default)

    @overload
    async def get_many(self, keys: Iterable[_Input[_K]], /, default: None = None) -> list[_V | None]: ...
    @overload
    async def get_many(self, keys: Iterable[_Input[_K]], /, default: _T) -> list[_V | _T]: ...
    async def get_many(self, keys: Iterable[_Input[_K]], /, default: object = None) -> list[Any]:
        """As `latchwork.Table.get_many`."""
        # A call may be made twice. One key in place of many is for it to refuse.
        batch = keys if isinstance(keys, str | bytes) else list(keys)
        call = self._call_slowly if len(batch) > _MANY_KEYS else self._call
        return await call(blocking.Table.get_many, batch, default)

    async def contains(self, key: _Input[_K], /) -> bool:
        """Return whether `key` has a value."""
        return await self._call(operator.contains, key)

    async def count(self) -> int:
        """Count the keys, by reading each."""
        return await self._call_slowly(len)

    async def estimate_len(self) -> int:
        """As `latchwork.Table.estimate_len`."""
        return await self._call_slowly(blocking.Table.estimate_len)

    async def value_len(self, key: _Input[_K], /) -> int:
        """As `latchwork.Table.value_len`."""
        return await self._call(blocking.Table.value_len, key)

    async def get_part(self, key: _Input[_K], /, offset: int = 0, size: int | None = None) -> bytes:
        """As `latchwork.Table.get_part`."""
        return await self._call(blocking.Table.get_part, key, offset, size)

    async def set(self, key: _Input[_K], value: _Value[_V], /, ttl: _Time | None = None) -> None:
        """As `latchwork.Table.set`."""
        await self._writing()._call(blocking.Table.set, key, value, ttl)

    async def ttl(self, key: _Input[_K], /) -> float | None:
        """As `latchwork.Table.ttl`."""
        return await self._call(blocking.Table.ttl, key)

    async def set_ttl(self, key: _Input[_K], /, ttl: _Time | None) -> bool:
        """As `latchwork.Table.set_ttl`."""
        return await self._writing()._call(blocking.Table.set_ttl, key, ttl)

    async def put_many(
        self, items: SupportsKeysAndGetItem[Any, _Value[_V]] | Iterable[tuple[_Input[_K], _Value[_V]]], /
    ) -> None:
        """As `latchwork.Table.put_many`."""
        batch = (
            items if isinstance(items, Mapping) else dict(items) if hasattr(items, "keys") else list(items)
        )
        call = self._write_slowly if len(batch) > _MANY_KEYS else self._writing()._call
        await call(blocking.Table.put_many, batch)

    async def setdefault(self, key: _Input[_K], default: _Value[_V] | None = None, /) -> _V:
        """As `latchwork.Table.setdefault`."""
        return await self._writing()._call(blocking.Table.setdefault, key, default)

    async def add(self, key: _Input[_K], /, amount: int = 1, *, ttl: _Time | None = None) -> int:
        """As `latchwork.Table.add`."""
        return await self._writing()._call(partial(blocking.Table.add, ttl=ttl), key, amount)

    async def add_blind(self, key: _Input[_K], /, amount: int = 1, *, ttl: _Time | None = None) -> None:
        """As `latchwork.Table.add_blind`."""
        await self._writing()._call(partial(blocking.Table.add_blind, ttl=ttl), key, amount)

    async def compare_and_swap(
        self, key: _Input[_K], /, expected: _Value[_V] | None, new: _Value[_V] | None
    ) -> bool:
        """As `latchwork.Table.compare_and_swap`."""
        return await self._writing()._call(blocking.Table.compare_and_swap, key, expected, new)

    async def discard(self, key: _Input[_K], /) -> None:
        """As `latchwork.Table.discard`."""
        await self._writing()._call(blocking.Table.discard, key)

    @overload
    async def pop(self, key: _Input[_K], /) -> _V: ...
    @overload
    async def pop(self, key: _Input[_K], /, default: _T) -> _V | _T: ...
    async def pop(self, key: _Input[_K], /, default: object = ...) -> object:
        """As `latchwork.Table.pop`."""
        return await self._writing()._call(blocking.Table.pop, key, *([] if default is ... else [default]))

    async def popitem(self, *, last: bool = False) -> tuple[_K, _V]:
        """As `latchwork.Table.popitem`."""
        return await self._writing()._call(partial(blocking.Table.popitem, last=last))

    async def delete_range(self, start: _Input[_K] | None, stop: _Input[_K] | None) -> int:
        """As `latchwork.Table.delete_range`."""
        return await self._write_slowly(blocking.Table.delete_range, start, stop)

    async def clear(self) -> None:
        """As `latchwork.Table.clear`."""
        await self._write_slowly(blocking.Table.clear)

    @overload
    def range(
        self,
        start: _Input[_K] | None = None,
        stop: _Input[_K] | None = None,
        *,
        reverse: bool = False,
        keys_only: Literal[False] = False,
    ) -> Entries[tuple[_K, _V]]: ...
    @overload
    def range(
        self,
        start: _Input[_K] | None = None,
        stop: _Input[_K] | None = None,
        *,
        reverse: bool = False,
        keys_only: Literal[True],
    ) -> Entries[_K]: ...
    def range(
        self, start: object = None, stop: object = None, *, reverse: bool = False, keys_only: bool = False
    ) -> Entries[Any]:
        """As `latchwork.Table.range`, for `async for`."""
        return Entries(*self._derive(lambda it: it.range(start, stop, reverse=reverse, keys_only=keys_only)))

    @overload
    def prefix(
        self, prefix: _Input[_K], /, *, reverse: bool = False, keys_only: Literal[False] = False
    ) -> Entries[tuple[_K, _V]]: ...
    @overload
    def prefix(
        self, prefix: _Input[_K], /, *, reverse: bool = False, keys_only: Literal[True]
    ) -> Entries[_K]: ...
    def prefix(self, prefix: object, /, *, reverse: bool = False, keys_only: bool = False) -> Entries[Any]:
        """As `latchwork.Table.prefix`, for `async for`."""
        return Entries(*self._derive(lambda it: it.prefix(prefix, reverse=reverse, keys_only=keys_only)))

    def __aiter__(self) -> Entries[_K]:
        return self.keys()

    def keys(self) -> Entries[_K]:
        """The keys, for `async for`."""
        return self.range(keys_only=True)

    def values(self) -> Entries[_V]:
        """The values, for `async for`."""
        entries: Entries[Any] = self.range()
        entries._pick = operator.itemgetter(1)
        return entries

    def items(self) -> Entries[tuple[_K, _V]]:
        """The (key, value) pairs, for `async for`."""
        return self.range()

    def watch(self) -> Watcher:
        """As `latchwork.Table.watch`."""
        return Watcher(*self._derive(blocking.Table.watch))


class Scope(Table[_K, _V]):
    """A database, transaction or snapshot: the table `main`, and the way to the others."""

    @overload
    def table(self, table: Table[_T, _U], /, *, durability: _Durability | None = None) -> Table[_T, _U]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["bytes"] = ...,
        values: Literal["bytes"] = ...,
        durability: _Durability | None = None,
    ) -> Table[bytes, bytes]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["bytes"] = ...,
        values: Literal["text"],
        durability: _Durability | None = None,
    ) -> Table[bytes, str]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["bytes"] = ...,
        values: _Coded[_C],
        durability: _Durability | None = None,
    ) -> Table[bytes, _C]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["text"],
        values: Literal["bytes"] = ...,
        durability: _Durability | None = None,
    ) -> Table[str, bytes]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["text"],
        values: Literal["text"],
        durability: _Durability | None = None,
    ) -> Table[str, str]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["text"],
        values: _Coded[_C],
        durability: _Durability | None = None,
    ) -> Table[str, _C]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["int"],
        values: Literal["bytes"] = ...,
        durability: _Durability | None = None,
    ) -> Table[int, bytes]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["int"],
        values: Literal["text"],
        durability: _Durability | None = None,
    ) -> Table[int, str]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["int"],
        values: _Coded[_C],
        durability: _Durability | None = None,
    ) -> Table[int, _C]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["tuple"],
        values: Literal["bytes"] = ...,
        durability: _Durability | None = None,
    ) -> Table[_Tuple, bytes]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["tuple"],
        values: Literal["text"],
        durability: _Durability | None = None,
    ) -> Table[_Tuple, str]: ...
    @overload
    def table(
        self,
        table: str,
        /,
        *,
        keys: Literal["tuple"],
        values: _Coded[_C],
        durability: _Durability | None = None,
    ) -> Table[_Tuple, _C]: ...
    @overload
    def table(
        self,
        table: Table[Any, Any],
        /,
        *,
        keys: _Keys | None,
        values: _Values | None = None,
        durability: _Durability | None = None,
    ) -> Table[Any, Any]: ...
    @overload
    def table(
        self, table: Table[Any, Any], /, *, values: _Values | None, durability: _Durability | None = None
    ) -> Table[Any, Any]: ...
    def table(self, table: str | Table[Any, Any], /, **options: Any) -> Table[Any, Any]:
        """As `latchwork.Scope.table`."""
        if isinstance(table, Table) and table._inner is None:
            given = table

            async def make_later() -> object:
                return await self._call(partial(blocking.Scope.table, **options), await given._open())

            made: Table[Any, Any] = Table(self._shared, None, make_later)
        else:
            which = table._inner if isinstance(table, Table) else table
            made = Table(*self._derive(lambda it: it.table(which, **options)))
        made._name, made._is_live = table.name if isinstance(table, Table) else table, self._is_live
        return made


class Snapshot(Scope[_K, _V], Closable):
    """As `latchwork.Snapshot`, for `async with`."""

    _is_live = False

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *details: object) -> None:
        self.close()


class Transaction(Scope[_K, _V]):
    """As `latchwork.Transaction`, for `async with`."""

    _is_live = False

    async def commit(self) -> None:
        """As `latchwork.Transaction.commit`."""
        inner = await self._open()
        # That returns once no helper is using it for a call that was cancelled.
        await self._call(blocking.Transaction.__enter__)
        try:
            self._shared.expect_outside_transact()
            await drive(inner._begin_commit())
        finally:
            inner._end()

    async def rollback(self) -> None:
        """As `latchwork.Transaction.rollback`."""
        (await self._open()).rollback()

    async def __aenter__(self) -> Self:
        await self._call(blocking.Transaction.__enter__)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and not self._inner._has_ended():
                await self.commit()
        finally:
            self._inner._end()
