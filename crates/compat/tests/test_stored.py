"""What the release stored opens whole with today's code, and the two never harm each other.

Each test has the release make its files afresh, so that regions and kills are real.
"""

import random
import re
import shutil
import struct
from pathlib import Path

import pytest

from support import CURRENT, RELEASED, LibraryError, run

PAGE_SIZE = 8176
regions = pytest.mark.parametrize(
    "region", [[], ["region-in-directory"]], ids=["in /dev/shm", "in directory"]
)
both_ways = pytest.mark.parametrize(
    ("first", "second"), [(RELEASED, CURRENT), (CURRENT, RELEASED)], ids=["release first", "today's first"]
)


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def pairs(words):
    return list(zip(words[::2], words[1::2], strict=True))


def contents(driver):
    """Each table's entries, in the order that the database gives them."""
    return {name.decode(): pairs(driver.db_scan(name)) for name in driver.db_tables()}


def in_order(oracle):
    return {name: sorted(entries.items()) for name, entries in oracle.items()}


def commit(driver, oracle, table, changes):
    """Commits `changes`, in which `None` deletes, and then makes them in the oracle."""
    stage(driver, table, changes)
    driver.db_commit()
    merged = oracle.get(table, {}) | changes
    oracle[table] = {key: value for key, value in merged.items() if value is not None}


def stage(driver, table, changes):
    driver.db_begin()
    for key, value in changes.items():
        if value is None:
            driver.db_delete(table, key)
        else:
            driver.db_put(table, key, value)


def rows(numbers, size, seed=""):
    return {b"key %05d" % number: noise(f"{seed}{number}", size) for number in numbers}


def fill(driver):
    """Has the release use each kind of page and cell, on both sides of a checkpoint."""
    oracle = {"empty": {}}
    driver.db_create("empty")
    commit(driver, oracle, "rows", rows(range(3000), 300))
    commit(driver, oracle, "dropped", rows(range(300), 300))
    commit(driver, oracle, "edges é", {b"": b"", b"\0\xff": b"\n\\", b"\xff" * 2000: b"longest key"})
    commit(driver, oracle, "sizes", {b"%d" % size: noise(size, size) for size in [2000, 2040, 8168, 300_000]})
    # Its old versions and deletion markers reach the data file.
    driver.db_snapshot()
    commit(driver, oracle, "rows", dict.fromkeys(rows(range(500, 1500), 0)) | rows(range(50), 20, "again"))
    driver.internal_checkpoint()

    driver.db_drop("dropped")
    del oracle["dropped"]
    commit(driver, oracle, "rows", rows(range(2900, 3200), 500, "late"))
    commit(driver, oracle, "sizes", {b"8168": None, b"2000": noise("grown", 20_000)})
    driver.db_count("counters", "n", 3)
    oracle["counters"] = {b"n": b"3"}
    driver.db_sync()
    return oracle


def assert_whole_and_writable(start, path, oracle, *flags):
    """Today's code finds `oracle` at `path`, and its own writes there survive a kill and a close."""
    driver = start(CURRENT)
    driver.db_open(path, "existing", *flags)
    assert contents(driver) == in_order(oracle) and driver.db_check() == []

    commit(
        driver, oracle, "rows", dict.fromkeys(rows(range(0, 3000, 3), 0)) | rows(range(400, 700), 700, "new")
    )
    commit(driver, oracle, "sizes", {b"300000": None, b"2040": noise("new", 50_000)})
    commit(driver, oracle, "new", {b"k": b"v"})
    driver.db_reclaim()
    driver.kill()
    for _ in ["after the kill", "after a close"]:
        driver = start(CURRENT)
        driver.db_open(path, "existing", *flags)
        assert contents(driver) == in_order(oracle) and driver.db_check() == []
        driver.db_close()


def without_region(path):
    """A copy of the files, as a reboot would leave them."""
    shutil.copytree(path, f"{path}-rebooted", ignore=shutil.ignore_patterns("*.region?"))
    return f"{path}-rebooted"


