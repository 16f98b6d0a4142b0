import dataclasses
import datetime
import os
import pickle
import signal
import time
import uuid

import pytest

import latchwork
from support import FORK, PATIENCE, in_processes, until


def test_each_call(db):
    cache = db.cache("cache", max_bytes=10_000, values="json")
    cache.set("a", {"n": 1}, ttl=600)
    cache["k" * 100_000] = [2]
    assert (cache.get("a"), cache["k" * 100_000], cache.get("b", 0)) == ({"n": 1}, [2], 0)
    assert (cache.set_if_absent("a", 1), cache.set_if_absent("b", 1)) == (False, True)
    assert cache.ttl("a") <= 600 and cache.touch("a") and cache.ttl("a") is None and not cache.touch("c")
    assert (cache.add("b", 2), cache.delete("b"), cache.delete("b"), "b" in cache) == (3, True, False, False)
    with pytest.raises(latchwork.LimitError, match="max_bytes"):
        cache.set("large", "x" * 10_000)
    expected = {"entries": 2, "max_bytes": 10_000, "hits": 2, "misses": 1, "evictions": 0}
    assert expected.items() <= pickle.loads(pickle.dumps(cache)).stat().items()
    cache.clear()
    with pytest.raises(KeyError):
        cache["a"]
    assert (db.caches(), db.drop_cache("cache"), db.caches()) == (["cache"], True, [])
    for bad in [0, -1, 2**64]:
        with pytest.raises(latchwork.InvalidError, match="max_bytes"):
            db.cache("other", bad)


def test_the_bound_holds_across_processes(db):
    cache = db.cache("cache", 50_000, durability="relaxed")

    def fill(index):
        for number in range(300):
            cache.set(f"{index} {number}", bytes(1000))
            assert cache.stat()["bytes"] <= 50_000

    in_processes(4, fill)
    stats = cache.stat()
    assert stats["entries"] + stats["evictions"] == 1200
    db.check()


def test_memoize_computes_once_among_processes_and_outlives_the_one_that_computes(db):
    cache, has_begun = db.cache("cache"), FORK.Event()

    @cache.memoize(ttl=600)
    def slow(number):
        if db.add("runs") == 1:
            has_begun.set()
            until(lambda: cache.stat()["misses"] == 7)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        return number * 2

    first = FORK.Process(target=slow, args=(21,))
    first.start()
    assert has_begun.wait(PATIENCE)
    assert in_processes(6, lambda _: slow(21)) == [42] * 6
    first.join()
    assert db["runs"] == b"2"


@dataclasses.dataclass
class Point:
    x: int


def test_memoize_tells_calls_apart(db):
    cache, calls = db.cache("cache"), []

    @cache.memoize()
    def count(*args, **kwargs):
        calls.append((args, kwargs))
        return len(calls)

    day = datetime.datetime(2026, 1, 1)
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        (1,),
        [1],
        {1},
        {1: 1},
        None,
        "x" * 10**6,
        Point(1),
        Point(2),
        uuid.uuid4(),
    ]
    values += [day, day.date(), day.replace(tzinfo=datetime.timezone.utc), ("1,1",), ("1", "1")]
    for _ in range(2):
        assert [count(value) for value in values] == list(range(1, len(values) + 1))
    assert count(a=1, b={1: 1, 2: 2}) == count(b={2: 2, 1: 1}, a=1) != count(a=2)
    assert count.forget(1) and not count.forget(1) and count(1) == len(calls)
    with pytest.raises(TypeError, match="`key` function"):
        count(object())
    with pytest.raises(TypeError, match="`name`"):
        cache.memoize()(lambda: 1)
    with pytest.raises(TypeError, match="parentheses"):
        cache.memoize(count)
    by_id = cache.memoize(name="by id", key=lambda number, _: number)(lambda _, other: other)
    assert (by_id(1, "first"), by_id(1, object())) == ("first", "first")


@pytest.mark.parametrize(
    "result", [None, b"", "é\ud800", 2**80, -0.0, [1, {"a": None}], (1, [2]), {1: b"a"}, set(), {"a": (1,)}]
)
def test_memoize_gives_a_literal_back_with_its_types(db, result):
    results = [result]
    once = db.cache("cache").memoize(name="once")(results.pop)
    assert repr(once()) == repr(once()) == repr(result)


def test_memoize_unpickles_only_if_asked_and_keeps_no_failure(db):
    cache, results = db.cache("cache", 1000), [Point(2), Point(1)]
    pickled = cache.memoize(name="same", serializer=pickle)(results.pop)
    assert pickled() == pickled() == Point(1)
    plain = cache.memoize(name="same")(results.pop)
    with pytest.raises(TypeError, match=r"Point.*`serializer`"):
        plain()
    with pytest.raises(IndexError):
        plain()
    results += [bytes(3000), bytes(2000)]
    assert (len(plain()), len(plain())) == (2000, 3000)
