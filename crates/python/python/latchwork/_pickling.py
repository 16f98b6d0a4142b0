"""What a pickled database, table, cache, queue or lock calls in the process that loads it."""

import atexit
from typing import Any

from latchwork._latchwork import Database, Table, open

_MOST = 8
KEEPERS: "dict[object, Database[Any, Any]]" = {}
"""The attachments that copies share, the latest last. A pool's worker gets a new copy with each task."""

atexit.register(KEEPERS.clear)


def reopen(
    path: str | bytes,
    settings: dict[str, Any],
    table: str | None,
    keys: str,
    values: object,
    durability: str | None = None,
) -> Table[Any, Any]:
    """Open the database at `path`, or one of its tables. A database that has gone is not made anew."""
    identity = (path, *settings.items())
    keeper = KEEPERS.pop(identity, None)
    while keeper is None or (database := keeper._copy(keys, values)) is None:
        keeper = open(path, create=False, **settings)
    KEEPERS[identity] = keeper
    for stale in list(KEEPERS)[:-_MOST]:
        KEEPERS.pop(stale, None)
    options: dict[str, Any] = {"keys": keys, "values": values, "durability": durability}
    return database if table is None else database.table(table, **options)


def reopen_structure(database: object, method: str, name: str, options: dict[str, Any]) -> object:
    """Open a cache, a queue or a lock of a database that has been reopened."""
    return getattr(database, method)(name, **options)
