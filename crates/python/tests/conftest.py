import os
import signal

import pytest

import latchwork
from support import FORK, until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.db"


@pytest.fixture
def db(path):
    with latchwork.open(path) as db:
        yield db


def delete_nothing_for_ever(path):
    db = latchwork.open(path, durability="relaxed")
    while True:
        db.discard("absent")


@pytest.fixture
def blocker(db):
    """A process that is stopped holding the one leaf, so that commits wait. Kill it to let them through."""
    process = FORK.Process(target=delete_nothing_for_ever, args=(db.path,))
    process.start()

    def is_caught(probe):
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            probe.discard("absent")
        except latchwork.WaitTimeoutError as error:
            if "page" in str(error):
                return True
        except latchwork.OutcomeUnknownError:
            pass  # It was stopped while it synced the log.
        os.kill(process.pid, signal.SIGCONT)
        return False

    try:
        with latchwork.open(db.path, timeout=0.2) as probe:
            until(lambda: process.pid in probe.stat()["processes"])
            until(lambda: is_caught(probe))
        yield process
    finally:
        process.kill()
        process.join()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


def fail_skip_in_ci(report):
    """CI must have root and every tool, so a skip there is a test that silently never runs."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        _file, _line, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"no test may skip under CI=true. {reason}"
    return report
