"""Signing in through a provider, and losing what rested on it."""

import jwt
import pytest
from httpx2 import Response

from broker.config import parse_config
from broker.domain.actors import Actor
from broker.domain.errors import SetupError
from broker.domain.grants import User
from broker.state.upstream_tokens import LINKED
from tests.harness import Time, run_cli
from tests.people.team import OFFERS, answer_of, forms_of, team_host

pytestmark = pytest.mark.anyio

QUORUM = """
@id("two") @approval("treasury") @quorum("2")
forbid (principal, action == Action::"experiments.list", resource)
unless { context.approvals.contains("two") };
"""


@pytest.fixture(scope="module")
async def shared(provider, tmp_path_factory):
    async with team_host(tmp_path_factory.mktemp("team"), provider.config() + OFFERS, rules=QUORUM) as team:
        yield team


@pytest.fixture
async def team(shared, provider):
    """Two days on, nobody from an earlier test is active."""
    provider.reset()
    await shared.local.pass_time(2 * 86400)
    return shared


async def is_in(browser):
    return (await browser.go(browser.base + "/inbox")).status_code == 200


async def works(team, tokens):
    return (await team.post(tokens)).status_code == 200


async def test_a_person_is_their_issuer_and_subject_and_never_a_name_or_an_address(team, provider):
    await team.local.add_person("ada", email="ada@example.com", groups=["treasury"])
    claims = {"preferred_username": "ada", "email": "ada@example.com", "email_verified": True}
    first = await team.signed_in(provider.knows("1", "engineers", "owner", "user", " treasury", 7, **claims))
    second = await team.signed_in(provider.knows("2", preferred_username="ada", email="bo@example.com"))
    third = await team.signed_in(provider.knows("3", email="cy@example.com", email_verified=True))
    people = team.local.store.people
    assert len({"ada", first.name, second.name}) == 3
    assert [people.get(each.name).email for each in (first, second, third)] == [None, None, "cy@example.com"]
    assert (people.get(first.name).groups, people.get("ada").groups) == (("engineers",), ("treasury",))
    assert [people.matching(User(id=name)) for name in (first.name, "cy@example.com")] == [None, None]
    assert (await team.signed_in(provider.knows("1", preferred_username="renamed"))).name == first.name


async def test_an_address_passes_to_whoever_has_it_at_the_provider(team, provider):
    def holder(email):
        person = team.local.store.people.matching(User(id=email, tenant=team.host.members.settings.issuer))
        return person and person.name

    first = await team.signed_in(provider.knows("4", email="di@strasse.test", email_verified=True))
    provider.knows("4", email="di.wed@strasse.test", email_verified=True)
    await team.host.members.check_all()
    assert [holder("di@strasse.test"), holder("di.wed@strasse.test")] == [None, first.name]
    await team.signed_in(provider.knows("5", email="di@straße.test", email_verified=True))
    second = await team.signed_in(provider.knows("6", email="di@strasse.test", email_verified=True))
    await team.signed_in(provider.knows("4", email="unproven@strasse.test"))
    assert [holder(f"{n}@strasse.test") for n in ("di", "di.wed", "unproven")] == [second.name, None, None]


async def test_leaving_a_group_ends_its_grants_and_votes_and_no_others(team, provider):
    browser = await team.signed_in(subject := provider.someone("engineers", "analysts", "treasury"))
    wide, narrow = await team.tokens(browser), await team.tokens(browser, "reading")
    agent = await team.local.agent()
    await team.local.resolve(agent, await agent.call("experiments.list"), person=browser.name)
    assert team.local.store.inbox.all()[0].rules[0].approved_by == (browser.name,)
    recorded = len(team.local.receipts)
    await team.host.members.check_all()
    assert (await works(team, wide), len(team.local.receipts)) == (True, recorded)

    provider.knows(subject, "analysts")
    await team.host.members.check_all()
    assert [await works(team, wide), await works(team, narrow), await is_in(browser)] == [False, True, True]
    assert team.local.store.inbox.all()[0].rules[0].approved_by == ()
    (receipt,) = team.local.receipts[recorded:]
    assert (receipt.tool, receipt.detail.by, receipt.detail.person.name) == (
        "set_groups",
        "host",
        browser.name,
    )
    assert receipt.detail.revoked_grants == (wide["grant_id"],)


async def test_one_whom_the_provider_refuses_loses_everything_until_it_admits_them_again(team, provider):
    browser = await team.signed_in(subject := provider.someone("engineers"))
    agent, own = await team.tokens(browser), await team.tokens(browser, None, scope="person")
    assert (await team.post(own, "/v1/person/inbox")).status_code == 200
    provider.removes(subject)
    await team.host.members.check_all()
    assert [await works(team, agent), await is_in(browser)] == [False, False]
    assert (await team.post(own, "/v1/person/inbox")).status_code == 401
    assert team.local.store.people.get(browser.name).groups == ()
    assert (await team.tokens(await team.signed_in(subject)))["id"] == agent["id"]


