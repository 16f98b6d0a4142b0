"""A transactional, ordered dictionary on disk that thousands of processes can write at once.

with latchwork.open("app.db") as db:
    db["greeting"] = "hello"
    db.add("visits")
"""

from collections.abc import MutableMapping as _MutableMapping
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from latchwork import _build as _build
from latchwork._changes import Change
from latchwork._errors import (
    AccessError,
    ClaimLostError,
    ClosedError,
    ConflictError,
    DamagedError,
    DecodeError,
    Error,
    FellBehindError,
    ForkedError,
    InvalidError,
    LimitError,
    NotFoundError,
    OutcomeUnknownError,
    ReadOnlyError,
    RefusedError,
    StorageError,
    WaitTimeoutError,
)
from latchwork._latchwork import (
    Cache,
    Commit,
    Database,
    Entries,
    FailedJob,
    Feed,
    Job,
    Lock,
    Queue,
    Scope,
    Snapshot,
    Table,
    Transaction,
    Watcher,
    open,
)
from latchwork._latchwork import __version__ as __version__
from latchwork._reports import CacheStats, CheckReport, ConsumerStats, LockStats, QueueStats, Stats

__all__ = [
    "AccessError",
    "Cache",
    "CacheStats",
    "Change",
    "CheckReport",
    "ClaimLostError",
    "ClosedError",
    "Commit",
    "ConflictError",
    "ConsumerStats",
    "DamagedError",
    "Database",
    "DecodeError",
    "Entries",
    "Error",
    "FailedJob",
    "Feed",
    "FellBehindError",
    "ForkedError",
    "InvalidError",
    "Job",
    "LimitError",
    "Lock",
    "LockStats",
    "NotFoundError",
    "OutcomeUnknownError",
    "Queue",
    "QueueStats",
    "ReadOnlyError",
    "RefusedError",
    "Scope",
    "Snapshot",
    "Stats",
    "StorageError",
    "Table",
    "Transaction",
    "WaitTimeoutError",
    "Watcher",
    "open",
]

_MutableMapping.register(Table)

if _TYPE_CHECKING:
    from latchwork import aio as aio
else:

    def __getattr__(name: str) -> object:
        # Only now, since asyncio takes longer to import than all the rest.
        if name != "aio":
            raise AttributeError(f"module 'latchwork' has no attribute {name!r}")
        return _import_module("latchwork.aio")
