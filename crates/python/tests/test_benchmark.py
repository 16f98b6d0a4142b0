import re
import subprocess
import sys

import pytest

from support import ROOT

BENCHES = ROOT / "crates/python/benches"


def test_the_benchmark_replaces_its_table_and_leaves_nothing_behind(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before.\n<!-- python:table -->\nstale\n<!-- /python:table -->\nAfter.\n")
    options = ["--processes=2", "--seconds=0.02", "--repeats=1", "--keys=100", f"--dir={tmp_path}"]
    subprocess.run([sys.executable, BENCHES / "compare.py", *options, f"--page={page}"], check=True)
    text = page.read_text()
    assert text.startswith("Before.\n<!-- python:table -->\n| ")
    assert text.endswith("\n<!-- /python:table -->\nAfter.\n")
    assert ("stale" in text, text.count(" | 2 | ")) == (False, 4)
    assert list(tmp_path.iterdir()) == [page]


def test_the_benchmark_of_structures_has_each_figure(tmp_path):
    options = ["--seconds=0.05", "--repeats=1", "--keys=1000", "--consumers=4", "--depth=200", "--no-valkey"]
    command = [sys.executable, BENCHES / "structures.py", *options, f"--dir={tmp_path}", "--no-save"]
    rows = [
        line for line in subprocess.check_output(command, text=True).splitlines() if line.startswith("| ")
    ]
    assert len(rows) == 12 and all(row.split(" | ")[1][0].isdigit() for row in rows[1:])
    assert list(tmp_path.iterdir()) == []


def test_the_benchmark_of_asyncio_has_each_figure(tmp_path):
    options = ["--seconds=0.05", "--repeats=1", "--keys=100", "--tasks=10", "--waits=10", "--no-valkey"]
    command = [sys.executable, BENCHES / "event_loop.py", *options, f"--dir={tmp_path}", "--no-save"]
    figures = re.findall(r"^\| \w.* \| \d", subprocess.check_output(command, text=True), re.MULTILINE)
    assert len(figures) == 8 and list(tmp_path.iterdir()) == []


def test_the_benchmark_of_django_has_each_figure(tmp_path):
    options = ["--seconds=0.02", "--repeats=1", "--keys=20", "--no-valkey", "--no-save"]
    command = [sys.executable, BENCHES / "django_caches.py", *options, f"--dir={tmp_path}"]
    rows = re.findall(
        r"^\| `\w+`(?: \| \d\S*){5} \|$", subprocess.check_output(command, text=True), re.MULTILINE
    )
    assert len(rows) == 3 and list(tmp_path.iterdir()) == []


def test_the_audit_notices_lost_puts_and_wrong_values(path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHES)
    import runs
    import stores

    store, contents = stores.Latchwork(path, durable=False), runs.make_contents(10)
    with store.connect() as connection:
        connection.load(dict.fromkeys(contents, b"wrong"))
    with pytest.raises(runs.AuditError, match="failed"):
        runs.time_gets(store, contents, 1, 0.01, in_snapshot=False)
    real = stores.Connection
    monkeypatch.setattr(stores, "Connection", lambda _put, *others: real(lambda *_: None, *others))
    with pytest.raises(runs.AuditError, match="lost a put"):
        runs.time_puts(store, contents, 1, 0.01)
