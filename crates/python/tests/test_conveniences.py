"""Durability for a table or a transaction, closing iterators, sizes, pickled copies, and events."""

import logging
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import latchwork
from support import finish, in_child, is_in_files, start_program, until


def test_a_table_or_a_transaction_has_its_own_durability(path):
    def in_block(value):
        with db.transaction(durability="durable") as tx:
            tx["key"] = value

    with latchwork.open(path, durability="relaxed") as db:
        table = db.table("t", durability="durable")
        writes = [
            lambda value: table.set("key", value),
            lambda value: db.table(table, keys="text").put_many({"key": value}),
            lambda value: db.transact(lambda tx: tx.set("key", value), durability="durable"),
            in_block,
        ]
        for number, write in enumerate(writes * 5):
            write(needle := b"needle %d!" % number)
            assert is_in_files(path, needle)
        with pytest.raises(latchwork.InvalidError, match="one commit"):
            db.transaction().table("t", durability="durable")


def test_another_thread_closes_a_watcher_or_an_iterator(db):
    db.update(a="1", b="2")
    watcher, entries = db.watch(), db.range()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(watcher.wait)
        until(waiting.running)
        watcher.close()
        assert isinstance(waiting.exception(), latchwork.ClosedError)
        assert next(entries) and db.stat()["oldest_snapshot"]
        pool.submit(entries.close).result()
    assert db.stat()["oldest_snapshot"] is None
    with pytest.raises(latchwork.ClosedError):
        next(entries)


def test_keys_only_read_no_value_and_reclaim_gives_space_back(db):
    db.put_many((b"%d" % number, bytes(1 << 20)) for number in range(20))
    before = db.stat()
    assert list(db.prefix("1", keys_only=True, reverse=True))[:2] == [b"19", b"18"]
    after = db.stat()
    assert sum(after[count] - before[count] for count in ["cache_hits", "cache_misses"]) < 50
    db.clear()
    db.reclaim()
    assert db.stat()["data_bytes"] < 10 << 20


def test_the_estimate_is_close(db):
    db.put_many((b"%d" % (number * 7919), bytes(100)) for number in range(60_000))
    assert db.estimate_len() == pytest.approx(60_000, rel=0.05)


def test_unpickled_copies_share_an_attachment_and_close_apart(db):
    pickled = pickle.dumps(db.table("t", keys="int")), pickle.dumps(db)

    def count_attachments():
        return db.stat()["processes"].count(os.getpid()) - 1

    def use_copies():
        for number in range(5):
            pickle.loads(pickled[0])[number] = b""
            assert count_attachments() == 1
        one, other = pickle.loads(pickled[1]), pickle.loads(pickled[1])
        one.close()
        other["key"] = "value"
        assert count_attachments() == 1
        other.close()
        assert count_attachments() == 0

    in_child(use_copies)


def test_a_copy_does_not_use_the_attachment_to_a_database_that_has_been_replaced(path):
    def use_copies():
        with latchwork.open(path) as db:
            db["key"], pickled = "old", pickle.dumps(db)
        assert pickle.loads(pickled)["key"] == b"old"
        shutil.rmtree(path)
        latchwork.open(path).close()
        assert "key" not in pickle.loads(pickled)

    in_child(use_copies)


def test_a_claim_ends_with_the_copy_that_made_it(db):
    queue = db.queue("q")
    queue.push("job")
    assert pickle.loads(pickle.dumps(queue)).claim().attempts == 1
    assert queue.claim(timeout=60).attempts == 2


def test_a_process_that_has_only_had_copies_closes_the_database_as_it_exits(path):
    with latchwork.open(path) as db:
        pickled = pickle.dumps(db)
    program = f"import pickle; print(pickle.loads({pickled!r}).stat()['region'], end='')"
    assert not os.path.exists(region := finish(start_program(program, path))[1]) and region


def test_the_librarys_events_reach_logging(db, blocker, caplog):
    caplog.set_level(logging.INFO, "latchwork")
    with ThreadPoolExecutor() as pool:
        write = pool.submit(db.set, "key", "value")
        until(lambda: "long wait" in caplog.text)
        blocker.kill()
        write.result()
    until(lambda: f"pid={blocker.pid}" in caplog.text)
    first = caplog.records[0]
    assert (first.name, first.levelname) == ("latchwork", "WARNING") and str(db.path) in first.message


def test_the_events_of_an_open_are_logged_before_it_returns(path):
    finish(start_program("db = latchwork.open(path); db['k'] = 'v'; os._exit(0)", path))
    program = "import logging; logging.basicConfig(level='INFO'); db = latchwork.open(path); os._exit(0)"
    assert "INFO:latchwork:redoing the log" in finish(start_program(program, path))[2]
