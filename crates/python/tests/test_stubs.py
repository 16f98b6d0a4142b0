import subprocess
import sys

from support import ROOT

# Strict mypy reports an `ignore` that is not needed, so the refusals are checked too.
PROGRAM = """
import asyncio
import mmap
import os
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import assert_type

import latchwork

def use(table: latchwork.Table[bytes, bytes], data: bytes | bytearray | memoryview | str) -> bytes:
    table[data] = data
    table.put_many([(data, data)])
    table.put_many({b"k": data})
    table.update([(data, data)], k=data)
    assert table.get(data) == table.get(data, None) == table.get_many([data])[0] == table[data]
    assert table.compare_and_swap(data, data, data)
    assert list(table.prefix(data)) and not list(table.range(data, data))
    assert table.delete_range(data, data) == 0
    del table[data]
    table.add(data)
    table.pop(data)
    table.discard(data)
    return table.setdefault(data, data)

with latchwork.open(b"a.db", owner=(os.geteuid(), os.getegid())) as db:
    assert use(db, bytearray(b"a")) == db.transact(lambda tx: use(tx, memoryview(b"a"))) == b"a"
    db.backup(b"b.db")
    for entry in os.scandir(b"."):
        if entry.name.endswith(b".db"):
            latchwork.open(entry).close()
    mixed = db.table("mixed", keys="text")
    mixed["k"] = bytearray(b"v")
    db.table("json", values="json")[memoryview(b"k")] = [1]
    text = db.table("text", keys="text", values="text")
    with suppress(TypeError):
        mixed[bytearray(b"k")] = b"v"  # type: ignore[index]
    with suppress(TypeError):
        text["k"] = memoryview(b"v")  # type: ignore[assignment]
    with suppress(TypeError):
        text["k"] = np.zeros(2)  # type: ignore[assignment]
    with suppress(TypeError):
        db["k"] = np.int64(1)  # type: ignore[assignment]
    with suppress(TypeError):
        db[array("b")] = b"v"  # type: ignore[index]
    db["array"] = array("b", [1, 2])
    db.put_many([("numpy", np.zeros((2, 2)))])
    db.update(mapped=mmap.mmap(-1, 2))
    assert db.get_into("array", bytearray(2)) == db.get_into("array", mmap.mmap(-1, 2)) == 2
    assert db.get_into("numpy", np.empty(4), offset=0) == db.value_len("numpy")
    assert db.get_part("array", 1, size=1).hex() == "02"
    assert (len(mixed), len(text), db["k"]) == (1, 0, b"a")

def name_of(data: bytes) -> Path:
    return Path(data.decode())

async def main() -> None:
    async with latchwork.aio.open("a.db", keys="int", values="text") as db:
        assert_type(await db.get(1), str | None)
        async with db.changes(tables=[db.table("t"), "other"], snapshot=True) as feed:
            assert_type([change async for change in await feed.next()], list[latchwork.Change])
            assert_type(await feed.next(0), latchwork.aio.Commit | None)
        paths = db.table("paths", keys="tuple", values=(Path.as_posix, name_of))
        await paths.set((1, "a"), Path("a"))
        assert_type([path async for path in paths.values()], list[Path])
        assert_type(await db.transact(lambda tx: tx.table(paths).pop((1, "a"))), Path)
        with suppress(AttributeError, TypeError):
            await paths.set((1,), "a")  # type: ignore[arg-type]
        with suppress(TypeError):
            await db.get("1")  # type: ignore[arg-type]

with latchwork.open("a.db") as db:
    queue = db.queue("paths queue", values=(Path.as_posix, name_of))
    queue.push(Path("a"))
    assert_type(queue.claim().value, Path)
    assert_type(list(db.table("n", keys="int", values="json").range(keys_only=True)), list[int])
    assert_type(db.table("n", values="json").get("k"), Any | None)
    with db.changes(tables=[db, "other"], snapshot=True) as changes:
        assert_type(list(changes.next()), list[latchwork.Change])
asyncio.run(main())
"""


def test_the_stubs_take_what_the_code_takes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    mypy = ["-m", "mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache'}"]
    for tool in [mypy, []]:
        command = [sys.executable, *tool, "program.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
