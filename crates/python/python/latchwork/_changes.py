"""What iterating a commit of a feed gives."""

from typing import Any, Literal, NamedTuple


class Change(NamedTuple):
    """One thing that a commit did to a table. A field that does not apply is None.

    put: `key` has `value`, until it `expires`, in seconds since 1970. An add is a put of the sum.
    delete: `key` has no value. It may have had none before.
    expire: `key` has been removed, a moment after its deadline.
    delete_range: no key has a value from `key` up to `end`, which is not included; or with no `end`, from
        `key` on. Both are always bytes.
    create_table: the table exists from now on. It may have existed before.
    drop_table: the table is gone, with all its keys.
    """

    op: Literal["put", "delete", "expire", "delete_range", "create_table", "drop_table"]
    table: str
    key: Any = None
    value: Any = None
    end: bytes | None = None
    expires: float | None = None


Change.__module__ = "latchwork"
