"""What the tests of `limits` itself leave out: processes, its users' keys, and settings."""

import time
import urllib.parse

import flask
import flask_limiter
import limits
import pytest
import slowapi
import starlette.requests
from limits.errors import ConfigurationError, StorageError
from limits.storage import storage_from_string

import latchwork.contrib.limits  # noqa: F401
from support import in_processes

each_strategy = pytest.mark.parametrize("strategy", limits.strategies.STRATEGIES)


def make_limiter(strategy, path):
    return limits.strategies.STRATEGIES[strategy](storage_from_string(f"latchwork://{path}"))


@each_strategy
def test_a_limit_is_exact_among_processes(path, strategy):
    limiter, limit = make_limiter(strategy, path), limits.RateLimitItemPerHour(3)

    def race(_index):
        return [limiter.hit(limit, str(client)) for client in range(300)]

    assert [sum(hits) for hits in zip(*in_processes(8, race), strict=True)] == [3] * 300


def test_a_moving_window_is_exact_while_its_hits_expire(path):
    limiter, limit = make_limiter("moving-window", path), limits.RateLimitItemPerSecond(200)

    def race(_index):
        end, admitted = time.time() + 2.5, []
        while (before := time.time()) < end:
            if limiter.hit(limit):
                admitted.append((before, time.time()))
        return admitted

    hits = [hit for some in in_processes(4, race) for hit in some]
    assert len(hits) > 200
    for start, _ in hits:
        assert sum(start <= before and after < start + 1 for before, after in hits) <= 200


@each_strategy
def test_keys_of_any_length_and_text_are_apart(tmp_path, strategy):
    path = tmp_path / "a b?#é"
    limiter, limit = make_limiter(strategy, urllib.parse.quote(str(path))), limits.RateLimitItemPerHour(1)
    clients = ["a", "a\0", "\ud800", "x" * 100_000, "x" * 100_000 + "y"]
    assert [limiter.hit(limit, client) for client in clients * 2] == [True] * 5 + [False] * 5
    limiter.clear(limit, "a")
    assert [limiter.test(limit, client) for client in clients] == [True] + [False] * 4
    assert limiter.storage.reset() == 4 and path.is_dir()


def test_a_sliding_window_admits_no_more_when_the_clock_steps_back(path, monkeypatch):
    limiter, limit = make_limiter("sliding-window-counter", path), limits.RateLimitItemPerMinute(100)
    for second, admitted in [(0, 100), (61, 2), (59, 0)]:
        monkeypatch.setattr(time, "time", lambda second=second: 6000 + second)
        assert sum(limiter.hit(limit) for _ in range(200)) == admitted


def test_flask_limiter_shares_a_limit(path):
    app = flask.Flask(__name__)
    limiter = flask_limiter.Limiter(lambda: "all", app=app, storage_uri=f"latchwork://{path}")
    app.get("/")(limiter.limit("3/hour")(lambda: "hello"))
    assert sorted(in_processes(5, lambda _: app.test_client().get("/").status_code)) == [200] * 3 + [429] * 2


def test_slowapi_shares_a_limit(path):
    @slowapi.Limiter(lambda: "all", storage_uri=f"latchwork://{path}").limit("3/hour")
    def index(request):
        return 200

    def get(_index):
        try:
            return index(starlette.requests.Request({"type": "http", "method": "GET", "path": "/"}))
        except slowapi.errors.RateLimitExceeded as error:
            return error.status_code

    assert sorted(in_processes(5, get)) == [200] * 3 + [429] * 2


@pytest.mark.parametrize("scheme", ["latchwork", "async+latchwork"])
@pytest.mark.parametrize(
    "rest", ["://", ":///", "://relative/path", ":relative", "://{}?timeout=1", f"://{__file__}"]
)
def test_a_wrong_uri_is_named(path, scheme, rest):
    with pytest.raises(ConfigurationError, match="storage URI"):
        storage_from_string(scheme + rest.format(path))
    assert not path.exists()


def test_a_wrong_option_is_named_and_a_failure_is_wrapped_on_request(path):
    with pytest.raises(ConfigurationError, match="socket_timeout"):
        storage_from_string(f"latchwork://{path}", socket_timeout=1)
    storage = storage_from_string(f"latchwork://{path}", wrap_exceptions=True)
    storage._database.close()
    with pytest.raises(StorageError):
        storage.incr("key", 1)
    assert not storage.check()
