"""What a pickled database, table, cache, queue or lock calls in the process that loads it."""

from typing import Any

from latchwork._latchwork import Table, open


def reopen(
    path: str | bytes, settings: dict[str, Any], table: str | None, keys: str, values: str
) -> Table[Any, Any]:
    """Open the database at `path`, or one of its tables. A database that has gone is not made anew."""
    formats: dict[str, Any] = {"keys": keys, "values": values}
    database: Any = open(path, create=False, **settings, **formats)
    opened: Table[Any, Any] = database if table is None else database.table(table, **formats)
    return opened


def reopen_structure(database: object, method: str, name: str, options: dict[str, Any]) -> object:
    """Open a cache, a queue or a lock of a database that has been reopened."""
    return getattr(database, method)(name, **options)
