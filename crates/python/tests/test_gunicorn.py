import itertools
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import latchwork
from latchwork.contrib.huey import LatchworkHuey
from servers import ask_while_workers_are_killed, request
from support import PATIENCE, ROOT, until


@pytest.mark.parametrize("durability", ["durable", "relaxed"])
def test_every_answered_request_is_counted_while_workers_are_killed(path, tmp_path, durability):
    numbers = itertools.count()

    def ask(address, _client):
        if response := request(address, name := f"/{next(numbers)}"):
            worker, count = map(int, response[1].removesuffix(b".").split())
            return {"name": name, "worker": worker, "count": count}

    app = Path(__file__).with_name("counting_app.py")
    environment = {"COUNTING_DB": str(path), "COUNTING_DURABILITY": durability}
    answers, unanswered = ask_while_workers_are_killed(app, 8, environment, tmp_path / "log", ask)

    assert len({answer["count"] for answer in answers}) == len(answers)
    with latchwork.open(path, values="json") as db:
        recorded = dict(db.table("requests", keys="text", values="json").items())
        assert all(recorded.get(answer["name"]) == answer["worker"] for answer in answers)
        assert len(answers) <= len(recorded) == db["recorded"] <= db["count"] <= len(answers) + unanswered
        assert db["masters"] == 1
        db.check()


def test_a_django_site_keeps_its_sessions_counts_limit_and_tasks_while_workers_are_killed(path, tmp_path):
    cookies, visits, losses = defaultdict(str), defaultdict(int), defaultdict(int)

    def ask(address, client):
        if not (response := request(address, "/", Cookie=cookies[client])):
            losses[client] += 1
            return None
        headers, answer = response[0], json.loads(response[1])
        # A request that had no answer may have been counted in the session.
        assert 0 <= answer["your_visits"] - visits[client] - 1 <= losses.pop(client, 0)
        cookies[client], visits[client] = headers["Set-Cookie"].split(";")[0], answer["your_visits"]
        return answer

    site = ROOT / "crates/python/examples/django_site.py"
    environment = {"SITE_STATE": str(path), "SITE_SECRET": "test"}
    command = [sys.executable, "-m", "huey.bin.huey_consumer", "django_site.huey", "-q", "-w2", "-kprocess"]
    huey = LatchworkHuey("site", path=path)
    with subprocess.Popen(command, cwd=site.parent, env=os.environ | environment) as consumer:
        try:
            answers, unanswered = ask_while_workers_are_killed(site, 16, environment, tmp_path / "log", ask)
            until(lambda: not any(huey.storage.queue.stat().values()))
        finally:
            consumer.terminate()
            assert consumer.wait(PATIENCE) == 0

    numbers = {answer["visit"] for answer in answers}
    assert len(answers) == len(numbers) <= max(numbers) <= len(answers) + unanswered
    assert 100 - unanswered <= sum(answer["has_gift"] for answer in answers) <= 100
    assert all(huey.result(answer["task"]) == f"Thank you for visit {answer['visit']}" for answer in answers)
    with latchwork.open(path) as db:
        db.check()
