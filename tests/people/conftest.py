import pytest

from tests.people.support import Stage


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    """Opening a host takes a while, so the tests of a module share one, each with clients of its own."""
    stage = Stage(tmp_path_factory.mktemp("people"))
    async with stage.open() as host:
        await stage.add_people(host)
        yield host
    stage.verify()


@pytest.fixture
async def host(shared):
    yield shared
    for item in shared.store.inbox.all():
        await shared.act("stop", client_id=item.client_id, operation_id=item.operation_id)
