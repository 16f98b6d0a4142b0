"""Greenlets, tasks and generators, which take turns on one thread."""

import asyncio
import contextvars
import gc
import itertools

import gevent
import gevent.event
import pytest
from greenlet import getcurrent, greenlet

import latchwork
from support import PATIENCE, finish, start_program

# More than `transact` suffers before it takes the turn.
CONFLICTS = 5


def commit_block(db):
    with db.transaction() as tx:
        tx["k"] = "2"


# Each changes a database that holds {"k": "1"}.
WRITES = {
    "put": lambda db: db.__setitem__("k", "2"),
    "add": lambda db: db.add("k"),
    "del": lambda db: db.__delitem__("k"),
    "discard": lambda db: db.discard("k"),
    "pop": lambda db: db.pop("k"),
    "popitem": lambda db: db.popitem(),
    "setdefault": lambda db: db.setdefault("new", ""),
    "compare_and_swap": lambda db: db.compare_and_swap("k", "1", "2"),
    "put_many": lambda db: db.put_many({"k": "2"}),
    "clear": lambda db: db.clear(),
    "drop_table": lambda db: db.drop_table("main"),
    "transaction": commit_block,
    "transact": lambda db: db.transact(lambda tx: tx.add("k")),
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@pytest.fixture(params=["one handle", "two handles"])
def same(request, db):
    """The database `db` again."""
    with db if request.param == "one handle" else latchwork.open(db.path) as same:
        yield same


def suspend_in_transact(db, conflicts=0, then=lambda: None):
    """A greenlet inside `transact`, after that many conflicts. Switch to it to let it finish."""
    rival = db.table("rival")

    def work(tx):
        if int(tx.table(rival).get("n", 0)) < conflicts:
            greenlet(rival.add).switch("n")
        else:
            getcurrent().parent.switch()
            then()
        tx.table("done").add("n")

    suspended = greenlet(db.transact)
    suspended.switch(work)
    assert not suspended.dead
    return suspended


@every_write
@pytest.mark.parametrize("conflicts", [0, CONFLICTS])
def test_a_greenlet_writes_while_another_is_inside_transact(db, same, write, conflicts):
    db["k"] = "1"
    suspended = suspend_in_transact(db, conflicts)
    greenlet(write).switch(same)
    assert db != {b"k": b"1"}
    suspended.switch()
    assert db.table("done")["n"] == b"1"


@every_write
@pytest.mark.parametrize("run", [lambda work: work(), lambda work: greenlet(work).switch()])
def test_a_write_from_the_function_itself_is_refused(db, same, write, run):
    def work(tx):
        # Another `transact` begins and ends meanwhile.
        suspend_in_transact(db).switch()
        write(same)

    db["k"] = "1"
    with pytest.raises(latchwork.InvalidError, match="write through the transaction"):
        run(lambda: db.transact(work))
    assert db == {b"k": b"1"}


@pytest.mark.parametrize(
    "indirectly",
    [
        lambda write: contextvars.Context().run(write),
        lambda write: next(write() for _ in range(1)),
        lambda write: asyncio.run(as_task(write)),
    ],
)
def test_a_context_generator_or_task_that_the_function_runs_is_part_of_it(db, indirectly):
    with pytest.raises(latchwork.InvalidError, match="write through the transaction"):
        db.transact(lambda tx: indirectly(lambda: db.add("n")))


async def as_task(work):
    return work()


def test_transacts_end_in_any_order(db, tmp_path):
    with latchwork.open(tmp_path / "other") as other:
        first = suspend_in_transact(db)
        second = suspend_in_transact(other, then=lambda: (db.add("allowed"), other.add("refused")))
        first.switch()
        assert db.add("n") == other.add("n") == 1
        with pytest.raises(latchwork.InvalidError, match="other: a write from inside"):
            second.switch()
        assert "allowed" in db


def test_two_greenlets_both_want_the_turn(db, same):
    first, second = suspend_in_transact(db, CONFLICTS), suspend_in_transact(same, 2 * CONFLICTS)
    second.switch()
    while not first.dead:
        first.switch()
    assert int(db.table("done")["n"]) == 2


@pytest.mark.parametrize("how", ["killed", "dropped"])
def test_a_greenlet_that_ends_inside_transact_leaves_nothing_behind(db, how):
    suspended = [suspend_in_transact(db, CONFLICTS)]
    if how == "killed":
        suspended[0].throw()
    suspended.clear()
    assert (db.stat()["oldest_snapshot"], db.tables()) == (None, ["rival"])
    assert greenlet(db.add).switch("n") == 1


def test_a_finalizer_may_switch_greenlets_in_the_middle_of_a_pop(db):
    class Switcher:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            getcurrent().parent.switch()

    def pop(table):
        gc.collect()
        Switcher()
        return len(table.pop("big"))

    # Decoding it starts a collection.
    big = [[]] * 100_000
    jobs = db.table("jobs", values="json")
    jobs["big"] = big
    with db.transaction() as tx:
        for table in [jobs, tx.table(jobs)]:
            popping = greenlet(pop)
            popping.switch(table)
            assert not popping.dead
            table["beside"] = 1
            assert popping.switch() == len(big)
        tx.rollback()


@pytest.mark.parametrize("patch", ["", "import gevent.monkey; gevent.monkey.patch_all()"])
def test_a_slow_transact_gets_through_among_greenlets_that_keep_writing(db, patch):
    source = f"""
        {patch}
        import gevent
        db, again = (latchwork.open(path, durability="relaxed") for _ in range(2))
        sleep = time.sleep if {bool(patch)} else gevent.sleep
        def slow(tx):
            count = int(tx.get("n", 0))
            sleep(0.02)
            tx["n"] = str(count + 1)
        def keep_writing(write):
            count = 0
            while not all(each.dead for each in slows):
                write()
                count += 1
                sleep(0.001)
            return count
        slows = [gevent.spawn(handle.transact, slow) for handle in [db, again, db]]
        writes = [lambda: db.add("n"), lambda: again.transact(lambda tx: tx.add("n"))]
        writers = [gevent.spawn(keep_writing, write) for write in writes]
        gevent.joinall(slows + writers, raise_error=True)
        print(int(db["n"]) - sum(writer.value for writer in writers))
    """
    assert finish(start_program(source, db.path)) == (0, "3\n", "")


def test_a_crowd_of_greenlets_loses_no_update(db):
    def increment(tx):
        count = int(tx.get("n", 0))
        gevent.sleep(0.001)
        tx["n"] = str(count + 1)

    gevent.joinall([gevent.spawn(db.transact, increment) for _ in range(200)], raise_error=True)
    assert db["n"] == b"200"


@pytest.mark.parametrize("writer", ["greenlet", "callback of the hub"])
def test_a_transact_with_the_turn_may_wait_for_a_writer(db, writer):
    def work(tx):
        if int(tx.get("n", 0)) < 30:
            written = gevent.event.AsyncResult()
            start = gevent.spawn if writer == "greenlet" else gevent.get_hub().loop.run_callback
            start(lambda: written.set(db.add("n")))
            written.get(timeout=PATIENCE)
        tx["done"] = ""

    gevent.spawn(db.transact, work).get()
    assert db == {b"n": b"30", b"done": b""}


def test_a_timeout_bounds_the_wait_for_a_greenlet_with_the_turn(db):
    has_turn, may_end = gevent.event.Event(), gevent.event.Event()

    def work(tx):
        if int(tx.get("n", 0)) < 3:
            gevent.sleep(0.5)
            gevent.spawn(db.add, "n").get()
        else:
            has_turn.set()
            may_end.wait()
        tx["done"] = ""

    holder = gevent.spawn(db.transact, work)
    assert has_turn.wait(PATIENCE)
    # Without the timeout, the write would wait as long as the three attempts took.
    too_late = gevent.spawn_later(1, lambda: None)
    with latchwork.open(db.path, timeout=0) as impatient:
        impatient["k"] = ""
    assert not too_late.dead
    too_late.kill()
    may_end.set()
    holder.get()


def test_a_signal_handler_that_switches_greenlets_keeps_them_out_of_the_waiting_call(db, blocker):
    source = f"""
        from greenlet import greenlet, getcurrent
        db, main = latchwork.open(path), getcurrent()
        suspended = greenlet(lambda: db.transact(lambda tx: (tx.add("n"), main.switch())))
        suspended.switch()
        def handler(*_):
            for step in [suspended.switch, lambda: db.get("n")]:
                try:
                    step()
                except latchwork.Error as error:
                    print(str(error).partition(" while")[0])
            os.kill({blocker.pid}, signal.SIGKILL)
        signal.signal(signal.SIGALRM, handler)
        signal.alarm(1)
        print(db.add("n"))
    """
    program = start_program(source, db.path)
    assert finish(program) == (0, 2 * "a signal handler cannot use a database\n" + "1\n", "")


def test_a_greenlet_waits_for_a_change_in_the_thread_pool(db):
    waiting = gevent.get_hub().threadpool.spawn(db.watch().wait, PATIENCE)
    gevent.spawn(db.add, "n")
    assert waiting.get()
    gevent.get_hub().threadpool.kill()


def steps(db, index):
    """Holds a transaction, a snapshot and an iterator open across each of its yields."""
    with db.transaction() as tx, db.snapshot() as snapshot:
        seen, keys = dict(snapshot.items()), iter(db)
        yield
        db.transact(lambda tx: tx.add("n"))
        tx[f"by {index}"] = ""
        yield
        assert (snapshot, list(keys)) == (seen, list(seen))


def with_generators(generators):
    list(itertools.zip_longest(*generators))


def with_tasks(generators):
    async def run(generator):
        for _ in generator:
            await asyncio.sleep(0)

    async def run_all():
        await asyncio.gather(*map(run, generators))

    asyncio.run(run_all())


def with_greenlets(generators):
    greenlets = [gevent.spawn(list, (gevent.sleep(0) for _ in generator)) for generator in generators]
    gevent.joinall(greenlets, raise_error=True)


@pytest.mark.parametrize("interleave", [with_generators, with_tasks, with_greenlets])
def test_transactions_snapshots_and_iterators_interleave(db, interleave):
    db["n"] = "0"
    interleave([steps(db, index) for index in range(200)])
    assert (db["n"], len(db)) == (b"200", 201)


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_wait_lets_other_greenlets_run(path, patch):
    program = """
        import gevent.monkey

        db = latchwork.open(path)
        queue, lock, watcher = db.queue("q"), db.lock("l"), db.watch()
        lock.acquire()
        waits = list(map(gevent.spawn, [queue.claim, db.lock("l").acquire, watcher.wait, queue.claim]))
        gevent.sleep(0.05)
        waits.pop(0).kill()
        assert queue.claim(timeout=0.01) is None and not any(wait.ready() for wait in waits)
        queue.push("job"), lock.release(), db.set("key", "value")
        assert all(wait.get() for wait in waits) and waits[-1].value.attempts == 1

        before = db.stat()["syncs"]
        gevent.joinall([gevent.spawn(db.add, "n") for _ in range(500)], raise_error=True)
        is_patched = gevent.monkey.is_module_patched("threading")
        assert db["n"] == b"500" and (db.stat()["syncs"] - before < 500) == is_patched

        # Only the greenlet that is inside `transact` is refused.
        assert db.transact(lambda tx: gevent.spawn(db.lock("other").acquire).get())

        if (child := os.fork()) == 0:
            gevent.spawn_later(0.01, queue.push, "in the child")
            os._exit(queue.claim().value != b"in the child")
        assert os.waitpid(child, 0)[1] == 0

        gevent.spawn_later(0.01, db.close)
        try:
            db.table("t").watch().wait()
        except latchwork.ClosedError:
            print("closed")
    """
    assert finish(start_program(program, path, patch)) == (0, "closed\n", "")
