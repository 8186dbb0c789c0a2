"""The host as an authorization server, here with no provider."""

import asyncio
import json
import ssl
from uuid import uuid4

import pytest
from httpx2 import Response

from broker.domain.tokens import token_digest
from tests.audit.scribe import query
from tests.harness import GOAL
from tests.people.provider import loopback_server
from tests.people.team import OFFERS, REDIRECT, Application, answer_of, forms_of, team_host

pytestmark = pytest.mark.anyio

CONFIG = f"""{OFFERS}
[offers.broken]
groups = ["engineers"]
allow = ["files.*"]

[tools."experiments.list"]
labels = ["private"]
"""
RULES = """
@id("enough") forbid (principal, action == Action::"tasks.discover", resource)
when { context.tally.looks > 7 };
@id("tainted") forbid (principal, action == Action::"tasks.discover", resource)
when { context.seen.contains("private") };
"""


@pytest.fixture(scope="module")
async def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "workspace/policies").mkdir(parents=True)
    (folder / "workspace/policies/tallies.toml").write_text('[looks]\ntools = ["tasks.discover"]')
    async with team_host(folder, CONFIG, rules=RULES) as team:
        yield team


@pytest.fixture
async def browser(team, request):
    team.local.time.advance(60)
    await team.local.add_person(name := request.node.name[-60:], groups=["engineers"])
    browser = await team.linked(name)
    browser.name = name
    return browser


def refusal(reply):
    return reply["error"], reply["error_description"]


async def test_a_401_leads_to_the_metadata_under_the_name_that_was_used(team):
    name = team.url.replace("127.0.0.1", "localhost")
    headers = {"host": name.removeprefix("https://")}
    challenge = (await team.http.post("/mcp", headers=headers)).headers["www-authenticate"]
    assert challenge == f'Bearer resource_metadata="{name}/.well-known/oauth-protected-resource/mcp"'
    resource = (await team.http.get("/.well-known/oauth-protected-resource/mcp", headers=headers)).json()
    assert (resource["resource"], resource["authorization_servers"]) == (f"{name}/mcp", [team.url])


async def test_consent_makes_a_client_and_a_grant_whose_receipts_name_the_person(team, browser):
    application, recorded = await team.application(client_name="Editor"), len(team.local.receipts)
    page = await browser.go(browser.base + application.path())
    for words in (
        "8h",
        "experiments.save",
        "5 calls",
        "will be sent to this client",
        "no tool <code>files.*",
    ):
        assert words in page.text
    assert list(team.host.health()["offers"]) == ["broken"]
    answer = answer_of(await browser.allow(page, "engineering"))
    assert (answer["state"], answer["iss"]) == ("a b", team.url)
    enrolled, delegated, consented = receipts = team.local.receipts[recorded:]
    by = f"person:{browser.name}"
    assert [(r.tool, r.detail.by) for r in receipts] == [("enroll", by), ("delegate", by), ("consent", by)]
    grant = delegated.detail.grant
    assert (grant.client_id, grant.on_behalf_of) == (enrolled.detail.client.client_id, browser.name)
    assert (consented.grant_id, consented.detail.arguments["application"]) == (grant.grant_id, "Editor")
    assert not (await team.mcp(await application.redeem(answer["code"]))).json()["result"].get("isError")
    await team.tokens(browser, None, scope="person")
    consents = "SELECT person, grant_id, offer, application FROM access_changes WHERE change = 'consented'"
    assert (await asyncio.to_thread(query, team.local.workspace, consents))[-2:] == [
        (browser.name, grant.grant_id, "engineering", "Editor"),
        (browser.name, None, None, None),
    ]


async def test_an_offer_is_open_only_to_its_groups_and_the_owner(team, browser):
    path = (await team.application()).path()
    page = await browser.go(browser.base + path)
    await team.local.act("set_groups", name=browser.name, groups=["analysts"])
    assert (await browser.allow(page, "engineering")).status_code == 403
    assert forms_of(await browser.go(browser.base + path)).keys() == {"reading"}
    changed = forms_of(page)["reading"] | {"decision": "allow", "stamp": "of other terms"}
    assert "has changed since it was shown" in (await browser.go(page.url, changed)).text
    declined = await browser.go(page.url, changed | {"decision": "deny"})
    assert answer_of(declined)["error"] == "access_denied"

    tokens = await team.tokens(owner := await team.linked())
    assert (await team.post(tokens)).json()["grants"][0]["on_behalf_of"] is None
    page = await owner.go(owner.base + (await team.application("")).path(scope="person"))
    assert (await owner.allow(page, None)).status_code == 403


