import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import latchwork


class Wrapped:
    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return self.path


FORMS = {
    "bytes": bytes,
    "str": os.fsdecode,
    "Path": lambda name: Path(os.fsdecode(name)),
    "PathLike of bytes": Wrapped,
    "PathLike of str": lambda name: Wrapped(os.fsdecode(name)),
}
NAMES = [b"plain", "é".encode(), b"\xff\xfe \n"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_path_opens_backs_up_and_pickles(tmp_path, form, name):
    directory = bytes(tmp_path)
    path = directory + b"/" + name
    with latchwork.open(form(path), region_in_directory=True) as db:
        db["k"] = "1"
        db.backup(form(path + b".copy"))
        assert bytes(db.path) == path
        assert os.fsencode(db.stat()["region"]).startswith(path)
        with pickle.loads(pickle.dumps(db)) as again:
            assert (again.path, again["k"]) == (db.path, b"1")
        assert pickle.loads(pickle.dumps(db.table("main")))["k"] == b"1"
    assert sorted(os.listdir(directory)) == [name, name + b".copy"]
    with latchwork.open(form(path + b".copy"), create=False) as copy:
        assert copy["k"] == b"1"
    with pytest.raises(latchwork.NotFoundError):
        latchwork.open(form(path + b".missing"), create=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_names_the_same_directory_in_another_locale(tmp_path, name):
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with latchwork.open(tmp_path / os.fsdecode(name)) as db:
        command = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer).add('n')"]
        subprocess.run(command, input=pickle.dumps(db), env=ascii_only, check=True)
        assert db["n"] == b"1"


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (1, TypeError),
        (bytearray(b"a"), TypeError),
        (Wrapped(1), TypeError),
        ("\ud800", UnicodeEncodeError),
        (b"a\0b", latchwork.Error),
    ],
)
def test_what_is_no_path_is_refused(db, tmp_path, monkeypatch, bad, error):
    monkeypatch.chdir(tmp_path)
    for take_path in [latchwork.open, db.backup]:
        with pytest.raises(error):
            take_path(bad)
    assert os.listdir() == [db.path.name]
