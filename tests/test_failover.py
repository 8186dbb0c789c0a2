"""Clients that are given several URLs. Stand-ins before one real host play the others."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import httpx2
import pytest

from broker import failover
from broker.admin import identity
from broker.client import Client, OutcomeUnknown, Refusal
from broker.connection import Endpoint
from broker.domain.requests import LedgerRequest
from broker.hooks.host import HostConnection
from broker.hooks.protocol import Blocked
from broker.mcp.remote import RemoteBackend
from broker.workspace import Workspace
from tests.harness import run_cli
from tests.mcp.support import Proxy, request, soon
from tests.promise.hosts import ForkedHost
from tests.promise.support import ONE_WORKER


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with ForkedHost(tmp_path_factory.mktemp("failover"), config=f"{ONE_WORKER}\n[coding_agent]\n") as host:
        yield host


@pytest.fixture(scope="module")
def agent(host):
    return host.agent(["world.*", "coding_agent.*"])


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(failover, "_SILENCE_S", 0.05)
    monkeypatch.setattr(failover, "_RETRY_S", 0.01)


class _Passing(BaseHTTPRequestHandler):
    def do_POST(self):
        door, body = self.server, self.rfile.read(int(self.headers["content-length"] or 0))
        mode = door.mode
        door.seen.append((self.path, self.headers["authorization"], body))
        status, reply = 503, b'{"error":{"code":"unavailable","message":"this host is a standby"}}'
        if mode == "active":
            answer = door.http.request(self.command, self.path, content=body, headers=dict(self.headers))
            status, reply = answer.status_code, answer.content
            if self.path == "/v1/execute" and door.after_execute:
                mode = door.mode = door.after_execute()
        if mode == "frozen":
            door.closed.wait(60)
        elif mode != "dead":
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Door(ThreadingHTTPServer):
    """While `active`, it passes requests to the real host. `after_execute` gives its mode from then on."""

    def __init__(self, host, mode, identity_of=None):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.mode, self.seen, self.after_execute, self.closed = mode, [], None, threading.Event()
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.http = httpx2.Client(base_url=host.url, verify=Endpoint(host.workspace).tls, trust_env=False)
        tls, own = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), identity_of or host.workspace
        tls.load_cert_chain(own.certificate, own.tls_key)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def calls(self):
        return [body for path, _, body in self.seen if path == "/v1/execute"]

    def hands_over(self, successor, becomes):
        def after_execute():
            successor.mode = "active"
            return becomes

        self.after_execute = after_execute

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()
        self.http.close()


@pytest.fixture
def kept():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def gone(kept):
    """Bound, so that nothing else takes the port, but not listening."""
    (unused := kept(socket.socket())).bind(("127.0.0.1", 0))
    return f"https://127.0.0.1:{unused.getsockname()[1]}"


def client_at(host, agent, *urls):
    return Client(agent.credential, agent.grant_id, url=urls, ca=host.workspace.certificate)


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        ("https://a/x,y", ["https://a/x,y"]),
        (" https://a/ , https://b:1,, https://a,", ["https://a", "https://b:1"]),
    ],
)
def test_a_list_is_read_as_people_type_it(tmp_path, text, urls):
    assert Endpoint(Workspace(tmp_path), text).urls == urls


@pytest.mark.parametrize("text", [",", "https://a,b", "https://a:1,b:2", "https://a,http://b"])
def test_one_bad_url_refuses_the_list(tmp_path, text):
    with pytest.raises(Exception, match=r"not HTTPS|not a host's URL"):
        Endpoint(Workspace(tmp_path), text).address()


def test_only_the_active_host_gets_the_token_and_it_is_remembered(host, agent, kept, gone, monkeypatch):
    monkeypatch.setattr(failover, "_SILENCE_S", 60)
    frozen = f"https://127.0.0.1:{kept(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}"
    standby, active = kept(Door(host, "standby")), kept(Door(host, "active"))
    client = kept(client_at(host, agent, frozen, gone, standby.url, active.url))
    assert [client.call("world.send", {"key": key}).status for key in "ab"] == ["succeeded"] * 2
    assert client.connection.endpoint.address() == active.url
    assert not any(token for _, token, _ in standby.seen)
    assert [path for path, token, _ in active.seen if not token] == ["/v1/ready"]


@pytest.mark.parametrize("becomes", ["dead", "frozen", "standby"])
def test_a_call_whose_host_is_lost_is_sent_again_and_acts_once(host, agent, kept, becomes, monkeypatch):
    monkeypatch.setattr(failover, "CONNECT_S", 0.3)
    first, second = kept(Door(host, "active")), kept(Door(host, "standby"))
    client = kept(client_at(host, agent, first.url, second.url))
    first.hands_over(second, becomes)
    assert client.call("world.send", {"key": becomes}).status == "succeeded"
    assert client.call("world.send", {"key": "next"}).status == "succeeded"
    assert host.world.effects[becomes] == 1
    assert second.calls().count(first.calls()[0]) == (becomes != "standby")


def test_a_slow_call_stays_with_a_host_that_has_two_urls(host, agent, kept):
    doors = kept(Door(host, "active")), kept(Door(host, "active"))
    client = kept(client_at(host, agent, *(door.url for door in doors)))
    assert client.call("world.send", {"key": "slow", "delay_ms": 400}).status == "succeeded"
    assert sum(len(door.calls()) for door in doors) == 1


def test_a_takeover_is_waited_for_but_a_long_outage_only_once(host, agent, kept, gone, monkeypatch):
    standby = kept(Door(host, "standby"))
    client = kept(client_at(host, agent, gone, standby.url))
    threading.Timer(0.3, setattr, [standby, "mode", "active"]).start()
    assert client.call("world.send", {"key": "waited"}).status == "succeeded"

    monkeypatch.setattr(failover, "_PATIENCE_S", 1)
    standby.after_execute = lambda: "dead"
    with pytest.raises(OutcomeUnknown, match=str(request_id := uuid4())):
        client.call("world.send", {"key": "lost"}, request_id=request_id)
    standby.mode, before = "standby", len(standby.calls())
    with pytest.raises(Refusal, match=f"{gone}: no host is running.*{standby.url}: this host is a standby"):
        client.call("world.send", {"key": "refused"})
    assert (len(standby.calls()) - before, host.world.effects["refused"]) == (1, 0)


@pytest.mark.anyio
async def test_the_proxy_does_not_send_what_was_cancelled_during_a_takeover(host, agent, kept, gone):
    standby = kept(Door(host, "standby"))
    backend = RemoteBackend(Endpoint(host.workspace, f"{gone},{standby.url}"), agent.credential)
    async with backend.present():
        cancelled = asyncio.create_task(backend.ledger(LedgerRequest(limit=7)))
        await soon(lambda: any(b'"limit":7' in body for *_, body in standby.seen))
        cancelled.cancel()
        await asyncio.sleep(0.3)
        standby.mode, before = "active", len(standby.seen)
        await backend.ledger(LedgerRequest(limit=8))
        await asyncio.sleep(0.1)
    assert not any(b'"limit":7' in body for *_, body in standby.seen[before:])


def test_a_host_with_another_certificate_is_sent_nothing(host, agent, kept, tmp_path):
    identity.create(other := Workspace(tmp_path))
    strangers = [kept(Door(host, "active", other)) for _ in range(2)]
    urls = [door.url for door in strangers]
    assert kept(client_at(host, agent, *urls, host.url)).discover()
    with pytest.raises(Refusal, match="no token was sent"):
        kept(client_at(host, agent, *urls)).discover()
    with pytest.raises(Blocked, match="certificate verify failed"):
        HostConnection(agent.credential, url=",".join(urls), ca=host.workspace.certificate).post("readiness")
    assert [door.seen for door in strangers] == [[], []]


def test_what_connect_writes_outlasts_a_host(host, kept, tmp_path):
    first, second = kept(Door(host, "active")), kept(Door(host, "standby"))
    place = ["--url", second.url, "--url", first.url, "--ca", host.workspace.certificate]
    owner = ["--credential", host.workspace.owner_credential]
    done = run_cli("connect", "far", "--allow", "world.*,coding_agent.*", "-y", *place, *owner, root=tmp_path)
    assert done.returncode == 0, done.stderr
    *_, url, _, ca, _, credential = json.loads(done.stdout)["mcpServers"]["far"]["args"]
    assert url == f"{second.url},{first.url}"
    assert not any(b"credential_file" in body for *_, body in first.seen)

    first.hands_over(second, "dead")
    with Proxy(host, credential, "--url", url, "--ca", ca) as proxy:
        called = proxy.greet().ask(request("tools/call", {"name": "world_send", "arguments": {"key": "mcp"}}))
    assert not called["result"].get("isError"), called
    assert (first.calls(), host.world.effects["mcp"]) == (second.calls(), 1)

    first.mode, first.after_execute = "standby", None
    second.hands_over(first, "dead")
    event = {"hook_event_name": "PreToolUse", "session_id": "s", "cwd": str(tmp_path), "tool_use_id": "1"}
    event = json.dumps(event | {"tool_name": "Bash", "tool_input": {"command": "true"}})
    hook = [sys.executable, "-m", "broker", "hook", *place[2:], *place[:2], "--credential", credential]
    done = subprocess.run(hook, input=event, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert len(second.calls()) == 2
    assert first.calls() == second.calls()

    away = ["--url", url, "--ca", ca, *owner]
    followed = run_cli("audit", "follow", "--no-follow", *away, root=tmp_path)
    assert '"world.send"' in followed.stdout, followed.stderr
    assert run_cli("audit", "mirror", tmp_path / "copy.duckdb", *away, root=tmp_path).returncode == 0
