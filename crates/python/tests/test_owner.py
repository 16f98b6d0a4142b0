import os
import pickle
import tempfile
from pathlib import Path

import pytest

import latchwork
from support import in_child

USER, GROUP = 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def path():
    """Unlike pytest's own directory, any user can reach this one."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory, "test.db")


def become(user, group):
    os.setgroups([])
    os.setgid(group)
    os.setuid(user)


def owners(path):
    return {(file.stat().st_uid, file.stat().st_gid) for file in [path, *path.iterdir()]}


@needs_root
def test_a_handle_with_an_owner_works_after_root_becomes_that_user(path):
    def serve():
        with latchwork.open(path, owner=(USER, GROUP)) as db:
            become(USER, GROUP)
            for n in range(40):
                db[f"{n}"] = bytes(1 << 20)
            in_child(lambda: db.add("n"))
            with pickle.loads(pickle.dumps(db)) as copy:
                copy.add("n")

    # Also makes every import that `in_child` needs, while the interpreter's files can be read.
    in_child(lambda: latchwork.open(path).close())
    in_child(serve)
    assert owners(path) == {(USER, GROUP)}
    with latchwork.open(path) as db:
        assert (len(db), db["n"]) == (41, b"2")


@needs_root
def test_a_pickle_keeps_the_owner(path):
    with latchwork.open(path, owner=(USER, GROUP)) as db:
        pickled = pickle.dumps(db.table("t"))
    latchwork.open(path, owner=(0, 0)).close()
    assert owners(path) == {(0, 0)}
    pickle.loads(pickled)
    assert owners(path) == {(USER, GROUP)}


@needs_root
def test_an_ordinary_user_cannot_give_a_database_away(path):
    def give():
        become(USER, GROUP)
        with pytest.raises(latchwork.AccessError, match="`owner`"):
            latchwork.open(path, owner=(0, 0))

    latchwork.open(path, owner=(USER, GROUP)).close()
    in_child(give)


@pytest.mark.parametrize(
    ("owner", "error"),
    [
        *[(owner, TypeError) for owner in [5, "ab", b"ab", (), (1,), (1, 2, 3), ("www", "www"), (1, None)]],
        *[(owner, latchwork.InvalidError) for owner in [(-1, 0), (0, -1), (2**32 - 1, 0), (0, 2**80)]],
    ],
)
def test_a_bad_owner_is_named_and_makes_nothing(path, owner, error):
    with pytest.raises(error, match="`owner`"):
        latchwork.open(path, owner=owner)
    assert not path.exists()
