from collections.abc import Callable, ItemsView, Iterable, KeysView, MutableMapping, ValuesView
from datetime import timedelta
from pathlib import Path
from types import GenericAlias, TracebackType
from typing import (
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    final,
    overload,
    type_check_only,
)

from _typeshed import StrOrBytesPath, SupportsKeysAndGetItem, WriteableBuffer
from typing_extensions import Self, TypeVar, Unpack, disjoint_base

from latchwork._memoize import Memoized, Serializer
from latchwork._reports import CacheStats, CheckReport, LockStats, QueueStats, Stats

__all__ = [
    "Cache",
    "Database",
    "Entries",
    "FailedJob",
    "Job",
    "Lock",
    "Queue",
    "Scope",
    "Snapshot",
    "Table",
    "Transaction",
    "Watcher",
    "_Attempts",
    "_Bell",
    "_Future",
    "__version__",
    "_unblock",
    "open",
]
__version__: str

_K = TypeVar("_K")
_V = TypeVar("_V")
_T = TypeVar("_T")
_U = TypeVar("_U")
_T_co = TypeVar("_T_co", covariant=True)
_C = TypeVar("_C", default=Any)
_P = ParamSpec("_P")

# These match `str`, `bytearray` and `memoryview` only as `[bytes]`, each by a method that returns `bytes`.
# So a text table still refuses them, and the methods below need no overload for each format.
@type_check_only
class _Str(Protocol[_T_co]):
    def encode(self) -> _T_co: ...
    def casefold(self) -> str: ...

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
_Input: TypeAlias = _T | _Str[_T] | _ByteArray[_T] | _MemoryView[_T]
_Value: TypeAlias = _Input[_T] | _Array[_T] | _Mmap[_T]
_Time: TypeAlias = float | timedelta
_Durability: TypeAlias = Literal["durable", "relaxed"]
_Tuple: TypeAlias = tuple[Any, ...]
_Coded: TypeAlias = Literal["json"] | tuple[Callable[[_C], bytes | bytearray | str], Callable[[bytes], _C]]
_Keys: TypeAlias = Literal["bytes", "text", "int", "tuple"]
_Values: TypeAlias = Literal["bytes", "text"] | _Coded[Any]

@type_check_only
class _Options(TypedDict, total=False):
    durability: _Durability
    timeout: float | None
    read_only: bool
    create: bool
    owner: tuple[int, int] | None
    cache_size: int | None
    max_clients: int | None
    region_in_directory: bool

@type_check_only
class _QueueOptions(TypedDict, total=False):
    lease: _Time | None
    max_attempts: int | None
    durability: _Durability | None

