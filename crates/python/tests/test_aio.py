"""The asyncio interface, on the standard loop and on uvloop."""

import asyncio
import os
import pickle
import random
import threading

import pytest
import uvloop

import latchwork
from latchwork import aio
from support import LONG, PATIENCE, finish, in_child, is_in_files, start_program, until


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request, path):
    """Runs `main(db)`. A cramped database has to go to the disk all the time."""

    def run(main, cramped=False, **options):
        async def within():
            async with aio.open(path, **options, **({"cache_size": 512 << 10} if cramped else {})) as db:
                return await asyncio.wait_for(main(db), PATIENCE)

        return request.param(within())

    return run


async def settle():
    """Lets the tasks that have just been made come to their waits."""
    await asyncio.sleep(0.05)


def test_each_public_call_has_its_twin():
    # One is the `dict` protocol's. The other would go on filling its buffer after a cancellation.
    without = {"update", "get_into"}
    for name in aio.__all__:
        ours, theirs = (
            {it for it in dir(getattr(module, name)) if it[0] != "_"} for module in (aio, latchwork)
        )
        assert theirs - ours <= without and ours - theirs <= {"contains", "count"}, name


@pytest.mark.parametrize("cramped", [False, True])
def test_calls_give_what_the_blocking_ones_do(run, tmp_path, cramped):
    rng = random.Random(cramped)

    def random_call():
        key, value = rng.randrange(300), rng.randbytes(rng.choice([10, 3000, 3000, 70_000]))
        return rng.choice(
            [
                ("set", key, value),
                ("set", key, value, 3600),
                ("put_many", [(rng.randrange(300), value[:900]) for _ in range(rng.choice([3, 300]))]),
                ("get", key, b"default"),
                ("get_many", range(key, key + 5)),
                ("get_part", key, 5, 9),
                ("value_len", key),
                ("set_ttl", key, None),
                ("setdefault", key, value),
                ("add", -1, key),
                ("add_blind", -1),
                ("compare_and_swap", key, None, value),
                ("discard", key),
                ("pop", key),
                ("pop", key, None),
                ("delete_range", key, key + 3),
            ]
        )

    async def compare(ours, theirs):
        name, *arguments = random_call()
        try:
            expected = getattr(theirs, name)(*arguments)
        except KeyError:
            with pytest.raises(KeyError):
                await getattr(ours, name)(*arguments)
        else:
            assert await getattr(ours, name)(*arguments) == expected, name

    async def main(db):
        with latchwork.open(tmp_path / "model", keys="int", durability="relaxed") as model:
            for _ in range(3000 if LONG else 150):
                await compare(db, model)
                async with db.transaction(durability="relaxed") as ours:
                    with model.transaction() as theirs:
                        await compare(ours, theirs)
                        await compare(ours.table(db), theirs)
            assert [item async for item in db.items()] == list(model.items())
            assert [key async for key in db] == list(model)
            async with db.snapshot() as snapshot:
                assert await db.popitem(last=True) == (last := model.popitem(last=True))
                assert await snapshot.contains(last[0]) and not await db.contains(last[0])
                assert await anext(snapshot.range(reverse=True)) == last
            assert await db.count() == await db.estimate_len() == len(model) == (await db.check())["entries"]

    run(main, cramped, keys="int")


def test_a_durable_write_is_on_disk_and_a_cached_read_stays_in_the_thread(run, path):
    threads = set()

    def decode(data):
        threads.add(threading.get_ident())
        return data

    async def write(table, number):
        await table.set("key", needle := b"needle %d!" % number)
        assert is_in_files(path, needle)

    async def main(db):
        table = db.table("t", values=(bytes, decode))
        await asyncio.gather(*(write(table, number) for number in range(30)))
        assert all([await table.get("key") for _ in range(500)])

    run(main)
    assert threads == {threading.get_ident()}


def test_caches_queues_locks_and_watchers(run):
    async def main(db):
        cache, queue, computed = db.cache("c", 1 << 20, values="json"), db.queue("q", values="text"), []

        @cache.memoize()
        async def square(number):
            computed.append(number)
            await asyncio.sleep(0.01)
            return number * number

        assert await asyncio.gather(*(square(3) for _ in range(20))) == [9] * 20 and computed == [3]
        await cache.set("k", [1], 60)
        assert (await cache.get("k"), await cache.add("n", 2), await square.forget(3)) == ([1], 2, True)

        assert await queue.claim(0) is None and await queue.claim(timeout=0.01) is None
        watcher, claim = db.watch(), asyncio.create_task(queue.claim())
        await watcher.wait(0)
        change = asyncio.create_task(watcher.wait())
        await settle()
        await queue.push("job", delay=0.01)
        job = await claim
        assert not change.done()
        async with db.transaction() as tx:
            await tx.set("done", job.value)
            await job.ack(tx)
        assert await change and not await watcher.wait(0.01) and (await queue.stat())["claimed"] == 0

        async with db.lock("l") as held:
            assert held.fence and not await db.lock("l").acquire(0.01)
            with pytest.raises(latchwork.WaitTimeoutError, match=str(os.getpid())):
                async with db.lock("l", timeout=0):
                    pass
        assert await db.locks() == []
        with pytest.raises(latchwork.InvalidError):
            await held.release()

    run(main)


