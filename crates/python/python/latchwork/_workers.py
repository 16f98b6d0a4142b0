"""Has a worker of `multiprocessing` sync as it ends, since `os._exit` skips the library's exit hook."""

import os
import sys
from collections.abc import Callable

from latchwork._pickling import KEEPERS


def install(sync: Callable[[], None]) -> None:
    """Have `sync` called at the end of this process if it is a worker, and of workers forked from it."""
    is_registered = False

    def finish() -> None:
        import threading

        # A worker may wait for its threads after it has run its finalizers, and they may yet commit.
        exempt = (threading.main_thread(), threading.current_thread())
        others = [it for it in threading.enumerate() if it.is_alive() and not it.daemon and it not in exempt]

        def finish_later() -> None:
            for thread in others:
                thread.join()
            finish()

        KEEPERS.clear()
        sync()
        if others:
            threading.Thread(target=finish_later, name="latchwork-exit", daemon=False).start()

    def add_finalizer(_: object = None) -> None:
        nonlocal is_registered
        # Every worker has imported this before it runs any of the program's code.
        util = sys.modules.get("multiprocessing.util")
        if util is None or not hasattr(util, "Finalize"):
            return
        util.Finalize(None, finish, exitpriority=-sys.maxsize)
        # A worker that is only starting is about to forget its finalizers.
        if not is_registered:
            util.register_after_fork(add_finalizer, add_finalizer)
            is_registered = True

    add_finalizer()
    os.register_at_fork(after_in_child=add_finalizer)
