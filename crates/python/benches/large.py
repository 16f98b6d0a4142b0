"""Gets of 10 MB values, beside diskcache, which keeps each such value in a file of its own."""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from runs import AuditError, audit
from stores import Connection, Diskcache, Latchwork, Store

KINDS: dict[str, type[Store]] = {Latchwork.name: Latchwork, Diskcache.name: Diskcache}
KEYS = [b"%016x" % index for index in range(4)]
SIZE = 10_000_000
TARGET = 0.7
"""The least speed that latchwork aims for, against diskcache's."""


def compare(directory: Path, seconds: float, repeats: int) -> str:
    """Measures both stores in turns, and returns their table."""
    contents = {key: random.randbytes(SIZE - len(key)) + key for key in KEYS}
    rates: dict[Store, list[float]] = {}
    for kind in KINDS.values():
        path = directory / f"{kind.name}-large"
        path.mkdir()
        store = kind(path, True)
        with store.connect() as connection:
            connection.load(contents)
        audit(store, contents)
        rates[store] = []
    for repeat in range(repeats):
        for store in list(rates)[:: -1 if repeat % 2 else 1]:
            rates[store].append(time_apart(store, seconds))

    ours, theirs = map(statistics.median, rates.values())
    return (
        "| Operations a second | Processes | latchwork | diskcache | Ratio | Target |\n"
        "|---|--:|--:|--:|--:|--:|\n"
        f"| Get of a 10 MB value | 1 | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x | ≥ {TARGET}x |"
    )


def time_apart(store: Store, seconds: float) -> float:
    """Gets a second, in a new interpreter.

    A fork would inherit a heap that loading has grown, which hides the page faults of extra copies.
    """
    command = [sys.executable, __file__, store.name, str(store.path), str(seconds)]
    reader = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if reader.returncode:
        raise AuditError(f"a process that used {store.name} failed")
    return float(reader.stdout)


def time_gets(connection: Connection, seconds: float) -> float:
    """Only the length and the end of each value are verified: all of it would take as long again."""
    began, gets = time.monotonic(), 0
    while gets == 0 or time.monotonic() - began < seconds:
        for key in KEYS:
            [value] = connection.get_each([key])
            if value is None or len(value) != SIZE or not value.endswith(key):
                raise AuditError("a get returned a wrong value")
            del value
        gets += len(KEYS)
    return gets / (time.monotonic() - began)


if __name__ == "__main__":
    with KINDS[sys.argv[1]](Path(sys.argv[2]), True).connect() as opened:
        time_gets(opened, 0)  # Fills the cache.
        print(time_gets(opened, float(sys.argv[3])))
