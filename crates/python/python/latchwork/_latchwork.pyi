import os
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, MutableMapping, ValuesView
from pathlib import Path
from types import GenericAlias, TracebackType
from typing import Any, Literal, TypeVar, final, overload

from _typeshed import SupportsKeysAndGetItem
from typing_extensions import Self, disjoint_base

from latchwork._reports import CheckReport, Stats

__all__ = ["Database", "Scope", "Snapshot", "Table", "Transaction", "Watcher", "__version__", "open"]
__version__: str

# A table yields its own types, and takes a `str` as well.
_K = TypeVar("_K")
_V = TypeVar("_V")
_T = TypeVar("_T")
_U = TypeVar("_U")

@disjoint_base
class Table(MutableMapping[_K, _V]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def name(self) -> str: ...
    def __getitem__(self, key: _K | str, /) -> _V: ...
    def __setitem__(self, key: _K | str, value: _V | str, /) -> None: ...
    def __delitem__(self, key: _K | str, /) -> None: ...
    def __contains__(self, key: object, /) -> bool: ...
    def __len__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __iter__(self) -> Iterator[_K]: ...
    def __reversed__(self) -> Iterator[_K]: ...
    def keys(self) -> KeysView[_K]: ...
    def values(self) -> ValuesView[_V]: ...
    def items(self) -> ItemsView[_K, _V]: ...
    @overload
    def get(self, key: _K | str, /, default: None = None) -> _V | None: ...
    @overload
    def get(self, key: _K | str, /, default: _T) -> _V | _T: ...
    @overload
    def get_many(self, keys: Iterable[_K | str], /, default: None = None) -> list[_V | None]: ...
    @overload
    def get_many(self, keys: Iterable[_K | str], /, default: _T) -> list[_V | _T]: ...
    def put_many(
        self, items: SupportsKeysAndGetItem[Any, _V | str] | Iterable[tuple[_K | str, _V | str]], /
    ) -> None: ...
    def update(
        self,
        items: SupportsKeysAndGetItem[Any, _V | str] | Iterable[tuple[_K | str, _V | str]] | None = None,
        /,
        **named: _V | str,
    ) -> None: ...
    def setdefault(self, key: _K | str, default: _V | str | None = None, /) -> _V: ...
    def add(self, key: _K | str, /, amount: int = 1) -> int: ...
    def compare_and_swap(self, key: _K | str, /, expected: _V | str | None, new: _V | str | None) -> bool: ...
    def discard(self, key: _K | str, /) -> None: ...
    @overload
    def pop(self, key: _K | str, /) -> _V: ...
    @overload
    def pop(self, key: _K | str, /, default: _T) -> _V | _T: ...
    def popitem(self, *, last: bool = False) -> tuple[_K, _V]: ...
    def delete_range(self, start: _K | str | None, stop: _K | str | None) -> int: ...
    def clear(self) -> None: ...
    def range(
        self, start: _K | str | None = None, stop: _K | str | None = None, *, reverse: bool = False
    ) -> Iterator[tuple[_K, _V]]: ...
    def prefix(self, prefix: _K | str, /, *, reverse: bool = False) -> Iterator[tuple[_K, _V]]: ...
    def watch(self) -> Watcher: ...

class Scope(Table[_K, _V]):
    @overload
    def table(self, table: Table[_T, _U], /) -> Table[_T, _U]: ...
    @overload
    def table(
        self, table: str, /, *, keys: Literal["bytes"] = ..., values: Literal["bytes"] = ...
    ) -> Table[bytes, bytes]: ...
    @overload
    def table(
        self, table: str, /, *, keys: Literal["bytes"] = ..., values: Literal["text"]
    ) -> Table[bytes, str]: ...
    @overload
    def table(
        self, table: str, /, *, keys: Literal["bytes"] = ..., values: Literal["json"]
    ) -> Table[bytes, Any]: ...
    @overload
    def table(
        self, table: str, /, *, keys: Literal["text"], values: Literal["bytes"] = ...
    ) -> Table[str, bytes]: ...
    @overload
    def table(self, table: str, /, *, keys: Literal["text"], values: Literal["text"]) -> Table[str, str]: ...
    @overload
    def table(self, table: str, /, *, keys: Literal["text"], values: Literal["json"]) -> Table[str, Any]: ...
    @overload
    def table(
        self,
        table: Table[Any, Any],
        /,
        *,
        keys: Literal["bytes", "text"],
        values: Literal["bytes", "text", "json"] | None = None,
    ) -> Table[Any, Any]: ...
    @overload
    def table(
        self, table: Table[Any, Any], /, *, keys: None = None, values: Literal["bytes", "text", "json"]
    ) -> Table[Any, Any]: ...

@final
class Database(Scope[_K, _V]):
    @property
    def path(self) -> Path: ...
    @property
    def closed(self) -> bool: ...
    def tables(self) -> list[str]: ...
    def drop_table(self, name: str, /) -> bool: ...
    def transaction(self) -> Transaction[_K, _V]: ...
    def transact(self, function: Callable[[Transaction[_K, _V]], _T], /) -> _T: ...
    def snapshot(self) -> Snapshot[_K, _V]: ...
    def sync(self) -> None: ...
    def backup(self, destination: str | os.PathLike[str]) -> None: ...
    def check(self) -> CheckReport: ...
    def stat(self) -> Stats: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...

@final
class Transaction(Scope[_K, _V]):
    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Snapshot(Scope[_K, _V]):
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...

@final
class Watcher:
    def wait(self, timeout: float | None = None) -> bool: ...

@overload
def open(
    path: str | os.PathLike[str],
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["bytes"] = ...,
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[bytes, bytes]: ...
@overload
def open(
    path: str | os.PathLike[str],
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["text"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[bytes, str]: ...
@overload
def open(
    path: str | os.PathLike[str],
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["json"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[bytes, Any]: ...
@overload
def open(
    path: str | os.PathLike[str],
    *,
    keys: Literal["text"],
    values: Literal["bytes"] = ...,
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[str, bytes]: ...
@overload
def open(
    path: str | os.PathLike[str],
    *,
    keys: Literal["text"],
    values: Literal["text"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[str, str]: ...
@overload
def open(
    path: str | os.PathLike[str],
    *,
    keys: Literal["text"],
    values: Literal["json"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[str, Any]: ...
