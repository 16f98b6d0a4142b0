from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, MutableMapping, ValuesView
from pathlib import Path
from types import GenericAlias, TracebackType
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final, overload, type_check_only

from _typeshed import StrOrBytesPath, SupportsKeysAndGetItem, WriteableBuffer
from typing_extensions import Self, disjoint_base

from latchwork._reports import CheckReport, Stats

__all__ = ["Database", "Scope", "Snapshot", "Table", "Transaction", "Watcher", "__version__", "open"]
__version__: str

_K = TypeVar("_K")
_V = TypeVar("_V")
_T = TypeVar("_T")
_U = TypeVar("_U")
_T_co = TypeVar("_T_co", covariant=True)

# These match `bytearray` and `memoryview` only as `[bytes]`, each by a method that returns `bytes`. So a
# text table still refuses them, and the methods below need no overload for each format.
@type_check_only
class _ByteArray(Protocol[_T_co]):
    def maketrans(self, frm: bytes, to: bytes, /) -> _T_co: ...
    def clear(self) -> None: ...

@type_check_only
class _MemoryView(Protocol[_T_co]):
    def tobytes(self) -> _T_co: ...
    def toreadonly(self) -> object: ...

# `array.array` and NumPy's arrays. Its scalars have no length.
@type_check_only
class _Array(Protocol[_T_co]):
    def tobytes(self) -> _T_co: ...
    def __len__(self) -> int: ...

@type_check_only
class _Mmap(Protocol[_T_co]):
    def readline(self) -> _T_co: ...
    def read_byte(self) -> int: ...

# What a table that yields `_T` takes: as a key, and as a value.
_Input: TypeAlias = _T | str | _ByteArray[_T] | _MemoryView[_T]
_Value: TypeAlias = _Input[_T] | _Array[_T] | _Mmap[_T]

@disjoint_base
class Table(MutableMapping[_K, _V]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def name(self) -> str: ...
    def __getitem__(self, key: _Input[_K], /) -> _V: ...
    def __setitem__(self, key: _Input[_K], value: _Value[_V], /) -> None: ...
    def __delitem__(self, key: _Input[_K], /) -> None: ...
    def __contains__(self, key: object, /) -> bool: ...
    def __len__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __iter__(self) -> Iterator[_K]: ...
    def __reversed__(self) -> Iterator[_K]: ...
    def keys(self) -> KeysView[_K]: ...
    def values(self) -> ValuesView[_V]: ...
    def items(self) -> ItemsView[_K, _V]: ...
    @overload
    def get(self, key: _Input[_K], /, default: None = None) -> _V | None: ...
    @overload
    def get(self, key: _Input[_K], /, default: _T) -> _V | _T: ...
    @overload
    def get_many(self, keys: Iterable[_Input[_K]], /, default: None = None) -> list[_V | None]: ...
    @overload
    def get_many(self, keys: Iterable[_Input[_K]], /, default: _T) -> list[_V | _T]: ...
    def value_len(self, key: _Input[_K], /) -> int: ...
    def get_part(self, key: _Input[_K], /, offset: int = 0, size: int | None = None) -> bytes: ...
    # NumPy's stubs make an array a buffer only from Python 3.12 on.
    def get_into(
        self, key: _Input[_K], buffer: WriteableBuffer | _Array[bytes], /, *, offset: int | None = None
    ) -> int: ...
    def put_many(
        self, items: SupportsKeysAndGetItem[Any, _Value[_V]] | Iterable[tuple[_Input[_K], _Value[_V]]], /
    ) -> None: ...
    def update(
        self,
        items: SupportsKeysAndGetItem[Any, _Value[_V]]
        | Iterable[tuple[_Input[_K], _Value[_V]]]
        | None = None,
        /,
        **named: _Value[_V],
    ) -> None: ...
    def setdefault(self, key: _Input[_K], default: _Value[_V] | None = None, /) -> _V: ...
    def add(self, key: _Input[_K], /, amount: int = 1) -> int: ...
    def compare_and_swap(
        self, key: _Input[_K], /, expected: _Value[_V] | None, new: _Value[_V] | None
    ) -> bool: ...
    def discard(self, key: _Input[_K], /) -> None: ...
    @overload
    def pop(self, key: _Input[_K], /) -> _V: ...
    @overload
    def pop(self, key: _Input[_K], /, default: _T) -> _V | _T: ...
    def popitem(self, *, last: bool = False) -> tuple[_K, _V]: ...
    def delete_range(self, start: _Input[_K] | None, stop: _Input[_K] | None) -> int: ...
    def clear(self) -> None: ...
    def range(
        self, start: _Input[_K] | None = None, stop: _Input[_K] | None = None, *, reverse: bool = False
    ) -> Iterator[tuple[_K, _V]]: ...
    def prefix(self, prefix: _Input[_K], /, *, reverse: bool = False) -> Iterator[tuple[_K, _V]]: ...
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
    def backup(self, destination: StrOrBytesPath) -> None: ...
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
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["bytes"] = ...,
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    owner: tuple[int, int] | None = None,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[bytes, bytes]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["text"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    owner: tuple[int, int] | None = None,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[bytes, str]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["json"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    owner: tuple[int, int] | None = None,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[bytes, Any]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["text"],
    values: Literal["bytes"] = ...,
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    owner: tuple[int, int] | None = None,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[str, bytes]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["text"],
    values: Literal["text"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    owner: tuple[int, int] | None = None,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[str, str]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["text"],
    values: Literal["json"],
    durability: Literal["durable", "relaxed"] = "durable",
    timeout: float | None = None,
    read_only: bool = False,
    create: bool = True,
    owner: tuple[int, int] | None = None,
    cache_size: int | None = None,
    max_clients: int | None = None,
    region_in_directory: bool = False,
) -> Database[str, Any]: ...
