import asyncio

import pytest

from broker.domain.errors import SetupError
from broker.review.proof import guarantees
from tests.harness import local_host
from tests.policy.helpers import forbid, write
from tests.upstream.support import Scripted, accept, governed, tool, upstream_cli

pytestmark = pytest.mark.anyio

NO_LISTING = forbid("true", '== Action::"experiments.list"', "no-listing")
NOTHING_OUT = forbid("true", 'in Action::"label:outbound"', "nothing-out")


async def test_a_host_starts_and_reloads_only_with_its_guarantees_proved(tmp_path, monkeypatch):
    proofs, prove = [], guarantees.prove
    monkeypatch.setattr(guarantees, "prove", lambda *given: proofs.append(1) or prove(*given))
    folder = write(tmp_path / "workspace/policies", {"guarantees/a.cedar": NO_LISTING})
    with pytest.raises(SetupError, match=r"guarantees/a.cedar:1: the guarantee `no-listing` is broken"):
        async with local_host(tmp_path):
            pass
    async with local_host(tmp_path, rules=NO_LISTING):
        assert len(proofs) == 2
    async with local_host(tmp_path) as host:
        assert len(proofs) == 2
        agent = await host.agent()
        write(folder, {"local.cedar": ""})
        assert (
            "is broken by a call of `experiments.list`" in (await host.perform("reload_policy")).error.message
        )
        assert (await agent.call("experiments.list")).status == "denied"

        write(folder, {"guarantees/a.cedar": ""})
        await host.act("reload_policy")
        assert (await agent.call("experiments.list")).status == "succeeded"
        (change,) = (await host.act("diff_reload"))["changes"]
        assert (change["tool"], change["before"], change["after"]) == ("experiments.list", "deny", "allow")


async def test_tools_that_would_break_a_guarantee_are_not_accepted(tmp_path):
    server = Scripted(tmp_path / "s", tool("send"))
    root = write(tmp_path / "workspace", {"policies/guarantees/a.cedar": NOTHING_OUT})
    async with governed(tmp_path, "") as (host, _):
        write(root, {"broker.toml": server.table(more='band = "standard"\nlabels = ["outbound"]')})
        assert "would not keep a guarantee" in (await accept(host, "s")).error.message
        assert "s.send" not in host.host.registry.tools
    refused = await asyncio.to_thread(upstream_cli, root, "accept", "s", "--yes")
    assert "would not keep a guarantee" in refused.stderr
    async with local_host(tmp_path, rules=NOTHING_OUT) as host:
        assert (await accept(host, "s")).status == "succeeded"
