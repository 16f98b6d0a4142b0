"""Large values, parts of values, and the buffer protocol."""

import ctypes
import mmap
import random
import sys
import threading
import time
from array import array
from contextlib import contextmanager

import numpy as np
import pytest

import latchwork
from support import FORK, PATIENCE, join

# On each side of where a read changes its way.
SIZES = [0, 1, 100, 5000, 16384, 16385, 65535, 65536, 65537, 262145, 3_000_001]
DTYPES = ["u1", "?", ">i4", "f2", "f8", "c16", "S3", "U2", "M8[s]", "m8[ns]", [("Oh", "i2"), ("O", "f4")]]
WITH_OBJECTS = ["O", [("a", "i8"), ("b", "O")], [("a", "M8[s]"), ("b", "O")], np.dtypes.StringDType()]


def data(size):
    return random.Random(size).randbytes(size)


@pytest.fixture(params=["live", "snapshot", "transaction", "own writes", "read-only"])
def holding(request, db):
    """Gives a table with these items, as each kind of reader sees it."""

    @contextmanager
    def holding(items):
        table = db.table("other")
        if request.param != "own writes":
            table.update(items)
        if request.param == "live":
            yield table
        elif request.param == "read-only":
            with latchwork.open(db.path, read_only=True) as reader:
                yield reader.table("other")
        else:
            with db.snapshot() if request.param == "snapshot" else db.transaction() as scope:
                if request.param == "own writes":
                    scope.table(table).update(items)
                table.update(dict.fromkeys(items, b"later"))
                yield scope.table(table)

    return holding


def test_values_of_every_size_read_whole(holding):
    items = {str(size): data(size) for size in SIZES}
    with holding(items) as table:
        for key, value in items.items():
            assert type(table[key]) is bytes
            assert table[key] == table.get(key) == table.get_part(key) == value
            assert hash(table[key]) == hash(value)
            assert table.value_len(key) == len(value)
            for spare in [b"", b"spare"]:
                buffer = bytearray(len(value)) + spare
                assert table.get_into(key, buffer) == len(value)
                assert buffer == value + spare


def test_a_part_is_a_slice(holding):
    items = {str(size): data(size) for size in SIZES}
    with holding(items) as table:
        for key, value in items.items():
            for offset in [0, 1, len(value) // 2, len(value), len(value) + 1, 2**63 - 1]:
                assert table.get_part(key, offset) == table.get_part(key, offset, 2**62) == value[offset:]
                for size in [0, 1, 16384, 16385, 300_000]:
                    part, buffer = value[offset : offset + size], bytearray(b"." * size)
                    assert table.get_part(key, offset=offset, size=size) == part
                    assert table.get_into(key, buffer, offset=offset) == len(part)
                    assert buffer == part.ljust(size, b".")


def test_a_missing_key_or_a_short_buffer_leaves_the_buffer_alone(holding):
    with holding({"short": data(10), "long": data(100_000)}) as table:
        buffer = bytearray(9)
        for read in [
            table.value_len,
            table.get_part,
            lambda key: table.get_part(key, 0, 0),
            lambda key: table.get_into(key, buffer),
            lambda key: table.get_into(key, buffer, offset=0),
        ]:
            with pytest.raises(KeyError, match="absent"):
                read("absent")
        for key, size in [("short", 10), ("long", 100_000)]:
            with pytest.raises(latchwork.InvalidError, match=f"is {size} bytes, and the buffer only 9; pass"):
                table.get_into(key, buffer)
        assert buffer == bytes(9)
        buffer.clear()  # It is no longer exported.


def test_other_formats_give_their_stored_bytes(db):
    text, typed = db.table("text", values="text"), db.table("json", values="json")
    text["k"] = typed["k"] = long = "é" * 100_000
    assert text["k"] == typed["k"] == long
    assert (text.value_len("k"), text.get_part("k", 1, 2)) == (200_000, b"\xa9\xc3")
    assert typed.get_part("k", 0, 1) == b'"'
    for table in [text, typed]:
        with pytest.raises(TypeError):
            table["k"] = np.zeros(2)


@pytest.mark.parametrize(
    "read",
    [
        lambda tx: tx["k"],
        lambda tx: tx.value_len("k"),
        lambda tx: tx.get_part("k", 5, 1),
        lambda tx: tx.get_into("k", bytearray(100_000)),
    ],
)
def test_each_read_counts_towards_a_conflict(db, read):
    db["k"] = data(100_000)
    with pytest.raises(latchwork.ConflictError), db.transaction() as tx:
        read(tx)
        db["k"] = tx["other"] = "changed"


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (7, TypeError, "int, which is not a buffer; pass"),
        (bytes(8), TypeError, "bytes, which is read-only; pass"),
        (np.frombuffer(bytes(8)), TypeError, "read-only"),
        (np.int64(1), TypeError, "read-only"),
        (mmap.mmap(-1, 8, access=mmap.ACCESS_READ), TypeError, "read-only"),
        (memoryview(bytearray(16))[::2], latchwork.InvalidError, "not contiguous; read into"),
        (np.zeros((4, 4))[:, 1], latchwork.InvalidError, "not contiguous"),
        (np.zeros(4)[::-1], latchwork.InvalidError, "not contiguous"),
        (memoryview(np.empty(2, "O")), TypeError, "holds Python objects"),
        ((ctypes.py_object * 2)(), TypeError, "holds Python objects"),
        *[(np.empty(2, dtype), TypeError, "holds Python objects") for dtype in WITH_OBJECTS],
    ],
)
def test_an_unfit_buffer_is_refused(db, buffer, error, message):
    db["k"] = data(8)
    with pytest.raises(error, match=message):
        db.get_into("k", buffer)


