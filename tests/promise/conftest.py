import pytest

from tests.harness import copy_empty_archive
from tests.promise.hosts import ForkedHost
from tests.promise.support import ONE_WORKER, use_small_chunks
from tests.promise.world import World


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    use_small_chunks(monkeypatch.setattr)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def host(tmp_path):
    """A host of the test's own, to kill or to harm."""
    copy_empty_archive(tmp_path / "workspace")
    with ForkedHost(tmp_path, config=ONE_WORKER) as started:
        yield started
