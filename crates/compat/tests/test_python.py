"""A program written against release 0.1.0, over the whole of its Python surface.

It is frozen: if it fails, a user's program has broken, so mend the package.
"""

import errno
import multiprocessing
import os
import pickle
import re
import shelve
import subprocess
import sys
import threading
from collections.abc import ItemsView, KeysView, MutableMapping, ValuesView
from pathlib import Path

import pytest

import latchwork
from support import PATIENCE, RELEASED_TREE, assert_has_fields, opening_held_up, stalled_writer, until

SAMPLE = {b"a": b"1", b"b1": b"22", b"b2": b"333", b"c": b""}
BASES = {
    "Error": [Exception],
    "ConflictError": [],
    "OutcomeUnknownError": [],
    "ReadOnlyError": [],
    "ForkedError": [],
    "DamagedError": [],
    "WaitTimeoutError": [TimeoutError],
    "ClosedError": [ValueError],
    "InvalidError": [ValueError],
    "LimitError": [ValueError],
    "StorageError": [OSError],
    "NotFoundError": [latchwork.StorageError, FileNotFoundError],
    "AccessError": [latchwork.StorageError, PermissionError],
    "RefusedError": [latchwork.StorageError],
}


@pytest.fixture
def db():
    with latchwork.open("db") as opened:
        opened.put_many(SAMPLE)
        yield opened


@pytest.fixture(params=["database", "table", "transaction"])
def writable(request, db):
    if request.param == "transaction":
        with db.transaction() as transaction:
            yield transaction
    else:
        yield db if request.param == "database" else db.table("main")


