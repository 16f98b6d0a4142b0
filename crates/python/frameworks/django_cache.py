"""Django's own tests of a cache backend."""

import os

from cache import tests
from django.test import TestCase, override_settings

# Those two bound a cache by its number of entries. Their three tests then skip themselves.
CACHES = tests.caches_setting_for_tests(
    exclude={"cull", "zero_cull"},
    BACKEND="latchwork.contrib.django.LatchworkCache",
    LOCATION=os.environ["SUITE_STATE"],
)


@override_settings(CACHES=CACHES)
class LatchworkCacheTests(tests.BaseCacheTests, TestCase):
    pass
