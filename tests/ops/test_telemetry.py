import json
import secrets
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx2
import pytest

from broker.client import Client, Owner, result_of
from broker.config import TelemetrySettings
from broker.connection import read_token
from broker.domain.errors import SetupError
from broker.ops.telemetry import check_telemetry, observed
from broker.workspace import Workspace
from tests.harness import GOAL, HostProcess, eventually, local_host, prepared, terms, write_workspace
from tests.mcp.support import Proxy, request
from tests.ops.receiver import attributes, receiving
from tests.ops.support import served

PRIVATE = "a-private-argument"
RULES = """
@id("big-batch") @approval("owner")
forbid (principal, action == Action::"simulation.start", resource)
when { context.input.runs > 1 } unless { context.approvals.contains("big-batch") };

@id("trial") @shadow
forbid (principal, action == Action::"experiments.prepare", resource);
"""


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def host(tmp_path_factory, receiver):
    config = f'[telemetry]\nendpoint = "{receiver.url}"\ninterval_s = 0.1\nlog_level = "debug"\n'
    config += "[simulation]\nworkers = 1\n"
    folder, env = tmp_path_factory.mktemp("telemetry"), {"no_proxy": "127.0.0.1"}
    with HostProcess(folder, "--http-mcp", config=config, rules=RULES, env=env) as host:
        yield host


@pytest.fixture(scope="module")
def http(host):
    trust = ssl.create_default_context(cafile=host.workspace.certificate)
    accept = {"accept": "application/json, text/event-stream"}
    with httpx2.Client(base_url=host.url, verify=trust, trust_env=False, headers=accept) as http:
        yield http


class Trace:
    def __init__(self, flags="01"):
        self.id, self.parent = secrets.token_bytes(16), secrets.token_bytes(8)
        self.header = f"00-{self.id.hex()}-{self.parent.hex()}-{flags}"

    def post(self, http, agent, path, body, **headers):
        bearer = f"Bearer {read_token(agent.credential)}"
        return http.post(
            path, json=body, headers={"authorization": bearer, "traceparent": self.header} | headers
        )

    def span(self, receiver):
        [span] = eventually(lambda: [span for span in receiver.spans if span.trace_id == self.id])
        return span


def execution(agent, tool, arguments=None):
    return {
        "request_id": str(uuid4()),
        "grant_id": agent.grant_id,
        "tool": tool,
        "arguments": arguments or {},
    }


def mcp_call(name, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, **params}}


def test_a_call_carries_on_its_callers_trace_and_a_replay_decides_nothing(host, http, receiver):
    agent, first, again = host.agent(), Trace(), Trace()
    body = execution(agent, "tasks.discover")
    reply = first.post(http, agent, "/v1/execute", body).json()
    again.post(http, agent, "/v1/execute", body)
    span = first.span(receiver)
    assert (span.name, span.parent_span_id) == ("POST /v1/execute", first.parent)
    assert span.kind == span.SPAN_KIND_SERVER
    assert span.start_time_unix_nano < span.end_time_unix_nano
    expected = {
        "broker.tool": "tasks.discover",
        "broker.operation.id": body["request_id"],
        "broker.client.id": agent.client_id,
        "broker.status": "succeeded",
        "broker.receipt.seq": reply["receipt"]["seq"],
        "http.response.status_code": 200,
    }
    assert (expected | {"broker.decision": "allow"}).items() <= attributes(span).items()
    assert expected.items() <= attributes(again.span(receiver)).items()
    assert "broker.decision" not in attributes(again.span(receiver))
    assert receiver.resource["service.name"] == "broker"


def test_concurrent_calls_keep_their_own_traces_decisions_and_rules(host, http, receiver):
    agent = host.agent(calls=8)
    calls = [(Trace(), execution(agent, "tasks.discover")) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda call: call[0].post(http, agent, "/v1/execute", call[1]), calls))
    assert sorted(reply.status_code for reply in replies) == [200] * 8 + [403] * 8
    for (trace, body), reply in zip(calls, replies, strict=True):
        found = attributes(trace.span(receiver))
        assert found["broker.operation.id"] == body["request_id"]
        expected = ("allow", []) if reply.is_success else ("deny", ["limit-tool-calls"])
        assert (found["broker.decision"], found["broker.rules"]) == expected
        assert not trace.span(receiver).status.code


def test_over_mcp_the_trace_comes_in_meta_or_in_the_header(host, http, receiver):
    agent, by_header, by_meta = host.agent(), Trace(), Trace()
    by_header.post(http, agent, "/mcp", mcp_call("tasks_discover"))
    Trace().post(http, agent, "/mcp", mcp_call("tasks_discover", _meta={"traceparent": by_meta.header}))
    for trace in (by_header, by_meta):
        span = trace.span(receiver)
        assert (span.name, span.parent_span_id) == ("POST /mcp", trace.parent)
        assert {"broker.tool": "tasks.discover", "broker.decision": "allow"}.items() <= attributes(
            span
        ).items()