async def test_a_linked_account_goes_when_the_provider_refuses_someone_long_signed_out(team, provider):
    browser, store = await team.signed_in(subject := provider.someone()), team.local.store
    with store.database:
        store.upstream_tokens.put(("tickets", browser.name, LINKED), b"sealed", 0, None)
        store.credentials.withdraw(Actor("person", browser.name))
    await team.host.members.check_all()
    assert store.upstream_tokens.count_linked("tickets") == 1
    provider.removes(subject)
    await team.host.members.check_all()
    assert store.upstream_tokens.count_linked("tickets") == 0


async def test_one_whom_the_owner_removes_cannot_sign_in_again_until_added(team, provider):
    browser = await team.signed_in(subject := provider.someone("engineers"))
    tokens = await team.tokens(browser)
    await team.local.act("remove_person", name=browser.name)
    assert [await works(team, tokens), await is_in(browser)] == [False, False]
    assert team.local.store.upstream_tokens.get(("sign_in", browser.name, "refresh"), 0) is None
    again = await team.browser().sign_in(team.workbench, subject)
    assert (again.status_code, "removed from this workspace" in again.text) == (403, True)
    await team.local.add_person(browser.name)
    meanwhile = await team.linked(browser.name)
    assert ((await team.signed_in(subject)).name, await is_in(meanwhile)) == (browser.name, False)


OUTAGES = {
    "a gateway's error": Response(503, text="down"),
    "our own secret is wrong": Response(401, json={"error": "invalid_client"}),
    "a token with nothing in it": Response(200, json={}),
    "a page of text": Response(200, text="<h1>Maintenance</h1>"),
}


@pytest.mark.parametrize("outage", OUTAGES)
async def test_in_an_outage_grants_work_on_the_owner_gets_in_and_sessions_end_in_time(team, provider, outage):
    browser = await team.signed_in(provider.someone("engineers"))
    provider.fails_with = OUTAGES[outage]
    team.local.time.advance(11 * 3600)
    agent, own = await team.tokens(browser), await team.tokens(browser, None, scope="person")
    await team.host.members.check_all()
    assert (await team.post(own, "/v1/person/inbox")).status_code == 200
    assert "provider" in team.host.health()["sign_in"]["problem"]

    team.local.time.advance(3601)
    await team.host.members.check_all()
    assert (await team.post(own, "/v1/person/inbox")).status_code == 401
    assert (await team.call(agent))["status"] == "succeeded"
    assert await is_in(await team.linked())
    provider.reset()
    await team.host.members.check_all()
    assert (await works(team, agent), team.host.health()["sign_in"]["problem"]) == (True, None)


async def test_with_no_refresh_token_a_sign_in_counts_for_twelve_hours(team, provider):
    provider.edit_tokens = lambda tokens: {name: tokens[name] for name in tokens.keys() - {"refresh_token"}}
    browser = await team.signed_in(provider.someone("engineers"))
    team.local.time.advance(12 * 3600 - 1)
    tokens = await team.tokens(browser)
    await team.host.members.check_all()
    assert await works(team, tokens)
    team.local.time.advance(2)
    await team.host.members.check_all()
    assert not await works(team, tokens)


async def test_a_check_keeps_a_rotated_token_and_reads_a_new_id_token_of_the_same_person(team, provider):
    given = {}
    provider.edit_tokens = lambda tokens: given.update(tokens) or tokens
    browser = await team.signed_in(provider.someone("engineers"))
    first = jwt.decode(given["id_token"], options={"verify_signature": False})

    async def groups_after(refresh_token, **claims):
        claims = {name: first[name] for name in ("iss", "aud", "sub", "iat", "exp", "nonce")} | claims
        tokens = {"access_token": "a", "refresh_token": refresh_token, "id_token": provider.signed(claims)}
        provider.fails_with = Response(200, json=tokens)
        await team.host.members.check_all()
        return team.local.store.people.get(browser.name).groups

    assert await groups_after("second", groups="analysts") == ("analysts",)
    assert await groups_after("third", groups=["treasury"], sub="another") == ("analysts",)
    assert "refresh_token=second" in provider.last_body


async def test_only_active_people_are_asked_about(team, provider):
    await team.signed_in(provider.someone())
    team.local.time.advance(13 * 3600)
    await team.signed_in(provider.someone())
    provider.reset()
    await team.host.members.check_all()
    assert provider.asked.count("/oauth2/token") == 1


