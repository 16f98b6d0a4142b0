"""A Valkey server of the benchmark's own, on a Unix socket and no port."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import valkey

from runs import AuditError

PROGRAM = "valkey-server"


def version() -> str:
    return subprocess.check_output([PROGRAM, "--version"], text=True).split("v=")[1].split()[0]


def connect(socket: str) -> Any:  # noqa: ANN401
    """Its types cover the blocking client and the asynchronous one together, and so suit neither."""
    return valkey.Valkey(unix_socket_path=socket, single_connection_client=True)


@contextmanager
def serve(directory: Path, durable: bool) -> Iterator[str]:
    """Gives its socket. Either way it writes its log before it replies, and so survives a kill."""
    directory.mkdir()
    # Not in `directory`, since the path of a socket is short.
    with tempfile.TemporaryDirectory() as private:
        socket = f"{private}/socket"
        settings = {
            "port": 0,
            "unixsocket": socket,
            "dir": directory,
            "save": "",
            "appendonly": "yes",
            "appendfsync": "always" if durable else "everysec",
        }
        words = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        server = subprocess.Popen([PROGRAM, *words], stdout=subprocess.DEVNULL)
        try:
            while not is_ready(socket):
                if server.poll() is not None:
                    raise AuditError(f"{PROGRAM} did not start")
                time.sleep(0.01)
            yield socket
        finally:
            server.terminate()
            server.wait()


def is_ready(socket: str) -> bool:
    try:
        with connect(socket) as client:
            return bool(client.ping())
    except valkey.ConnectionError:
        return False
