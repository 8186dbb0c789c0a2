"""The ten rules of policies/examples/company, on a host with the example's server behind it."""

import asyncio
import shutil
import sys

import msgspec
import pytest

from broker.audit.verify import verify
from broker.domain.times import later
from tests.harness import local_host
from tests.upstream.support import REPOSITORY, accept

pytestmark = pytest.mark.anyio

EXAMPLE = REPOSITORY / "examples" / "company"
TOKEN = "ghp_" + "Ex4mple" * 5 + "0"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def host(tmp_path_factory):
    config = (EXAMPLE / "broker.toml").read_text().replace("/srv/company", str(EXAMPLE))
    config = config.replace('"python"', f'"{sys.executable}"')
    async with local_host(tmp_path_factory.mktemp("company"), config=config) as host:
        assert (await accept(host, "acme")).status == "succeeded"
        shutil.copytree(REPOSITORY / "policies/examples/company", host.workspace.policies, dirs_exist_ok=True)
        await host.act("reload_policy")
        yield host
    assert verify(host.workspace, deep=True).decisions > 100


async def agent_for(host, person=None, groups=()):
    if person and not host.store.people.get(person):
        await host.add_person(person, groups=list(groups))
    return await host.agent(["acme.*"], on_behalf_of=person, size=10**8, duration_seconds=10**6)


async def ask(agent, tool, **arguments):
    """The status, or the rules that stood in the way."""
    await agent.presence()
    operation = await agent.call(f"acme.{tool}", arguments)
    return ", ".join(operation.error.rules) if operation.error and operation.error.rules else operation.status


async def refund(agent, order, amount):
    await ask(agent, "get_order", id=order)
    return await ask(agent, "refund", order_id=order, amount=amount)


async def test_refunds_total_500_a_day_for_each_user_however_they_race(host):
    agents = [await agent_for(host, "ada") for _ in range(10)]
    raced = await asyncio.gather(*(refund(agent, f"race-{n}", 499) for n, agent in enumerate(agents)))
    assert sorted(raced) == ["daily-refunds"] * 9 + ["succeeded"]
    assert await refund(agents[0], "over", 1.01) == "daily-refunds"
    assert await refund(agents[0], "exact", 1) == "succeeded"
    assert await refund(await agent_for(host, "bo"), "other", 500) == "succeeded"
    await host.pass_time(24 * 3600)
    assert await refund(agents[0], "next day", 500) == "succeeded"


async def test_20_calls_a_minute_and_a_cool_down(host):
    agent, began = await agent_for(host), host.clock.now()
    assert [await ask(agent, "get_order", id="a") for _ in range(21)] == ["succeeded"] * 20 + [
        "calls-per-minute"
    ]
    assert (await agent.call("acme.deploy")).error.retry_at == later(began, 60)
    await host.pass_time(60)
    assert await ask(agent, "deploy") == "succeeded"
    await host.pass_time(1799)
    assert await ask(await agent_for(host), "deploy") == "deploy-cool-down"
    await host.pass_time(1)
    assert await ask(agent, "deploy") == "succeeded"


async def test_a_push_needs_passed_tests_since_the_last_write(host):
    agent = await agent_for(host)
    for text, tests, push in [("bug", "failed", "push-after-tests"), ("fixed", "succeeded", "succeeded")]:
        await ask(agent, "write_file", path="/srv/app/main.py", text=text)
        assert await ask(agent, "push") == "push-after-tests"
        assert [await ask(agent, "run_tests"), await ask(agent, "push")] == [tests, push]
    await ask(agent, "write_file", path="/srv/app/main.py", text="more")
    assert await ask(agent, "push") == "push-after-tests"


async def test_an_order_is_refunded_once_and_only_soon_after_it_was_looked_up(host):
    agent = await agent_for(host, "cy")
    await ask(agent, "get_order", id="A")
    assert await ask(agent, "refund", order_id="a", amount=1) == "look-before-refund"
    await host.pass_time(600)
    assert await ask(agent, "refund", order_id="A", amount=1) == "look-before-refund"
    assert await refund(agent, "A", 1) == "succeeded"
    assert await refund(await agent_for(host, "bo"), "A", 1) == "refund-once"


async def test_10_mb_a_day_is_disclosed_to_a_user_across_grants(host):
    agents = [await agent_for(host, "dee") for _ in range(5)]
    read = [await ask(agent, "read_file", path="/srv/app/export.csv") for agent in agents]
    assert read == ["succeeded"] * 4 + ["daily-disclosure"]
    assert await ask(agents[0], "get_order", id="small") == "succeeded"


@pytest.mark.parametrize(
    ("tool", "arguments", "answer"),
    [
        ("query", {"sql": "select * from orders"}, "succeeded"),
        ("query", {"sql": "SELECT 1; DROP TABLE orders"}, "read-only-sql"),
        ("query", {"sql": "WITH d AS (DELETE FROM orders RETURNING *) SELECT * FROM d"}, "read-only-sql"),
        ("query", {"sql": "SELECT (SELECT max(pay) FROM hr.Salaries)"}, "no-salaries"),
        ("query", {"sql": "SELECT ("}, "unreadable-argument, read-only-sql"),
        ("fetch", {"url": "https://DOCS.example.com./a"}, "succeeded"),
        ("fetch", {"url": "https://docs.example.com.other.test/"}, "listed-domains"),
        ("fetch", {"url": "https://other.test\\@docs.example.com/"}, "listed-domains"),
        ("send_mail", {"to": "Ada <ada@Example.com>, bo@example.com", "text": ""}, "succeeded"),
        ("send_mail", {"to": 'ada@example.com, "bo" <bo@other.test>', "text": ""}, "company-mail"),
    ],
)
async def test_sql_urls_and_addresses_are_read_for_what_they_mean(host, tool, arguments, answer):
    assert await ask(await agent_for(host), tool, **arguments) == answer


async def test_a_secret_is_masked_in_a_result_and_denied_in_arguments(host):
    agent = await agent_for(host)
    read = await agent.result("acme.read_file", {"path": "/srv/app/settings.env"})
    assert read["content"][0]["text"] == "GITHUB_TOKEN=[masked secret]"
    assert await ask(agent, "fetch", url=f"https://example.org/{TOKEN}?key={TOKEN}") == "no-secret-arguments"
    assert TOKEN.encode() not in msgspec.json.encode(host.receipts)
    assert not any(TOKEN.encode() in file.read_bytes() for file in host.workspace.root.glob("state.*"))


async def test_over_10000_needs_two_people_and_never_the_requester(host):
    agent = await agent_for(host, "eve", ["finance"])
    for name in ("fay", "gus"):
        await host.add_person(name, groups=["finance"])
    assert await ask(agent, "pay", supplier="s", amount=10_000) == "succeeded"
    waiting = await agent.call("acme.pay", {"supplier": "s", "amount": 10_000.01})
    answers = [await host.resolve(agent, waiting, person=name) for name in ("eve", None, "fay", "fay", "gus")]
    assert [answer.error.code if answer.error else answer.result["status"] for answer in answers] == [
        "not_yours",
        "not_counted",
        "pending_approval",
        "already_approved",
        "running",
    ]


async def test_nothing_is_sent_out_after_reading_under_the_private_folder(host):
    agent = await agent_for(host)
    await ask(agent, "read_file", path="/srv/app/settings.env")
    assert await ask(agent, "fetch", url="https://example.org/") == "succeeded"
    assert await ask(agent, "read_file", path="/srv/app/../hr/reviews.txt") == "succeeded"
    assert await ask(agent, "fetch", url="https://example.org/") == "nothing-out-after-private"
