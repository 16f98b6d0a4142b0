import os
import re
import subprocess
import sys

import pytest

from support import LONG, ROOT

PROFILE = ["--profile", "release" if LONG else "dev"]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_readme_examples(python, directory):
    printed = []
    for number, example in enumerate(python_blocks("README.md")):
        (place := directory / f"example-{number}").mkdir()
        (place / "example.py").write_text(example)
        printed.append(run(python, "example.py", cwd=place))
    assert printed == ["1 alice\n", "{'total': 2051325}\n", "sending to ada@example.com\n"]


def test_the_readme_examples_run(tmp_path):
    run_readme_examples(sys.executable, tmp_path)


def test_the_examples_for_frameworks_run(tmp_path):
    check = """
from django.conf import settings
settings.configure(CACHES=CACHES, SESSION_ENGINE=SESSION_ENGINE, SECRET_KEY="test")
from django.contrib.sessions.backends.cache import SessionStore
session = SessionStore()
session["user"] = 7
session.create()
huey.execute(huey.dequeue())
print(SessionStore(session.session_key)["user"], result.get())
"""
    source = "\n".join([*python_blocks("docs/frameworks.md"), check])
    assert run(sys.executable, "-c", source, cwd=tmp_path) == "7 2051325\n"


def test_the_readme_for_a_registry_links_to_the_repository(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.chdir(ROOT)
    from link_to_repository import with_absolute_links

    readme = with_absolute_links((ROOT / "README.md").read_text(), "https://example.com/r", "abc")
    assert "](https://example.com/r/raw/abc/docs/plots/put-durable.svg)" in readme
    assert "](https://example.com/r/blob/abc/docs/durability.md#what-survives)" in readme
    assert not re.search(r"\]\((?!https://)", re.sub(r"```.*?```", "", readme, flags=re.DOTALL))
    code = "```python\ncalls[name](1)\n```"
    assert with_absolute_links(code, "https://example.com/r", "abc") == code


@pytest.mark.parametrize("page", ["python", "expiry", "cache", "queue", "lock", "async", "typed", "changes"])
def test_the_examples_of_the_manual_run_and_have_the_right_types(tmp_path, page):
    (tmp_path / "manual.py").write_text("\n".join(python_blocks(f"docs/{page}.md")))
    run(sys.executable, "manual.py", cwd=tmp_path)
    mypy = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache'}"]
    run(*mypy, f"--config-file={ROOT / 'pyproject.toml'}", "manual.py", cwd=tmp_path)


def make_wheel(directory):
    run(sys.executable, "-m", "maturin", "build", *PROFILE, "--out", directory, cwd=ROOT)
    [wheel] = directory.glob("latchwork-*-abi3-*.whl")
    return wheel


def make_repository(directory):
    """Commits the working tree, so that what the shared build directory gets is up to date."""
    run("git", "init", "--bare", "origin", cwd=directory)
    git = ["git", f"--git-dir={directory / 'origin'}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Test", cwd=ROOT)
    return f"git+{(directory / 'origin').as_uri()}"


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("make_package", [make_wheel, make_repository])
def test_a_fresh_environment_runs_the_readme_examples(tmp_path, monkeypatch, make_package):
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target")))
    # pip compiles the library again, from its own clone, and that is quickest unoptimised.
    quickly = "--config profile.dev.package.latchwork.opt-level=0"
    monkeypatch.setenv("MATURIN_PEP517_ARGS", " ".join([*PROFILE, quickly]))
    package = make_package(tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", "fresh", cwd=tmp_path)
    python = tmp_path / "fresh/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", package, cwd=tmp_path)
    run_readme_examples(python, tmp_path)
    [installed] = tmp_path.glob("fresh/lib/*/site-packages/latchwork")
    assert {"py.typed", "_latchwork.pyi", "_latchwork.abi3.so"} <= set(os.listdir(installed))
