"""What huey's own tests of a storage leave out: kills, expiry and settings."""

import contextlib
import os
import signal
import threading
import time
from datetime import datetime, timedelta

import pytest
from huey import chord
from huey.exceptions import ConfigurationError, TaskLockedException

from latchwork.contrib.huey import LatchworkHuey
from support import FORK, PATIENCE, in_processes, until


@pytest.fixture
def huey(path):
    return LatchworkHuey("test", path=path, blocking=False, utc=False, max_attempts=3)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def in_child_that_dies(function):
    process = FORK.Process(target=function)
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGKILL


def work_once(huey):
    worker, _ = huey.create_consumer(initial_delay=0, max_delay=0).worker_threads[0]
    until(lambda: worker.loop() or worker.task_count)


def test_the_task_of_a_killed_worker_runs_again_and_gets_its_lock(huey):
    parent = os.getpid()

    @huey.task()
    @huey.lock_task("report")
    def report():
        return "done" if os.getpid() == parent else die()

    result = report()
    in_child_that_dies(lambda: work_once(huey))
    assert huey.pending_count() == len(huey.pending()) == 1
    work_once(huey)
    assert (result.get(), huey.is_locked("report"), huey.pending_count()) == ("done", False, 0)


def test_a_task_that_kills_each_worker_is_kept_aside(huey):
    huey.task()(die)()
    for _ in range(3):
        in_child_that_dies(lambda: work_once(huey))
    until(huey.storage.queue.failed)
    assert huey.dequeue() is None


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_the_task_of_an_interrupted_worker_is_given_back(huey, interruption):
    @huey.task()
    def interrupted():
        raise interruption

    interrupted()
    with contextlib.suppress(SystemExit):
        work_once(huey)
    counts = huey.storage.queue.stat()
    assert (counts["claimed"], counts["delayed"] + counts["ready"]) == (0, 1)


def test_a_chord_waits_for_all_its_members_though_one_runs_twice(huey):
    echo = huey.task(name="echo")(lambda value: value)
    result = huey.enqueue(chord([echo.s(1), echo.s(2)], echo))
    in_child_that_dies(lambda: die(huey.execute(huey.dequeue())))
    for _ in range(3):
        huey.storage.queue.failed()  # This notices the death at once, so the first member keeps its place.
        work_once(huey)
    assert (result.get(), huey.pending_count()) == ([1, 2], 0)


def test_a_lock_has_one_holder_at_a_time(huey):
    lock = huey.lock_task("one")

    def hold(_index):
        holds = 0
        while holds < 20:
            try:
                with lock:
                    assert huey.storage.incr("holders") == 1 and huey.is_locked("one")
                    holds += 1 + huey.storage.incr("holders", -1)
            except TaskLockedException:
                time.sleep(0.001)
        return holds

    assert in_processes(4, hold) == [20] * 4 and not lock.is_locked()


def test_a_lock_can_expire_be_cleared_or_outlast_whoever_acquired_it(huey):
    with huey.lock_task("short", ttl=0.05):
        until(lambda: not huey.is_locked("short"))
        assert huey.lock_task("short").acquire()
    assert huey.is_locked("short")
    in_child_that_dies(lambda: die(huey.lock_task("kept").acquire()))
    assert huey.flush_locks("kept") == {"short", "kept"}
    huey.immediate = True
    with huey.lock_task("in memory"):
        assert huey.is_locked("in memory")
    assert not huey.is_locked("in memory")


def test_a_killed_scheduler_loses_no_task(huey):
    double = huey.task(name="double")(lambda number: 2 * number)
    tomorrow = datetime.now() + timedelta(days=1)
    results = [double.schedule((number,), eta=tomorrow) for number in range(3)]
    for _ in results:
        work_once(huey)
    huey.storage.add_to_schedule(b"no task", datetime.now())
    huey.storage.add_to_schedule(b"not due", tomorrow + timedelta(microseconds=1))

    def schedule_once():
        consumer = huey.create_consumer()
        consumer.stop_flag.set()
        consumer._create_scheduler().loop(tomorrow)

    in_child_that_dies(lambda: (huey.signal("enqueued")(die), schedule_once()))
    schedule_once()
    assert [task.args for task in huey.pending()] == [(0,), (1,), (2,)]
    assert (huey.pending_count(), huey.storage.scheduled_items()) == (4, [b"not due"])


def test_priorities_may_be_negative_or_fractions(huey):
    priorities = [1e9, 2, 1.5, 0.1, 0, -0.5, -3]
    for priority in sorted(priorities, key=abs):
        huey.storage.enqueue(b"%r" % priority, priority)
    assert huey.storage.enqueued_items() == [b"%r" % priority for priority in priorities]
    assert [float(huey.storage.dequeue()) for _ in priorities] == priorities


def test_results_expire_and_revocations_do_not(path):
    huey = LatchworkHuey("test", path=path, expire_time=0.05)
    huey.revoke_by_id("revoked")
    huey.put_result("result", 1)
    until(lambda: huey.result_count() == 1)
    assert huey.is_revoked("revoked")


def test_a_worker_and_a_reader_of_its_result_sleep_until_there_is_one(path):
    huey = LatchworkHuey("test", path=path, read_timeout=3600)
    double = huey.task(name="double")(lambda number: 2 * number)
    worker = threading.Thread(target=work_once, args=(huey,), daemon=True)
    worker.start()
    worker.join(0.2)
    assert worker.is_alive()
    assert double(21).get(blocking=True) == 42
    worker.join()


@pytest.mark.parametrize(
    "setting",
    [
        {"path": None},
        {"path": __file__},
        {"name": "long" * 100},
        {"expire_time": -1},
        {"lease": "1h"},
        {"max_attempts": 0},
        {"read_timeout": None},
        {"durability": "none"},
        {"host": "localhost"},
    ],
)
def test_a_wrong_setting_is_named(path, setting):
    with pytest.raises(ConfigurationError, match=f"[`']{next(iter(setting))}[`'].* is wrong"):
        LatchworkHuey(**{"path": path} | setting)
