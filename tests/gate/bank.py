"""A host whose rules, tallies and patterns a test gives, with tools that end as they are told."""

import asyncio
from contextlib import asynccontextmanager

from broker.plugin import Failure, Fields, OutcomeUnknown, ToolError, tool
from tests.harness import local_host


class Order(Fields):
    amount: float | None = None
    account: str | None = None
    say: str = ""
    ending: str = "succeeded"
    until: str | None = None
    """The name of an event to wait for."""


class Said(Fields):
    text: str


def tools(events):
    async def act(order: Order) -> Said:
        """Ends as it is told. It says its text backwards, so that a result can hold what no argument does."""
        text = order.say[::-1]
        if order.until:
            await events.setdefault(order.until, asyncio.Event()).wait()
        if order.ending == "error":
            raise ToolError(text[:30], {"text": text})
        if order.ending != "succeeded":
            raise {"failed": Failure, "unknown": OutcomeUnknown}[order.ending]("no_luck", text)
        return Said(text)

    return [
        *(tool(f"bank.{name}", band="standard")(act) for name in ("pay", "check", "edit")),
        tool("bank.risk")(act),
    ]


def forbid(condition, action='== Action::"bank.pay"', name="mine", notes=""):
    return f'@id("{name}") {notes}\nforbid (principal, action {action}, resource) when {{ {condition} }};\n'


def write(folder, rules=None, tallies=None, patterns=None):
    (policies := folder / "workspace" / "policies").mkdir(parents=True, exist_ok=True)
    for name, text in (("local.cedar", rules), ("tallies.toml", tallies), ("patterns.toml", patterns)):
        if text is not None:
            (policies / name).write_text(text)


@asynccontextmanager
async def bank(folder, rules=None, tallies=None, patterns=None, **options):
    """On leaving, the whole record is decided and added up again."""
    from broker.audit.verify import verify

    write(folder, rules, tallies, patterns)
    events = {}
    async with local_host(folder, tools=tools(events), **options) as host:

        async def finish(agent, operation, name):
            events.setdefault(name, asyncio.Event()).set()
            return await agent.inspect(operation, 10)

        async def teller(**terms):
            return await host.agent(["bank.*", "grants.*"], **{"duration_seconds": 10**7} | terms)

        host.finish, host.teller = finish, teller
        yield host
    verify(host.workspace, deep=True)
