import contextlib
import http.client
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import latchwork
from support import LONG, PATIENCE, until

WORKERS = CLIENTS = 8
KILLS = 150 if LONG else 12
ANSWERS_BETWEEN_KILLS = 60
MOST_REQUESTS = 1000 * KILLS


@contextlib.contextmanager
def gunicorn(path, durability, log):
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        options = f"--workers {WORKERS} --preload --no-control-socket --timeout {PATIENCE}"
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gunicorn",
                *options.split(),
                f"--bind=fd://{listener.fileno()}",
                "counting_app",
            ],
            cwd=Path(__file__).parent,
            env={**os.environ, "COUNTING_DB": str(path), "COUNTING_DURABILITY": durability},
            pass_fds=[listener.fileno()],
            stderr=output,
        )
        try:
            yield listener.getsockname()
        finally:
            server.terminate()
            assert server.wait(2 * PATIENCE) == 0


def request(address, name):
    """The worker's id and the count that it answered, or None if it died first."""
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=PATIENCE)) as connection:
        try:
            connection.request("GET", name)
            response = connection.getresponse()
            body = response.read()
        except (ConnectionError, http.client.IncompleteRead):
            return None
    assert response.status == 200, body
    return tuple(map(int, body.removesuffix(b".").split()))


@pytest.mark.parametrize("durability", ["durable", "relaxed"])
def test_every_answered_request_is_counted_while_workers_are_killed(path, tmp_path, durability):
    numbers, done, answers, unanswered, killed = itertools.count(), threading.Event(), [], [], set()

    def load(address):
        while not done.is_set() and (number := next(numbers)) < MOST_REQUESTS:
            answer = request(address, name := f"/{number}")
            if answer:
                answers.append((name, *answer))
            else:
                unanswered.append(name)

    log = tmp_path / "gunicorn.log"
    with gunicorn(path, durability, log) as address, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load, address) for _ in range(CLIENTS)]
        try:
            until(lambda: log.read_text().count("Booting worker") >= WORKERS)
            for _ in range(KILLS):
                goal = len(answers) + ANSWERS_BETWEEN_KILLS
                until(lambda goal=goal: len(answers) >= goal)
                victim = until(lambda: (pid := answers[-1][1]) not in killed and pid)
                os.kill(victim, signal.SIGKILL)
                killed.add(victim)
                until(lambda: log.read_text().count("Booting worker") >= WORKERS + len(killed))
        finally:
            done.set()
            for client in clients:
                client.result()

    print(f"{len(answers)} answered, {len(unanswered)} unanswered, {KILLS} workers killed")
    assert "Traceback" not in log.read_text()
    assert log.read_text().count("Booting worker") == WORKERS + KILLS
    assert len(unanswered) <= KILLS
    assert len({count for _, _, count in answers}) == len(answers)
    with latchwork.open(path, values="json") as db:
        recorded = dict(db.table("requests", keys="text", values="json").items())
        assert all(recorded.get(name) == pid for name, pid, _ in answers)
        assert (
            len(answers) <= len(recorded) == db["recorded"] <= db["count"] <= len(answers) + len(unanswered)
        )
        assert db["masters"] == 1
        db.check()
