"""What the adapters share: opening the database that a setting names, and reporting a wrong setting."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import latchwork

ENDLESS_LEASE = timedelta(days=3650)
"""A dead worker's task returns at once without a lease, and a slow worker's must not run twice."""
ONE_DAY = 24 * 60 * 60


@dataclass(frozen=True)
class Settings:
    """The settings of the adapter `owner`, whose framework reports a wrong one as `error`."""

    owner: str
    error: type[Exception]

    def wrong(self, setting: str, reason: object) -> Exception:
        return self.error(f"{self.owner}: {setting} is wrong: {reason}")

    @contextmanager
    def checking(self, setting: str) -> Iterator[None]:
        try:
            yield
        except latchwork.WaitTimeoutError:
            raise
        except (OSError, OverflowError, TypeError, ValueError) as error:
            raise self.wrong(setting, error) from error

    def check_time(self, setting: str, time: object) -> None:
        """For a time that is not used until much later."""
        seconds = time.total_seconds() if isinstance(time, timedelta) else time
        if not (isinstance(seconds, int | float) and 0 < seconds <= ENDLESS_LEASE.total_seconds()):
            raise self.wrong(setting, f"it is {time!r}; give seconds, above 0 and up to ten years")

    def make_directory(self, setting: str, path: Any, *, is_unpickled: bool) -> os.stat_result:
        """A new one is private to this user, and the database's files take its mode."""
        if not path:
            raise self.wrong(setting, "it is missing; give a directory for the database")
        with self.checking(setting):
            try:
                directory = os.stat(os.fspath(path))
            except FileNotFoundError:
                os.makedirs(path, mode=0o700, exist_ok=True)
                directory = os.stat(path)
        if not stat.S_ISDIR(directory.st_mode):
            raise self.wrong(setting, f"{path} is a file; give a directory for the database")
        if is_unpickled and directory.st_mode & stat.S_IWOTH:
            raise self.wrong(
                setting,
                f"every user may write {path}, and could run code in this process through pickle; "
                "run `chmod o-w` on it, or give a new directory",
            )
        return directory

    def open(
        self, setting: str, path: Any, options: Mapping[str, Any], options_setting: str | None = None
    ) -> "latchwork.Database[Any, Any]":
        """`options` are keywords of `latchwork.open`, and each a setting unless one holds them all."""
        try:
            database: latchwork.Database[Any, Any] = latchwork.open(path, **options)
        except latchwork.StorageError as error:
            raise self.wrong(setting, error) from error
        except (OverflowError, TypeError, ValueError) as error:
            raise self.wrong(options_setting or f"one of {dict(options)}", error) from error
        return database