def test_a_span_of_mcp_names_its_method_and_none_of_the_callers_text(host, http, receiver):
    agent, known, unknown = host.agent(), Trace(), Trace()
    known.post(http, agent, "/mcp", mcp_call("tasks_discover"))
    unknown.post(http, agent, "/mcp", mcp_call("x") | {"method": "private/words", "id": "private"})
    named = {"mcp.method.name": "tools/call", "gen_ai.tool.name": "tasks.discover"}
    assert named.items() <= attributes(known.span(receiver)).items()
    other = attributes(unknown.span(receiver))
    assert (other["mcp.method.name"], "private" in str(other)) == ("_OTHER", False)


def test_the_stdio_proxy_carries_on_each_calls_trace_and_drops_what_is_none(host, receiver):
    agent, trace = host.agent(), Trace()
    untraced = [{}, {"traceparent": 7}, {"traceparent": f"{trace.header}\r\nx: y"}, {"traceparent": "é" * 55}]

    def span_of_call(meta):
        identity = str(uuid4())
        params = {"name": "tasks_discover", "arguments": {"broker_request_id": identity}, "_meta": meta}
        assert not proxy.ask(request("tools/call", params))["result"]["isError"]
        [span] = eventually(lambda: [s for s in receiver.spans if identity in attributes(s).values()])
        return span

    with Proxy(host, agent.credential) as proxy:
        proxy.greet()
        span = span_of_call({"traceparent": trace.header})
        assert (span.trace_id, span.parent_span_id) == (trace.id, trace.parent)
        assert [attributes(span)[f"mcp.{key}"] for key in ("method.name", "protocol.version")] == [
            "tools/call",
            "2025-11-25",
        ]
        assert [span_of_call(meta).parent_span_id for meta in untraced] == [b""] * len(untraced)


def test_a_malformed_traceparent_starts_a_trace_and_an_unsampled_one_leaves_none(host, http, receiver):
    agent, unsampled = host.agent(), Trace("00")
    unsampled.post(http, agent, "/v1/execute", execution(agent, "tasks.discover"))
    body = execution(agent, "tasks.discover")
    assert Trace().post(http, agent, "/v1/execute", body, traceparent="00-zz-1").status_code == 200
    [span] = eventually(lambda: [s for s in receiver.spans if body["request_id"] in attributes(s).values()])
    assert span.parent_span_id == b""
    assert not any(span.trace_id == unsampled.id for span in receiver.spans)


def test_metrics_follow_decisions_approvals_runs_and_the_backlog(host, receiver):
    def reaches(amount, name, **wanted):
        eventually(lambda: receiver.total(name, **wanted) == amount)

    agent, tool = host.agent(runs=2), "simulation.start"
    start = {"preparation": prepared(agent, duration_s=0.5)["preparation"], "runs": 2, "seed": 1}
    waiting = agent.call(tool, start)
    reaches(1, "broker.waiting")
    eventually(lambda: host.act("status") and receiver.total("broker.archive.backlog"))
    host.act("resolve", client_id=agent.client_id, operation_id=waiting.operation_id, decision="approve")
    result_of(agent.call("evidence.read", result_of(agent.wait(waiting))))
    assert agent.call(tool, start | {"runs": 1}).status == "denied"

    reaches(1, "broker.rule.matches", rule="limit-simulation-runs", effect="deny")
    reaches(1, "broker.rule.matches", rule="big-batch", effect="pending")
    reaches(1, "broker.rule.matches", rule="trial", effect="shadow")
    for decision in ("pending", "allow", "deny"):
        reaches(1, "broker.decisions", tool=tool, decision=decision)
    for status in ("succeeded", "denied"):
        reaches(1, "broker.operations", tool=tool, status=status)
    reaches(1, "broker.operation.duration", tool=tool)
    reaches(1, "broker.approvals", event="approved")
    reaches(2, "broker.simulation.runs")
    for level in ("broker.waiting", "broker.running", "broker.problems"):
        reaches(0, level)
    spent = terms()["limits"]["transmission_bytes"] - agent.readiness().grants[0].remaining.transmission_bytes
    reaches(spent, "broker.transmitted")
    assert receiver.total("http.server.request.duration") > 5


