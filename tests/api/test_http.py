"""The API as any HTTP client meets it."""

import json
import time
from contextlib import closing
from email.utils import parsedate_to_datetime
from uuid import uuid4

import httpx2
import jsonschema
import pytest

from broker.api.routes import ROUTES
from broker.connection import read_token
from tests.harness import GOAL, HostProcess, terms

RULE = """@id("hold") @approval("owner")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name == "hold" } unless { context.approvals.contains("hold") };"""


class Api:
    def __init__(self, host, http):
        self.host, self.http, self.agent = host, http, host.agent()
        credentials = (host.workspace.owner_credential, self.agent.credential, host.person("pat").credential)
        self.tokens = dict(zip(("owner", "client", "person"), map(read_token, credentials), strict=True))
        self.document = http.get("/openapi.json").json()
        self.agent.presence()

    def fits(self, value, described):
        schema = described["content"]["application/json"]["schema"] | {
            "components": self.document["components"]
        }
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    def post(self, path, body, role="client"):
        """Every reply is also held to the OpenAPI document."""
        content = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {self.tokens[role]}"} if role else {}
        reply = self.http.post(path, content=content, headers=headers)
        assert self.fits(
            reply.json(), self.document["paths"][path]["post"]["responses"][str(reply.status_code)]
        )
        return reply.status_code, reply.json()

    def call(self, **fields):
        body = {"request_id": str(uuid4()), "grant_id": self.agent.grant_id, "tool": "experiments.save"}
        return body | {"arguments": GOAL} | fields


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("api"), rules=RULE) as host:
        tls = host.owner.connection.endpoint.tls
        with closing(httpx2.Client(base_url=host.url, verify=tls, trust_env=False, timeout=60)) as http:
            yield Api(host, http)


def test_a_reply_is_dated_when_it_is_sent(api):
    before = int(time.time())
    dated = parsedate_to_datetime(api.http.get("/v1/info").headers["date"])
    assert before <= dated.timestamp() <= time.time()


def test_info_needs_no_credential(api):
    info = api.http.get("/v1/info").json()
    assert (info["ready"], info["version"]) == (True, api.document["info"]["version"])
    assert "http-mcp" not in info["features"]
    assert api.host.url.startswith("https://127.0.0.1:")


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_a_route_takes_only_its_own_kind_of_credential(api, route):
    for role in (None, *api.tokens):
        status, reply = api.post(route.path, {"stray": 1}, role)
        expected = (400, "invalid_request") if role == route.role else (401, "unauthenticated")
        assert (status, reply["error"]["code"]) == expected


def test_an_operations_status_sets_the_http_status(api):
    bodies = [
        api.call(schema_version=1),
        api.call(tool="experiments.read", arguments={"revision": "x"}),
        api.call(arguments=GOAL | {"name": "hold"}),
        api.call(arguments=GOAL | {"task": "so101-push"}),
    ]
    replies = [api.post("/v1/execute", body) for body in bodies]
    expected = [(200, "succeeded"), (200, "failed"), (202, "pending_approval"), (403, "denied")]
    assert [(status, reply["status"]) for status, reply in replies] == expected
    assert set(replies[0][1]) == {"operation_id", "tool", "status", "result", "error", "remaining", "receipt"}
    status, reply = api.post(
        "/v1/cancel", {"grant_id": api.agent.grant_id, "operation_id": bodies[2]["request_id"]}
    )
    assert (status, reply["status"]) == (200, "cancelled")


def test_a_bom_crlf_and_capitals_make_the_same_request(api):
    body = api.call()
    typed = body | {name: body[name].upper() for name in ("request_id", "grant_id")}
    content = b"\xef\xbb\xbf" + json.dumps(typed, indent=1).replace("\n", "\r\n").encode()
    assert api.post("/v1/execute", content) == api.post("/v1/execute", body)
    assert api.post("/v1/execute", body | {"arguments": {}})[0] == 409


