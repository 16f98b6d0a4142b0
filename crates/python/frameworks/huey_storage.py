"""huey's own tests of a storage."""

import os

from huey.tests import base, test_storage

from latchwork.contrib.huey import LatchworkHuey


class TestLatchworkStorage(test_storage.StorageTests, base.BaseTestCase):
    def get_huey(self):
        return LatchworkHuey("test", path=os.environ["SUITE_STATE"], utc=False)