def with_claims(provider, **changes):
    """The provider's own signature, over other claims."""

    def edit(tokens):
        claims = jwt.decode(tokens["id_token"], options={"verify_signature": False})
        return tokens | {"id_token": provider.signed(claims | changes)}

    return edit


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"jti": "harmless"}, None),
        ({"iss": "http://127.0.0.1:1"}, "iss"),
        ({"aud": "another-client"}, "aud"),
        ({"nonce": "another"}, "nonce"),
        ({"exp": 1}, "expired"),
    ],
)
async def test_an_id_token_that_is_not_for_this_sign_in_is_refused_with_the_cause(
    team, provider, changes, said
):
    provider.edit_tokens = with_claims(provider, **changes)
    page = await team.browser().sign_in(f"{team.workbench}/inbox", provider.someone())
    assert (page.status_code == 200) == (said is None)
    assert said is None or said in page.text.partition('role="alert"')[2].partition("</p>")[0]


async def test_the_providers_answer_counts_once_and_only_in_the_browser_that_asked(team, provider):
    async def returning():
        browser = team.browser()
        back = await browser.sign_in(f"{team.workbench}/inbox", provider.someone(), until=team.workbench)
        return browser, back.headers["location"], answer_of(back)

    browser, address, answer = await returning()
    for stranger, changed in [(team.browser(), address), (browser, address.replace(answer["state"], "x"))]:
        refused = await stranger.go(changed)
        assert (refused.status_code, "<code>state</code>" in refused.text) == (400, True)
    assert (await browser.go(address)).status_code == 200
    assert (await browser.go(address)).status_code == 400

    browser, address, other = await returning()
    reused = await browser.go(address.replace(other["code"], answer["code"]))
    assert (reused.status_code, "invalid_grant" in reused.text) == (403, True)
    browser, address, _ = await returning()
    assert "another issuer" in (await browser.go(address + "&iss=http://127.0.0.1:1")).text


async def test_attempts_to_sign_in_are_bounded_and_the_owner_is_not_among_them(team, provider):
    for _ in range(team.host.bounds.sign_ins_per_minute):
        team.host.attempts.count("sign-ins", "127.0.0.1")
    address = f"{team.workbench}/sign-in/provider"
    assert (await team.browser().go(address)).status_code == 429
    assert await is_in(await team.linked())
    team.local.time.advance(60)
    assert (await team.browser().go(address)).status_code == 200


async def test_sign_ins_survive_a_restart_sealed_and_the_record_verifies(provider, tmp_path):
    time, given = Time(), []
    provider.reset()
    provider.edit_tokens = lambda tokens: given.append(tokens) or tokens
    config = provider.config('groups = ["engineers"]') + OFFERS
    async with team_host(tmp_path, config, clock_time=time) as team:
        outsider = await team.browser().sign_in(team.workbench, provider.someone("analysts"))
        assert (outsider.status_code, team.local.store.people.all()) == (403, [])
        browser = await team.signed_in(provider.someone("engineers"))
        tokens = await team.tokens(browser)
    stored = b"".join(file.read_bytes() for file in team.local.workspace.root.glob("state.sqlite*"))
    secrets = [given[-1]["refresh_token"], tokens["access_token"], browser.http.cookies["broker"]]
    assert [secret for secret in secrets if secret.encode() in stored] == []

    provider.fails_with = OUTAGES["a gateway's error"]
    async with team_host(tmp_path, config, clock_time=time) as team:
        back = team.browser()
        back.base, back.http.cookies = browser.base, browser.http.cookies
        assert (await is_in(back), (await team.call(tokens))["status"]) == (True, "succeeded")
        assert forms_of(await back.go(back.base + (await team.application()).path())).keys() == {
            "engineering",
            "reading",
        }
        door = await team.browser().to_provider(team.workbench)
        assert (door.status_code, "provider cannot be reached" in door.text) == (503, True)

    async with team_host(tmp_path, OFFERS, clock_time=time) as team:
        assert not await works(team, tokens)
    verified = run_cli("audit", "verify", "--deep", root=team.local.workspace.root)
    assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[sign_in]\nissuer = "http://login.example.com"\nclient_id = "b"', "https://"),
        ('[sign_in]\nissuer = "https://a.example"\nclient_id = "b"\nclient_secret = "s"', "where it is kept"),
        ('[offers.a]\nallow = ["files.*"]\nfor = 8', "such as 90s"),
        ('[offers.a]\nallow = ["files.*"]\ngroup = ["x"]', "did you mean `groups`"),
        ("[offers.a]\nallow = []", "offers.a.allow"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(text, said):
    with pytest.raises(SetupError, match=said):
        parse_config(text, "broker.toml")
