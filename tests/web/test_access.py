"""Who gets in, and what a request must bring."""

import json
import re
from types import SimpleNamespace

import pytest

from broker.config import Config
from broker.connection import read_token
from broker.domain.errors import SetupError
from broker.web.pages import ROUTES
from broker.web.serving import _public
from broker.web.visit import FORM_BYTES
from tests.web.scene import TALKING, ask, claim, gated_call, item_path, link

OPEN_TO_ANYONE = ("/sign-in", "/static/", "/favicon.ico", "/llms", "/docs/")
FOR_PEOPLE = ("/accounts", "/inbox", "/conversation", "/help", "/sign-out", "/authorize")
GUARDED = [
    (method, re.sub(r"\{.*?\}", "1", path))
    for route in ROUTES
    for path in route.paths
    for method in route.http_methods
    if not path.startswith(OPEN_TO_ANYONE)
]


def test_a_printed_link_signs_in_once_and_its_secret_is_stored_nowhere(host, stranger):
    address = host.cli("open", "--print").stdout.strip()
    assert address.startswith("http://127.0.0.1:")
    assert "<h1>Overview</h1>" in stranger.get(address).text
    again = stranger.get(address)
    assert again.status_code == 401
    assert "already used" in again.text
    secret = address.rpartition("/")[2].encode()
    for file in [host.log, *host.root.glob("state.sqlite*")]:
        assert secret not in file.read_bytes()


def test_a_clients_token_opens_no_page(host, stranger, visit):
    credential = host.scene.agent.credential
    refused = host.cli("open", "--print", "--credential", credential)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "a client's token opens no page" in refused.stderr
    token, base = read_token(credential), visit().base
    headers = {"authorization": f"Bearer {token}", "cookie": f"broker={token}"}
    for method, path in GUARDED:
        assert stranger.request(method, base + path, headers=headers).status_code == 401, path


def test_the_icon_needs_no_session(host, stranger):
    icon = stranger.get(f"{host.public_url}/favicon.ico")
    assert (icon.status_code, icon.text) == (200, stranger.get(f"{host.public_url}/static/icon.svg").text)


def test_the_cookie_goes_to_no_other_server_on_loopback(host, stranger):
    first = stranger.get(link(host.owner), follow_redirects=False)
    assert "httponly" in first.headers["set-cookie"].lower()
    assert "cookie" in stranger.build_request("GET", first.next_request.url).headers
    for path in ("/", "/w/", "/inbox"):
        assert "cookie" not in stranger.build_request("GET", host.url + path).headers


def test_every_form_needs_its_sessions_token(visit):
    owner, other = visit(), visit()
    for method, path in GUARDED:
        if method == "POST":
            assert owner.post(path, csrf="").status_code == 403, path
            assert owner.post(path, csrf=other.csrf).status_code == 403, path


def test_requests_from_or_for_another_site_are_refused(host, visit):
    owner = visit()
    assert owner.post("/sign-out", headers={"origin": host.public_url}).status_code == 403
    assert owner.http.get(owner.base + "/", headers={"host": "workbench.example"}).status_code == 400
    policy = owner.get("/").raise_for_status().headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_signing_out_ends_the_session_on_the_host(visit):
    owner = visit()
    cookie = {"cookie": f"broker={owner.http.cookies['broker']}"}
    assert owner.http.get(owner.base + "/", headers=cookie).status_code == 200
    owner.post("/sign-out")
    assert owner.http.get(owner.base + "/", headers=cookie).status_code == 401


def test_a_form_from_an_ended_session_is_not_dropped_in_silence(host, visit):
    owner, agent = visit(), host.agent()
    call = gated_call(agent)
    owner.post("/sign-out")
    assert "nothing was done" in owner.post(item_path(agent, call), decision="deny").text
    assert agent.cancel(call.operation_id).status == "cancelled"


