from concurrent.futures import ThreadPoolExecutor

import pytest

import latchwork
from support import in_processes


def test_a_block_commits_over_several_tables(db):
    jobs = db.table("jobs", keys="text", values="json")
    with db.transaction() as tx:
        tx["a"] = "1"
        tx.table(jobs)["j"] = [1]
        assert (tx["a"], tx.table("jobs")["j"], len(db), len(jobs)) == (b"1", b"[1]", 0, 0)
    assert (db["a"], jobs["j"]) == (b"1", [1])
    with pytest.raises(latchwork.ClosedError, match="has ended"):
        tx["b"] = "2"


def test_a_block_rolls_back_on_an_exception_or_on_request(db):
    with pytest.raises(ZeroDivisionError), db.transaction() as tx:
        tx["a"] = "1"
        raise ZeroDivisionError
    with db.transaction() as tx:
        tx["a"] = "1"
        tx.rollback()
    assert not db


@pytest.mark.parametrize("read", [lambda tx: tx.get("a"), lambda tx: list(tx.prefix("a")), len])
def test_a_changed_read_conflicts(db, read):
    with pytest.raises(latchwork.ConflictError), db.transaction() as tx:
        read(tx)
        db["a"] = "theirs"
        tx["b"] = "ours"
    assert "b" not in db


def test_writes_lost_to_a_close_are_reported(db):
    with pytest.raises(latchwork.ClosedError), db.transaction() as tx:
        tx["a"] = "1"
        db.close()


def test_a_table_of_another_database_is_refused(db, tmp_path):
    with latchwork.open(tmp_path / "other") as other, latchwork.open(db.path) as same, db.transaction() as tx:
        tx.table(same.table("t", values="json"))["a"] = 1
        with pytest.raises(latchwork.InvalidError, match="belongs to"):
            tx.table(other.table("t"))
    assert db.table("t")["a"] == b"1"


def test_transact_runs_again_after_a_conflict(db):
    seen = []

    def copy(tx):
        seen.append(tx.get("a"))
        if len(seen) < 6:
            with ThreadPoolExecutor() as pool:
                pool.submit(db.add, "a").result()
        tx["b"] = seen[-1] or ""
        return tx

    kept = db.transact(copy)
    assert (seen, db["b"]) == ([None, b"1", b"2", b"3", b"4", b"5"], b"5")
    with pytest.raises(latchwork.ClosedError):
        kept["c"] = "late"


@pytest.mark.parametrize(
    ("misstep", "error", "message"),
    [
        (lambda db, tx: 1 / 0, ZeroDivisionError, "division"),
        (lambda db, tx: db.add("n"), latchwork.InvalidError, "write through the transaction"),
        (lambda db, tx: tx.commit(), latchwork.InvalidError, "return to commit"),
        (lambda db, tx: (key for key in ()), TypeError, "returned a generator"),
        (lambda db, tx: db.close(), latchwork.ClosedError, "closed"),
    ],
)
def test_transact_writes_nothing_when_its_function_fails(db, misstep, error, message):
    def work(tx):
        tx["a"] = "1"
        return misstep(db, tx)

    with pytest.raises(error, match=message):
        db.transact(work)
    with latchwork.open(db.path) as again:
        assert not again


def test_a_snapshot_keeps_its_moment_and_refuses_writes(db):
    jobs = db.table("jobs", values="text")
    db["a"] = jobs["j"] = "old"
    with db.snapshot() as snapshot:
        db["a"] = jobs["j"] = db["b"] = "new"
        assert (snapshot == {b"a": b"old"}, snapshot.table(jobs).get_many(["j"])) == (True, ["old"])
        for write in [
            snapshot.clear,
            snapshot.popitem,
            lambda: snapshot.add("n"),
            lambda: snapshot.update(a=""),
        ]:
            with pytest.raises(latchwork.ReadOnlyError):
                write()
    assert db.stat()["oldest_snapshot"] is None
    with pytest.raises(latchwork.ClosedError):
        snapshot["a"]


def test_transfers_between_processes_keep_the_total(db):
    accounts = db.table("accounts", keys="text", values="json")
    accounts.update(a=100, b=100, c=100)

    def transfer(index):
        def move(tx):
            ours = tx.table(accounts)
            ours["abc"[index % 3]] -= 1
            ours["abc"[(index + 1) % 3]] += 1
            tx.add("moves")

        totals = set()
        for _ in range(50):
            db.transact(move)
            totals |= {sum(accounts.values()), sum(accounts.get_many(["a", "b", "c"]))}
        return totals

    assert in_processes(6, transfer) == [{300}] * 6
    assert (accounts, db["moves"]) == ({"a": 100, "b": 100, "c": 100}, b"300")
