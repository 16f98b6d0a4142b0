import time
from datetime import timedelta

import pytest

import latchwork
from support import in_processes

SOON = 0.01


def test_an_expired_key_is_absent_for_every_call(db):
    for key in "abcde":
        db.set(key, "1", ttl=SOON)
    time.sleep(SOON)
    assert (db.get("a"), "a" in db, len(db), list(db), db.get_many(["a"])) == (None, False, 0, [], [None])
    assert (db.add("a"), db.setdefault("b", "2"), db.pop("c", None)) == (1, b"2", None)
    assert db.compare_and_swap("d", None, "3") and not db.set_ttl("e", 60)
    assert db.ttl("a") is None
    for call in [db.ttl, db.__delitem__, db.value_len]:
        with pytest.raises(KeyError):
            call("e")


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_time_to_live_is_read_changed_and_cleared(db, in_transaction):
    def work(table):
        table.set("key", "value", timedelta(hours=1))
        assert 1800 < table.ttl("key") < 3700
        assert table.set_ttl("key", 600) and table.ttl("key") < 700
        assert table.set_ttl("key", None) and table.ttl("key") is None
        assert (table.add("n", ttl=600), table.add("n", ttl=9000)) == (1, 2)
        table.set("plain", "1", ttl=600)
        table["plain"] = "2"
        table.set("key", "gone", ttl=0)

    db.transact(work) if in_transaction else work(db)
    assert (db.ttl("n") < 600, db.ttl("plain"), "key" in db) == (True, None, False)


@pytest.mark.parametrize("ttl", [-1, float("nan"), float("inf"), 1e12, 10**400, timedelta(seconds=-1)])
def test_a_negative_or_absurd_time_is_refused(db, ttl):
    cache, queue = db.cache("cache"), db.queue("queue")
    for call in [
        lambda: db.set("key", "value", ttl),
        lambda: db.add("key", ttl=ttl),
        lambda: db.set_ttl("key", ttl),
        lambda: cache.set("key", "value", ttl),
        lambda: cache.memoize(ttl),
        lambda: queue.push("job", delay=ttl),
        lambda: queue.claim(0, lease=ttl),
    ]:
        with pytest.raises(latchwork.InvalidError, match="100 years"):
            call()
    with pytest.raises(TypeError, match="seconds or a timedelta, not str"):
        db.set("key", "value", "60")
    assert not db


def test_blind_adds_never_conflict(db):
    def work(_):
        for _ in range(50):
            with db.transaction() as tx:
                assert tx.add_blind("n", 2) is None

    in_processes(4, work)
    db.add_blind("n")
    assert db["n"] == b"401"
