import pytest

pytest.register_assert_rewrite("support")

from support import Driver  # noqa: E402


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LATCHWORK_REGION", raising=False)


@pytest.fixture
def start():
    """`start(RELEASED)` or `start(CURRENT)` gives a driver, which does not outlive the test."""
    drivers = []

    def start_driver(build):
        drivers.append(Driver(build))
        return drivers[-1]

    yield start_driver
    for driver in drivers:
        driver.kill()
