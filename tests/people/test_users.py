import asyncio
import time
from uuid import uuid4

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from broker.connection import read_token
from broker.domain.actors import Actor
from broker.domain.errors import SetupError
from broker.domain.grants import User
from broker.domain.requests import LedgerRequest, WatchRequest
from broker.gate.users import FrontEnds
from tests.people.support import QUESTION, TOOLS, in_the_record, inbox, receipts_of, refused, signed

pytestmark = pytest.mark.anyio


async def test_rules_read_the_person_acted_for_with_their_present_groups(host):
    await host.add_person("dee", groups=["support"])
    agent = await host.agent(TOOLS, on_behalf_of="Dee")
    assert (await agent.call("shop.credit")).status == "succeeded"
    await host.act("set_groups", name="dee", groups=[])
    assert (await agent.call("shop.credit")).error.rules == ("support-only",)


async def test_rules_read_a_signed_user_and_the_record_keeps_no_token(host):
    agent = await host.agent(TOOLS)
    token = signed(agent, "u1", tenant="acme", groups=["support"])
    done = await agent.call("shop.credit", user_context=token)
    assert done.status == "succeeded"
    assert receipts_of(host, done)[0].facts.user == User(id="u1", tenant="acme", groups=("support",))
    assert not in_the_record(host, token)
    for context in (None, signed(agent, "u1"), signed(agent, "u1", tenant="banned", groups=["support"])):
        assert (await agent.call("shop.credit", user_context=context)).error.rules == ("support-only",)


async def test_a_context_that_is_forged_stale_or_another_clients_is_refused(host):
    agent, other, now = await host.agent(TOOLS), await host.agent(TOOLS), int(time.time())
    for token in [
        "not a token",
        signed(other),
        signed(agent, key="some other secret of thirty-two characters"),
        signed(agent, key=None, algorithm="none"),
        signed(agent, iss="stranger"),
        signed(agent, aud=[agent.client_id, other.client_id]),
        signed(agent, iat=now - 600, exp=now - 60),
        signed(agent, iat=now + 600, exp=now + 700),
        signed(agent, exp=now + 86400),
        signed(agent, exp=float("inf")),
        signed(agent, groups="support"),
        *(signed(agent, **{claim: None}) for claim in ("iss", "aud", "sub", "iat", "exp")),
    ]:
        with refused("unauthenticated", "user context"):
            await agent.call("tasks.discover", user_context=token)


async def test_a_grant_can_require_a_user(host):
    agent = await host.agent(TOOLS, require_user=True)
    assert (await agent.call("tasks.discover")).error.rules == ("user-required",)
    assert (await agent.call("tasks.discover", user_context=signed(agent))).status == "succeeded"


async def test_a_grant_for_one_person_cannot_be_used_for_another(host):
    agent = await host.agent(TOOLS, on_behalf_of="bo")
    with refused("invalid_request", "acts for `bo`"):
        await agent.call("shop.credit", user_context=signed(agent, "ada", groups=["support"]))


async def test_one_users_request_is_never_answered_with_anothers_operation(host):
    agent, request_id = await host.agent(TOOLS), uuid4()
    for_ada = await agent.call("shop.close", request_id=request_id, user_context=signed(agent, "ada"))
    assert (
        await agent.call("shop.close", user_context=signed(agent, "bo"))
    ).operation_id != for_ada.operation_id
    with refused("request_conflict"):
        await agent.call("shop.close", request_id=request_id, user_context=signed(agent, "bo"))


async def test_a_context_narrows_the_ledger_to_its_user_and_must_be_genuine(host):
    agent, now = await host.agent(TOOLS), int(time.time())
    mine = await agent.call("tasks.discover", user_context=signed(agent, tenant="acme", groups=["x"]))
    others = [await agent.call("tasks.discover", user_context=token) for token in (signed(agent), None)]

    async def listed(**fields):
        ledger = await host.gate.ledger(agent.client_id, LedgerRequest(**fields))
        return [entry.operation_id for entry in ledger.operations]

    expired = signed(agent, tenant="acme", iat=now - 600, exp=now - 60)
    assert await listed(limit=1, user_context=expired) == [mine.operation_id]
    assert await listed(operation_id=others[0].operation_id, user_context=expired) == []
    assert await listed(operation_id=mine.operation_id) == [mine.operation_id]
    assert await listed(operation_id=mine.operation_id, waiting=True) == []
    assert len(await listed()) == 3
    with refused("unauthenticated", "user context"):
        await listed(user_context="not a token")


async def test_a_namesake_in_another_tenant_is_someone_else(host):
    await host.add_person("eli", tenant="acme")
    agent = await host.agent(TOOLS)
    await agent.call("shop.close", user_context=signed(agent, "eli", tenant="other"))
    assert await inbox(host, "eli") == []
    await agent.call("shop.close", user_context=signed(agent, "eli", tenant="acme"))
    assert len(await inbox(host, "eli")) == 1


async def test_removing_a_person_ends_their_credential_and_the_grants_for_them(host):
    file = host.new_file()
    await host.act("add_person", name="flo", credential_file=file)
    assert host.gate.authenticate(read_token(file), "person").id == "flo"
    agent = await host.agent(TOOLS, on_behalf_of="flo")
    waiting = await agent.call("shop.close")
    assert await host.act("remove_person", name="flo") == {"revoked_grants": [agent.grant_id]}
    assert (await agent.inspect(waiting)).status == "cancelled"
    assert (await agent.call("tasks.discover")).error.rules == ("revoked",)
    with refused("unauthenticated"):
        host.gate.authenticate(read_token(file), "person")


