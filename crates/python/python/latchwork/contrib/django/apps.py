"""The application, which only the command `latchwork_worker` needs."""

from django.apps import AppConfig


class LatchworkConfig(AppConfig):
    name = "latchwork.contrib.django"
    label = "latchwork"
