"""gunicorn on a loopback port, under load, with its workers killed."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from support import LONG, PATIENCE, until

KILLS = 150 if LONG else 12
ANSWERS_BETWEEN_KILLS = 60


@contextlib.contextmanager
def gunicorn(module, workers, environment, log):
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        options = f"--workers {workers} --preload --no-control-socket --timeout {PATIENCE}"
        bind = f"--bind=fd://{listener.fileno()}"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), bind, module.stem],
            cwd=module.parent,
            env=os.environ | environment,
            pass_fds=[listener.fileno()],
            stderr=output,
        )
        try:
            yield listener.getsockname()
        finally:
            server.terminate()
            assert server.wait(2 * PATIENCE) == 0


def request(address, name, **headers):
    """The response's headers and body, or None if the worker died first."""
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=PATIENCE)) as connection:
        try:
            connection.request("GET", name, headers=headers)
            response = connection.getresponse()
            body = response.read()
        except (ConnectionError, http.client.IncompleteRead):
            return None
    assert response.status == 200, body
    return response.headers, body


def ask_while_workers_are_killed(module, workers, environment, log, ask):
    """Each of as many clients calls `ask(address, client)`, for a dict that names its "worker", or None.

    Returns the answers, and how many requests had none. A worker has one request at a time.
    """
    done, answers, unanswered, killed = threading.Event(), [], [], set()

    def load(address, client):
        try:
            while not done.is_set():
                answer = ask(address, client)
                (answers if answer else unanswered).append(answer)
        finally:
            done.set()

    def booted():
        return log.read_text().count("Booting worker")

    with gunicorn(module, workers, environment, log) as address, ThreadPoolExecutor(workers) as pool:
        clients = [pool.submit(load, address, client) for client in range(workers)]
        try:
            until(lambda: booted() >= workers)
            for _ in range(KILLS):
                goal = len(answers) + ANSWERS_BETWEEN_KILLS
                until(lambda goal=goal: len(answers) >= goal or done.is_set())
                victim = until(lambda: (pid := answers[-1]["worker"]) not in killed and pid)
                os.kill(victim, signal.SIGKILL)
                killed.add(victim)
                until(lambda: booted() >= workers + len(killed))
        finally:
            done.set()
            for client in clients:
                client.result()

    print(f"{len(answers)} answered, {len(unanswered)} unanswered, {KILLS} workers killed")
    assert "Traceback" not in log.read_text()
    assert booted() == workers + KILLS
    assert len(unanswered) <= KILLS
    return answers, len(unanswered)
