import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import latchwork
from support import FORK, PATIENCE, finish, in_processes, start_program, until


def test_order_attempts_and_failed_jobs(db):
    queue = pickle.loads(pickle.dumps(db.queue("queue", values="json", max_attempts=2)))
    first = queue.push({"n": 1})
    queue.push("later", delay=600)
    queue.push("urgent", priority=1)
    urgent, job = queue.claim(), queue.claim(timeout=1)
    assert (urgent.value, job.id, job.value, job.attempts) == ("urgent", first, {"n": 1}, 1)
    urgent.ack()
    job.extend(60)
    job.release()
    queue.claim().release(delay=600)
    assert queue.claim(timeout=0) is queue.claim(timeout=0.01) is None
    assert [(job.id, job.value, job.attempts) for job in queue.failed()] == [(first, {"n": 1}, 2)]
    assert queue.stat() == {"ready": 0, "delayed": 1, "claimed": 0, "failed": 1, "oldest": None}
    assert queue.retry(first) and not queue.discard(first) and queue.claim().attempts == 1
    with pytest.raises(latchwork.ClaimLostError):
        urgent.ack()
    with pytest.raises(latchwork.InvalidError, match="in use as a queue"):
        db.table("queue")


def test_a_job_whose_value_cannot_be_decoded_can_still_be_given_back_and_listed(db):
    db.queue("queue").push("not json")
    queue = db.queue("queue", values="json", max_attempts=1)
    job = queue.claim()
    with pytest.raises(ValueError, match="Expecting value"):
        _ = job.value
    job.release()
    assert queue.discard(queue.failed()[0].id)


def test_a_push_and_an_ack_commit_with_their_transaction(db):
    queue = db.queue("queue")
    queue.push("first")
    job = queue.claim()
    with pytest.raises(ZeroDivisionError), db.transaction() as tx:
        job.ack(tx)
        queue.push("never", tx)
        _ = 1 / 0
    db.transact(lambda tx: (job.ack(tx), queue.push("second", tx=tx)))
    late = queue.claim(lease=0.01)
    time.sleep(0.01)
    with pytest.raises(latchwork.ClaimLostError), db.transaction() as tx:
        tx["effect"] = late.value
        late.ack(tx)
    again = queue.claim(PATIENCE)
    assert (again.value, again.attempts, "effect" in db) == (b"second", 2, False)


def test_each_job_is_done_once_among_processes(db):
    queue = db.queue("queue")

    def work(index):
        for number in range(50):
            queue.push(f"{index} {number}")
            job = queue.claim()
            with db.transaction() as tx:
                tx.add_blind(job.value)
                job.ack(tx)

    in_processes(6, work)
    assert list(db.values()) == [b"1"] * 300


def test_the_job_of_a_killed_consumer_returns(db):
    queue = db.queue("queue")
    queue.push("job")
    consumer = FORK.Process(target=lambda: (queue.claim(), time.sleep(PATIENCE)))
    consumer.start()
    until(lambda: queue.stat()["claimed"])
    consumer.kill()
    consumer.join()
    assert queue.claim(PATIENCE).attempts == 2


def test_a_close_ends_the_waits_of_other_threads(db):
    queue, lock = db.queue("queue"), db.lock("lock")
    with latchwork.open(db.path) as other, other.lock("lock"), ThreadPoolExecutor() as pool:
        waits = [pool.submit(queue.claim), pool.submit(lock.acquire)]
        until(lambda: other.locks()[0]["waiters"])
        db.close()
        assert [type(wait.exception(PATIENCE)) for wait in waits] == [latchwork.ClosedError] * 2


def test_signal_handlers_run_during_a_claim_and_may_use_the_database(path):
    source = """
        queue = latchwork.open(path).queue("queue")
        signal.signal(signal.SIGALRM, lambda *_: queue.push("from the handler"))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(queue.claim().value.decode())
        queue.claim()
    """
    program = start_program(source, path)
    assert program.stdout.readline() == "from the handler\n"
    time.sleep(0.1)
    program.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(program)[2]


def test_a_refused_setting_makes_no_queue_or_cache(db):
    for make in [
        lambda: db.queue("q", lease=0),
        lambda: db.queue("q", max_attempts=0),
        lambda: db.cache("c", 0),
    ]:
        with pytest.raises(latchwork.InvalidError):
            make()
    assert db.queues() == db.caches() == []
