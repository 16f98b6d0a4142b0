"""The library's threads are gone while CPython counts threads at a fork, and back straight after."""

import os
import signal

import pytest

from support import finish, is_in_files, start_program, until

# Some versions count threads after the `after_in_parent` callbacks. A program that claims to be
# one is treated as one.
COUNTS_LATE = "sys.hexversion = 0x030D05F0"
versions = pytest.mark.parametrize("version", ["", COUNTS_LATE], ids=["actual", "counts late"])

# This callback is the last to run before a fork, since it is registered before the package's.
COUNT_AT_FORK = """
    def threads():
        return set(os.listdir("/proc/self/task"))
    counts = []
    os.register_at_fork(before=lambda: counts.append(len(threads())))
"""


def run(source, path):
    status, output, errors = finish(start_program(source, path, COUNT_AT_FORK))
    assert (status, errors) == (0, "")
    return output.strip()


@versions
@pytest.mark.parametrize("fork", ["os.fork()", "os.forkpty()[0]"])
def test_a_fork_finds_one_thread_and_gives_no_warning(path, version, fork):
    source = f"""
        import logging, warnings
        warnings.simplefilter("always")
        {version}
        databases = [latchwork.open(path + name, durability="relaxed") for name in ["", "2"]]
        for _ in range(20):
            for db in databases:
                db.add("n")
            assert len(threads()) > 2
            if {fork} == 0:
                os._exit(0)
            os.wait()
        print(counts)
    """
    assert run(source, path) == str([1] * 20)


def test_threads_stay_away_through_later_callbacks_where_they_are_counted_late(path):
    source = f"""
        {COUNTS_LATE}
        db = latchwork.open(path)
        for _ in range(2):
            os.register_at_fork(after_in_parent=lambda: counts.append(len(threads())))
        if os.fork() == 0:
            os._exit(0)
        print(counts, len(threads()) > 1)
    """
    assert run(source, path) == "[1, 1, 1] True"


# Each has `nap` follow the fork, with nothing in between that would make the interpreter look up.
PARENTS = {
    "sleeps": "os.fork() or os._exit(0); nap(1000)",
    "waits": "os.waitpid(os.fork() or signal.pause(), 0)",
    "calls a function from C": "any(map(lambda pid: nap(1000) if pid else os._exit(0), iter(os.fork, -1)))",
    "fails to fork": "fail(os.fork, resource.RLIMIT_NPROC)",
    "fails to open a terminal": "fail(os.forkpty, resource.RLIMIT_NOFILE)",
    "forks in a thread": "threading.Timer(0, lambda: os.fork() or os._exit(0)).start(); nap(1000)",
}


@versions
@pytest.mark.parametrize("parent", PARENTS)
def test_after_a_fork_an_idle_parent_syncs_a_dead_writers_commit(path, version, parent):
    # The limit is lifted before the package's callback, which needs room for a thread.
    lift_limit = """
        import resource
        limits = {}
        os.register_at_fork(after_in_parent=lambda: [resource.setrlimit(*it) for it in limits.items()])
    """
    source = f"""
        {version}
        os.setpgid(0, 0)
        db, nap = latchwork.open(path), time.sleep
        def fail(fork, limit):
            if os.geteuid() == 0 and limit == resource.RLIMIT_NPROC:
                os.setuid(65534)
            limits[limit] = resource.getrlimit(limit)
            resource.setrlimit(limit, (0, limits[limit][1]))
            try:
                fork()
            except OSError:
                nap(1000)
            os._exit(1)
        os.register_at_fork(after_in_parent=lambda: print("forked"))
        {PARENTS[parent]}
    """
    writer = """
        db = latchwork.open(path, durability="relaxed")
        db["k"] = "needle"
        os.kill(os.getpid(), 9)
    """
    path.mkdir()
    if os.geteuid() == 0:
        os.chown(path, 65534, 65534)
    with start_program(source, path, lift_limit) as program:
        try:
            assert program.stdout.readline() == "forked\n"
            assert finish(start_program(writer, path)) == (-signal.SIGKILL, "", "")
            until(lambda: is_in_files(path, b"needle"))
            assert program.poll() is None
        finally:
            os.killpg(program.pid, signal.SIGKILL)
    assert run("print(latchwork.open(path)['k'])", path) == "b'needle'"


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(['true'])",
        "subprocess.run(['true'], preexec_fn=os.getpid)",
        "thread = threading.Timer(0, lambda: os.fork() or os._exit(0)); thread.start(); thread.join()",
    ],
)
def test_threads_are_left_alone_where_that_avoids_no_warning(path, start):
    source = f"""
        import subprocess, warnings
        warnings.simplefilter("ignore")
        db = latchwork.open(path)
        before = threads()
        {start}
        print(len(before) > 1, before <= threads())
    """
    assert run(source, path) == "True True"


@versions
def test_a_child_forks_with_one_thread_too(path, version):
    source = f"""
        {version}
        db = latchwork.open(path)
        for _ in range(3):
            db.add("n")
            assert len(threads()) > 1
            if os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(counts)
    """
    assert run(source, path) == "[1, 1, 1]"


@pytest.mark.parametrize("start", ["", "os.fork() and sys.exit(os.wait()[1])"])
def test_multiprocessing_is_not_imported(path, start):
    source = f"""
        db = latchwork.open(path, durability="relaxed")
        {start}
        db.add("n")
        print("multiprocessing" in sys.modules)
    """
    assert run(source, path) == "False"
