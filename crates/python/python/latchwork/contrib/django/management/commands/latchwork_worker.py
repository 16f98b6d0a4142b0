"""The worker of `latchwork.contrib.django.tasks`."""

import os
import signal
import socket
from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, DEFAULT_TASK_QUEUE_NAME, task_backends
from django.tasks.exceptions import InvalidTaskBackend

from latchwork.contrib.django.tasks import LatchworkBackend

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Command(BaseCommand):
    help = (
        "Runs the tasks of one queue, one at a time, and sleeps while there are none. "
        "SIGINT or SIGTERM ends it after the current task, and a second one at once."
    )
    is_idle = is_stopping = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--backend", default=DEFAULT_TASK_BACKEND_ALIAS, help="an alias in TASKS")
        parser.add_argument("--queue", default=DEFAULT_TASK_QUEUE_NAME, help="one of its QUEUES")
        parser.add_argument("--until-empty", action="store_true", help="end when no task is ready")

    def handle(self, *, backend: str, queue: str, until_empty: bool, **_: Any) -> None:
        try:
            tasks = task_backends[backend]
        except InvalidTaskBackend as error:
            raise CommandError(error) from error
        if not isinstance(tasks, LatchworkBackend):
            raise CommandError(
                f"set BACKEND in TASKS[{backend!r}] to {LatchworkBackend.__module__}.LatchworkBackend"
            )
        if tasks.queues and queue not in tasks.queues:
            raise CommandError(f"--queue {queue} is not among the QUEUES in TASKS[{backend!r}]")
        handlers = {number: signal.signal(number, self.stop) for number in STOP_SIGNALS}

        def restore_handlers() -> None:
            while handlers:
                signal.signal(*handlers.popitem())

        # A task's own child process must end when it is told to.
        os.register_at_fork(after_in_child=restore_handlers)
        try:
            self.work(tasks, queue, until_empty)
        finally:
            restore_handlers()

    def work(self, tasks: LatchworkBackend, queue: str, until_empty: bool) -> None:
        jobs, worker_id = tasks._queue(queue), f"{socket.gethostname()}:{os.getpid()}"
        while True:
            # Before the test, so that a signal is either seen by it or ends the wait.
            self.is_idle = True
            if self.is_stopping or not (job := jobs.claim(0) if until_empty else jobs.claim()):
                return
            self.is_idle = False
            tasks._run(job, worker_id)

    def stop(self, *_: object) -> None:
        self.is_stopping = True
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        if self.is_idle:
            raise SystemExit