def test_negative_numbers_are_refused(db):
    db["k"] = "value"
    with pytest.raises(latchwork.InvalidError, match="`offset` is -1; count"):
        db.get_part("k", -1)
    with pytest.raises(latchwork.InvalidError, match="`offset` is -1; count"):
        db.get_into("k", bytearray(5), offset=-1)
    with pytest.raises(latchwork.InvalidError, match="`size` is -1; use"):
        db.get_part("k", 0, -1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_come_back_in_any_shape_and_order(db, dtype):
    for shape in [(), (0,), (2, 0), (7,), (3, 4, 5), (300, 301)]:
        stored = data(np.empty(shape, dtype).nbytes)
        original = np.frombuffer(stored, dtype).reshape(shape)
        for order in "CF":
            db["k"] = original.copy(order)
            assert db["k"] == stored
            out = np.zeros(shape, dtype, order)
            assert db.get_into("k", out) == len(stored)
            assert out.tobytes() == stored
        if shape:
            db["k"] = original[::-2]
            assert db["k"] == original[::-2].tobytes()


def test_the_rest_of_a_fortran_array_is_kept(db):
    db["k"] = bytes([1, 2, 3])
    out = np.full((2, 2), 0x0909, "<u2", "F")
    assert db.get_into("k", out) == 3
    assert out.tolist() == [[0x0201, 0x0903], [0x0909, 0x0909]]


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int32), ("y", ctypes.c_int32))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(8),
        lambda: array("i", [0, 0]),
        lambda: mmap.mmap(-1, 8),
        lambda: memoryview(bytearray(12))[2:10].cast("h", (2, 2)),
        (ctypes.c_int16 * 4),
        Point,
    ],
)
def test_every_write_takes_a_buffer(db, make):
    buffer = make()
    db["source"] = value = data(8)
    assert db.get_into("source", buffer) == 8
    db["set"] = buffer
    db.put_many([("many", buffer)])
    db.update(update=buffer)
    assert db.setdefault("default", buffer) == value
    assert db.compare_and_swap("source", buffer, buffer)
    with db.transaction() as tx:
        tx["tx"] = buffer
        memoryview(buffer).cast("B")[0] ^= 1
    assert list(db.values()) == [value] * 6


