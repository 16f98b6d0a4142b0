"""What the cache and the tasks share: reading `OPTIONS`, and one handle to a database for all threads."""

from collections.abc import Mapping
from typing import Any

import latchwork
from latchwork.aio._driving import Shared
from latchwork.contrib._settings import Settings


class Opened:
    """A database, and what the backends have opened in it. All of that may be inherited through fork."""

    def __init__(self, database: "latchwork.Database[Any, Any]") -> None:
        self.database, self.shared = database, Shared(database)
        self.shards: tuple[int, list[latchwork.Cache[bytes]]] | None = None
        """The cache's, with the bound that each was last given."""
        self.queues: dict[str, latchwork.Queue[str]] = {}


_DATABASES: dict[tuple[int, int, str], Opened] = {}
"""Django makes a backend for each thread, and under ASGI for each request."""


def read_options(settings: Settings, params: Mapping[str, Any], **defaults: object) -> dict[str, Any]:
    with settings.checking("OPTIONS"):
        given = {str(name).upper(): value for name, value in dict(params.get("OPTIONS", {})).items()}
    defaults["OPEN"] = {}
    for name in given.keys() - defaults.keys():
        raise settings.wrong(f"the option {name}", f"there is no such option; use {', '.join(defaults)}")
    options = defaults | given
    if options["DURABILITY"] not in ("durable", "relaxed"):
        raise settings.wrong("DURABILITY", f'it is {options["DURABILITY"]!r}; use "durable" or "relaxed"')
    return options


def shared_database(
    settings: Settings, location: object, options: Mapping[str, Any], *, is_unpickled: bool
) -> Opened:
    # Each time, since the directory may have been replaced, or opened to all users.
    directory = settings.make_directory("LOCATION", location, is_unpickled=is_unpickled)
    with settings.checking("OPEN"):
        keywords = dict(options["OPEN"], durability=options["DURABILITY"])
    identity = (directory.st_dev, directory.st_ino, repr(keywords))
    if (opened := _DATABASES.get(identity)) is None:
        database = settings.open("LOCATION", location, keywords, "OPEN")
        opened = _DATABASES.setdefault(identity, Opened(database))
    return opened
