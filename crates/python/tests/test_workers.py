"""A worker ends with `os._exit`. As the last one attached, it must sync its relaxed commits first."""

import os
import subprocess
import sys

import pytest

import latchwork
from support import PATIENCE, is_in_files

# Each worker keeps its handle, since dropping it would close and sync.
PROGRAM = """
import os, sys, threading, time
path, method, handle, runner = os.environ["SCENARIO"].split(",")
kept = []

def open_relaxed():
    import latchwork
    return latchwork.open(path, durability="relaxed")

def keep(db):
    kept.append(db)

def write():
    if not kept:
        keep(open_relaxed())
    kept[0]["k"] = "needle"

def work(db, closed):
    if db is not None:
        keep(db)
    closed.wait()
    if runner == "thread":
        threading.Timer(0.3, write).start()
    elif runner != "executor":
        write()
    if runner == "sys.exit":
        sys.exit(0)

if __name__ == "__main__":
    db = open_relaxed() if handle != "imported there" else None
    import concurrent.futures, multiprocessing
    context = multiprocessing.get_context(method)
    closed = context.Event()
    arguments = (db if handle == "passed" else None, closed)
    if runner == "executor":
        executor = concurrent.futures.ProcessPoolExecutor(1, context, work, arguments)
        written = executor.submit(write)
    else:
        process = context.Process(target=work, args=arguments)
        process.start()
    if db is not None:
        db.close()
    closed.set()
    if runner == "executor":
        written.result()
        executor.shutdown()
    else:
        process.join()
        assert process.exitcode == 0
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize(
    ("handle", "runner"),
    [
        ("passed", "process"),
        ("opened there", "process"),
        ("imported there", "process"),
        ("passed", "executor"),
        ("imported there", "executor"),
        ("passed", "sys.exit"),
        ("passed", "thread"),
    ],
)
def test_the_last_worker_syncs_as_it_ends(path, method, handle, runner):
    program = path.with_name("program.py")
    program.write_text(PROGRAM)
    # Some versions of the fork server import the program without its arguments.
    environment = {**os.environ, "SCENARIO": f"{path},{method},{handle},{runner}"}
    command = [sys.executable, program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    is_synced = is_in_files(path, b"needle")
    with latchwork.open(path) as db:
        assert (done.returncode, done.stderr, db["k"], is_synced) == (0, "", b"needle", True)
