"""Interpreters that the package refuses when they import it."""

import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import latchwork
from support import PATIENCE

TRY_IMPORT = """
try:
    import latchwork
except ImportError as error:
    print(error, flush=True)
else:
    with latchwork.open("test.db", values="json") as db:
        db["k"] = [1]
        print(list(db.values()), flush=True)
"""


def output_of(directory, *command):
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_sub_interpreter_is_refused_and_does_the_main_one_no_harm(tmp_path):
    pytest.importorskip("_testcapi")
    source = f"import _testcapi; _testcapi.run_in_subinterp({TRY_IMPORT!r})\n{TRY_IMPORT}"
    lines = output_of(tmp_path, sys.executable, "-c", 2 * source)
    assert lines[1::2] == ["[[1]]", "[[1]]"]
    assert all("does not support sub-interpreters" in line for line in lines[::2])


def test_the_main_interpreter_may_import_the_package_anew(tmp_path):
    forget = "import sys; [sys.modules.pop(name) for name in list(sys.modules) if 'latchwork' in name]"
    assert output_of(tmp_path, sys.executable, "-c", TRY_IMPORT + forget + TRY_IMPORT) == ["[[1]]"] * 2


def test_an_embedded_interpreter_that_is_started_again_is_refused(tmp_path, monkeypatch):
    setting = sysconfig.get_config_var
    if not (config := Path(setting("BINDIR"), f"python{setting('LDVERSION')}-config")).exists():
        pytest.skip("needs the interpreter's development files")
    (tmp_path / "host.c").write_text("""
        #include <Python.h>
        int main(int count, char **arguments) {
            for (int round = 0; round < 2; round++) {
                Py_Initialize();
                if (PyRun_SimpleString(arguments[1]) || Py_FinalizeEx()) return 1;
            }
        }
    """)
    flags = shlex.split(" ".join(output_of(tmp_path, config, "--includes", "--ldflags", "--embed")))
    link = ["cc", "host.c", "-o", "host", *flags, "-rdynamic", "-no-pie", f"-Wl,-rpath,{setting('LIBDIR')}"]
    subprocess.run(link, cwd=tmp_path, check=True)
    monkeypatch.setenv("PYTHONHOME", sys.base_prefix)
    monkeypatch.setenv("PYTHONPATH", str(Path(latchwork.__file__).parents[1]))
    first, second = output_of(tmp_path, "./host", TRY_IMPORT)
    assert first == "[[1]]" and "finalized and initialized again" in second


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("sys._is_gil_enabled = lambda: False", "needs the GIL"),
        ("sys.abiflags = 't'", "a free-threaded CPython cannot load"),
    ],
)
def test_a_simulated_free_threaded_interpreter_is_refused(tmp_path, pretence, message):
    [line] = output_of(tmp_path, sys.executable, "-c", f"import sys; {pretence}\n{TRY_IMPORT}")
    assert message in line
