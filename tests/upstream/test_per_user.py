"""With `oauth = "per-user"`, a call uses the account of the person that it acts for, and no other."""

import asyncio
import gc
import time
import weakref
from contextlib import asynccontextmanager

import jwt
import pytest

from broker.client import result_of
from broker.domain.errors import Refusal
from broker.ops.outside_checks import check_upstream
from tests.harness import LocalAgent, local_host, terms
from tests.upstream.authorization import authorization_server
from tests.upstream.support import accept
from tests.upstream.test_oauth import log_in

pytestmark = pytest.mark.anyio

KEY = "a front end's key, of 32 characters or more"


@pytest.fixture(scope="module")
def shared_server():
    with authorization_server() as provider:
        yield provider


@pytest.fixture
def server(shared_server):
    shared_server.calls, shared_server.reworded_for = [], set()
    return shared_server


def table(server, more=""):
    return f'[upstreams.s]\nurl = "{server.url}"\noauth = "per-user"\nband = "standard"\n{more}\n'


async def begin(host, server, person, **more):
    url = result_of(await host.perform("start_account_link", {"name": "s", **more}, person=person))["url"]
    return {"name": "s", "callback_url": await asyncio.to_thread(server.visit, url, who=person)}


async def link(host, server, person):
    return result_of(
        await host.perform("finish_account_link", await begin(host, server, person), person=person)
    )


@asynccontextmanager
async def team(folder, server, *people, more=""):
    """A host, and an agent for each of `people`, who have linked their accounts."""
    async with local_host(folder, config=table(server, more)) as host:
        await log_in(host, server)
        assert (await accept(host, "s")).status == "succeeded"
        for person in people:
            await host.add_person(person)
            await link(host, server, person)
        yield host, *[await host.agent(["s.*"], on_behalf_of=person) for person in people]


async def whoami(agent, **fields):
    done = await agent.call("s.whoami", **fields)
    return done.error.code if done.error else done.result["content"][0]["text"]


def health(host):
    return host.host.health()["upstreams"]["s"]


async def test_each_call_runs_as_its_own_person_and_no_token_is_to_be_read(tmp_path, server):
    async with team(tmp_path, server, "ann", "bob") as (host, ann, bob):
        assert (health(host)["linked"], health(host)["connected"]) == (2, 0)
        assert await asyncio.gather(*map(whoami, [ann, bob] * 4)) == ["ann", "bob"] * 4
        server.access.clear()
        assert await asyncio.gather(*map(whoami, [ann, bob] * 2)) == ["ann", "bob"] * 2
        server.access.clear()
        assert (await ann.result("s.tell"))["content"][0]["text"] == "you sent [secret], and hold [secret]"
        found = check_upstream(host.workspace, "s", host.host.config.upstreams["s"], {"s": health(host)})
        assert found.message == "s is per-user, with 3 tools; 2 linked, 2 connected"

        helper = await host.enroll()
        parent = await host.agent(["s.*", "grants.delegate"], on_behalf_of="bob", delegates=[helper])
        part = {"capabilities": ["s.*"], "duration_seconds": 60, "transmission": True}
        part["limits"] = {"tool_calls": 1, "transmission_bytes": 1000}
        given = await parent.result("grants.delegate", {"client_id": helper, "policy": part})
        await (sub := LocalAgent(host, helper, given["grant_id"])).presence()
        assert await whoami(sub) == "bob"
        linked = [each.detail.by for each in host.receipts if each.tool == "finish_account_link"]
        assert linked == ["person:ann", "person:bob"]
    async with local_host(tmp_path) as host:
        assert await whoami(await host.agent(["s.*"], on_behalf_of="ann")) == "ann"
    kept = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert [token for token in server.issued if token.encode() in kept] == []


async def test_with_no_person_or_no_link_nothing_is_sent_and_the_agent_is_told_where_to_link(
    tmp_path, server
):
    async with team(tmp_path, server, "ann") as (host, ann):
        host.host.servers.workbench_urls = ["https://broker.example"]
        await host.add_person("olga", roles=["operator"])
        agents = [await host.agent(["s.*"], on_behalf_of=person) for person in (None, "olga")]
        server.seen.clear()
        for agent, said in zip(agents, ["acts for no person", "`olga` has linked no account"], strict=True):
            error = (await agent.call("s.whoami")).error
            assert (error.code, said in error.message) == ("login_needed", True)
            assert (
                "https://broker.example/accounts, or with `broker upstream login s --credential" in error.hint
            )
        assert server.seen == []

        in_her_name = {"client_id": await host.enroll(), "policy": terms(["s.*"], on_behalf_of="ANN")}
        for action, arguments in ("delegate", in_her_name), ("renew", {"grant_id": ann.grant_id}):
            with pytest.raises(Refusal, match="acts for someone else"):
                await host.perform(action, arguments, person="olga")
        assert "no account to link" in (await host.perform("start_account_link", {"name": "s"})).error.message
        with pytest.raises(Refusal, match="not an address of this Workbench"):
            await host.perform(
                "start_account_link", {"name": "s", "workbench": "https://a.example"}, person="ann"
            )


@pytest.mark.parametrize("trusted", [False, True])
async def test_a_signed_user_needs_the_owners_word_and_an_exact_match(tmp_path, server, monkeypatch, trusted):
    monkeypatch.setenv("KEY", KEY)
    more = "signed_users = true\n" * trusted + '[front_ends.chat]\nalgorithm = "HS256"\nkey = { env = "KEY" }'
    async with team(tmp_path, server, "ann", more=more) as (host, _):
        agent, now = await host.agent(["s.*"]), time.time()
        usual = {"iss": "chat", "aud": agent.client_id, "iat": now, "exp": now + 60}
        users = [{"sub": "ann"}, {"sub": "Ann"}, {"sub": "ann", "tenant": "other"}, {"sub": "eve"}]
        told = [await whoami(agent, user_context=jwt.encode(usual | user, KEY)) for user in users]
        assert told == ["ann" if trusted else "login_needed", *["login_needed"] * 3]


