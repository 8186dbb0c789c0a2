"""Calls that waited under 0.1.0, and its standing approvals, name a tool by the digest of its definition."""

import pytest

from tests.harness import local_host

DEFINITIONS = {
    "tasks.discover": "79c9d136a416",
    "experiments.save": "620ca65a6453",
    "experiments.list": "224fd98b49d2",
    "experiments.read": "604440dcc9a3",
    "experiments.prepare": "5c4fee15cbd2",
    "simulation.start": "816b909c296a",
    "evidence.list": "2e453e3eefb3",
    "evidence.read": "1c274a467a0c",
    "evidence.compare": "5c156727580d",
    "artifacts.read": "77504ab8748e",
}


@pytest.mark.anyio
async def test_a_tool_that_only_gained_optional_fields_is_still_the_one_that_was_approved(tmp_path):
    async with local_host(tmp_path) as local:
        tools = local.host.registry.tools
        assert {name: tools[name].definition[:12] for name in DEFINITIONS} == DEFINITIONS