def files(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir() if ".lock" not in file.name}


@pytest.fixture
def old(start):
    return start(RELEASED)


def test_a_closed_database(start, old):
    old.db_open("db")
    oracle = fill(old)
    old.db_close()
    assert_whole_and_writable(start, "db", oracle)


def test_a_database_with_holes(start, old):
    old.db_open("db")
    oracle = fill(old)
    old.db_put("rows", "large", bytes(2 << 20))
    old.db_close()
    old.db_open("db")
    old.db_delete("rows", "large")
    old.db_reclaim()
    old.db_close()
    assert_whole_and_writable(start, "db", oracle, "small-cache")


def test_reading_leaves_a_database_as_the_release_had_it(start, old):
    old.db_open("db")
    oracle = fill(old)
    old.db_close()
    reader = start(CURRENT)
    reader.db_open("db", "read-only")
    assert contents(reader) == in_order(oracle)
    reader.db_close()
    old.db_open("db")
    assert contents(old) == in_order(oracle) and old.db_check() == []


@regions
@pytest.mark.parametrize("first_open", ["to write", "to read"])
def test_relaxed_commits_that_only_the_region_holds_are_salvaged(start, old, region, first_open):
    old.db_open("db", "relaxed", "no-threads", *region)
    oracle = fill(old)
    synced = in_order(oracle)
    commit(old, oracle, "rows", rows(range(10), 100, "unsynced") | {b"key 00020": None})
    commit(old, oracle, "only in the ring", {b"k": noise("ring", 20_000)})
    left = Path(old.db_region()[0].decode())
    old.kill()
    assert left.exists() and left.parent == Path("db" if region else "/dev/shm").resolve()

    # The files alone lack those commits, and are sound without them.
    assert_whole_and_writable(start, without_region("db"), {name: dict(it) for name, it in synced.items()})
    if first_open == "to read":
        reader = start(CURRENT)
        reader.db_open("db", "read-only")
        assert contents(reader) == in_order(oracle)
        reader.db_close()
    assert_whole_and_writable(start, "db", oracle)
    assert not left.exists()


@regions
@pytest.mark.parametrize(
    ("point", "passes", "counts"),
    [("large.step", 1, False), ("large.step", 150, False), ("large.ended", 0, True)],
)
def test_a_kill_in_a_large_commit_leaves_all_of_it_or_none(start, old, region, point, passes, counts):
    # With so small a cache, pages of the unfinished commit reach the data file.
    old.db_open("db", "no-threads", "small-cache", *region)
    oracle = fill(old)
    changes = rows(range(3000), 600, "large")
    stage(old, "rows", changes)
    old.internal_kill_at(point, passes)
    old.die_in("db_commit")
    if counts:
        oracle["rows"] |= changes
    else:
        assert_whole_and_writable(start, without_region("db"), dict(oracle))
    assert_whole_and_writable(start, "db", oracle)


@pytest.mark.parametrize("point", ["pool.copied", "pool.writing", "checkpoint.header_written"])
def test_a_kill_in_a_checkpoint(start, old, point):
    old.db_open("db", "no-threads")
    oracle = fill(old)
    old.internal_kill_at(point, 0)
    old.die_in("internal_checkpoint")
    assert_whole_and_writable(start, "db", oracle)


def test_a_kill_that_tears_a_record_in_the_ring(start, old):
    old.db_open("db", "relaxed", "no-threads")
    oracle = fill(old)
    commit(old, oracle, "rows", {b"acknowledged": b""})
    old.internal_kill_at("log.copying", 0)
    old.die_in("db_put", "rows", "torn", "value")
    assert_whole_and_writable(start, "db", oracle)


def test_a_backup(start, old):
    old.db_open("db")
    oracle = fill(old)
    old.db_backup("copy")
    old.db_close()
    assert_whole_and_writable(start, "copy", oracle)