@pytest.mark.parametrize(
    ("right", "wrong", "status", "said"),
    [
        ("0.28", "NaN", 400, "`$.arguments.goal.x`"),
        ("0.28", "1e999", 400, "`$.arguments.goal.x`"),
        ("0.28", "9" * 400, 400, "`$.arguments.goal.x`"),
        ("0.28", "-101", 400, "`$.arguments.goal.x`"),
        ("0.28", '"0.28"', 400, "`$.arguments.goal.x`"),
        ("0.28", "0.28,", 400, "after the field `x`"),
        ("0.28", "[" * 40 + "]" * 40, 400, "deep at `$.arguments.goal.x`"),
        ("0.28", "[" * 400_000, 400, "32 levels"),
        ("0.28", " " * (3 << 20), 413, "1048576 bytes"),
        ('"goal"', '"Goal"', 400, "did you mean `goal`"),
        ('"tool"', '"schema_version": 2, "tool"', 400, "`$.schema_version`"),
        ('"grant_id": "', '"grant_id": "x', 400, "`$.grant_id`"),
        ("experiments.save", "experiments.safe", 404, "did you mean `experiments.save`"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_input_is_refused_by_name_and_changes_nothing(api, right, wrong, status, said):
    body, position = api.call(), api.host.owner.receipts().position
    answered, reply = api.post("/v1/execute", json.dumps(body).replace(right, wrong).encode())
    assert (answered, list(reply)) == (status, ["error"])
    assert said in f"{reply['error']['message']} {reply['error']['hint']}"
    assert api.host.owner.receipts().position == position
    assert api.post("/v1/execute", body)[1]["status"] == "succeeded"


def test_a_wrong_route_or_method_is_answered_in_json(api):
    missing, wrong = api.http.post("/v1/exceute"), api.http.get("/v1/execute")
    assert (missing.status_code, missing.json()["error"]["hint"]) == (404, "did you mean `/v1/execute`?")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    assert api.http.post("/v1/info").json()["error"]["code"] == "method_not_allowed"


def test_the_document_describes_each_actions_arguments(api):
    owner, person = (
        api.document["paths"][f"/v1/{role}"]["post"]["requestBody"] for role in ("owner", "person")
    )
    arguments = {"client_id": api.agent.client_id, "policy": terms()}
    body = {"request_id": str(uuid4()), "action": "delegate", "arguments": arguments}
    assert api.fits(body, owner)
    assert api.post("/v1/owner", body, "owner")[1]["status"] == "succeeded"
    assert not api.fits(body | {"arguments": {"policy": terms()}}, owner)
    assert not api.fits(body | {"action": "reload_roles", "arguments": {}}, person)
    for action, status in (("revoke", 400), ("enroll", 400), ("status", 200)):
        bare = {"request_id": str(uuid4()), "action": action}
        assert (api.fits(bare, owner), api.post("/v1/owner", bare, "owner")[0]) == (status == 200, status)


def test_the_document_has_every_action(api):
    described = {name for name in api.document["components"]["schemas"] if name.startswith("action.")}
    assert described == {f"action.{each['action']}" for each in api.host.act("discover")["actions"]}


def test_no_token_reaches_a_reply_the_log_the_state_or_the_record(api):
    token, host = api.tokens["client"], api.host
    replies = [
        api.post("/v1/execute", api.call(arguments=GOAL | {"name": token})),
        api.post("/v1/execute", api.call(tool=token)),
        api.post("/v1/execute", api.call(user_context=token)),
        api.post("/v1/presence", {"active": True, "connection": token}),
        api.post("/v1/presence", {"active": True, token: 1}),
        api.post("/v1/discover", {"grant_id": api.agent.grant_id, "domain": token}),
        api.post("/v1/owner", {"request_id": str(uuid4()), "action": token}, "owner"),
    ]
    assert all(status in (400, 401) for status, _ in replies)
    files = [
        host.log,
        *(path for path in host.root.rglob("*") if path.is_file() and path.name != "owner.json"),
    ]
    told = json.dumps([replies, host.act("list"), host.sql("SELECT body FROM receipts")])
    everything = told.encode() + b"".join(path.read_bytes() for path in files)
    assert api.agent.client_id.encode() in everything
    assert [role for role, token in api.tokens.items() if token.encode() in everything] == []
    assert "Traceback" not in host.log.read_text()


def test_all_that_the_host_made_is_the_owners_alone(api):
    made = [api.host.root, *(path for path in api.host.root.rglob("*") if "policies" not in path.parts)]
    assert api.host.workspace.tls_key in made
    assert [path for path in made if path.stat().st_mode & 0o077] == []
