import gc

import pytest
from hypothesis import settings

from tests import forking, harness, postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

harness.start_broker = forking.Forked

SLOW_FIRST = (
    "tests/upstream/test_examples.py",
    "tests/web/",
    "tests/promise/",
    "tests/mcp/",
    "tests/test_",
    "tests/upstream/",
    "tests/cli/",
    "tests/simulation/",
)
LONG = (
    "tests/api/test_neighbours.py",
    "tests/compatibility/test_programs.py",
    "tests/hooks/",
    "tests/mcp/",
    "tests/ops/",
    "tests/people/",
    "tests/promise/test_power_loss.py",
    "tests/promise/test_several_hosts.py",
    "tests/simulation/",
    "tests/state/test_postgres.py",
    "tests/test_deployment.py",
    "tests/test_failover.py",
    "tests/test_guides.py",
    "tests/test_installation.py",
    "tests/upstream/",
    "tests/web/",
)
"""These mostly drive other processes, and are left to `make test-long`."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """So that no worker is left alone with a slow file at the end. A folder's shared host starts once."""

    def rank(item):
        return next(
            (n for n, start in enumerate(SLOW_FIRST) if item.nodeid.startswith(start)), len(SLOW_FIRST)
        )

    if not postgres.EVERYWHERE:
        items[:] = [item for item in items if not item.get_closest_marker("postgres_in_full")]
    for item in items:
        if item.nodeid.startswith(LONG) or "provider" in item.fixturenames:
            item.add_marker("long")
    items.sort(key=rank)


def pytest_collection_finish():
    """All that is imported stays, and each full collection would walk it again."""
    gc.freeze()


@pytest.fixture(scope="session")
def provider():
    from tests.people.provider import running_provider

    with running_provider() as provider:
        yield provider


@pytest.fixture
def anyio_backend():
    return "asyncio"
