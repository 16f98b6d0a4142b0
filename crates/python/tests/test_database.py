import errno
import gc
import inspect
import json
import os
import pickle
import typing

import pytest

import latchwork
from support import in_child


def test_tables_are_listed_once_written_and_can_be_dropped(db):
    jobs = db.table("jobs")
    assert db.tables() == []
    jobs["a"] = db["a"] = "1"
    assert (db.tables(), jobs.name, db.name) == (["jobs", "main"], "jobs", "main")
    assert (db.drop_table("jobs"), db.drop_table("jobs"), len(jobs), len(db)) == (True, False, 0, 1)


def test_a_backup_holds_the_data_and_never_overwrites(db, tmp_path):
    db["a"] = "1"
    db.backup(tmp_path / "copy")
    with latchwork.open(tmp_path / "copy", read_only=True) as copy:
        assert copy == db
    with pytest.raises(latchwork.RefusedError, match="already exists"):
        db.backup(tmp_path / "copy")


def test_reports_have_the_declared_fields_and_the_settings_in_force(path):
    with latchwork.open(path, cache_size=1 << 20, max_clients=9, region_in_directory=True) as db:
        db["a"] = "1"
        with db.snapshot():
            stats = db.stat()
        assert json.loads(json.dumps(stats)).keys() == typing.get_type_hints(latchwork.Stats).keys()
        assert db.check().keys() == typing.get_type_hints(latchwork.CheckReport).keys()
        assert (stats["cache_size"], stats["max_clients"], stats["commits"]) == (1 << 20, 9, 1)
        assert os.path.dirname(stats["region"]) == str(db.path)
        assert stats["processes"] == [stats["oldest_snapshot"]["pid"]] == [os.getpid()]


def test_damage_is_raised(path):
    with latchwork.open(path) as db:
        db.put_many((f"{n}", f"value {n}" * 10) for n in range(1000))
    (path / "data").write_bytes((path / "data").read_bytes().replace(b"value 900", b"VALUE 900"))
    with latchwork.open(path) as db:
        with pytest.raises(latchwork.DamagedError, match="offset"):
            db.check()
        with pytest.raises(latchwork.DamagedError, match="offset"):
            list(db.items())


def test_close_ends_everything_and_detaches(db):
    db["a"] = "1"
    with latchwork.open(db.path) as other:
        table, entries, snapshot, tx, watcher = (
            db.table("t"),
            iter(db),
            db.snapshot(),
            db.transaction(),
            db.watch(),
        )
        db.close()
        db.close()
        assert (len(other.stat()["processes"]), other.stat()["oldest_snapshot"]) == (1, None)
    uses = [
        db.stat,
        db.sync,
        db.__enter__,
        db.transaction,
        table.clear,
        entries.__next__,
        tx.commit,
        watcher.wait,
    ]
    for use in [
        *uses,
        lambda: db["a"],
        lambda: snapshot["a"],
        lambda: db.table("u"),
        lambda: pickle.dumps(db),
    ]:
        with pytest.raises(latchwork.ClosedError, match="database is closed"):
            use()
    assert "closed" in repr(db)


def test_the_last_reference_keeps_it_open_and_then_closes_it(db):
    table = latchwork.open(db.path).table("t")
    gc.collect()
    table["a"] = "1"
    assert len(db.stat()["processes"]) == 2
    del table
    assert len(db.stat()["processes"]) == 1


def test_abandoned_iterators_and_transactions_are_released(path):
    with latchwork.open(path, max_clients=2) as db:
        db.update(a="1", b="2")
        for _ in range(1000):
            next(iter(db))
            db.transaction()["c"] = "3"
        assert db.stat()["oldest_snapshot"] is None


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda db: db["absent"], KeyError, "absent"),
        (lambda db: db[1], TypeError, "key of this table must be bytes or str, not int"),
        (lambda db: db.update(a=1), TypeError, 'values="json"'),
        (lambda db: db.setdefault("a"), TypeError, "not NoneType"),
        (lambda db: db.table("t", keys="text")[b"a"], TypeError, "must be str, not bytes"),
        (lambda db: db.table("t", values="json").update(a=b""), TypeError, "not JSON serializable"),
        (lambda db: db.get_many("ab"), TypeError, "iterable of keys"),
        (lambda db: db.update([("a", "b", "c")]), ValueError, "length 2"),
        (lambda db: db["\ud800"], UnicodeEncodeError, "surrogates"),
        (lambda db: db["k" * 2001], latchwork.LimitError, "limit is 2,000"),
        (lambda db: db.add("k", 2**63), OverflowError, "too"),
        (lambda db: db.table(5), TypeError, "not int"),
        (lambda db: db.table(""), latchwork.Error, "name"),
        (lambda db: db.table("t", keys="json"), latchwork.InvalidError, "`keys`"),
        (lambda db: db.table("t", values="pickle"), latchwork.InvalidError, "`values`"),
        (lambda db: db.watch().wait(-1), latchwork.InvalidError, "`timeout`"),
        (lambda db: db.snapshot().watch(), latchwork.InvalidError, "sees no commits"),
        (lambda db: pickle.dumps(db.transaction()), TypeError, "pass the database"),
        (lambda db: latchwork.Database(), TypeError, "create|constructor"),
        (lambda db: latchwork.open(db.path, read_only=True).add("k"), latchwork.ReadOnlyError, "read-only"),
        (lambda db: latchwork.open(db.path, durability="fast"), ValueError, "`durability`"),
        (lambda db: latchwork.open(db.path, timeout=float("nan")), ValueError, "`timeout`"),
        (lambda db: latchwork.open(db.path, cache_size=-1), ValueError, "`cache_size`"),
        (lambda db: latchwork.open(db.path, max_clients=0), ValueError, "`max_clients`"),
        (lambda db: latchwork.open(db.path / "data"), OSError, "data"),
        (lambda db: latchwork.open(db.path.parent), latchwork.RefusedError, "director"),
    ],
)
def test_bad_input_is_named(db, use, error, message):
    with pytest.raises(error, match=message):
        use(db)


def test_a_missing_database_is_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match="no such database") as caught:
        latchwork.open(path, create=False)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.errno, path.exists()) == (latchwork.NotFoundError, errno.ENOENT, False)


def test_a_forbidden_directory_is_a_permission_error(path):
    def open_as_nobody():
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(PermissionError) as caught:
            latchwork.open(path / "inside")
        assert isinstance(caught.value, latchwork.Error)

    path.mkdir(mode=0o500)
    in_child(open_as_nobody)


def test_every_public_name_has_a_docstring():
    for public in (getattr(latchwork, name) for name in latchwork.__all__):
        assert public.__doc__, public
        if inspect.isclass(public):
            assert all(member.__doc__ for name, member in vars(public).items() if name[0] != "_"), public
