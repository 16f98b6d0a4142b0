"""Keys that sort as their values do, and values through the user's own functions."""

import json
import math
import os
import pickle
import random
import struct
import subprocess
import uuid

import fdb.tuple
import msgpack
import numpy as np
import pydantic
import pytest

import latchwork
from support import LONG, ROOT

SEEDS = [int(os.environ["LATCHWORK_SEED"])] if "LATCHWORK_SEED" in os.environ else range(100 if LONG else 2)


class User(pydantic.BaseModel):
    name: str


USERS = (User.model_dump_json, User.model_validate_json)


def random_int(rng):
    bits = rng.choice([rng.randrange(130), 8 * rng.randrange(18), rng.randrange(2039)])
    return rng.choice([-1, 1]) * rng.choice([rng.getrandbits(bits), 2**bits, 2**bits - 1])


def random_float(rng):
    [number] = struct.unpack("d", rng.randbytes(8))
    return rng.choice([1.0 if math.isnan(number) else number, 0.0, math.inf, -math.inf, rng.random()])


KINDS = [
    random_int,
    random_float,
    lambda rng: "".join(rng.choices("\0aé\uffff\U00010000", k=rng.randrange(4))),
    lambda rng: bytes(rng.choices([0, 1, 255], k=rng.randrange(4))),
    lambda rng: uuid.UUID(int=rng.getrandbits(128)),
    lambda rng: rng.random() < 0.5,
]


def random_tuple(rng, depth=2):
    kinds = [*KINDS, lambda _: None] + [lambda rng: random_tuple(rng, depth - 1)] * depth
    return tuple(rng.choice(kinds)(rng) for _ in range(rng.randrange(3)))


@pytest.mark.parametrize("seed", SEEDS)
def test_keys_are_the_bytes_that_foundationdb_writes(db, seed):
    rng, table = random.Random(seed), db.table("t", keys="tuple")
    keys = {fdb.tuple.pack(key): key for key in (random_tuple(rng) for _ in range(5000))}
    table.put_many((key, b"") for key in keys.values())
    assert list(db.table("t")) == sorted(keys)
    assert repr(list(table)) == repr([keys[packed] for packed in sorted(keys)])


@pytest.mark.parametrize("seed", SEEDS)
def test_keys_sort_as_their_values_do(db, seed):
    rng = random.Random(seed)
    numbers = {random_int(rng) for _ in range(2000)}
    db.table("int", keys="int").put_many((number, b"") for number in numbers)
    assert list(db.table("int", keys="int")) == sorted(numbers)
    assert list(db.table("int", keys="tuple")) == [(number,) for number in sorted(numbers)]
    for index, (one, other) in enumerate((one, other) for one in KINDS for other in KINDS):
        keys = {(one(rng), (other(rng),) * rng.randrange(3))[: rng.randrange(3)] for _ in range(200)}
        table = db.table(str(index), keys="tuple", durability="relaxed")
        table.put_many((key, b"") for key in keys)
        assert list(table) == sorted(keys)
        start, stop = rng.sample(sorted(keys), 2)
        assert list(table.range(start, stop, keys_only=True)) == sorted(k for k in keys if start <= k < stop)
        assert list(table.prefix(start, keys_only=True)) == sorted(
            k for k in keys if k[: len(start)] == start
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_rust_writes_the_same_bytes(path, seed):
    command = ["cargo", "run", "--quiet", "--example", "typed_keys", path, str(seed)]
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    with latchwork.open(path) as db:
        keys = [
            (
                text,
                number,
                bytes(data),
                *struct.unpack("d", struct.pack("Q", bits)),
                tuple(pair),
                uuid.UUID(int=name),
            )
            for text, number, data, bits, pair, name in db.table("keys", values="json").values()
        ]
        db.table("ours", keys="tuple").put_many((key, b"") for key in keys)
        assert list(db.table("ours")) == list(db.table("keys")) == [fdb.tuple.pack(key) for key in keys]
        assert len(keys) == 2000


def test_a_bad_key_is_refused_with_its_cause(db):
    numbers, tuples, endless = db.table("n", keys="int"), db.table("t", keys="tuple"), []
    endless.append(endless)
    for table, key, error, words in [
        (numbers, "1", TypeError, "must be an int, not str"),
        (numbers, 1.0, TypeError, "not float"),
        (numbers, 1 << 2040, latchwork.LimitError, "255 bytes"),
        (tuples, 1, TypeError, "must be a tuple"),
        (tuples, ({},), TypeError, "not dict"),
        (tuples, (endless,), latchwork.LimitError, "inside each other"),
        (tuples, ("x" * 2000,), latchwork.LimitError, "2,000"),
    ]:
        with pytest.raises(error, match=words):
            table[key] = b""
    with pytest.raises(KeyError) as caught:
        tuples[1, 2]
    assert caught.value.args == ((1, 2),)
    numbers[np.int32(7)] = tuples[(1,)] = b"v"
    assert numbers.get_many([7]) == tuples.get_many(((1,),)) == [b"v"]


def test_a_pair_of_functions_codes_the_values_of_tables_caches_and_queues(db):
    ada = User(name="Ada")
    users, cache, queue = (
        db.table("t", values=USERS),
        db.cache("c", values=USERS),
        db.queue("q", values=USERS),
    )
    users["k"] = cache["k"] = ada
    queue.push(ada)
    assert (
        users["k"]
        == cache["k"]
        == queue.claim().value
        == db.transact(lambda tx: tx.table(users).pop("k"))
        == ada
    )
    db.table("t")["k"] = ' {"name": "Ada"}'
    assert users.compare_and_swap("k", ada, User(name="Grace")) and not users.compare_and_swap("k", ada, None)
    packed = db.table("packed", keys="int", values=(msgpack.packb, msgpack.unpackb))
    packed[1] = {"a": [b"b"]}
    with pytest.raises(TypeError, match="result of `encode`"):
        db.table("t", values=(len, len))["k"] = "value"
    with pytest.raises(TypeError, match="pair of functions"):
        db.table("t", values=(len,))
    assert pickle.loads(pickle.dumps(packed))[1] == {"a": [b"b"]}


@pytest.mark.parametrize(
    ("values", "also"), [(USERS, ValueError), ("json", json.JSONDecodeError), ("text", UnicodeDecodeError)]
)
def test_a_value_that_does_not_decode_names_its_place_and_is_not_lost(db, values, also):
    bad = b"\xff" if values == "text" else b"{"
    db.table("users", keys="tuple")["a", 7] = db.cache("c")["k"] = bad
    number, table = db.queue("q").push(bad), db.table("users", keys="tuple", values=values)
    for read in [
        lambda: table["a", 7],
        lambda: list(table.values()),
        table.popitem,
        lambda: table.get_many([("a", 7)]),
    ]:
        with pytest.raises(latchwork.DecodeError, match=r"entry \('a', 7\) of the table 'users'") as caught:
            read()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, also) and (copy.table, copy.key) == ("users", ("a", 7))
    assert list(table) == [("a", 7)]
    with pytest.raises(latchwork.DecodeError, match="'k' of the cache 'c'"):
        db.cache("c", values=values)["k"]
    with pytest.raises(latchwork.DecodeError, match=f"job {number} of the queue 'q'"):
        _ = db.queue("q", values=values).claim().value
    with pytest.raises(latchwork.DecodeError, match="not an integer"):
        list(db.table("users", keys="int"))
