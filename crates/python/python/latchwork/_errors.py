"""The exceptions. The native module raises them by name."""

import json


class Error(Exception):
    """The base of latchwork's exceptions."""

    def __init_subclass__(cls) -> None:
        # Tracebacks and pickles then use the public name.
        if cls.__module__ == __name__:
            cls.__module__ = "latchwork"


Error.__module__ = "latchwork"


class ConflictError(Error):
    """Something that the transaction read has changed. Nothing was written; run it again."""


class ClaimLostError(Error):
    """The claim on a job has ended, and another consumer may have the job. Nothing was written."""


class OutcomeUnknownError(Error):
    """A write is not known to be on disk. It takes effect whole or not at all; read it back."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait for another process outlasted its `timeout`. Nothing was written."""


class ClosedError(Error, ValueError):
    """The database is closed, or the transaction, snapshot or feed has ended."""


class InvalidError(Error, ValueError):
    """An argument or a call makes no sense. Nothing was written."""


class DecodeError(Error, ValueError):
    """A stored key or value is not in its format. Nothing was changed.

    `table` is the name of the table, cache or queue, and `key` the key, or the job's id.
    """

    table: str
    key: object
    _message: str
    _facts: tuple[object, ...]

    def __str__(self) -> str:
        return vars(self).get("_message") or super().__str__()

    def __reduce__(self) -> tuple[object, ...]:
        if type(self) is not DecodeError and "_facts" in vars(self):
            return undecodable, self._facts
        # Its cause may be anything.
        return DecodeError, (str(self),), {name: vars(self).get(name) for name in ("table", "key")}


class LimitError(Error, ValueError):
    """A key, value, transaction or count is past its limit. Nothing was written."""


class ReadOnlyError(Error):
    """A write to a snapshot, or to a database that was opened read-only."""


class ForkedError(Error):
    """A transaction, snapshot, iterator, watcher or feed was used in the child of a fork."""


class FellBehindError(Error):
    """The changes that a feed needs are no longer kept. Start again with `snapshot=True`."""


class DamagedError(Error):
    """A file does not hold what was written to it. Restore it from a backup."""


class StorageError(Error, OSError):
    """The operating system refused an action on the database's files."""


class NotFoundError(StorageError, FileNotFoundError):
    """The database, or one of its files, does not exist."""


class AccessError(StorageError, PermissionError):
    """This user may not use the database's files."""


class RefusedError(StorageError):
    """The path holds something else, or cannot be shared safely from here."""


class WouldBlock(BaseException):
    """An attempt must be made again on a helper thread. It never reaches a user."""


# The formats "text" and "json" also raise what the standard library does.
class _TextDecodeError(DecodeError, UnicodeDecodeError):
    __qualname__ = "DecodeError"


class _JSONDecodeError(DecodeError, json.JSONDecodeError):
    __qualname__ = "DecodeError"


def undecodable(cause: Exception, path: str, noun: str, name: str, key: object) -> DecodeError:
    error = DecodeError()
    if isinstance(cause, UnicodeDecodeError):
        error = _TextDecodeError(*cause.args)
    elif isinstance(cause, json.JSONDecodeError):
        error = _JSONDecodeError(cause.msg, cause.doc, cause.pos)
    error.table, error.key, error.__cause__ = name, key, cause
    error._facts = cause, path, noun, name, key
    error._message = (
        f"{path}: cannot decode the {'job' if noun == 'queue' else 'entry'} {key!r:.200} "
        f"of the {noun} {name!r}: {cause}; open it with the formats that wrote it"
    )
    return error