def in_child(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(PATIENCE)
    return process.exitcode


def assert_reads_sample(table):
    assert table.name == "main"
    assert (table["a"], table.get(b"b1"), table.get("x"), table.get("x", 5)) == (b"1", b"22", None, 5)
    assert table.get("x", default=6) == 6
    assert table.get_many(["a", "x"]) == [b"1", None]
    assert table.get_many(iter(["x"]), default=0) == [0]
    assert "c" in table and "x" not in table and len(table) == 4 and table
    with pytest.raises(KeyError):
        table["x"]

    pairs = list(SAMPLE.items())
    assert list(table) == list(SAMPLE) and list(reversed(table)) == list(reversed(SAMPLE))
    for name, kind in [("keys", KeysView), ("values", ValuesView), ("items", ItemsView)]:
        view, expected = getattr(table, name)(), list(getattr(SAMPLE, name)())
        assert isinstance(view, kind) and len(view) == 4 and expected[1] in view
        assert list(view) == expected and list(reversed(view)) == expected[::-1]
    assert list(table.range()) == pairs
    assert list(table.range("b", "c")) == list(table.prefix("b")) == pairs[1:3]
    assert list(table.range(start="b2")) == pairs[2:]
    assert list(table.range(stop="b2", reverse=True)) == pairs[1::-1]
    assert list(table.prefix(b"b", reverse=True)) == pairs[2:0:-1]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_released_examples_run_and_type_check(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (RELEASED_TREE / page).read_text(), re.M | re.S)
    assert blocks
    Path("example.py").write_text("\n".join(blocks))
    cache = RELEASED_TREE / "target/mypy"
    mypy = ["-m", "mypy", "--strict", f"--cache-dir={cache}", f"--config-file={RELEASED_TREE}/pyproject.toml"]
    for arguments in [[], mypy]:
        done = subprocess.run([sys.executable, *arguments, "example.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        if page == "README.md" and not arguments:
            assert done.stdout == "b'hello' b'1'\n"


def test_the_names_are_exported():
    classes = ["Database", "Scope", "Snapshot", "Table", "Transaction", "Watcher", "CheckReport", "Stats"]
    assert {*BASES, *classes, "open"} <= set(latchwork.__all__)
    assert re.match(r"\d+\.\d+\.\d+", latchwork.__version__)
    assert (Path(latchwork.__file__).parent / "py.typed").exists()
    for scope in [latchwork.Database, latchwork.Snapshot, latchwork.Transaction]:
        assert all(issubclass(scope, base) for base in [latchwork.Scope, latchwork.Table, MutableMapping])
        assert scope[str, bytes].__origin__ is scope
    assert latchwork.Table[str, int].__args__ == (str, int)


@pytest.mark.parametrize("name", BASES)
def test_an_exception_keeps_its_bases_and_pickles(name):
    kind = getattr(latchwork, name)
    assert all(issubclass(kind, base) for base in [latchwork.Error, *BASES[name]])
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert (type(copy), str(copy), kind.__module__) == (kind, "why", "latchwork")


def test_open_takes_its_keywords(tmp_path):
    db = latchwork.open(
        path=tmp_path / "db",
        keys="text",
        values="json",
        durability="relaxed",
        timeout=30.5,
        read_only=False,
        create=True,
        cache_size=4 << 20,
        max_clients=100,
        region_in_directory=True,
    )
    db["k"] = {"n": [1, None]}
    assert db.sync() is None
    stats = db.stat()
    assert (stats["cache_size"], stats["max_clients"]) == (4 << 20, 100)
    assert Path(stats["region"]).parent == db.path == tmp_path / "db"
    assert isinstance(db, latchwork.Database) and db.closed is False
    assert db.close() is None and db.closed is True

    defaults = {"durability": "durable", "timeout": None, "cache_size": None, "max_clients": None}
    with latchwork.open("db", keys="bytes", values="bytes", create=False, **defaults) as db:
        assert dict(db.items()) == {b"k": b'{"n":[1,null]}'}
    assert db.closed


def test_every_mapping_reads(writable):
    assert_reads_sample(writable)


def test_every_mapping_writes(writable):
    table = writable
    table[bytearray(b"d")] = memoryview(b"4")
    table["é"] = "é"
    assert (table[memoryview(b"d")], table.pop("é".encode())) == (b"4", "é".encode())
    del table["d"]
    for remove in [table.__delitem__, table.pop]:
        with pytest.raises(KeyError):
            remove("d")
    assert (table.pop("d", 1), table.pop("d", default=None)) == (1, None)
    assert table.discard("c") is None and table.discard("c") is None
    assert (table.setdefault("a", "new"), table.setdefault("e", "new")) == (b"1", b"new")
    assert (table.add("n"), table.add("n", 4), table.add("n", amount=-7), table["n"]) == (1, 5, -2, b"-2")
    assert table.compare_and_swap("lock", None, "me") is True
    assert table.compare_and_swap("lock", expected="you", new=None) is False
    assert table.compare_and_swap("lock", expected="me", new=None) is True
    assert (table.popitem(), table.popitem(last=True)) == ((b"a", b"1"), (b"n", b"-2"))
    assert (table.delete_range("b", "b2"), table.delete_range(start=None, stop="c")) == (1, 1)

    table.put_many([("p", "1")])
    table.put_many({"q": "2"})
    table.update({"r": "3"}, s="4")
    table.update(iter([("t", "5")]))
    table.update()
    assert b"".join(table) == b"epqrst" and b"".join(table.values()) == b"new12345"
    assert table.clear() is None and not table
    with pytest.raises(KeyError):
        table.popitem()


def test_tables_and_formats(db):
    table = db.table("t", keys="text", values="json")
    assert isinstance(table, latchwork.Table) and table.name == "t" and db.tables() == ["main"]
    table["é"] = ["é", 1.5, True]
    assert table.setdefault("none") is None
    assert dict(table.items()) == {"none": None, "é": ["é", 1.5, True]}
    assert db.table("t")["é"] == '["é",1.5,true]'.encode()
    assert db.table(table, values="text")["none"] == "null"
    assert db.table(table, keys="bytes").get_many([b"none", b"absent"], 0) == [None, 0]
    assert db.tables() == ["main", "t"]
    assert db.drop_table("t") is True and db.drop_table("t") is False and not table

    shelf = shelve.Shelf(db.table("objects"))
    shelf["primes"] = {2, 3}
    assert shelf["primes"] == {2, 3}
    shelf.close()


def test_transactions_commit_or_roll_back(db):
    other = db.table("other", values="text")
    transaction = db.transaction()
    assert isinstance(transaction, latchwork.Transaction)
    transaction.table(other)["k"] = "v"
    assert transaction.table("other", keys="text", values="text").popitem() == ("k", "v")
    transaction.table("other")["kept"] = "v"
    assert not other and transaction.commit() is None and other["kept"] == "v"

    transaction = db.transaction()
    transaction["lost"] = ""
    assert transaction.rollback() is None
    with pytest.raises(ZeroDivisionError), db.transaction() as transaction:
        transaction["lost"] = ""
        raise ZeroDivisionError
    with pytest.raises(latchwork.ConflictError), db.transaction() as transaction:
        transaction["lost"] = transaction["a"]
        db["a"] = "changed"
    assert "lost" not in db
    with pytest.raises(latchwork.ClosedError):
        transaction["a"]


def test_transact_runs_again_on_a_conflict(db):
    seen = []

    def copy(transaction):
        seen.append(transaction["a"])
        if len(seen) == 1:
            rival = threading.Thread(target=db.__setitem__, args=("a", "changed"))
            rival.start()
            rival.join()
        transaction["copy"] = seen[-1]
        return len(seen)

    assert (db.transact(copy), seen, db["copy"]) == (2, [b"1", b"changed"], b"changed")


def test_a_snapshot_keeps_its_moment(db):
    with db.snapshot() as snapshot:
        db.clear()
        assert isinstance(snapshot, latchwork.Snapshot)
        assert_reads_sample(snapshot)
        assert snapshot.table("main", values="json")["b1"] == 22
        with pytest.raises(latchwork.ReadOnlyError):
            snapshot["k"] = ""
    snapshot = db.snapshot()
    assert snapshot.close() is None
    with pytest.raises(latchwork.ClosedError):
        snapshot["a"]


def test_a_watcher_wakes_for_a_commit(db):
    watcher = db.watch()
    assert isinstance(watcher, latchwork.Watcher) and watcher.wait(timeout=0.01) is False
    for arguments in [[], [None], [PATIENCE]]:
        db.add("n")
        assert watcher.wait(*arguments) is True


def test_handles_pickle_and_cross_a_fork(db):
    with pickle.loads(pickle.dumps(db)) as copy:
        assert copy.path == db.path and copy["a"] == b"1"
    assert pickle.loads(pickle.dumps(db.table("main", keys="text", values="json"))).popitem() == ("a", 1)

    def child():
        db["child"] = "was here"
        with pytest.raises(latchwork.ForkedError):
            snapshot["c"]

    with db.snapshot() as snapshot:
        assert in_child(child) == 0
    assert db["child"] == b"was here"


def test_a_pickle_that_the_release_made_loads(db):
    table = pickle.loads(
        b"clatchwork._pickling\nreopen\np0\n(V%b\np1\n(dp2\nVdurability\np3\nVdurable\np4\nsVtimeout\np5\nNs"
        b"Vread_only\np6\nI00\nsVcache_size\np7\nNsVmax_clients\np8\nNsVregion_in_directory\np9\nI00\ns"
        b"Vmain\np10\nVtext\np11\nVjson\np12\ntp13\nRp14\n." % bytes(db.path)
    )
    assert (table.name, table.popitem()) == ("main", ("a", 1))


def test_backup_and_check(db):
    db.backup("first")
    assert db.backup(destination=Path("second")) is None
    for name in ["first", "second"]:
        with latchwork.open(name, read_only=True) as copy:
            assert_reads_sample(copy)
    report = db.check()
    assert_has_fields(report, pages=int, free_pages=int, entries=int)
    assert report["entries"] == 4 and report["pages"] > report["free_pages"]
    assert {"pages", "free_pages", "entries"} <= latchwork.CheckReport.__required_keys__


def test_stat_has_its_fields(db):
    with db.snapshot():
        db["k"] = ""
        stats = db.stat()
    numbers = """data_bytes log_bytes pages free_pages log_since_checkpoint cache_size cache_used cache_hits
        cache_misses commits conflicts syncs resets checkpoints max_clients"""
    fields = dict.fromkeys(numbers.split(), int)
    fields.update(huge_pages=bool, processes=list, region=str, oldest_snapshot=dict, waits=list, blocked=list)
    assert_has_fields(stats, **fields)
    assert fields.keys() <= latchwork.Stats.__required_keys__
    assert stats["commits"] >= 2 and stats["processes"] == [os.getpid()]
    assert stats["oldest_snapshot"]["pid"] == os.getpid() and stats["oldest_snapshot"]["log_bytes_behind"] > 0
    assert_has_fields(stats["waits"][0], name=str, waits=int, seconds=float)


def test_a_stalled_sync_shows_in_stat_and_leaves_an_outcome_unknown(db):
    writer = threading.Thread(target=db.__setitem__, args=("patient", ""))
    with latchwork.open("db", timeout=0.1) as impatient, stalled_writer("db") as stalled:
        with pytest.raises(latchwork.OutcomeUnknownError):
            impatient["impatient"] = ""
        writer.start()
        [blocked] = until(lambda: [it for it in db.stat()["blocked"] if it["pid"] == os.getpid()])
        assert_has_fields(blocked, pid=int, group=str, holder=int)
        assert blocked["holder"] == stalled.pid
    writer.join()
    assert "patient" in db


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda db: db.put_many({1: "v"}), TypeError),
        (lambda db: db.table("t", values="text").put_many({"k": b"v"}), TypeError),
        (lambda db: db.put_many({"k" * 100_000: "v"}), latchwork.LimitError),
        (lambda db: db.add("c"), latchwork.InvalidError),
        (lambda db: db.table("t", keys="json"), latchwork.InvalidError),
        (lambda db: db.transact(lambda _: db.add("n")), latchwork.InvalidError),
        (lambda db: latchwork.open("db", durability="other"), latchwork.InvalidError),
        (lambda db: latchwork.open("db", read_only=True).add("n"), latchwork.ReadOnlyError),
        (lambda db: latchwork.open("missing", create=False), latchwork.NotFoundError),
        (lambda db: latchwork.open("."), latchwork.RefusedError),
        (lambda db: latchwork.open("db/data/below"), latchwork.StorageError),
        (lambda db: db.close() or db["a"], latchwork.ClosedError),
    ],
)
def test_a_mistake_raises_its_exception(db, mistake, kind):
    with pytest.raises(kind):
        mistake(db)


def test_a_forbidden_directory_raises_access_error():
    def child():
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(latchwork.AccessError) as raised:
            latchwork.open("forbidden/db")
        assert raised.value.errno == errno.EACCES

    os.mkdir("forbidden", 0o500)
    assert in_child(child) == 0


def test_a_held_lock_file_raises_wait_timeout_error():
    latchwork.open("db").close()
    with opening_held_up("db"), pytest.raises(latchwork.WaitTimeoutError):
        latchwork.open("db", timeout=0.05)


def test_damage_raises_damaged_error(db):
    db.backup("copy")
    data = Path("copy/data")
    data.write_bytes(data.read_bytes()[:8192].ljust(data.stat().st_size, b"x"))
    with pytest.raises(latchwork.DamagedError), latchwork.open("copy") as copy:
        copy.check()
