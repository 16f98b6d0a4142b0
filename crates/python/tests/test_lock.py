import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import latchwork
from support import FORK, PATIENCE, in_child, in_processes, until


@pytest.mark.parametrize("limit", [1, 3])
def test_no_more_than_the_limit_hold_it(db, limit):
    lock = pickle.loads(pickle.dumps(db.semaphore("lock", limit)))

    def work(_):
        most = 0
        for _ in range(20):
            with lock:
                most = max(most, db.add("inside"))
                db.add("inside", -1)
        return most

    with ThreadPoolExecutor(4) as pool:
        among_threads = list(pool.map(work, range(4)))
    assert max(among_threads + in_processes(6, work)) <= limit
    assert db.locks() == []


def test_a_timeout_names_the_holder_and_leaves_the_line(db):
    with db.lock("lock") as held:
        assert not db.lock("lock").acquire(0)
        timeout = pytest.raises(latchwork.WaitTimeoutError, match=f"process {os.getpid()} holds")
        with timeout, db.lock("lock", timeout=0.01):
            pass
        assert db.locks() == [{"name": "lock", "limit": 1, "holders": [os.getpid()], "waiters": 0}]
        fence = held.fence
    assert held.fence is None and held.acquire() and held.fence > fence
    with ThreadPoolExecutor() as pool:
        pool.submit(held.release).result()
    with pytest.raises(latchwork.InvalidError, match="not held"):
        held.release()
    with pytest.raises(latchwork.InvalidError, match="timeout"):
        db.lock("lock", timeout=-1)


def test_a_forked_child_does_not_hold_it(db):
    with db.lock("lock") as held:

        def child():
            assert held.fence is None
            held.release()
            assert not held.acquire(0)

        in_child(child)
        assert not db.lock("lock").acquire(0)


def test_it_is_freed_by_a_death_a_close_and_the_end_of_its_object(db):
    lock = db.lock("lock", timeout=PATIENCE)
    holder = FORK.Process(target=lambda: (lock.acquire(), time.sleep(PATIENCE)))
    holder.start()
    until(db.locks)
    holder.kill()
    holder.join()
    assert db.lock("lock").acquire(0)
    with latchwork.open(db.path) as other:
        theirs = other.lock("lock")
        assert theirs.acquire(0)
    assert lock.acquire(0)
