import multiprocessing
import os
import pickle
import shutil
import signal

import pytest

import latchwork
from support import FORK, PATIENCE, finish, in_child, in_processes, join, start_program


def work(db, table, index):
    table[f"{index}"] = {"pid": os.getpid()}
    return db.add("count")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_handles_pass_to_the_workers_of_a_pool(db, method):
    table = db.table("t", keys="text", values="json")
    with multiprocessing.get_context(method).Pool(3) as pool:
        counts = pool.starmap_async(work, [(db, table, index) for index in range(30)]).get(PATIENCE)
    assert (sorted(counts), len(table)) == (list(range(1, 31)), 30)
    assert {"pid": os.getpid()} not in table.values()


def test_a_pickle_keeps_the_settings_and_survives_a_change_of_directory(db, monkeypatch):
    db["a"] = "[1]"
    monkeypatch.chdir(db.path.parent)
    with latchwork.open(db.path.name, keys="text", values="json", read_only=True) as relative:
        pickled = pickle.dumps(relative)
    monkeypatch.chdir("/")
    with pickle.loads(pickled) as copy:
        assert copy == {"a": [1]}
        with pytest.raises(latchwork.ReadOnlyError):
            copy["b"] = 2
    db.close()
    shutil.rmtree(db.path)
    with pytest.raises(latchwork.NotFoundError):
        pickle.loads(pickled)


def test_each_key_is_popped_once(db):
    keys = [b"%03d" % n for n in range(300)]
    db.put_many(zip(keys, keys, strict=True))

    def drain(index):
        if index % 2:
            return [value for key in keys if (value := db.pop(key, None))]
        popped = []
        with pytest.raises(KeyError):
            while True:
                popped.append(db.popitem()[1])
        return popped

    assert sorted(value for popped in in_processes(6, drain) for value in popped) == keys


def test_setdefault_has_one_winner(db):
    seen = in_processes(6, lambda index: [db.setdefault(f"{n:03}", f"{index}") for n in range(200)])
    assert seen == [list(db.values())] * 6


def test_add_and_compare_and_swap_lose_no_update(db):
    swapped = db.table("swapped", values="json")

    def count(_):
        for _ in range(50):
            db.add("n")
            while not swapped.compare_and_swap("n", old := swapped.get("n"), (old or 0) + 1):
                pass

    in_processes(6, count)
    assert (db["n"], swapped["n"]) == (b"300", 300)


def test_a_watcher_wakes_for_another_process(db):
    watcher = db.watch()
    db.table("unrelated")["a"] = "1"
    assert not watcher.wait(0.25)
    writer = FORK.Process(target=db.add, args=("n",))
    writer.start()
    while "n" not in db:
        assert watcher.wait(PATIENCE)
    join(writer)


def test_a_child_cannot_use_or_end_what_its_parent_began(db):
    db["a"] = "1"
    tx, snapshot, entries, watcher = db.transaction(), db.snapshot(), iter(db), db.watch()
    tx["b"] = "2"

    def child():
        for use in [lambda: tx["a"], tx.commit, lambda: snapshot["a"], entries.__next__, watcher.wait]:
            with pytest.raises(latchwork.ForkedError):
                use()
        db["a"] = "child"
        in_child(lambda: db.add("grandchild"))
        db.close()

    in_child(child)
    in_child(db.close)
    tx.commit()
    assert (snapshot["a"], db) == (b"1", {b"a": b"child", b"b": b"2", b"grandchild": b"1"})


@pytest.mark.parametrize("durability", ["durable", "relaxed"])
@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("os._exit(0)", 0), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)]
)
def test_a_process_that_never_closes_loses_nothing(path, durability, ending, status):
    source = f"""
        db = latchwork.open(path, durability="{durability}")
        for _ in range(100):
            db.add("n")
        unfinished = db.transaction()
        unfinished["n"] = "0"
        {ending}
    """
    assert finish(start_program(source, path)) == (status, "", "")
    with latchwork.open(path) as db:
        assert db["n"] == b"100"


def test_the_interpreter_exits_while_daemon_threads_are_in_calls(db):
    source = """
        db = latchwork.open(path)
        def repeat(work):
            while True:
                work()
        for work in [
            lambda: db.add("n"),
            lambda: db.transact(lambda tx: tx.add("m")),
            lambda: db.pop("m", None),
            lambda: list(db.items()),
            db.table("quiet").watch().wait,
        ]:
            threading.Thread(target=repeat, args=(work,), daemon=True).start()
        while int(db.get("n", 0)) < int(db["goal"]):
            time.sleep(0.001)
    """
    for _ in range(5):
        db["goal"] = str(db.add("n") + 20)
        assert finish(start_program(source, db.path)) == (0, "", "")
    db.check()


def test_a_finalizer_can_write_during_shutdown(db):
    source = """
        class Farewell:
            def __del__(self, db=latchwork.open(path)):
                db.update(bye="1")
        farewell = Farewell()
    """
    assert finish(start_program(source, db.path)) == (0, "", "")
    assert db["bye"] == b"1"