def test_transact_gets_through_among_tasks_that_await_inside_it(run):
    async def add_slowly(tx):
        old = int(await tx.get("n", 0))
        await asyncio.sleep(0.001)
        await tx.set("n", str(old + 1))
        return old

    async def main(db):
        assert sorted(await asyncio.gather(*(db.transact(add_slowly) for _ in range(60)))) == list(range(60))

        async def write_outside(tx):
            await tx.set("n", "lost")
            await db.set("other", "value")

        with pytest.raises(latchwork.InvalidError, match="inside `transact`"):
            await db.transact(write_outside)
        with pytest.raises(TypeError, match="must be async"):
            await db.transact(lambda tx: None)
        assert [item async for item in db.items()] == [(b"n", b"60")]

    run(main)


def test_bad_arguments_are_refused(run):
    async def main(db):
        for call in [
            lambda: db.queue("q", lease=0).claim(),
            lambda: db.queue("q").claim(-1),
            lambda: db.table("t", keys="float").get(1),
            lambda: db.set("k", "v", ttl=-1),
            lambda: db.lock("l").acquire(float("nan")),
            lambda: db.transact(None, durability="fast"),
        ]:
            with pytest.raises(latchwork.InvalidError):
                await call()
        with pytest.raises(TypeError, match="each process"):
            pickle.dumps(db)
        with pytest.raises(latchwork.NotFoundError):
            await asyncio.create_task(aio.open(db.path / "missing", create=False))

    run(main)


def test_a_close_ends_the_waits_and_lets_the_writes_finish(run, path):
    async def main(db):
        await db.set("key", "value")
        held, closed_alone, watcher = db.lock("l"), db.table("t").watch(), db.table("t").watch()
        await held.acquire()
        waits = [closed_alone.wait(), watcher.wait(), db.queue("q").claim(), db.lock("l").acquire()]
        waits = [asyncio.create_task(wait) for wait in waits]
        await settle()
        closed_alone.close()
        with pytest.raises(latchwork.ClosedError):
            await waits[0]
        write = asyncio.create_task(db.set("key", "last"))
        await asyncio.sleep(0)
        await db.close()
        await write
        assert {type(it) for it in await asyncio.gather(*waits, return_exceptions=True)} == {
            latchwork.ClosedError
        }

    run(main)
    with latchwork.open(path) as db:
        assert db["key"] == b"last"
        until(lambda: db.stat()["processes"] == [os.getpid()])


def test_a_close_that_is_cancelled_goes_on(run):
    async def main(db):
        claim, closing = asyncio.create_task(db.queue("q").claim()), db.close()
        await settle()
        next(closing.__await__(), None)
        closing.close()
        with pytest.raises(latchwork.ClosedError):
            await claim

    run(main)


def test_the_loop_runs_on_while_a_stopped_process_holds_a_latch(run, blocker):
    async def main(db):
        writes = [asyncio.create_task(db.add("n")) for _ in range(100)]
        cancelled = asyncio.create_task(db.set("cancelled", ""))
        for _ in range(20):
            await asyncio.sleep(0.005)
        assert not any(write.done() for write in writes)
        cancelled.cancel()
        blocker.kill()
        assert sorted(await asyncio.gather(*writes)) == list(range(1, 101))

    run(main)


def test_a_forked_child_uses_its_parents_database(run, path):
    async def exchange(db):
        queue = db.queue("q")
        job, _ = await asyncio.gather(queue.claim(), queue.push("job"))
        await job.ack()
        return await db.add("n")

    db = asyncio.run(aio.open(path))
    assert asyncio.run(exchange(db)) == 1
    in_child(lambda: run(lambda _: exchange(db)))
    assert asyncio.run(exchange(db)) == 3
    asyncio.run(db.close())


WAITING = """
    import asyncio

    async def main():
        db = await latchwork.aio.open(path)
        queue, count = db.queue("q"), lambda: len(os.listdir("/proc/self/task"))
        await db.set("key", "value")
        waits = (queue.claim() if n % 2 else db.table("t").watch().wait() for n in range(10_000))
        tasks = list(map(asyncio.create_task, waits))
        await asyncio.sleep(0.1)
        while count() > 3:
            await asyncio.sleep(0.1)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
"""


def test_ten_thousand_waits_take_one_thread_and_do_not_keep_the_process_from_exiting(path):
    assert finish(start_program(WAITING, path)) == (0, "", "")


def test_a_call_that_waits_for_a_stopped_process_does_not_keep_the_process_from_exiting(path, blocker):
    program = """
        import asyncio

        async def main():
            global task
            task = asyncio.create_task(db.set("key", "value"))
            await asyncio.sleep(0.1)

        db = asyncio.run(latchwork.aio.open(path))
        asyncio.run(main())
        print(task.cancelled())
    """
    assert finish(start_program(program, path)) == (0, "True\n", "")