async def test_a_watch_that_outlasts_its_credential_is_told_nothing(host):
    await host.add_person("hal")
    agent = await host.agent(TOOLS, on_behalf_of="hal")
    request = WatchRequest(after=host.store.inbox.position, wait_seconds=30)
    watch = asyncio.create_task(host.host.watching.inbox(Actor("person", "hal"), request))
    await asyncio.sleep(0)
    await host.act("reissue_credential", name="hal", credential_file=host.new_file())
    await agent.call("shop.close")
    with refused("unauthenticated"):
        await watch


async def test_a_watched_inbox_shows_at_once_what_a_new_group_brings(host):
    await host.add_person("ivy")
    waiting = await (await host.agent(TOOLS)).call("shop.refund", {"amount": 500})
    request = WatchRequest(after=host.store.inbox.position, wait_seconds=30)
    watch = asyncio.create_task(host.host.watching.inbox(Actor("person", "ivy"), request))
    await asyncio.sleep(0)
    await host.act("set_groups", name="ivy", groups=["finance"])
    page = await watch
    assert page.position > request.after
    assert waiting.operation_id in [item.operation_id for item in page.items]


async def test_a_reissued_credential_ends_the_old_one_and_nothing_else(host):
    old, new, request_id = host.new_file(), host.new_file(), uuid4()
    added = await host.act(
        "add_person", name="gil", email="gil@example.com", groups=["x"], credential_file=old
    )
    agent = await host.agent(TOOLS, on_behalf_of="gil")
    waiting = await agent.call("shop.close")
    assert (
        await host.perform("reissue_credential", {"name": "gil", "credential_file": old})
    ).error.code == "credential_file"
    assert host.gate.authenticate(read_token(old), "person").id == "gil"

    sessions = host.host.sign_ins
    with host.store.database:
        cookie = sessions.open(Actor("person", "gil"), "")
    assert sessions.find(cookie, "")

    arguments = {"name": "Gil@example.com", "credential_file": new}
    with refused("invalid_request"):
        await host.perform("reissue_credential", arguments, person="gil")
    first, again = [await host.perform("reissue_credential", arguments, request_id=request_id) for _ in "12"]
    assert (first.result, again) == (added, first)
    with refused("unauthenticated"):
        host.gate.authenticate(read_token(old), "person")
    assert not sessions.find(cookie, "")
    assert host.gate.authenticate(read_token(new), "person").id == "gil"
    (receipt,) = (r for r in host.receipts if r.operation_id == str(request_id))
    assert (receipt.tool, receipt.detail.by, receipt.detail.person.name) == (
        "reissue_credential",
        "owner",
        "gil",
    )
    assert read_token(new) not in repr((receipt, first))
    assert (await host.resolve(agent, waiting, person="gil")).status == "succeeded"


@pytest.mark.parametrize(
    "taken", [{"name": "ADA"}, {"name": "Owner"}, {"name": "x", "email": "Ada@example.com"}]
)
async def test_names_and_emails_are_unique(host, taken):
    reply = await host.perform("add_person", {**taken, "credential_file": host.new_file()})
    assert reply.error.code == "name_taken"


@pytest.mark.parametrize(
    ("algorithm", "generate"),
    [
        ("EdDSA", ed25519.Ed25519PrivateKey.generate),
        ("ES256", lambda: ec.generate_private_key(ec.SECP256R1())),
        ("RS256", lambda: rsa.generate_private_key(65537, 2048)),
    ],
)
async def test_a_front_end_signs_with_a_private_key_and_the_token_picks_no_algorithm(
    host, algorithm, generate
):
    agent, key = await host.agent(TOOLS), generate()
    pem = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    front_ends = FrontEnds({"portal": (algorithm, pem.decode())}, 900)
    assert front_ends.user(signed(agent, key=key, algorithm=algorithm), agent.client_id).id == "ada"
    with refused("unauthenticated"):
        front_ends.user(signed(agent), agent.client_id)


@pytest.mark.parametrize(
    "key", [("HS256", "short"), ("EdDSA", "no key"), ("RS256", "-----BEGIN PRIVATE KEY-----")]
)
def test_an_unfit_key_stops_the_host(key):
    with pytest.raises(SetupError, match="front end `portal`"):
        FrontEnds({"portal": key}, 900)


async def test_what_waits_for_a_user_does_not_pass_to_a_namesake_in_another_tenant(host):
    agent = await host.agent(TOOLS)
    await host.add_person("sam")
    user = signed(agent, "sam", tenant="globex")
    waiting = await agent.call("shop.close", user_context=user)
    await agent.call("people.ask_question", QUESTION, user_context=user)
    await host.act("remove_person", name="sam")
    await host.add_person("sam", tenant="acme")
    assert await inbox(host, "sam") == []
    assert (await host.resolve(agent, waiting, person="sam")).error.code == "not_yours"
    await host.act("remove_person", name="sam")
    await host.add_person("sam", tenant="globex")
    assert [item.kind for item in await inbox(host, "sam")] == ["approval", "question"]
    await host.act("remove_person", name="sam")