async def test_no_further_registration_or_offer_escapes_a_budget_a_tally_or_a_label(team, browser):
    first, second, other = [await team.tokens(browser, o) for o in ("engineering", "engineering", "reading")]
    assert (first["id"], first["grant_id"]) == (other["id"], second["grant_id"])
    calls = [await team.call(tokens) for tokens in [first] * 3 + [second] * 3 + [other] * 3]
    assert [n for n, call in enumerate(calls) if call["status"] == "denied"] == [5, 8]
    assert calls[8]["error"]["rules"] == ["enough"]
    await team.http.post("/oauth/revoke", data={"token": first["access_token"]})
    assert (await team.call(await team.tokens(browser)))["status"] == "denied"

    team.local.time.advance(8 * 3600)
    assert (await team.call(await team.tokens(browser), "experiments.list"))["status"] == "succeeded"
    assert "tainted" in (await team.call(await team.tokens(browser, "reading")))["error"]["rules"]


async def test_an_offer_bounds_the_grants_taken_in_a_day_and_a_revoked_client_takes_none(team, browser):
    async def attempt():
        visitor = await team.linked(browser.name)
        return await visitor.allow(
            await visitor.go(visitor.base + (await team.application()).path()), "engineering"
        )

    for _ in range(2):
        tokens = await team.tokens(browser)
        await team.local.act("revoke", grant_id=tokens["grant_id"])
    assert "as often as it allows" in (await attempt()).text
    team.local.time.advance(86400)
    assert "code" in answer_of(await attempt())
    await team.local.act("revoke", client_id=tokens["id"], expected_revision=1)
    assert "client was revoked" in (await attempt()).text


async def test_a_later_grant_reaches_the_records_of_the_one_before(team, browser):
    tokens = await team.tokens(browser)
    await team.post(tokens, "/v1/presence", active=True)
    await team.call(tokens, "experiments.save", arguments=GOAL | {"name": "made yesterday"})
    team.local.time.advance(8 * 3600)
    assert "made yesterday" in json.dumps(await team.call(await team.tokens(browser), "experiments.list"))


async def test_a_token_reaches_only_its_own_grant_and_that_grants_operations(team, browser):
    wide, narrow = await team.tokens(browser), await team.tokens(browser, "reading")
    narrow_mcp = await team.tokens(browser, "reading", "/mcp")
    made = (await team.call(wide))["operation_id"]
    assert (await team.call(narrow, grant_id=wide["grant_id"]))["error"]["code"] == "unknown_grant"
    assert (await team.call(narrow, request_id=made))["error"]["code"] == "request_conflict"
    assert [grant["grant_id"] for grant in (await team.post(narrow)).json()["grants"]] == [narrow["grant_id"]]
    for tokens, found in [(wide, True), (narrow, False)]:
        assert (made in (await team.post(tokens, "/v1/ledger")).text) == found
        asked = await team.post(tokens, "/v1/inspect", grant_id=tokens["grant_id"], operation_id=made)
        assert (asked.status_code == 200) == found
    assert "unknown_grant" in (await team.mcp(narrow_mcp, query=f"?grant={wide['grant_id']}")).text
    assert "unknown_operation" in (await team.mcp(narrow_mcp, "broker_inspect", operation_id=made)).text
    assert made not in (await team.mcp(narrow_mcp, "broker_ledger")).text


