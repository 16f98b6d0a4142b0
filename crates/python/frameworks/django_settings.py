"""For Django's own tests, and for those of the tasks."""

import os

SECRET_KEY = "test"
INSTALLED_APPS = ["cache", "latchwork.contrib.django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
TASKS = {
    "default": {
        "BACKEND": "latchwork.contrib.django.tasks.LatchworkBackend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {"LOCATION": os.environ["SUITE_STATE"], "MAX_ATTEMPTS": 2},
    }
}
