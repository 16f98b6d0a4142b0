import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import latchwork
from support import PATIENCE, finish, in_child, start_program, until, until_blocked


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def test_other_threads_run_while_one_waits_for_a_process(db, blocker, pool):
    put = pool.submit(db.add, "n")
    until_blocked(db)
    assert "n" not in db
    blocker.kill()
    assert put.result(PATIENCE) == 1


def test_other_threads_run_while_one_waits_for_the_disk(db):
    source = """
        db, go, ran = latchwork.open(path), threading.Event(), threading.Event()
        sys.setswitchinterval(1000)  # The lock now changes hands only when it is given up.
        threading.Thread(target=lambda: (go.wait(), ran.set())).start()
        go.set()
        while not ran.is_set():
            db["a"] = "1"
    """
    assert finish(start_program(source, db.path)) == (0, "", "")


def test_an_iterator_goes_on_while_its_transaction_waits_to_commit(db, blocker):
    source = f"""
        db = latchwork.open(path)
        tx = db.transaction()
        tx["a"] = "1"
        keys = iter(tx)
        def iterate():
            while os.getpid() not in [client["pid"] for client in db.stat()["blocked"]]:
                time.sleep(0.005)
            print(list(keys))
            os.kill({blocker.pid}, signal.SIGKILL)
        threading.Thread(target=iterate).start()
        tx.commit()
    """
    assert finish(start_program(source, db.path)) == (0, "[b'a']\n", "")
    assert db["a"] == b"1"


def test_a_timeout_names_the_holder(db, blocker):
    with (
        latchwork.open(db.path, timeout=0.05) as impatient,
        pytest.raises(TimeoutError, match=f"{blocker.pid}"),
    ):
        impatient["a"] = "1"


def test_a_call_under_way_outlives_a_close(db, blocker, pool):
    closing = latchwork.open(db.path)
    put = pool.submit(closing.add, "n")
    until_blocked(db)
    closing.close()
    blocker.kill()
    assert put.result(PATIENCE) == 1
    until(lambda: db.stat()["processes"] == [os.getpid()])


def test_a_close_ends_a_wait_for_a_change(db, pool):
    wait = pool.submit(db.watch().wait)
    until(wait.running)
    db.close()
    assert isinstance(wait.exception(PATIENCE), latchwork.ClosedError)


def test_closing_under_busy_threads_loses_no_answered_write(db, pool):
    def count_until_closed(closing, step):
        for count in itertools.count():
            try:
                step(closing)
            except latchwork.ClosedError:
                return count

    def in_block(closing):
        with closing.transaction() as tx:
            tx.table("blind")[os.urandom(16)] = ""

    adds = [lambda db: db.add("n"), lambda db: db.transact(lambda tx: tx.add("n"))] * 2
    others = [in_block, lambda db: list(db.table("blind").items()), lambda db: db.snapshot().get("n")]
    added = inserted = 0
    for _ in range(15):
        closing = latchwork.open(db.path)
        threads = [pool.submit(count_until_closed, closing, step) for step in adds + others]
        until(lambda goal=added + 10: int(db.get("n", 0)) >= goal)
        closing.close()
        counts = [thread.result(PATIENCE) for thread in threads]
        added, inserted = added + sum(counts[:4]), inserted + counts[4]
        assert (int(db["n"]), len(db.table("blind"))) == (added, inserted)
        assert db.stat()["processes"] == [os.getpid()]


def test_threads_share_a_transaction(db, pool):
    def fill(tx, index):
        for n in range(50):
            tx[f"{index}/{n}"] = ""
            assert len(tx) > n  # Counting lets the others run.

    with db.transaction() as tx:
        list(pool.map(fill, [tx] * 4, range(4)))
    assert len(db) == 200


def test_forking_while_threads_are_in_calls(db, pool):
    done, tx = threading.Event(), db.transaction()

    def repeat(step):
        while not done.is_set():
            step()

    def child():
        db.add("children")
        db.transact(lambda tx: tx.add("n"))
        assert b"children" in list(db)
        with pytest.raises(latchwork.ForkedError):
            tx.get("n")
        db.close()

    steps = [
        lambda: db.add("n"),
        lambda: db.transact(lambda tx: tx.add("n")),
        lambda: list(db.items()),
        lambda: len(tx),
        lambda: latchwork.open(db.path).close(),
    ]
    threads = [pool.submit(repeat, step) for step in steps]
    try:
        for _ in range(25):
            in_child(child)
    finally:
        done.set()
    for thread in threads:
        thread.result(PATIENCE)
    assert db["children"] == b"25"
    db.check()
