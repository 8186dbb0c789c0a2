import pytest

from tests.harness import local_host


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def local(tmp_path_factory):
    """One host for a module. Each test enrolls its own clients."""
    config = "bounds.page_items = 3\nsimulation.workers = 1"
    async with local_host(tmp_path_factory.mktemp("gate"), config=config) as host:
        yield host
