import json
import os
import pickle
import random
import shelve
from collections.abc import MutableMapping

import pytest

import latchwork
from support import LONG


@pytest.fixture(params=["database", "table", "transaction"])
def mapping(request, db):
    if request.param == "transaction":
        with db.transaction() as tx:
            yield tx
    else:
        yield db if request.param == "database" else db.table("other")


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except KeyError as error:
        return KeyError, error.args


@pytest.mark.parametrize("in_transaction", [False, True])
def test_random_calls_agree_with_a_dict(path, in_transaction):
    seed = int(os.environ.get("LATCHWORK_SEED") or random.getrandbits(32))
    print(f"LATCHWORK_SEED={seed}")
    rng, oracle = random.Random(seed), {}

    def key():
        return bytes(rng.choices(b"\x00ab\xff", k=rng.randrange(4)))

    with latchwork.open(path, durability="relaxed") as db:
        ours = db.transaction() if in_transaction else db
        for _ in range(100_000 if LONG else 3000):
            k, stop, v = key(), key(), rng.randbytes(rng.choice([0, 5, 100, 20_000]))
            name, *arguments = rng.choice(
                [
                    ("__getitem__", k),
                    ("__setitem__", k, v),
                    ("__delitem__", k),
                    ("__contains__", k),
                    ("__len__",),
                    ("get", k),
                    ("get", k, 7),
                    ("pop", k),
                    ("pop", k, None),
                    ("setdefault", k, v),
                    ("update", {k: v, stop: b"2"}),
                ]
            )
            assert outcome(getattr(ours, name), *arguments) == outcome(getattr(oracle, name), *arguments)
            if rng.random() < 0.1:
                pairs = sorted(oracle.items())
                within = [pair for pair in pairs if k <= pair[0] < stop]
                assert list(ours.range(k, stop)) == within
                assert list(ours.range(k, stop, reverse=True)) == within[::-1]
                assert list(ours.prefix(k)) == [pair for pair in pairs if pair[0].startswith(k)]
                assert ours.get_many([k, stop]) == [oracle.get(k), oracle.get(stop)]
                if rng.random() < 0.2:
                    assert ours.delete_range(k, stop) == len(within)
                    oracle = dict(set(pairs) - set(within))
        if in_transaction:
            ours.commit()
        assert db == oracle
        assert db.check()["entries"] == len(oracle)


def test_it_is_a_mutable_mapping_in_key_order(mapping):
    assert isinstance(mapping, MutableMapping)
    assert not mapping
    mapping.update({"b": "2"}, c="3")
    mapping.put_many([(b"a", b"1")])
    assert mapping
    assert list(mapping) == list(mapping.keys()) == [b"a", b"b", b"c"]
    assert list(reversed(mapping)) == list(reversed(mapping.keys())) == [b"c", b"b", b"a"]
    assert list(mapping.values()) == list(reversed(mapping.values()))[::-1] == [b"1", b"2", b"3"]
    assert next(reversed(mapping.items())) == next(mapping.prefix("", reverse=True)) == (b"c", b"3")
    assert (b"a", b"1") in mapping.items()
    assert b"2" in mapping.values()
    assert mapping.keys() & {b"a", b"z"} == {b"a"}
    assert mapping == dict(mapping) == {**mapping}
    assert mapping != {} and mapping != 5
    assert (mapping.popitem(), mapping.popitem(last=True)) == ((b"a", b"1"), (b"c", b"3"))
    mapping.discard("absent")
    mapping.clear()
    with pytest.raises(KeyError):
        mapping.popitem()


def test_text_and_buffers_are_stored_as_bytes(mapping):
    class Name(str):
        pass

    mapping["é"] = "ü"
    mapping[bytearray(b"k")] = memoryview(b"abcd")[::2]
    mapping[Name("")] = ""
    assert mapping == {"é".encode(): "ü".encode(), b"k": b"ac", b"": b""}


def test_add_keeps_decimal_text(mapping):
    assert (mapping.add("n"), mapping.add("n", -5), mapping["n"]) == (1, -4, b"-4")
    mapping.update(word="x", big=str(2**63 - 1))
    with pytest.raises(latchwork.InvalidError, match="not a 64-bit decimal integer"):
        mapping.add("word")
    with pytest.raises(latchwork.InvalidError, match="overflows"):
        mapping.add("big")


def test_compare_and_swap_takes_none_for_no_value(mapping):
    assert mapping.compare_and_swap("k", None, "1")
    assert not mapping.compare_and_swap("k", None, "2")
    assert not mapping.compare_and_swap("k", "0", "2")
    assert mapping.compare_and_swap("k", "1", None)
    assert "k" not in mapping


def test_compare_and_swap_compares_json_by_value(db):
    db.update(spaced='{"b": 2, "a": 1}', null="null")
    typed = db.table(db, values="json")
    assert not typed.compare_and_swap("spaced", {"a": 1}, 3)
    assert typed.compare_and_swap("spaced", {"a": 1, "b": 2}, 3)
    assert typed.compare_and_swap("null", None, 4)
    assert not typed.compare_and_swap("absent", 1, 5)
    assert db == {b"spaced": b"3", b"null": b"4"}


def test_a_pass_sees_one_moment_whatever_is_written_meanwhile(db):
    before = {b"%04d" % n: b"x" * 50 for n in range(1000)}
    db.put_many(before)
    items, values = iter(db.items()), iter(db.values())
    db.clear()
    assert (dict(items), list(values)) == (before, list(before.values()))


def test_formats_convert_keys_and_values(db):
    typed = db.table("t", keys="text", values="json")
    typed["é"] = {"a": [1, None, "ü"]}
    assert typed.setdefault("nothing") is None
    assert typed.add("n", 2) == typed["n"] == 2
    assert typed.get("nothing", 7) is None
    assert typed.get_many(["nothing", "absent"], 7) == [None, 7]
    assert typed.popitem(last=True) == ("é", {"a": [1, None, "ü"]})
    typed["é"] = {"a": "ü"}
    assert db.table("t", values="text")["é"] == '{"a":"ü"}'
    with pytest.raises(ValueError, match="JSON compliant"):
        typed["x"] = float("nan")


def test_pop_keeps_a_value_that_it_cannot_decode(db):
    db["k"] = "not json"
    with pytest.raises(json.JSONDecodeError):
        db.table("main", values="json").pop("k")
    assert db["k"] == b"not json"


def test_a_batch_with_a_bad_item_writes_nothing(db):
    with pytest.raises(TypeError):
        db.put_many([("a", "1"), ("b", 2)])
    with pytest.raises(latchwork.LimitError):
        db.put_many([("a", "1"), ("b" * 2001, "2")])
    assert not db


def test_a_large_value_comes_back_whole(db):
    value = os.urandom((256 if LONG else 3) << 20)
    db["k" * 2000] = value
    assert db["k" * 2000] == next(iter(db.values())) == value


def test_a_pickle_comes_back_as_bytes(db):
    db["k"] = pickle.dumps([1])
    assert db["k"] == pickle.dumps([1])


def test_shelve_stores_objects(path):
    with shelve.Shelf(db := latchwork.open(path)) as shelf:
        shelf["é"] = {1: {2, 3}}
        shelf["gone"] = 1
        del shelf["gone"]
    assert db.closed
    with shelve.Shelf(latchwork.open(path), writeback=True) as shelf:
        shelf["é"][1].add(4)
    with shelve.Shelf(latchwork.open(path)) as shelf:
        assert (dict(shelf), len(shelf), shelf.get("gone")) == ({"é": {1: {2, 3, 4}}}, 1, None)