async def test_a_link_ends_only_in_the_account_that_began_it_and_goes_with_its_person(tmp_path, server):
    async with team(tmp_path, server, "ann", "bob") as (host, ann, bob):
        begun = await begin(host, server, "ann")
        assert "unknown" in (await host.perform("finish_account_link", begun, person="bob")).error.message
        assert "unknown" in (await host.perform("finish_upstream_login", begun)).error.message
        assert [await whoami(ann), await whoami(bob)] == ["ann", "bob"]

        await server.revoke_token(next(t for t in server.access.values() if server.whose[t.token] == "bob"))
        assert "`bob` has to link their account at `s` again" in (await bob.call("s.whoami")).error.message
        assert (await host.perform("list_accounts", person="bob")).result == {
            "accounts": {"s": "needs login"}
        }
        assert (await whoami(ann), health(host)["problem"]) == ("ann", None)
        await link(host, server, "bob")
        assert await whoami(bob) == "bob"
        await host.perform("unlink_account", {"name": "s"}, person="bob")
        assert await whoami(bob) == "login_needed"

        await host.act("remove_person", name="ann")
        await host.add_person("ann")
        assert "unknown" in (await host.perform("finish_account_link", begun, person="ann")).error.message
        assert await whoami(await host.agent(["s.*"], on_behalf_of="ann")) == "login_needed"
        assert (health(host)["linked"], health(host)["connected"]) == (0, 0)


async def test_a_slow_login_holds_up_nobody_and_leaves_nothing_to_a_namesake(tmp_path, server, monkeypatch):
    async with team(tmp_path, server, "ann") as (host, _):
        exchange, slow = server.exchange_authorization_code, ["waiting"]

        async def slow_for_ann(client, given):
            while server.whose[given.code] == "ann" and slow:
                slow[:1] = ["reached"] * len(slow)
                await asyncio.sleep(0.01)
            return await exchange(client, given)

        monkeypatch.setattr(server, "exchange_authorization_code", slow_for_ann)
        begun = await begin(host, server, "ann")
        finishing = asyncio.create_task(host.perform("finish_account_link", begun, person="ann"))
        try:
            async with asyncio.timeout(20):
                while slow != ["reached"]:
                    await asyncio.sleep(0.01)
                await host.add_person("bob")
                await link(host, server, "bob")
                await host.act("review_upstream", name="s")
            await host.act("remove_person", name="ann")
            await host.add_person("ann")
        finally:
            slow.clear()
        await finishing
        assert (
            host.store.database.execute("SELECT * FROM upstream_tokens WHERE person = 'ann'").fetchall() == []
        )


async def test_a_tool_that_is_listed_otherwise_to_one_person_is_held_back_for_them_alone(tmp_path, server):
    server.reworded_for = {"bob"}
    async with team(tmp_path, server, "ann", "bob") as (host, ann, bob):
        error = (await bob.call("s.erase")).error
        assert (error.code, "is held back for `bob`" in error.message) == ("tool_changed", True)
        assert [await whoami(ann), await whoami(bob)] == ["ann", "bob"]
        shown = [{tool.id for tool in (await agent.discover()).tools} for agent in (ann, bob)]
        assert shown[0] - shown[1] == {"s.erase"}
        assert (health(host)["held_back"], health(host)["problem"]) == (
            ["erase"],
            "tools are held back for `bob`",
        )
        assert server.calls == ["whoami", "whoami"]


async def test_connections_are_bounded_and_close_when_idle(tmp_path, server):
    more = "[bounds]\naccount_connections = 2\naccount_idle_s = 1"
    async with team(tmp_path, server, "ann", "bob", "cy", more=more) as (host, *agents):
        upstream = host.host.servers.per_user()["s"]
        assert await asyncio.gather(*map(whoami, agents)) == ["ann", "bob", "upstream_unavailable"]
        assert [await whoami(agent) for agent in (agents[0], agents[2])] == ["ann", "cy"]
        assert "bob" not in upstream.connections
        kept = weakref.WeakSet(each._address.scrubber for each in upstream.connections.values())
        assert len(kept) == 2
        async with asyncio.timeout(20):
            while kept:
                await asyncio.sleep(0.6)
                gc.collect()
        assert await whoami(agents[1]) == "bob"


async def test_once_a_shared_upstream_is_accepted_as_per_user_no_call_uses_the_owners_login(tmp_path, server):
    async with local_host(tmp_path, config=table(server).replace("per-user", "shared")) as host:
        await log_in(host, server)
        await accept(host, "s")
        await host.add_person("ann")
        ann = await host.agent(["s.*"], on_behalf_of="ann")
        assert await whoami(ann) == "owner"
        host.workspace.config.write_text(table(server, f'oauth_client = {{ issuer = "{server.origin}" }}'))
        assert (await accept(host, "s")).status == "succeeded"
        assert await whoami(ann) == "login_needed"

        host.host.servers.workbench_urls = ["https://broker.example"]
        begun = await begin(host, server, "ann", workbench="https://broker.example")
        assert begun["callback_url"].startswith("https://broker.example/accounts/s/callback?")
        await host.perform("finish_account_link", begun, person="ann")
        assert await whoami(ann) == "ann"
