"""A transactional, ordered dictionary on disk that thousands of processes can write at once.

with latchwork.open("app.db") as db:
    db["greeting"] = "hello"
    db.add("visits")
"""

from collections.abc import MutableMapping as _MutableMapping

from latchwork import _build as _build
from latchwork._errors import (
    AccessError,
    ClaimLostError,
    ClosedError,
    ConflictError,
    DamagedError,
    Error,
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
    Database,
    FailedJob,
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
from latchwork._reports import CacheStats, CheckReport, LockStats, QueueStats, Stats

__all__ = [
    "AccessError",
    "Cache",
    "CacheStats",
    "CheckReport",
    "ClaimLostError",
    "ClosedError",
    "ConflictError",
    "DamagedError",
    "Database",
    "Error",
    "FailedJob",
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
