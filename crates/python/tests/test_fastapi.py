"""The example, as a real server on loopback."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

from support import PATIENCE, ROOT


def test_long_polls_are_answered_by_a_worker_in_another_process(tmp_path):
    examples, processes = ROOT / "crates/python/examples", []

    def start(*arguments, **options):
        environment = {**os.environ, "PYTHONPATH": str(examples), "PYTHONDONTWRITEBYTECODE": "1"}
        processes.append(
            subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=environment, **options)
        )

    def request(method, target, body=None):
        connection = HTTPConnection(*listener.getsockname(), timeout=PATIENCE)
        try:
            connection.request(
                method, target, body and json.dumps(body), {"Content-Type": "application/json"}
            )
            return json.load(connection.getresponse())
        finally:
            connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(60) as pool:
        try:
            start(
                "-m", "uvicorn", "fastapi_app:app", f"--fd={listener.fileno()}", pass_fds=[listener.fileno()]
            )
            # More than a pool of threads has, and each write comes while the earlier ones wait.
            numbers = (request("POST", "/texts", {"text": "word " * words}) for words in range(60))
            polls = [pool.submit(request, "GET", f"/reports/{number}") for number in numbers]
            assert not any(poll.done() for poll in polls)
            start(examples / "fastapi_app.py")
            assert [poll.result() for poll in polls] == [{"words": words} for words in range(60)]
        finally:
            for process in processes:
                process.kill()
                process.wait()
