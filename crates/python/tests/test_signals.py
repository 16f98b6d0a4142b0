import signal

import pytest

from support import finish, start_program, until, until_blocked

# A shell may have started the tests with SIGINT ignored.
HEED_CTRL_C = "signal.signal(signal.SIGINT, signal.default_int_handler)"


@pytest.mark.parametrize("call", ["db.add('n')", "db.transact(lambda tx: tx.add('n'))", "db.drop_table('t')"])
def test_ctrl_c_ends_a_wait_for_a_process(db, blocker, call):
    source = f"""
        {HEED_CTRL_C}
        db = latchwork.open(path)
        try:
            {call}
        except KeyboardInterrupt:
            print(db.get("n"))
    """
    program = start_program(source, db.path)
    until_blocked(db, program.pid)
    program.send_signal(signal.SIGINT)
    assert finish(program) == (0, "None\n", "")
    blocker.kill()
    assert db.add("n") == 1


def test_ctrl_c_ends_a_wait_for_a_change(db):
    source = f"""
        {HEED_CTRL_C}
        watcher = latchwork.open(path).watch()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        watcher.wait()
    """
    status, _, errors = finish(start_program(source, db.path))
    assert (status, errors.split()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


def test_a_handler_can_write_during_a_wait_for_a_change(db):
    source = """
        db = latchwork.open(path)
        watcher = db.watch()
        signal.signal(signal.SIGALRM, lambda *_: db.add("n"))
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        print(watcher.wait(), db["n"])
    """
    assert finish(start_program(source, db.path)) == (0, "True b'1'\n", "")


def test_a_wait_goes_on_after_a_handler_that_tried_to_use_the_database(db, blocker):
    source = """
        db = latchwork.open(path)
        def handle(*_):
            try:
                db.add("n")
            except latchwork.Error as error:
                print(error)
        signal.signal(signal.SIGUSR1, handle)
        print(db.add("n"))
    """
    program = start_program(source, db.path)
    until_blocked(db, program.pid)
    program.send_signal(signal.SIGUSR1)
    assert "a signal handler cannot use a database" in program.stdout.readline()
    blocker.kill()
    program.wait()
    assert program.stdout.readline() == "1\n"
    assert finish(program) == (0, "", "")


def test_a_handler_can_close_and_exit_during_a_wait(db, blocker):
    source = """
        db = latchwork.open(path)
        signal.signal(signal.SIGTERM, lambda *_: (db.close(), sys.exit(7)))
        db.add("n")
    """
    program = start_program(source, db.path)
    until_blocked(db, program.pid)
    program.terminate()
    assert finish(program) == (7, "", "")
    until(lambda: program.pid not in db.stat()["processes"])


def test_a_stream_of_interrupts_leaves_whole_transactions(db):
    source = """
        db, is_armed, interrupts = latchwork.open(path), False, 0
        def interrupt(*_):
            global is_armed
            if is_armed:
                is_armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        while interrupts < 300 or "a" not in db:
            try:
                is_armed = True
                while True:
                    db.transact(lambda tx: (tx.add("a"), tx.add("b")))
            except KeyboardInterrupt:
                interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(db["a"] == db["b"], db.stat()["oldest_snapshot"])
    """
    assert finish(start_program(source, db.path)) == (0, "True None\n", "")


def test_a_child_forked_in_a_handler_never_goes_on_with_its_parents_call(db, blocker):
    source = """
        def handle(*_):
            if child := os.fork():
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.signal(signal.SIGUSR1, handle)
        print(latchwork.open(path).add("n"))
    """
    program = start_program(source, db.path)
    until_blocked(db, program.pid)
    program.send_signal(signal.SIGUSR1)
    assert program.stdout.readline() == "1\n"
    blocker.kill()
    status, _, errors = finish(program)
    assert (status, db["n"]) == (0, b"1")
    assert "forked in a signal handler" in errors