async def test_a_token_works_only_at_its_audience_and_in_its_role(team, browser):
    for_api, for_mcp = await team.tokens(browser), await team.tokens(browser, path="/mcp")
    own = await team.tokens(browser, None, scope="person")
    for refused in (await team.mcp(for_api), await team.post(for_mcp)):
        assert (refused.status_code, "another audience" in refused.text) == (401, True)
    for tokens, path in [
        (own, "/v1/readiness"),
        (own, "/v1/owner/inbox"),
        (for_api, "/v1/person/inbox"),
        ({"access_token": for_mcp["refresh_token"]}, "/mcp"),
    ]:
        assert (await team.post(tokens, path)).status_code == 401
    assert (await team.post(own, "/v1/person/inbox")).status_code == 200
    await team.local.act("reissue_credential", name=browser.name, credential_file=team.local.new_file())
    assert (await team.post(own, "/v1/person/inbox")).status_code == 401


@pytest.mark.parametrize("ending", ["time", "logout"])
async def test_all_that_a_person_gets_with_their_token_ends_with_it(team, browser, ending):
    own = await team.tokens(browser, None, scope="person")
    team.local.time.advance(11 * 3600)
    link = {"action": "open_workbench", "arguments": {"link_sha256": token_digest(ending).hex()}}
    await team.post(own, "/v1/person", request_id=str(uuid4()), **link)
    page = await (second := team.browser()).go(f"{team.workbench}/sign-in/{ending}")
    second.base = str(page.url).removesuffix("/inbox")
    later = await team.tokens(second, None, scope="person")
    assert later["expires_at"] == own["expires_at"]
    position = (await team.post(later, "/v1/person/inbox")).json()["position"]
    if ending == "time":
        team.local.time.advance(3600)
    else:
        waiting = asyncio.create_task(team.post(own, "/v1/person/inbox", after=position, wait_seconds=20))
        await team.post(later, "/v1/person/inbox")
        await team.http.post("/oauth/revoke", data={"token": own["access_token"]})
        await team.local.act("set_groups", name=browser.name, groups=[])  # It wakes the request.
        assert (await waiting).status_code == 401
    assert (await team.post(later, "/v1/person/inbox")).status_code == 401
    assert (await second.go(page.url)).status_code == 401


async def test_a_token_expires_and_no_refresh_outlives_the_grant(team, browser):
    application = await team.application()
    tokens = await application.redeem(await application.code(browser))
    team.local.time.advance(7.5 * 3600)
    expired = await team.mcp(tokens)
    assert (expired.status_code, "has expired" in expired.text) == (401, True)
    assert 'error="invalid_token"' in expired.headers["www-authenticate"]
    tokens = await application.refresh(tokens)
    assert (tokens["expires_in"], (await team.mcp(tokens)).status_code) == (1800, 200)
    team.local.time.advance(1800)
    assert (await team.mcp(tokens)).status_code == 401
    assert (await application.refresh(tokens))["error"] == "invalid_grant"


async def test_a_renewed_grant_needs_a_new_consent_and_still_rests_on_the_group(team, browser):
    application = await team.application()
    tokens = await application.redeem(await application.code(browser))
    renewed = await team.local.act("renew", grant_id=(await team.tokens(browser))["grant_id"])
    assert "grant that is revoked" in (await team.mcp(tokens)).text
    assert "grant that is revoked" in refusal(await application.refresh(tokens))[1]
    assert (tokens := await team.tokens(browser))["grant_id"] == renewed["grant_id"]
    await team.local.act("set_groups", name=browser.name, groups=[])
    assert (await team.post(tokens)).status_code == 401


@pytest.mark.parametrize("way", ["code", "refresh token", "revoked by access", "revoked by refresh"])
async def test_a_copy_or_a_revocation_ends_all_that_came_from_one_consent(team, browser, way):
    application, bystander = await team.application(), await team.tokens(browser, path="/mcp")
    first = await application.redeem(code := await application.code(browser))
    latest = await application.refresh(first)
    assert (await team.mcp(latest)).status_code == 200
    if way.startswith("revoked"):
        await team.http.post("/oauth/revoke", data={"token": latest[f"{way.split()[-1]}_token"]})
    else:
        again = await (application.redeem(code) if way == "code" else application.refresh(first))
        assert f"the {way} was already used" in again["error_description"]
    assert [(await team.mcp(tokens)).status_code for tokens in (first, latest, bystander)] == [401, 401, 200]
    assert (await application.refresh(latest))["error"] == "invalid_grant"


