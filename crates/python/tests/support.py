"""Processes, threads and patience, for the tests."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

FORK = multiprocessing.get_context("fork")
LONG = os.environ.get("LATCHWORK_LONG") == "1"
ROOT = Path(__file__).resolve().parents[3]
# Only a hang takes this many seconds.
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.005)
    return result


def until_blocked(db, pid=None):
    until(lambda: (pid or os.getpid()) in [client["pid"] for client in db.stat()["blocked"]])


def join(process):
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0


def in_child(function):
    process = FORK.Process(target=function)
    process.start()
    join(process)


def in_processes(count, function):
    """The results of `function(index)` in forked processes that start together."""
    barrier, results = FORK.Barrier(count), FORK.Queue()

    def run(index):
        barrier.wait(PATIENCE)
        results.put((index, function(index)))

    processes = [FORK.Process(target=run, args=(index,), daemon=True) for index in range(count)]
    for process in processes:
        process.start()
    found = dict(results.get(timeout=PATIENCE) for _ in processes)
    for process in processes:
        join(process)
    return [found[index] for index in range(count)]


def is_in_files(path, needle):
    """Whether a commit has left shared memory. The log is written only in order to be synced."""
    return any(needle in file.read_bytes() for file in path.iterdir())


def start_program(source, path, before_import=""):
    """Runs `source` in a new interpreter, where `path` names the database."""
    prelude = "import os, signal, sys, threading, time\npath = sys.argv[1]\n"
    prelude += f"{textwrap.dedent(before_import)}\nimport latchwork\n"
    command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(source), path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(program):
    try:
        output, errors = program.communicate(timeout=PATIENCE)
    finally:
        program.kill()
    return program.returncode, output, errors
