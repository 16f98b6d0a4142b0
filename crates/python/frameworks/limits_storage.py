"""The tests that `limits` has of a storage and of its strategies, without its list of servers."""

import sys
from unittest import mock

import pytest

import latchwork
from latchwork.contrib.limits import AsyncLatchworkStorage, LatchworkStorage

# One module imports it, only to describe a cluster in that list.
sys.modules["redis"] = mock.MagicMock()
from tests import test_storage, test_strategy  # noqa: E402
from tests.aio import test_storage as test_async_storage  # noqa: E402
from tests.aio import test_strategy as test_async_strategy  # noqa: E402

del sys.modules["redis"]


def on(storage, theirs):
    tests = {name: test for name, test in vars(theirs).items() if name.startswith("test_")}
    assert tests
    return type(theirs.__name__, (), tests | {"storage": storage})


@pytest.fixture
def expected_instance(request):
    return request.cls.storage


@pytest.fixture
def uri(expected_instance, tmp_path):
    # A database's first deadline waits for the disk, for which the tests' margins of 30 ms leave no time.
    with latchwork.open(tmp_path) as db:
        db.set("first", "", ttl=1)
        yield f"{expected_instance.STORAGE_SCHEME[0]}://{tmp_path}"


@pytest.fixture
def args():
    return {}


@pytest.fixture
def fixture():
    return None


TestStorage = on(LatchworkStorage, test_storage.TestConcreteStorages)
TestFixedWindow = on(LatchworkStorage, test_strategy.TestFixedWindow)
TestMovingWindow = on(LatchworkStorage, test_strategy.TestMovingWindow)
TestSlidingWindow = on(LatchworkStorage, test_strategy.TestSlidingWindow)
TestAsyncStorage = on(AsyncLatchworkStorage, test_async_storage.TestConcreteStorages)
TestAsyncFixedWindow = on(AsyncLatchworkStorage, test_async_strategy.TestAsyncFixedWindow)
TestAsyncMovingWindow = on(AsyncLatchworkStorage, test_async_strategy.TestAsyncMovingWindow)
TestAsyncSlidingWindow = on(AsyncLatchworkStorage, test_async_strategy.TestAsyncSlidingWindow)
