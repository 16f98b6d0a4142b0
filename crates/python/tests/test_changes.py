"""The change feed: blocking, under gevent, and for asyncio."""

import asyncio
import os
import random
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import latchwork
from latchwork import Change, aio
from support import PATIENCE, finish, in_child, start_program, until
from test_aio_cancelling import SEEDS, at_every_await
from test_signals import HEED_CTRL_C

LARGE = {b"%03d" % number: bytes([number]) * 40_000 for number in range(150)}


def puts(commit):
    return {change.key: change.value for change in commit if change.op == "put"}


def so_far(feed):
    return iter(lambda: feed.next(0), None)


def run(path, main, **options):
    async def within():
        async with aio.open(path, **options) as db:
            await asyncio.wait_for(main(db), PATIENCE)

    asyncio.run(within())


def test_every_kind_of_change_comes_from_another_process(db):
    def write():
        table = db.table("t")
        table.put_many({"a": "1", "b": "2", "c": "3"})
        table.add("a", 4)
        del table["a"]
        table.delete_range("b", "c")
        table.delete_range("c", None)
        db.queue("q").push("no table's")
        db.drop_table("t")

    feed, began = db.changes(), time.time()
    in_child(write)
    commits = list(so_far(feed))
    assert [change for commit in commits for change in commit] == [
        Change("create_table", "t"),
        *(Change("put", "t", b"%c" % key, b"%c" % value) for key, value in [b"a1", b"b2", b"c3", b"a5"]),
        Change("delete", "t", b"a"),
        Change("delete_range", "t", b"b", end=b"c"),
        Change("delete_range", "t", b"c"),
        Change("drop_table", "t"),
    ]
    assert all(began - 1 < commit.time < time.time() + 1 and not commit.is_snapshot for commit in commits)
    assert len({feed.start, *(commit.position for commit in commits)}) == len(commits) + 1

    db.set("brief", "", ttl=0.05)
    changes = (change for commit in feed for change in commit if change.key)
    assert began - 1 < next(changes).expires < time.time() + 1
    assert next(changes) == Change("expire", "main", b"brief")


def test_a_consumer_resumes_in_another_process_after_what_it_acknowledged(db):
    db.changes("indexer", max_bytes=8 << 20).close()
    for key in "abc":
        db[key] = ""

    def consume():
        feed = db.changes("indexer")
        assert puts(feed.next()) == {b"a": b""}
        feed.ack()
        assert puts(feed.next()) == {b"b": b""}

    in_child(consume)
    [stats] = db.consumers()
    assert stats.keys() == latchwork.ConsumerStats.__annotations__.keys()
    assert (stats["name"], stats["max_bytes"], stats["has_fallen_behind"]) == ("indexer", 8 << 20, False)
    assert stats["lag"] > 0 and stats["behind_bytes"] > 0
    with db.changes("indexer") as feed:
        assert feed.start == stats["position"]
        second, third = so_far(feed)
        assert [puts(second), puts(third)] == [{b"b": b""}, {b"c": b""}]
    with db.changes(after=second.position) as feed:
        assert [commit.position for commit in so_far(feed)] == [third.position]
    assert (db.drop_consumer("indexer"), db.drop_consumer("indexer"), db.consumers()) == (True, False, [])


def test_a_snapshot_of_the_chosen_tables_comes_first(db):
    db.update(a="1", b="2")
    db.table("other")["k"] = ""
    feed = db.changes(tables=iter(["main"]), snapshot=True)
    db.table("other")["k"] = db["c"] = "3"
    snapshot, later = so_far(feed)
    assert (snapshot.is_snapshot, later.is_snapshot) == (True, False)
    assert (puts(snapshot), puts(later)) == ({b"a": b"1", b"b": b"2"}, {b"c": b"3"})


def test_a_table_object_decodes_its_changes(path):
    with latchwork.open(path, keys="text", values="text") as db:
        users = db.table("users", keys="tuple", values="json")
        feed, alone = db.changes(tables=[db, users, "raw"]), db.changes(tables=db)
        db["k"], users["ada", 1], db.table("raw", keys="text")["k"] = "v", [1815], "v"
        del users["ada", 1]
        db.delete_range("a", "z")
        assert [change[:5] for commit in so_far(feed) for change in commit if change.key] == [
            ("put", "main", "k", "v", None),
            ("put", "users", ("ada", 1), [1815], None),
            ("put", "raw", b"k", b"v", None),
            ("delete", "users", ("ada", 1), None, None),
            ("delete_range", "main", b"a", None, b"z"),
        ]
        assert list(map(puts, so_far(alone))) == [{"k": "v"}, {}]


def test_a_change_that_cannot_be_decoded_is_neither_skipped_nor_acknowledged(db):
    table = db.table("main", values="json")
    db["made"] = ""
    feed = db.changes("c", tables=[table])
    db.update(a="1", b="no json", c="3")
    db["d"] = "4"
    commit = feed.next()
    assert next(commit).value == 1
    for step in [commit.__next__, commit.__next__, feed.next, feed.ack]:
        with pytest.raises(latchwork.DecodeError, match="b'b' of the table 'main'"):
            step()
    assert puts(db.changes("c", tables=["main"]).next())[b"b"] == b"no json"
    assert puts(db.changes("c", tables=[table], after=commit.position).next()) == {b"d": 4}


