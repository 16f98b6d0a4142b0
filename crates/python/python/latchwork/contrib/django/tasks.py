"""A backend for `django.tasks`, which Django has from 6.0 on.

A task is a row of JSON, and a job that holds the row's key. Enqueuing writes both in one commit, and
the task's outcome commits with the job's acknowledgement. Nothing is pickled.
"""

import json
import logging
import traceback
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db import close_old_connections
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.crypto import get_random_string
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

import latchwork
from latchwork.contrib._settings import ENDLESS_LEASE, ONE_DAY, Settings
from latchwork.contrib.django._options import read_options, shared_database

__all__ = ["LatchworkBackend", "WorkerDiedError"]

_LOGGER = logging.getLogger("django.tasks")
_ID_LENGTH = 32
_TIMES = ("enqueued_at", "started_at", "last_attempted_at", "finished_at")
# The worker counts the attempts, so that it can record the failure.
_NEVER_KEPT_ASIDE = 2**32 - 1

_Row = dict[str, Any]


class WorkerDiedError(Exception):
    """The error of a task whose worker died at each of its attempts."""


def _now() -> str:
    return str(timezone.now().isoformat())


def _time(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text)


class LatchworkBackend(BaseTaskBackend):
    """Tasks that `manage.py latchwork_worker` runs.

    OPTIONS: LOCATION, a directory; RESULT_TTL, the seconds for which a finished task is kept;
    MAX_ATTEMPTS, the workers that may die in one task; DURABILITY; and OPEN, other keywords for
    `latchwork.open`.
    """

    supports_async_task = supports_defer = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        settings = Settings(f"TASKS[{alias!r}]", InvalidTaskBackend)
        options = read_options(
            settings, params, LOCATION=None, RESULT_TTL=ONE_DAY, MAX_ATTEMPTS=3, DURABILITY="durable"
        )
        self._result_ttl, self._max_attempts = options["RESULT_TTL"], options["MAX_ATTEMPTS"]
        if self._result_ttl is not None:
            settings.check_time("RESULT_TTL", self._result_ttl)
        if not isinstance(self._max_attempts, int) or self._max_attempts < 1:
            raise settings.wrong("MAX_ATTEMPTS", f"it is {self._max_attempts!r}; allow at least 1")
        opened = shared_database(settings, options["LOCATION"], options, is_unpickled=False)
        self._database, self._queues = opened.database, opened.queues
        self._rows = self._database.table(f"tasks/{alias}", keys="text", values=(json.dumps, json.loads))

    def _queue(self, name: str) -> "latchwork.Queue[str]":
        full_name = f"{self._rows.name}/{name}"
        if full_name not in self._queues:
            self._queues[full_name] = self._database.queue(
                full_name, values="text", lease=ENDLESS_LEASE, max_attempts=_NEVER_KEPT_ASIDE
            )
        return self._queues[full_name]

    def enqueue(self, task: Task, args: Sequence[object], kwargs: Mapping[str, object]) -> TaskResult:
        self.validate_task(task)
        row: _Row = {
            **dict.fromkeys(_TIMES),
            "function": task.module_path,
            "takes_context": task.takes_context,
            "priority": task.priority,
            "queue_name": task.queue_name,
            "run_after": task.run_after and task.run_after.isoformat(),
            "args": normalize_json(args),
            "kwargs": normalize_json(kwargs),
            "status": TaskResultStatus.READY,
            "enqueued_at": _now(),
            "worker_ids": [],
            "errors": [],
            "return_value": None,
        }
        delay = max(0, task.run_after.timestamp() - timezone.now().timestamp()) if task.run_after else 0
        result_id, queue = get_random_string(_ID_LENGTH), self._queue(task.queue_name)
        with self._database.transaction() as tx:
            tx.table(self._rows)[result_id] = row
            queue.push(result_id, tx, delay=delay, priority=int(task.priority))
        result = self._result(result_id, row, task)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult:
        is_an_id = isinstance(result_id, str) and len(result_id) == _ID_LENGTH and result_id.isalnum()
        if not is_an_id or (row := self._rows.get(result_id)) is None:
            raise TaskResultDoesNotExist(result_id)
        return self._result(result_id, row, self._task(row))

    def _task(self, row: _Row) -> Task:
        found = import_string(row["function"])
        return self.task_class(
            func=found.func if isinstance(found, Task) else found,
            backend=self.alias,
            run_after=_time(row["run_after"]),
            **{name: row[name] for name in ("takes_context", "priority", "queue_name")},
        )

    def _result(self, result_id: str, row: _Row, task: Task) -> TaskResult:
        result = TaskResult(
            task=task,
            id=result_id,
            status=TaskResultStatus(row["status"]),
            args=row["args"],
            kwargs=row["kwargs"],
            backend=self.alias,
            errors=[TaskError(**error) for error in row["errors"]],
            worker_ids=list(row["worker_ids"]),
            **{name: _time(row[name]) for name in _TIMES},
        )
        object.__setattr__(result, "_return_value", row["return_value"])
        return result

    def _run(self, job: "latchwork.Job[str]", worker_id: str) -> None:
        """Runs a claimed task to its end, unless this process dies or is interrupted."""
        try:
            row = self._rows[job.value]
        except (KeyError, latchwork.DecodeError):
            _LOGGER.exception("A job of %s is no task's, and is dropped", self._rows.name)
            job.ack()
            return
        try:
            if job.attempts > self._max_attempts:
                raise WorkerDiedError(f"{self._max_attempts} workers died in {row['function']}")
            now = _now()
            row.update(status=TaskResultStatus.RUNNING, started_at=row["started_at"] or now)
            row.update(last_attempted_at=now, worker_ids=[*row["worker_ids"], worker_id])
            self._rows[job.value] = row
            return_value = normalize_json(self._call(self._result(job.value, row, self._task(row))))
            # A value that cannot be stored fails the task too.
            row = self._finish(job, row, status=TaskResultStatus.SUCCESSFUL, return_value=return_value)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            errors = [{"exception_class_path": path, "traceback": traceback.format_exc()}]
            # In the handler, where Django's logging finds the exception.
            self._announce(job.value, self._finish(job, row, status=TaskResultStatus.FAILED, errors=errors))
        else:
            self._announce(job.value, row)

    def _call(self, result: TaskResult) -> object:
        close_old_connections()
        try:
            task_started.send(type(self), task_result=result)
            context = [TaskContext(task_result=result)] if result.task.takes_context else []
            return result.task.call(*context, *result.args, **result.kwargs)
        finally:
            close_old_connections()

    def _finish(self, job: "latchwork.Job[str]", row: _Row, **outcome: object) -> _Row:
        finished = row | outcome | {"finished_at": _now()}
        with self._database.transaction() as tx:
            tx.table(self._rows).set(job.value, finished, ttl=self._result_ttl)
            job.ack(tx)
        return finished

    def _announce(self, result_id: str, row: _Row) -> None:
        try:
            task = self._task(row)
        except Exception:
            _LOGGER.exception("Task id=%s path=%s cannot be imported", result_id, row["function"])
        else:
            task_finished.send_robust(type(self), task_result=self._result(result_id, row, task))