def test_any_memoryview_is_a_value(db):
    whole = memoryview(data(1000))
    scalar, objects = memoryview(np.int64(1)), memoryview(np.empty(2, "O"))
    for view in [whole, whole[10:20], whole[1000:], whole[::-1], whole[8:].cast("q"), scalar, objects]:
        db["k"] = view
        db.update(batch=view)
        assert db["k"] == db["batch"] == view.tobytes()
    whole.release()
    with pytest.raises(ValueError, match="released"):
        db["k"] = whole


def test_numbers_and_objects_are_not_values(db):
    for value in [1, 1.5, True, None, [1]]:
        with pytest.raises(TypeError, match="must be bytes or str"):
            db["k"] = value
    for value in [np.int64(1), np.uint8(1), np.float64(1), np.True_, np.datetime64(1, "s")]:
        with pytest.raises(TypeError, match="is a NumPy scalar; store"):
            db["k"] = value
    for dtype in WITH_OBJECTS:
        with pytest.raises(TypeError, match="holds Python objects; convert"):
            db["k"] = np.empty(2, dtype)
    assert not db


def test_numpy_strings_are_still_strings_and_an_array_is_still_many_keys(db):
    db.update(a=np.str_("é"), b=np.bytes_(b"x"))
    assert db.get_many(np.array([b"a", b"b"])) == ["é".encode(), b"x"]


def test_a_huge_buffer_is_refused_before_it_is_copied(db):
    with pytest.raises(latchwork.LimitError, match="the limit is"):
        db["k"] = np.broadcast_to(np.uint8(0), 2**50)


if sys.version_info >= (3, 12):

    def test_a_buffer_written_in_python_is_released(db):
        class Exporter:
            memory, exports = bytearray(b"abc"), 0

            def __buffer__(self, flags):
                self.exports += 1
                return memoryview(self.memory)

            def __release_buffer__(self, view):
                self.exports -= 1

        db["k"] = exporter = Exporter()
        assert (db.get_into("k", exporter, offset=1), exporter.memory, exporter.exports) == (2, b"bcc", 0)


# Each value is one byte over and over, which tells its length.
RACING = {bytes([n + 1]): size for n, size in enumerate([70_000, 900_000, 10, 300_000, 65_536, 500_000])}


def write_until(is_done, table):
    values, choose = [None, *(byte * size for byte, size in RACING.items())], random.Random(0).choice
    while not is_done():
        if value := choose(values):
            table["k"] = value
        else:
            table.discard("k")


def read_each_length_often(table):
    buffer, seen, deadline = bytearray(max(RACING.values())), set(), time.monotonic() + PATIENCE
    reads = [lambda: table["k"], lambda: table.get_part("k"), lambda: buffer[: table.get_into("k", buffer)]]
    changes, last = 0, None
    while changes < 300 or len(seen) < len(RACING):
        assert time.monotonic() < deadline, "the writer is stuck"
        for read in reads:
            try:
                value = bytes(read())
            except KeyError:
                continue
            byte = value[:1]
            is_whole = value == byte * RACING[byte]
            assert is_whole
            seen.add(byte)
            changes, last = changes + (byte != last), byte


def test_a_reader_gets_whole_values_while_a_process_changes_their_length(path):
    with latchwork.open(path, durability="relaxed") as db:
        stop = FORK.Event()
        writer = FORK.Process(target=write_until, args=(stop.is_set, db))
        writer.start()
        try:
            read_each_length_often(db)
        finally:
            stop.set()
            join(writer)


def test_a_reader_gets_whole_values_while_a_thread_writes_its_transaction(db):
    with db.transaction() as tx:
        stop = threading.Event()
        # Without the pause, the reader would run only after a write that is long enough to release the GIL.
        writer = threading.Thread(target=write_until, args=(lambda: stop.wait(0.0005), tx))
        writer.start()
        try:
            read_each_length_often(tx)
        finally:
            stop.set()
            writer.join()
