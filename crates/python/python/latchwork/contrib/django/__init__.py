"""Django's cache on latchwork. The module `tasks` has a backend for its tasks."""

from latchwork.contrib.django._cache import LatchworkCache

__all__ = ["LatchworkCache"]