async def test_a_code_is_redeemed_only_as_it_was_asked_for_and_soon(team, browser):
    application = await team.application()
    code, late = await application.code(browser), await application.code(browser)
    for name, value, error in [
        ("code_verifier", "x" * 43, "invalid_grant"),
        ("code_verifier", "", "invalid_request"),
        ("client_id", "another", "invalid_grant"),
        ("redirect_uri", "http://127.0.0.1:2/callback", "invalid_grant"),
        ("resource", team.url, "invalid_target"),
        ("grant_type", "password", "unsupported_grant_type"),
    ]:
        said, description = refusal(await application.redeem(code, **{name: value}))
        assert (said, name in description) == (error, True)
    assert "access_token" in await application.redeem(code)
    team.local.time.advance(121)
    assert "has expired" in refusal(await application.redeem(late))[1]


async def test_a_faulty_request_goes_back_only_to_a_registered_address(team, browser):
    elsewhere = "https://app.example/done"
    application = await team.application(redirect_uris=[REDIRECT, elsewhere])

    async def ask(**changes):
        return await browser.http.get(browser.base + application.path(**changes))

    assert (await ask(redirect_uri="http://127.0.0.1:2/callback")).status_code == 200
    for uri in (
        f"{REDIRECT}/",
        f"{REDIRECT}?x",
        "https://app.example:444/done",
        "https://APP.example/done",
        "",
    ):
        refused = await ask(redirect_uri=uri)
        assert (refused.status_code, "redirect_uri" in refused.text) == (400, True)
    assert "names no application" in (await ask(client_id="made up")).text
    for changes, error in [
        ({"code_challenge": ""}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"scope": "person"}, "invalid_scope"),
    ]:
        assert answer_of(await ask(**changes))["error"] == error
    asked = await ask(redirect_uri=elsewhere, resource=team.url, scope="person")
    assert (asked.status_code, forms_of(asked), f"{elsewhere}?error=invalid_scope" in asked.text) == (
        400,
        {},
        True,
    )


async def test_registrations_are_checked_and_bounded(team, browser):
    async def register(*uris, **metadata):
        return await team.http.post("/oauth/register", json={"redirect_uris": uris} | metadata)

    assert (
        await register("cursor://anysphere.cursor/oauth", "http://[::1]/", "com.app:/x")
    ).status_code == 201
    for uri in ("javascript:x", "http://app.example/", "https://a.example/#x", "https://a@b.example/", "/x"):
        assert (await register(uri)).json()["error"] == "invalid_redirect_uri"
    for faulty in (
        await register(),
        await register(REDIRECT + "x" * 2000),
        await register(REDIRECT, a="x" * 20000),
    ):
        assert faulty.status_code == 400
    team.local.time.advance(60)
    for _ in range(team.host.bounds.sign_ins_per_minute - 1):
        team.host.attempts.count("registrations", "127.0.0.1")
    assert [(await register(REDIRECT)).status_code for _ in "12"] == [201, 429]


async def test_a_metadata_document_is_fetched_only_from_a_host_that_the_owner_names(
    team, tmp_path, monkeypatch
):
    asked, own = [], team.local.workspace

    def publish(request, _):
        asked.append(request.path)
        return Response(200, json={"client_id": f"https://{place}/app.json", "redirect_uris": [REDIRECT]})

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(own.certificate, own.tls_key)
    monkeypatch.setenv("SSL_CERT_FILE", str(own.certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with loopback_server(publish, tls) as port:
        place = f"127.0.0.1:{port}"
        owner = await team.linked()
        unknown = await owner.go(owner.base + Application(team, f"https://{place}/app.json", team.url).path())
        assert ("oauth.client_hosts" in unknown.text, asked) == (True, [])
        async with team_host(tmp_path, f'[oauth]\nclient_hosts = ["{place}"]\n{OFFERS}') as naming:
            owner = await naming.linked()
            application = Application(naming, f"https://{place}/app.json", naming.url)
            assert (
                await naming.post(await application.redeem(await application.code(owner)))
            ).status_code == 200
            borrowed = await owner.go(owner.base + application.path(client_id=f"https://{place}/other.json"))
            assert "is not its own URL" in borrowed.text