@pytest.mark.parametrize(("count", "size"), [(30_000, 100), (1500, 3000)])
def test_a_backup_of_its_database_has_todays_density(start, old, count, size):
    oracle, numbers = {}, random.Random(0).sample(range(count), count)
    old.db_open("db", "relaxed")
    for first in range(0, count, 100):
        commit(old, oracle, "rows", rows(numbers[first : first + 100], size))
    old.db_close()
    run("backup", "db", "copy")
    raw = sum(len(key) + len(value) for key, value in oracle["rows"].items())
    before, after = (Path(path, "data").stat().st_blocks * 512 / raw for path in ["db", "copy"])
    assert before > 1.5 and after < 1.3
    assert_whole_and_writable(start, "copy", oracle)


@pytest.mark.parametrize("flags", [[], ["--printable"]])
def test_a_dump(start, old, flags):
    old.db_open("db")
    oracle = fill(old)
    old.db_close()
    dump = run("dump", "db", *flags, build=RELEASED).stdout
    run("restore", "restored", "-", stdin=dump)
    assert run("dump", "db", *flags).stdout == dump
    assert_whole_and_writable(start, "restored", oracle)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def use_feature(data, mask_offset):
    """Writes the header as a later release would: version 2, and a bit in one of the masks."""
    with open(data, "r+b") as file:
        sector = bytearray(file.read(512))
        struct.pack_into("<II", sector, 16, 2, 0)
        struct.pack_into("<Q", sector, mask_offset, 1 << 63)
        struct.pack_into("<I", sector, 20, crc32c(sector))
        file.seek(0)
        file.write(sector)


@pytest.mark.parametrize("mask_offset", [456, 464], ids=["to read", "to write"])
@pytest.mark.parametrize("flags", [[], ["read-only"]])
def test_the_release_refuses_a_database_that_uses_a_later_feature(start, old, mask_offset, flags):
    old.db_open("db")
    fill(old)
    old.db_close()
    new = start(CURRENT)
    use_feature("db/data", mask_offset)
    before = files("db")
    with pytest.raises(LibraryError, match="uses features"):
        new.db_open("db")
    with pytest.raises(LibraryError, match=r"format version 2.*upgrade") as refusal:
        old.db_open("db", *flags)
    assert refusal.value.variant == "Refused" and files("db") == before


def append(driver, records):
    return [(driver.log_append(record)[0], record) for record in records]


@pytest.mark.parametrize("ending", ["closed", "killed", "killed in a long record"])
def test_a_log(start, old, ending):
    old.log_open("log")
    records = append(old, [noise(size, size) for size in [9000, 70_000, 0, 1, 200_000, 5000]])[2:]
    old.log_sync()
    old.log_drop_before(records[0][0])
    records += append(old, [b"unsynced"])
    if ending == "closed":
        old.log_close()
    elif ending == "killed":
        old.kill()
        assert not any(b"unsynced" in data for data in files("log").values())
    else:
        old.internal_kill_at("log.in_chain", 1)
        old.die_in("log_append", bytes(200_000))

    new = start(CURRENT)
    for more in [[b"new", noise("new", 100_000)], []]:
        new.log_open("log")
        assert pairs(new.log_read()) == records
        records += append(new, more)
        new.log_close()


@pytest.mark.parametrize("ending", ["closed", "killed", "killed in a flush"])
def test_a_pool(start, old, ending):
    pages = [noise(number, PAGE_SIZE) for number in range(100)]
    old.pool_open("pages")
    for page in pages:
        old.pool_append(page)
    old.pool_flush()
    if ending == "closed":
        old.pool_close()
    elif ending == "killed":
        old.kill()
    else:
        # The batch is whole in the double-write file, and only there.
        pages[3] = noise("copied", PAGE_SIZE)
        old.pool_write(3, pages[3])
        old.internal_kill_at("pool.copied", 0)
        old.die_in("pool_flush")
        with open("pages", "r+b") as file:
            file.seek(4 * 8192 + 4096)
            file.write(b"torn")

    new = start(CURRENT)
    new.pool_open("pages")
    assert new.pool_read() == pages
    pages = [noise("first", PAGE_SIZE), *pages[1:], noise("last", PAGE_SIZE)]
    new.pool_write(0, pages[0])
    new.pool_append(pages[-1])
    new.pool_close()
    new.pool_open("pages")
    assert new.pool_read() == pages