def test_the_feed_goes_on_once_a_decoder_has_recovered_and_its_change_is_read(db):
    known = {}
    feed = db.changes(tables=[db.table("main", values=(bytes, known.__getitem__))])
    db["k"] = "v"
    commit = feed.next()
    with pytest.raises(latchwork.DecodeError):
        list(commit)
    known[b"v"] = 1
    with pytest.raises(latchwork.InvalidError, match="iterate its commit again"):
        feed.next(0)
    assert puts(commit) == {b"k": 1} and feed.next(0) is None


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda db: db.changes(tables="users"), TypeError, "list of names"),
        (lambda db: db.changes(tables=[b"users"]), TypeError, "str or a Table"),
        (lambda db: db.changes(tables=["main", db]), latchwork.InvalidError, "twice"),
        (lambda db: db.changes(tables=[latchwork.open(f"{db.path}2")]), latchwork.InvalidError, "belongs"),
        (lambda db: db.changes(after="soon"), latchwork.InvalidError, "hexadecimal"),
        (lambda db: db.changes(after=f"{0:016}:8", snapshot=True), latchwork.InvalidError, "give one"),
        (lambda db: db.changes(after=f"{0:016}:8"), latchwork.FellBehindError, "not in its history"),
        (lambda db: db.changes(max_bytes=-1), latchwork.InvalidError, "1 MiB"),
        (lambda db: db.changes(""), latchwork.InvalidError, "empty"),
        (lambda db: db.changes().next(-1), latchwork.InvalidError, "timeout"),
    ],
)
def test_bad_input_is_named(db, use, error, message):
    with pytest.raises(error, match=message):
        use(db)


def test_a_timeout_outlasts_commits_that_are_not_wanted(db):
    feed, began = db.changes(tables=["quiet"]), time.monotonic()
    db["k"] = "v"
    assert feed.next(timeout=0.05) is None and time.monotonic() - began >= 0.05


def test_a_consumer_that_has_fallen_behind_is_told_and_starts_again(db):
    feed = db.changes("slow", max_bytes=1 << 20)
    # An open feed reads on for as long as the dropped log happens to be in its file.
    for _ in range(4):
        db["k"] = os.urandom(4 << 20)
        db.reclaim()
    assert db.consumers()[0]["has_fallen_behind"]
    for step in [lambda: list(map(list, so_far(feed)))] * 2 + [lambda: db.changes("slow")]:
        with pytest.raises(latchwork.FellBehindError, match="slow"):
            step()
    assert puts(db.changes("slow", snapshot=True).next()) == dict(db)


def test_a_large_commit_streams_and_cannot_be_read_late(db):
    feed = db.changes()
    for _ in range(3):
        db.put_many(LARGE)
    tracemalloc.start()
    try:
        assert sum(change.value == LARGE[change.key] for change in feed.next() if change.key) == len(LARGE)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    unread, begun = feed.next(), feed.next()
    assert next(begun).key == b"000" and feed.next(0) is None
    for commit in [unread, begun, begun]:
        with pytest.raises(latchwork.ClosedError, match="too large"):
            next(commit)


@pytest.mark.parametrize("closed", ["feed", "database"])
def test_a_close_from_another_thread_ends_a_wait(db, closed):
    feed = db.changes()

    def wait():
        while True:
            try:
                return feed.next()
            except RuntimeError:
                pass

    def is_waiting():
        try:
            feed.next(0)
        except RuntimeError as error:
            return "in use" in str(error)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait)
        try:
            until(is_waiting)
            feed.ack()
        finally:
            (feed if closed == "feed" else db).close()
        assert isinstance(waiting.exception(PATIENCE), latchwork.ClosedError)
    with pytest.raises(latchwork.ClosedError):
        feed.ack()


def test_a_forked_child_cannot_use_a_feed_and_does_it_no_harm(db):
    feed = db.changes()
    db["a"] = db["b"] = ""
    feed.next()

    def use():
        for step in [feed.next, feed.ack]:
            with pytest.raises(latchwork.ForkedError):
                step()
        feed.close()
        db["c"] = ""

    in_child(use)
    assert list(map(puts, so_far(feed))) == [{b"b": b""}, {b"c": b""}]


def test_ctrl_c_ends_a_wait_and_loses_nothing(db):
    source = f"""
        {HEED_CTRL_C}
        feed = latchwork.open(path).changes()
        try:
            print("waiting")
            feed.next()
        except KeyboardInterrupt:
            print("interrupted")
        print(list(feed.next())[-1].key)
    """
    program = start_program(source, db.path)
    assert program.stdout.readline() == "waiting\n"
    with open(f"/proc/{program.pid}/stat") as stat:
        until(lambda: stat.seek(0) or stat.read().rpartition(") ")[2][0] == "S")
    program.send_signal(signal.SIGINT)
    assert program.stdout.readline() == "interrupted\n"
    db["k"] = ""
    assert finish(program) == (0, "b'k'\n", "")


