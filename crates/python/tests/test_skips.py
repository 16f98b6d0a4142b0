import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "source",
    [
        "def test(): pytest.skip('needs a tool')",
        "@pytest.mark.skipif(True, reason='needs a tool')\ndef test(): pass",
        "pytest.importorskip('no_such_module', reason='needs a tool')",
    ],
)
def test_a_skip_fails_only_in_ci(tmp_path, source):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    (tmp_path / "test_other.py").write_text("def test(): pass\n")

    def run(ci):
        environment = {**os.environ, "CI": ci, "PYTHONPATH": str(Path(__file__).parent)}
        command = [sys.executable, "-m", "pytest", "-p", "conftest"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    elsewhere, in_ci = run(""), run("true")
    assert elsewhere.returncode == 0 and "1 skipped" in elsewhere.stdout
    assert in_ci.returncode != 0 and "no test may skip under CI=true. Skipped: needs a tool" in in_ci.stdout