def test_neither_telemetry_nor_the_log_holds_an_argument_or_a_token(host, http, receiver):
    agent, last = host.agent(), Trace()
    token, saved = read_token(agent.credential), agent.call("experiments.save", GOAL | {"name": PRIVATE})
    for path, body in [
        ("/v1/execute", execution(agent, "experiments.read", {"experiment": PRIVATE})),
        ("/v1/execute", execution(agent, "experiments.save", {PRIVATE: token})),
        ("/v1/execute", execution(agent, PRIVATE)),
        (f"/{PRIVATE}?token={token}", {}),
        ("/mcp", mcp_call(PRIVATE)),
        ("/mcp", mcp_call("experiments_save", arguments=PRIVATE)),
        ("/mcp", {"jsonrpc": "2.0", "method": PRIVATE, "params": {"x": PRIVATE}}),
    ]:
        Trace().post(http, agent, path, body, tracestate=f"a={PRIVATE}", baggage=f"a={PRIVATE}")
    last.post(http, agent, "/v1/execute", execution(agent, "tasks.discover"))
    last.span(receiver)
    log = host.log.read_text()
    for text in (b"".join(receiver.bodies).decode("latin-1"), log):
        assert saved.operation_id in text
        assert PRIVATE not in text
        assert token not in text
    lines = [json.loads(line) for line in log.splitlines()]
    assert any(host.url in line["message"] for line in lines)
    receipts = [
        r for line in lines if (r := line.get("receipt", {})).get("operation_id") == saved.operation_id
    ]
    assert [(r["kind"], r.get("decision")) for r in receipts] == [("call", "allow"), ("outcome", None)]


def test_what_is_unsent_at_shutdown_is_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("broker.ops.exporting._LAST_EXPORT_S", 30)
    with receiving() as receiver:
        write_workspace(tmp_path, f'[telemetry]\nendpoint = "{receiver.url}/"\ninterval_s = 3600')
        with served(Workspace.locate(tmp_path)), Owner(root=tmp_path) as owner:
            owner.act("status")
            assert receiver.bodies == []
    assert [attributes(span)["broker.tool"] for span in receiver.spans] == ["status"]
    assert receiver.total("broker.waiting") == 0


def test_a_receiver_that_never_answers_holds_up_no_call_and_no_shutdown(tmp_path, monkeypatch, caplog):
    """Its exports would outlast the test's time limit, so waiting for even one of them fails the test."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    before, credential = set(threading.enumerate()), tmp_path / "agent.json"
    with receiving() as receiver:
        receiver.answering.clear()
        write_workspace(tmp_path, f'[telemetry]\nendpoint = "{receiver.url}"\ninterval_s = 0.01')
        with served(Workspace.locate(tmp_path)), Owner(root=tmp_path) as owner:
            enrolled = result_of(owner.act("enroll", {"name": "agent", "credential_file": str(credential)}))
            result_of(owner.act("delegate", {"client_id": enrolled["client_id"], "policy": terms()}))
            eventually(lambda: receiver.spans and receiver.metrics)
            with Client(credential, root=tmp_path) as agent:
                assert {agent.call("tasks.discover").status for _ in range(20)} == {"succeeded"}
        assert "did not take the last export" in caplog.text
        left = [thread for thread in set(threading.enumerate()) - before if "tel" in thread.name.lower()]
        assert left
        assert all(thread.daemon for thread in left)
        # Answer at last, so that no thread goes on trying a port that is no longer ours.
        receiver.answering.set()
        eventually(lambda: not any(thread.is_alive() for thread in left))


@pytest.mark.anyio
async def test_unless_configured_nothing_is_wrapped_or_listens(tmp_path):
    app = object()
    async with local_host(tmp_path) as local:
        listeners = list(local.recorder.listeners)
        async with observed(local.host, app) as served_app:
            assert served_app is app
            assert local.recorder.listeners == listeners
            assert "execute" not in vars(local.gate)


def test_unless_configured_nothing_is_imported(tmp_path):
    program = """if True:
        import os, re, signal, sys
        from broker.cli.server import serve
        from broker.workspace import Workspace
        serve(Workspace.locate(sys.argv[1]), 0, False, lambda url: os.kill(os.getpid(), signal.SIGTERM))
        # Litestar looks for OpenTelemetry by importing a module of constants.
        print([name for name in sys.modules if re.match(r"opentelemetry.(?!semconv)|google.protobuf", name)])
    """
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_a_missing_extra_and_a_password_in_the_endpoint_are_named(monkeypatch):
    with pytest.raises(SetupError, match="OTEL_EXPORTER_OTLP_HEADERS"):
        check_telemetry(TelemetrySettings(endpoint="http://ada:secret@127.0.0.1:4318"))
    monkeypatch.delitem(sys.modules, "broker.ops.exporting", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.metrics", None)
    with pytest.raises(SetupError, match="`telemetry` extra"):
        check_telemetry(TelemetrySettings(endpoint="http://127.0.0.1:4318"))
