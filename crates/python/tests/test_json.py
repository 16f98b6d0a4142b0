"""The JSON format does what `json.dumps` and `json.loads` do, though it calls their C parts itself."""

import collections
import enum
import json
import subprocess
import sys

import pytest

import latchwork

CYCLE = []
CYCLE.append(CYCLE)


def outcome(function, *arguments, **settings):
    try:
        return function(*arguments, **settings)
    except latchwork.DecodeError as error:
        assert isinstance(error, type(error.__cause__))
        return type(error.__cause__), str(error.__cause__)
    except (TypeError, ValueError) as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "value",
    [
        "é\n\0😀",
        10**30,
        {2: None, True: (1.5,), None: {}},
        collections.OrderedDict(b=1, a=2),
        enum.IntEnum("Number", "ONE").ONE,
        pytest.param(["x"] * 200_000, id="many chunks"),
        [float("nan")],
        {(1,): 2},
        {1},
        CYCLE,
    ],
)
def test_a_value_is_written_as_by_dumps(db, value):
    def write():
        db.table(db, values="json")["k"] = value
        return db["k"].decode()

    settings = {"separators": (",", ":"), "ensure_ascii": False, "allow_nan": False}
    assert outcome(write) == outcome(json.dumps, value, **settings)


@pytest.mark.parametrize(
    "text", ["", " ", ' \t["é"]\r\n', '"😀 "', "1 2", "[1", "[1,]", "\f1", "1\f", "\ufeff1", "-Infinity"]
)
def test_a_value_is_read_as_by_loads(db, text):
    db["k"] = text
    assert outcome(db.table(db, values="json").get, "k") == outcome(json.loads, text)


def test_json_works_without_its_c_parts(db):
    source = """if True:
        import sys
        sys.modules["_json"] = None
        import latchwork
        db = latchwork.open(sys.argv[1], values="json")
        db["copy"] = db["k"]
    """
    db["k"] = '{"é": [1, 2]}'
    subprocess.run([sys.executable, "-c", source, db.path], check=True)
    assert db["copy"] == '{"é":[1,2]}'.encode()
