"""The backend for Django's tasks, with real workers. Django has no tests for a backend of another's."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta

from asgiref.sync import async_to_sync
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.tasks import TaskResultStatus, default_task_backend, signals, task
from django.tasks.exceptions import TaskResultDoesNotExist
from django.test import SimpleTestCase
from django.utils import timezone

from latchwork.contrib.django.tasks import LatchworkBackend, WorkerDiedError
from support import PATIENCE, until

OPTIONS = settings.TASKS["default"]["OPTIONS"]


@task
def divide(dividend, by):
    return dividend / by


@task(queue_name="mail")
async def shout(text):
    return text.upper()


@task
def give_no_json(is_too_long):
    return 10**5000 if is_too_long else {1}


@task
def end_a_child():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(PATIENCE)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return child.exitcode


@task(takes_context=True)
def kill_workers(context, count):
    if context.attempt <= count:
        os.kill(os.getpid(), signal.SIGKILL)
    return context.attempt


@task
def stop_worker():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    return "finished"


def work(*arguments):
    call_command("latchwork_worker", "--until-empty", *arguments)


@contextmanager
def worker(*arguments):
    with subprocess.Popen([sys.executable, "-m", "django", "latchwork_worker", *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


def run_worker(*arguments):
    with worker(*arguments) as process:
        return process.wait(PATIENCE)


def finished(result):
    until(lambda: result.refresh() or result.is_finished)
    return result


class TasksTests(SimpleTestCase):
    def test_tasks_run_by_priority_and_send_their_signals(self):
        sent = []

        def record(signal, task_result, **_):
            sent.append((task_result.status, task_result.args[0]))

        for each in [signals.task_enqueued, signals.task_started, signals.task_finished]:
            each.connect(record)
        low, high = divide.enqueue(1, by=2), divide.using(priority=5).enqueue(6, by=3)
        work()
        assert sent == [
            ("READY", 1),
            ("READY", 6),
            ("RUNNING", 6),
            ("SUCCESSFUL", 6),
            ("RUNNING", 1),
            ("SUCCESSFUL", 1),
        ]
        assert (finished(low).return_value, divide.get_result(high.id).return_value) == (0.5, 2)
        assert low.enqueued_at < low.started_at == low.last_attempted_at < low.finished_at
        assert divide.get_result(high.id).task.priority == 5

    def test_an_async_task_waits_for_a_worker_of_its_queue(self):
        result = async_to_sync(shout.aenqueue)("hello")
        work()
        assert shout.get_result(result.id).status == TaskResultStatus.READY
        work("--queue=mail")
        assert finished(result).return_value == "HELLO"

    def test_a_failure_is_recorded_and_the_worker_goes_on(self):
        results = [divide.enqueue(1, by=0), give_no_json.enqueue(False), give_no_json.enqueue(True)]
        renamed, missing = divide.enqueue(1, by=1), divide.enqueue(1, by=1)
        rows = default_task_backend._rows
        rows[renamed.id] |= {"function": "no.such.task"}
        del rows[missing.id]
        with self.assertLogs("django.tasks", "ERROR") as logs:
            work()
        errors = [finished(result).errors[0].exception_class for result in results]
        assert errors == [ZeroDivisionError, TypeError, ValueError] and len(logs.records) == 5
        assert rows[renamed.id]["status"] == "FAILED"

    def test_a_tasks_child_process_can_be_terminated(self):
        result = end_a_child.enqueue()
        assert run_worker("--until-empty") == 0 and finished(result).return_value == -signal.SIGTERM

    def test_a_killed_workers_task_runs_again_until_its_attempts_are_used_up(self):
        once, always = kill_workers.enqueue(1), kill_workers.enqueue(99)
        assert [run_worker() for _ in range(3)] == [-signal.SIGKILL] * 3
        with self.assertLogs("django.tasks", "ERROR"):
            until(lambda: work() or all(each.refresh() or each.is_finished for each in (once, always)))
        assert (finished(once).return_value, finished(always).attempts) == (2, 2)
        assert always.errors[0].exception_class is WorkerDiedError

    def test_a_sleeping_worker_runs_a_deferred_task_and_ends_on_a_signal(self):
        with worker() as process:
            finished(divide.enqueue(1, by=1))
            moment = timezone.now() + timedelta(seconds=0.3)
            assert finished(divide.using(run_after=moment).enqueue(1, by=1)).started_at >= moment
            process.terminate()
            assert process.wait(PATIENCE) == 0

    def test_a_signal_lets_the_current_task_finish_and_no_other_begin(self):
        current, following = stop_worker.enqueue(), divide.enqueue(1, by=1)
        assert run_worker() == 0 and finished(current).return_value == "finished"
        assert divide.get_result(following.id).attempts == 0
        work()

    def test_a_result_expires_only_once_it_is_finished(self):
        with self.settings(
            TASKS={"default": settings.TASKS["default"] | {"OPTIONS": OPTIONS | {"RESULT_TTL": 0.01}}}
        ):
            result = divide.enqueue(1, by=1)
            time.sleep(0.02)
            result.refresh()
            work()
            time.sleep(0.02)
        for result_id in [result.id, "", "x" * 5000, 7]:
            self.assertRaises(TaskResultDoesNotExist, divide.get_result, result_id)

    def test_a_wrong_setting_or_argument_is_named(self):
        for name, value in {"LOCATION": "", "RESULT_TTL": 0, "MAX_ATTEMPTS": "3", "LEASE": 1}.items():
            with self.assertRaisesRegex(ImproperlyConfigured, f"TASKS.*{name} is wrong"):
                LatchworkBackend("default", {"OPTIONS": OPTIONS | {name: value}})
        for argument in ["--queue=other", "--backend=other"]:
            self.assertRaisesRegex(CommandError, "other", work, argument)