def test_a_stream_of_interrupts_loses_no_commit_and_no_change(db):
    source = """
        from itertools import islice

        db = latchwork.open(path, keys="int", durability="relaxed")
        feed, commits, changes, interrupts, is_armed = db.changes(tables=db), [], [], 0, False
        for number in range(500):
            db[number] = b""
        db.put_many((number, b"") for number in range(500, 40_000))

        def interrupt(*_):
            global is_armed
            if is_armed:
                is_armed = False
                raise KeyboardInterrupt

        def extend(found, more):
            global interrupts, is_armed
            while True:
                try:
                    is_armed = True
                    found.extend(more())
                    is_armed = False
                    return
                except KeyboardInterrupt:
                    interrupts += 1

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        extend(commits, lambda: islice(feed, 501 - len(commits)))
        for commit in commits:
            extend(changes, lambda: commit)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print([change.key for change in changes if change.op == "put"] == list(range(40_000)), interrupts > 0)
    """
    assert finish(start_program(source, db.path)) == (0, "True True\n", "")


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_wait_lets_other_greenlets_run(path, patch):
    source = """
        import gevent

        db = latchwork.open(path)
        feed = gevent.spawn(db.changes, "c").get()
        killed = gevent.spawn(feed.next)
        gevent.sleep(0.01)
        killed.kill()
        assert feed.next(0.01) is None

        def consume():
            count = sum(change.op == "put" for change in feed.next())
            feed.ack()
            return count

        consumer = gevent.spawn(consume)
        gevent.spawn_later(0.01, db.put_many, {str(number): bytes(40_000) for number in range(100)})
        print(consumer.get(), db.consumers()[0]["behind_bytes"])
        gevent.spawn_later(0.01, feed.close)
        try:
            feed.next()
        except latchwork.ClosedError:
            print("closed")
    """
    assert finish(start_program(source, path, patch)) == (0, "100 0\nclosed\n", "")


def test_an_async_feed_does_as_the_blocking_one(path):
    async def main(db):
        users = db.table("users", keys="int", values="json")
        await users.set(1, ["ada"])
        async with db.changes("c", tables=[users, db], snapshot=True) as feed:
            snapshot = await feed.next()
            assert snapshot.is_snapshot and snapshot.time > 0 and await feed.next(0.01) is None
            assert Change("put", "users", 1, ["ada"]) in [change async for change in snapshot]
            acknowledging, writing = feed.ack(), asyncio.create_task(db.set("k", "v"))
            async for commit in feed:
                assert [change async for change in commit][-1] == Change("put", "main", "k", b"v")
                break
            await asyncio.gather(acknowledging, writing)
        with pytest.raises(latchwork.ClosedError):
            await feed.next()
        assert [stats["position"] for stats in await db.consumers()] == [snapshot.position]

        feed = await db.changes("c", tables=db.table("main", values="json"))
        assert feed.start == snapshot.position
        commit = await feed.next()
        for step in [lambda: collect(commit), lambda: collect(commit), feed.next, feed.ack]:
            with pytest.raises(latchwork.DecodeError):
                await step()
        with pytest.raises(TypeError, match="list of names"):
            await db.changes(tables="users")
        assert await db.drop_consumer("c") and await db.consumers() == []

    async def collect(commit):
        return [change async for change in commit]

    run(path, main, keys="text")


@pytest.mark.parametrize("closed", ["feed", "database"])
def test_a_close_ends_an_async_wait(path, closed):
    async def main(db):
        feed = await db.changes()
        waiting = asyncio.create_task(feed.next())
        await asyncio.sleep(0.02)
        with pytest.raises(RuntimeError, match="in use"):
            await feed.next()
        feed.close() if closed == "feed" else await db.close()
        with pytest.raises(latchwork.ClosedError):
            await waiting

    run(path, main)


@pytest.mark.parametrize("seed", SEEDS)
def test_cancelling_at_every_await_loses_no_commit_and_no_change(path, seed):
    rng = random.Random(seed)
    written = [LARGE if number % 40 == 20 else {b"%d" % number: b"", b"last": b""} for number in range(100)]

    async def write(db):
        for batch in written:
            await db.put_many(batch)
        await db.set("end", "")

    async def main(db):
        await db.set("made", "")
        feed, found = await at_every_await(rng, lambda: db.changes("c")), []
        writing = asyncio.create_task(write(db))
        while [(b"end", b"")] not in found[-1:]:
            commit = await at_every_await(rng, feed.next)
            found.append([])
            while change := await at_every_await(rng, lambda commit=commit: anext(commit, None)):
                found[-1].append((change.key, change.value))
            assert len(found) > len(written) or found[-1] == sorted(written[len(found) - 1].items())
            await at_every_await(rng, feed.ack)
        await writing
        assert len(found) == len(written) + 1
        assert (await db.consumers())[0]["position"] == commit.position

    run(path, main, durability="relaxed")
