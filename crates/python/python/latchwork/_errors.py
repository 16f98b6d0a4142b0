"""The exceptions. The native module raises them by name."""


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
    """The database is closed, or the transaction or snapshot has ended."""


class InvalidError(Error, ValueError):
    """An argument or a call makes no sense. Nothing was written."""


class LimitError(Error, ValueError):
    """A key, value, transaction or count is past its limit. Nothing was written."""


class ReadOnlyError(Error):
    """A write to a snapshot, or to a database that was opened read-only."""


class ForkedError(Error):
    """A transaction, snapshot, iterator or watcher was used in the child of a fork."""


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