def test_people_see_and_settle_only_what_is_theirs(host, visit):
    ada, bob = visit(host.person("ada")), visit(host.person("bob"))
    agent = host.agent(["experiments.save", *TALKING], on_behalf_of="ada")
    call = gated_call(agent, "gated for ada")
    ask(agent, "A question for ada", ["yes"])
    claim(agent, "with-ada")
    for path, words in [
        ("/inbox", "gated for ada"),
        ("/inbox", "question for ada"),
        ("/conversation", "with-ada"),
    ]:
        assert words in ada.get(path).text
        assert words not in bob.get(path).text
    assert bob.get("/conversation", session="with-ada").status_code == 404
    assert bob.get(item_path(agent, call)).status_code == 404
    assert bob.post(item_path(agent, call), decision="approve").status_code == 404
    for method, path in GUARDED:
        if path != "/" and not path.startswith((*FOR_PEOPLE, "/1")):
            assert (bob.get if method == "GET" else bob.post)(path).status_code == 403, path
    assert agent.inspect(call.operation_id).status == "pending_approval"
    host.act("remove_person", name="ada")
    assert ada.get("/inbox").status_code == 401


def test_a_person_follows_a_webhooks_link_and_signs_in_without_the_owner(host, stranger):
    person, agent = host.person("cy"), host.agent(on_behalf_of="cy")
    path = item_path(agent, gated_call(agent, "gated for cy"))
    door = stranger.get(host.public_url + path)
    assert door.status_code == 401
    assert f'name="then" value="{path}"' in door.text

    def present(file, then=path):
        return stranger.post(
            f"{host.public_url}/sign-in", data={"credential": file.read_text(), "then": then}
        )

    assert present(agent.credential).status_code == 401
    assert present(host.workspace.owner_credential).status_code == 401
    inside = present(person.credential)
    assert "gated for cy" in inside.text
    assert "secure" in inside.history[0].headers["set-cookie"].lower()
    assert present(person.credential, "//workbench.example").history[0].headers["location"] == "/"

    away = ["--credential", person.credential, "--url", host.url, "--ca", host.workspace.certificate]
    address = host.cli("open", "--print", *away).stdout.strip()
    assert address.startswith(host.public_url)
    assert "gated for cy" in stranger.get(address).text


def test_only_the_owner_makes_a_link_for_someone_else(host, stranger):
    person = host.person("dee")
    assert "<span>dee</span>" in stranger.get(host.cli("open", "--person", "dee").stdout.strip()).text
    asked = person.act("open_workbench", {"link_sha256": "0" * 64, "person": "dee"})
    assert asked.error.code == "not_yours"


@pytest.mark.parametrize(
    ("path", "query", "status", "words"),
    [
        ("/nowhere/at/all", {}, 404, "no page"),
        ("/inbox/abc", {}, 404, "cut short"),
        ("/activity", {"before": "-1"}, 400, "whole number"),
        ("/activity", {"before": "9" * 30}, 400, "whole number"),
        ("/activity", {"day": "yesterday"}, 400, "is not a day"),
        ("/activity", {"tool": "' OR 1=1 --"}, 200, "No receipt matches"),
        ("/activity/99999999", {}, 404, "no receipt"),
        ("/experiments/x", {}, 404, "no experiment"),
        ("/compare", {}, 404, "no evidence"),
        ("/help/polices", {}, 404, "policies"),
        ("/static/serving.py", {}, 404, "no file"),
    ],
)
def test_bad_input_is_explained(visit, path, query, status, words):
    reply = visit().get(path, **query)
    assert reply.status_code == status
    assert words in reply.text


def test_an_oversized_form_is_refused(visit):
    assert visit().post("/policies", arguments="x" * FORM_BYTES).status_code == 413


@pytest.mark.parametrize(
    "settings",
    [
        {"public_url": "https://workbench.example"},
        {"certificate": "a.pem", "key": "a.key"},
        {"public_url": "http://workbench.example", "certificate": "a.pem", "key": "a.key"},
        {"public_url": "https://workbench.example/broker", "certificate": "a.pem", "key": "a.key"},
    ],
    ids=json.dumps,
)
def test_a_faulty_public_url_stops_the_host(host, settings):
    configured = SimpleNamespace(config=Config(workbench=settings), workspace=host.workspace)
    with pytest.raises(SetupError, match="public_url"):
        _public(configured)
