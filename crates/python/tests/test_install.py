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


def run_readme_example(python, directory):
    (directory / "example.py").write_text(python_blocks("README.md")[0])
    assert run(python, "example.py", cwd=directory)
    assert list(directory.glob("*/latchwork.lock"))


def test_the_readme_example_runs(tmp_path):
    run_readme_example(sys.executable, tmp_path)


@pytest.mark.parametrize("page", ["python", "expiry", "cache", "queue", "lock", "async", "typed"])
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
def test_a_fresh_environment_runs_the_readme_example(tmp_path, monkeypatch, make_package):
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target")))
    # pip compiles the library again, from its own clone, and that is quickest unoptimised.
    quickly = "--config profile.dev.package.latchwork.opt-level=0"
    monkeypatch.setenv("MATURIN_PEP517_ARGS", " ".join([*PROFILE, quickly]))
    package = make_package(tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", "fresh", cwd=tmp_path)
    python = tmp_path / "fresh/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", package, cwd=tmp_path)
    run_readme_example(python, tmp_path)
    [installed] = tmp_path.glob("fresh/lib/*/site-packages/latchwork")
    assert {"py.typed", "_latchwork.pyi", "_latchwork.abi3.so"} <= set(os.listdir(installed))
