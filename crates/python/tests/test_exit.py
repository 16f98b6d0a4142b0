"""Use while the interpreter exits, when nothing can be imported and modules are being emptied."""

import pytest

import latchwork
from support import finish, start_program

# Each is the program's first use of what it needs. `db` is open, and holds {"k": "[1]", "bad": "[1"}.
USES = {
    "write JSON": ("db.table('t', values='json').setdefault('a', {'é': [1.5, None]})", "{'é': [1.5, None]}"),
    "read JSON": ("db.table(db, values='json').pop('k')", "[1]"),
    "compare JSON": ("db.table(db, values='json').compare_and_swap('k', [1.0], 2)", "True"),
    "bad JSON": ("db.table(db, values='json')['bad']", "JSONDecodeError"),
    "not JSON": ("db.table(db, values='json').update(a=db)", "TypeError"),
    "text": ("db.table(db, keys='text', values='text').popitem()", "('bad', '[1')"),
    "buffer": ("db[view]", "b'[1]'"),
    "views": ("[*db.keys()], [*db.values()][0], [*db.items()][1]", "([b'bad', b'k'], b'[1', (b'k', b'[1]'))"),
    "search views": (
        "'k' in db.keys(), b'[1' in db.values(), ('k', b'') in db.items()",
        "(True, True, False)",
    ),
    "pairs": ("db.put_many([('a', '1')]), db.get_many(['a'])", "(None, [b'1'])"),
    "not pairs": ("db.put_many([1])", "TypeError"),
    "copy": ("db.table('t').update(db), db.table('t') == db, db == 1", "(None, True, False)"),
    "transact": ("db.transact(lambda tx: tx.add('n')), db.snapshot()['n']", "(1, b'1')"),
    "watch": ("db.watch().wait(0)", "False"),
    "reports": ("db.stat()['oldest_snapshot'], db.check()['entries']", "(None, 2)"),
    "paths": ("db.backup(path + '2'), open(path + '2', values='json')['k']", "(None, [1])"),
    "reduce": ("db.__reduce__()[0].__name__", "reopen"),
    "KeyError": ("db['missing']", "KeyError"),
    "InvalidError": ("db.add('k')", "InvalidError"),
    "NotFoundError": ("open(path + '2', create=False)", "NotFoundError"),
    "ClosedError": ("db.close(), db['k']", "ClosedError"),
}

# From the earliest moment to the latest.
MOMENTS = {
    "atexit": "import atexit; atexit.register(Last().run)",
    "finalize": "import weakref; weakref.finalize(Last, Last().run)",
    "global": "last = Last()",
    # A module that is still referred to has its globals set to None, one module after another.
    "emptied modules": "import json, pathlib; sys.last = Last(); sys.kept = list(sys.modules.values())",
    "emptied builtins": "import contextvars; contextvars.ContextVar('').set(Last())",
}


def at_exit(db, moment, expression):
    """What `expression` gives, or the name of what it raises. It needs no global or builtin."""
    db.update(k="[1]", bad="[1")
    source = f"""
        class Last:
            def run(self, db=latchwork.open(path), path=path, open=latchwork.open, view=memoryview(b"k"),
                    write=os.write, Failure=BaseException, done=[]):
                if not done:
                    done.append(True)
                    try:
                        outcome = {expression}
                    except Failure as error:
                        outcome = error.__class__.__name__.lstrip("_")
                    write(1, f"{{outcome}}".encode())
            __del__ = run
        {MOMENTS[moment]}
    """
    status, output, errors = finish(start_program(source, db.path))
    assert (status, errors) == (0, "")
    return output


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("use", USES)
def test_a_first_use_works_at_exit(db, moment, use):
    expression, outcome = USES[use]
    assert at_exit(db, moment, expression) == outcome


@pytest.mark.parametrize("moment", ["atexit", "finalize", "global"])
def test_the_path_is_known_for_as_long_as_pathlib_works(db, moment):
    assert at_exit(db, moment, "db.path") == str(db.path)


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_write_at_exit_is_kept(path, moment):
    with latchwork.open(path) as db:
        at_exit(db, moment, "db.table(db, values='json').update(state=[1])")
    with latchwork.open(path) as db:
        assert db["state"] == b"[1]"


@pytest.mark.parametrize(
    "call",
    [
        "db.transact(lambda tx: spin())",
        "db.put_many(spin() for _ in range(1))",
        "db.get_many(spin() for _ in range(1))",
        "db.table(db, values='json').update(a=Slow(a=1))",
        "latchwork.open(Slow())",
    ],
)
def test_the_interpreter_exits_while_a_daemon_thread_runs_python_inside_a_call(db, call):
    source = f"""
        db, inside = latchwork.open(path), threading.Event()
        def spin(*_):
            inside.set()
            while True:
                time.sleep(0.001)
        class Slow(dict):
            items = __fspath__ = spin
        class Last:
            def __del__(self, db=db, sleep=time.sleep):
                sleep(0.1)  # The thread wakes, and the interpreter stops it.
                db.add("n")
        threading.Thread(target=lambda: {call}, daemon=True).start()
        inside.wait()
        sys.last = Last()
    """
    assert finish(start_program(source, db.path)) == (0, "", "")
    assert db["n"] == b"1"


def test_the_interpreter_exits_while_a_greenlet_is_inside_transact(db):
    source = """
        import gevent
        db = latchwork.open(path)
        gevent.spawn(db.transact, lambda tx: (tx.add("lost"), gevent.sleep(1000)))
        gevent.sleep(0)
        class Last:
            def __del__(self, db=db):
                db.transact(lambda tx: tx.add("n"))
        sys.last = Last()
    """
    assert finish(start_program(source, db.path)) == (0, "", "")
    assert db == {b"n": b"1"}