@pytest.mark.parametrize("ending", ["closed", "killed while writing"])
def test_a_latch_file(start, old, ending):
    old.latch_open("latches")
    old.latch_count(0, 5)
    old.latch_count(3, 7)
    if ending == "closed":
        old.latch_close()
    else:
        old.latch_hold(3)
        old.kill()

    new = start(CURRENT)
    new.latch_open("latches")
    assert new.latch_read() == [b"5", b"0", b"0", b"7" if ending == "closed" else b"7 poisoned"]
    new.latch_count(3, 1)
    new.latch_close()
    new.latch_open("latches")
    assert new.latch_read() == [b"5", b"0", b"0", b"8"]


def joins(open_it, path, *flags):
    """Whether a process may join one of the other build. A refusal must name the path and the cause."""
    path = Path(path).resolve()
    try:
        open_it(path, *flags)
    except LibraryError as error:
        assert error.variant == "Refused" and str(path) in error.message
        assert re.search("version|release|layout|feature", error.message.replace(str(path), ""))
        return False
    return True


def at_once(drivers, *request):
    for driver in drivers:
        driver.send(*request)
    for driver in drivers:
        driver.receive()


@regions
@both_ways
def test_two_builds_share_a_live_database_or_one_is_refused(start, first, second, region):
    host, guest, oracle = start(first), start(second), {}
    host.db_open("db", "relaxed", "small-cache", *region)
    commit(host, oracle, "rows", rows(range(1000), 300))
    writers = [host, guest] if joins(guest.db_open, "db", "relaxed", *region) else [host]

    at_once(writers, "db_count", "counters", "n", 5000)
    oracle["counters"] = {b"n": b"%d" % (5000 * len(writers))}
    for number, writer in enumerate(writers):
        commit(writer, oracle, "rows", rows(range(500, 2500), 500, number))
        assert all(contents(reader) == in_order(oracle) for reader in writers)
    if guest in writers:
        host.db_begin()
        host.db_snapshot()
        host.kill()
        commit(guest, oracle, "rows", rows(range(10), 10, "survivor"))
        assert contents(guest) == in_order(oracle) and guest.db_check() == []
    writers[-1].kill()
    assert_whole_and_writable(start, "db", oracle)


@both_ways
def test_two_builds_share_a_live_log_or_one_is_refused(start, first, second):
    host, guest = start(first), start(second)
    host.log_open("log")
    records = append(host, [b"before"])
    writers = [host, guest] if joins(guest.log_open, "log") else [host]
    for number, writer in enumerate(writers * 10):
        records += append(writer, [noise(number, 3000 * number)])
    for writer in writers:
        writer.log_sync()
        assert pairs(writer.log_read()) == records
        writer.log_close()


@both_ways
def test_two_builds_share_a_live_pool_or_one_is_refused(start, first, second):
    host, guest, pages = start(first), start(second), []
    host.pool_open("pages")
    writers = [host, guest] if joins(guest.pool_open, "pages") else [host]
    for number, writer in enumerate(writers * 50):
        pages.append(noise(number, PAGE_SIZE))
        writer.pool_append(pages[-1])
    for writer in writers:
        assert writer.pool_read() == pages
        writer.pool_close()


@both_ways
def test_two_builds_share_a_live_latch_file_or_one_is_refused(start, first, second):
    host, guest = start(first), start(second)
    host.latch_open("latches")
    writers = [host, guest] if joins(guest.latch_open, "latches") else [host]
    at_once(writers, "latch_count", 1, 100_000)
    for writer in writers:
        assert writer.latch_read() == [b"0", b"%d" % (100_000 * len(writers)), b"0", b"0"]
