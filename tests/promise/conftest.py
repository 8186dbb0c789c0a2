import pytest

from tests.promise.hosts import ForkedHost
from tests.promise.world import World


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def host(tmp_path):
    """A host of the test's own, to kill or to harm."""
    with ForkedHost(tmp_path, config="[simulation]\nworkers = 1\n") as started:
        yield started
