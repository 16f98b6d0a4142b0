"""What Django's own tests of a cache leave out: processes, settings, and the async methods."""

import asyncio
import json
import subprocess
import sys
import zlib

import pytest
from django.core.exceptions import ImproperlyConfigured

import latchwork
from latchwork.contrib.django import LatchworkCache
from support import in_processes, until


def make_cache(path, **options):
    return LatchworkCache(path, {"OPTIONS": options})


def test_the_package_imports_no_framework():
    check = "import sys, latchwork.contrib; assert not {'django', 'huey', 'limits'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_add_and_incr_are_atomic_among_processes(path):
    cache = make_cache(path)

    def race(index):
        return [(cache.add(f"k{number}", 0), cache.incr(f"k{number}")) for number in range(200)]

    for outcomes in zip(*in_processes(8, race), strict=True):
        assert sum(has_added for has_added, _ in outcomes) == 1
        assert sorted(total for _, total in outcomes) == list(range(1, 9))


def test_incr_keeps_the_deadline_and_makes_no_key(path):
    cache = make_cache(path)
    cache.set("soon", 0, timeout=0.2)

    def is_gone():
        try:
            cache.incr("soon")
        except ValueError:
            return True

    until(is_gone)
    assert not cache.has_key("soon")


@pytest.mark.parametrize("value", [True, 2**63, -(2**63), "12", b"12", 1.0, None, b"", b"="])
def test_values_that_look_like_counters_keep_their_types(path, value):
    cache = make_cache(path)
    cache.set("key", value, timeout=sys.maxsize)
    assert repr(cache.get("key", "missing")) == repr(value)


def test_the_async_methods_do_as_the_blocking_ones(path):
    cache = make_cache(path, MAX_BYTES=10_000)
    calls = [
        ("add", "n", 1),
        ("add", "n", 2),
        ("incr", "n", 5),
        ("decr", "n"),
        ("incr", "missing"),
        ("set", "text", "old"),
        ("incr", "text"),
        ("set_many", {"text": "large" * 9000, "list": [1]}),
        ("add", "large", "large" * 9000),
        ("get_many", ["n", "text", "list"]),
        ("get_or_set", "new", 7),
        ("touch", "new", -1),
        ("has_key", "new"),
        ("delete", "n"),
        ("clear",),
        ("get", "list", "gone"),
    ]
    expected = [True, False, 6, 5, ValueError, None, TypeError, ["text"], False, {"n": 5, "list": [1]}]
    expected += [7, True, False, True, None, "gone"]

    def outcome(call, name, *arguments):
        try:
            return call(name, *arguments)
        except (TypeError, ValueError) as error:
            return type(error)

    for call in [
        lambda name, *arguments: getattr(cache, name)(*arguments),
        lambda name, *arguments: asyncio.run(getattr(cache, "a" + name)(*arguments)),
    ]:
        assert [outcome(call, *each) for each in calls] == expected


def test_it_keeps_its_bound_and_reports_a_value_that_is_past_it(path, caplog):
    cache = make_cache(path, MAX_BYTES=50_000)
    cache.set_many({str(number): "x" * 1000 for number in range(200)})
    with latchwork.open(path) as db:
        assert 45_000 < sum(db.cache(name).stat()["bytes"] for name in db.caches()) <= 50_000
    cache.set("199", "x" * 50_000)
    assert cache.get("199") is None and "MAX_BYTES" in caplog.text


def test_backends_share_what_they_open_but_follow_the_bound_and_the_directory(path, tmp_path):
    first, second = make_cache(path), make_cache(path)
    assert first._shards is second._shards and first._shared is second._shared
    for bound in [40_000, 80_000, 40_000]:
        make_cache(path, MAX_BYTES=bound).set("key", "old")
        assert sum(shard.stat()["max_bytes"] for shard in first._shards) == bound
    assert in_processes(1, lambda _: asyncio.run(make_cache(path, MAX_BYTES=40_000).aget("key"))) == ["old"]
    path.chmod(0o777)
    with pytest.raises(ImproperlyConfigured, match="chmod"):
        make_cache(path)
    path.rename(tmp_path / "moved")
    assert make_cache(path).add("key", "new")


def test_a_new_directory_is_private_and_one_that_all_may_write_is_refused_for_pickles(path, tmp_path):
    make_cache(path).set("key", "value")
    assert all(each.stat().st_mode & 0o077 == 0 for each in [path, *path.iterdir()])
    (public := tmp_path / "public").mkdir()
    public.chmod(0o777)
    with pytest.raises(ImproperlyConfigured, match=r"LOCATION.*chmod"):
        make_cache(public)
    assert make_cache(public, SERIALIZER="json").add("key", "value")


class Text:
    dumps, loads = staticmethod(str), staticmethod(bytes.decode)


@pytest.mark.parametrize("serializer", ["json", json, Text, Text(), f"{__name__}.Text"])
def test_the_serializer_can_be_replaced(path, serializer):
    cache = make_cache(path, SERIALIZER=serializer)
    cache.set("key", "12")
    assert cache.get("key") == "12"
    with latchwork.open(path) as db:
        assert db.cache(f"django/{zlib.crc32(b':1:key') % 4}")[":1:key"] in (b"=12", b'="12"')


@pytest.mark.parametrize(
    "options",
    [
        {"MAX_BYTES": "1G"},
        {"MAX_BYTES": -1},
        {"MAX_ENTRIES": 300},
        {"SERIALIZER": "no.such"},
        {"SERIALIZER": "os"},
        {"DURABILITY": "none"},
        {"OPEN": {"cache_sise": 1}},
        {"OPEN": {"timeout": -1}},
        {"OPEN": 3},
    ],
)
def test_a_wrong_option_is_named(path, options):
    with pytest.raises(ImproperlyConfigured, match=f"{next(iter(options))} is wrong"):
        make_cache(path, **options)


@pytest.mark.parametrize("location", ["", "file", "file/below", ".", ["a", "b"], 3])
def test_a_wrong_location_is_named(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ImproperlyConfigured, match="LOCATION is wrong"):
        make_cache(location)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
