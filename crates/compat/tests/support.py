"""The two builds of the driver and the command, and ways to hold a process up."""

import ctypes
import fcntl
import os
import platform
import signal
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

# scripts/check-release builds both, and sets these.
RELEASED_TREE = Path(os.environ["COMPAT_RELEASED_TREE"])
RELEASED = RELEASED_TREE / "target/debug"
CURRENT = Path(os.environ["COMPAT_CURRENT_PROGRAMS"])
# Only a hang takes this many seconds.
PATIENCE = 60
# The numbers of system calls.
SECCOMP, FSYNC, FDATASYNC = {"x86_64": (317, 74, 75), "aarch64": (277, 82, 83)}[platform.machine()]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.005)
    return result


def run(*arguments, build=CURRENT, stdin=b"", status=0):
    """Runs the command, which must end with `status`."""
    command = [build / "latchwork", *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    return done


@contextmanager
def running(*arguments, **options):
    """Starts today's command, and kills it at the end of the block."""
    with subprocess.Popen([CURRENT / "latchwork", *arguments], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_has_fields(report, **types):
    """A report may gain fields, but keeps these, with these types."""
    for name, allowed in types.items():
        assert type(report[name]) in getattr(allowed, "__args__", [allowed]), (name, report[name])


class LibraryError(Exception):
    """A `latchwork::Error` that a driver met."""

    def __init__(self, variant, message):
        super().__init__(f"{variant}: {message}")
        self.variant, self.message = variant, message


class Driver:
    """A process of src/driver.rs. `driver.db_put(table, key, value)` is the request `db_put`."""

    def __init__(self, build):
        self.process = subprocess.Popen([build / "driver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, verb):
        def call(*arguments):
            self.send(verb, *arguments)
            return self.receive()

        return call

    def send(self, *request):
        words = [word if isinstance(word, bytes) else str(word).encode() for word in request]
        lengths = b" ".join(b"%d" % len(word) for word in words)
        self.process.stdin.write(b"".join([lengths, b"\n", *words]))
        self.process.stdin.flush()

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"the driver ended with {self.process.wait()}"
        outcome, *results = (self.process.stdout.read(int(length)) for length in line.split())
        if outcome == b"error":
            raise LibraryError(*(result.decode() for result in results))
        return results

    def die_in(self, *request):
        """Sends a request that must reach the kill point which `internal_kill_at` armed."""
        self.send(*request)
        assert self.process.stdout.readline() == b"", "the kill point was not reached"
        assert self.process.wait() == -signal.SIGKILL

    def kill(self):
        with self.process:
            self.process.kill()


@contextmanager
def opening_held_up(db):
    """Holds the lock that orders opening and closing, as a process stopped in `open` would."""
    with open(f"{db}/latchwork.lock", "r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0))
        yield


def stall_syncs():
    """Makes this process's every `fsync` and `fdatasync` hang, as on a disk that has stopped.

    A seccomp filter refers them to a listener that never answers. Its descriptor must stay open.
    """
    load_call_number, jump_if_equal, give = 0x20, 0x15, 0x06
    allow, ask_listener = 0x7FFF0000, 0x7FC00000
    set_no_new_privileges, set_filter, new_listener = 38, 1, 8
    steps = [
        (load_call_number, 0, 0, 0),
        (jump_if_equal, 2, 0, FSYNC),
        (jump_if_equal, 1, 0, FDATASYNC),
        (give, 0, 0, allow),
        (give, 0, 0, ask_listener),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(*map(ctypes.c_long, [set_no_new_privileges, 1, 0, 0, 0])) == 0
    listener = libc.syscall(*map(ctypes.c_long, [SECCOMP, set_filter, new_listener]), program)
    assert listener >= 0, os.strerror(ctypes.get_errno())
    os.set_inheritable(listener, True)


@contextmanager
def stalled_writer(db):
    """A process that hangs in the sync of its commit. Another must have opened and written `db`."""

    def is_syncing():
        assert process.poll() is None, "the writer ended without a sync"
        call = Path(f"/proc/{process.pid}/syscall").read_text().split()[0]
        return call in [str(FSYNC), str(FDATASYNC)]

    with running("put", db, "stalled", "", preexec_fn=stall_syncs, close_fds=False) as process:
        until(is_syncing)
        yield process
