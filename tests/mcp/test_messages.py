"""Messages that the SDK's client would not send, on both transports."""

import json
from uuid import uuid4

import pytest

from tests.mcp.support import TOOLS, Proxy, bare_http, call_text, request


@pytest.fixture(scope="module")
def agent(host):
    return host.agent(TOOLS)


@pytest.fixture(scope="module", params=["stdio", "http"])
def ask(request, host, agent):
    if request.param == "stdio":
        with Proxy(host, agent.credential) as proxy:
            yield proxy.greet().ask
    else:
        with bare_http(host, agent) as http:
            yield lambda body: http.post("/mcp", content=body).json()


def test_a_batch_is_refused_and_none_of_it_runs(ask):
    call = request("tools/call", {"name": "test_count", "arguments": {"key": uuid4().hex}})
    refusal = ask(b"[%s]" % call)["error"]
    assert refusal["code"] == -32600
    assert "batch" in refusal["message"]
    assert ask(call)["result"]["structuredContent"]["count"] == 1


def test_the_rules_and_the_tool_see_one_value_of_a_repeated_key(ask):
    allowed = ask(call_text("test_echo", b'{"path": "/secret", "path": "/open"}'))["result"]
    assert allowed["content"][0]["text"] == '{"path": "/open"}'
    denied = ask(call_text("test_echo", b'{"path": "/open", "path": "/secret"}'))["result"]
    assert json.loads(denied["content"][0]["text"])["error"]["rules"] == ["no-secrets"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        pytest.param(b'{"number": NaN}', "finite", id="NaN"),
        pytest.param(b'{"number": 1e999}', "finite", id="overflow"),
        pytest.param(b'{"path": "caf\xe9"}', "UTF-8", id="Latin-1"),
        pytest.param(b'{"path": "\\ud800"}', "malformed", id="half a character"),
        pytest.param(b'{"path": %s}' % (b"[" * 31 + b"]" * 31), "32 levels", id="deep"),
        pytest.param(b'{"path": %s}' % (b"[" * 300 + b"]" * 300), "levels deep", id="very deep"),
        pytest.param(b'{"path": "%s"}' % (b"x" * 2**20), "larger than 1048576", id="large"),
    ],
)
def test_what_the_api_refuses_is_refused(ask, agent, arguments, words):
    before = agent.ledger()
    reply = ask(call_text("test_echo", arguments))
    assert words in json.dumps(reply)
    assert "error" in reply or reply["result"]["isError"]
    assert reply["id"] == 1 or "larger" in words
    assert agent.ledger() == before


def test_a_byte_order_mark_and_a_carriage_return_change_nothing(ask):
    reply = ask(b"\xef\xbb\xbf" + call_text("test_echo", '{"path": "/é"}'.encode()) + b"\r")
    assert reply["result"]["structuredContent"] == {"path": "/é"}


@pytest.mark.parametrize("message", [b"hello", b"7", b'{"jsonrpc": "1.0", "id": 1, "method": "ping"}'])
def test_what_is_no_message_gets_an_error_and_the_session_goes_on(ask, message):
    assert ask(message)["error"]["code"] in (-32700, -32600, -32602)
    assert ask(request("ping", {}))["result"] == {}