@final
class Entries(Generic[_T_co]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> _T_co: ...
    def close(self) -> None: ...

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
    def __iter__(self) -> Entries[_K]: ...
    def __reversed__(self) -> Entries[_K]: ...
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
    def set(self, key: _Input[_K], value: _Value[_V], /, ttl: _Time | None = None) -> None: ...
    def ttl(self, key: _Input[_K], /) -> float | None: ...
    def set_ttl(self, key: _Input[_K], /, ttl: _Time | None) -> bool: ...
    def add(self, key: _Input[_K], /, amount: int = 1, *, ttl: _Time | None = None) -> int: ...
    def add_blind(self, key: _Input[_K], /, amount: int = 1, *, ttl: _Time | None = None) -> None: ...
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
    @overload
    def prefix(
        self, prefix: _Input[_K], /, *, reverse: bool = False, keys_only: Literal[False] = False
    ) -> Entries[tuple[_K, _V]]: ...
    @overload
    def prefix(
        self, prefix: _Input[_K], /, *, reverse: bool = False, keys_only: Literal[True]
    ) -> Entries[_K]: ...
    def estimate_len(self) -> int: ...
    def watch(self) -> Watcher: ...

class Scope(Table[_K, _V]):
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

@final
class Database(Scope[_K, _V]):
    @property
    def path(self) -> Path: ...
    @property
    def closed(self) -> bool: ...
    def tables(self) -> list[str]: ...
    def drop_table(self, name: str, /) -> bool: ...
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
    def lock(self, name: str, /, timeout: float | None = None) -> Lock: ...
    def semaphore(self, name: str, /, limit: int, timeout: float | None = None) -> Lock: ...
    def caches(self) -> list[str]: ...
    def queues(self) -> list[str]: ...
    def locks(self) -> list[LockStats]: ...
    def drop_cache(self, name: str, /) -> bool: ...
    def drop_queue(self, name: str, /) -> bool: ...
    def transaction(self, *, durability: _Durability | None = None) -> Transaction[_K, _V]: ...
    def transact(
        self, function: Callable[[Transaction[_K, _V]], _T], /, *, durability: _Durability | None = None
    ) -> _T: ...
    def snapshot(self) -> Snapshot[_K, _V]: ...
    def sync(self) -> None: ...
    def reclaim(self) -> None: ...
    def backup(self, destination: StrOrBytesPath) -> None: ...
    def check(self) -> CheckReport: ...
    def stat(self) -> Stats: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...
    def _copy(self, keys: str, values: object) -> Database[Any, Any] | None: ...
    def _attempt(self, function: Callable[..., object], *arguments: object) -> Any: ...
    def _attempt_only(self, function: Callable[..., object], *arguments: object) -> Any: ...
    def _on_helper(self, function: Callable[..., object], *arguments: object, is_write: bool) -> _Future: ...
    def _begin_sync(self) -> _Future: ...
    def _attempts(self, durability: str | None) -> _Attempts: ...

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
class Cache(Generic[_V]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def name(self) -> str: ...
    def __getitem__(self, key: _Input[bytes], /) -> _V: ...
    def __setitem__(self, key: _Input[bytes], value: _Value[_V], /) -> None: ...
    def __delitem__(self, key: _Input[bytes], /) -> None: ...
    def __contains__(self, key: object, /) -> bool: ...
    @overload
    def get(self, key: _Input[bytes], /, default: None = None) -> _V | None: ...
    @overload
    def get(self, key: _Input[bytes], /, default: _T) -> _V | _T: ...
    def ttl(self, key: _Input[bytes], /) -> float | None: ...
    def set(self, key: _Input[bytes], value: _Value[_V], /, ttl: _Time | None = None) -> None: ...
    def set_if_absent(self, key: _Input[bytes], value: _Value[_V], /, ttl: _Time | None = None) -> bool: ...
    def touch(self, key: _Input[bytes], /, ttl: _Time | None = None) -> bool: ...
    def add(self, key: _Input[bytes], /, amount: int = 1, *, ttl: _Time | None = None) -> int: ...
    def delete(self, key: _Input[bytes], /) -> bool: ...
    def clear(self) -> None: ...
    def stat(self) -> CacheStats: ...
    def memoize(
        self,
        ttl: _Time | None = None,
        *,
        name: str | None = None,
        key: Callable[..., object] | None = None,
        serializer: Serializer | None = None,
    ) -> _Decorator: ...
    def _add_if_present(self, key: _Input[bytes], amount: int) -> int | None: ...
    def _load(self, key: bytes) -> bytes | None: ...
    def _peek(self, key: bytes) -> bytes | None: ...
    def _offer(self, key: bytes, value: bytes, ttl: _Time | None) -> None: ...
    def _lock_for(self, key: bytes) -> Lock: ...

@type_check_only
class _Decorator(Protocol):
    def __call__(self, function: Callable[_P, _T], /) -> Memoized[_P, _T]: ...

@final
class Queue(Generic[_V]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def name(self) -> str: ...
    def push(
        self,
        value: _Value[_V],
        /,
        tx: Transaction[Any, Any] | None = None,
        *,
        delay: _Time | None = None,
        priority: int = 0,
    ) -> int: ...
    @overload
    def claim(self, timeout: None = None, *, lease: _Time | None = None) -> Job[_V]: ...
    @overload
    def claim(self, timeout: float, *, lease: _Time | None = None) -> Job[_V] | None: ...
    def failed(self, limit: int | None = None) -> list[FailedJob[_V]]: ...
    def retry(self, id: int, /) -> bool: ...
    def discard(self, id: int, /) -> bool: ...
    def clear(self) -> None: ...
    def stat(self) -> QueueStats: ...
    def _ready_values(self, limit: int | None) -> list[bytes]: ...

@final
class Job(Generic[_T_co]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def id(self) -> int: ...
    @property
    def value(self) -> _T_co: ...
    @property
    def attempts(self) -> int: ...
    def ack(self, tx: Transaction[Any, Any] | None = None) -> None: ...
    def release(self, delay: _Time | None = None) -> None: ...
    def extend(self, lease: _Time) -> None: ...

@final
class FailedJob(Generic[_T_co]):
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def id(self) -> int: ...
    @property
    def value(self) -> _T_co: ...
    @property
    def attempts(self) -> int: ...

@final
class Lock:
    @property
    def name(self) -> str: ...
    @property
    def fence(self) -> int | None: ...
    def acquire(self, timeout: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...

@final
class Watcher:
    def wait(self, timeout: float | None = None) -> bool: ...
    def close(self) -> None: ...

@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["bytes"] = ...,
    **options: Unpack[_Options],
) -> Database[bytes, bytes]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["bytes"] = ...,
    values: Literal["text"],
    **options: Unpack[_Options],
) -> Database[bytes, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["bytes"] = ..., values: _Coded[_C], **options: Unpack[_Options]
) -> Database[bytes, _C]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["text"],
    values: Literal["bytes"] = ...,
    **options: Unpack[_Options],
) -> Database[str, bytes]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["text"], values: Literal["text"], **options: Unpack[_Options]
) -> Database[str, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["text"], values: _Coded[_C], **options: Unpack[_Options]
) -> Database[str, _C]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["int"], values: Literal["bytes"] = ..., **options: Unpack[_Options]
) -> Database[int, bytes]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["int"], values: Literal["text"], **options: Unpack[_Options]
) -> Database[int, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["int"], values: _Coded[_C], **options: Unpack[_Options]
) -> Database[int, _C]: ...
@overload
def open(
    path: StrOrBytesPath,
    *,
    keys: Literal["tuple"],
    values: Literal["bytes"] = ...,
    **options: Unpack[_Options],
) -> Database[_Tuple, bytes]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["tuple"], values: Literal["text"], **options: Unpack[_Options]
) -> Database[_Tuple, str]: ...
@overload
def open(
    path: StrOrBytesPath, *, keys: Literal["tuple"], values: _Coded[_C], **options: Unpack[_Options]
) -> Database[_Tuple, _C]: ...
def _unblock(function: Callable[[], object], *, must_finish: bool = False) -> _Future: ...

@final
class _Bell:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class _Future:
    @property
    def is_of_sync(self) -> bool: ...
    def poll(self, bell: _Bell) -> Any: ...
    def expire(self) -> None: ...
    def close(self) -> None: ...

@final
class _Attempts:
    def step(self, last: Transaction[Any, Any] | None = None, keep_writes: bool = False) -> _Future: ...
    def close(self) -> None: ...
