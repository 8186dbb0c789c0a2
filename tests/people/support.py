"""A workspace with people, a front end, and a shop whose tools need approval."""

import time
from contextlib import asynccontextmanager, contextmanager

import jwt
import msgspec
import pytest
from click.testing import CliRunner

from broker.cli.main import main
from broker.domain.actors import OWNER, Actor
from broker.domain.errors import Refusal
from broker.domain.requests import WatchRequest
from broker.gate.tool import define
from tests.harness import Time, local_host

TOOLS = ["shop.*", "people.*", "agent_conversation.*", "tasks.*"]
SECRET = "a shared secret of more than thirty-two characters"
CONFIG = """
[front_ends.portal]
algorithm = "HS256"
key = { file = "../portal.key" }
"""
RULES = """
@id("large-refund") @approval("finance") @message("refunds over 100 need finance")
forbid (principal, action == Action::"shop.refund", resource)
when { context.input.amount > 100 }
unless { context.approvals.contains("large-refund") };

@id("support-only")
forbid (principal, action == Action::"shop.credit", resource)
unless { context has user && context.user.groups.contains("support") && context.user.tenant != "banned" };
"""
QUESTION = {"prompt": "Which?", "options": [{"id": "a", "label": "This"}, {"id": "b", "label": "That"}]}
TASK = {"title": "Check the invoice", "actions": ["accept", "reject"], "assign_to": {"users": ["ada"]}}
ACTOR = {"actor_id": "helper"}
CLAIM = {**ACTOR, "provider_id": "p", "provider_display_name": "P", "model_id": "m", "reason": "to help"}
APPEND = {**ACTOR, "role": "assistant", "text": "Hello", "redaction_applied": True}


class Order(msgspec.Struct, forbid_unknown_fields=True):
    amount: int = 10


class Stage:
    def __init__(self, folder):
        self.folder, self.time, self.ran = folder, Time(), []
        (folder / "portal.key").write_text(SECRET)

    def shop(self, description):
        async def work(work, order):
            self.ran.append(work.key[1])
            return order

        bands = {"credit": "standard", "refund": "elevated", "close": "critical"}
        return [
            define(f"shop.{name}", description, Order, Order, writes=True, band=band, work=work)
            for name, band in bands.items()
        ]

    @property
    def root(self):
        return self.folder / "workspace"

    @asynccontextmanager
    async def open(self, config="", description="Moves money."):
        """Opening it again is a restart."""
        tools = self.shop(description)
        async with local_host(
            self.folder, config=CONFIG + config, rules=RULES, tools=tools, clock_time=self.time
        ) as host:
            host.ran = self.ran
            yield host

    async def add_people(self, host):
        await host.add_person("ada", email="ada@example.com", groups=["support"])
        await host.add_person("bo", groups=["finance"])
        await host.add_person("cy", groups=["finance", "support"])

    def verify(self):
        """Every receipt that the tests caused is decided again, and its charges added up."""
        done = CliRunner().invoke(main, ["audit", "verify", "--deep", "--root", str(self.root)])
        assert done.exit_code == 0, done.output


def signed(agent, user="ada", *, key=SECRET, algorithm="HS256", **claims):
    now = int(time.time())
    defaults = {"iss": "portal", "aud": agent.client_id, "sub": user, "iat": now, "exp": now + 300}
    return jwt.encode({k: v for k, v in (defaults | claims).items() if v is not None}, key, algorithm)


@contextmanager
def refused(code, match=None):
    with pytest.raises(Refusal, match=match) as caught:
        yield
    assert caught.value.code == code


async def inbox(host, person=None):
    principal = Actor("person", person) if person else OWNER
    return (await host.host.watching.inbox(principal, WatchRequest())).items


async def answer(host, agent, operation, person=None, **arguments):
    target = {"client_id": agent.client_id, "operation_id": operation.operation_id}
    return await host.perform("answer", target | arguments, person=person)


def receipts_of(host, operation):
    return [receipt for receipt in host.receipts if receipt.operation_id == operation.operation_id]


def in_the_record(host, text):
    return text.encode() in msgspec.json.encode(host.receipts)
